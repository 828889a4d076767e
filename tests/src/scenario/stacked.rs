//! Faults of pods with a macvlan or ipvlan interface.

use super::Expected::Alarm;
use super::{REFUSED, SILENT, Scenario};
use crate::environment::Need;
use crate::lab::{Lab, Role};

const CLOSED: Scenario = Scenario {
    name: "macvlan_pod_does_not_listen",
    build: Lab::macvlan,
    poke: |lab| lab.client().fetch("{peer_alias}:9"),
    target: "{peer_alias}",
    expected: Alarm("port-closed"),
    evidence: &["8443"],
    fires: &["net_dev_queue"],
    ..REFUSED
};

pub(super) const ALL: &[Scenario] = &[
    CLOSED,
    Scenario {
        name: "ipvlan_pod_does_not_listen",
        build: Lab::ipvlan,
        needs: &[Need::Modules],
        ..CLOSED
    },
    Scenario {
        name: "macvlan_pod_has_a_firewall",
        build: |lab| {
            lab.macvlan()?;
            lab.host(Role::Api)
                .iptables("filter", "-A INPUT -p tcp -m comment --comment guard -j DROP")
        },
        poke: |lab| lab.from(Role::Outsider).fetch("{peer_alias}:8443"),
        repair: Some(|lab| lab.host(Role::Api).iptables("filter", "-F INPUT")),
        target: "{peer_alias}",
        expected: Alarm("rule-drop"),
        evidence: &["inside the pod behind net1@macvlan", "guard"],
        ..SILENT
    },
];
