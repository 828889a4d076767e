//! What a node concludes of one exchange, on its way to the incidents.

use tracer_model::{
    finding::{FlowId, Outcome, Severity},
    net::Endpoint,
    time::Time,
};

use crate::{
    candidate::Diagnosis,
    exchange::{ExchangeId, Path},
};

/// Counts the traces in the order that they are first read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

#[derive(Clone, Debug)]
pub(crate) struct Judgement {
    pub exchange: ExchangeId,
    pub flow: FlowId,
    pub path: Path,
    pub diagnosis: Diagnosis,
    pub severity: Severity,
    pub outcome: Outcome,
    /// It was judged sooner than usual, because the trace ended or the node was crowded.
    pub is_cut_short: bool,
    /// When the exchange's first and latest packets were sent.
    pub first_seen: Time,
    pub last_seen: Time,
}

impl Judgement {
    /// Whether another judgement of the same exchange, or word that there will be none, is to come.
    pub(crate) fn is_provisional(&self) -> bool {
        matches!(self.outcome, Outcome::Waiting(_))
    }

    pub(crate) fn leg(&self, node: NodeId) -> (NodeId, Path, Endpoint) {
        (node, self.path, self.diagnosis.witness.backend.at)
    }
}

/// An exchange that worked at its first sending.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Success {
    pub flow: FlowId,
    pub path: Path,
    pub backend: Endpoint,
    pub time: Time,
    pub length: u32,
}

pub(crate) enum Report {
    Harm(Box<Judgement>),
    Worked(Success),
    /// No further judgement will follow the warning about this exchange.
    Abandoned(ExchangeId),
}
