//! The paths of a Cilium node that do not go from pod to pod: out of the cluster, to the node, and through its proxies.

use anyhow::Result;
use aya::programs::TcAttachType::{Egress, Ingress};

use super::{Hook, Lab, Maps, Role};
use crate::traffic::{Server, Upstream};

impl Lab {
    /// A program at the uplink's egress masquerades the client, as with `bpf.masquerade`.
    pub fn cilium_masquerade(&self) -> Result<()> {
        self.masquerade_at_egress()?;
        self.undo_masquerade_at_ingress()
    }

    pub fn masquerade_at_egress(&self) -> Result<()> {
        self.like_cilium()?;
        self.add_outsider()?;
        self.dataplane().attach(self.node(), "cil_to_netdev", "ens5", Hook::Tc(Egress))?;
        self.dataplane().masquerade("{client}", "{node}")
    }

    pub fn undo_masquerade_at_ingress(&self) -> Result<()> {
        self.dataplane().attach(self.node(), "cil_from_netdev", "ens5", Hook::Tc(Ingress))
    }

    /// The services' backend is the node itself, as the API server's is on a control plane node.
    pub fn cilium_service_on_node(&self) -> Result<()> {
        self.like_cilium()?;
        self.add_cilium_host()?;
        self.serve(Role::Node)?;
        self.dataplane().set_backend(Maps::Cilium, Some("{node}"))
    }

    /// Transparent proxies on the node take the DNS queries and the TCP connections for `{api}`.
    pub fn cilium_proxies(&self, upstream: Upstream) -> Result<()> {
        self.divert_to_proxies()?;
        self.start_proxies(upstream)
    }

    pub fn start_proxies(&self, upstream: Upstream) -> Result<()> {
        self.keep(Server::dns_proxy(self.node(), "{api}:53", upstream)?);
        self.keep(Server::tcp_proxy(self.node(), "{api}:8443", upstream)?);
        Ok(())
    }

    /// Programs mark the packets for `{api}`, and a local route gives those to the node's own stack.
    pub fn divert_to_proxies(&self) -> Result<()> {
        self.like_cilium()?;
        self.add_cilium_host()?;
        let family = self.node().family.pick("-4", "-6");
        self.node().run(&format!("ip {family} rule add fwmark 0x200/0xf00 lookup 2004"))?;
        self.node().ip("route add local {default} dev lo table 2004")?;
        self.dataplane().proxy("{api}")
    }

    /// What the node itself sends to a pod leaves by a veth whose egress program redirects it.
    fn add_cilium_host(&self) -> Result<()> {
        self.node().ip("link add cilium_host type veth peer name cilium_net
                        link set cilium_host up arp off
                        link set cilium_net up arp off
                        route replace {client} dev cilium_host src {node}
                        route replace {api} dev cilium_host src {node}")?;
        self.dataplane().attach(self.node(), "cil_from_host", "cilium_host", Hook::Tc(Egress))
    }
}
