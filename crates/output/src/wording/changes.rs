//! Changes to the node.

use tracer_model::finding::Change;

use super::draft::{EvidenceLabel, Wording, list, on_node};

pub(super) fn node_changed(change: &Change, count: u32, node: Option<&str>) -> Wording {
    let next = match change {
        Change::AddressAdded { .. } | Change::AddressRemoved { .. } | Change::InternalIp { .. } => {
            "find what changes it (DHCP, a cloud controller), and pin the node's address with the kubelet's --node-ip"
        }
        Change::FdbEntry { .. } | Change::TunnelSource { .. } => {
            "pin the address that the CNI takes for its tunnel (flannel's --iface, Calico's IP_AUTODETECTION_METHOD)"
        }
        Change::TunnelRemote { .. } => {
            "see which address that node advertises, and pin it with the kubelet's --node-ip"
        }
        Change::Route { .. } => {
            "find what changes the route: `ip monitor route` shows its protocol"
        }
        Change::Neighbour { .. } => "look for a second machine with that address, or a failover",
    };
    let mut wording = Wording {
        message: on_node(node, describe(change)),
        fix: format!("if this was not meant, {next}"),
        ..Wording::default()
    };
    if count > 1 {
        wording.add(EvidenceLabel::Also, format!("it has changed {count} times during this trace"));
    }
    wording
}

pub(super) fn describe(change: &Change) -> String {
    match change {
        Change::AddressAdded { address, link } => {
            format!("the node's address {address} was added to {link}")
        }
        Change::AddressRemoved { address, link } => {
            format!("the node's address {address} was removed from {link}")
        }
        Change::Route { before: Some(before), after: Some(after) } => {
            format!("the route \"{after}\" took the place of \"{before}\"")
        }
        Change::Route { before: Some(before), after: None } => {
            format!("the route \"{before}\" was removed")
        }
        Change::Route { before: None, after } => format!("the route \"{}\" was added", list(after)),
        Change::FdbEntry { link, mac, before, after: Some(after) } => {
            format!("the tunnel's FDB entry for {mac} on {link} moved from {before} to {after}")
        }
        Change::FdbEntry { link, mac, before, after: None } => {
            format!("the tunnel's FDB entry for {mac} on {link}, to {before}, was removed")
        }
        Change::TunnelRemote { address, before, after } => {
            format!("the tunnel's remote end for {address} moved from {before} to {after}")
        }
        Change::TunnelSource { link, before, after } => {
            format!("the local end of {link} moved from {before} to {after}")
        }
        Change::Neighbour { link, address, before, after } => {
            format!("the neighbour {address} on {link} moved from {before} to {after}")
        }
        Change::InternalIp { node, before, after } => {
            let (before, after) = (list(before), list(after));
            format!("the InternalIP of node {node} changed from {before} to {after}")
        }
    }
}
