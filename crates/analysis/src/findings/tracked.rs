//! What is kept beside a finding while it is open.

use std::net::IpAddr;

use tracer_model::{
    finding::{Cause, CauseKind, Counterevidence, Finding, FlowId, Premise, Subject, Witness},
    time::Time,
};

use super::{recurrence::Recurrence, successes::BackendKey};
use crate::{candidate::Support, diagnosis::Diagnosis, ids::NodeId};

/// Cases with the same key are one incident.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum FindingKey {
    /// A cause between two nodes has no node.
    Cause(Option<NodeId>, CauseKind, Subject),
    /// The calls of a source that probes, whatever they meet.
    Scan(NodeId, IpAddr),
    /// The cases for whose own incidents there is no room.
    Overflow(NodeId, CauseKind),
}

impl FindingKey {
    pub(super) fn of(node: NodeId, cause: &Cause, witness: &Witness) -> Self {
        let node = if matches!(cause, Cause::NeverArrived { .. }) { None } else { Some(node) };
        Self::Cause(node, cause.kind(), cause.subject(witness))
    }
}

pub(super) struct TrackedFinding {
    pub finding: Finding,
    pub node: NodeId,
    /// An incident that has ended has none.
    pub key: Option<FindingKey>,
    pub support: Support,
    /// Where it has failed, with the backend.
    pub backend_keys: Vec<BackendKey>,
    /// Its clients, less those whose probing has an incident of its own.
    pub callers: Vec<IpAddr>,
    /// How many of its exchanges have been judged errors, and not been answered since.
    pub errors: u64,
    /// How many of its exchanges are yet to be judged finally.
    pub provisional: u32,
    /// The first success since its last failure, and the first of another client with the same backend.
    pub working_since: Option<Time>,
    pub serves_others_since: Option<Time>,
    pub recurrence: Recurrence,
    pub inference: Option<Inference>,
    pub is_announced: bool,
    /// It is not announced before this time, since it may turn out to be a part of a scan.
    pub held_until: Option<Time>,
    /// Its totals have grown since it was last announced.
    pub has_new_totals: bool,
}

impl TrackedFinding {
    pub(super) fn is_scan(&self) -> bool {
        matches!(self.key, Some(FindingKey::Scan(..)))
    }
}

/// Where an incident stands with a premise.
pub(super) enum Inference {
    /// Its cause rests on the premise.
    Assumed(AssumedPremise),
    /// It names no cause yet, because answers may still be passing unseen.
    Withheld(Counterevidence),
    /// It names no cause, because its calls have failed while others were answered.
    RuledOut(Counterevidence),
}

pub(super) struct AssumedPremise {
    pub premise: Premise,
    /// The first round trip since the silence began.
    pub answered: Option<(Time, FlowId)>,
    /// A call that failed has been answered since.
    pub was_outage: bool,
    /// The first of its final judgements. Without the premise, those about other receivers are other incidents.
    pub cases: Vec<Diagnosis>,
}

impl Inference {
    pub(super) fn premise(&self) -> Premise {
        match self {
            Self::Assumed(it) => it.premise,
            Self::Withheld(it) | Self::RuledOut(it) => it.premise,
        }
    }

    pub(super) fn assumed(premise: Premise, answered: Option<(Time, FlowId)>) -> Self {
        let was_outage = answered.is_some();
        Self::Assumed(AssumedPremise { premise, answered, was_outage, cases: Vec::new() })
    }
}
