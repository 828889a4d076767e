//! What kube-proxy does to a node, in each of its modes.

mod iptables;
mod ipvs;
mod nftables;

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;

use crate::lab::Lab;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    IptablesNft,
    IptablesLegacy,
    Nftables,
    Ipvs,
}

/// The state to bring the node to. Every service has the same endpoints, and takes them in turn.
#[derive(Clone, Copy)]
pub struct Rules {
    pub endpoints: &'static [&'static str],
    /// False until kube-proxy has heard of the services.
    pub services: bool,
    pub masquerade_hairpin: bool,
    pub drop_invalid: bool,
    /// How iptables ends the rule for traffic that leaves the cluster.
    pub egress: &'static str,
    /// The shop's node port, 31443, which only the iptables modes have.
    pub node_port: NodePort,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodePort {
    Cluster,
    /// `externalTrafficPolicy: Local` on a node without an endpoint.
    NoLocalEndpoint,
}

impl Rules {
    pub const fn to(endpoints: &'static [&'static str]) -> Self {
        Self {
            endpoints,
            services: true,
            masquerade_hairpin: true,
            drop_invalid: true,
            egress: "-j MASQUERADE",
            node_port: NodePort::Cluster,
        }
    }

    fn services(self) -> &'static [Service] {
        if self.services { SERVICES } else { &[] }
    }
}

struct Service {
    /// `namespace/name:port`, as kube-proxy writes it.
    name: &'static str,
    proto: &'static str,
    vip: &'static str,
    port: u16,
    target: u16,
}

const SERVICES: &[Service] = &[
    Service { name: "retail/shop:https", proto: "tcp", vip: "{shop}", port: 443, target: 8443 },
    Service { name: "retail/shop:echo", proto: "udp", vip: "{shop}", port: 7, target: 7007 },
    Service { name: "retail/shop:log", proto: "udp", vip: "{shop}", port: 514, target: 5514 },
    Service { name: "infra/resolver:dns", proto: "udp", vip: "{resolver}", port: 53, target: 53 },
];

/// The opaque part of a chain's name.
fn digest(of: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    format!("{:016X}", hasher.finish())
}

impl Lab {
    /// Replaces the node's service rules. With iptables, that is all its nat and filter rules.
    pub fn sync(&self, rules: Rules) -> Result<()> {
        match self.proxy {
            Proxy::IptablesNft | Proxy::IptablesLegacy => {
                self.node().feed(&self.restore_tool(self.proxy), &iptables::render(rules))?;
            }
            Proxy::Nftables => self.nft(&nftables::render(rules))?,
            Proxy::Ipvs => ipvs::apply(self.node(), rules)?,
        }
        Ok(())
    }

    /// Adds to a table of the node, through the same iptables as kube-proxy.
    pub fn iptables(&self, table: &str, lines: &str) -> Result<()> {
        self.iptables_with(self.proxy, table, lines)
    }

    pub fn iptables_with(&self, backend: Proxy, table: &str, lines: &str) -> Result<()> {
        let command = format!("{} --noflush", self.restore_tool(backend));
        self.node().feed(&command, &format!("*{table}\n{lines}\nCOMMIT")).map(drop)
    }

    pub fn nft(&self, script: &str) -> Result<()> {
        self.node().feed("nft -f -", script).map(drop)
    }

    fn restore_tool(&self, backend: Proxy) -> String {
        // The legacy tool takes one lock for the whole machine.
        let tool =
            if backend == Proxy::IptablesLegacy { "legacy-restore -w" } else { "nft-restore" };
        format!("{{ip}}tables-{tool}")
    }
}
