//! What is wrong with a target, and what is accepted instead.

const ADDRESSES: &str = "an address is written 10.96.0.1, 10.96.0.1:80, fd00::1, [fd00::1]:80 or \
                         10.96.0.0/16";
const NAMES: &str = "a target is an address, a CIDR, pod/NAME, svc/NAME, deploy/NAME, ns/NAME or a \
                     service's DNS name, such as web.shop.svc.cluster.local";

/// Text that is not a target.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use {text:?}: {problem}")]
pub struct TargetError {
    text: String,
    problem: TargetProblem,
}

impl TargetError {
    pub(super) fn new(text: &str, problem: TargetProblem) -> Self {
        Self { text: text.to_owned(), problem }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum TargetProblem {
    #[error("it names nothing; {NAMES}")]
    Empty,
    #[error("an IPv4 address has four numbers, and this has {0}; {ADDRESSES}")]
    OctetCount(usize),
    #[error("{0:?} is not a number from 0 to 255 without leading zeros; {ADDRESSES}")]
    Octet(String),
    #[error("it is not a valid IPv6 address; {ADDRESSES}")]
    Ipv6,
    #[error("an address takes no %zone; name the interface with --interface")]
    Zone,
    #[error("the prefix length must be a number from 0 to {0}; {ADDRESSES}")]
    Prefix(u8),
    #[error("a network takes no port; give the port with --port")]
    NetworkPort,
    #[error("a port alone is not a target; use --port, or put an address or a name before it")]
    PortAlone,
    #[error("port {0:?} is not a number from 1 to 65535; a target with a port is written HOST:80")]
    Port(String),
    #[error("{0:?} is not a Kubernetes name, which has letters, digits and inner dashes; {NAMES}")]
    Name(String),
    #[error("a namespace has up to 63 letters, digits and inner dashes; check -n")]
    Namespace,
    #[error("a node is not traced by name; give its address, or run viptrace there")]
    Kind,
    #[error("{0:?} is none of KEY=VALUE, KEY!=VALUE, KEY, !KEY, KEY in (A,B) and KEY notin (A,B)")]
    Requirement(String),
    #[error("it has too many slashes; {NAMES}")]
    Path,
    #[error("it is not a name in cluster DNS; for a host outside the cluster, give its address")]
    Foreign,
}
