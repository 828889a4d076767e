//! Third-party BPF programs, such as Cilium's: what they do to packets and calls, and their service maps.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::net::{Endpoint, IfIndex};

/// A program where it is attached. It may hand its work on to others by tail calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BpfProgram {
    /// Untrusted text.
    pub name: String,
    pub id: u32,
    pub hook: Hook,
}

impl BpfProgram {
    pub fn product(&self) -> Option<Product> {
        let mut prefixes = Product::PREFIXES.into_iter();
        prefixes.find(|(prefix, _)| self.name.starts_with(prefix)).map(|(_, product)| product)
    }
}

impl fmt::Display for BpfProgram {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} (id {})", self.name, self.id)
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
pub enum Hook {
    #[strum(to_string = "XDP")]
    Xdp,
    #[strum(to_string = "generic XDP")]
    XdpGeneric,
    /// On the pod's end of a netkit pair, for what the pod sends.
    #[strum(to_string = "netkit peer")]
    NetkitPeer,
    #[strum(to_string = "TCX ingress")]
    TcxIngress,
    /// A filter on a `clsact` or `ingress` qdisc.
    #[strum(to_string = "tc ingress")]
    TcIngress,
    #[strum(to_string = "TCX egress")]
    TcxEgress,
    #[strum(to_string = "tc egress")]
    TcEgress,
    /// On the node's end of a netkit pair, for what the pod gets.
    #[strum(to_string = "netkit primary")]
    NetkitPrimary,
    #[strum(to_string = "connect()")]
    Connect,
    #[strum(to_string = "sendmsg()")]
    Sendmsg,
    #[strum(to_string = "recvmsg()")]
    Recvmsg,
}

impl Hook {
    /// The hooks that run after viptrace's own ingress program, and those that run after its egress program.
    pub const AFTER_INGRESS: &[Self] = &[Self::NetkitPeer, Self::TcxIngress, Self::TcIngress];
    pub const AFTER_EGRESS: &[Self] = &[Self::TcxEgress, Self::TcEgress, Self::NetkitPrimary];
    pub const XDP: &[Self] = &[Self::Xdp, Self::XdpGeneric];
}

/// The dataplanes that viptrace knows by name.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
pub enum Product {
    Cilium,
    Calico,
}

impl Product {
    /// How the names of their programs start.
    pub const PREFIXES: [(&str, Self); 3] =
        [("cil_", Self::Cilium), ("cali_", Self::Calico), ("calico_", Self::Calico)];
}

/// A drop at a hook that has programs. The kernel does not say which of several gave the verdict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BpfDrop {
    /// Never empty.
    pub programs: Vec<BpfProgram>,
    /// The hook has tc filters of other kinds too.
    pub has_other_filters: bool,
    /// The verdict was a redirect, which the kernel could not carry out.
    pub is_failed_redirect: bool,
    pub cilium: Option<CiliumDrop>,
}

/// What Cilium's programs leave in the control block of an skb that they drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CiliumDrop {
    pub reason: u8,
    /// The security identities of the source and the destination. 0 stands for one that Cilium has not looked up.
    pub identities: Option<(u32, u32)>,
    /// The id of the endpoint whose ingress path dropped it, or 0 for a drop anywhere else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receiver: Option<u16>,
}

/// The BPF programs at a cgroup socket hook that translated or refused a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketHook {
    /// What the caller asked for.
    pub called: Endpoint,
    pub programs: Vec<BpfProgram>,
    /// Whether replies will appear to come from `called`. After `connect()` they do. After `sendmsg()` that
    /// takes another program, at `recvmsg()`.
    pub is_undone: bool,
}

/// What the service map of a BPF dataplane says of an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappedService {
    pub address: Endpoint,
    pub product: Product,
    /// The name that the map is pinned by.
    pub map: String,
    pub entry: MapEntry,
    /// The traffic policies that are `Local`, and leave their callers no backend on this node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub no_local_backend: Vec<TrafficPolicy>,
}

/// One of a service's two traffic policies. Each governs its own callers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum TrafficPolicy {
    #[strum(to_string = "internalTrafficPolicy")]
    Internal,
    #[strum(to_string = "externalTrafficPolicy")]
    External,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MapEntry {
    Backends(Vec<Endpoint>),
    Missing,
    /// The map is not laid out as viptrace knows it, and was not read.
    UnknownLayout,
}

/// The XDP drops that an interface's driver has counted since the trace began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct XdpDrops {
    pub link: IfIndex,
    /// None if the driver has no such counter.
    pub count: Option<u64>,
}
