//! The parts that layouts are made of: machines, bridges and pods.

use anyhow::{Result, bail};

use super::{Lab, Role};
use crate::traffic::Server;

pub(super) const POD_GATEWAY_MAC: &str = "ee:ee:ee:ee:ee:ee";

/// How a pod is joined to its node.
#[derive(Clone, Copy)]
pub enum Attachment {
    /// A port of `cbr0`, named `veth` and the pod's name.
    Bridged,
    /// A host route through an interface named `cali` and the pod's name.
    Routed,
}

impl Role {
    /// Its name in the address plan and in the names of interfaces.
    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Lab {
    pub fn add_backbone(&self) -> Result<()> {
        let backbone = self.host(Role::Backbone);
        backbone.sysctl(
            "{ipv}/conf/all/forwarding=1
             bridge/bridge-nf-call-iptables=0 bridge/bridge-nf-call-ip6tables=0",
        )?;
        backbone.ip("link set lo up
             link add wire up address 0a:77:00:00:00:01 type bridge mcast_snooping 0
             addr add {router}/{subnet} dev wire
             route add blackhole {default}")
    }

    /// Makes the backbone drop the packets that an nftables match picks.
    pub fn block_in_backbone(&self, packets: &str) -> Result<()> {
        let chain = format!("chain acl {{ type filter hook forward priority 0; {packets} drop; }}");
        let table = format!("table bridge cloud {{\n{chain}\n}}");
        self.host(Role::Backbone).feed("nft -f -", &table).map(drop)
    }

    /// Plugs a machine's `link` into the backbone, whose end of it is named `port`.
    pub fn plug(&self, role: Role, link: &str, port: &str) -> Result<()> {
        let machine = self.host(role).path();
        self.host(Role::Backbone).ip(&format!(
            "link add {port} up master wire type veth peer name {link} netns {machine}"
        ))
    }

    /// A machine on the backbone, with the uplink `ens5`.
    pub fn add_machine(&self, role: Role) -> Result<()> {
        let name = role.name();
        self.plug(role, "ens5", &format!("wire-{name}"))?;
        self.host(role).ip(&format!(
            "link set lo up
             link set ens5 up
             addr add {{{name}}}/{{subnet}} dev ens5
             route add {{default}} via {{router}}"
        ))
    }

    /// A machine that forwards for pods.
    pub fn add_node(&self, role: Role, pods: Attachment) -> Result<()> {
        self.add_machine(role)?;
        let node = self.host(role);
        node.sysctl(
            "{ipv}/conf/all/forwarding=1
             bridge/bridge-nf-call-iptables=1 bridge/bridge-nf-call-ip6tables=1",
        )?;
        let (name, number) = (role.name(), role as u8);
        node.ip(&match pods {
            Attachment::Bridged => format!(
                "link add cbr0 up address 0a:72:00:00:00:0{number} type bridge mcast_snooping 0
                 addr add {{{name}_bridge}}/{{subnet}} dev cbr0"
            ),
            Attachment::Routed => format!("route add blackhole {{{name}_pods}}"),
        })
    }

    /// A pod that runs the lab's servers.
    pub fn add_pod(&self, role: Role, attachment: Attachment) -> Result<()> {
        self.add_empty_pod(role, attachment)?;
        self.serve(role)
    }

    pub fn add_empty_pod(&self, role: Role, attachment: Attachment) -> Result<()> {
        let node = match role {
            Role::Client | Role::Api | Role::Spare => Role::Node,
            Role::Far => Role::Peer,
            _ => bail!("{role:?} is not a pod"),
        };
        let (name, node_name, pod) = (role.name(), node.name(), self.host(role));
        let veth = format!("mtu 1400 type veth peer name eth0 mtu 1400 netns {}", pod.path());
        let (outside, inside) = match attachment {
            Attachment::Bridged => (
                format!("link add veth{name} up master cbr0 {veth}"),
                format!(
                    "addr add {{{name}}}/{{subnet}} dev eth0
                     route add {{default}} via {{{node_name}_bridge}}"
                ),
            ),
            Attachment::Routed => (
                format!(
                    "link add cali{name} up address {POD_GATEWAY_MAC} {veth}
                     route add {{{name}}} dev cali{name}"
                ),
                format!(
                    "addr add {{{name}}} dev eth0
                     neigh add {{link_gateway}} lladdr {POD_GATEWAY_MAC} dev eth0
                     route add {{default}} via {{link_gateway}} dev eth0 onlink"
                ),
            ),
        };
        self.host(node).ip(&outside)?;
        pod.ip(&format!("link set lo up\nlink set eth0 up\n{inside}"))
    }

    pub fn add_outsider(&self) -> Result<()> {
        self.add_machine(Role::Outsider)?;
        self.serve(Role::Outsider)
    }

    pub fn serve(&self, role: Role) -> Result<()> {
        self.keep(Server::start(self.host(role))?);
        Ok(())
    }

    /// Makes the node give up on a silent neighbour of `link` within a second.
    pub fn hurry_neighbours(&self, link: &str) -> Result<()> {
        self.node().sysctl(&format!("{{ipv}}/neigh/{link}/retrans_time_ms=300"))
    }
}
