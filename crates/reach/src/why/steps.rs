//! A simulated path as the steps that a trace would show of it.

use tracer_analysis::StepKind;
use tracer_datapath::{
    NetnsId, Origin, Step, StepKind as Simulated, Verdict as PathVerdict, World,
};
use tracer_model::{
    finding::{Place, QuotedRule},
    named::{NamedEndpoint, NamedNode},
    net::{Direction, Tuple},
    snapshot::Device,
};

use crate::{nodes::KnownNodes, outcome::Outcome};

#[derive(Clone, Debug, PartialEq)]
pub struct PredictedStep {
    pub kind: StepKind,
    pub place: Place,
    /// Counts from 1. For TCP the first two are the handshake, and the others carry data.
    pub packet: u32,
    pub direction: Direction,
    pub link: Option<String>,
    /// The packet after the step, and for a rewrite before it.
    pub tuple: Tuple,
    pub before: Option<Tuple>,
    pub source: NamedEndpoint,
    pub destination: NamedEndpoint,
    pub rule: Option<QuotedRule>,
    /// The remote end of an `encap`.
    pub peer: Option<NamedNode>,
}

/// Those of the request and its reply, and of a later packet only if the path fails with it.
pub(super) fn of(
    nodes: &KnownNodes,
    world: &World,
    Outcome { call, path, .. }: &Outcome,
) -> Vec<PredictedStep> {
    let facts = nodes.facts(call.node);
    let new = |kind, ns: NetnsId, packet: u32, tuple: Tuple| PredictedStep {
        kind,
        place: nodes.place(ns),
        packet,
        direction: if packet % 2 == 1 { Direction::Original } else { Direction::Reply },
        link: None,
        tuple,
        before: None,
        source: facts.named(tuple.source()),
        destination: facts.named(tuple.destination()),
        rule: None,
        peer: None,
    };
    let mut last =
        path.steps.first().map_or(call.tuple, |first| call.tuple.with_source(first.tuple));
    let mut steps = Vec::from_iter(match call.origin {
        Origin::Node => Some(new(StepKind::Connect, NetnsId::of_node(call.node), 1, last)),
        Origin::Pod(pod) => Some(new(StepKind::Connect, pod, 1, last)),
        _ => None,
    });
    let (mut packet, mut direction) = (1, Direction::Original);
    for step in &path.steps {
        if step.direction != direction {
            (packet, direction, last) = (packet + 1, step.direction, last.reversed());
        }
        let before = std::mem::replace(&mut last, step.tuple);
        let Some(kind) = shown_as(world, step, before) else { continue };
        let mut shown = new(kind, step.ns, packet, step.tuple);
        match step.kind {
            Simulated::Ingress(link) | Simulated::Egress(link) => {
                shown.link = Some(world.name(step.ns.device(link)))
            }
            Simulated::Dnat | Simulated::Snat => {
                shown.before = Some(before);
                shown.rule = path.quote_nat_rule(world, step).filter(|_| packet == 1);
            }
            Simulated::Encap(remote) => shown.peer = Some(facts.named_node(remote)),
            _ => {}
        }
        steps.push(shown);
    }
    let PathVerdict::Fails(ns, failure) = &path.verdict else {
        steps.retain(|step| step.packet <= 2);
        return steps;
    };
    // A packet that its own sender cannot route has no step.
    if path.direction != direction {
        (packet, last) = (packet + 1, last.reversed());
    }
    // A packet that its receiver does not expect gets no further than the transport layer.
    steps.pop_if(|step| (step.kind, step.packet) == (StepKind::Deliver, packet));
    if !failure.is_beyond_the_nodes() {
        steps.push(PredictedStep {
            rule: path.quote_dropping_rule(world),
            ..new(StepKind::Drop, *ns, packet, last)
        });
    }
    steps.retain(|step| step.packet <= 2 || step.packet == packet);
    steps
}

/// As in a trace, a pod's own interface is not shown, nor one that the steps around it imply.
fn shown_as(world: &World, step: &Step, before: Tuple) -> Option<StepKind> {
    let is_outer = |link| {
        let device = world.interface(step.ns.device(link)).map(|it| &it.device);
        let is_inner =
            matches!(device, Some(Device::Bridge { .. } | Device::Vxlan(_) | Device::Ipip { .. }));
        step.ns.is_node() && !is_inner
    };
    match (&step.kind, step.direction) {
        (Simulated::Ingress(link), _) if is_outer(*link) => Some(StepKind::Ingress),
        (Simulated::Egress(link), _) if is_outer(*link) => Some(StepKind::Egress),
        // It is the tunnel's own packet that was rewritten.
        (Simulated::Dnat | Simulated::Snat, _) if before == step.tuple => None,
        (Simulated::Dnat, Direction::Original) => Some(StepKind::Dnat),
        (Simulated::Snat, Direction::Original) => Some(StepKind::Snat),
        (Simulated::Snat, Direction::Reply) => Some(StepKind::UndoDnat),
        (Simulated::Dnat, Direction::Reply) => Some(StepKind::UndoSnat),
        (Simulated::Encap(_), _) => Some(StepKind::Encap),
        (Simulated::Decap, _) => Some(StepKind::Decap),
        (Simulated::Deliver, _) => Some(StepKind::Deliver),
        _ => None,
    }
}
