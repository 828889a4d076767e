//! A Cilium node's paths out of the cluster, to the node itself, and through its transparent proxies.

use anyhow::Result;

use super::Expected::Alarm;
use super::{FETCH_OUTSIDE, HEALTHY, SILENT, Scenario};
use crate::environment::Environment;
use crate::lab::{Lab, Role};
use crate::traffic::{Symptom, Upstream};

/// Two queries from one socket, one from a socket that checks who answers, and a connection.
fn call(lab: &Lab, resolver: &str, server: &str) -> Result<()> {
    lab.client().resolve(resolver, 2)?;
    lab.client().resolve_unconnected(resolver)?;
    lab.client().transfer(server, 5000)
}

const MASQUERADE: Scenario = Scenario {
    name: "healthy_egress_program_masquerades",
    build: Lab::cilium_masquerade,
    poke: |lab| call(lab, "{outsider}:53", "{outsider}:8443"),
    target: "{client}",
    fires: &["net_dev_queue"],
    also: &[Environment::Linux5_10],
    ..HEALTHY
};

const ON_NODE: Scenario = Scenario {
    name: "healthy_program_translates_to_the_node",
    build: Lab::cilium_service_on_node,
    poke: |lab| call(lab, "{resolver}:53", "{shop}:443"),
    target: "{client}",
    ..HEALTHY
};

const PROXIED: Scenario = Scenario {
    name: "healthy_transparent_proxies",
    build: |lab| lab.cilium_proxies(Upstream::AsClient),
    also: &[Environment::Linux6_12],
    ..ON_NODE
};

const NO_PROXY: Scenario = Scenario {
    name: "transparent_proxy_is_gone",
    build: Lab::divert_to_proxies,
    poke: |lab| lab.client().fetch("{shop}:443"),
    repair: Some(|lab| lab.start_proxies(Upstream::AsClient)),
    target: "{client}",
    expected: Alarm("port-closed"),
    evidence: &["went to the node's own stack"],
    advice: "transparent proxy",
    ..SILENT
};

pub(super) const ALL: &[Scenario] = &[
    MASQUERADE,
    MASQUERADE.in_ipv6("healthy_egress_program_masquerades_ipv6"),
    Scenario {
        name: "server_is_silent_behind_a_programs_masquerade",
        build: |lab| {
            lab.cilium_masquerade()?;
            lab.host(Role::Outsider).iptables("filter", "-A INPUT -p tcp -j DROP")
        },
        poke: FETCH_OUTSIDE,
        repair: Some(|lab| lab.host(Role::Outsider).iptables("filter", "-F INPUT")),
        target: "{client}",
        expected: Alarm("no-reply"),
        evidence: &["the SYN {node}:", "left by ens5"],
        ..SILENT
    },
    Scenario {
        name: "no_program_undoes_a_programs_masquerade",
        build: Lab::masquerade_at_egress,
        poke: FETCH_OUTSIDE,
        repair: Some(Lab::undo_masquerade_at_ingress),
        target: "{client}",
        expected: Alarm("reply-not-translated"),
        evidence: &["no program sits on the reply's path"],
        ..SILENT
    },
    ON_NODE,
    ON_NODE.in_ipv6("healthy_program_translates_to_the_node_ipv6"),
    Scenario {
        name: "healthy_program_translates_to_the_node_by_its_service",
        target: "{shop} {resolver}",
        ..ON_NODE
    },
    PROXIED,
    PROXIED.in_ipv6("healthy_transparent_proxies_ipv6"),
    Scenario {
        name: "healthy_transparent_proxies_by_their_service",
        target: "{shop} {resolver}",
        also: &[],
        ..PROXIED
    },
    Scenario {
        name: "healthy_transparent_proxies_by_their_backend",
        target: "{api}",
        also: &[],
        ..PROXIED
    },
    Scenario {
        name: "healthy_program_translates_to_the_node_by_its_backend",
        target: "{node}",
        ..ON_NODE
    },
    NO_PROXY,
    Scenario { symptom: Symptom::Refused, ..NO_PROXY.in_ipv6("transparent_proxy_is_gone_ipv6") },
    Scenario {
        name: "transparent_dns_proxy_is_gone",
        poke: |lab| lab.client().resolve("{resolver}:53", 1),
        ..NO_PROXY
    },
    Scenario {
        name: "healthy_transparent_proxies_with_no_service",
        poke: |lab| call(lab, "{api}:53", "{api}:8443"),
        also: &[],
        ..PROXIED
    },
    Scenario {
        name: "healthy_transparent_proxies_that_call_as_the_node",
        build: |lab| lab.cilium_proxies(Upstream::AsNode),
        also: &[],
        ..PROXIED
    },
];
