//! Has the nodes' snapshots searched for the culprit of a finding.

use std::time::Duration;

use tracer_datapath::{
    Call, Intent, Observed, ObservedEnd, Origin, World, find_culprit, first_difference,
};
use tracer_model::{
    finding::{Cause, Code, Culprit, PathDifference, PodPlace, Prediction},
    net::{Direction, Endpoint, Tuple},
    time::Time,
};

use crate::{
    flow::{Flow, FlowEnds},
    ids::NodeId,
    multi_node::TracedNodes,
};

/// Another node has no reason to take a snapshot at the same moment, and a call that goes on failing has a new one only
/// now and then. One from this long before or after still counts.
const NEAR_IN_TIME: Duration = Duration::from_secs(30);

/// Where and how a call begins, as one node saw it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallStart {
    pub origin: Origin,
    pub tuple: Tuple,
    pub backend: Option<Endpoint>,
}

impl CallStart {
    /// `None` if no request was seen, or something other than netfilter and IPVS has translated the flow.
    pub(crate) fn of(flow: &Flow, ends: &FlowEnds) -> Option<Self> {
        let entry = flow
            .entry
            .as_ref()
            .filter(|_| flow.translators().is_empty() && ends.called.is_none())?;
        let origin = match entry.link {
            Some(link) => {
                Origin::Link { link, mac: entry.mac, tunnel: entry.tunnel.as_deref().copied() }
            }
            None => Origin::Node,
        };
        Some(Self {
            origin,
            tuple: ends.original,
            backend: ends.has_dnat().then(|| ends.backend()),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FailedCall {
    pub start: CallStart,
    /// The node that saw its start, if that is not the one that saw it fail.
    pub start_node: Option<NodeId>,
    pub data: Option<(Direction, u32)>,
    pub observed: Observed,
    pub needs_masquerade: bool,
}

/// Whether a finding can have its culprit in a snapshot. Time, load, payload, other flows' conntrack entries and Kubernetes'
/// objects are not in the model.
pub(crate) fn is_searchable(cause: &Cause) -> bool {
    use Code::*;
    !matches!(cause, Cause::NoSuchPort { .. })
        && !matches!(
            cause.code(),
            DuplicateDelivery
                | NoEndpoints
                | ConntrackFull
                | ConntrackInsertFailed
                | ConntrackStale
                | NodeAddressChanged
                | ConnectionReset
                | RequestUnanswered
                | ConnectionClosed
                | TlsError
                | HttpError
                | IdleTimeout
                | PacketLoss
                | AcceptQueueFull
                | DnsError
                | DnsSearchPath
                | NameNotFound
                | ProgramDrop
        )
}

/// The snapshots that show the nodes as they were while one call failed.
pub(crate) struct CulpritSearch<'a> {
    traced: TracedNodes<'a>,
    world: World,
    /// The nodes, in the order of their positions in the world.
    members: Vec<NodeId>,
    call: Call,
    observed: Observed,
}

impl<'a> CulpritSearch<'a> {
    /// `None` unless the node that saw the failure has taken a snapshot since it began, or lately for the same call.
    /// The times are by the common clock.
    pub(crate) fn new(
        traced: TracedNodes<'a>,
        node: NodeId,
        failed: &FailedCall,
        [first, last]: [Time; 2],
    ) -> Option<Self> {
        let (mut world, mut members, start) = (World::default(), Vec::new(), failed.start.tuple);
        for id in (0..traced.nodes.len()).map(NodeId) {
            let Some((time, snapshot)) = &traced.node(id).snapshot else { continue };
            let time = traced.skew.common(id, *time);
            let is_near = first.since(time).max(time.since(last)) <= NEAR_IN_TIME;
            let is_for_call = || {
                snapshot
                    .calls
                    .iter()
                    .any(|it| (it.src, it.destination()) == (start.src, start.destination()))
            };
            let is_current =
                if id == node { time >= first || (is_near && is_for_call()) } else { is_near };
            // A call that is simulated from this node's interface has no socket or conntrack entry on the client's node,
            // so its reply would fail there whatever is changed here.
            let is_unseen_client = id != node
                && failed.start_node.is_none()
                && matches!(failed.observed.end, ObservedEnd::Dropped { .. })
                && matches!(failed.start.origin, Origin::Link { .. })
                && snapshot.namespaces.iter().any(|it| it.holds(start.src));
            if is_current
                && !is_unseen_client
                && world.add(&traced.node(id).label, snapshot).is_some()
            {
                members.push(id);
            }
        }
        let position = |id| members.iter().position(|it| *it == id);
        let start_node = failed.start_node.unwrap_or(node);
        let CallStart { origin, tuple, backend } = failed.start;
        let intent = Intent {
            needs_masquerade: failed.needs_masquerade,
            ..Intent::of(&traced.node(start_node).facts, tuple)
        };
        let call =
            Call { node: position(start_node)?, origin, tuple, backend, data: failed.data, intent };
        world.cut_rules_to(&[tuple]);
        let observed = Observed { node: position(node)?, ..failed.observed.clone() };
        Some(Self { traced, world, members, call, observed })
    }

    pub(crate) fn culprit(&self) -> Option<Culprit> {
        let mut culprit = find_culprit(&self.world, &self.call, &self.observed)?;
        let places = culprit.also.iter_mut().map(|(place, _)| place).chain([&mut culprit.place]);
        places.for_each(|place| self.name_pod(&place.node, &mut place.pod));
        if let Some(Prediction { node: Some(node), pod, .. }) = &mut culprit.prediction {
            self.name_pod(node, pod);
        }
        Some(culprit)
    }

    fn name_pod(&self, node: &str, pod: &mut Option<PodPlace>) {
        let node = self.members.iter().map(|id| self.traced.node(*id)).find(|it| it.label == node);
        if let (Some(node), Some(pod)) = (node, pod) {
            pod.name = node.facts.cluster.pod_behind(&pod.link).map(|it| it.name.clone());
        }
    }

    /// Compares the call with the latest that was answered, and that shares its service or its backend.
    pub(crate) fn difference(&self) -> Option<PathDifference> {
        let node = self.traced.node(self.members[self.call.node]);
        let (called, backend) = (self.call.tuple.destination(), self.call.backend);
        let is_like = |flow: &&Flow| {
            let is_same_call = (flow.ends.original.src, flow.ends.backend())
                == (self.call.tuple.src, backend.unwrap_or(called));
            flow.progress.has_passed[Direction::Reply as usize]
                && !is_same_call
                && (flow.ends.service() == called || Some(flow.ends.backend()) == backend)
        };
        let flow = node
            .tracker
            .flows
            .iter()
            .filter(is_like)
            .max_by_key(|flow| (flow.first_seen, flow.id))?;
        let CallStart { origin, tuple, backend } = CallStart::of(flow, &flow.ends)?;
        let intent = Intent::of(&node.facts, tuple);
        let working = Call { origin, tuple, backend, data: None, intent, ..self.call };
        let (failing, working) =
            first_difference(&self.world, &self.call, &self.observed, &working)?;
        Some(PathDifference {
            working_client: tuple.src,
            working_backend: flow.ends.backend(),
            failing,
            working,
        })
    }
}
