//! Makes one trace of several nodes' traces.
//!
//! `skew` compares their clocks. `correlate` gives a packet and its flow the same numbers on every node, and
//! `cross_check` replaces what a node could only infer with what the others saw. A packet is recognised on another
//! node by its headers alone, as `wire` describes.

mod correlate;
mod cross_check;
mod missing;
mod skew;
mod traced_nodes;

pub(crate) use correlate::Correlator;
pub(crate) use cross_check::CrossCheck;
pub use skew::Skew;
pub(crate) use traced_nodes::TracedNodes;
use tracer_model::time::Time;

use crate::ids::NodeId;

/// What the reader of the records knows, because it reads ahead of the analysis.
pub trait Timeline {
    fn skew(&self) -> &Skew;
    /// Whether there are several traces, or sources that are yet to send theirs.
    fn has_several(&self) -> bool;
    /// Whether another trace is of a node with this name.
    fn has_namesake(&self, id: NodeId, name: &str) -> bool;
    /// The time, by a node's own clock, before which it has no more records to give.
    fn read_up_to(&self, id: NodeId) -> Time;
}

/// The timeline of a single node's records, as they come.
#[derive(Default)]
pub struct OneNode(Skew);

impl Timeline for OneNode {
    fn skew(&self) -> &Skew {
        &self.0
    }

    fn has_several(&self) -> bool {
        false
    }

    fn has_namesake(&self, _: NodeId, _: &str) -> bool {
        false
    }

    fn read_up_to(&self, _: NodeId) -> Time {
        Time::default()
    }
}
