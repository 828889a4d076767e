//! The networks that the node's pods are on.

use std::net::IpAddr;

use ipnet::IpNet;
use tracer_model::{facts::Facts, record::Link};

use crate::layout;

/// Pods that the node reaches by one interface, in one IP family.
pub(super) struct PodNetwork<'a> {
    /// Their bridge, or the only pod's own interface.
    pub link: &'a Link,
    pub network: IpNet,
}

impl PodNetwork<'_> {
    /// An address that one of them could have, other than `taken`.
    pub(super) fn address(&self, taken: IpAddr, facts: &Facts) -> Option<IpAddr> {
        let mut free = self.network.hosts().filter(|&it| it != taken && !facts.is_local(it));
        free.find(|&it| it != self.network.network() || !self.link.kind.is_bridge())
    }
}

/// The cluster's pods, without the containers on a runtime's own bridge where the two can be told apart.
pub(super) fn pod_networks(facts: &Facts) -> Vec<PodNetwork<'_>> {
    let links = layout::pods_by_bridge(facts).into_iter().flat_map(|(bridge, pods)| {
        bridge.and_then(|bridge| facts.link(bridge)).map_or(pods, |bridge| vec![bridge])
    });
    let all = links.flat_map(|link| {
        layout::networks_on(link.index, facts).map(move |network| PodNetwork { link, network })
    });
    let in_cluster = |pods: &PodNetwork| {
        let address = pods.network.addr();
        !pods.link.kind.is_bridge() || facts.pod_networks(address).contains(address)
    };
    all.filter(in_cluster).collect()
}
