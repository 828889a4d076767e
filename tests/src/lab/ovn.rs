//! One node with OVN, whose rows are named as OVN-Kubernetes names them.

use anyhow::Result;

use super::wiring::POD_GATEWAY_MAC;
use super::{Attachment, Lab, Role};

impl Lab {
    /// A logical switch with both pods, a router, and a load balancer from the shop to `{api}`.
    pub fn ovn(&self) -> Result<()> {
        self.load_modules("openvswitch vport-geneve")?;
        self.one_node(Attachment::Routed)?;
        let (daemons, node) = (self.daemons(Role::Node), self.node());
        daemons.start_database(node, "ovnnb_db.sock", "ovn/ovn-nb")?;
        daemons.start_database(node, "ovnsb_db.sock", "ovn/ovn-sb")?;
        daemons.start(node, "northd", "ovn-northd")?;
        self.add_bridge(
            Role::Node,
            "-- set open . external_ids:system-id=mercury external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock \
             external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip={node}",
        )?;
        daemons.start(node, "controller", "ovn-controller")?;
        let mut command = format!(
            "ls-add mercury -- lr-add cluster -- lrp-add cluster down {POD_GATEWAY_MAC} {{node_bridge}}/{{subnet}} \
             -- lsp-add mercury up -- lsp-set-type up router -- lsp-set-addresses up router \
             -- lsp-set-options up router-port=down \
             -- --id=@shop create Load_Balancer name=Service_retail/shop_TCP_cluster protocol=tcp options:reject=true \
                vips:\"{{shop}}:443\"=\"{{api}}:8443\" external_ids:\"k8s.ovn.org/owner\"=retail/shop \
             -- add Logical_Switch mercury load_balancer @shop"
        );
        for pod in [Role::Client, Role::Api] {
            // The escape is a space.
            let (name, mac) = (pod.name(), pod.mac());
            command += &format!(
                " -- lsp-add mercury retail_{name} -- set Logical_Switch_Port retail_{name} addresses=\"{mac}\\u0020{{{name}}}\""
            );
        }
        self.nbctl(&command)?;
        self.nbctl("wait-until Logical_Switch_Port retail_client up=true -- wait-until Logical_Switch_Port retail_api up=true")
    }

    /// Changes the northbound database, and waits until the node has put that in force.
    pub fn nbctl(&self, command: &str) -> Result<()> {
        self.daemons(Role::Node).tool(
            self.node(),
            &format!("ovn-nbctl --timeout=80 --wait=hv {command}"),
            "",
        )?;
        self.forget_cached_flows(Role::Node)
    }

    /// An ACL on traffic into `{api}`'s port 8443. `columns` are as `ovn-nbctl create` takes them.
    pub fn add_acl(&self, columns: &str) -> Result<()> {
        self.nbctl(&format!(
            "-- --id=@acl create ACL direction=to-lport priority=1000 match=\"ip4.dst=={{api}}&&tcp.dst==8443\" {columns} \
             -- add Logical_Switch mercury acls @acl"
        ))
    }
}
