//! What the node's interfaces and sysctls say of calls that could not be simulated: without root, with one pod, or before
//! any pod backs a service.

use ipnet::IpNet;
use tracer_model::{
    facts::{Facts, link_sysctl},
    net::is_link_local,
    record::{Link, LinkKind, RouteKind, RouteTable},
};

use super::{
    pods::is_clusters,
    proof::{Proof, ProofResult, Untested},
    requirements::Requirement,
};
use crate::concern::Concern;

/// A pod's interface, the one that the node routes to it by, and the network of that route.
struct PodLink<'a> {
    port: &'a Link,
    routed: &'a Link,
    network: IpNet,
}

pub(super) fn all(facts: &Facts, proofs: &[Proof], may_have_proxy: bool) -> Vec<Concern> {
    let pods = if may_have_proxy { pod_links(facts) } else { Vec::new() };
    let mut concerns = Vec::new();
    for ipv6 in [false, true] {
        let is_unsimulated = |requirement| {
            let own = proofs.iter().find(|it| (it.requirement, it.ipv6) == (requirement, ipv6));
            own.is_none_or(
                |it| matches!(it.result, ProofResult::Untested(why) if why != Untested::Denied),
            )
        };
        let family = || pods.iter().filter(move |it| it.network.addr().is_ipv6() == ipv6);
        if is_unsimulated(Requirement::PodToOutside) {
            concerns.extend(family().find_map(|pod| forwarding(facts, pod)));
        }
        if is_unsimulated(Requirement::PodToService) {
            concerns.extend(family().find_map(|pod| bridge_skips_rules(facts, pod)));
        }
    }
    let mut ports: Vec<_> = pods
        .iter()
        .filter(|it| it.port.hairpin == Some(false))
        .map(|it| it.port.name.clone())
        .collect();
    ports.dedup();
    concerns.extend((!ports.is_empty()).then_some(Concern::HairpinOff(ports)));
    concerns.extend(tunnel_mtu(facts));
    concerns
}

fn pod_links(facts: &Facts) -> Vec<PodLink<'_>> {
    let is_subnet = |route: &&tracer_model::record::Route| {
        (route.table, route.kind, route.gateway) == (RouteTable::MAIN, RouteKind::Unicast, None)
            && !is_link_local(route.to.addr())
    };
    let routes: Vec<_> = facts.routes().filter(is_subnet).collect();
    let mut all = Vec::new();
    for port in facts.links().into_iter().filter(|link| link.up && facts.is_pod_link(link.index)) {
        let routed = facts.bridge_of(port.index).unwrap_or(port);
        let networks = routes.iter().filter(|it| it.link == Some(routed.index)).map(|it| it.to);
        all.extend(
            networks
                .filter(|it| is_clusters(facts, port.index, it.addr()))
                .map(|network| PodLink { port, routed, network }),
        );
    }
    all
}

/// IPv4 goes by the interface's own sysctl, which the global one sets. IPv6 goes by the global one.
fn forwarding(facts: &Facts, pod: &PodLink) -> Option<Concern> {
    let if_off = |name: String| Some(name).filter(|it| facts.number(it) == Some(0));
    let sysctl = if pod.network.addr().is_ipv6() {
        if_off("net.ipv6.conf.all.forwarding".to_owned())?
    } else {
        let own = if_off(link_sysctl(false, &pod.routed.name, "forwarding"))?;
        if_off("net.ipv4.ip_forward".to_owned()).unwrap_or(own)
    };
    Some(Concern::ForwardingOff { sysctl })
}

fn bridge_skips_rules(facts: &Facts, pod: &PodLink) -> Option<Concern> {
    let LinkKind::Bridge { calls_iptables, calls_ip6tables } = pod.routed.kind else { return None };
    let (sysctl, own) = match pod.network.addr().is_ipv6() {
        true => ("net.bridge.bridge-nf-call-ip6tables", calls_ip6tables),
        false => ("net.bridge.bridge-nf-call-iptables", calls_iptables),
    };
    // The bridge's own `nf_call_iptables` does nothing without br_netfilter, the module that has the sysctl.
    facts.number(sysctl).is_none_or(|on| on == 0 && !own).then(|| Concern::BridgeSkipsRules {
        bridge: pod.routed.name.clone(),
        sysctl,
        value: facts.sysctl(sysctl).map(str::to_owned),
    })
}

/// A tunnel whose full packets do not fit the interface that the node's default route takes. The model lets those pass
/// as fragments, which the network between the nodes may not.
fn tunnel_mtu(facts: &Facts) -> Option<Concern> {
    let defaults = facts.routes().filter(|route| route.to.prefix_len() == 0);
    let uplinks = defaults.filter_map(|route| facts.link(route.link?));
    let uplink = uplinks.filter(|link| !link.kind.is_tunnel()).max_by_key(|link| link.mtu)?;
    let pods = facts.pod_links().iter().filter_map(|&pod| Some(facts.link(pod)?.mtu)).max()?;
    facts.links().into_iter().filter(|link| link.up).find_map(|tunnel| {
        let overhead = match tunnel.kind {
            LinkKind::Vxlan { local: Some(local), .. } if local.is_ipv6() => 70,
            LinkKind::Vxlan { .. } | LinkKind::Geneve { .. } => 50,
            LinkKind::WireGuard => 60,
            LinkKind::Gre { .. } => 24,
            LinkKind::Ipip => 20,
            _ => return None,
        };
        let fitting = uplink.mtu.checked_sub(overhead)?;
        let [tunnel, uplink] = [tunnel, uplink].map(|it| (it.name.clone(), it.mtu));
        (tunnel.1.min(pods) > fitting).then_some(Concern::TunnelMtu {
            tunnel,
            uplink,
            pods,
            fitting,
        })
    })
}
