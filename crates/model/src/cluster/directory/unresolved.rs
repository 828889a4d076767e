//! Why a name selects no traffic.

use crate::cluster::{PortRef, Target};

/// A target that cannot be traced as written. Candidates are targets that can be pasted back.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unresolved {
    #[error("{target} is not known{}", advice(.nearest))]
    Unknown { target: String, nearest: Vec<String> },
    #[error(
        "no pod of {target} is known: check it and its namespace (-n). Pods on other nodes need the API \
         server (--kubeconfig), and labels need that or the container runtime"
    )]
    NoPods { target: String },
    #[error("cannot look {target} up: {cause}")]
    Unanswered { target: String, cause: String },
    #[error("{target} is ambiguous: choose one of {}", list(.matches))]
    Ambiguous { target: String, matches: Vec<String> },
    #[error("{target} has no port {port}: {}", ports_advice(.ports))]
    NoSuchPort { target: String, port: PortRef, ports: Vec<String> },
    #[error("{target} has no address: {reason}")]
    NoAddress { target: String, reason: &'static str },
    #[error(
        "{target} uses its node's network, so its address is the node's: add a port, as in \
         {target}:8080"
    )]
    HostNetwork { target: String },
}

impl Unresolved {
    pub fn unknown(target: &Target, nearest: Vec<String>) -> Self {
        Self::Unknown { target: target.to_string(), nearest }
    }
}

fn advice(nearest: &[String]) -> String {
    match nearest {
        [] => ": check the name and its namespace (-n), or give an address. Pods on other nodes, \
               headless services and, in IPVS mode, all services need the API server (--kubeconfig)"
            .to_owned(),
        _ => format!(": did you mean {}?", nearest.join(" or ")),
    }
}

fn ports_advice(ports: &[String]) -> String {
    match ports {
        [] => "give the port as a number, or leave it out".to_owned(),
        _ => format!("it has {}", list(ports)),
    }
}

fn list(items: &[String]) -> String {
    const SHOWN: usize = 8;
    match items.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => {
            format!("{} and {} more", shown.join(", "), rest.len())
        }
        _ => items.join(", "),
    }
}
