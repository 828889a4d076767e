//! A node, as its trace began.

use serde::Serialize;
use tracer_model::{
    facts::{Facts, link_sysctl},
    record::{Link, LinkKind, RouteKind, Start},
};

use super::excerpt::{Excerpt, clip};

const MAX_LINES: usize = 40;
/// kube-proxy's IPVS mode puts every service's address on one interface.
const MAX_ADDRESSES: usize = 4;

#[derive(Serialize)]
pub(super) struct Environment {
    pub name: String,
    pub kernel: String,
    pub subject: String,
    /// Each with its title, the most telling first.
    pub lists: Vec<(&'static str, Excerpt<String>)>,
}

impl Environment {
    pub(super) fn new(start: &Start, facts: &Facts) -> Self {
        let mut links = facts.links();
        links.sort_by_key(|link| facts.is_pod_link(link.index));
        let mut routes: Vec<_> = facts.routes().filter(|it| it.kind != RouteKind::Local).collect();
        routes.sort_by_key(|route| (route.to.addr().is_ipv6(), route.to.prefix_len()));
        let mut lists = vec![
            ("Sysctls", list(sysctls(facts))),
            ("Interfaces", list(links.into_iter().map(|link| describe(link, facts)))),
            ("Routes", list(routes.into_iter().map(|route| facts.named_route(route).to_string()))),
            ("Probes", list(probes(start))),
        ];
        lists.retain(|(_, lines)| !lines.shown.is_empty());
        let [name, kernel, subject] = [&start.node, &start.kernel, &start.subject].map(clip);
        Self { name, kernel, subject, lists }
    }
}

fn list(lines: impl Iterator<Item = String>) -> Excerpt<String> {
    Excerpt::map_first(MAX_LINES, lines, clip)
}

/// The node's own, and those of an interface where they differ from the node's.
fn sysctls(facts: &Facts) -> impl Iterator<Item = String> {
    let repeats = |name: &str, value: &str| {
        let Some((link, own)) =
            name.strip_prefix("net.ipv4.conf.").and_then(|it| it.split_once('.'))
        else {
            return false;
        };
        let global = match own {
            "forwarding" => "net.ipv4.ip_forward".to_owned(),
            _ => link_sysctl(false, "all", own),
        };
        link != "all" && facts.sysctl(&global) == Some(value)
    };
    let telling = facts.sysctls().filter(move |(name, value)| !repeats(name, value));
    let mut telling: Vec<_> = telling.collect();
    telling.sort_by_key(|(name, _)| name.contains(".conf.") && !name.contains(".all."));
    telling.into_iter().map(|(name, value)| format!("{name} = {value}"))
}

fn probes(start: &Start) -> impl Iterator<Item = String> {
    let attached = &start.probes.attached;
    let missing = start.probes.missing.iter().filter(|probe| !probe.unused);
    let missing = missing.map(|it| format!("no {} ({}): hides {}", it.probe, it.reason, it.hides));
    (!attached.is_empty()).then(|| attached.join(", ")).into_iter().chain(missing)
}

fn describe(link: &Link, facts: &Facts) -> String {
    let kind = match &link.kind {
        LinkKind::Loopback => "loopback".to_owned(),
        LinkKind::Bridge { calls_iptables: true, .. } => "bridge, nf_call_iptables".to_owned(),
        LinkKind::Bridge { .. } => "bridge".to_owned(),
        LinkKind::Pair => "veth".to_owned(),
        LinkKind::Vxlan { vni, port, local, .. } => {
            let local = local.map_or(String::new(), |local| format!(" local {local}"));
            format!("vxlan id {vni} port {port}{local}")
        }
        LinkKind::Geneve { vni, port, .. } => format!("geneve id {vni} port {port}"),
        LinkKind::Gre { .. } => "gre".to_owned(),
        LinkKind::WireGuard => "wireguard".to_owned(),
        LinkKind::Ipsec => "ipsec".to_owned(),
        LinkKind::Ovs => "openvswitch".to_owned(),
        LinkKind::Stacked(it) => format!("{} in a pod", it.driver),
        LinkKind::Ipip => "ipip".to_owned(),
        LinkKind::OpaqueTunnel => "tunnel".to_owned(),
        LinkKind::Dummy => "dummy".to_owned(),
        LinkKind::Other | LinkKind::Undirected => "device".to_owned(),
    };
    let own = facts.addresses().filter(|address| address.link == link.index);
    let mut own: Vec<_> = own.map(|address| address.net).collect();
    own.sort();
    let Excerpt { shown, more } = Excerpt::map_first(MAX_ADDRESSES, own, |net| net.to_string());
    let traits = [
        Some(format!("{kind}, mtu {}", link.mtu)),
        (!link.up).then(|| "down".to_owned()),
        link.promiscuous.then(|| "promiscuous".to_owned()),
        link.master.map(|master| format!("port of {}", facts.link_name(master))),
        (link.hairpin == Some(true)).then(|| "hairpin".to_owned()),
        facts.pod_behind(link.index).map(|pod| format!("pod {pod}")),
    ];
    let more = (more > 0).then(|| format!("and {more} more"));
    let traits: Vec<_> = traits.into_iter().flatten().chain(shown).chain(more).collect();
    format!("{:<15} {}", link.name, traits.join(", "))
}
