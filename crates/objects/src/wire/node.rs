//! Nodes.

use tracer_model::cluster::Node;

use super::{Metadata, addresses};

structs! {
    ApiNode { metadata: Metadata, spec: NodeSpec, status: NodeStatus }
    NodeSpec { #[serde(rename = "podCIDRs")] pod_cidrs: Vec<String> }
    NodeStatus { addresses: Vec<NodeAddress> }
    NodeAddress { r#type: String, address: String }
}

impl From<&ApiNode> for Node {
    fn from(node: &ApiNode) -> Self {
        let all = || node.status.addresses.iter();
        let internal = all().filter(|it| it.r#type == "InternalIP");
        Self {
            name: node.metadata.name.clone(),
            internal_ips: addresses(internal.map(|it| &it.address)),
            addresses: addresses(all().map(|it| &it.address)),
            pod_cidrs: node.spec.pod_cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect(),
            changed: node.metadata.changed(),
        }
    }
}
