//! What a node concludes of one exchange, and the other traffic that bears on findings.
//!
//! A cause has three stages. Each detector may offer a [`Candidate`]. The best becomes the exchange's
//! [`Diagnosis`]. All diagnoses of the same cause make one `Finding`.

use std::{net::IpAddr, sync::Arc};

use tracer_model::{
    finding::{FlowId, NoAnswerClaim, ObjectFault, Outcome, Remark, Severity, Witness},
    net::Endpoint,
    packet::{Dns, Transport},
    time::Time,
};

use crate::{
    candidate::Candidate,
    culprit::FailedCall,
    ids::{ExchangeClass, ExchangeId, NodeId},
};

#[derive(Clone, Debug)]
pub(crate) struct Diagnosis {
    /// The best of the detectors' candidates, and the packet that shows it.
    pub candidate: Candidate,
    pub witness: Witness,
    pub remarks: Vec<Remark>,
    /// The driver fills these in: what Kubernetes' objects say is behind it, and whether they may yet show a rollout.
    pub object: Option<Box<ObjectFault>>,
    pub may_be_rollout: bool,
    /// What the search for a culprit starts from. There is none if the call's beginning was not seen.
    pub call: Option<Arc<FailedCall>>,
    /// The table of findings fills these in. `label` is the node's name, if there are several.
    pub node: NodeId,
    pub label: Option<String>,
    pub exchange: ExchangeId,
    pub flow: FlowId,
    pub class: ExchangeClass,

    pub severity: Severity,
    pub outcome: Outcome,
    /// It was judged sooner than usual, because the trace ended or the node was crowded.
    pub is_cut_short: bool,
    /// When the exchange's first and latest packets were sent.
    pub first_seen: Time,
    pub last_seen: Time,
}

impl Diagnosis {
    /// Whether another diagnosis of the same exchange, or word that there will be none, is to come.
    pub(crate) fn is_provisional(&self) -> bool {
        matches!(self.outcome, Outcome::Waiting(_))
    }

    pub(crate) fn backend_key(&self) -> (NodeId, ExchangeClass, Endpoint) {
        (self.node, self.class, self.witness.backend.at)
    }
}

/// An exchange that worked at its first sending.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Success {
    pub flow: FlowId,
    pub class: ExchangeClass,
    pub backend: Endpoint,
    pub time: Time,
    pub length: u32,
}

/// A request that was answered, though this claim says that it would not be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundTrip {
    pub claim: NoAnswerClaim,
    pub flow: FlowId,
    pub client: IpAddr,
    pub service: Endpoint,
    pub backend: Endpoint,
    pub sent: Time,
    pub answered: Time,
}

/// A DNS query or a ping, by the number that its answer repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId {
    pub flow: FlowId,
    number: u16,
}

impl RequestId {
    pub(crate) fn of(flow: FlowId, transport: Transport, dns: Option<&Dns>) -> Option<Self> {
        let number = match transport {
            Transport::Echo { seq, .. } => seq,
            Transport::Udp { .. } => dns?.id,
            _ => return None,
        };
        Some(Self { flow, number })
    }
}

/// What a packet that got through shows, apart from the result of its own exchange.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TrafficEvidence {
    RoundTrip(RoundTrip),
    /// A watch has stopped sampling a flow that made such round trips.
    Unsampled(NoAnswerClaim),
    /// Something serves this address.
    Server(Endpoint),
    Request(RequestId),
    /// Its client's socket has taken it.
    Answer(RequestId, Time),
}

/// What a node tells the table of findings about an exchange. These are queued, since their order matters.
pub(crate) enum ExchangeResult {
    Diagnosed(Box<Diagnosis>),
    Worked(Success),
    /// No further diagnosis will follow the warning about this exchange.
    Abandoned(ExchangeId),
}
