//! A view of all the traced nodes at once.

use super::{join::Join, skew::Skew};
use crate::{judgement::NodeId, node::Node};

#[derive(Clone, Copy)]
pub struct Cluster<'a> {
    pub nodes: &'a [Node],
    pub join: &'a Join,
    pub skew: &'a Skew,
}

impl<'a> Cluster<'a> {
    pub fn node(self, id: NodeId) -> &'a Node {
        &self.nodes[id.0]
    }

    pub fn label(self, id: NodeId) -> String {
        self.node(id).label.clone()
    }
}
