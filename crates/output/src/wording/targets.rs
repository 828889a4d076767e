//! Changes to the traced services and pods.

use std::net::SocketAddr;

use tracer_analysis::{Changed, TargetChange};

use super::draft::{counted, list};

/// As a target is typed.
pub(crate) fn changed(subject: &Changed) -> String {
    match subject {
        Changed::Service(name) => format!("svc/{name}"),
        Changed::VirtualService(at) => at.to_string(),
        Changed::Pod(name) => format!("pod/{name}"),
    }
}

pub(crate) fn socket(at: SocketAddr) -> String {
    if at.port() == 0 { at.ip().to_string() } else { at.to_string() }
}

pub(crate) fn target_change(TargetChange { subject, before, after, .. }: &TargetChange) -> String {
    let mut parts = Vec::new();
    for (verb, these, others) in [("lost", before, after), ("gained", after, before)] {
        let only: Vec<_> = these.iter().filter(|it| others.binary_search(it).is_err()).collect();
        if !only.is_empty() {
            parts.push(format!("{verb} {}", list(only.into_iter().map(|it| socket(*it)))));
        }
    }
    let now = match subject {
        Changed::Pod(_) => String::new(),
        _ => format!("; it has {}", counted(after.len() as u64, "ready endpoint")),
    };
    format!("{} {}{now}", changed(subject), parts.join(", and "))
}
