//! How the node's pods are joined to it, and how they reach other nodes.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::Serialize;
use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{Link, LinkKind, RouteKind, RouteTable},
};

use super::survey::Survey;

#[derive(Serialize)]
pub(super) struct Layout {
    pub cni_plugins: Vec<String>,
    pub pods: Vec<PodGroup>,
    pub tunnels: Vec<Tunnel>,
}

#[derive(Serialize)]
pub(super) struct PodGroup {
    /// `None` for the pods that are on no bridge.
    pub bridge: Option<String>,
    pub count: usize,
    pub networks: Vec<IpNet>,
}

#[derive(Serialize)]
pub(super) struct Tunnel {
    pub interface: String,
    pub kind: &'static str,
    pub vni: Option<u32>,
    pub port: Option<u16>,
    pub mtu: u32,
}

impl Layout {
    pub(super) fn of(survey: &Survey) -> Self {
        let facts = &survey.facts;
        let group = |(bridge, pods): (Option<IfIndex>, Vec<&Link>)| PodGroup {
            bridge: bridge.map(|bridge| facts.link_name(bridge).into_owned()),
            count: pods.len(),
            networks: bridge.iter().flat_map(|&bridge| networks_on(bridge, facts)).collect(),
        };
        let tunnel = |link: &Link| {
            let (kind, vni, port) = match link.kind {
                LinkKind::Vxlan { vni, port, .. } => ("vxlan", Some(vni), Some(port)),
                LinkKind::Ipip => ("ipip", None, None),
                _ => ("other", None, None),
            };
            Tunnel { interface: link.name.clone(), kind, vni, port, mtu: link.mtu }
        };
        Self {
            cni_plugins: survey.cni_plugins.clone(),
            pods: pods_by_bridge(facts).into_iter().map(group).collect(),
            tunnels: tunnels(facts).map(tunnel).collect(),
        }
    }
}

pub(super) fn pods_by_bridge(facts: &Facts) -> BTreeMap<Option<IfIndex>, Vec<&Link>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for pod in facts.links().into_iter().filter(|link| link.up && facts.is_pod_link(link.index)) {
        groups.entry(facts.bridge_of(pod.index).map(|bridge| bridge.index)).or_default().push(pod);
    }
    groups
}

/// The kernel makes some tunnel devices by itself, and leaves them down.
pub(super) fn tunnels(facts: &Facts) -> impl Iterator<Item = &Link> {
    facts.links().into_iter().filter(|link| link.up && link.kind.is_tunnel())
}

/// What the node routes to a link: a bridge's subnets, or a pod's addresses.
pub(super) fn networks_on(link: IfIndex, facts: &Facts) -> impl Iterator<Item = IpNet> {
    let is_link_local =
        |net: &IpNet| matches!(net, IpNet::V6(it) if it.addr().is_unicast_link_local());
    facts
        .routes()
        .filter(move |route| route.link == Some(link) && route.table == RouteTable::MAIN)
        .filter(|route| route.kind == RouteKind::Unicast && route.gateway.is_none())
        .map(|route| route.to)
        .filter(move |net| !is_link_local(net))
}
