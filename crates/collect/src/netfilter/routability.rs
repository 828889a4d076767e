//! Whether the network routes pods' own addresses back, going by conntrack's table.
//!
//! A pod's call that leaves with no SNAT and gets no answer looks like a missing masquerade. An entry that is not
//! translated and has seen a reply, between a pod and a machine outside the cluster, shows that none is needed.

use std::{net::IpAddr, ops::ControlFlow};

use rustc_hash::FxHashSet;
use tracer_model::{
    facts::Facts,
    net::{Tuple, is_private},
    record::{CtEntryState, Fact, Observation, Point},
};

use super::conntrack::{CtTableEntry, for_each_entry};
use crate::{probe::Modules, throttle::Throttle};

/// The table is read on the thread that handles events, so the read is cut short. If pod addresses are routed, one of
/// the first entries shows it.
const MAX_ENTRIES: usize = 20_000;
const MAX_PEERS: usize = 256;

#[derive(Default)]
pub(super) struct PodRoutability {
    /// The machines that were exchanging packets with pods' own addresses when the table was last read.
    peers: FxHashSet<IpAddr>,
    reads: Throttle<500, 100>,
}

impl PodRoutability {
    /// `PodsRoutableFrom`, if this is a pod's first packet to the outside with no SNAT, and conntrack shows that
    /// replies from there reach pods.
    pub(super) fn check(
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
        // A reply from one peer speaks for a similar destination. But a cloud's private network routes pod addresses
        // where the Internet does not, and another node's reply says nothing of machines outside the cluster.
        let is_comparable = |peer: &IpAddr| {
            peer.is_ipv6() == to.is_ipv6()
                && (is_private(to) || !is_private(*peer))
                && !facts.is_node_address(*peer)
        };
        (self.peers.contains(&to) || self.peers.iter().any(is_comparable)).then_some(fact)
    }
}

/// The destination outside the cluster, if this is a pod's first packet to it, leaving with no SNAT.
fn unmasqueraded_call(observation: &Observation, facts: &Facts) -> Option<IpAddr> {
    let context = &observation.context;
    let entry = observation.flow_entry().filter(|entry| entry.state == CtEntryState::New)?;
    let Tuple { src, dst, .. } = entry.original;
    let leaves_untranslated = context.point == Point::Egress && !entry.translates();
    if !leaves_untranslated || !is_pod(src, facts) {
        return None;
    }
    (facts.is_uplink(context.link?) && !facts.may_be_in_cluster(dst)).then_some(dst)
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
fn outside_peer(entry: &CtTableEntry, facts: &Facts) -> Option<IpAddr> {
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
