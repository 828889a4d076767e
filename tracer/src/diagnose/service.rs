//! Calls to a service that no rule translated.
//!
//! What becomes of such a call depends on the proxy's mode: it leaves by the default route, a rule rejects
//! it, or the node itself refuses it. So the finding keeps its code, and gains the cause.

use tracer_model::{
    net::Proto,
    record::{LinkKind, Tracking},
};

use super::{Code, Evidence, Finding, Label, case::Case, finding::list};

/// How an untranslated call can end.
const ENDS: [Code; 5] =
    [Code::NoReply, Code::NotMasqueraded, Code::NoRoute, Code::RuleDrop, Code::PortClosed];

pub fn explain(finding: Finding, case: &Case) -> Finding {
    let (flow, called) = (case.flow, case.flow.service());
    let is_untranslated =
        !flow.has_dnat() && !flow.progress.answered && ENDS.contains(&finding.code);
    if !is_untranslated {
        return finding;
    }
    let Some(service) = case.facts.service_at(called) else { return nameless(finding, case) };
    let name = &service.name;
    let is_foreign = service.addresses.contains(&called.address)
        && !service.ports.is_empty()
        && service.port(called.port, called.proto.0).is_none();
    if is_foreign {
        let ports = service.ports.iter().map(|it| format!("{} {}", Proto(it.proto), it.port));
        let (message, fix) = match called.proto.has_ports() {
            true => (
                format!("{name} has no {} port {}", called.proto, called.port),
                "call one of its ports, not a targetPort, or add this one to the service",
            ),
            false => (
                format!("{name} is a service, whose address answers on its ports alone"),
                "test it on one of its ports; a service that works need not answer a ping",
            ),
        };
        return restate(finding, message).node(format!("its ports: {}", list(ports))).fix(fix);
    }
    match case.trip.tracking {
        _ if finding.code != Code::NoReply => finding,
        Tracking::Untracked => restate(
            finding,
            format!("a rule keeps calls to {name} from conntrack, and so from NAT"),
        )
        .fix(
            "remove or narrow the NOTRACK rule (iptables -t raw -S); a node-local DNS cache \
             that is gone can leave one",
        ),
        _ => finding
            .node(format!("{name} is a service, yet no rule translated it"))
            .fix("check that kube-proxy is running on this node"),
    }
}

/// In IPVS mode the node holds each service's address on a dummy link, and does not know its name.
fn nameless(finding: Finding, case: &Case) -> Finding {
    let (facts, called) = (case.facts, case.flow.service());
    let mut own = facts.addresses().filter(|own| own.net.addr() == called.address);
    let dummy = own.find(|own| facts.link_is(Some(own.link), |kind| *kind == LinkKind::Dummy));
    let is_refused = finding.code == Code::PortClosed && facts.virtual_service(called).is_none();
    finding.also(dummy.filter(|_| is_refused).map(|own| {
        let link = facts.link_name(own.link);
        format!("the address is on {link}; if it is a service's, that has no port {}", called.port)
    }))
}

/// Leads with the cause, and keeps what the finding said as evidence.
fn restate(mut finding: Finding, message: String) -> Finding {
    finding.cause.clone_from(&message);
    let text = std::mem::replace(&mut finding.message, message);
    finding.evidence.insert(0, Evidence { label: Label::Seen, text });
    finding
}
