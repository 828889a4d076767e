//! One of a story's traces.

use std::{net::IpAddr, time::Duration};

use tracer_model::{
    facts::RouteQuery,
    filter::Filter,
    record::{End, Fact, LinkKind, LossCause, Record, Start},
    time::Time,
};

use super::select::Selection;
use crate::analysis::Analysis;

/// A packet that left for a node this shortly before its trace ended may have arrived after it.
const ON_THE_WAY: Duration = Duration::from_millis(50);

/// Counts the traces in the order that they are first read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// Its times are by its own clock.
pub struct Node {
    /// Its name, made unique.
    pub label: String,
    pub analysis: Analysis,
    pub selection: Selection,
    pub start: Option<Start>,
    /// The time of its first record. A later file of a rotation begins long after the start.
    pub since: Time,
    pub now: Time,
    /// When it last lost events.
    pub gap: Option<Time>,
    pub end: Option<End>,
    /// Its analysis has yet to be given that end.
    pub is_closing: bool,
    pub is_clock_told: bool,
}

impl Node {
    pub fn new(filter: &Filter) -> Self {
        let (label, analysis, start, since, now, gap, end, is_clock_told) = Default::default();
        Self {
            label,
            analysis,
            selection: Selection::new(filter),
            start,
            since,
            now,
            gap,
            end,
            is_closing: false,
            is_clock_told,
        }
    }

    pub fn note(&mut self, record: &Record) {
        match record {
            Record::Start(start) => {
                self.since = self.now.max(start.time);
                self.selection.start(start);
                self.start = Some(start.clone());
            }
            Record::Fact(_, Fact::Cluster(_)) => self.selection.names_changed(),
            Record::Fact(_, Fact::Link(link)) => self.selection.link_seen(&link.name),
            Record::Lost(lost) => {
                self.gap =
                    Some(lost.time).filter(|_| lost.cause != LossCause::MissedProbe).or(self.gap);
                return;
            }
            Record::End(end) => self.end = Some(end.clone()),
            _ => {}
        }
        self.now = self.now.max(record.time());
    }

    /// The last time at which a packet could leave for it and be in the records so far.
    pub fn horizon(&self) -> Time {
        self.now - ON_THE_WAY
    }

    /// An address that tells it from a node of the same name: one on an uplink, if it has any.
    pub fn address(&self) -> Option<IpAddr> {
        let facts = self.analysis.facts();
        let own = facts.addresses().filter(|own| !own.net.addr().is_loopback());
        let is_inner = |link| !facts.is_exit(link) || facts.is_pod_link(link);
        own.map(|own| (is_inner(own.link), own.link, own.net.addr()))
            .min()
            .map(|(.., address)| address)
    }

    /// Whether the address is the node's, or one that it routes to its own pods.
    pub fn owns(&self, address: IpAddr) -> bool {
        let facts = self.analysis.facts();
        // IPVS keeps every service's address on a dummy link of every node.
        let is_own = facts.addresses().any(|own| {
            own.net.addr() == address
                && !facts.link_is(Some(own.link), |kind| *kind == LinkKind::Dummy)
        });
        let link = facts.route(RouteQuery::to(address)).link();
        is_own || facts.pod_links().iter().any(|&pod| Some(facts.routed_link(pod)) == link)
    }
}
