//! The bookkeeping of an open finding.

use std::{net::IpAddr, sync::Arc};

use tracer_model::{
    finding::{
        Cause, CauseKind, Culprit, DisprovingFlow, Finding, FlowId, NoAnswerClaim, Subject, Witness,
    },
    time::Time,
};

use super::{recurrence::Recurrence, successes::BackendKey};
use crate::{candidate::Support, culprit::FailedCall, diagnosis::Diagnosis, ids::NodeId};

/// Diagnoses with the same key are one finding.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum FindingKey {
    /// A cause between two nodes has no node.
    Cause(Option<NodeId>, CauseKind, Subject),
    /// The calls of a client that scans, whatever their causes.
    Scan(NodeId, IpAddr),
    /// The diagnoses for whose own findings there is no room.
    Overflow(NodeId, CauseKind),
}

impl FindingKey {
    pub(super) fn of(node: NodeId, cause: &Cause, witness: &Witness) -> Self {
        let node = if matches!(cause, Cause::NeverArrived { .. }) { None } else { Some(node) };
        Self::Cause(node, cause.kind(), cause.subject(witness))
    }
}

/// A finding, with the bookkeeping that decides when it is announced, restated and resolved.
pub(super) struct TrackedFinding {
    pub finding: Finding,
    pub node: NodeId,
    /// A finding that has ended has none.
    pub key: Option<FindingKey>,
    pub support: Support,
    /// Its witness's call, with when that was first and last sent.
    pub call: Option<(Arc<FailedCall>, [Time; 2])>,
    /// What was found for that call before it was judged again. The latest snapshot may not cover the call, or may show
    /// the node repaired.
    pub earlier_culprit: Option<Box<Culprit>>,
    /// The classes of exchange that it has hit, each with its node and backend.
    pub backend_keys: Vec<BackendKey>,
    /// Its clients, less those whose scan has a finding of its own.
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
    /// It is held for another reason: its backend may turn out to be starting or stopping.
    pub awaits_endpoints: bool,
    /// Its totals have grown since it was last announced.
    pub has_new_totals: bool,
}

impl TrackedFinding {
    pub(super) fn is_scan(&self) -> bool {
        matches!(self.key, Some(FindingKey::Scan(..)))
    }
}

/// How a finding relates to the claim of a cause that is inferred from silence.
pub(super) enum Inference {
    /// Its cause rests on the claim.
    Assumed(AssumedClaim),
    /// It names no cause yet, because answers may still be passing unseen.
    Withheld(DisprovingFlow),
    /// It names no cause, because its calls have failed while others were answered.
    RuledOut(DisprovingFlow),
}

pub(super) struct AssumedClaim {
    pub claim: NoAnswerClaim,
    /// The first round trip since the silence began.
    pub answered: Option<(Time, FlowId)>,
    /// A call that failed has been answered since.
    pub was_outage: bool,
    /// Its first few final diagnoses. If the claim is withdrawn, those about other receivers become other
    /// findings.
    pub cases: Vec<Diagnosis>,
}

impl Inference {
    pub(super) fn claim(&self) -> NoAnswerClaim {
        match self {
            Self::Assumed(it) => it.claim,
            Self::Withheld(it) | Self::RuledOut(it) => it.claim,
        }
    }

    pub(super) fn assumed(claim: NoAnswerClaim, answered: Option<(Time, FlowId)>) -> Self {
        let was_outage = answered.is_some();
        Self::Assumed(AssumedClaim { claim, answered, was_outage, cases: Vec::new() })
    }
}
