//! How a simulated call fails, and how its path differs from a working one.

use tracer_model::finding::{
    Failure, LastSeen, PathDifference, PathInput, PathStep, Place, Prediction,
};

use super::{
    draft::{Draft, EvidenceLabel::Also, link_or_node},
    reasons::explain_drop,
};

/// The subject of a sentence about a place. `is_named` is whether there are several nodes to tell apart.
pub(super) fn who(place: &Place, is_named: bool) -> String {
    let on_node = if is_named { format!(" on {}", place.node) } else { String::new() };
    match &place.pod {
        Some(pod) if let Some(name) = &pod.name => format!("pod {name}{on_node}"),
        Some(pod) => format!("the pod behind {}{on_node}", pod.link),
        None if is_named => place.node.clone(),
        None => "the node".to_owned(),
    }
}

impl Draft<'_> {
    /// For a finding whose cause comes from the model: what that says happens, and what the trace saw of it.
    pub(super) fn predicted(self, prediction: Option<&Prediction>) -> Self {
        let (witness, source) = (self.witness, self.source());
        let message = match prediction {
            Some(Prediction { node, pod, failure, .. }) => {
                let named = self.node_name();
                let node = node.as_deref().or(named).unwrap_or_default().to_owned();
                describe(failure, &who(&Place { node, pod: pod.clone() }, named.is_some()))
            }
            None => format!("nothing came back from {}", witness.service),
        };
        let draft = self.translation();
        let mut draft = match &witness.last_seen {
            LastSeen::DeliveredToPod => {
                draft.packet(format!("was delivered to {}", link_or_node(&witness.out_link)))
            }
            LastSeen::DeliveredToNode => draft.packet("reached the node itself"),
            LastSeen::Left => draft
                .left(witness.tunnel.map(|it| format!(" inside {}", it.outer)).unwrap_or_default()),
            LastSeen::Inside => {
                draft.packet(format!("came from {source}, and was not seen to leave"))
            }
            LastSeen::Unsent => draft.packet("was made, and no packet of it was seen on the node"),
            LastSeen::Dropped { dropped, link } => {
                let place = link
                    .as_ref()
                    .map(|link| format!(" in the pod behind {link}"))
                    .unwrap_or_default();
                draft.packet(format!("was dropped{place}: {}", explain_drop(dropped)))
            }
        };
        draft.wording.message = message;
        let Some(Prediction { pod, failure, inputs, .. }) = prediction else { return draft };
        let draft = inputs.iter().fold(draft, |draft, it| draft.node(input(it, pod.is_some())));
        let hedge = format!(
            "if the network does route pod addresses back, {} is down or filtered instead",
            witness.tuple.dst
        );
        draft.add_if(matches!(failure, Failure::NotMasqueraded(_)), Also, &hedge).fix(advice(
            failure,
            pod.is_some(),
            !witness.translators.is_empty(),
        ))
    }
}

pub(super) fn input(input: &PathInput, is_in_pod: bool) -> String {
    let whose = if is_in_pod { "the pod's " } else { "" };
    match input {
        PathInput::Route(route) => format!("{whose}route: {route}"),
        PathInput::RouteBack(route) => format!("{whose}route back: {route}"),
        PathInput::MainRoute(route) => format!("{whose}main table: {route}"),
        PathInput::Sysctl { name, value } => format!("{whose}{name} = {value}"),
    }
}

/// What to do while no culprit is known. `is_by_programs` is whether BPF programs translated the call.
pub(super) fn advice(failure: &Failure, is_in_pod: bool, is_by_programs: bool) -> &'static str {
    use Failure::*;
    match failure {
        NoRoute { .. } | NoSourceAddress if is_in_pod => {
            "give the pod an address and a default route: check its CNI configuration, and what else changes its routes, such as a second network or a VPN"
        }
        Misrouted { .. } | OtherInterface { .. } | ReversePath { .. } if is_in_pod => {
            "in the pod, route the cluster's ranges and its clients by its interface to the node; a VPN or a second network has to leave them out"
        }
        NoRoute { .. } => {
            "add a route to it, or remove what refuses it; if it is a pod's, check that the pod exists and restart the CNI's agent"
        }
        Misrouted { .. } => {
            "restart the CNI's agent on this node, so that it writes its routes again, and narrow any ip rule that comes before them"
        }
        NotForwarding { .. } => "turn forwarding on with sysctl, and keep that in /etc/sysctl.d",
        ReversePath { .. } => {
            "route the source back through that interface, or set its rp_filter to 2"
        }
        TtlExpired { .. } | RoutingLoop { .. } => {
            "look for a loop, in which the next hop routes it back here, and at the sender's TTL"
        }
        MartianLoopback => {
            "call the node's own address in place of localhost; kube-proxy serves NodePorts there only in iptables mode, with --iptables-localhost-nodeports"
        }
        Hairpin { .. } => {
            "turn hairpin mode on: the CNI's hairpinMode, or the kubelet's --hairpin-mode=hairpin-veth; a promiscuous bridge does not stand in for it"
        }
        OwnPacket(_) if is_by_programs => {
            "have the eBPF dataplane give such a call another source, or translate services at connect()"
        }
        OwnPacket(_) | DirectReturn(_) => {
            "restart kube-proxy, which writes the KUBE-MARK-MASQ and KUBE-POSTROUTING rules that masquerade such a call"
        }
        TunnelSourceGone { .. } => {
            "restart the CNI's agent, so that it makes the tunnel again with the node's present address, and keep that address from changing"
        }
        Untranslated(_) => {
            "check that kube-proxy is running on this node, and that no NOTRACK rule exempts the call from NAT"
        }
        NotMasqueraded(_) => {
            "masquerade pod traffic that leaves the cluster (the CNI's ipMasq or natOutgoing, or ip-masq-agent)"
        }
        ForeignSource(_) => {
            "give the node that address or route it there, or correct the SNAT rule"
        }
        // Only a snapshot shows these, and then with a culprit.
        _ => "",
    }
}

pub(super) fn describe(failure: &Failure, who: &str) -> String {
    use Failure::*;
    match failure {
        NoFreePort => format!("{who} has no free source port"),
        NoSourceAddress => format!("{who} has no address to send from"),
        NoListener(at) => {
            format!("{who} takes the packet for {at} itself, and no socket there is waiting for it")
        }
        WrongReply(from) => {
            format!("the reply goes to the client from {from}, which it did not call")
        }
        NoRoute { to, kind: None } => format!("{who} has no route to {to}"),
        NoRoute { to, kind: Some(kind) } => format!("{who} routes {to} as {kind}"),
        NotForwarding { link } => format!("{who} does not forward packets from {link}"),
        MartianSource(source) => {
            format!("{who} drops a packet from {source}, which is its own address, as a martian")
        }
        OwnPacket(source) => {
            format!("{who} gets its own call back, with its own address {source} as source")
        }
        DirectReturn(backend) => format!(
            "{who} sends the call on to {backend} with no SNAT, so the backend answers the client directly, from the wrong address"
        ),
        MartianLoopback => format!("{who} cannot route a loopback address on another interface"),
        ReversePath { source, link } => {
            format!("the reverse path filter of {who} drops what comes from {source} on {link}")
        }
        TtlExpired { to } => {
            format!("the packet's time to live runs out on its way from {who} to {to}")
        }
        RoutingLoop { to } => format!("the packets for {to} go round in a loop through {who}"),
        TooBig { link, mtu } => {
            format!("the packet is too big for {link} of {who}, whose MTU is {mtu}")
        }
        RuleDrop => format!("a rule of {who} drops the packet"),
        XfrmDrop => format!("an xfrm policy of {who} stops the packet"),
        NoRealServer => format!("the IPVS service of {who} has no real server"),
        // The one who asks may be a neighbour outside.
        Unresolved { address, link } if address.is_ipv6() => {
            format!("neighbour discovery for {address} on {link} of {who} gets no answer")
        }
        Unresolved { address, link } => {
            format!("ARP for {address} on {link} of {who} gets no answer")
        }
        WrongMac(mac) => {
            format!("a frame for {mac} does not reach the interface that it is meant for")
        }
        LinkDown { link } => format!("{link} of {who} carries no packets"),
        PortBlocks { link } => format!("the bridge of {who} passes no frames on its port {link}"),
        Hairpin { link } => {
            format!("the bridge of {who} does not send a frame back out of its port {link}")
        }
        TcDrop { link } => format!("traffic control on {link} of {who} drops the packet"),
        NoFdbEntry { mac, link } => format!("{link} of {who} has no remote end for {mac}"),
        TunnelToSelf { remote, link } => {
            format!("the tunnel {link} of {who} sends to {remote}, which is its own address")
        }
        TunnelSourceGone { source, link } => {
            format!("the tunnel {link} of {who} sends from {source}, which it does not have")
        }
        NoTunnelDevice => format!("{who} has no device that takes the tunnel's packets"),
        Untranslated(service) => {
            format!("the call to the service at {service} leaves {who} with no translation")
        }
        NotMasqueraded(source) => format!(
            "the packet leaves {who} with no SNAT, so the reply to {source} does not come back there"
        ),
        ForeignSource(source) => {
            format!("the packet leaves {who} from {source}, which is not one of its addresses")
        }
        Misrouted { to, link } => format!(
            "the packet for {to} leaves {who} by {link}, and not by a route that leads there"
        ),
        OtherInterface { link } => format!(
            "the reply leaves {who} by {link}, and its request came in by another interface"
        ),
    }
}

pub(super) fn difference(difference: &PathDifference) -> String {
    let PathDifference { working_client, working_backend, failing, working } = difference;
    let [failing, working] = [failing, working].map(|step| match step {
        None => "gets no further".to_owned(),
        Some(PathStep::Route(route)) => format!("takes the route {route}"),
        Some(PathStep::Dnat) => "has its destination translated".to_owned(),
        Some(PathStep::Snat) => "has its source translated".to_owned(),
        Some(PathStep::Encap(remote)) => format!("goes in a tunnel to {remote}"),
        Some(PathStep::UndoNat) => "has its reply translated back".to_owned(),
        Some(PathStep::Leave) => "leaves the node".to_owned(),
        Some(PathStep::Deliver) => "is delivered".to_owned(),
    });
    format!(
        "the call from {working_client} to {working_backend} is answered; the two first differ where that one {working}, and this one {failing}"
    )
}
