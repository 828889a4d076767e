//! The list of all collectors and their probes, and the dispatch of each event to their hooks.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use bytes::Bytes;
use rustc_hash::FxBuildHasher;
use tracer_common::{EventHeader, EventSource, SamplingEndSection};
use tracer_kube::Cluster;
use tracer_model::{
    bounded_map::BoundedMap,
    decision::Engine,
    record::{End, Fact, Observation, Point, Record, SamplingEnd, TunnelDrop},
    time::Time,
};
use zerocopy::TryFromBytes;

use crate::{
    bpf_programs::{self, BpfProgramCollector},
    clock::TraceClock,
    collector::{Collector, Decoded, Notify, RecordSink},
    drops::DropCollector,
    encryption::Encryption,
    event::{self, RawEvent},
    ipvs::{self, Ipvs},
    limiters::Limiters,
    links::{self, Links},
    names::NameCollector,
    neighbours::{DecodedNeighbour, NeighbourCollector},
    netfilter::{self, Netfilter, RuleExplainer},
    ovs::{self, OvsCollector},
    probe::{self, KernelSupport, Probe, ProbeOptions},
    snapshot::SnapshotCollector,
    sockets::{self, SocketCollector},
    stacked,
    stale_services::ProxyAudit,
    throttle::{ReadPriority, Throttle},
};

/// The probes that a trace starts with.
pub(crate) const PROBES: &[&[Probe]] = &[
    sockets::TRACEPOINTS,
    sockets::ROUTE_LOOKUPS,
    ovs::TRACEPOINTS,
    netfilter::KPROBES,
    links::KPROBES,
    ipvs::KPROBES,
];
/// The probes that `live::on_demand` attaches only on a node that needs them.
const ON_DEMAND: &[Probe] = &[
    links::TRANSMIT,
    links::RECEIVE,
    sockets::CALL_RESULT,
    sockets::HOOK_RESULT,
    bpf_programs::VETH_PEER,
    bpf_programs::NETKIT_PEER,
];

/// A flow that is evicted from this many is treated as new at its next packet.
const MAX_KNOWN_FLOWS: usize = 16_384;
/// Routine events trigger a refresh no more often than this.
const ROUTINE_REFRESH: Duration = Duration::from_millis(20);

/// How long the end of a trace waits for a snapshot that is being taken.
const LAST_SNAPSHOT_WAIT: Duration = Duration::from_secs(3);

struct Subsystems {
    links: Links,
    netfilter: Netfilter,
    sockets: SocketCollector,
    limiters: Limiters,
    ovs: OvsCollector,
    encryption: Encryption,
    bpf: BpfProgramCollector,
    drops: DropCollector,
    names: NameCollector,
    ipvs: Ipvs,
}

impl Subsystems {
    /// In the order in which each hook runs on them.
    fn each(&mut self) -> impl Iterator<Item = &mut dyn Collector> {
        let Self { links, netfilter, sockets, limiters, ovs, encryption, bpf, drops, names, ipvs } =
            self;
        let all: [&mut dyn Collector; _] =
            [links, netfilter, sockets, limiters, ovs, encryption, bpf, drops, names, ipvs];
        all.into_iter()
    }
}

pub(crate) struct Collectors {
    all: Subsystems,
    neighbours: NeighbourCollector,
    proxy: ProxyAudit,
    proxy_comparisons: Throttle<2000, 200>,
    pub snapshots: SnapshotCollector,
    pub sink: RecordSink,
    /// Hashes of the tuples and conntrack entries that `new_flow` has been called for.
    known_flows: BoundedMap<u64, (), MAX_KNOWN_FLOWS>,
    refreshed: Time,
    /// When the last refresh for a drop began. Earlier drops need no refresh of their own.
    refreshed_for_drop: Time,
    snaplen: usize,
    /// Keys the hash that replaces skb addresses.
    secret: RandomState,
    /// The number of events from each probe.
    counts: [u64; EventSource::COUNT],
    /// The number of drops that followed conntrack finding its table full.
    table_full: u64,
}

impl Collectors {
    pub(crate) fn new(
        rules: RuleExplainer,
        cluster: Cluster,
        support: KernelSupport,
        options: ProbeOptions,
        notify: Notify,
    ) -> Self {
        Self {
            proxy: ProxyAudit::new(cluster.clone(), options.is_watch),
            proxy_comparisons: Throttle::default(),
            snapshots: SnapshotCollector::new(&support),
            all: Subsystems {
                links: Links::default(),
                netfilter: Netfilter::new(rules, &support),
                sockets: SocketCollector::new(cluster.clone(), &support, notify),
                limiters: Limiters::default(),
                ovs: OvsCollector::default(),
                encryption: Encryption::new(support.modules.clone()),
                bpf: BpfProgramCollector::new(&support),
                drops: DropCollector::new(support.drop_reasons),
                names: NameCollector::new(cluster),
                ipvs: Ipvs::default(),
            },
            neighbours: NeighbourCollector::default(),
            sink: RecordSink::default(),
            known_flows: BoundedMap::default(),
            refreshed: Time::default(),
            refreshed_for_drop: Time::default(),
            snaplen: options.snaplen.into(),
            secret: RandomState::new(),
            counts: [0; EventSource::COUNT],
            table_full: 0,
        }
    }

    /// Called once, after the node's initial state has been emitted and before the first event.
    pub(crate) fn begin(&mut self, time: Time) {
        self.all.bpf.count_xdp_drops(time, &mut self.sink);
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
            return self.sink.records.extend(end.map(Record::SamplingEnd));
        }
        if event.source == EventSource::FailedRequest {
            return self.sink.records.extend(event.failed_request().map(Record::FailedRequest));
        }
        if event.source == EventSource::Drop && event.time > self.refreshed_for_drop {
            self.refreshed_for_drop = clock.now();
            self.refresh(event.time, ReadPriority::Drop);
        } else if !is_routine(event.source) || event.time.since(self.refreshed) >= ROUTINE_REFRESH {
            self.refresh(event.time, ReadPriority::Routine);
        }
        if matches!(event.source, EventSource::NeighbourIn | EventSource::NeighbourOut) {
            return self.neighbour(event);
        }
        let decoded = self.all.each().find_map(|it| it.decode(event, &self.sink.facts));
        let point = match decoded {
            Some(Decoded::Packet(point)) => point,
            Some(Decoded::Record(record)) => return self.record(*record),
            None => return,
        };
        let Some(mut observation) = event.observation(point) else { return };
        // A hit of `--probe` is only displayed. No collector should take it for a part of the
        // packet's path.
        if event.source == EventSource::Function {
            self.trim(&mut observation);
            return self.sink.records.push(Record::Observation(observation));
        }
        self.all.each().for_each(|it| it.amend(event, &mut observation, &self.sink.facts));
        if event.has(EventHeader::UNFOLLOWED) {
            return self.tunnel_drop(observation);
        }
        if let Some(before_rewrite) = self.all.bpf.before_rewrite(&observation) {
            self.packet(before_rewrite);
        }
        let delivery = stacked::delivery(&observation, &self.sink.facts);
        self.packet(observation);
        delivery.into_iter().for_each(|delivery| self.packet(delivery));
    }

    fn neighbour(&mut self, event: &RawEvent) {
        let Some(DecodedNeighbour { mut packet, is_retry }) = self.neighbours.decode(event) else {
            return;
        };
        if is_retry {
            let (address, Subsystems { netfilter, ipvs, .. }) = (packet.message.target, &self.all);
            let look_up = || ipvs.translates(address) || netfilter.translates(address);
            packet.is_translated = self.neighbours.is_translated(address, packet.time, look_up);
            if packet.is_translated || self.sink.facts.is_local(address) {
                self.snapshots.triggers.unanswered_request(&packet);
            }
        }
        self.sink.records.push(Record::Neighbour(packet));
    }

    /// Handles the drop of an encrypted tunnel's own packet, which belongs to no traced flow.
    /// `amend` has set its `esp` if traced flows use the tunnel. Only then is the drop emitted, and
    /// as a fact, since it can harm any of them.
    fn tunnel_drop(&mut self, mut observation: Observation) {
        let Some(esp) = observation.context.esp else { return };
        self.all.each().for_each(|it| it.explain_drop(&mut observation, &mut self.sink));
        let (time, is_inbound) =
            (observation.context.time, self.sink.facts.is_local(esp.outer.dst));
        if let Point::Drop(dropped) = observation.context.point
            && matches!(
                dropped.engine(),
                Engine::Netfilter | Engine::Ipsec | Engine::Routing | Engine::Neighbour
            )
        {
            let drop = TunnelDrop { time, outer: esp.outer, is_inbound, dropped };
            self.sink.fact(time, Fact::TunnelDrop(drop));
        }
    }

    /// Cuts the packet to the snap length, but never within its headers. On port 53 the
    /// probes capture the payload, whether or not it is DNS, and on port 4500 what would be ESP's header.
    fn trim(&self, observation: &mut Observation) {
        let kept = observation.headers.length_without_payload(&observation.bytes);
        observation.bytes.truncate(self.snaplen.max(kept));
    }

    fn packet(&mut self, mut observation: Observation) {
        self.trim(&mut observation);
        // While netfilter's rules run, NAT has not finished with the conntrack entry's reply tuple.
        if !matches!(observation.context.point, Point::Rule(_)) && self.is_new_flow(&observation) {
            self.all.each().for_each(|it| it.new_flow(&mut observation, &mut self.sink));
        }
        if let Point::Drop(dropped) = &observation.context.point {
            self.table_full += u64::from(dropped.table_full);
            // The node's state explains neither a drop in a pod's namespace, nor that of a frame
            // for another host's MAC address.
            if !dropped.in_pod && !dropped.is_misaddressed() {
                self.all.each().for_each(|it| it.explain_drop(&mut observation, &mut self.sink));
            }
        }
        self.all.each().for_each(|it| it.packet(&mut observation, &mut self.sink));
        self.snapshots.triggers.packet(&observation);
        if !self.all.ovs.holds_back(&observation, &mut self.sink) {
            self.sink.records.push(Record::Observation(observation));
        }
    }

    fn record(&mut self, record: Record) {
        if let Record::Call(call) = &record {
            self.all.each().for_each(|it| it.call(call, &mut self.sink));
            self.snapshots.triggers.call(call);
        }
        self.sink.records.push(record);
    }

    pub(crate) fn refresh(&mut self, time: Time, priority: ReadPriority) {
        self.refreshed = time;
        let mut has_changed = false;
        for collector in self.all.each() {
            has_changed |= collector.refresh(time, priority, &mut self.sink);
        }
        if has_changed {
            self.known_flows.clear();
            self.all.names.forget();
        }
    }

    pub(crate) fn tick(&mut self, time: Time) {
        self.all.each().for_each(|it| it.tick(time, &mut self.sink));
        self.compare_proxy(time);
        self.begin_snapshot(time, false);
        self.snapshots.collect(time, Duration::ZERO, &mut self.sink);
        self.sink.records.push(Record::Tick(time));
    }

    /// A proxy that has hung causes no event, so this goes by the clock.
    fn compare_proxy(&mut self, time: Time) {
        let Some(start) = self.proxy_comparisons.begin().filter(|_| self.proxy.has_api()) else {
            return;
        };
        self.proxy.follow_node(&self.sink.facts);
        self.refresh(time, ReadPriority::Routine);
        let offset = self.sink.clock_offsets.latest();
        if let Some(stale) = self.proxy.compare(&self.sink.facts, offset.to_wall(time)) {
            self.sink.fact(time, Fact::StaleServices(stale));
        }
        self.proxy_comparisons.end(start);
    }

    fn begin_snapshot(&mut self, time: Time, is_end: bool) {
        if self.snapshots.is_due(time, is_end) {
            self.refresh(time, ReadPriority::Drop);
            self.snapshots.begin(time, self.all.netfilter.ruleset(), &self.sink.facts);
        }
    }

    pub(crate) fn end(&mut self, time: Time, offered: u64) {
        self.all.ovs.end(time, &mut self.sink);
        self.snapshots.collect(time, LAST_SNAPSHOT_WAIT, &mut self.sink);
        self.begin_snapshot(time, true);
        self.snapshots.collect(time, LAST_SNAPSHOT_WAIT, &mut self.sink);
        let mut probes = BTreeMap::from([(netfilter::TABLE_FULL.to_owned(), self.table_full)]);
        for (index, count) in self.counts.iter().enumerate() {
            if let Ok(source) = EventSource::try_read_from_bytes(&[index as u8]) {
                *probes.entry(probe_of(source).to_owned()).or_default() += count;
            }
        }
        probes.retain(|_, count| *count > 0);
        let delivered = self.counts.iter().sum();
        let end = End { time, offered, probes, delivered, ..End::default() };
        self.sink.records.push(Record::End(end));
    }

    fn is_new_flow(&mut self, observation: &Observation) -> bool {
        let flow = match observation.flow_entry() {
            Some(entry) => FxBuildHasher.hash_one((entry.original, entry.reply)),
            None => FxBuildHasher.hash_one(observation.headers.flow()),
        };
        // A long flow is new again in time, which repeats any lookup that was skipped under load.
        self.known_flows.insert_if_new(flow, ())
    }
}

/// Whether healthy traffic gives such events in bulk. The others, such as a rule's verdict, are
/// rare and need current state, so each of them triggers a refresh.
fn is_routine(source: EventSource) -> bool {
    use EventSource::*;
    matches!(source, Ingress | Egress | Transmit | Receive | PodSends | PodIngress)
        || matches!(source, Arrival | Rewritten | VethPeer | NetkitPeer | Upcall | Recirculation)
        || matches!(source, Jump | Decrypted | Stack | Function | SocketState | Route4 | Route6)
        || matches!(source, NeighbourIn | NeighbourOut)
}

/// The name under which the summary counts the events from `source`.
fn probe_of(source: EventSource) -> &'static str {
    let mut probes = PROBES.iter().copied().flatten().chain(ON_DEMAND);
    match probes.find(|it| it.sources.contains(&source)) {
        Some(probe) => probe.name,
        None if matches!(source, EventSource::Drop | EventSource::Stack) => probe::DROPS,
        None if source == EventSource::Function => probe::FUNCTIONS,
        None => probe::TC,
    }
}
