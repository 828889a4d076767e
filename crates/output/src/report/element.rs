//! The places on a packet's way that are worth drawing.

use serde::Serialize;
use tracer_analysis::{PacketDrop, Step, StepKind, TracedPacket};
use tracer_model::{
    facts::Facts,
    net::{Endpoint, IfIndex},
    record::LinkKind,
    rule::Action,
};

use super::excerpt::clip;
use crate::{step::process, wording::explain_drop};

/// Each has an icon of this name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Kind {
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
pub(super) struct Station {
    pub kind: Kind,
    pub title: String,
    pub detail: String,
}

impl Station {
    pub(super) fn new(kind: Kind, title: impl ToString, detail: impl ToString) -> Self {
        Self { kind, title: clip(title), detail: clip(detail) }
    }

    fn of_link(link: IfIndex, facts: &Facts) -> Self {
        let (kind, detail) = match facts.link(link).map(|link| &link.kind) {
            Some(kind) if kind.is_bridge() => (Kind::Bridge, "bridge"),
            Some(kind) if kind.is_tunnel() => (Kind::Tunnel, "tunnel"),
            Some(LinkKind::Ovs) => (Kind::Bridge, "Open vSwitch"),
            Some(LinkKind::Stacked(_)) => (Kind::Veth, "in the pod"),
            _ if facts.is_pod_link(link) => (Kind::Veth, "veth"),
            _ => (Kind::Uplink, ""),
        };
        Self::new(kind, facts.link_name(link), detail)
    }
}

/// Adds those of a traced. A link that several steps in a row name is one station.
pub(super) fn extend(stations: &mut Vec<Station>, traced: &TracedPacket, facts: &Facts) {
    for step in traced.steps.iter().filter(|step| !step.spare) {
        for station in of_step(step, traced, facts).into_iter().flatten() {
            match stations.last_mut() {
                Some(last) if (last.kind, &last.title) == (station.kind, &station.title) => {
                    if step.kind == StepKind::Encap {
                        *last = station;
                    }
                }
                _ => stations.push(station),
            }
        }
    }
}

fn of_step(step: &Step, traced: &TracedPacket, facts: &Facts) -> [Option<Station>; 2] {
    let link = || step.link.map(|link| Station::of_link(link, facts));
    let bridge = || Some(Station::of_link(facts.bridge_of(step.link?)?.index, facts));
    let nat =
        |title, word, at: Endpoint| Some(Station::new(Kind::Nat, title, format!("{word} {at}")));
    let tunnel = || {
        let tunnel = step.tunnel?;
        let name = tunnel.kind.name();
        let detail = match step.kind {
            StepKind::Encap => format!("{} to {}", tunnel.kind.title(), tunnel.outer.dst),
            _ => format!("{} from {}", tunnel.kind.title(), tunnel.outer.src),
        };
        let title = step.link.map_or(name.into(), |link| facts.link_name(link));
        Some(Station::new(Kind::Tunnel, title, detail))
    };
    let only = match step.kind {
        StepKind::Ingress => return [link(), bridge()],
        StepKind::Egress => return [bridge(), link()],
        StepKind::Connect => Some(Station::new(
            Kind::Host,
            "call",
            process(step, traced, facts).map(ToString::to_string).unwrap_or_default(),
        )),
        StepKind::Dnat if step.in_pod => nat("redirect in the pod", "to", step.tuple.destination()),
        StepKind::Dnat => nat("DNAT", "to", step.tuple.destination()),
        StepKind::Snat => nat("SNAT", "from", step.tuple.source()),
        StepKind::UndoDnat => nat("undo DNAT", "from", step.tuple.source()),
        StepKind::UndoSnat => nat("undo SNAT", "to", step.tuple.destination()),
        StepKind::Encap | StepKind::Decap => tunnel(),
        StepKind::Hairpin => Some(Station::new(Kind::Hairpin, "hairpin", "")),
        StepKind::Redirect => {
            let names = crate::step::programs(step, traced).iter().map(|program| &program.name);
            Some(Station::new(
                Kind::Hairpin,
                "redirect",
                format!("by {}", crate::wording::list(names)),
            ))
        }
        StepKind::Conntrack => (traced.hop.ct_invalid.as_ref())
            .map(|words| Station::new(Kind::Conntrack, "invalid", words)),
        StepKind::Seen => link(),
        StepKind::Function => None,
        // How it ends is drawn from its fate.
        StepKind::Rule | StepKind::Upcall | StepKind::Deliver | StepKind::Drop => None,
    };
    [only, None]
}

/// The end of a packet that was dropped.
pub(super) fn of_drop(drop: &PacketDrop) -> Station {
    let Some(trail) = drop.decision.rule.as_ref().map(|rule| &rule.trail) else {
        let title = if drop.dropped.in_pod { "dropped in the pod" } else { "dropped" };
        return Station::new(Kind::Drop, title, explain_drop(&drop.dropped));
    };
    let title = if trail.action == Action::Reject { "rejected" } else { "dropped" };
    let place = trail.place();
    let detail = match (trail.rule.remark(), trail.policy) {
        (None, false) if trail.no_endpoints.is_some() => {
            format!("by {place}, for want of an endpoint")
        }
        (_, true) => format!("by the policy of {place}"),
        (Some(comment), _) => format!("by {place} \"{comment}\""),
        (None, _) => format!("by {place}"),
    };
    Station::new(Kind::Drop, title, detail)
}
