//! Traffic that works, some of it in ways that look like faults.

use super::{FETCH_OUTSIDE, HEALTHY, Scenario};
use crate::environment::{Environment, Need};
use crate::lab::{Family, Lab, Role};
use crate::proxy::{Proxy, Rules};
use crate::traffic::Gate;

const BRIDGE: Scenario = Scenario {
    name: "healthy_bridge",
    fires: &["nf_nat_setup_info", "__nft_trace_packet"],
    also: Environment::RECENT_GUESTS,
    ..HEALTHY
};

const VXLAN: Scenario = Scenario {
    name: "healthy_vxlan",
    build: Lab::flannel,
    also: Environment::EVERY_GUEST,
    ..BRIDGE
};

pub(super) const ALL: &[Scenario] = &[
    BRIDGE,
    BRIDGE.in_ipv6("healthy_bridge_ipv6"),
    BRIDGE.with_proxy("healthy_bridge_nftables", Proxy::Nftables),
    Scenario { fires: &[], ..BRIDGE.with_proxy("healthy_bridge_legacy", Proxy::IptablesLegacy) },
    VXLAN,
    VXLAN.in_ipv6("healthy_vxlan_ipv6"),
    Scenario { name: "healthy_routed", build: Lab::routed, ..HEALTHY },
    Scenario {
        name: "healthy_hairpin",
        build: Lab::hairpin,
        also: Environment::RECENT_GUESTS,
        ..HEALTHY
    },
    Scenario {
        name: "healthy_promiscuous_bridge",
        build: |lab| {
            lab.kubenet()?;
            lab.node().ip("link set cbr0 promisc on")
        },
        also: Environment::RECENT_GUESTS,
        ..HEALTHY
    },
    Scenario {
        name: "healthy_bridge_with_its_own_netfilter_switch",
        build: |lab| {
            lab.kubenet()?;
            lab.node().sysctl("bridge/bridge-nf-call-iptables=0")?;
            lab.node().ip("link set cbr0 type bridge nf_call_iptables 1")
        },
        ..HEALTHY
    },
    Scenario {
        name: "healthy_many_closes",
        poke: |lab| (0..20).try_for_each(|_| lab.client().transfer("{shop}:443", 3000)),
        ..HEALTHY
    },
    Scenario {
        name: "healthy_reset_by_the_client",
        poke: |lab| lab.client().connect("{shop}:443")?.exchange(100),
        ..HEALTHY
    },
    Scenario {
        name: "healthy_one_way_udp",
        poke: |lab| {
            let log = lab.client().datagrams("{shop}:514")?;
            Ok((0..3).try_for_each(|_| log.send(b"<14>order placed").map(drop))?)
        },
        ..HEALTHY
    },
    Scenario {
        name: "healthy_resolved_clash",
        build: |lab| {
            lab.routed()?;
            Gate::install(lab)
        },
        poke: |lab| lab.client().resolve("{resolver}:53", 2),
        target: "{resolver}",
        also: Environment::NEWEST_GUEST,
        ..HEALTHY
    },
    Scenario {
        name: "healthy_node_port",
        build: Lab::with_outsider,
        poke: |lab| lab.from(Role::Outsider).fetch("{node}:31443"),
        target: "{node}:31443",
        ..HEALTHY
    },
    Scenario {
        name: "healthy_routable_pod_addresses",
        build: |lab| {
            lab.with_outsider()?;
            lab.sync(Rules { egress: "-j RETURN", ..Rules::to(&["{api}"]) })?;
            lab.host(Role::Outsider).ip("route add {node_pods} via {node}")
        },
        poke: FETCH_OUTSIDE,
        target: "{outsider}",
        ..HEALTHY
    },
    Scenario {
        name: "healthy_ipvs_ipv6",
        family: Family::V6,
        proxy: Proxy::Ipvs,
        build: Lab::routed,
        fires: &["ip_vs_nat_xmit_v6"],
        needs: &[Need::Ipvs],
        ..HEALTHY
    },
];
