//! The parts of causes that have several forms.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;

use crate::{
    cluster::{ObjectName, PortRef},
    named::{NamedLink, NamedNeighbour, NamedNode, NamedRoute, Sysctl},
    net::{Direction, Endpoint, Mac, Tuple},
    packet::Headers,
    record::{BpfProgram, MappedService, OvsDaemon, VirtualService},
    rule::Explanation,
};

/// Why NAT was not undone on a reply.
#[derive(Clone, Debug, PartialEq)]
pub enum Bypass {
    /// A NOTRACK rule exempted it from conntrack.
    Untracked,
    /// Conntrack gave it another entry.
    OtherEntry,
    /// The server sent it from another address than the one that was called.
    OtherSource,
    /// Open vSwitch sent it on as it was.
    Ovs,
    /// BPF programs translated the request, and these, which may be none, passed the reply as it was.
    Programs(Vec<(NamedLink, BpfProgram)>),
    /// A program translated the request at `sendmsg()`, and none sits at `recvmsg()`.
    NoReceiveHook,
    /// The capture holds only packets, and so does not show why.
    Unknown { has_worked: bool },
    /// A bridge forwarded it without calling netfilter. With the sysctl that keeps the bridge from that, if one
    /// does.
    Bridge { name: String, sysctl: Option<Sysctl> },
}

/// Why conntrack gave a packet no entry.
#[derive(Clone, Debug, PartialEq)]
pub enum Invalidity {
    Malformed,
    /// The node sees only one direction of the connection.
    OneSided,
    NoEntry,
    /// It is outside the TCP window that conntrack expects. With `nf_conntrack_tcp_be_liberal`.
    OutOfWindow(Sysctl),
}

/// What shows that a service has nothing behind it.
#[derive(Clone, Debug, PartialEq)]
pub enum EmptyService {
    Rule(Arc<Explanation>),
    Ipvs(VirtualService),
    /// With the programs that dropped or refused the call, if any did.
    Map(MappedService, Vec<BpfProgram>),
    /// ICMP port unreachable from its cluster IP, with what the API server says of its endpoints.
    Refusal,
}

/// The pod that holds an address.
#[derive(Clone, Debug, PartialEq)]
pub struct PodPlacement {
    pub name: ObjectName,
    pub node: Option<String>,
    pub node_cidrs: Vec<IpNet>,
}

/// Where the ARP or NDP request was sent from.
#[derive(Clone, Debug, PartialEq)]
pub enum NeighbourPlace {
    Link(Option<NamedLink>),
    Pod(Option<NamedLink>),
    Remote(NamedNode),
    /// None was sent: the entry has outlived its pod, and this bridge flooded the frame to pods that lack the
    /// address.
    Bridge(String),
}

/// What a neighbour is to the flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NeighbourRole {
    /// The far end of a tunnel, inside it.
    TunnelEnd,
    /// The next hop of a tunnel's outer packet.
    TunnelUnderlay,
    Backend,
    HostPort,
    Other,
}

/// The interface that a packet was too big for.
#[derive(Clone, Debug, PartialEq)]
pub enum Bottleneck {
    Link {
        link: NamedLink,
        mtu: u32,
    },
    /// Another machine reported it.
    Remote {
        from: IpAddr,
        mtu: u32,
    },
    /// The node itself reported it, in an ICMP error.
    Path {
        mtu: u32,
    },
    /// The other end of a veth, whose MTU is not known here.
    Beyond(Option<NamedLink>),
    /// The pod's end of this veth.
    InPod {
        pod: NamedLink,
        link: String,
        mtu: u32,
    },
    Unknown,
}

/// What the node knows of a port on which nothing listens.
#[derive(Clone, Debug, PartialEq)]
pub enum PortNote {
    TargetPort {
        service: ObjectName,
        port: u16,
        target: PortRef,
    },
    /// The address is on a dummy interface, where IPVS mode keeps those of services.
    OnDummyLink(String),
    /// The node holds a service's address on this interface, as it does for a node-local DNS cache.
    HeldByNode(String),
    HostPort,
    /// The node's own stack took a packet for an address that the node lacks, as it does for a transparent proxy.
    TakenByNode,
}

/// What the node's state adds to the kernel's reason for a drop.
#[derive(Clone, Debug, PartialEq)]
pub enum DropNote {
    WrongMacForNode {
        sent_to: Mac,
        link: String,
        own: Option<Mac>,
        is_tunnel: bool,
        /// The node whose tunnel it came from.
        sender: Option<NamedNode>,
    },
    /// A bridge flooded it and no pod took it, and it is not known whether one has its IP address.
    Flooded {
        sent_to: Mac,
        bridge: String,
    },
    /// The pod's own entry for this neighbour has the wrong address.
    WrongMacInPod {
        pod: NamedLink,
        neighbour: NamedNeighbour,
        own: Option<Mac>,
    },
    WrongMacForPod {
        sent_to: Mac,
        link: String,
        is_permanent: bool,
    },
    /// A VXLAN device has no FDB entry for the MAC address.
    NoForwardingEntry {
        mac: Mac,
        link: String,
    },
    Sysctls(Vec<Sysctl>),
}

/// What is odd about a tunnel that gives no answer.
#[derive(Clone, Debug, PartialEq)]
pub enum TunnelFault {
    /// The outer source is not one of the node's addresses.
    ForeignSource,
    /// The remote end is not the InternalIP of the node that has the pod.
    WrongRemote { node: String, internal_ips: Vec<IpAddr> },
    /// The peer answered that nothing takes the tunnel's packets.
    PortClosed,
}

/// What a WireGuard device lacks for an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WireGuardFault {
    NoPeer,
    NoEndpoint,
    NoHandshake,
    /// The last handshake was this long ago, so its session is over.
    StaleHandshake(Duration),
    /// It lacks nothing, and still no answer comes.
    Silent,
}

/// What may explain an unanswered request. None of it is certain enough to be named as the cause.
#[derive(Clone, Debug, PartialEq)]
pub enum SilenceHint {
    /// It is for a pod, and took the default route.
    PodByDefaultRoute(Box<NamedRoute>),
    /// It is for a private address that nothing here knows.
    PerhapsAService(Endpoint),
    /// It was last seen inside Open vSwitch.
    InOvs(Option<OvsDaemon>),
    /// Open vSwitch sent it out of the node, with the address of this service still on it.
    UntranslatedByOvs(ObjectName),
    /// It is for this service, and these programs passed it as it was.
    UntranslatedByPrograms(ObjectName, Vec<BpfProgram>),
    /// It was last seen just before these BPF programs.
    InPrograms(Vec<BpfProgram>),
    /// It is the connection's first full-size packet, and no smaller one has been answered since.
    FirstFullSize,
    /// The capture holds only packets, and so does not show why.
    PacketsOnly,
}

impl SilenceHint {
    /// Whether it is a fault of the node that would keep any answer away.
    pub fn is_a_fault(&self) -> bool {
        matches!(self, Self::UntranslatedByOvs(_) | Self::UntranslatedByPrograms(..))
    }
}

/// A packet that left one traced node, and was not seen on the node that it was sent to.
#[derive(Clone, Debug, PartialEq)]
pub struct MissingPacket {
    pub headers: Headers,
    pub direction: Direction,
    pub from: String,
    pub to: String,
    pub link: String,
    /// The node that it left is the one whose own guess at the cause this refines.
    pub left_the_guesser: bool,
    /// The receiver lost events at about that time.
    pub receiver_lost_events: bool,
    /// By its own clock, the receiver was being traced then.
    pub receiver_was_traced: bool,
    /// A packet that both nodes saw has shown how their clocks differ.
    pub clocks_compared: bool,
}

/// Who reset a connection.
#[derive(Clone, Debug, PartialEq)]
pub enum ResetSender {
    /// The reset came out of the server's own pod.
    Pod(NamedLink),
    Node,
    /// It came from another machine, with the TTL of the server's other packets.
    Server,
    /// It came from another machine with another TTL, so probably from a middlebox.
    Between {
        ttl: u8,
        usual_ttl: u8,
    },
}

/// The route, ip rule and neighbour entry that chose a packet's path.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteChoice {
    /// The route, if an ip rule chose it or it shadows another.
    pub route: Option<NamedRoute>,
    /// The packet's mark, if the ip rule tests it.
    pub mark: Option<u32>,
    /// The route that the packet would otherwise have taken.
    pub shadowed: Option<NamedRoute>,
    /// The next hop's entry, if it is permanent.
    pub neighbour: Option<NamedNeighbour>,
}

/// ARP or NDP requests for an address that the node serves.
#[derive(Clone, Debug, PartialEq)]
pub struct UnansweredRequests {
    pub address: IpAddr,
    pub served_by: AddressServer,
    pub asker: IpAddr,
    pub asker_mac: Mac,
    /// The interface that they came in by, which may be a bridge's port.
    pub link: NamedLink,
    pub count: u32,
    /// From the first to the last.
    pub span: Duration,
}

/// How a node serves an address.
#[derive(Clone, Debug, PartialEq)]
pub enum AddressServer {
    /// The address is on this interface.
    Interface(NamedLink),
    Service(ObjectName),
    /// Netfilter or IPVS translates it, for no service that is known by name.
    Translation,
}

/// Two MAC addresses claim one IP address.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressConflict {
    pub address: IpAddr,
    pub link: NamedLink,
    /// Each with whether it is one of the node's own.
    pub macs: [(Mac, bool); 2],
    pub shown_by: ConflictEvidence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConflictEvidence {
    /// Both answered one request.
    BothReplied,
    /// The address has moved back and forth between them.
    Alternation,
    /// Another machine claimed it, and the node has kept it on its interface.
    StillHeld,
}

/// A SYN that left the node, was translated outside it, and came back.
#[derive(Clone, Debug, PartialEq)]
pub struct ReturnedCall {
    pub left_as: Tuple,
    pub came_back_as: Tuple,
    /// The interface that it came back by.
    pub link: NamedLink,
}

/// A program's lookup, put together from its queries.
#[derive(Clone, Debug, PartialEq)]
pub struct FailedLookup {
    /// As the program gave it.
    pub name: String,
    /// The domains that the resolver added to it, in their order.
    pub search: Vec<String>,
}
