//! Whether a client still exists. One that does not can never show that its fault has been repaired.

use std::net::IpAddr;

use tracer_model::{
    bounded_map::BoundedMap, cluster::ClusterFact, facts::Facts, net::IfIndex, record::Fact,
    time::Time,
};

#[derive(Default)]
pub(crate) struct Clients {
    /// The node's end of the interface of each pod that has called.
    links: BoundedMap<IpAddr, IfIndex, 1024>,
    /// When a pod, on any node, last gave up each address.
    freed: BoundedMap<IpAddr, Time, 1024>,
}

impl Clients {
    pub(super) fn note_sender(&mut self, client: IpAddr, link: Option<IfIndex>, facts: &Facts) {
        if let Some(link) = link
            && self.links.get(&client).copied() != Some(link)
            && facts.is_pod_link(link)
        {
            self.links.insert(client, link);
        }
    }

    /// Call it before the fact is applied.
    pub(crate) fn note_fact(&mut self, time: Time, fact: &Fact, facts: &Facts) {
        let (name, origin, kept) = match fact {
            Fact::Cluster(ClusterFact::Pod(pod)) => (&pod.name, pod.origin, &pod.addresses[..]),
            Fact::Cluster(ClusterFact::PodGone(name, origin)) => (name, *origin, &[][..]),
            _ => return,
        };
        // One source of names, such as the container runtime, can lose sight of a pod that another still knows.
        let versions = facts.cluster.pod_versions(name);
        let has_elsewhere = |address| {
            versions.iter().any(|pod| pod.origin != origin && pod.addresses.contains(address))
        };
        for address in versions.iter().flat_map(|pod| &pod.addresses) {
            // A pod on the host's network has its node's address, which stays.
            let is_own = facts.cluster.pod_at(*address).is_some_and(|pod| pod.name == *name);
            if is_own && !kept.contains(address) && !has_elsewhere(address) {
                self.freed.insert(*address, time);
            }
        }
    }

    pub(crate) fn is_local_pod(&self, client: IpAddr) -> bool {
        self.links.peek(&client).is_some()
    }

    /// Whether the pod that had this address at that time has been deleted.
    pub(crate) fn is_gone(&self, client: IpAddr, since: Time, facts: &Facts) -> bool {
        match self.links.peek(&client) {
            Some(&link) => facts.link(link).is_none(),
            None => self.freed.peek(&client).is_some_and(|&time| time >= since),
        }
    }
}
