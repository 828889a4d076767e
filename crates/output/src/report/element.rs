//! The elements of a path diagram: the interfaces, translations and drops that are worth drawing.

use serde::Serialize;
use tracer_analysis::{PacketDrop, Step, StepKind, TracedPacket};
use tracer_model::{
    facts::Facts,
    net::{Endpoint, IfIndex},
    record::LinkKind,
    rule::Action,
};

use super::excerpt::clip;
use crate::step::{process, programs};
use crate::wording::{explain_drop, list};

const MAX_ELEMENTS: usize = 16;

/// `icons.html` has a symbol for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Icon {
    Pod,
    Host,
    Veth,
    Bridge,
    Nat,
    Conntrack,
    Hairpin,
    Tunnel,
    Uplink,
    Drop,
    Silence,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(super) struct PathElement {
    pub icon: Icon,
    pub title: String,
    pub detail: String,
}

impl PathElement {
    pub(super) fn new(icon: Icon, title: impl ToString, detail: impl ToString) -> Self {
        Self { icon, title: clip(title), detail: clip(detail) }
    }

    fn of_link(link: IfIndex, facts: &Facts) -> Self {
        let (icon, detail) = match facts.link(link).map(|link| &link.kind) {
            Some(kind) if kind.is_bridge() => (Icon::Bridge, "bridge"),
            Some(kind) if kind.is_tunnel() => (Icon::Tunnel, "tunnel"),
            Some(LinkKind::Ovs) => (Icon::Bridge, "Open vSwitch"),
            Some(LinkKind::Stacked(_)) => (Icon::Veth, "in the pod"),
            _ if facts.is_pod_link(link) => (Icon::Veth, "veth"),
            _ => (Icon::Uplink, ""),
        };
        Self::new(icon, facts.link_name(link), detail)
    }
}

/// Adds a packet's elements on one node. An interface that several steps in a row name is drawn once.
pub(super) fn extend(elements: &mut Vec<PathElement>, traced: &TracedPacket, facts: &Facts) {
    for step in traced.steps.iter().filter(|step| !step.spare) {
        for element in of_step(step, traced, facts).into_iter().flatten() {
            match elements.last_mut() {
                Some(last) if (last.icon, &last.title) == (element.icon, &element.title) => {
                    if step.kind == StepKind::Encap {
                        *last = element;
                    }
                }
                _ => elements.push(element),
            }
        }
    }
    elements.truncate(MAX_ELEMENTS);
}

fn of_step(step: &Step, traced: &TracedPacket, facts: &Facts) -> [Option<PathElement>; 2] {
    let link = || step.link.map(|link| PathElement::of_link(link, facts));
    let bridge = || Some(PathElement::of_link(facts.bridge_of(step.link?)?.index, facts));
    let nat = |title, word, at: Endpoint| {
        Some(PathElement::new(Icon::Nat, title, format!("{word} {at}")))
    };
    let tunnel = || {
        let tunnel = step.tunnel?;
        let name = tunnel.kind.name();
        let detail = match step.kind {
            StepKind::Encap => format!("{} to {}", tunnel.kind.title(), tunnel.outer.dst),
            _ => format!("{} from {}", tunnel.kind.title(), tunnel.outer.src),
        };
        let title = step.link.map_or(name.into(), |link| facts.link_name(link));
        Some(PathElement::new(Icon::Tunnel, title, detail))
    };
    let only = match step.kind {
        StepKind::Ingress => return [link(), bridge()],
        StepKind::Egress => return [bridge(), link()],
        StepKind::Connect => {
            let caller = process(step, traced, facts).map(ToString::to_string);
            Some(PathElement::new(Icon::Host, "call", caller.unwrap_or_default()))
        }
        StepKind::Dnat if step.in_pod => nat("redirect in the pod", "to", step.tuple.destination()),
        StepKind::Dnat => nat("DNAT", "to", step.tuple.destination()),
        StepKind::Snat => nat("SNAT", "from", step.tuple.source()),
        StepKind::UndoDnat => nat("undo DNAT", "from", step.tuple.source()),
        StepKind::UndoSnat => nat("undo SNAT", "to", step.tuple.destination()),
        StepKind::Encap | StepKind::Decap => tunnel(),
        StepKind::Hairpin => Some(PathElement::new(Icon::Hairpin, "hairpin", "")),
        StepKind::Redirect => {
            let names = list(programs(step, traced).iter().map(|program| &program.name));
            Some(PathElement::new(Icon::Hairpin, "redirect", format!("by {names}")))
        }
        StepKind::Conntrack => (traced.hop.ct_invalid.as_ref())
            .map(|words| PathElement::new(Icon::Conntrack, "invalid", words)),
        StepKind::Seen => link(),
        StepKind::Function => None,
        // How it ends is drawn from its disposition.
        StepKind::Rule | StepKind::Upcall | StepKind::Deliver | StepKind::Drop => None,
    };
    [only, None]
}

/// The end of a packet that was dropped.
pub(super) fn of_drop(drop: &PacketDrop) -> PathElement {
    let Some(rule_path) = drop.decision.rule.as_ref().map(|rule| &rule.rule_path) else {
        let title = if drop.dropped.in_pod { "dropped in the pod" } else { "dropped" };
        return PathElement::new(Icon::Drop, title, explain_drop(&drop.dropped));
    };
    let title = if rule_path.action == Action::Reject { "rejected" } else { "dropped" };
    let place = rule_path.place();
    let detail = match (rule_path.rule.remark(), rule_path.policy) {
        (None, false) if rule_path.no_endpoints.is_some() => {
            format!("by {place}, for want of an endpoint")
        }
        (_, true) => format!("by the policy of {place}"),
        (Some(comment), _) => format!("by {place} \"{comment}\""),
        (None, _) => format!("by {place}"),
    };
    PathElement::new(Icon::Drop, title, detail)
}
