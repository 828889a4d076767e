//! Faults of Open vSwitch and OVN.

use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::Signal;

use super::Expected::Alarm;
use super::{HEALTHY, SILENT, Scenario};
use crate::environment::{Environment, Need};
use crate::lab::{Action, Lab, Role};
use crate::traffic::Symptom;

const DROPPED: Scenario =
    Scenario { expected: Alarm("rule-drop"), needs: &[Need::Modules], ..SILENT };
const BOTH_TRACEPOINTS: &[&str] = &["ovs_dp_upcall", "ovs_do_execute_action"];
const DENY: &str =
    "cookie=0xd0e5,table=16,priority=70,{of_tcp},{of_dst}={api},tp_dst=8443,actions=drop";
const DELETE_ACLS: Option<Action> = Some(|lab| lab.nbctl("acl-del mercury"));

const FLOW_DROPS: Scenario = Scenario {
    name: "switch_flow_drops",
    build: |lab| {
        lab.switch()?;
        lab.change_flows(Role::Node, DENY)
    },
    repair: Some(|lab| lab.change_flows(Role::Node, "delete cookie=0xd0e5/-1")),
    evidence: &[
        "table 16 of br-int",
        "cookie=0xd0e5",
        "priority=70",
        "tp_dst=8443",
        "translated to {api}:8443",
    ],
    fires: BOTH_TRACEPOINTS,
    also: Environment::RECENT_GUESTS,
    ..DROPPED
};

pub(super) const ALL: &[Scenario] = &[
    FLOW_DROPS,
    FLOW_DROPS.in_ipv6("switch_flow_drops_ipv6"),
    Scenario {
        name: "switch_table_has_no_match",
        build: |lab| {
            lab.switch()?;
            lab.change_flows(Role::Node, "delete table=0")
        },
        evidence: &["no flow in table 0 of br-int matches"],
        also: Environment::EVERY_GUEST,
        ..DROPPED
    },
    Scenario {
        name: "switch_output_port_is_gone",
        build: |lab| {
            lab.switch()?;
            lab.change_flows(Role::Node, "table=24,priority=95,ip,nw_dst={api},actions=output:99")
        },
        evidence: &["table 24", "cannot be carried out", "nonexistent output port", "output:99"],
        ..DROPPED
    },
    Scenario {
        name: "switch_reply_skips_conntrack",
        build: |lab| {
            lab.switch()?;
            lab.change_flows(
                Role::Node,
                "table=8,priority=99,ip,nw_src={api},actions=goto_table:16",
            )
        },
        expected: Alarm("reply-not-translated"),
        evidence: &["Open vSwitch sent it on"],
        advice: "ct(nat)",
        ..DROPPED
    },
    // The peer has two addresses, and advertises now one and now the other.
    Scenario {
        name: "switch_peer_address_flaps",
        build: |lab| {
            lab.switch_with_proxy()?;
            lab.interruption.set(Some(|lab| lab.set_switch_peer(Role::Node, "{peer_alias}")));
            lab.host(Role::Peer).ip("addr add {peer_alias}/{subnet} dev ens5")
        },
        poke: |lab| {
            lab.patient_client().fetch("{shop}:443")?;
            let Some(flap) = lab.interruption.get() else { return Ok(()) };
            // The connection's last packets are on their way.
            thread::sleep(Duration::from_millis(500));
            flap(lab)?;
            lab.client().fetch("{shop}:443")
        },
        repair: Some(|lab| {
            lab.interruption.set(None);
            lab.set_switch_peer(Role::Node, "{peer}")
        }),
        evidence: &[
            "table 4 of br-int",
            "went in the tunnel to {peer_alias}, and the reply came from {peer}",
            "worked until the tunnel's remote end for {far} moved from {peer} to {peer_alias}",
        ],
        advice: "advertise {peer}",
        also: Environment::RECENT_GUESTS,
        ..DROPPED
    },
    Scenario {
        name: "switch_geneve_is_blocked",
        build: |lab| {
            lab.switch_with_geneve()?;
            lab.block_in_backbone("udp dport 6081")
        },
        repair: Some(|lab| lab.host(Role::Backbone).run("nft flush ruleset").map(drop)),
        expected: Alarm("tunnel-no-reply"),
        evidence: &["Geneve for {peer}", "6081"],
        ..DROPPED
    },
    Scenario {
        name: "switch_daemon_is_dead",
        build: |lab| {
            lab.switch()?;
            lab.daemons(Role::Node).signal_vswitchd(Signal::SIGKILL)
        },
        expected: Alarm("kernel-drop"),
        evidence: &["ovs-vswitchd is not running", "the datapath has lost"],
        also: Environment::RECENT_GUESTS,
        ..DROPPED
    },
    Scenario {
        name: "switch_daemon_hangs",
        build: |lab| {
            lab.switch()?;
            lab.daemons(Role::Node).signal_vswitchd(Signal::SIGSTOP)
        },
        repair: Some(|lab| lab.daemons(Role::Node).signal_vswitchd(Signal::SIGCONT)),
        expected: Alarm("kernel-drop"),
        evidence: &["ovs-vswitchd does not answer"],
        ..DROPPED
    },
    Scenario {
        name: "switch_socket_is_out_of_reach",
        build: |lab| {
            lab.switch()?;
            lab.change_flows(Role::Node, DENY)?;
            Ok(fs::remove_file(lab.daemons(Role::Node).control_socket()?)?)
        },
        evidence: &["Open vSwitch's flows dropped", "socket was not found"],
        advice: "OVS_RUNDIR",
        ..DROPPED
    },
    Scenario {
        name: "healthy_ovn",
        build: Lab::ovn,
        fires: BOTH_TRACEPOINTS,
        needs: &[Need::Modules],
        ..HEALTHY
    },
    Scenario {
        name: "ovn_default_deny",
        build: |lab| {
            lab.ovn()?;
            lab.add_acl(
                "action=drop log=true name=NP-retail-Ingress external_ids:\"k8s.ovn.org/owner-type\"=NetpolNamespace \
                 external_ids:\"k8s.ovn.org/name\"=retail",
            )
        },
        repair: DELETE_ACLS,
        evidence: &["no network policy in the namespace", "NP-retail-Ingress", "ls_out_acl"],
        advice: "-n retail",
        also: Environment::RECENT_GUESTS,
        ..DROPPED
    },
    Scenario {
        name: "ovn_policy_rejects",
        build: |lab| {
            lab.ovn()?;
            lab.add_acl(
                "action=reject external_ids:\"k8s.ovn.org/owner-type\"=NetworkPolicy external_ids:\"k8s.ovn.org/name\"=\"retail:guard\"",
            )
        },
        symptom: Symptom::Refused,
        evidence: &["the network policy retail/guard rejected"],
        ..DROPPED
    },
    Scenario {
        name: "ovn_backend_has_departed",
        build: |lab| {
            lab.ovn()?;
            lab.nbctl("set Load_Balancer Service_retail/shop_TCP_cluster vips:\"{shop}:443\"=\"{departed}:8443\"")
        },
        expected: Alarm("neighbour-failed"),
        evidence: &["no MAC address for {departed}"],
        ..DROPPED
    },
    Scenario {
        name: "ovn_load_balancer_is_empty",
        build: |lab| {
            lab.ovn()?;
            lab.nbctl("set Load_Balancer Service_retail/shop_TCP_cluster vips:\"{shop}:443\"=\"\"")
        },
        symptom: Symptom::Refused,
        expected: Alarm("no-endpoints"),
        evidence: &["retail/shop has no ready endpoint", "Service_retail/shop_TCP_cluster"],
        ..DROPPED
    },
];
