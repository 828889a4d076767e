//! Whether the network routes pods' own addresses back, going by conntrack's table.
//!
//! A pod's call that leaves with no SNAT and gets no answer looks like a missing masquerade. An entry that is not
//! translated and has seen a reply, between a pod and a machine outside the cluster, shows that none is needed.

use std::{net::IpAddr, ops::ControlFlow};

use rustc_hash::FxHashSet;
use tracer_model::{
    facts::Facts,
    net::is_private,
    record::{CtEntryState, Fact, Observation, Point},
};

use super::conntrack::{TableEntry, for_each_entry};
use crate::{probe::Modules, throttle::Throttle};

/// The table is read on the thread that takes the events. Where pods are routed, an early entry shows it.
const MAX_ENTRIES: usize = 20_000;
const MAX_PEERS: usize = 256;

pub(super) struct Routable {
    /// The machines that were exchanging packets with pods' own addresses when the table was last read.
    peers: FxHashSet<IpAddr>,
    reads: Throttle,
}

impl Routable {
    pub(super) fn new() -> Self {
        Self { peers: FxHashSet::default(), reads: Throttle::new(500, 100) }
    }

    /// The fact, if the packet begins such a call and the table has such an entry.
    pub(super) fn look(
        &mut self,
        observation: &Observation,
        facts: &Facts,
        modules: &Modules,
    ) -> Option<Fact> {
        let to = unmasqueraded_call(observation, facts)?;
        let fact = Fact::PodsRoutableFrom(to);
        if facts.knows(&fact) {
            return None;
        }
        self.reads.run(|| self.peers = read_peers(facts, modules));
        // A cloud's own network routes pod addresses where the Internet does not. A node proves nothing of others.
        let stands_for_it = |peer: &IpAddr| {
            peer.is_ipv6() == to.is_ipv6()
                && (is_private(to) || !is_private(*peer))
                && !facts.is_node_address(*peer)
        };
        (self.peers.contains(&to) || self.peers.iter().any(stands_for_it)).then_some(fact)
    }
}

/// The destination outside the cluster, if this is a pod's first packet to it, leaving with no SNAT.
fn unmasqueraded_call(observation: &Observation, facts: &Facts) -> Option<IpAddr> {
    let context = &observation.context;
    let entry = observation.flow_entry().filter(|entry| entry.state == CtEntryState::New)?;
    let is_such = context.point == Point::Egress
        && !entry.translates()
        && is_pod(entry.original.src, facts)
        && facts.is_uplink(context.link?)
        && !facts.may_be_in_cluster(entry.original.dst);
    is_such.then_some(entry.original.dst)
}

fn read_peers(facts: &Facts, modules: &Modules) -> FxHashSet<IpAddr> {
    let (mut peers, mut entries) = (FxHashSet::default(), 0);
    let read = for_each_entry(modules, |entry| {
        peers.extend(outside_peer(&entry, facts));
        entries += 1;
        match entries < MAX_ENTRIES && peers.len() < MAX_PEERS {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        }
    });
    if let Err(error) = read {
        log::debug!("cannot read conntrack's table: {error}");
    }
    peers
}

/// Whichever end began the connection, the other's packets have reached the pod's own address.
fn outside_peer(entry: &TableEntry, facts: &Facts) -> Option<IpAddr> {
    if !entry.has_seen_reply || entry.reply != entry.original.reversed() {
        return None;
    }
    let is_pod = |address| is_pod(address, facts);
    let (client, server) = (entry.original.src, entry.original.dst);
    let peer = if is_pod(client) { server } else { Some(client).filter(|_| is_pod(server))? };
    (!facts.may_be_in_cluster(peer) && !facts.is_local(peer)).then_some(peer)
}

fn is_pod(address: IpAddr, facts: &Facts) -> bool {
    facts.pod_networks(address).contains(address) && !facts.is_local(address)
}
