//! The node changes under a connection that is being traced.

use super::Expected::Remark;
use super::{HEALTHY, Scenario};
use crate::lab::{Lab, Role};

const CHANGE: Scenario = Scenario {
    poke: Lab::converse,
    repair: Some(|lab| {
        lab.interruption.set(None);
        Ok(())
    }),
    expected: Remark("node-address-changed"),
    ..HEALTHY
};

pub(super) const ALL: &[Scenario] = &[
    Scenario {
        name: "node_address_flaps",
        build: |lab| {
            lab.flannel()?;
            lab.interruption.set(Some(|lab| {
                lab.node()
                    .ip("addr del {node}/{subnet} dev ens5\naddr add {node}/{subnet} dev ens5")
            }));
            lab.node().ip("addr add {node_alias}/{subnet} dev ens5")
        },
        evidence: &["{node}"],
        ..CHANGE
    },
    Scenario {
        name: "tunnel_peer_moves",
        build: |lab| {
            lab.flannel()?;
            lab.interruption.set(Some(|lab| lab.set_fdb_entry("flannel.7", "{peer_alias}")));
            lab.host(Role::Peer).ip("addr add {peer_alias}/{subnet} dev ens5")
        },
        evidence: &["{peer_alias}"],
        ..CHANGE
    },
    Scenario {
        name: "route_moves",
        build: |lab| {
            lab.direct()?;
            lab.interruption
                .set(Some(|lab| lab.node().ip("route replace {peer_pods} via {peer_alias}")));
            lab.host(Role::Peer).ip("addr add {peer_alias}/{subnet} dev ens5")
        },
        evidence: &["{peer_alias}"],
        ..CHANGE
    },
];
