//! Targets that are names: kubectl's forms, viptrace's own, and those of cluster DNS.

use std::net::IpAddr;

use super::{Group, Members, Query, Target, TargetProblem, Workload, address};
use crate::cluster::{ObjectName, PortRef};

const MAX_LABEL: usize = 63;
const MAX_SUBDOMAIN: usize = 253;

#[derive(Clone, Copy)]
pub(super) enum ResourceKind {
    Pod,
    Service,
    Workload(Workload),
    Namespace,
    /// A kind that kubectl takes and viptrace does not.
    Other,
}

impl ResourceKind {
    pub(super) fn parse(word: &str) -> Option<Self> {
        match word.strip_suffix(".apps").unwrap_or(word) {
            "po" | "pod" | "pods" => Some(Self::Pod),
            "svc" | "service" | "services" => Some(Self::Service),
            "deploy" | "deployment" | "deployments" => Some(Self::Workload(Workload::Deployment)),
            "sts" | "statefulset" | "statefulsets" => Some(Self::Workload(Workload::StatefulSet)),
            "ds" | "daemonset" | "daemonsets" => Some(Self::Workload(Workload::DaemonSet)),
            "rs" | "replicaset" | "replicasets" => Some(Self::Workload(Workload::ReplicaSet)),
            "ns" | "namespace" | "namespaces" => Some(Self::Namespace),
            "node" | "nodes" => Some(Self::Other),
            _ => None,
        }
    }
}

pub(super) fn parse(word: &str, namespace: Option<&str>) -> Result<Target, TargetProblem> {
    use ResourceKind::{Namespace, Other, Pod, Service};
    let (path, port) = match word.split_once(':') {
        Some((path, port)) => (path, Some(port_ref(port)?)),
        None => (word, None),
    };
    let query = |namespace: Option<&str>, name: &str| {
        let namespace = namespace.map(label).transpose()?;
        Ok(Query { namespace, name: subdomain(name)?, port: port.clone() })
    };
    let group = |namespace: Option<&str>, members| {
        let namespace = namespace.map(label).transpose()?;
        Ok(Target::Group(Group { namespace, members, port: port.clone() }))
    };
    let parts: Vec<_> = path.split('/').collect();
    match (parts.first().and_then(|first| ResourceKind::parse(first)), parts.as_slice()) {
        (_, [""] | [_, ""]) => Err(TargetProblem::Empty),
        (_, [host]) | (Some(Service), [_, host]) if host.contains('.') => {
            dns(host, namespace, port)
        }
        (_, [name]) => query(namespace, name).map(Target::Either),
        (Some(Other), _) => Err(TargetProblem::Kind),
        (Some(Pod), [_, name]) => query(namespace, name).map(Target::Pod),
        (Some(Pod), [_, own, name]) => query(Some(own), name).map(Target::Pod),
        (Some(Service), [_, name]) => query(namespace, name).map(Target::Service),
        (Some(Service), [_, own, name]) => query(Some(own), name).map(Target::Service),
        (Some(ResourceKind::Workload(kind)), [_, name]) => {
            group(namespace, Members::Of(kind, subdomain(name)?))
        }
        (Some(ResourceKind::Workload(kind)), [_, own, name]) => {
            group(Some(own), Members::Of(kind, subdomain(name)?))
        }
        (Some(Namespace), [_, name]) => group(Some(name), Members::All),
        (None, [own, name]) => query(Some(own), name).map(Target::Either),
        _ => Err(TargetProblem::Path),
    }
}

/// The records of the Kubernetes DNS specification, under any cluster domain or none.
fn dns(
    host: &str,
    namespace: Option<&str>,
    port: Option<PortRef>,
) -> Result<Target, TargetProblem> {
    let labels: Vec<_> = host.strip_suffix('.').unwrap_or(host).split('.').collect();
    let query = |name, namespace: Option<&str>, port| {
        Ok(Query { namespace: namespace.map(label).transpose()?, name: label(name)?, port })
    };
    if let [dashed, _, "pod", ..] = labels.as_slice()
        && let Some(address) = dashed_address(dashed)
    {
        let port = port.map(|port| address::port(&port.to_string())).transpose()?;
        return Ok(Target::Address(address, port));
    }
    let end = labels.iter().skip(2).position(|label| *label == "svc").map(|at| at + 2);
    match labels.get(..end.unwrap_or(labels.len())).unwrap_or_default() {
        [name] => query(name, namespace, port).map(Target::Service),
        [name, own] => query(name, Some(own), port).map(Target::Service),
        [host, name, own] => Ok(Target::Member(label(host)?, query(name, Some(own), port)?)),
        [srv, "_tcp" | "_udp" | "_sctp", name, own] => {
            let port = port_ref(srv.strip_prefix('_').unwrap_or(srv))?;
            query(name, Some(own), Some(port)).map(Target::Service)
        }
        _ => Err(TargetProblem::Foreign),
    }
}

/// The address in a DNS label such as `10-244-1-3` or `fd00--3`.
pub(crate) fn dashed_address(label: &str) -> Option<IpAddr> {
    label.replace('-', ".").parse().or_else(|_| label.replace('-', ":").parse()).ok()
}

fn port_ref(text: &str) -> Result<PortRef, TargetProblem> {
    match label(text) {
        Ok(name) if name.contains(|c: char| c.is_ascii_lowercase()) => Ok(PortRef::Name(name)),
        _ => address::port(text).map(PortRef::Number),
    }
}

/// An RFC 1123 label, as namespaces and services are named.
pub(super) fn label(text: &str) -> Result<String, TargetProblem> {
    checked(text, text.len() <= MAX_LABEL && is_word(text))
}

/// An RFC 1123 subdomain, as pods are named.
fn subdomain(text: &str) -> Result<String, TargetProblem> {
    checked(text, text.len() <= MAX_SUBDOMAIN && text.split('.').all(is_word))
}

impl ObjectName {
    /// Whether Kubernetes would accept this as a pod's name.
    pub fn is_valid(&self) -> bool {
        label(&self.namespace).and(subdomain(&self.name)).is_ok()
    }
}

fn checked(text: &str, valid: bool) -> Result<String, TargetProblem> {
    if valid { Ok(text.to_owned()) } else { Err(TargetProblem::Name(text.to_owned())) }
}

fn is_word(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}
