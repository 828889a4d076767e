//! The snapshots of all the nodes that are known.

use std::{net::IpAddr, ops::Index, sync::Arc};

use tracer_model::{
    finding::{Place, PodPlace},
    net::{IfIndex, Mac},
    snapshot::{AddressScope, Device, DeviceRef, Interface, InterfaceAddress, Netns, Snapshot},
};

/// A node's position in the world, and a namespace's in that node's snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetnsId {
    pub node: usize,
    pub netns: usize,
}

impl NetnsId {
    pub fn of_node(node: usize) -> Self {
        Self { node, netns: 0 }
    }

    pub fn is_node(self) -> bool {
        self.netns == 0
    }

    pub fn root(self) -> Self {
        Self::of_node(self.node)
    }

    pub fn device(self, link: IfIndex) -> DeviceId {
        DeviceId { ns: self, link }
    }

    /// A reference in a snapshot is to a namespace of the same node.
    pub(crate) fn resolve(self, other: DeviceRef) -> DeviceId {
        Self { netns: other.netns, ..self }.device(other.index)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId {
    pub ns: NetnsId,
    pub link: IfIndex,
}

/// A copy is cheap, and shares every namespace that is not changed.
#[derive(Clone, Default)]
pub struct World {
    nodes: Vec<(Arc<str>, Vec<Arc<Netns>>)>,
}

impl World {
    /// Gives the node's position, or `None` for a snapshot that lacks the node's own namespace.
    pub fn add(&mut self, name: &str, snapshot: &Snapshot) -> Option<usize> {
        snapshot.namespaces.first()?;
        self.nodes.push((name.into(), snapshot.namespaces.clone()));
        Some(self.nodes.len() - 1)
    }

    pub(crate) fn edit(&mut self, ns: NetnsId) -> &mut Netns {
        Arc::make_mut(&mut self.nodes[ns.node].1[ns.netns])
    }

    pub fn roots(&self) -> impl Iterator<Item = NetnsId> + use<> {
        (0..self.nodes.len()).map(NetnsId::of_node)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = NetnsId> {
        let of_node =
            |node: usize| (0..self.nodes[node].1.len()).map(move |netns| NetnsId { node, netns });
        (0..self.nodes.len()).flat_map(of_node)
    }

    pub fn pods_of(&self, node: usize) -> impl Iterator<Item = NetnsId> + use<> {
        (1..self.nodes[node].1.len()).map(move |netns| NetnsId { node, netns })
    }

    pub fn devices(&self, ns: NetnsId) -> impl Iterator<Item = (DeviceId, &Interface)> + Clone {
        self[ns].interfaces.iter().map(move |interface| (ns.device(interface.index), interface))
    }

    /// A damaged capture can refer to a namespace or an interface that it lacks.
    pub fn interface(&self, at: DeviceId) -> Option<&Interface> {
        self.nodes.get(at.ns.node)?.1.get(at.ns.netns)?.interface(at.link)
    }

    pub fn name(&self, at: DeviceId) -> String {
        self.interface(at).map_or_else(|| format!("if{}", at.link.get()), |it| it.name.clone())
    }

    /// The other end of a veth.
    pub fn peer(&self, at: DeviceId) -> Option<DeviceId> {
        let Device::Veth(other) = self.interface(at)?.device else { return None };
        Some(at.ns.resolve(other)).filter(|&other| self.interface(other).is_some())
    }

    pub fn bridge_of(&self, port: DeviceId) -> Option<DeviceId> {
        let master = port.ns.device(self.interface(port)?.master?);
        matches!(self.interface(master)?.device, Device::Bridge { .. }).then_some(master)
    }

    pub fn ports(&self, bridge: DeviceId) -> impl Iterator<Item = (DeviceId, &Interface)> + Clone {
        self.devices(bridge.ns).filter(move |(_, port)| port.master == Some(bridge.link))
    }

    /// The macvlan interfaces on top of an interface.
    pub(crate) fn macvlans(
        &self,
        parent: DeviceId,
    ) -> impl Iterator<Item = (DeviceId, &Interface)> {
        let namespaces = [parent.ns.root()].into_iter().chain(self.pods_of(parent.ns.node));
        namespaces.flat_map(|ns| self.devices(ns)).filter(move |(at, interface)| {
            matches!(interface.device, Device::Macvlan { parent: own, .. } if at.ns.resolve(own) == parent)
        })
    }

    /// It is worked out anew, since a change to one interface reaches its peer and its bridge.
    pub(crate) fn has_carrier(&self, at: DeviceId) -> bool {
        let is_running =
            |at| match (self.interface(at), self.peer(at).and_then(|peer| self.interface(peer))) {
                (Some(own), Some(peer)) => own.is_up && peer.is_up,
                (Some(own), None) => own.is_up && (own.has_carrier || own.device != Device::Uplink),
                (None, _) => false,
            };
        match self.interface(at) {
            Some(own @ Interface { device: Device::Bridge { .. }, .. }) => {
                let mut ports = self.ports(at).peekable();
                // A bridge that has never had a port keeps the carrier that it was made with.
                let is_as_made = ports.peek().is_none() && own.has_carrier;
                own.is_up && (is_as_made || ports.any(|(port, _)| is_running(port)))
            }
            _ => is_running(at),
        }
    }

    /// Every interface that has the address, other than as a loopback address.
    pub fn holders(&self, address: IpAddr) -> impl Iterator<Item = (DeviceId, &InterfaceAddress)> {
        self.namespaces().flat_map(move |ns| {
            let own = self[ns]
                .addresses
                .iter()
                .filter(move |own| own.net.addr() == address && own.scope != AddressScope::Host);
            own.map(move |own| (ns.device(own.link), own))
        })
    }

    pub fn pod_with(&self, address: IpAddr) -> Option<DeviceId> {
        self.holders(address).map(|(at, _)| at).find(|at| !at.ns.is_node())
    }

    pub(crate) fn owner_of(&self, mac: Mac) -> Option<DeviceId> {
        self.namespaces()
            .flat_map(|ns| self.devices(ns))
            .find(|(_, it)| it.mac == Some(mac))
            .map(|(at, _)| at)
    }

    pub fn place(&self, ns: NetnsId) -> Place {
        let outer =
            self.devices(ns).find_map(|(at, _)| self.peer(at).filter(|peer| peer.ns.is_node()));
        let own = || self.devices(ns).map(|(at, _)| at).last();
        let link = outer.or_else(own).map(|at| self.name(at)).unwrap_or_default();
        Place {
            node: self.nodes[ns.node].0.to_string(),
            pod: (!ns.is_node()).then_some(PodPlace { link, name: None }),
        }
    }
}

impl Index<NetnsId> for World {
    type Output = Netns;

    fn index(&self, ns: NetnsId) -> &Netns {
        &self.nodes[ns.node].1[ns.netns]
    }
}
