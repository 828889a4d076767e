//! A pod that reaches itself through its service.

use super::{Code, Finding, case::Case};
use crate::flow::Direction;

fn calls_itself(case: &Case) -> bool {
    let flow = case.flow;
    flow.has_dnat()
        && flow.translated.dst == flow.original.src
        && case.trip.direction == Direction::Original
        && !case.facts.is_local(flow.original.src)
}

pub fn not_masqueraded(case: &Case) -> Option<Finding> {
    let trip = case.trip;
    let (link, _) = trip.sent.filter(|&(link, _)| case.facts.is_exit(link))?;
    if !calls_itself(case) || trip.tuple.src != trip.tuple.dst {
        return None;
    }
    let pod = trip.tuple.dst;
    let message =
        format!("the pod at {pod} got its own packet back, with its own address as source");
    let finding = Finding::new(Code::HairpinNotMasqueraded, pod, message)
        .seen(format!("{}, the client itself", case.translation()?))
        .seen(format!("no SNAT followed: it left by {} as {}", case.link(link), trip.tuple))
        .seen(case.loss().map(|_| "the pod dropped it for having a local source".to_owned()))
        .fix(format!(
            "restore kube-proxy's rule that marks traffic from the endpoint itself (-s {pod} -j \
             KUBE-MARK-MASQ) and the MASQUERADE in KUBE-POSTROUTING; restarting kube-proxy does both"
        ));
    Some(finding)
}

pub fn blocked(case: &Case) -> Option<Finding> {
    let trip = case.trip;
    let port = case.facts.link(trip.entry?).filter(|port| port.hairpin == Some(false))?;
    let bridge = case.facts.bridge_of(port.index)?;
    // A rule that drops the packet, and not just the copy that lost its entry, is a cause of its own.
    let by_rule = case.loss().is_some_and(|loss| loss.dropped.by_netfilter())
        && trip.tracking.entry().is_some();
    if !calls_itself(case) || trip.arrived() || by_rule {
        return None;
    }
    let message = format!(
        "{} did not send the packet back out of {}, the port that it came in on",
        bridge.name,
        case.link(port.index)
    );
    let promiscuous = format!(
        "{} is promiscuous, but this kernel strips the conntrack entry from the copy that it passes up, \
         so promiscuous mode does not stand in for hairpin mode",
        bridge.name
    );
    let finding = Finding::new(Code::HairpinBlocked, &bridge.name, message)
        .seen(format!("{}, the client itself", case.translation()?))
        .seen(case.outcome())
        .node(format!("hairpin mode is off on {}", port.name))
        .node(bridge.promiscuous.then_some(promiscuous))
        .fix(format!(
            "ip link set {} type bridge_slave hairpin on; for every pod, set \"hairpinMode\": true in \
             the CNI configuration or the kubelet's --hairpin-mode=hairpin-veth",
            port.name
        ));
    Some(finding)
}
