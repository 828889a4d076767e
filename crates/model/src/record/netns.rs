//! The network namespaces of the node and its pods, and the NAT inside a pod's.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{
    net::{Endpoint, IfIndex},
    rule::Explanation,
};

/// A network namespace. A pod's is known by the node's end of its veth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Namespace {
    Node,
    Pod(IfIndex),
}

impl Namespace {
    pub fn pod(self) -> Option<IfIndex> {
        match self {
            Self::Node => None,
            Self::Pod(link) => Some(link),
        }
    }
}

/// A DNAT or REDIRECT that the rules in a pod's namespace would apply to one call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Redirect {
    pub side: PodSide,
    pub called: Endpoint,
    pub to: SocketAddr,
    pub rule: Explanation,
    /// The rules test nothing that viptrace cannot know, such as the calling user.
    pub is_certain: bool,
}

impl Redirect {
    pub fn target(&self) -> Endpoint {
        Endpoint::new(self.to.ip(), self.to.port(), self.called.proto)
    }
}

/// Whether a packet enters a pod or leaves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PodSide {
    Inbound,
    Outbound,
}
