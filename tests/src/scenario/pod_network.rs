//! Packets that leave the node and get no answer, and who is or is not to blame.

use anyhow::Result;

use super::Expected::Alarm;
use super::{FETCH_OUTSIDE, SILENT, Scenario};
use crate::environment::Environment;
use crate::lab::{Lab, Role};
use crate::proxy::{Proxy, Rules};

const STRAY_ENDPOINT: Scenario = Scenario {
    name: "endpoint_on_the_runtime_bridge",
    build: |lab| {
        lab.calico_vxlan()?;
        lab.sync(Rules::to(&["{stray}"]))
    },
    repair: Some(|lab| lab.sync(Rules::to(&["{far}"]))),
    expected: Alarm("endpoint-outside-pod-network"),
    evidence: &["{stray}"],
    also: Environment::EVERY_GUEST,
    ..SILENT
};

const BARE_EGRESS: Scenario = Scenario {
    name: "egress_without_masquerade",
    build: |lab| {
        lab.with_outsider()?;
        lab.sync(Rules { egress: "-j RETURN", ..Rules::to(&["{api}"]) })
    },
    poke: FETCH_OUTSIDE,
    repair: Some(|lab| lab.sync(Rules::to(&["{api}"]))),
    target: "{outsider}",
    expected: Alarm("not-masqueraded"),
    evidence: &["{client}"],
    ..SILENT
};

const FILTERED: Scenario = Scenario {
    name: "outside_server_is_silent",
    build: |lab| {
        lab.with_outsider()?;
        silence(lab, Role::Outsider)
    },
    poke: FETCH_OUTSIDE,
    repair: Some(|lab| revive(lab, Role::Outsider)),
    target: "{outsider}",
    expected: Alarm("no-reply"),
    evidence: &["{outsider}"],
    ..SILENT
};

pub(super) const ALL: &[Scenario] = &[
    STRAY_ENDPOINT,
    STRAY_ENDPOINT.in_ipv6("endpoint_on_the_runtime_bridge_ipv6"),
    STRAY_ENDPOINT.with_proxy("endpoint_on_the_runtime_bridge_nftables", Proxy::Nftables),
    BARE_EGRESS,
    BARE_EGRESS.in_ipv6("egress_without_masquerade_ipv6"),
    FILTERED,
    Scenario {
        name: "dead_host_network_endpoint",
        build: |lab| {
            lab.calico_vxlan()?;
            lab.serve(Role::Peer)?;
            lab.sync(Rules::to(&["{peer}"]))?;
            silence(lab, Role::Peer)
        },
        poke: SILENT.poke,
        repair: Some(|lab| revive(lab, Role::Peer)),
        target: "{shop}",
        evidence: &["{peer}"],
        ..FILTERED
    },
    Scenario {
        name: "snat_to_a_foreign_address",
        build: |lab| {
            lab.with_outsider()?;
            lab.iptables("nat", "-I POSTROUTING -o ens5 -j SNAT --to {vacant}")
        },
        repair: Some(|lab| lab.node().ip("addr add {vacant} dev ens5")),
        evidence: &["{vacant}, which is not one of the node's addresses", "-j SNAT"],
        ..FILTERED
    },
    Scenario {
        name: "node_port_without_masquerade",
        build: |lab| {
            lab.direct()?;
            lab.add_outsider()?;
            lab.iptables("nat", "-F KUBE-POSTROUTING")
        },
        poke: |lab| lab.from(Role::Outsider).fetch("{node}:31443"),
        repair: Some(|lab| lab.sync(Rules::to(&["{far}"]))),
        target: "{node}:31443",
        evidence: &["answers {outsider} directly"],
        ..FILTERED
    },
    Scenario {
        name: "node_port_without_masquerade_in_a_tunnel",
        build: |lab| {
            lab.flannel()?;
            lab.add_outsider()?;
            lab.iptables("nat", "-F KUBE-POSTROUTING")
        },
        poke: |lab| lab.from(Role::Outsider).fetch("{node}:31443"),
        repair: Some(|lab| lab.sync(Rules::to(&["{far}"]))),
        target: "{node}:31443",
        expected: Alarm("no-reply"),
        evidence: &["with no SNAT"],
        advice: "masquerade",
        ..SILENT
    },
    Scenario {
        name: "routable_pod_meets_a_firewall",
        build: |lab| {
            (BARE_EGRESS.build)(lab)?;
            lab.host(Role::Outsider).ip("route add {node_pods} via {node}")?;
            silence(lab, Role::Outsider)
        },
        // The echo shows that the outside can answer a pod's own address.
        poke: |lab| {
            lab.patient_client().echo("{outsider}:7007", 10)?;
            FETCH_OUTSIDE(lab)
        },
        ..FILTERED
    },
];

/// Makes a machine ignore connections to its server.
fn silence(lab: &Lab, role: Role) -> Result<()> {
    lab.host(role).run("{ip}tables-nft -A INPUT -p tcp --dport 8443 -j DROP").map(drop)
}

fn revive(lab: &Lab, role: Role) -> Result<()> {
    lab.host(role).run("{ip}tables-nft -F INPUT").map(drop)
}
