//! Drops, errors and silences that harm nobody.

use super::{HEALTHY, Scenario};
use crate::environment::{Environment, Need};
use crate::lab::{Attachment, Family, Lab, Role};
use crate::traffic::habits;

pub(super) const ALL: &[Scenario] = &[
    Scenario {
        name: "ordinary_closed_window",
        poke: habits::pause_a_download,
        target: "{api}",
        also: &[Environment::Linux6_1],
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_traceroute",
        build: Lab::with_outsider,
        poke: habits::traceroute,
        target: "{outsider}",
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_broadcast",
        build: Lab::routed,
        poke: habits::broadcast,
        target: "{client}",
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_path_mtu_discovery",
        build: |lab| {
            lab.with_outsider()?;
            lab.host(Role::Outsider).ip("route add {node_pods} via {node}")
        },
        poke: habits::discover_the_path_mtu,
        target: "{api}",
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_long_sctp_message",
        poke: habits::send_a_long_sctp_message,
        target: "{api}",
        // Opening an SCTP socket loads a module.
        needs: &[Need::WholeMachine],
        also: &[Environment::Linux6_1],
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_pod_is_deleted",
        family: Family::V6,
        build: |lab| {
            lab.routed()?;
            lab.add_pod(Role::Spare, Attachment::Routed)?;
            lab.interruption.set(Some(|lab| lab.node().ip("link del calispare")));
            lab.node().ip("addr add fe80::68/64 dev calispare nodad")
        },
        poke: Lab::converse,
        ..HEALTHY
    },
];
