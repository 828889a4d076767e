//! What is to be simulated.

use std::net::IpAddr;

use ipnet::IpNet;
use tracer_model::{
    facts::Facts,
    net::{Direction, Endpoint, IfIndex, Mac, Tuple},
    packet::Tunnel,
};

use crate::world::NetnsId;

/// A request and its reply. For TCP that is the handshake, and then data in both directions.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// The position in the world of the node where it starts.
    pub node: usize,
    pub origin: Origin,
    /// As the client sends it. An unspecified source is chosen as `connect()` would.
    pub tuple: Tuple,
    /// Where it is known to have been translated to. That settles a random choice among backends.
    pub backend: Option<Endpoint>,
    /// The length of the data packet in one direction, where that matters. All others are short.
    pub data: Option<(Direction, u32)>,
    pub intent: Intent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// A socket of the node itself.
    Node,
    /// A socket of this pod.
    Pod(NetnsId),
    /// A socket of the pod behind this interface of the node, or else another machine that it leads to. With the source
    /// MAC address of that machine's frames, and the tunnel that they come in.
    Link { link: IfIndex, mac: Option<Mac>, tunnel: Option<Tunnel> },
    /// Another machine, with this MAC address, asks by ARP or NDP for the call's destination. The call is only that.
    Solicitation { link: IfIndex, mac: Mac },
}

/// What is expected of a packet that leaves the known nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Intent {
    /// The address that is called is a service's, so no machine has it.
    pub is_service: bool,
    /// Nothing outside is known to answer a pod's own address.
    pub needs_masquerade: bool,
    pub pod_networks: Vec<IpNet>,
    /// Other nodes' pods are reached through a tunnel.
    pub has_pod_tunnel: bool,
    /// Only the network is in question, so whichever port of a pod the call reaches is taken to have a listener.
    pub assumes_listener: bool,
    /// The service is taken to have this backend in place of the one that its rules pick.
    pub stand_in: Option<Endpoint>,
}

impl Intent {
    /// What a node's facts make one expect of a call that begins there.
    pub fn of(facts: &Facts, call: Tuple) -> Self {
        let (called, pods) = (call.destination(), facts.pod_networks(call.dst));
        // A NodePort's address is a node's, and a load balancer's may be a machine's.
        let service =
            facts.service_at(called).filter(|it| it.port(called.port, called.proto.0).is_some());
        let cluster_ip = service
            .and_then(|it| it.addresses.iter().find(|own| own.is_ipv6() == call.dst.is_ipv6()));
        Self {
            is_service: cluster_ip == Some(&call.dst),
            pod_networks: pods.nets.clone(),
            has_pod_tunnel: !pods.tunnels.is_empty(),
            ..Self::default()
        }
    }

    pub(crate) fn is_pod(&self, address: IpAddr) -> bool {
        self.pod_networks.iter().any(|net| net.contains(&address))
    }
}
