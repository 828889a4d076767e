//! Faults beside which something else drops a packet too, and is not to blame.

use anyhow::Result;

use super::Expected::Alarm;
use super::{SILENT, Scenario};
use crate::lab::{Attachment, Lab, Role};
use crate::proxy::Rules;
use crate::traffic::Symptom;

/// The neighbour entries for the backend outlive it, and the bridge's FDB entry does not.
fn delete_backend(lab: &Lab) -> Result<()> {
    lab.settle()?;
    lab.patient_client().fetch("{shop}:443")?;
    lab.patient_client().fetch("{api}:8443")?;
    lab.node().ip("link del vethapi")
}

fn with_bystander(lab: &Lab) -> Result<()> {
    lab.kubenet()?;
    lab.add_pod(Role::Spare, Attachment::Bridged)
}

const DELETED: Scenario = Scenario {
    name: "deleted_backend_beside_another_pod",
    build: |lab| with_bystander(lab).and_then(|()| delete_backend(lab)),
    repair: Some(|lab| lab.sync(Rules::to(&["{spare}"]))),
    expected: Alarm("neighbour-failed"),
    evidence: &["no pod on cbr0 has the address {api}"],
    advice: "endpoint is stale",
    ..SILENT
};

pub(super) const ALL: &[Scenario] = &[
    DELETED,
    DELETED.in_ipv6("deleted_backend_beside_another_pod_ipv6"),
    Scenario {
        name: "deleted_backend_beside_no_other_pod",
        build: |lab| lab.kubenet().and_then(|()| delete_backend(lab)),
        repair: None,
        ..DELETED
    },
    Scenario {
        name: "deleted_pod_is_called_by_its_address",
        poke: |lab| lab.client().fetch("{api}:8443"),
        repair: None,
        target: "{api}",
        advice: "",
        ..DELETED
    },
    Scenario {
        name: "stale_neighbour_entry_on_a_bridge",
        build: |lab| {
            with_bystander(lab)?;
            lab.node().ip("neigh replace {api} lladdr 0a:72:05:00:0b:ad dev cbr0")
        },
        poke: |lab| lab.from(Role::Node).fetch("{shop}:443"),
        repair: Some(|lab| lab.node().ip("neigh del {api} dev cbr0")),
        expected: Alarm("kernel-drop"),
        evidence: &["the pod behind vethapi", "0a:72:05:00:0b:ad"],
        advice: "ip neigh del {api} dev cbr0",
        ..SILENT
    },
    // The listener frees the resent SYN while its SYN-ACK waits for a gateway.
    Scenario {
        name: "syn_ack_waits_for_a_gateway_that_is_gone",
        build: |lab| {
            lab.with_outsider()?;
            lab.host(Role::Outsider).ip("route add {node_pods} via {node}")?;
            lab.node().sysctl("{ipv}/neigh/ens5/retrans_time_ms=700")?;
            lab.node().ip("route add {outsider} via {vacant}")
        },
        poke: |lab| lab.from(Role::Outsider).fetch("{api}:8443"),
        repair: Some(|lab| lab.node().ip("route del {outsider}")),
        target: "{api}",
        expected: Alarm("neighbour-failed"),
        evidence: &["{vacant} does not answer"],
        ..SILENT
    },
    // The rule's ICMP error is seen before the query that it is about, and the same rule drops it.
    Scenario {
        name: "rule_rejects_a_query_and_its_own_icmp_error",
        build: |lab| {
            lab.routed()?;
            lab.iptables("filter", "-A OUTPUT -s {node} -j REJECT")
        },
        poke: |lab| lab.from(Role::Node).resolve("{api}:53", 1),
        symptom: Symptom::Forbidden,
        repair: Some(|lab| lab.iptables("filter", "-F OUTPUT")),
        target: "{api}",
        expected: Alarm("rule-drop"),
        evidence: &["-A OUTPUT"],
        ..SILENT
    },
];
