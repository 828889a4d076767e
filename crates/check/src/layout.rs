//! How the node's pods are joined to it, and how they reach other nodes.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::Serialize;
use tracer_collect::EncryptionSurvey;
use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{Link, LinkKind, OvsDaemon, RouteKind, RouteTable, StackedDriver},
};

use super::survey::NodeSurvey;

#[derive(Serialize)]
pub(super) struct NetworkLayout {
    pub cni_plugins: Vec<String>,
    pub pods: Vec<PodGroup>,
    pub tunnels: Vec<TunnelInfo>,
    pub ipsec: Option<IpsecCounts>,
    pub ovs: Option<OvsStatus>,
}

#[derive(Serialize)]
pub(super) struct IpsecCounts {
    pub policies: usize,
    pub states: usize,
}

#[derive(Serialize)]
pub(super) struct OvsStatus {
    pub daemon: OvsDaemon,
    pub version: Option<String>,
    /// How many ports each has.
    pub bridges: BTreeMap<String, usize>,
    pub cached_flows: Option<u64>,
    pub lost_upcalls: Option<u64>,
    pub ovn: bool,
}

#[derive(Serialize)]
pub(super) struct PodGroup {
    /// `None` for the pods that are on no bridge.
    pub bridge: Option<String>,
    pub attachment: PodAttachment,
    pub count: usize,
    pub networks: Vec<IpNet>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum PodAttachment {
    Routed,
    Bridge,
    Ovs,
    #[serde(untagged)]
    Stacked(StackedDriver),
}

#[derive(Serialize)]
pub(super) struct TunnelInfo {
    pub interface: String,
    pub kind: &'static str,
    pub vni: Option<u32>,
    pub port: Option<u16>,
    pub mtu: u32,
    /// Each packet brings its own remote end.
    pub external: bool,
    /// For WireGuard, how many peers it has, and how many of them have never had a handshake.
    pub peers: Option<usize>,
    pub peers_without_handshake: Option<usize>,
}

impl NetworkLayout {
    pub(super) fn of(survey: &NodeSurvey) -> Self {
        let facts = survey.facts;
        let mut pods = Vec::new();
        for (bridge, links) in pods_by_bridge(facts) {
            let mut counts = BTreeMap::new();
            for link in links {
                *counts.entry(attachment(link, facts)).or_default() += 1;
            }
            pods.extend(counts.into_iter().map(|(attachment, count)| PodGroup {
                bridge: bridge.map(|bridge| facts.link_name(bridge).into_owned()),
                attachment,
                count,
                networks: bridge.iter().flat_map(|&bridge| networks_on(bridge, facts)).collect(),
            }));
        }
        let EncryptionSurvey { ipsec_policies: policies, ipsec_states: states, .. } =
            survey.encryption;
        Self {
            cni_plugins: survey.cni_plugins.clone(),
            pods,
            tunnels: tunnels(facts).map(|link| tunnel(link, &survey.encryption)).collect(),
            ipsec: if policies + states > 0 {
                Some(IpsecCounts { policies, states })
            } else {
                None
            },
            ovs: survey.ovs.map(|ovs| OvsStatus {
                daemon: ovs.daemon,
                version: ovs.version.clone(),
                bridges: ovs.bridges.clone(),
                cached_flows: ovs.cached_flows,
                lost_upcalls: ovs.lost_upcalls,
                ovn: ovs.has_ovn,
            }),
        }
    }
}

fn attachment(pod: &Link, facts: &Facts) -> PodAttachment {
    match &pod.kind {
        LinkKind::Stacked(stacked) => PodAttachment::Stacked(stacked.driver),
        _ if facts.is_ovs_port(Some(pod.index)) => PodAttachment::Ovs,
        _ if facts.bridge_of(pod.index).is_some() => PodAttachment::Bridge,
        _ => PodAttachment::Routed,
    }
}

fn tunnel(link: &Link, encryption: &EncryptionSurvey) -> TunnelInfo {
    let wireguard = encryption.wireguard.get(&link.index);
    let (kind, vni, port) = match link.kind {
        LinkKind::Vxlan { vni, port, .. } => ("vxlan", Some(vni), Some(port)),
        LinkKind::Geneve { vni, port, .. } => ("geneve", Some(vni), Some(port)),
        LinkKind::Gre { .. } => ("gre", None, None),
        LinkKind::Ipip => ("ipip", None, None),
        LinkKind::WireGuard => ("wireguard", None, wireguard.map(|(port, _)| *port)),
        LinkKind::Ipsec => ("ipsec", None, None),
        _ => ("other", None, None),
    };
    TunnelInfo {
        interface: link.name.clone(),
        kind,
        vni,
        port,
        mtu: link.mtu,
        external: link.kind.is_external(),
        peers: wireguard.map(|(_, handshakes)| handshakes.len()),
        peers_without_handshake: wireguard
            .map(|(_, all)| all.iter().filter(|last| last.is_none()).count()),
    }
}

fn pods_by_bridge(facts: &Facts) -> BTreeMap<Option<IfIndex>, Vec<&Link>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for pod in facts.links().into_iter().filter(|link| link.up && facts.is_pod_link(link.index)) {
        groups.entry(facts.bridge_of(pod.index).map(|bridge| bridge.index)).or_default().push(pod);
    }
    groups
}

/// The kernel makes some tunnel devices by itself, and leaves them down.
fn tunnels(facts: &Facts) -> impl Iterator<Item = &Link> {
    facts.links().into_iter().filter(|link| link.up && link.kind.is_tunnel())
}

/// What the node routes to an interface: a bridge's subnets, or a pod's addresses.
fn networks_on(link: IfIndex, facts: &Facts) -> impl Iterator<Item = IpNet> {
    let is_link_local =
        |net: &IpNet| matches!(net, IpNet::V6(it) if it.addr().is_unicast_link_local());
    facts
        .routes()
        .filter(move |route| route.link == Some(link) && route.table == RouteTable::MAIN)
        .filter(|route| route.kind == RouteKind::Unicast && route.gateway.is_none())
        .map(|route| route.to)
        .filter(move |net| !is_link_local(net))
}
