//! A flow's sequence diagram: a lifeline for the client, each node and the backend, and a row for each
//! packet.

use serde::Serialize;
use tracer_model::net::{Direction, Tuple};

use super::{
    ends::{NamedAddress, NamedEnds},
    packets::{HopEnd, PacketPath},
};
use crate::wording::duration;

#[derive(Serialize)]
pub(super) struct Sequence {
    /// Each one's role, and who it is.
    lifelines: Vec<(&'static str, NamedAddress)>,
    pub rows: Vec<SequenceRow>,
}

#[derive(Serialize)]
pub(super) struct SequenceRow {
    /// Since the flow's first packet.
    time: String,
    direction: Direction,
    /// How many packets it stands for.
    pub count: u64,
    /// How many packets before it are left out.
    pub skipped: u64,
    /// What lies between each two lifelines.
    pub gaps: Vec<Option<Arrow>>,
}

#[derive(Clone, PartialEq, Eq, Serialize)]
pub(super) struct Arrow {
    pub label: String,
    /// The addresses that it has there, or why it stops.
    pub detail: String,
    pub style: ArrowStyle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum ArrowStyle {
    Seen,
    /// It left a node, and no capture shows it arrive.
    Onward,
    Untranslated,
    /// It goes no further than the node that it starts at.
    Dropped,
    Ends,
}

impl Sequence {
    pub(super) fn new(packets: &[PacketPath], ends: &NamedEnds) -> Self {
        let nodes = nodes(packets);
        let node = |name: &&str| {
            ("node", NamedAddress { name: (*name).to_owned(), ..NamedAddress::default() })
        };
        let lifelines = [("client", ends.client.clone())].into_iter().chain(nodes.iter().map(node));
        let began = packets.first().map(|first| first.time).unwrap_or_default();
        let mut rows: Vec<SequenceRow> = Vec::new();
        for packet in packets {
            let PacketPath { direction, skipped, .. } = *packet;
            let gaps = gaps(packet, &nodes);
            match rows.last_mut() {
                Some(row) if skipped == 0 && row.direction == direction && row.gaps == gaps => {
                    row.count += 1;
                }
                _ => {
                    let time = format!("+{}", duration(packet.time.since(began)));
                    rows.push(SequenceRow { time, direction, count: 1, skipped, gaps });
                }
            }
        }
        let role = ends.backend_role();
        Self { lifelines: lifelines.chain([(role, ends.backend.clone())]).collect(), rows }
    }
}

/// In the order that requests pass them.
fn nodes(packets: &[PacketPath]) -> Vec<&str> {
    let mut longest_first: Vec<_> = packets.iter().collect();
    longest_first.sort_by_key(|packet| std::cmp::Reverse(packet.hops.len()));
    let mut nodes = Vec::new();
    for packet in longest_first {
        let mut names: Vec<_> = packet.hops.iter().map(|hop| hop.node.as_str()).collect();
        if packet.direction == Direction::Reply {
            names.reverse();
        }
        for name in names {
            if !nodes.contains(&name) {
                nodes.push(name);
            }
        }
    }
    nodes
}

fn gaps(packet: &PacketPath, nodes: &[&str]) -> Vec<Option<Arrow>> {
    let again = if packet.is_repeat { " again" } else { "" };
    let label = format!("{}{again} {}", packet.label, packet.content).trim_end().to_owned();
    let arrow = |tuple: Tuple, style| {
        let detail = match packet.direction {
            Direction::Original => tuple.to_string(),
            Direction::Reply => format!("{} ← {}", tuple.destination(), tuple.source()),
        };
        Arrow { label: label.clone(), detail, style }
    };
    let mut gaps = vec![None; nodes.len() + 1];
    for hop in &packet.hops {
        let Some(at) = nodes.iter().position(|node| *node == hop.node) else { continue };
        let (before, after) = match packet.direction {
            Direction::Original => (at, at + 1),
            Direction::Reply => (at + 1, at),
        };
        if let Some(tuple) = hop.arriving {
            // The node before has said what it left in.
            gaps[before].get_or_insert_with(|| arrow(tuple, ArrowStyle::Seen)).style =
                ArrowStyle::Seen;
        }
        let ending = |label: &str, detail: &str, style| Arrow {
            label: label.to_owned(),
            detail: detail.to_owned(),
            style,
        };
        let onward = match &hop.outcome {
            HopEnd::ToPod | HopEnd::Discarded(_) => arrow(hop.leaving, ArrowStyle::Seen),
            HopEnd::Untranslated(_) => arrow(hop.leaving, ArrowStyle::Untranslated),
            HopEnd::Left => {
                let tunnel = hop.tunnel.map(|kind| format!(" in {kind}"));
                let label = format!("{label}{}", tunnel.unwrap_or_default());
                Arrow { label, ..arrow(hop.leaving, ArrowStyle::Onward) }
            }
            HopEnd::Dropped(drop) => ending(
                &format!("{} {}", packet.label, drop.title),
                &drop.detail,
                ArrowStyle::Dropped,
            ),
            HopEnd::ToNode => ending(packet.label, "delivered to the node", ArrowStyle::Ends),
            HopEnd::InPod => ending(packet.label, "taken inside the pod", ArrowStyle::Ends),
            HopEnd::Stuck => ending(packet.label, "not seen again", ArrowStyle::Ends),
        };
        gaps[after] = Some(onward);
    }
    gaps
}
