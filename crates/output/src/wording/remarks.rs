//! What other flows, other nodes and the node's own entries add to a finding.

use tracer_model::{
    finding::{Finding, Remark, RouteChoice},
    rule::Shadowed,
};

use super::{
    changes,
    draft::{EvidenceLabel::*, Wording, noun, rule_line},
    nodes::carrier,
    patterns::{self, pattern},
    programs,
};

pub(super) fn add(wording: &mut Wording, finding: &Finding) {
    let mut arrivals = Vec::new();
    for remark in &finding.remarks {
        match remark {
            Remark::Arrived { headers, direction, from, to } => {
                let (noun, carrier) = (noun(headers.transport, *direction), carrier(headers));
                arrivals.push((Seen, format!("the {noun} left {from}{carrier} and reached {to}")));
            }
            Remark::WorkedUntil(change) => {
                wording.add(Also, format!("this worked until {}", changes::describe(change)));
            }
            Remark::Route(choice) => add_route(wording, choice),
            Remark::Shadowed(shadowed) => add_shadowed(wording, shadowed, finding),
            Remark::OtherTunnelEnd { sent_to, came_from } => {
                wording.add(Seen, format!("the request went in the tunnel to {sent_to}, and the reply came from {came_from}"));
                wording.fix = format!(
                    "if {} is a second address of that node, have the node advertise {}, which it sends from (the \
                     kubelet's --node-ip); otherwise, {}",
                    sent_to.address, came_from.address, wording.fix
                );
            }
            Remark::ServiceMap { service, is_no_pod } => {
                if let Some(witness) = &finding.witness {
                    programs::add_service_map(wording, service, *is_no_pod, witness);
                }
            }
            Remark::Xdp { link, program, drops } => wording.add(Also, programs::unseen_xdp(link, program, *drops)),
            Remark::Differs(it) => wording.add(Also, super::failure::difference(it)),
            Remark::Policies(verdict) => super::policies::add_remark(wording, verdict),
            Remark::ClusterDns(dns) => wording.add(Also, format!("this nameserver is not the cluster's DNS service, which is {dns}")),
            Remark::MissedProbe => {
                wording.fix.insert_str(0, "trace the call again; if no drop shows then either, ");
                wording.add(Also, "the kernel skipped a probe at that moment, so the packet may have been dropped unseen".to_owned());
            }
            Remark::Truncated(answer) => wording.add(Also, format!(
                "this is a DNS client's retry over TCP: the answer for {} {} did not fit a datagram, so that name does not resolve",
                answer.kind, answer.name
            )),
            Remark::Pattern(found) => wording.add(Also, pattern(found)),
            Remark::DisprovingFlow(it) => wording.add(Also, patterns::counterevidence(*it)),
            Remark::Overflow => wording.add(Also, patterns::OVERFLOW.to_owned()),
            Remark::PortScan(probing) => patterns::probing(wording, *probing),
            Remark::ReceiverNotTraced { node } => {
                let text = format!("the node that it was sent to, {node}, was not being traced then");
                wording.add(Also, text);
            }
            Remark::ReceiverFiltered { node, subject, address } => {
                wording.add(Also, format!("{node} traced {subject}, which may not show this packet; trace {address} there"));
            }
        }
    }
    if let Some(other) = finding.same_as {
        let text =
            format!("this has the same cause as finding {other}, which now counts its flows");
        wording.add(Also, text);
    }
    wording.evidence.splice(..0, arrivals);
}

fn add_route(wording: &mut Wording, choice: &RouteChoice) {
    let RouteChoice { route, mark, shadowed, neighbour } = choice;
    let mut lines = Vec::from_iter(route.as_ref().map(|route| format!("route: {route}")));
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
    wording.evidence.extend(lines.into_iter().map(|line| (Node, line)));
}

fn add_shadowed(wording: &mut Wording, Shadowed { rule_path, to }: &Shadowed, finding: &Finding) {
    let Some(first) = finding.witness.as_ref().and_then(|witness| witness.dnat.as_deref()) else {
        return;
    };
    wording.add(Rule, format!("in force, and perhaps left over: {}", rule_line(first)));
    wording.add(Rule, format!("shadowed by it, and leading to {to}: {}", rule_line(rule_path)));
    wording.fix = match first.backend == rule_path.backend {
        true => format!(
            "if {to} is the live backend, delete the leftover rule in {} and the jump to it",
            first.place()
        ),
        false => format!(
            "if {to} is the live backend, delete the leftover rules in {}, which the tools for {} do not list",
            first.backend, rule_path.backend
        ),
    };
}
