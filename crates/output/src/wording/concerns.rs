//! What a check finds.

use tracer_model::{finding::Place, net::Proto, record::OvsDaemon};
use tracer_reach::{Concern, NodePair, Overlapped, Property};

use super::{
    describe,
    draft::{
        EvidenceLabel::{self, Also, Node, Seen},
        Wording, counted, list,
    },
    failure::who,
};

fn new(
    message: impl Into<String>,
    evidence: impl IntoIterator<Item = (EvidenceLabel, String)>,
    fix: impl Into<String>,
) -> Wording {
    Wording {
        message: message.into(),
        evidence: evidence.into_iter().collect(),
        fix: fix.into(),
        ..Wording::default()
    }
}

pub(crate) fn concern(concern: &Concern) -> Wording {
    use Concern::*;
    match concern {
        Failure(finding) => describe(finding),
        NoServiceRules { has_chains } => new(
            "nothing on this node translates the addresses of services, so no pod can call one",
            [(Node, match has_chains {
                true => "kube-proxy's chains are there, and no rule in them is for a service",
                false => "it has no rules of kube-proxy in iptables or nftables, no IPVS service, and no eBPF dataplane",
            }.to_owned())],
            "restart kube-proxy on this node, which writes them again, and find what flushed them, such as a firewall's reload",
        ),
        StaleProxyRules(backends) => new(
            "kube-proxy keeps only one set of rules current, and an old one may translate first",
            [(Node, format!("services have rules in {}", list(backends)))],
            "flush the set that kube-proxy no longer writes, or restart the node",
        ),
        MixedBackends(counts) => new(
            "iptables-legacy and nftables both have rules: either can drop what the other accepts, and each tool lists only its own",
            [(Node, list(counts.iter().map(|(backend, count)| format!("{count} in {backend}"))))],
            "have kube-proxy, the CNI and the firewall use the same backend",
        ),
        NoEndpoints(services) => new(
            "some services have no endpoint that this node may use",
            [(Node, list(services))],
            "if they should answer, see why their pods are not ready (kubectl get endpointslices)",
        ),
        ConntrackNearlyFull { entries, limit } => new(
            "the conntrack table is nearly full, and a full one drops new connections",
            [(Node, format!("{entries} of {limit} entries are in use"))],
            "raise net.netfilter.nf_conntrack_max (kube-proxy's --conntrack-max-per-core), or find what opens so many connections",
        ),
        Concern::OvsDaemon(daemon) => new(
            "Open vSwitch passes no new connection without its daemon",
            [(Node, format!("ovs-vswitchd {}", if *daemon == self::OvsDaemon::Hung { "does not answer" } else { "is not running" }))],
            "read its log, and start it again",
        ),
        EbpfDataplane(link) => new(
            "an eBPF dataplane may rewrite a service's address at connect(), before there is a packet",
            [(Node, link.as_ref().map_or("a cgroup has a program at a socket hook".to_owned(), |it| format!("the node has the interface {it}")))],
            "tracing a service shows the calls that are made meanwhile; for an older connection, trace the pod",
        ),
        DuplicateAddress { address, holders } => new(
            format!("{address} has two holders"),
            holders.iter().map(|(place, link): &(Place, _)| (Node, format!("{} has it on {link}", who(place, false)))),
            "remove it from one, or have that pod made again, and find what assigns it twice",
        ),
        Overlap { network, link, other } => new(
            format!("the subnet {network} of {link} overlaps another network, and takes its packets"),
            [(Node, match other {
                Overlapped::Subnet(net, link) => format!("{link} has the subnet {net}"),
                Overlapped::OtherNodesPods(net) => format!("another node's pods have {net}"),
                Overlapped::Service(at) => format!("a service is at {at}"),
            })],
            "remove the interface that is not in use, or give it another subnet (for docker0, Docker's bip)",
        ),
        HairpinOff(ports) => new(
            "a pod may be unable to reach itself through its service",
            [(Node, format!("hairpin mode is off on {}", list(ports)))],
            "if pods call themselves, set \"hairpinMode\": true in the CNI configuration",
        ),
        TunnelMtu { tunnel: (tunnel, inner), uplink: (uplink, outer), pods, fitting } => new(
            format!("pods' largest packets do not fit {uplink} once {tunnel} wraps them, so they rely on fragments or path MTU discovery"),
            [(Node, format!("the MTU is {pods} on pods' interfaces, {inner} on {tunnel} and {outer} on {uplink}"))],
            format!("if large transfers hang, set the CNI's MTU to {fitting} or less"),
        ),
        ForwardingOff { sysctl } => {
            new("the node does not forward its pods' packets", [(Node, format!("{sysctl} = 0"))], format!("sysctl -w {sysctl}=1"))
        }
        BridgeSkipsRules { bridge, sysctl, value } => new(
            format!(
                "a pod cannot call a service whose backend is also on {bridge}, for the reply is not translated, unless \
                 kube-proxy masquerades everything"
            ),
            [(Node, value.as_ref().map_or("the br_netfilter module is not loaded".to_owned(), |it| format!("{sysctl} = {it}")))],
            format!("{}sysctl -w {sysctl}=1", if value.is_none() { "modprobe br_netfilter && " } else { "" }),
        ),
        PodRangesOverlap(both) => new(
            "two nodes give their pods the same addresses",
            both.iter().map(|(node, net)| (Node, format!("{node} routes {net} to its own pods"))),
            "compare their podCIDRs (kubectl get nodes -o yaml); a node that was cloned or joined again can keep an old bridge",
        ),
        Odd { property, nodes, usual, peers } => new(
            format!("{} in {}", differs(nodes), self::property(*property)),
            [
                (Node, list(nodes.iter().map(|(node, value)| format!("{node} has {value}")))),
                (Node, format!("{} {usual}", if *peers == 1 { "1 node has".to_owned() } else { format!("{peers} nodes have") })),
            ],
            "nothing, if that is meant; otherwise look here first when only those nodes fail",
        ),
        Unanswered { pairs, tunnel, underlay_answers } => unanswered(pairs, *tunnel, *underlay_answers),
        FullSizeLost { pairs, length } => new(
            format!("the network {} loses full-size packets, and sends no ICMP error", between(pairs)),
            [
                (Seen, format!("a small echo request in the pod network was answered, and one of {length} bytes was not")),
                (Seen, self::pairs(pairs)),
            ],
            "lower the CNI's MTU to what that network carries, less the tunnel's headers, or raise that network's",
        ),
    }
}

fn unanswered(
    pairs: &[NodePair],
    tunnel: Option<(Proto, Option<u16>)>,
    underlay_answers: bool,
) -> Wording {
    let traffic = match tunnel {
        Some((_, Some(port))) => format!("UDP port {port}"),
        Some((Proto::UDP, None)) => "the tunnel's UDP port".to_owned(),
        Some((proto, None)) => format!("IP protocol {}", proto.0),
        None => "packets with pods' addresses".to_owned(),
    };
    let (underlay, fix) = match underlay_answers {
        true => (
            "the nodes' own addresses do answer",
            format!("allow {traffic} in the firewall or security group there"),
        ),
        false => (
            "the nodes' own addresses do not answer either, as when a firewall allows no ICMP",
            format!(
                "see that the nodes reach each other, and allow {traffic} in the firewall or security group there"
            ),
        ),
    };
    let evidence = [
        (Seen, format!("no echo request in the pod network was answered: {}", self::pairs(pairs))),
        (Seen, underlay.to_owned()),
        (Also, "nothing in the snapshots of those nodes stops it".to_owned()),
    ];
    new(
        format!(
            "{traffic} {} not get through {}",
            if tunnel.is_some() { "does" } else { "do" },
            between(pairs)
        ),
        evidence,
        fix,
    )
}

fn between(pairs: &[NodePair]) -> String {
    match (NodePair::common(pairs), pairs) {
        (Some(node), _) => format!("to and from {node}"),
        (_, [NodePair { from, to }]) => format!("between {from} and {to}"),
        _ => format!("between {} of nodes", counted(pairs.len() as u64, "pair")),
    }
}

fn pairs(pairs: &[NodePair]) -> String {
    list(pairs.iter().map(|NodePair { from, to }| format!("{from} → {to}")))
}

fn differs(nodes: &[(String, String)]) -> String {
    match nodes {
        [(only, _)] => format!("{only} differs from its peers"),
        _ => format!("{} nodes differ from their peers", nodes.len()),
    }
}

fn property(property: Property) -> String {
    match property {
        Property::Kernel => "the kernel's release",
        Property::ProxyMode => "kube-proxy's mode",
        Property::ProxyBackend => "where kube-proxy keeps its rules",
        Property::UplinkMtu => "the uplink's MTU",
        Property::PodMtu => "the pods' MTU",
        Property::Tunnels => "tunnel devices",
        Property::ConntrackLimit => "net.netfilter.nf_conntrack_max",
        Property::Sysctl(key) => return key.name(None),
    }
    .to_owned()
}
