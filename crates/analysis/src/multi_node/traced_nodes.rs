//! A view of all the traced nodes at once.

use super::{correlate::Correlator, skew::Skew};
use crate::{ids::NodeId, node::NodeState};

#[derive(Clone, Copy)]
pub(crate) struct TracedNodes<'a> {
    pub nodes: &'a [NodeState],
    pub correlator: &'a Correlator,
    pub skew: &'a Skew,
}

impl<'a> TracedNodes<'a> {
    pub(crate) fn node(self, id: NodeId) -> &'a NodeState {
        &self.nodes[id.0]
    }

    pub(crate) fn label(self, id: NodeId) -> String {
        self.node(id).label.clone()
    }
}
