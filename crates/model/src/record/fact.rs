//! Facts: the state of the node and the cluster. Each replaces what was known of the same thing.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    encryption::WireGuardRoute,
    limiter::Limiter,
    netns::Redirect,
    observation::TunnelDrop,
    ovs::{LoadBalancer, OvsState},
    own_call::OwnCall,
    program::{BpfProgram, MappedService, XdpDrops},
    socket::{CpuThrottling, Sockets},
    stale::StaleServices,
};
use crate::{
    cluster::ClusterFact,
    net::{Endpoint, IfIndex, Mac, Proto, Tuple},
    time::ClockOffset,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fact {
    Link(Link),
    LinkGone(IfIndex),
    Address(Address),
    AddressGone(Address),
    Route(Route),
    RouteGone(Route),
    /// All of them, in order.
    #[serde(rename = "policy-rules")]
    IpRules(Vec<IpRule>),
    Neighbour(Neighbour),
    #[serde(rename = "tunnel-peer")]
    FdbEntry(FdbEntry),
    #[serde(rename = "tunnel-peer-gone")]
    FdbEntryGone(FdbEntry),
    #[serde(rename = "setting")]
    Sysctl {
        name: String,
        value: String,
    },
    /// The name of a sysctl that has gone with its module. An interface's own go with [`Self::LinkGone`].
    #[serde(rename = "setting-gone")]
    SysctlGone(String),
    VirtualService(VirtualService),
    VirtualServiceGone(Endpoint),
    /// The pod ranges that kube-proxy's rules name.
    ClusterCidrs(Vec<IpNet>),
    Cluster(ClusterFact),
    StaleServices(StaleServices),
    /// The nameservers in the `resolv.conf` of the pod with this address, if its search path is the cluster's.
    Nameservers(IpAddr, Vec<IpAddr>),
    Sockets(Sockets),
    CpuThrottling(CpuThrottling),
    /// The open TCP connections of the node and its pods that bear on the trace, each as its client sends it.
    Connections(Vec<Tuple>),
    #[serde(rename = "interior")]
    PodNetns(PodNetns),
    /// All of one interface's, which may be none.
    Limiters(IfIndex, Vec<Limiter>),
    #[serde(rename = "switch")]
    Ovs(OvsState),
    LoadBalancer(LoadBalancer),
    WireGuard(WireGuardRoute),
    /// The latest drop of an encrypted tunnel's own packets, for one peer.
    TunnelDrop(TunnelDrop),
    /// All third-party BPF programs on one interface, which may be none.
    Programs(IfIndex, Vec<BpfProgram>),
    /// The machine has third-party BPF programs for cgroup socket hooks, such as `connect()`.
    SocketPrograms,
    MappedService(MappedService),
    XdpDrops(XdpDrops),
    /// This machine outside the cluster needs no masquerade. That is inferred from a conntrack entry in which
    /// it, or one like it, has answered a pod's own address.
    PodsRoutableFrom(IpAddr),
    /// viptrace has made this call itself.
    OwnCall(OwnCall),
    /// The wall clock has been stepped, or the machine was suspended.
    ClockOffset(ClockOffset),
    /// The trace is an ordinary packet capture, which says nothing of the node.
    PacketsOnly,
}

impl Fact {
    /// Whether it says that something is no more.
    pub fn is_removal(&self) -> bool {
        use ClusterFact::{NodeGone, PodGone, ServiceGone};
        matches!(
            self,
            Self::LinkGone(_)
                | Self::AddressGone(_)
                | Self::RouteGone(_)
                | Self::FdbEntryGone(_)
                | Self::SysctlGone(_)
                | Self::VirtualServiceGone(_)
                | Self::Neighbour(Neighbour { state: NeighbourState::Gone, .. })
                | Self::Cluster(PodGone(..) | ServiceGone(..) | NodeGone(_))
        )
    }
}

/// A network interface, as rtnetlink describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub index: IfIndex,
    pub name: String,
    pub kind: LinkKind,
    /// Its packets start with an Ethernet header.
    pub ethernet: bool,
    pub up: bool,
    pub mtu: u32,
    pub mac: Option<Mac>,
    pub promiscuous: bool,
    pub master: Option<IfIndex>,
    /// For a bridge's port, its hairpin mode.
    pub hairpin: Option<bool>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_netkit: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkKind {
    Loopback,
    /// With the bridge's own `nf_call_iptables` and `nf_call_ip6tables`.
    Bridge {
        calls_iptables: bool,
        calls_ip6tables: bool,
    },
    /// A veth or netkit whose other end is in another namespace.
    Pair,
    Vxlan {
        vni: u32,
        port: u16,
        local: Option<IpAddr>,
        remote: Option<IpAddr>,
        /// Each packet brings its own remote end and identifier, from a route or from Open vSwitch.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_external: bool,
    },
    /// With no `remote`, each packet brings its own.
    Geneve {
        vni: u32,
        port: u16,
        remote: Option<IpAddr>,
    },
    Gre {
        remote: Option<IpAddr>,
    },
    /// IP in IP, in either family.
    Ipip,
    WireGuard,
    /// An xfrm or vti device, which hands its packets to IPsec.
    Ipsec,
    /// WireGuard, Geneve or GRE, in a capture whose probes did not read their outer packets.
    OpaqueTunnel,
    /// Open vSwitch's datapath, which is the master of its ports, or one of its internal ports.
    #[serde(rename = "switch")]
    Ovs,
    /// A pod's macvlan or ipvlan interface. It has no peer on the node, so its index is made up.
    Stacked(Box<StackedLink>),
    /// An interface of an ordinary capture that does not give its packets' direction. All count as leaving.
    Undirected,
    /// Holds addresses and carries nothing.
    Dummy,
    Other,
}

impl LinkKind {
    pub fn is_bridge(&self) -> bool {
        matches!(self, Self::Bridge { .. })
    }

    pub fn is_tunnel(&self) -> bool {
        self.is_followed_tunnel() || matches!(self, Self::WireGuard | Self::OpaqueTunnel)
    }

    /// Whether a packet that is sent on it is seen again on the node, as on a bridge's port or inside an outer
    /// packet.
    pub fn is_inner(&self) -> bool {
        self.is_followed_tunnel() || matches!(self, Self::Bridge { .. } | Self::Ovs)
    }

    /// Whether it is a tunnel whose outer packets the probes follow.
    fn is_followed_tunnel(&self) -> bool {
        matches!(
            self,
            Self::Vxlan { .. } | Self::Geneve { .. } | Self::Gre { .. } | Self::Ipip | Self::Ipsec
        )
    }

    /// Whether it is a tunnel that has no remote end of its own, and is told one for each packet.
    pub fn is_external(&self) -> bool {
        matches!(
            self,
            Self::Vxlan { is_external: true, .. }
                | Self::Geneve { remote: None, .. }
                | Self::Gre { remote: None }
        )
    }
}

/// A macvlan or ipvlan interface in a pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StackedLink {
    pub driver: StackedDriver,
    /// The node's interface that is its lower device.
    pub parent: IfIndex,
    /// The inode of the pod's namespace, and the interface's own index there.
    pub namespace: u32,
    pub own_index: IfIndex,
    pub addresses: Vec<IpAddr>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum StackedDriver {
    Macvlan,
    Ipvlan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub link: IfIndex,
    /// The address, with its subnet's length.
    pub net: IpNet,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub table: RouteTable,
    pub to: IpNet,
    pub kind: RouteKind,
    pub metric: u32,
    /// Of a route with several next hops, the first.
    pub link: Option<IfIndex>,
    pub gateway: Option<IpAddr>,
    /// The preferred source: `src` in `ip route`.
    pub source: Option<IpAddr>,
    pub mtu: Option<u32>,
    /// `hoplimit`: the TTL of what the namespace itself sends by it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hop_limit: Option<u8>,
    /// The next hops after the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_hops: Vec<NextHop>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_onlink: bool,
    /// `proto kernel`: it came with an address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_connected: bool,
    /// It selects by TOS or by source, or it encapsulates, and none of that is recorded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_opaque: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextHop {
    pub link: IfIndex,
    pub gateway: Option<IpAddr>,
}

impl Route {
    /// A unicast route of the main table.
    pub fn unicast(to: IpNet, link: IfIndex, gateway: Option<IpAddr>) -> Self {
        Self {
            table: RouteTable::MAIN,
            to,
            kind: RouteKind::Unicast,
            metric: 0,
            link: Some(link),
            gateway,
            source: None,
            mtu: None,
            more_hops: Vec::new(),
            is_onlink: false,
            hop_limit: None,
            is_connected: false,
            is_opaque: false,
        }
    }

    pub fn hops(&self) -> impl Iterator<Item = NextHop> {
        let first = self.link.map(|link| NextHop { link, gateway: self.gateway });
        first.into_iter().chain(self.more_hops.iter().copied())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RouteTable(pub u32);

impl RouteTable {
    pub const MAIN: Self = Self(254);
    pub const LOCAL: Self = Self(255);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum RouteKind {
    Unicast,
    /// To the node itself, broadcast and multicast included.
    Local,
    Blackhole,
    Unreachable,
    Prohibit,
    Throw,
}

/// An `ip rule`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpRule {
    pub ipv6: bool,
    pub priority: u32,
    pub inverted: bool,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub in_link: Option<String>,
    /// Value and mask.
    pub mark: Option<(u32, u32)>,
    /// `suppress_prefixlength`: routes with this prefix length or less are passed over.
    pub suppress_length: Option<u32>,
    /// It has a selector that is not recorded, such as a TOS, a VRF or a tunnel's id.
    pub opaque: bool,
    pub action: IpRuleAction,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub out_link: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proto: Option<Proto>,
    /// These three are inclusive ranges.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sports: Option<(u16, u16)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dports: Option<(u16, u16)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uids: Option<(u32, u32)>,
}

impl IpRule {
    /// A rule that has every packet looked up in a table.
    pub fn lookup(ipv6: bool, priority: u32, table: RouteTable) -> Self {
        Self {
            ipv6,
            priority,
            inverted: false,
            from: None,
            to: None,
            in_link: None,
            mark: None,
            suppress_length: None,
            opaque: false,
            action: IpRuleAction::Lookup(table),
            out_link: None,
            proto: None,
            sports: None,
            dports: None,
            uids: None,
        }
    }

    /// Whether it selects by more than addresses, the incoming interface and the mark.
    pub fn selects_by_flow(&self) -> bool {
        self.opaque
            || self.out_link.is_some()
            || self.proto.is_some()
            || self.sports.or(self.dports).is_some()
            || self.uids.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IpRuleAction {
    Lookup(RouteTable),
    /// `blackhole`, `unreachable` or `prohibit`.
    Refuse(RouteKind),
    /// To the rule with this priority.
    Goto(u32),
}

/// An ARP or NDP entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbour {
    pub link: IfIndex,
    pub address: IpAddr,
    pub state: NeighbourState,
    /// `NUD_PERMANENT`: it was set by hand or by an agent, and the kernel never checks it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_permanent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NeighbourState {
    Resolved(Mac),
    Resolving,
    Failed,
    Gone,
}

impl NeighbourState {
    pub fn mac(self) -> Option<Mac> {
        if let Self::Resolved(mac) = self { Some(mac) } else { None }
    }
}

/// An entry of a VXLAN device's forwarding database: the remote end for one MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FdbEntry {
    pub link: IfIndex,
    pub mac: Mac,
    pub remote: IpAddr,
}

/// An IPVS service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualService {
    pub address: Endpoint,
    pub scheduler: String,
    pub servers: Vec<RealServer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RealServer {
    pub address: Endpoint,
    /// At 0 it gets no new connections.
    pub weight: u32,
}

/// What a pod's network namespace held when it was last read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodNetns {
    /// The node's end of the pod's veth.
    pub pod: IfIndex,
    /// The pod's end. This index and those in `facts` are of the pod's namespace.
    pub own_link: Option<IfIndex>,
    /// Its interfaces, addresses, routes, neighbours and sysctls.
    pub facts: Vec<Fact>,
    /// What its NAT rules do to the traced calls.
    pub redirects: Vec<Redirect>,
}
