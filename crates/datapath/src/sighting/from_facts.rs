//! Facts as a snapshot of the node, and of the one pod that a packet is followed from or into.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use strum::IntoEnumIterator;
use tracer_model::{
    decision::Engine,
    facts::Facts,
    net::{IfIndex, Mac, is_link_local},
    record::{IpRuleAction, Link, LinkKind, Namespace, Route, RouteKind, RouteTable},
    snapshot::{
        AddressScope, BridgePort, Device, DeviceRef, FdbRow, FdbTarget, Interface,
        InterfaceAddress, Netns, Part, Snapshot, SysctlKey, Sysctls, VxlanDevice,
    },
};

use super::{Sighting, SightingStart};
use crate::{
    compare::ObservedEnd,
    fib::{standard_rules, unspecified},
    world::World,
};

/// Stands for the address of a pod whose namespace was not read.
const POD_MAC: Mac = Mac([0x02, 0, 0x5e, 0, 0, 0x02]);

/// `None` if the packet begins in a pod of which nothing is known, or the facts lack even the node's addresses.
pub(super) fn world(facts: &Facts, sighting: &Sighting) -> Option<World> {
    let (tuple, mut node) =
        (sighting.after_nat, netns(facts, sighting, |link| node_device(facts, link)));
    if node.addresses.is_empty() {
        return None;
    }
    let pod = match sighting.start {
        SightingStart::PodSocket(link) => Some((link, known_pod(facts, sighting, link)?)),
        SightingStart::PodIngress(link) => Some((
            link,
            known_pod(facts, sighting, link).unwrap_or_else(|| bare_pod(link, tuple.dst)),
        )),
        SightingStart::NodeIngress(link) if facts.is_pod_link(link) && !facts.is_stacked(link) => {
            Some((link, bare_pod(link, sighting.before_nat.src)))
        }
        SightingStart::NodeIngress(_) | SightingStart::NodeSocket => None,
    };
    if let Some((link, (own, _))) = &pod {
        node.interfaces.iter_mut().find(|it| it.index == *link)?.device =
            Device::Veth(DeviceRef { netns: 1, index: *own });
    }
    let namespaces = [node].into_iter().chain(pod.map(|(_, (_, pod))| pod)).map(Arc::new).collect();
    let mut world = World::default();
    world.add("", &Snapshot { calls: Vec::new(), is_whole: false, namespaces })?;
    Some(world)
}

/// With the pod's own end of its veth.
fn known_pod(facts: &Facts, sighting: &Sighting, outer: IfIndex) -> Option<(IfIndex, Netns)> {
    let own = facts.pod(outer)?.pod_netns.own_link?;
    // Any other interface leads past the node, be it a second network's or a VPN's.
    let device = |link: &Link| match link.kind {
        _ if link.index == own => Device::Veth(DeviceRef { netns: 0, index: outer }),
        LinkKind::Loopback | LinkKind::Bridge { .. } => node_device(facts, link),
        _ => Device::Uplink,
    };
    let mut pod = netns(facts.within(Namespace::Pod(outer))?, sighting, device);
    // Facts lack a pod's `rp_filter`. It is what drops a packet for the pod's own address at routing.
    if matches!(
        sighting.observed.end,
        ObservedEnd::Dropped { engine: Engine::Routing | Engine::Unknown, .. }
    ) {
        pod.sysctls.get_mut()?.0.insert(SysctlKey::RpFilter, 1);
    }
    Some((own, pod))
}

/// A pod of which only one address is known. It has the index of the node's end for its own.
fn bare_pod(outer: IfIndex, address: IpAddr) -> (IfIndex, Netns) {
    let interface = Interface {
        mac: Some(POD_MAC),
        ..blank_interface(
            outer,
            "eth0".to_owned(),
            Device::Veth(DeviceRef { netns: 0, index: outer }),
        )
    };
    let own = InterfaceAddress {
        link: outer,
        net: address.into(),
        scope: AddressScope::Global,
        has_no_route: false,
    };
    let default = Route::unicast(IpNet::new_assert(unspecified(address), 0), outer, None);
    let routes = Part::Read(vec![local_route(&own), default]);
    (outer, Netns { interfaces: vec![interface], addresses: vec![own], routes, ..blank_netns() })
}

/// The parts that act on few packets are taken to be empty. The trace shows it where they do act.
fn blank_netns() -> Netns {
    fn empty<T: Default>() -> Part<T> {
        Part::Read(T::default())
    }
    Netns {
        sysctls: empty(),
        ip_rules: empty(),
        neighbours: empty(),
        fdb: empty(),
        xfrm: empty(),
        ipvs: empty(),
        ..Netns::default()
    }
}

fn blank_interface(index: IfIndex, name: String, device: Device) -> Interface {
    let (mac, is_noarp, master, port, sysctls, has_program, filters, qdisc) = Default::default();
    let mtu = u16::MAX.into();
    Interface {
        index,
        name,
        device,
        is_up: true,
        has_carrier: true,
        mtu,
        mac,
        is_noarp,
        is_promiscuous: false,
        master,
        port,
        sysctls,
        has_program,
        filters,
        qdisc,
    }
}

fn netns(facts: &Facts, sighting: &Sighting, device: impl Fn(&Link) -> Device) -> Netns {
    let links = facts.links();
    let ipv6 = sighting.after_nat.dst.is_ipv6();
    // Naming an interface's sysctls takes time, and of all the pods' only those at the packet's ends are read.
    let is_read =
        |link| !facts.is_pod_link(link) || sighting.start == SightingStart::NodeIngress(link);
    let interface = |link: &&Link| Interface {
        is_up: link.up,
        mac: link.mac.filter(|_| link.ethernet),
        master: link.master,
        port: BridgePort { is_hairpin: link.hairpin != Some(false), ..BridgePort::default() },
        sysctls: if is_read(link.index) {
            sysctls(facts, Some(&link.name))
        } else {
            Sysctls::default()
        },
        ..blank_interface(link.index, link.name.clone(), device(link))
    };
    let mut addresses: Vec<_> = facts
        .addresses()
        .map(|own| InterfaceAddress {
            link: own.link,
            net: own.net,
            scope: scope(own.net.addr()),
            has_no_route: false,
        })
        .collect();
    addresses.sort_by_key(|own| (own.link, own.net));
    // Facts have neither the local table nor the rule that looks in it.
    let routes = addresses.iter().map(local_route).chain(facts.routes().cloned()).collect();
    let mut ip_rules = facts.ip_rules().to_vec();
    let own_family = || facts.ip_rules().iter().filter(|it| it.ipv6 == ipv6);
    if own_family().next().is_some()
        && !own_family().any(|it| it.action == IpRuleAction::Lookup(RouteTable::LOCAL))
    {
        let [local, _] = standard_rules(ipv6);
        ip_rules.insert(0, local);
    }
    let remote = |link, mac, address| FdbRow {
        link,
        mac,
        target: FdbTarget::Remote { address, port: None, vni: None },
    };
    let defaults = links.iter().filter_map(|link| match link.kind {
        LinkKind::Vxlan { remote: Some(address), .. } => {
            Some(remote(link.index, Mac::default(), address))
        }
        _ => None,
    });
    Netns {
        interfaces: links.iter().map(interface).collect(),
        addresses,
        sysctls: Part::Read(sysctls(facts, None)),
        routes: Part::Read(routes),
        ip_rules: Part::Read(ip_rules),
        neighbours: Part::Read(facts.neighbours().collect()),
        fdb: Part::Read(
            facts.fdb().map(|it| remote(it.link, it.mac, it.remote)).chain(defaults).collect(),
        ),
        ..blank_netns()
    }
}

fn node_device(facts: &Facts, link: &Link) -> Device {
    match link.kind {
        LinkKind::Loopback => Device::Loopback,
        LinkKind::Bridge { calls_iptables, calls_ip6tables } => {
            Device::Bridge { calls_iptables, calls_ip6tables }
        }
        LinkKind::Vxlan { vni, port, local, is_external: false, .. } => {
            Device::Vxlan(VxlanDevice { vni, port, local, underlay: None, learns: false, ttl: 0 })
        }
        LinkKind::Ipip => Device::Ipip { local: None, remote: None },
        LinkKind::Pair | LinkKind::Other if !facts.is_pod_link(link.index) => Device::Uplink,
        _ => Device::Opaque,
    }
}

/// Forwarding is taken to be on unless a fact says otherwise.
fn sysctls(facts: &Facts, interface: Option<&str>) -> Sysctls {
    let keys = SysctlKey::iter().filter(|key| interface.is_none() || key.is_per_interface());
    let value = |key: SysctlKey| {
        let known = facts.number(&key.name(interface)).and_then(|it| it.try_into().ok());
        Some((
            key,
            known.or(matches!(key, SysctlKey::Forwarding | SysctlKey::Forwarding6).then_some(1))?,
        ))
    };
    Sysctls(keys.filter_map(value).collect())
}

fn scope(address: IpAddr) -> AddressScope {
    match address {
        _ if address.is_loopback() => AddressScope::Host,
        _ if is_link_local(address) => AddressScope::Link,
        _ => AddressScope::Global,
    }
}

fn local_route(own: &InterfaceAddress) -> Route {
    let to = if own.net.addr().is_loopback() { own.net.trunc() } else { own.net.addr().into() };
    Route { table: RouteTable::LOCAL, kind: RouteKind::Local, ..Route::unicast(to, own.link, None) }
}
