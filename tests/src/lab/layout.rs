//! Healthy clusters, after the common network plugins. Each has the client pod and the services.

use anyhow::Result;

use super::{Attachment, Lab, Role};
use crate::proxy::Rules;

pub const NODE_VTEP_MAC: &str = "0a:72:05:00:be:ef";
pub const PEER_VTEP_MAC: &str = "0a:72:09:00:be:ef";

impl Lab {
    /// One node, with the backend `{api}` beside the client on a bridge.
    pub fn kubenet(&self) -> Result<()> {
        self.one_node(Attachment::Bridged)?;
        self.sync(Rules::to(&["{api}"]))
    }

    /// One node, with a host route for each pod.
    pub fn routed(&self) -> Result<()> {
        self.one_node(Attachment::Routed)?;
        self.sync(Rules::to(&["{api}"]))
    }

    /// [`Self::routed`], but the services' only backend is `{spare}`, in which nothing runs yet.
    pub fn with_empty_backend(&self) -> Result<()> {
        self.one_node(Attachment::Routed)?;
        self.add_empty_pod(Role::Spare, Attachment::Routed)?;
        self.sync(Rules::to(&["{spare}"]))
    }

    /// The client is its service's only backend, and its bridge port lets packets turn round.
    pub fn hairpin(&self) -> Result<()> {
        self.one_node(Attachment::Bridged)?;
        self.node().ip("link set vethclient type bridge_slave hairpin on")?;
        self.sync(Rules::to(&["{client}"]))
    }

    /// [`Self::routed`], and a machine outside the cluster.
    pub fn with_outsider(&self) -> Result<()> {
        self.routed()?;
        self.add_outsider()
    }

    /// Bridged pods, and the backend `{far}` behind VXLAN on flannel's port.
    pub fn flannel(&self) -> Result<()> {
        self.two_nodes(Attachment::Bridged)?;
        self.vxlan("flannel.7", "id 7 dstport 8472")
    }

    /// Routed pods, and the backend `{far}` behind VXLAN on an unusual port.
    pub fn calico_vxlan(&self) -> Result<()> {
        self.two_nodes(Attachment::Routed)?;
        self.vxlan("vxlan.calico", "id 5150 dstport 14790")
    }

    /// Routed pods, and the backend `{far}` behind IPIP.
    pub fn calico_ipip(&self) -> Result<()> {
        self.two_nodes(Attachment::Routed)?;
        for (role, here, there) in [(Role::Node, "node", "peer"), (Role::Peer, "peer", "node")] {
            self.host(role).ip(&format!(
                "link set tunl0 up
                 addr add {{{here}_vtep}} dev tunl0
                 route add {{{there}_pods}} via {{{there}}} dev tunl0 onlink"
            ))?;
        }
        Ok(())
    }

    /// Routed pods, and the backend `{far}` one plain hop away.
    pub fn direct(&self) -> Result<()> {
        self.two_nodes(Attachment::Routed)?;
        self.node().ip("route add {peer_pods} via {peer}")?;
        self.host(Role::Peer).ip("route add {node_pods} via {node}")
    }

    /// Points the node's tunnel for the peer's pods at `address`.
    pub fn set_fdb_entry(&self, link: &str, address: &str) -> Result<()> {
        let command = format!("bridge fdb replace {PEER_VTEP_MAC} dev {link} dst {address}");
        self.node().run(&command).map(drop)
    }

    pub(super) fn one_node(&self, pods: Attachment) -> Result<()> {
        self.add_backbone()?;
        self.add_node(Role::Node, pods)?;
        self.add_pod(Role::Client, pods)?;
        self.add_pod(Role::Api, pods)
    }

    pub(super) fn two_nodes(&self, pods: Attachment) -> Result<()> {
        self.one_node(pods)?;
        self.add_node(Role::Peer, pods)?;
        self.add_pod(Role::Far, pods)?;
        self.sync(Rules::to(&["{far}"]))
    }

    fn vxlan(&self, link: &str, options: &str) -> Result<()> {
        let node = (Role::Node, "node", NODE_VTEP_MAC);
        let peer = (Role::Peer, "peer", PEER_VTEP_MAC);
        for ((role, here, own_mac), (_, there, other_mac)) in [(node, peer), (peer, node)] {
            let kind = format!("type vxlan {options} local {{{here}}} dev ens5 nolearning");
            let host = self.host(role);
            host.ip(&format!(
                "link add {link} up address {own_mac} mtu 1400 {kind}
                 addr add {{{here}_vtep}} dev {link}
                 neigh add {{{there}_vtep}} lladdr {other_mac} dev {link}
                 route add {{{there}_pods}} via {{{there}_vtep}} dev {link} onlink"
            ))?;
            host.run(&format!("bridge fdb add {other_mac} dev {link} dst {{{there}}}"))?;
        }
        Ok(())
    }
}
