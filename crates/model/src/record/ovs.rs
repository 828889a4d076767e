//! Open vSwitch: the state of its daemon, what its flows do to a packet, and OVN's part in them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{cluster::ObjectName, net::Endpoint};

/// The health of `ovs-vswitchd` when it was last asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OvsState {
    pub daemon: OvsDaemon,
    /// The packets that the datapath has failed to hand to the daemon, if the daemon does not answer.
    pub lost_upcalls: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OvsDaemon {
    Answers,
    /// Its run directory is there, and nothing listens on its socket.
    NotRunning,
    /// It listens, and does not answer.
    Hung,
    /// Its socket was not found, or may not be opened.
    OutOfReach,
}

/// The OpenFlow flow at which `ovs-vswitchd` says that a packet's path ends. All its text is untrusted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OvsVerdict {
    pub bridge: String,
    pub table: u8,
    /// None if no flow in the table matches.
    pub flow: Option<OpenFlow>,
    pub end: OvsEnd,
    pub logical_flow: Option<LogicalFlow>,
    pub author: Option<FlowAuthor>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OvsEnd {
    /// The flow has no output.
    Drop,
    TableMiss,
    /// One of the flow's actions cannot be carried out, for a reason in the daemon's own words.
    Failed(String),
    /// The flow's only output is to the controller.
    Controller,
    /// It goes to the controller because an OVN router has no MAC address for the next hop.
    Unresolved,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenFlow {
    pub priority: u16,
    /// Empty for a flow that matches everything.
    pub matches: String,
    pub cookie: u64,
    pub actions: String,
}

/// A row of OVN's southbound database, from which OpenFlow flows are made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogicalFlow {
    pub stage: String,
    pub priority: u16,
    pub matches: String,
    pub actions: String,
}

/// The row of OVN's northbound database that a logical flow was made for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FlowAuthor {
    Acl(Acl),
    /// It has no backend for the address that was called.
    EmptyLoadBalancer(LoadBalancer),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acl {
    pub name: Option<String>,
    pub matches: String,
    pub rejects: bool,
    pub owner: Option<AclOwner>,
}

/// The Kubernetes object that an ACL enforces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AclOwner {
    NetworkPolicy(ObjectName),
    /// The ACL that stops what none of this namespace's NetworkPolicies allows.
    DefaultDeny(String),
    /// Another kind of object, such as an AdminNetworkPolicy or an EgressFirewall.
    Other {
        kind: String,
        name: String,
    },
}

/// One address of a load balancer of OVN's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadBalancer {
    pub address: Endpoint,
    pub name: String,
    pub service: Option<ObjectName>,
}

impl OvsVerdict {
    /// Whether the sender is told, by a reset or an ICMP error.
    pub fn rejects(&self) -> bool {
        match &self.author {
            Some(FlowAuthor::Acl(acl)) => acl.rejects,
            Some(FlowAuthor::EmptyLoadBalancer(_)) => self.end == OvsEnd::Controller,
            None => false,
        }
    }
}

/// As `ovs-ofctl dump-flows` prints a flow.
impl fmt::Display for OvsVerdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(OpenFlow { priority, matches, cookie, actions }) = &self.flow else {
            return write!(out, "table={}, no match", self.table);
        };
        let comma = if matches.is_empty() { "" } else { "," };
        write!(
            out,
            "cookie={cookie:#x}, table={}, priority={priority}{comma}{matches} actions={actions}",
            self.table
        )
    }
}
