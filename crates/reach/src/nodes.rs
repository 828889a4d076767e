//! The nodes whose whole snapshots are at hand.

use std::{net::IpAddr, sync::Arc};

use tracer_datapath::{DeviceId, NetnsId, World};
use tracer_model::{
    cluster::{ClusterFact, Directory, Pod},
    facts::{Facts, RouteQuery},
    finding::{Place, PodPlace},
    net::{IfIndex, is_link_local},
    record::{Fact, OwnCall, Record},
    snapshot::{AddressScope, Device, Snapshot},
    time::Time,
};

#[derive(Clone)]
pub struct KnownNode {
    pub name: String,
    pub kernel: String,
    /// When its snapshot was taken.
    pub time: Time,
    pub facts: Facts,
    pub snapshot: Arc<Snapshot>,
    /// The calls that viptrace made there afterwards.
    pub own_calls: Vec<OwnCall>,
}

impl KnownNode {
    /// From one trace's records. `None` if they hold no whole snapshot.
    pub fn read<'a>(records: impl IntoIterator<Item = &'a Record>) -> Option<Self> {
        let (mut facts, mut own_calls, mut start, mut whole) =
            (Facts::default(), Vec::new(), None, None);
        for record in records {
            match record {
                Record::Start(found) => start = Some(found),
                Record::Fact(_, Fact::OwnCall(call)) => own_calls.push(*call),
                // The other facts have to fit the snapshot, and so end with it.
                Record::Fact(_, fact) if whole.is_none() || matches!(fact, Fact::Cluster(_)) => {
                    facts.apply(fact)
                }
                Record::Snapshot(time, it) if it.is_whole && !it.namespaces.is_empty() => {
                    whole = Some((*time, it.clone()))
                }
                _ => {}
            }
        }
        let (start, (time, snapshot)) = (start?, whole?);
        Some(Self {
            name: start.node.clone(),
            kernel: start.kernel.clone(),
            time,
            facts,
            snapshot,
            own_calls,
        })
    }

    /// Machines can share a host name, and a lab's or a cloned machine's often do.
    pub fn is_same_machine(&self, other: &Self) -> bool {
        let uplinks = |node: &Self| {
            let all = node.snapshot.namespaces[0].interfaces.iter();
            Vec::from_iter(all.filter(|it| it.device == Device::Uplink).map(|it| it.mac))
        };
        self.name == other.name && uplinks(self) == uplinks(other)
    }
}

pub struct KnownNodes {
    /// In the order of their positions in the world.
    pub(crate) all: Vec<KnownNode>,
    pub(crate) world: World,
}

impl KnownNodes {
    /// Each node learns the names that the others know. `None` if there is no node.
    pub fn new(mut all: Vec<KnownNode>, preferred_namespace: Option<&str>) -> Option<Self> {
        all.first()?;
        let names: Vec<_> = all.iter().map(|it| it.name.clone()).collect();
        let shared: Vec<_> =
            all.iter().filter(|_| all.len() > 1).flat_map(|it| it.facts.cluster.facts()).collect();
        let mut world = World::default();
        for (position, node) in all.iter_mut().enumerate() {
            if names.iter().filter(|it| **it == node.name).count() > 1 {
                node.name = format!("{}#{}", node.name, position + 1);
            }
            for fact in &shared {
                if let Some(fact) = as_news(fact, &node.facts.cluster) {
                    node.facts.apply(&Fact::Cluster(fact));
                }
            }
            if let Some(namespace) = preferred_namespace {
                node.facts.cluster.prefer_namespace(namespace);
            }
            world.add(&node.name, &node.snapshot)?;
        }
        Some(Self { all, world })
    }

    pub fn nodes(&self) -> &[KnownNode] {
        &self.all
    }

    pub fn directory(&self) -> &Directory {
        &self.all[0].facts.cluster
    }

    pub(crate) fn facts(&self, node: usize) -> &Facts {
        &self.all[node].facts
    }

    pub(crate) fn place(&self, ns: NetnsId) -> Place {
        let mut place = self.world.place(ns);
        self.name_pod(&place.node, &mut place.pod);
        place
    }

    /// By the CNI's cache, which has its interface, or else by its address.
    pub(crate) fn name_pod(&self, node: &str, pod: &mut Option<PodPlace>) {
        let (Some(node), Some(pod)) = (self.all.iter().position(|it| it.name == node), pod) else {
            return;
        };
        let cluster = &self.facts(node).cluster;
        let by_address = || {
            let (outer, _) =
                self.world.devices(NetnsId::of_node(node)).find(|(_, it)| it.name == pod.link)?;
            self.addresses_on(self.world.peer(outer)?).find_map(|it| cluster.pod_name_at(it))
        };
        pod.name = cluster.pod_behind(&pod.link).map(|it| &it.name).or_else(by_address).cloned();
    }

    /// Those that other machines can call.
    pub(crate) fn addresses_on(&self, at: DeviceId) -> impl Iterator<Item = IpAddr> {
        let own =
            self.world[at.ns].addresses_on(at.link).filter(|own| own.scope != AddressScope::Host);
        own.map(|own| own.net.addr()).filter(|it| !is_link_local(*it))
    }

    /// A namespace's addresses, those of a node's uplinks first. A dummy interface's are left out, since in IPVS mode
    /// they are the services'.
    pub(crate) fn addresses_in(&self, ns: NetnsId) -> Vec<IpAddr> {
        let mut devices: Vec<_> =
            self.world.devices(ns).filter(|(_, it)| it.device != Device::Dummy).collect();
        devices.sort_by_key(|(at, _)| self.uplink_behind(*at).is_none());
        devices.into_iter().flat_map(|(at, _)| self.addresses_on(at)).collect()
    }

    /// The interface itself if it is an uplink, or the uplink that is its port.
    pub(crate) fn uplink_behind(&self, at: DeviceId) -> Option<IfIndex> {
        let own = self.world.interface(at)?;
        let is_bridge = matches!(own.device, Device::Bridge { .. });
        let ports =
            is_bridge.then(|| self.world.ports(at)).into_iter().flatten().map(|(_, port)| port);
        [own].into_iter().chain(ports).find(|it| it.device == Device::Uplink).map(|it| it.index)
    }

    /// The uplink by which the node routes to an address.
    pub(crate) fn uplink_towards(&self, node: usize, address: IpAddr) -> Option<IfIndex> {
        let link = self.facts(node).route(RouteQuery::to(address)).link()?;
        self.uplink_behind(NetnsId::of_node(node).device(link))
    }
}

/// Another node's fact, unless this one has its own from the same source. An interface's name means nothing elsewhere.
fn as_news(fact: &ClusterFact, own: &Directory) -> Option<ClusterFact> {
    match fact {
        ClusterFact::Pod(pod)
            if own.pod_versions(&pod.name).iter().all(|it| it.origin != pod.origin) =>
        {
            Some(ClusterFact::Pod(Pod { host_interface: None, ..pod.clone() }))
        }
        ClusterFact::Service(new)
            if own.service_versions(&new.name).iter().all(|it| it.origin != new.origin) =>
        {
            Some(fact.clone())
        }
        ClusterFact::Node(node) if own.node(&node.name).is_none() => Some(fact.clone()),
        ClusterFact::NamespacePolicies(new) if own.namespace(&new.namespace).is_none() => {
            Some(fact.clone())
        }
        ClusterFact::ClusterPolicies(_) if own.cluster_policies().is_none() => Some(fact.clone()),
        ClusterFact::NoPodAt(address) if own.pod_at(*address).is_none() => Some(fact.clone()),
        _ => None,
    }
}
