//! The list of sources, and the way of one event past all of them.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use bytes::Bytes;
use rustc_hash::{FxBuildHasher, FxHashSet};
use tracer_common::{EventHeader, EventSource, SamplingEndSection};
use tracer_kube::Cluster;
use tracer_model::{
    decision::Engine,
    record::{End, Fact, Observation, Point, Record, SamplingEnd, TunnelDrop},
    time::Time,
};
use zerocopy::TryFromBytes;

use crate::{
    clock::TraceClock,
    collector::{Collector, Decoded, Notify, Stream},
    drops::DropCollector,
    encryption::Encryption,
    ends::{self, SocketCollector},
    event::{self, RawEvent},
    ipvs::{self, Ipvs},
    limiters::Limiters,
    links::{self, Links},
    names::NameCollector,
    netfilter::{self, Netfilter, Rules},
    ovs::{self, OvsCollector},
    probe::{self, Abilities, Kprobe, Probe, Tracepoint},
    programs::{self, BpfProgramCollector},
    stacked,
    throttle::Urgency,
};

pub(crate) const KPROBES: &[&[Kprobe]] = &[netfilter::KPROBES, links::KPROBES, ipvs::KPROBES];
pub(crate) const TRACEPOINTS: &[&[Tracepoint]] =
    &[ends::TRACEPOINTS, ends::ROUTE_LOOKUPS, ovs::TRACEPOINTS];
/// Those that are attached only on a node that needs them.
const ON_DEMAND: &[Probe] = &[
    Probe::Tracepoint(&links::TRANSMIT),
    Probe::Tracepoint(&links::RECEIVE),
    Probe::Tracepoint(&ends::CALL_RESULT),
    Probe::Kprobe(&ends::HOOK_RESULT),
    Probe::Kprobe(&programs::VETH_PEER),
    Probe::Kprobe(&programs::NETKIT_PEER),
];

/// Beyond this many, the tuples seen are forgotten, and each is looked up once more.
const MAX_KNOWN_FLOWS: usize = 16_384;
/// A packet that only crosses a link has the sources refreshed no more often than this.
const ROUTINE_REFRESH: Duration = Duration::from_millis(20);

pub(crate) struct Collectors {
    all: Vec<Box<dyn Collector>>,
    pub stream: Stream,
    /// Hashes of the tuples and entries that the sources have been told of.
    known_flows: FxHashSet<u64>,
    refreshed: Time,
    /// When a refresh for a drop last began. It serves every drop before then.
    refreshed_for_drop: Time,
    snaplen: usize,
    secret: RandomState,
    /// The events of each source, and the drops that a full conntrack table came before.
    counts: [u64; EventSource::COUNT],
    table_full: u64,
}

impl Collectors {
    pub(crate) fn new(
        rules: Rules,
        cluster: Cluster,
        abilities: Abilities,
        snaplen: u16,
        notify: Notify,
    ) -> Self {
        Self {
            all: vec![
                Box::new(Links::new()),
                Box::new(Netfilter::new(rules, &abilities)),
                Box::new(SocketCollector::new(cluster.clone(), &abilities, notify)),
                Box::new(Limiters::default()),
                Box::new(OvsCollector::default()),
                Box::new(Encryption::new(abilities.modules.clone())),
                Box::new(BpfProgramCollector::new(&abilities)),
                Box::new(DropCollector::new(abilities.drop_reasons)),
                Box::new(NameCollector::new(cluster)),
                Box::new(Ipvs::new()),
            ],
            stream: Stream::default(),
            known_flows: FxHashSet::default(),
            refreshed: Time::default(),
            refreshed_for_drop: Time::default(),
            snaplen: snaplen.into(),
            secret: RandomState::new(),
            counts: [0; EventSource::COUNT],
            table_full: 0,
        }
    }

    pub(crate) fn begin(&mut self, time: Time) {
        for collector in &mut self.all {
            collector.begin(time, &mut self.stream);
        }
    }

    pub(crate) fn read(&mut self, bytes: Bytes, clock: &TraceClock) -> Option<RawEvent> {
        let event = RawEvent::read(bytes, clock, &self.secret)?;
        self.counts[event.source as usize] += 1;
        Some(event)
    }

    pub(crate) fn event(&mut self, event: &RawEvent, clock: &TraceClock) {
        if event.source == EventSource::SamplingEnd {
            let end = event.section().map(|SamplingEndSection { tuple }| SamplingEnd {
                time: event.time,
                tuple: event::tuple(tuple),
            });
            return self.stream.records.extend(end.map(Record::SamplingEnd));
        }
        let is_routine = matches!(
            event.source,
            EventSource::Ingress
                | EventSource::Egress
                | EventSource::Jump
                | EventSource::Upcall
                | EventSource::Recirculation
                | EventSource::Decrypted
                | EventSource::PodSends
                | EventSource::Transmit
                | EventSource::Receive
                | EventSource::Rewritten
                | EventSource::VethPeer
                | EventSource::NetkitPeer
                | EventSource::PodIngress
                | EventSource::Arrival
                | EventSource::Stack
                | EventSource::Function
                | EventSource::SocketState
                | EventSource::Route4
                | EventSource::Route6
        );
        if event.source == EventSource::Drop && event.time > self.refreshed_for_drop {
            self.refreshed_for_drop = clock.now();
            self.refresh(event.time, Urgency::Drop);
        } else if !is_routine || event.time.since(self.refreshed) >= ROUTINE_REFRESH {
            self.refresh(event.time, Urgency::Routine);
        }
        let point = match self.all.iter_mut().find_map(|it| it.decode(event, &self.stream.facts)) {
            Some(Decoded::Packet(point)) => point,
            Some(Decoded::Record(record)) => return self.record(*record),
            Some(Decoded::Nothing) | None => return,
        };
        let Some(mut observation) = event.observation(point) else { return };
        // It is only shown, and no source should take it for a part of the packet's way.
        if event.source == EventSource::Function {
            self.trim(&mut observation);
            return self.stream.records.push(Record::Observation(observation));
        }
        for collector in &mut self.all {
            collector.amend(event, &mut observation, &self.stream.facts);
        }
        if event.has(EventHeader::UNFOLLOWED) {
            return self.tunnel_drop(observation);
        }
        if let Some(before_rewrite) =
            self.all.iter_mut().find_map(|it| it.before_rewrite(&observation))
        {
            self.packet(before_rewrite);
        }
        let delivery = stacked::delivery(&observation, &self.stream.facts);
        self.packet(observation);
        delivery.into_iter().for_each(|delivery| self.packet(delivery));
    }

    /// The drop of an encrypted tunnel's own packet, which has a seal if traced flows use that tunnel.
    fn tunnel_drop(&mut self, mut observation: Observation) {
        let Some(esp) = observation.context.esp else { return };
        for collector in &mut self.all {
            collector.explain_drop(&mut observation, &mut self.stream);
        }
        let (time, is_inbound) =
            (observation.context.time, self.stream.facts.is_local(esp.outer.dst));
        if let Point::Drop(dropped) = observation.context.point
            && matches!(
                dropped.engine(),
                Engine::Netfilter | Engine::Ipsec | Engine::Routing | Engine::Neighbour
            )
        {
            self.stream.fact(
                time,
                Fact::TunnelDrop(TunnelDrop { time, outer: esp.outer, is_inbound, dropped }),
            );
        }
    }

    /// A probe cannot afford to find where the headers end, and takes a little more. On port 53 it takes
    /// the payload, be that DNS or not.
    fn trim(&self, observation: &mut Observation) {
        let kept = observation.headers.length_without_payload(&observation.bytes);
        observation.bytes.truncate(self.snaplen.max(kept));
    }

    fn packet(&mut self, mut observation: Observation) {
        self.trim(&mut observation);
        // At a rule, NAT has yet to finish with the packet's entry.
        if !matches!(observation.context.point, Point::Rule(_)) && self.is_new_flow(&observation) {
            for collector in &mut self.all {
                collector.new_flow(&mut observation, &mut self.stream);
            }
        }
        if let Point::Drop(dropped) = &observation.context.point {
            self.table_full += u64::from(dropped.table_full);
            if !dropped.in_pod && !dropped.is_misaddressed() {
                for collector in &mut self.all {
                    collector.explain_drop(&mut observation, &mut self.stream);
                }
            }
        }
        for collector in &mut self.all {
            collector.packet(&mut observation, &mut self.stream);
        }
        if !self.all.iter_mut().any(|it| it.holds_back(&observation, &mut self.stream)) {
            self.stream.records.push(Record::Observation(observation));
        }
    }

    fn record(&mut self, record: Record) {
        if let Record::Call(call) = &record {
            for collector in &mut self.all {
                collector.call(call, &mut self.stream);
            }
        }
        self.stream.records.push(record);
    }

    pub(crate) fn refresh(&mut self, time: Time, urgency: Urgency) {
        self.refreshed = time;
        let mut has_changed = false;
        for collector in &mut self.all {
            has_changed |= collector.refresh(time, urgency, &mut self.stream);
        }
        if has_changed {
            self.known_flows.clear();
            self.all.iter_mut().for_each(|collector| collector.flows_may_have_changed());
        }
    }

    pub(crate) fn tick(&mut self, time: Time) {
        for collector in &mut self.all {
            collector.tick(time, &mut self.stream);
        }
        self.stream.records.push(Record::Tick(time));
    }

    pub(crate) fn end(&mut self, time: Time, offered: u64) {
        for collector in &mut self.all {
            collector.end(time, &mut self.stream);
        }
        let mut probes = BTreeMap::from([(netfilter::TABLE_FULL.to_owned(), self.table_full)]);
        for (index, count) in self.counts.iter().enumerate() {
            if let Ok(source) = EventSource::try_read_from_bytes(&[index as u8]) {
                *probes.entry(probe_of(source).to_owned()).or_default() += count;
            }
        }
        probes.retain(|_, count| *count > 0);
        let delivered = self.counts.iter().sum();
        self.stream.records.push(Record::End(End {
            time,
            offered,
            probes,
            delivered,
            ..End::default()
        }));
    }

    fn is_new_flow(&mut self, observation: &Observation) -> bool {
        if self.known_flows.len() >= MAX_KNOWN_FLOWS {
            self.known_flows.clear();
        }
        self.known_flows.insert(match observation.flow_entry() {
            Some(entry) => FxBuildHasher.hash_one((entry.original, entry.reply)),
            None => FxBuildHasher.hash_one(observation.headers.flow()),
        })
    }
}

/// The name of the probe that a source's events come from.
fn probe_of(source: EventSource) -> &'static str {
    let tracepoints = TRACEPOINTS.iter().copied().flatten().map(Probe::Tracepoint);
    let kprobes = KPROBES.iter().copied().flatten().map(Probe::Kprobe);
    match tracepoints
        .chain(kprobes)
        .chain(ON_DEMAND.iter().copied())
        .find(|it| it.sources().contains(&source))
    {
        Some(probe) => probe.name(),
        None if matches!(source, EventSource::Drop | EventSource::Stack) => probe::DROPS,
        None if source == EventSource::Function => probe::FUNCTIONS,
        None => probe::TC,
    }
}
