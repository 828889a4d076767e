//! Rules that drop, and services that do not translate.

use tracer_model::{
    cluster::{Endpoint, ObjectName, ServicePort},
    finding::EmptyService,
    named::NamedNode,
    net::{Direction, Proto},
    rule::{Action, Backend, Explanation},
};

use super::{
    draft::{Draft, Label, link_or_node, list},
    reasons::explain_drop,
};

pub(super) fn no_endpoints<'a>(
    draft: Draft<'a>,
    service: &str,
    shown_by: &EmptyService,
    endpoints: &[Endpoint],
) -> Draft<'a> {
    let draft = draft.packet("was dropped before any DNAT");
    let (draft, is_local_only) = match shown_by {
        EmptyService::Rule(rule) => {
            (draft.cite(rule), matches!(&rule.trail.no_endpoints, Some(it) if it.local_only))
        }
        EmptyService::Ipvs(empty) => {
            let text = match empty.servers.len() {
                0 => format!(
                    "the IPVS service {} ({}) has no real server",
                    empty.address, empty.scheduler
                ),
                count => format!(
                    "all {count} real servers of the IPVS service {} have weight 0",
                    empty.address
                ),
            };
            (draft.node(text), false)
        }
    };
    if is_local_only {
        let nodes = list(endpoints.iter().filter(|it| it.ready).filter_map(|it| it.node.as_ref()));
        return draft
            .message(format!(
                "{service} has no local endpoints, and its traffic policy allows no others"
            ))
            .add_if(!nodes.is_empty(), Label::Node, &format!("its ready pods run on {nodes}"))
            .fix(
                "send this traffic to a node that runs one of its pods, or set the service's \
                 externalTrafficPolicy or internalTrafficPolicy to Cluster",
            );
    }
    let not_ready = list(endpoints.iter().filter(|it| !it.ready).map(|it| match &it.pod {
        Some(pod) => format!("{pod} ({})", it.address),
        None => it.address.to_string(),
    }));
    draft
        .message(format!("{service} has no ready endpoint"))
        .add_if(!not_ready.is_empty(), Label::Node, &format!("not ready: {not_ready}"))
        .also("a pod that is not ready is left out of its service, but its own address and DNS name still answer".to_owned())
        .fix(
            "see why its pods are not ready (kubectl describe pod), and that the service's selector \
             matches them (kubectl get endpointslices)",
        )
}

pub(super) fn no_such_port<'a>(
    draft: Draft<'a>,
    service: &ObjectName,
    ports: &[ServicePort],
    rule: Option<&Explanation>,
) -> Draft<'a> {
    let called = draft.witness.service.at;
    let draft = match (rule, draft.dropped()) {
        (Some(rule), _) => draft.packet("was not translated, and a rule stopped it").cite(rule),
        (None, Some((dropped, _))) => {
            draft.packet(format!("was not translated, and was dropped: {}", explain_drop(dropped)))
        }
        (None, None) => draft.packet("was not translated"),
    };
    let ports = list(ports.iter().map(|it| format!("{} {}", Proto(it.proto), it.port)));
    let draft = draft.node(format!("its ports: {ports}"));
    match called.proto.has_ports() {
        true => draft
            .message(format!("{service} has no {} port {}", called.proto, called.port))
            .fix("call one of its ports, not a targetPort, or add this one to the service"),
        false => draft
            .message(format!("{service} is a service, whose address answers on its ports alone"))
            .fix("test it on one of its ports; a service that works need not answer a ping"),
    }
}

pub(super) fn exempt_from_nat<'a>(draft: Draft<'a>, service: &ObjectName) -> Draft<'a> {
    draft
        .message(format!("a rule keeps calls to {service} from conntrack, and so from NAT"))
        .left(", untracked and untranslated")
        .fix("remove or narrow the NOTRACK rule (iptables -t raw -S); a node-local DNS cache that is gone can leave one")
}

/// Says where the packet that a rule dropped had got to, and returns a word for it.
fn filtered(draft: Draft<'_>) -> (Draft<'_>, &'static str) {
    let witness = draft.witness;
    let place = match draft.dropped() {
        Some((dropped, _)) if dropped.in_pod && witness.out_link.is_none() => {
            "never left the pod".to_owned()
        }
        Some((dropped, link)) if dropped.in_pod => format!("reached {}", link_or_node(link)),
        _ => format!("came from {}", draft.source()),
    };
    let tunnel = witness
        .tunnel
        .map(|it| format!("it was inside the {} packet {}", it.kind.name(), it.outer));
    (
        draft.packet(place).seen(tunnel),
        if witness.direction == Direction::Reply { "reply" } else { "packet" },
    )
}

pub(super) fn rule<'a>(draft: Draft<'a>, rule: &Explanation) -> Draft<'a> {
    let (draft, what) = filtered(draft);
    let (trail, witness, wire) = (&rule.trail, draft.witness, draft.witness.wire());
    let verb = if trail.action == Action::Reject { "rejected" } else { "dropped" };
    let comment =
        trail.rule.comment.as_ref().map_or(String::new(), |text| format!(" (\"{text}\")"));
    let subject = if trail.policy { "the policy of" } else { "a rule in" };
    let traffic = match (witness.direction, witness.tunnel) {
        // A reply's port is another for each connection.
        (Direction::Reply, None) => {
            format!("replies (state ESTABLISHED) from {} to {}", wire.src, wire.dst)
        }
        _ if wire.proto.has_ports() => {
            format!("{} from {} to {} port {}", wire.proto, wire.src, wire.dst, wire.dport)
        }
        _ => format!("{} from {} to {}", wire.proto, wire.src, wire.dst),
    };
    let both_filter = "iptables-legacy and nftables both filter: either can drop what the other accepts, \
                       and each tool lists only its own rules";
    draft
        .message(format!(
            "{subject} {} {}{comment} {verb} the {what}",
            trail.backend,
            trail.place()
        ))
        .cite(rule)
        .add_if(trail.backend == Backend::IptablesLegacy, Label::Also, both_filter)
        .fix(match trail.policy {
            true => format!(
                "add a rule to {} that accepts {traffic}, or set its policy to accept",
                trail.rule.chain
            ),
            false => {
                format!("allow {traffic} in the NetworkPolicy or firewall that wrote this rule")
            }
        })
}

pub(super) fn unread_rule(draft: Draft<'_>) -> Draft<'_> {
    let (draft, what) = filtered(draft);
    match draft.dropped() {
        Some((dropped, link)) if dropped.in_pod => draft
            .message(format!("a rule inside the pod behind {} dropped the {what}", link_or_node(link)))
            .fix("list the rules in that pod's network namespace; a service mesh or the pod itself put them there"),
        _ => draft
            .message(format!("netfilter dropped the {what}, and no rule that viptrace can read explains it"))
            .fix("look for ebtables rules, a program on an NFQUEUE, or an eBPF netfilter hook"),
    }
}

pub(super) fn remote_firewall<'a>(draft: Draft<'a>, at: &NamedNode) -> Draft<'a> {
    draft
        .message(format!("a firewall at {at} rejected the packet"))
        .translation()
        .fix("run viptrace there to name the rule")
}
