//! What a check finds wrong or odd.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Serialize;
use tracer_model::{
    finding::{Code, Finding, Place, Severity},
    net::{Endpoint, Proto},
    record::OvsDaemon,
    rule::Backend,
    snapshot::SysctlKey,
};

use crate::cluster::NodePair;

#[derive(Clone, Debug, PartialEq)]
pub enum Concern {
    /// A call that must work fails in the model, or the node is not as the objects say.
    Failure(Box<Finding>),

    // State that no single call shows.
    /// `has_chains` says that kube-proxy's chains are there, and empty.
    NoServiceRules {
        has_chains: bool,
    },
    StaleProxyRules(Vec<Backend>),
    MixedBackends(Vec<(Backend, usize)>),
    /// Each service's name, or else its address.
    NoEndpoints(Vec<String>),
    ConntrackNearlyFull {
        entries: u64,
        limit: u64,
    },
    OvsDaemon(OvsDaemon),
    /// With its interface, if no program at `connect()` shows it.
    EbpfDataplane(Option<String>),
    /// With the interface at each place.
    DuplicateAddress {
        address: IpAddr,
        holders: [(Place, String); 2],
    },
    Overlap {
        network: IpNet,
        link: String,
        other: Overlapped,
    },
    /// The bridge ports of pods that back no service yet.
    HairpinOff(Vec<String>),
    TunnelMtu {
        tunnel: (String, u32),
        uplink: (String, u32),
        pods: u32,
        fitting: u32,
    },

    // What a sysctl suggests where no call could be simulated.
    ForwardingOff {
        sysctl: String,
    },
    /// The sysctl has no value if br_netfilter is not loaded.
    BridgeSkipsRules {
        bridge: String,
        sysctl: &'static str,
        value: Option<String>,
    },

    // Among the nodes of a cluster.
    PodRangesOverlap([(String, IpNet); 2]),
    /// These nodes have another value than `usual`, which `peers` others have.
    Odd {
        property: Property,
        nodes: Vec<(String, String)>,
        usual: String,
        peers: usize,
    },
    /// No echo request to the pod network was answered between these nodes, whose own state accounts for no loss.
    /// `tunnel` is the protocol and port that carry it.
    Unanswered {
        pairs: Vec<NodePair>,
        tunnel: Option<(Proto, Option<u16>)>,
        underlay_answers: bool,
    },
    /// Small ones were, and none of this length.
    FullSizeLost {
        pairs: Vec<NodePair>,
        length: u32,
    },
}

/// What a bridge's subnet takes in.
#[derive(Clone, Debug, PartialEq)]
pub enum Overlapped {
    Subnet(IpNet, String),
    OtherNodesPods(IpNet),
    Service(Endpoint),
}

/// Something that the nodes of a cluster usually have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Property {
    Kernel,
    ProxyMode,
    ProxyBackend,
    UplinkMtu,
    PodMtu,
    Tunnels,
    ConntrackLimit,
    Sysctl(SysctlKey),
}

/// Where a trace has a finding for the same fault, the code is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ConcernCode {
    NoServiceRules,
    MixedBackends,
    EbpfDataplane,
    OddNode,
    #[serde(untagged)]
    #[strum(transparent)]
    Finding(Code),
}

impl Concern {
    pub fn code(&self) -> ConcernCode {
        ConcernCode::Finding(match self {
            Self::NoServiceRules { .. } => return ConcernCode::NoServiceRules,
            Self::StaleProxyRules(_) => Code::StaleProxyRules,
            Self::MixedBackends(_) => return ConcernCode::MixedBackends,
            Self::EbpfDataplane(_) => return ConcernCode::EbpfDataplane,
            Self::Odd { .. } => return ConcernCode::OddNode,
            Self::Failure(finding) => finding.code(),
            Self::NoEndpoints(_) => Code::NoEndpoints,
            Self::ConntrackNearlyFull { .. } => Code::ConntrackFull,
            Self::OvsDaemon(_) => Code::KernelDrop,
            Self::DuplicateAddress { .. } | Self::Overlap { .. } | Self::PodRangesOverlap(_) => {
                Code::DuplicateAddress
            }
            Self::HairpinOff(_) => Code::HairpinBlocked,
            Self::TunnelMtu { .. } | Self::FullSizeLost { .. } => Code::MtuExceeded,
            Self::ForwardingOff { .. } => Code::ForwardingDisabled,
            Self::BridgeSkipsRules { .. } => Code::ReplyNotTranslated,
            Self::Unanswered { tunnel: Some(_), .. } => Code::TunnelNoReply,
            Self::Unanswered { tunnel: None, .. } => Code::NoReply,
        })
    }

    /// A warning breaks ordinary traffic, and `info` matters to some workloads only. None is an error.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Failure(finding) => finding.severity,
            Self::MixedBackends(_)
            | Self::NoEndpoints(_)
            | Self::EbpfDataplane(_)
            | Self::HairpinOff(_)
            | Self::TunnelMtu { .. }
            | Self::Odd { .. }
            // With no tunnel, a firewall that only drops ICMP looks the same.
            | Self::Unanswered { tunnel: None, underlay_answers: false, .. } => Severity::Info,
            _ => Severity::Warning,
        }
    }
}
