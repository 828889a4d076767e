//! The kernel's drop reasons, in words.

use tracer_model::{
    decision::Engine,
    record::{Dropped, IpsecFault, OvsEnd},
};

struct DropReasonText {
    /// The kernel's names for it; one that ends in `*` stands for all that start so.
    names: &'static [&'static str],
    /// For kernels and drops that name no reason: how the freeing function's name starts.
    functions: &'static [&'static str],
    meaning: &'static str,
    advice: &'static str,
}

macro_rules! reasons {
    ($([$($name:literal),*] [$($function:literal),*] $meaning:literal, $advice:expr;)+) => {
        const REASONS: &[DropReasonText] = &[$(DropReasonText {
            names: &[$($name),*],
            functions: &[$($function),*],
            meaning: $meaning,
            advice: $advice,
        }),+];
    };
}

const SENDER: &str = "check what the sender puts on the wire";
const OFFLOAD: &str =
    "turn off checksum offload on the sender's interface or tunnel (ethtool -K DEV tx off)";
const ROUTES: &str = "check the routes where it was dropped (ip route get ADDRESS)";
const STREAM: &str =
    "look for something between the two ends that rewrites or replays TCP segments";
pub(super) const FLOWS: &str = "follow the packet through the flows with ovs-appctl ofproto/trace";
const UNKNOWN: &str = "viptrace has no advice for this drop; please report it, with a capture";
const HIDDEN: &str = "let viptrace see which function dropped it: give it CAP_SYSLOG, and set \
                      kernel.kptr_restrict to 1 or less";

reasons! {
    ["NETFILTER_DROP"] ["nf_hook_slow", "nft_do_chain", "nf_queue", "nf_reinject", "nfqnl_reinject"]
        "netfilter dropped it", "list the rules (iptables-save, nft list ruleset)";
    ["OTHERHOST"] ["ip_rcv_core", "ip6_rcv_core"]
        "the frame was addressed to another MAC address", "delete the sender's neighbour entry (ip neigh del)";
    ["NO_SOCKET"] []
        "no socket listens on that port", "check that the server is running, and on which address and port";
    ["SOCKET_RCVBUFF", "SOCKET_BACKLOG"] ["udp_queue_rcv", "udpv6_queue_rcv"]
        "the socket's receive buffer was full", "have the program read faster, or give it a larger buffer";
    ["PROTO_MEM", "NOMEM", "PFMEMALLOC"] []
        "the kernel had no memory for it", "check the node's memory, and the tcp_mem and udp_mem limits";
    ["SOCKET_FILTER", "BPF_CGROUP_EGRESS", "SECURITY_HOOK"] []
        "a socket filter, cgroup program or security module refused it", "list the cgroup's programs (bpftool cgroup tree)";
    ["SOCKET_CLOSE", "QUEUE_PURGE"] []
        "its socket or queue was closed before it was read", "check why the program closed the socket";
    ["IP_CSUM", "TCP_CSUM", "UDP_CSUM", "ICMP_CSUM", "SKB_CSUM"] [] "its checksum was wrong", OFFLOAD;
    ["PKT_TOO_SMALL", "HDR_TRUNC", "DEV_HDR", "IPV6_BAD_EXTHDR", "IPV6_TOO_MANY_EXTHDRS", "TCP_FLAGS"] []
        "its headers were malformed or cut short", SENDER;
    ["IP_INHDR"] [] "its IP header was bad, or its time to live ran out", SENDER;
    ["IP_RPFILTER"] [] "the route back to its source does not use the interface that it came in on", ROUTES;
    ["IP_LOCAL_SOURCE"] [] "its source is one of the receiver's own addresses", "masquerade it, or find the second owner of that address";
    ["IP_INVALID_SOURCE", "IP_INVALID_DEST", "IP_LOCALNET"] []
        "it had an address that is not allowed on the wire, such as 127.0.0.1", "check what translates it to that address";
    ["IP_INADDRERRORS"] [] "it was not for the receiver, which does not forward", ROUTES;
    ["IP_INNOROUTES", "IP_OUTNOROUTES"] ["ip_error", "ip6_pkt_", "dst_discard"] "no usable route leads to its destination", ROUTES;
    [] ["ip_rcv_finish", "br_nf_pre_routing_finish"] "routing refused its source or destination", ROUTES;
    [] ["ip_forward", "ip6_forward"] "it could not be forwarded", ROUTES;
    ["IP_NOPROTO", "UNHANDLED_PROTO", "INVALID_PROTO"] []
        "nothing there handles its protocol", "load the protocol's module where it was dropped";
    ["IPV6DISABLED"] [] "IPv6 is disabled on the interface", "sysctl -w net.ipv6.conf.DEV.disable_ipv6=0";
    ["UNICAST_IN_L2_MULTICAST"] [] "it was a unicast packet in a multicast frame", SENDER;
    ["XFRM_POLICY"] [] "an IPsec policy refused it", "compare the two ends' policies (ip xfrm policy)";
    ["PKT_TOO_BIG"] ["ip_fragment", "ip6_fragment"] "it was too big for the interface and may not be fragmented", "lower the sender's MTU";
    ["DUP_FRAG", "FRAG_TOO_FAR", "FRAG_REASM_TIMEOUT"] ["ip_expire", "inet_frag"]
        "its fragments could not be put together", "look for lost fragments, or keep datagrams below the MTU";
    ["NEIGH_CREATEFAIL"] [] "the neighbour table was full", "raise the neighbour table's gc_thresh3";
    ["NEIGH_*"] ["arp_error_report", "ndisc_error_report", "neigh_"]
        "its next hop did not answer ARP or neighbour discovery", "check that the next hop is up";
    ["TC_INGRESS", "TC_EGRESS", "TC_*", "XDP"] ["veth_xdp_", "do_xdp_generic", "netif_receive_generic_xdp"]
        "a tc or XDP program dropped it", "list the interface's programs (bpftool net, tc filter show dev DEV ingress)";
    ["QDISC_*", "FQ_*", "CAKE_FLOOD"] []
        "the interface's queue was full or over its rate", "check the interface's qdisc (tc -s qdisc) and the pod's bandwidth limits";
    ["CPU_BACKLOG"] ["enqueue_to_backlog"] "the CPU's receive queue was full", "raise net.core.netdev_max_backlog";
    ["FULL_RING"] [] "the device's ring was full", "have the device's reader keep up, or enlarge the ring";
    ["DEV_READY"] [] "the interface was down", "bring the interface up, and its other end";
    [] ["netkit_"] "the netkit interface's other end was down, or its policy drops what no program takes", "check the interface (ip -d link), and that the CNI's agent has attached its programs";
    [] ["dev_forward_skb", "veth_"] "the interface's other end was down, or its MTU too small", "check the interface's other end";
    ["SKB_GSO_SEG", "SKB_BAD_GSO"] [] "it could not be cut into segments", "turn off segmentation offload (ethtool -K DEV gso off tso off)";
    ["VXLAN_VNI_NOT_FOUND", "VXLAN_INVALID_HDR"] ["vxlan_rcv"]
        "no VXLAN device here has its network identifier", "give both nodes the same VNI and port";
    ["NO_TX_TARGET", "VXLAN_NO_REMOTE", "TUNNEL_TXINFO"] ["vxlan_xmit", "ip_tunnel_xmit"]
        "the device had nowhere to send it: no tunnel endpoint or bridge port is known for it",
        "check the FDB entries (bridge fdb), and restart the CNI's agent if one is missing";
    ["LOCAL_MAC", "MAC_INVALID_SOURCE", "VXLAN_ENTRY_EXISTS"] []
        "its source MAC address was invalid or the receiver's own", "give each tunnel end a MAC address of its own";
    ["IP_TUNNEL_ECN"] [] "the tunnel's and the packet's ECN bits disagreed", SENDER;
    ["BRIDGE_INGRESS_STP_STATE"] [] "the bridge's port was not forwarding", "check the port's state (bridge link)";
    [] ["br_handle_frame", "br_forward", "br_flood", "br_dev_queue_push_xmit"]
        "the bridge did not pass it on to any port", "check the ports' state, MTU, isolation and hairpin mode (bridge -d link)";
    ["OVS_DROP_LAST_ACTION", "OVS_DROP_EXPLICIT*"] [] "Open vSwitch's flows had no output for it", FLOWS;
    ["OVS_DROP_METER"] [] "it was over the rate of an OpenFlow meter",
        "check the meters (ovs-ofctl -O OpenFlow13 meter-stats BRIDGE) and the pod's bandwidth limits";
    ["OVS_DROP_RECURSION_LIMIT", "OVS_DROP_DEFERRED_LIMIT"] [] "it went round in Open vSwitch too often", FLOWS;
    ["OVS_DROP_CONNTRACK"] ["ovs_ct_"] "Open vSwitch could not track or translate it",
        "check the conntrack table's room, and the zones' limits (ovs-appctl dpctl/ct-get-limits)";
    ["OVS_DROP_IP_TTL"] [] "its time to live ran out in Open vSwitch", FLOWS;
    ["OVS_DROP_FRAG_*"] ["ovs_fragment"] "Open vSwitch could not cut it into fragments", "lower the sender's MTU";
    [] ["ovs_dp_process_packet"] "the datapath could not hand it to ovs-vswitchd", "check that ovs-vswitchd is running";
    [] ["ovs_vport_send"] "it was too big for Open vSwitch's port", "check the port's MTU";
    ["OVS_*"] ["ovs_", "do_execute_actions", "do_output"] "an action of Open vSwitch's failed", FLOWS;
    [] ["wg_"] "WireGuard had no peer or no session for it", "check the device's peers (wg show)";
    [] ["xfrm", "esp"] "IPsec refused it", "see which counter in /proc/net/xfrm_stat rises";
    ["TCP_LISTEN_OVERFLOW"] [] "the listener's accept queue was full", "have the server accept faster, or raise its backlog";
    ["TCP_MD5*", "TCP_AO*", "TCP_AUTH_HDR"] [] "its TCP signature was missing or wrong", "give both ends the same key";
    ["TCP_ZEROWINDOW", "TCP_OFO_*"] [] "the receiver had no room for it", "have the program read faster";
    ["TCP_OLD_*", "TCP_OFOMERGE", "TCP_TOO_OLD_ACK"] [] "the receiver already had it", STREAM;
    ["TCP_RFC7323_*"] [] "its timestamp was older than the connection's last", STREAM;
    ["TCP_RESET"] [] "it was a reset, which the receiver acted on", STREAM;
    ["TCP_CLOSE", "TCP_ABORT_ON_DATA"] [] "the connection was already closed", "check why the program closed the connection";
    ["TCP_MINTTL"] [] "its time to live was below the socket's minimum", SENDER;
    ["TCP_*"] [] "it did not fit the connection's state or window", STREAM;
    [] ["tcp_", "udp", "sctp_", "icmp", "ping_"] "the receiver had no socket or no use for it", "check that the server is running, and on which address and port";
}

fn find(dropped: &Dropped) -> Option<&'static DropReasonText> {
    let Some(name) = &dropped.reason else {
        return REASONS.iter().find(|reason| dropped.freed_in(reason.functions));
    };
    let matches = |known: &&str| {
        known.strip_suffix('*').map_or(known == name, |start| name.starts_with(start))
    };
    REASONS.iter().find(|reason| reason.names.iter().any(matches))
}

/// Why a packet was dropped, as a clause.
pub(crate) fn explain_drop(dropped: &Dropped) -> String {
    if let Some(drop) = &dropped.program {
        return super::programs::explain(drop);
    }
    if let Some(verdict) = &dropped.ovs {
        let place = format!("table {} of {}", verdict.table, verdict.bridge);
        return match &verdict.end {
            OvsEnd::Drop => format!("a flow in {place} has no output for it"),
            OvsEnd::TableMiss => format!("no flow in {place} matches it"),
            OvsEnd::Failed(words) => format!("an action in {place} failed: {words}"),
            OvsEnd::Unresolved => "OVN's router has no MAC address for its next hop".to_owned(),
            OvsEnd::Controller => format!("a flow in {place} gave it to the controller"),
        };
    }
    if let Some(IpsecFault::NoState { .. }) = dropped.ipsec.as_deref() {
        return "IPsec has no state for it".to_owned();
    }
    match (find(dropped), &dropped.reason, &dropped.function) {
        _ if dropped.table_full && dropped.engine() == Engine::Netfilter => {
            "the conntrack table was full".to_owned()
        }
        (Some(reason), ..) => reason.meaning.to_owned(),
        (None, Some(name), _) => {
            format!("the kernel calls it \"{}\"", name.to_lowercase().replace('_', " "))
        }
        (None, None, Some(function)) => format!("{function} gave no reason"),
        (None, None, None) => "the kernel gave no reason".to_owned(),
    }
}

pub(super) fn advice(dropped: &Dropped) -> &'static str {
    match find(dropped) {
        Some(reason) => reason.advice,
        None if dropped.is_anonymous() => HIDDEN,
        None => UNKNOWN,
    }
}
