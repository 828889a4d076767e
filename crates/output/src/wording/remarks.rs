//! What other flows, other nodes and the node's own entries add to a finding.

use tracer_model::{
    finding::{Finding, Remark, RouteChoice},
    rule::Shadowed,
};

use super::{
    changes,
    draft::{EvidenceLabel, Wording, noun, rule_line},
    nodes::carrier,
    patterns::{self, pattern},
    programs,
};

pub(super) fn add(wording: &mut Wording, finding: &Finding) {
    let mut arrivals = Vec::new();
    for remark in &finding.remarks {
        let text = match remark {
            Remark::Arrived { headers, direction, from, to } => {
                let noun = noun(headers.transport, *direction);
                arrivals.push((
                    EvidenceLabel::Seen,
                    format!("the {noun} left {from}{} and reached {to}", carrier(headers)),
                ));
                continue;
            }
            Remark::WorkedUntil(change) => {
                format!("this worked until {}", changes::describe(change))
            }
            Remark::Route(choice) => {
                add_route(wording, choice);
                continue;
            }
            Remark::Shadowed(shadowed) => {
                add_shadowed(wording, shadowed, finding);
                continue;
            }
            Remark::OtherTunnelEnd { sent_to, came_from } => {
                wording.evidence.push((
                    EvidenceLabel::Seen,
                    format!("the request went in the tunnel to {sent_to}, and the reply came from {came_from}"),
                ));
                wording.fix = format!(
                    "if {} is a second address of that node, have the node advertise {}, which it sends from (the \
                     kubelet's --node-ip); otherwise, {}",
                    sent_to.address, came_from.address, wording.fix
                );
                continue;
            }
            Remark::ServiceMap { service, is_no_pod } => {
                if let Some(witness) = &finding.witness {
                    programs::add_service_map(wording, service, *is_no_pod, witness);
                }
                continue;
            }
            Remark::Xdp { link, program, drops } => programs::unseen_xdp(link, program, *drops),
            Remark::MissedProbe => {
                wording.fix =
                    format!("trace the call again; if no drop shows then either, {}", wording.fix);
                "the kernel skipped a probe at that moment, so the packet may have been dropped unseen".to_owned()
            }
            Remark::Truncated(answer) => format!(
                "this is a DNS client's retry over TCP: the answer for {} {} did not fit a datagram, so that name does not resolve",
                answer.kind, answer.name
            ),
            Remark::Pattern(found) => pattern(found),
            Remark::Counterevidence(against) => patterns::counterevidence(*against),
            Remark::Overflow => patterns::OVERFLOW.to_owned(),
            Remark::Probing(probing) => {
                patterns::probing(wording, *probing);
                continue;
            }
            Remark::ReceiverNotTraced { node } => {
                format!("the node that it was sent to, {node}, was not being traced then")
            }
            Remark::ReceiverFiltered { node, subject, address } => {
                format!(
                    "{node} traced {subject}, which may not show this packet; trace {address} there"
                )
            }
        };
        wording.evidence.push((EvidenceLabel::Also, text));
    }
    if let Some(other) = finding.same_as {
        wording.evidence.push((
            EvidenceLabel::Also,
            format!("this has the same cause as finding {other}, which now counts its flows"),
        ));
    }
    wording.evidence.splice(..0, arrivals);
    wording.evidence.sort_by_key(|(label, _)| *label);
}

fn add_route(
    wording: &mut Wording,
    RouteChoice { route, mark, shadowed, neighbour }: &RouteChoice,
) {
    let mut lines = Vec::new();
    lines.extend(route.as_ref().map(|route| format!("route: {route}")));
    lines.extend(mark.map(|mark| format!("the packet had the mark {mark:#x}")));
    lines.extend(shadowed.as_ref().map(|route| format!("that route shadows {route}")));
    if let Some(entry) = neighbour {
        lines.push(format!(
            "its next hop has a permanent entry, which the kernel never checks: {entry}"
        ));
        wording.fix = format!(
            "check that {0} still has the address {1}, and if not: ip neigh del {0} dev {2}; otherwise, {3}",
            entry.address, entry.mac, entry.link, wording.fix
        );
    }
    // The cause's own sentences may have given the route.
    lines.retain(|line| !wording.evidence.iter().any(|(_, known)| known == line));
    wording.evidence.extend(lines.into_iter().map(|line| (EvidenceLabel::Node, line)));
}

fn add_shadowed(wording: &mut Wording, Shadowed { trail, to }: &Shadowed, finding: &Finding) {
    let Some(first) = finding.witness.as_ref().and_then(|witness| witness.dnat.as_deref()) else {
        return;
    };
    wording.evidence.extend([
        (EvidenceLabel::Rule, format!("in force, and perhaps left over: {}", rule_line(first))),
        (EvidenceLabel::Rule, format!("shadowed by it, and leading to {to}: {}", rule_line(trail))),
    ]);
    wording.fix = match first.backend == trail.backend {
        true => format!(
            "if {to} is the live backend, delete the leftover rule in {} and the jump to it",
            first.place()
        ),
        false => format!(
            "if {to} is the live backend, delete the leftover rules in {}, which the tools for {} do not list",
            first.backend, trail.backend
        ),
    };
}
