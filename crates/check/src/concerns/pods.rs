//! Concerns about the path that pods' packets take.

use std::net::SocketAddr;

use tracer_model::{
    facts::{Facts, RouteQuery, link_sysctl},
    finding::{Code as Finding, Severity},
    net::Proto,
    record::LinkKind,
};
use tracer_netfilter::{CtState, PacketInfo};
use tracer_output::list;

use super::{
    concern::{Concern, ConcernCode},
    pod_network::PodNetwork,
};
use crate::{
    layout,
    survey::{NodeSurvey, ProxyFrontend},
};

const CLIENT_PORT: u16 = 49152;

pub(super) fn forwarding(family: &[&PodNetwork], facts: &Facts) -> Option<Concern> {
    let is_off = |name: &String| facts.number(name) == Some(0);
    // IPv4 goes by the interface's own sysctl, which the global one sets. IPv6 goes by the global one.
    let sysctl = if family.first()?.network.addr().is_ipv6() {
        Some("net.ipv6.conf.all.forwarding".to_owned()).filter(is_off)?
    } else {
        let mut own = family.iter().map(|pods| link_sysctl(false, &pods.link.name, "forwarding"));
        let own = own.find(is_off)?;
        Some("net.ipv4.ip_forward".to_owned()).filter(is_off).unwrap_or(own)
    };
    Some(Concern {
        code: ConcernCode::Finding(Finding::ForwardingDisabled),
        severity: Severity::Warning,
        message: "the node does not forward its pods' packets".to_owned(),
        evidence: format!("{sysctl} = 0"),
        fix: format!("sysctl -w {sysctl}=1"),
    })
}

/// Each service of the pods' family, with an address of it and one of its endpoints.
fn backends<'a>(
    pods: &'a PodNetwork,
    survey: &'a NodeSurvey,
) -> impl Iterator<Item = (Proto, SocketAddr, SocketAddr)> {
    let all =
        survey.frontends.iter().flat_map(|ProxyFrontend { proto, address, endpoints, .. }| {
            endpoints.iter().filter_map(|&endpoint| Some((*proto, (*address)?, endpoint)))
        });
    all.filter(|(_, address, endpoint)| {
        address.is_ipv6() == pods.network.addr().is_ipv6() && !survey.facts.is_local(endpoint.ip())
    })
}

/// A pod's first packet to `to`, which the node routes towards `endpoint`.
fn first_packet(
    pods: &PodNetwork,
    (proto, to, endpoint): (Proto, SocketAddr, SocketAddr),
    facts: &Facts,
) -> Option<PacketInfo> {
    let out = facts.route(RouteQuery::to(endpoint.ip())).link()?;
    Some(PacketInfo {
        in_interface: Some(pods.link.name.clone()),
        out_interface: Some(facts.link_name(out).into_owned()),
        mark: Some(0),
        ct_state: Some(CtState::New),
        tcp_flags: (proto == Proto::TCP).then_some(0x02),
        dst_local: facts.is_local(to.ip()),
        ..PacketInfo::new(proto.0, (pods.address(endpoint.ip(), facts)?, CLIENT_PORT).into(), to)
    })
}

/// With `--masquerade-all` a reply goes to the node, which translates it whatever the bridge does.
fn masquerades(pods: &PodNetwork, survey: &NodeSurvey) -> Option<bool> {
    let call @ (_, address, endpoint) = backends(pods, survey).next()?;
    let mut packet = first_packet(pods, call, &survey.facts)?;
    let gateway = survey.facts.addresses().find(|own| pods.network.contains(&own.net))?;
    packet.ct_original = Some((packet.src, address));
    packet.ct_reply = Some((endpoint, (gateway.net.addr(), CLIENT_PORT).into()));
    // Only kube-proxy's mark covers endpoints on the bridge; a CNI masquerades what leaves the cluster.
    packet.out_interface.clone_from(&packet.in_interface);
    let snat = survey.ruleset.as_ref().ok()?.explain_nat(&packet).snat?;
    Some(matches!(snat.rule_path.rule.chain.as_str(), "KUBE-POSTROUTING" | "masquerading"))
}

fn bridge_sysctl(pods: &PodNetwork) -> &'static str {
    match pods.network.addr().is_ipv6() {
        true => "net.bridge.bridge-nf-call-ip6tables",
        false => "net.bridge.bridge-nf-call-iptables",
    }
}

/// Whether packets that the pods' bridge forwards between its ports skip iptables' hooks.
fn skips_rules(pods: &PodNetwork, facts: &Facts) -> bool {
    let LinkKind::Bridge { calls_iptables, calls_ip6tables } = pods.link.kind else { return false };
    let own = if pods.network.addr().is_ipv6() { calls_ip6tables } else { calls_iptables };
    // The bridge's own `nf_call_iptables` option does nothing without br_netfilter, the module that has the sysctl.
    facts.number(bridge_sysctl(pods)).is_none_or(|on| on == 0 && !own)
}

pub(super) fn bridge_skips_rules(family: &[&PodNetwork], survey: &NodeSurvey) -> Option<Concern> {
    let facts = &survey.facts;
    let pods = family
        .iter()
        .find(|pods| skips_rules(pods, facts) && masquerades(pods, survey) != Some(true))?;
    let sysctl = bridge_sysctl(pods);
    let (evidence, load) = match facts.sysctl(sysctl) {
        Some(value) => (format!("{sysctl} = {value}"), ""),
        None => ("the br_netfilter module is not loaded".to_owned(), "modprobe br_netfilter && "),
    };
    let unless =
        if survey.ruleset.is_err() { ", unless kube-proxy masquerades everything" } else { "" };
    Some(Concern {
        code: ConcernCode::Finding(Finding::ReplyNotTranslated),
        severity: Severity::Warning,
        message: format!(
            "a pod cannot call a service whose backend is also on {}, for the reply is not translated{unless}",
            pods.link.name
        ),
        evidence,
        fix: format!("{load}sysctl -w {sysctl}=1"),
    })
}

pub(super) fn forward_policy(family: &[&PodNetwork], survey: &NodeSurvey) -> Option<Concern> {
    let (ruleset, facts, pods) = (survey.ruleset.as_ref().ok()?, &survey.facts, family.first()?);
    let is_forwarded = |endpoint: &SocketAddr| {
        !pods.network.contains(&endpoint.ip())
            || (pods.link.kind.is_bridge() && !skips_rules(pods, facts))
    };
    let (proto, _, endpoint) = backends(pods, survey).find(|(.., to)| is_forwarded(to))?;
    let packet = first_packet(pods, (proto, endpoint, endpoint), facts)?;
    let rule_path = ruleset.dropping_policy(&packet)?;
    Some(Concern {
        code: ConcernCode::Finding(Finding::RuleDrop),
        severity: Severity::Warning,
        message: format!(
            "no rule accepts a connection from {} to the endpoint {endpoint}, so a policy drops it",
            pods.network
        ),
        evidence: format!(
            "{}, table {}: {}",
            rule_path.backend, rule_path.table, rule_path.rule.text
        ),
        fix: format!(
            "add a rule to {} that accepts the pod network, or set its policy to accept",
            rule_path.rule.chain
        ),
    })
}

pub(super) fn hairpin(pods: &[PodNetwork], facts: &Facts) -> Option<Concern> {
    let ports = facts.links().into_iter().filter(|port| {
        port.hairpin == Some(false)
            && facts.is_pod_link(port.index)
            && pods.iter().any(|pods| port.master == Some(pods.link.index))
    });
    let ports = Some(list(ports.map(|port| &port.name))).filter(|ports| !ports.is_empty())?;
    Some(Concern {
        code: ConcernCode::Finding(Finding::HairpinBlocked),
        severity: Severity::Info,
        message: "a pod may be unable to reach itself through its service".to_owned(),
        evidence: format!("hairpin mode is off on {ports}"),
        fix: "if pods call themselves, set \"hairpinMode\": true in the CNI configuration"
            .to_owned(),
    })
}

/// A tunnel whose full packets do not fit the interface that the node's default route takes.
pub(super) fn mtu(facts: &Facts) -> Option<Concern> {
    let defaults = facts.routes().filter(|route| route.to.prefix_len() == 0);
    let uplinks = defaults.filter_map(|route| facts.link(route.link?));
    let uplink = uplinks.filter(|link| !link.kind.is_tunnel()).max_by_key(|link| link.mtu)?;
    let largest_pod =
        facts.pod_links().iter().filter_map(|&pod| Some(facts.link(pod)?.mtu)).max()?;
    layout::tunnels(facts).find_map(|tunnel| {
        let overhead = match tunnel.kind {
            LinkKind::Vxlan { local: Some(local), .. } if local.is_ipv6() => 70,
            LinkKind::Vxlan { .. } => 50,
            LinkKind::Geneve { .. } => 50,
            LinkKind::WireGuard => 60,
            LinkKind::Gre { .. } => 24,
            LinkKind::Ipip => 20,
            _ => return None,
        };
        let fitting = uplink.mtu.checked_sub(overhead)?;
        (tunnel.mtu.min(largest_pod) > fitting).then(|| Concern {
            code: ConcernCode::Finding(Finding::MtuExceeded),
            severity: Severity::Info,
            message: format!(
                "pods' largest packets do not fit {} once {} wraps them, so they rely on \
                 fragments or path MTU discovery",
                uplink.name, tunnel.name
            ),
            evidence: format!(
                "the MTU is {largest_pod} on pods' interfaces, {} on {} and {} on {}",
                tunnel.mtu, tunnel.name, uplink.mtu, uplink.name
            ),
            fix: format!("if large transfers hang, set the CNI's MTU to {fitting} or less"),
        })
    })
}
