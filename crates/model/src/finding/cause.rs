//! Every cause that viptrace can name.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use strum::{EnumDiscriminants, EnumIter};

use super::{
    change::Change, code::Code, detail::*, failure::Prediction, request::*,
    simulated::SimulatedFailure,
};
use crate::{
    cluster::{self, ObjectName, ServicePort},
    decision::Engine,
    named::{NamedEndpoint, NamedLink, NamedNode, NamedRoute, Sysctl},
    net::{Endpoint, Tuple},
    packet::{Dns, Rcode, TunnelKind},
    record::{
        BpfDrop, BpfProgram, IpsecFault, Limiter, Listener, OvsDaemon, OvsState, OvsVerdict,
        PodSide, TrafficPolicy, TunnelDrop, VirtualService, WireGuardRoute,
    },
    rule::{Explanation, RulePath},
};

/// What is wrong. Each variant holds only what the finding's witness, the packet that shows it, does not.
#[derive(Clone, Debug, PartialEq, EnumDiscriminants)]
#[strum_discriminants(name(CauseKind), derive(EnumIter, PartialOrd, Ord, Hash))]
pub enum Cause {
    // Bridges and NAT.
    /// A reply reached the client without its request's NAT undone.
    ReplyNotTranslated {
        reply: Tuple,
        bypass: Bypass,
        client_reset: bool,
    },
    /// A call left the node, and came back for another destination with its source unchanged.
    ReturnedWithOwnSource {
        path: Box<ReturnedCall>,
        /// The node dropped it as a martian. Otherwise its reply never left the node, and so was not translated back.
        is_martian: bool,
    },
    Duplicated {
        receiver: NamedEndpoint,
        copies: u8,
        promiscuous_bridge: Option<String>,
    },

    // Services and rules.
    NoEndpoints {
        service: String,
        shown_by: EmptyService,
        endpoints: Vec<cluster::ServiceEndpoint>,
        /// The IPVS service that would take the call, if the rule did not come first.
        shadows: Option<VirtualService>,
        /// The policy that is `Local`, and keeps the caller from the endpoints on other nodes.
        local_policy: Option<TrafficPolicy>,
    },
    /// The service lacks the port. kube-proxy's mode decides how such a call ends, and so which code it has.
    NoSuchPort {
        service: ObjectName,
        ports: Vec<ServicePort>,
        code: Code,
        rule: Option<Arc<Explanation>>,
    },
    Rule(Arc<Explanation>),
    /// Netfilter dropped it, on the node or in a pod, by no rule that can be read.
    UnreadRule,
    /// Another machine sent an ICMP error that only a firewall sends.
    RemoteFirewall(NamedNode),
    /// The CNI's agent has no rules for the pod behind this interface.
    PodNotProgrammed {
        link: Option<NamedLink>,
        rule: Arc<Explanation>,
    },

    // Open vSwitch.
    OvsDrop(Arc<OvsVerdict>),
    /// The kernel says that the OpenFlow flows had no output for it, and `ovs-vswitchd` has not said which
    /// flow.
    UnreadFlow(Option<OvsDaemon>),
    /// The datapath had no flow for it, and the daemon did not take it or did not give it back.
    UpcallLost(Option<OvsState>),

    // eBPF programs.
    BpfDrop {
        link: NamedLink,
        drop: Arc<BpfDrop>,
    },
    /// A socket hook refused the call with this `errno`.
    CallDenied {
        programs: Vec<BpfProgram>,
        error: i32,
    },

    // Encrypted tunnels.
    WireGuard {
        link: NamedLink,
        route: WireGuardRoute,
        fault: WireGuardFault,
    },
    Ipsec(IpsecFault),
    TunnelPacketDropped {
        kind: TunnelKind,
        drop: TunnelDrop,
    },

    // Conntrack.
    /// Conntrack gave the packet no entry, and it was dropped for that.
    InvalidDropped {
        why: Invalidity,
        ct_invalid: Option<Arc<str>>,
        rule: Option<Arc<Explanation>>,
    },
    /// Conntrack gave the reply no entry, so NAT was not undone on it.
    InvalidReply {
        reply: Tuple,
        expected: Tuple,
        ct_invalid: Option<Arc<str>>,
        liberal: Sysctl,
    },
    TableFull {
        count: Sysctl,
        limit: Sysctl,
    },
    PortsExhausted {
        wanted: Tuple,
        ports: (u16, u16),
        taken: Option<u32>,
        snat: Option<RulePath>,
    },
    /// Another entry took the tuple that the packet's own entry wanted.
    InsertRace {
        wanted: Tuple,
        has_snat: bool,
        snat: Option<RulePath>,
    },
    /// The entry went away while the flow was still using it.
    EntryExpired {
        went_on_as: Tuple,
        timeout: Sysctl,
    },
    /// The entry sends the flow where today's rules would not, and nothing is there.
    EntryStale {
        engine: Engine,
        offered: Vec<Endpoint>,
        /// Conntrack has an entry for it. IPVS keeps its own, and one in conntrack only under `vs/conntrack`.
        is_tracked: bool,
    },

    // Routing.
    RemoteUnroutable {
        from: IpAddr,
        to: IpAddr,
        route: NamedRoute,
    },
    /// The machine at `at` reported it.
    TtlExpired {
        at: IpAddr,
        to: IpAddr,
        route: NamedRoute,
    },
    /// Two ip rules select the same packets, and the first routes them differently.
    RuleShadowed {
        taken: NamedRoute,
        shadowed: NamedRoute,
    },

    // Interfaces and delivery.
    NeighbourTableFull,
    /// ARP or NDP for this address got no answer.
    NeighbourSilent {
        address: IpAddr,
        place: NeighbourPlace,
        role: NeighbourRole,
    },
    /// A pod's gateway does not answer its ARP or NDP. `bridge` is the pod's bridge, with whether that has an
    /// address for the pod to route by.
    GatewaySilent {
        pod: NamedLink,
        bridge: Option<(String, bool)>,
    },
    /// These two are shown by ARP or NDP alone, and so their findings have no witness and no flows.
    AddressNotAnnounced(Box<UnansweredRequests>),
    DuplicateAddress(Box<AddressConflict>),
    TooBig(Bottleneck),
    /// Full-size packets vanish after they leave by this interface.
    MtuBlackHole {
        link: NamedLink,
        mtu: u32,
    },
    /// Full-size packets vanish before they come in by this interface.
    MtuGap {
        link: NamedLink,
        mtu: u32,
        missing: u32,
    },
    PortClosed {
        found_no_socket: bool,
        /// Everything that does listen there, if that was read.
        listeners: Option<Vec<Listener>>,
        note: Option<PortNote>,
    },
    KernelDrop(DropNote),

    RateLimited {
        limiter: Limiter,
        link: NamedLink,
        queue_link: String,
    },

    // Sockets, and the inside of pods.
    /// `is_syn_queue` is whether the queue is that of the handshakes under way.
    AcceptQueueFull {
        listener: Listener,
        is_syn_queue: bool,
    },
    /// The pod's rule is not known if its namespace could not be read.
    PodRedirect {
        pod: NamedLink,
        side: PodSide,
        to: Endpoint,
        rule: Option<Explanation>,
        listeners: Option<Vec<Listener>>,
    },
    NoFreePort {
        pod: Option<NamedLink>,
        range: Sysctl,
    },
    /// The kernel refused the call with this `errno`, and the routes that are known do not say why.
    CallFailed {
        pod: Option<NamedLink>,
        error: i32,
    },

    // After the handshake.
    ConnectionReset(ResetSender),
    RequestUnanswered(UnansweredRequest),
    ConnectionClosed(ClosedRequest),
    /// The server closed an idle connection, with a FIN or a reset, as a request was on its way.
    ClosedWhenIdle {
        pause: Duration,
        is_reset: bool,
    },
    Tls(TlsFault),
    /// The server wants a header of the PROXY protocol and got none, or the reverse.
    ProxyHeader {
        is_missing: bool,
        skips_balancer: bool,
    },
    /// `is_probe` is for the node's own call to a pod that is not ready.
    HttpError {
        status: u16,
        is_probe: bool,
    },
    /// With no resetter, the packets after the pause were lost.
    IdleTimeout {
        pause: Duration,
        resetter: Option<ResetSender>,
    },
    /// Of `sent` requests that left for `peer`, `lost` had to be retransmitted.
    PacketLoss {
        peer: NamedNode,
        lost: u32,
        sent: u32,
    },

    // DNS. The witness has the question.
    DnsFailure(Rcode),
    /// The resolver answered another query, but not this one.
    DnsIgnored {
        answered: Arc<Dns>,
    },
    /// The resolver's search path makes many lookups miss. `example` is a name that it made, and the name that
    /// was then answered.
    SearchPath {
        misses: u64,
        lookups: u64,
        example: (String, String),
    },

    /// Every name that a lookup tried is NXDOMAIN.
    NameNotFound(FailedLookup),

    // Inferred from the lack of an answer.
    OutsidePodNetwork {
        networks: Vec<IpNet>,
        route: NamedRoute,
        pod: Option<PodPlacement>,
    },
    /// Nothing comes back through a tunnel. There is no peer for one whose outer packets are not read.
    TunnelSilent {
        peer: Option<NamedNode>,
        fault: Option<TunnelFault>,
    },
    NoReply {
        receiver: NamedEndpoint,
        hint: Option<SilenceHint>,
        answers_others: bool,
    },
    /// Another node's trace shows where the packet was lost. `guess` is what one node alone inferred.
    NeverArrived {
        packet: Box<MissingPacket>,
        guess: Box<Cause>,
    },

    // From the model of the datapath.
    Predicted(Box<Prediction>),
    /// The finding's culprit gives it this code. The model has the call fail so, or only leave and not be answered.
    OfCulprit(Code, Option<Box<Prediction>>),
    /// No packet was sent, so its finding has no witness.
    Simulated(Box<SimulatedFailure>),

    /// No packet has failed. The finding's `object` says what is wrong, and these are the client, the service and the backend
    /// of a call that shows it.
    Declared(Code, Option<Box<[NamedEndpoint; 3]>>),

    /// `count` is how often the same thing has changed during the trace.
    NodeChanged {
        change: Change,
        count: u32,
    },
}
