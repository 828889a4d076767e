//! Open vSwitch: follows packets through the kernel datapath, and finds the OpenFlow flow that
//! dropped one.
//!
//! The datapath only has a cache of flows. On a miss it makes an upcall to `ovs-vswitchd`, which
//! runs the OpenFlow tables and sends the packet back in a new skb. After conntrack, a packet is
//! recirculated: looked up again under a new `recirc_id`. Tracepoints show both, with the key of
//! each lookup.
//!
//! The kernel knows no OpenFlow tables or cookies, and does not report every drop. So each traced
//! packet is tracked from entering the datapath until it leaves. If it is dropped, or is overdue,
//! its last lookup is replayed in `ovs-vswitchd` with `ofproto/trace`. A drop that the kernel
//! reported is held back until that verdict arrives. For one that it did not report, a drop record
//! is synthesized.

mod client;
mod datapath;
mod flow_key;
mod in_flight;
mod ovn;
mod rpc;
mod sockets;
mod survey;
mod trace;
mod worker;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use client::{OvsClient, TraceResult};
use flow_key::FlowLookup;
use in_flight::{InFlightPacket, InFlightPackets};
pub use survey::OvsSurvey;
pub(crate) use survey::survey_ovs;
use tracer_common::{EventHeader, EventSource, OvsKeySection};
use tracer_model::{
    bounded_map::BoundedMap,
    decision::Engine,
    facts::Facts,
    packet::Fingerprint,
    record::{
        Context, CtEntry, Dropped, LinkKind, Observation, OvsVerdict, Point, Record, Tracking,
    },
    time::Time,
};

use crate::{
    collector::{Collector, Decoded, RecordSink},
    event::RawEvent,
    probe::Probe,
    throttle::ReadPriority,
};

pub(crate) const TRACEPOINTS: &[Probe] = &[
    Probe::tracepoint("ovs_dp_upcall", "viptrace_upcall")
        .in_module("openvswitch")
        .needs(|kernel| kernel.describes_ovs)
        .shows(&[EventSource::Upcall], "Open vSwitch's upcalls"),
    Probe::tracepoint("ovs_do_execute_action", "viptrace_action")
        .in_module("openvswitch")
        .needs(|kernel| kernel.describes_ovs)
        .shows(
            &[EventSource::Recirculation],
            "Open vSwitch's conntrack zones, and the flows that come after conntrack",
        ),
];

/// A packet that has not left the datapath after this long is traced in `ovs-vswitchd`.
const OVERDUE: Duration = Duration::from_millis(30);
/// An overdue packet is forgotten at this age if the daemon has still not answered.
const FORGET_AFTER: Duration = Duration::from_secs(3);
/// The longest that a reported drop is held back, also at the end of a trace. By then a slow daemon
/// has answered, or its socket has timed out.
const HOLD_BACK_FOR: Duration = Duration::from_secs(2);

/// The data from the current event that its observation lacks. `amend` saves it for `holds_back`.
#[derive(Default)]
struct EventMetadata {
    section: OvsKeySection,
    entry: Option<CtEntry>,
    /// Whether the packet has a VLAN tag.
    is_tagged: bool,
}

#[derive(Default)]
pub(crate) struct OvsCollector {
    /// Started once the node has an Open vSwitch interface.
    client: Option<OvsClient>,
    in_flight: InFlightPackets,
    metadata: EventMetadata,
    /// The `tunnel(...)` part of the flow key, for each packet that recently arrived encapsulated.
    tunnels: BoundedMap<Fingerprint, String, 256>,
}

impl OvsCollector {
    /// Called for every packet, after all hooks. Returns true to keep the packet out of the stream:
    /// it is either discarded, or emitted later with more detail.
    pub(crate) fn holds_back(&mut self, observation: &Observation, sink: &mut RecordSink) -> bool {
        let Some(client) = &mut self.client else { return false };
        let at = &observation.context;
        if at.point == Point::Ingress
            && let Some(key) = flow_key::tunnel_key(observation)
        {
            self.tunnels.insert(observation.headers.fingerprint(), key);
        }
        if let Tracking::Ovs { entry, .. } = at.tracking
            && entry.original.destination() != entry.reply.source()
        {
            client.emit_load_balancer(entry.original.destination(), at.time, sink);
        }
        let has_moved = sink.facts.comes_from_ovs(at) || matches!(at.point, Point::Drop(_));
        let previous = if has_moved { self.in_flight.take(observation) } else { None };
        match &at.point {
            // The drop waits for its verdict, unless there is no room to hold it.
            Point::Drop(dropped) if may_be_by_flows(dropped) => {
                let lookup = previous.and_then(|it| it.lookup);
                let packet =
                    InFlightPacket { lookup, since: at.time, drop: Some(observation.clone()) };
                return self.in_flight.add(observation.headers.fingerprint(), packet).is_none();
            }
            Point::Drop(dropped)
                if dropped.is_lost_upcall() || (dropped.is_anonymous() && previous.is_some()) =>
            {
                // The upcall failed, or may have, so the daemon may be dead or hung.
                client.ping(at.time)
            }
            _ if sink.facts.enters_ovs(at) => self.track(observation, previous, &sink.facts),
            _ => {}
        }
        // A recirculation without NAT shows the user nothing. It was needed only for its flow key.
        at.point == Point::Recirculation && at.tracking == Tracking::None
    }

    /// Called before the last record.
    pub(crate) fn end(&mut self, time: Time, sink: &mut RecordSink) {
        let start = Instant::now();
        while let Some(client) = self.client.as_mut().filter(|it| it.is_waiting())
            && let Some(timeout) = HOLD_BACK_FOR.checked_sub(start.elapsed())
        {
            client.poll(time, timeout, sink);
        }
        self.flush_drops(time, true, sink);
    }

    /// Notes that a packet is in the datapath, with the lookup to replay if it does not come out.
    fn track(
        &mut self,
        observation: &Observation,
        previous: Option<InFlightPacket>,
        facts: &Facts,
    ) {
        let (at, fingerprint) = (&observation.context, observation.headers.fingerprint());
        let EventMetadata { section, entry, is_tagged } = std::mem::take(&mut self.metadata);
        let needs_tunnel =
            section.recirculation == 0 && facts.link_is(at.link, LinkKind::is_external);
        let tunnel = self.tunnels.peek(&fingerprint).filter(|_| needs_tunnel).cloned();
        // An upcall from a `userspace` action comes in the middle of a lookup's actions.
        let is_mid_actions = section.is_by_action != 0;
        let is_key_incomplete = is_tagged || (needs_tunnel && tunnel.is_none());
        let lookup = match previous {
            // Earlier actions may have changed the packet, so the key from the lookup's start is
            // kept. A packet that could not be replayed before cannot be now either.
            Some(previous) if is_mid_actions || previous.lookup.is_none() => previous.lookup,
            _ if is_mid_actions || is_key_incomplete => None,
            _ => Some(FlowLookup { observation: observation.clone(), section, entry, tunnel }),
        };
        self.in_flight.add(fingerprint, InFlightPacket { lookup, since: at.time, drop: None });
    }

    /// Traces the dropped and overdue packets, and emits each drop that has its verdict or cannot
    /// wait any longer.
    fn flush_drops(&mut self, now: Time, is_last: bool, sink: &mut RecordSink) {
        let Some(client) = &mut self.client else { return };
        let mut drops = Vec::new();
        self.in_flight.retain(|packet| {
            let waited = now.since(packet.since);
            if packet.drop.is_none() && waited < OVERDUE {
                return true;
            }
            let lookup = packet.lookup.as_ref();
            let result = lookup.map_or(TraceResult::None, |lookup| client.trace(lookup, sink));
            let limit = if packet.drop.is_some() { HOLD_BACK_FOR } else { FORGET_AFTER };
            match result {
                TraceResult::Pending if waited < limit && !is_last => return true,
                TraceResult::Verdict(verdict) => drops.extend(drop_with_verdict(packet, verdict)),
                TraceResult::Pending | TraceResult::None => drops.extend(packet.drop.take()),
            }
            if packet.lookup.is_none() {
                client.ping(now);
            }
            false
        });
        drops.sort_by_key(|drop| drop.context.time);
        sink.records.extend(drops.into_iter().map(Record::Observation));
    }
}

/// Attaches the verdict to the drop that the kernel reported, or else to one synthesized from the
/// packet's last lookup.
fn drop_with_verdict(packet: &mut InFlightPacket, verdict: Arc<OvsVerdict>) -> Option<Observation> {
    let mut observation = match packet.drop.take() {
        Some(reported) => reported,
        None => {
            let last = &packet.lookup.as_ref()?.observation;
            let point = Point::Drop(Arc::default());
            let context =
                Context { point, time: packet.since, nat: None, esp: None, ..last.context.clone() };
            Observation { context, ..last.clone() }
        }
    };
    if let Point::Drop(dropped) = &mut observation.context.point {
        Arc::make_mut(dropped).ovs = Some(verdict);
    }
    Some(observation)
}

/// Whether OpenFlow flows may have caused a reported drop. A kernel without drop reasons for Open
/// vSwitch shows only a function, such as `do_execute_actions` or `do_output`.
fn may_be_by_flows(dropped: &Dropped) -> bool {
    dropped.by_flows()
        || (dropped.engine() == Engine::Ovs
            && dropped.reason.is_none()
            && dropped.freed_in(&["do_"]))
}

impl Collector for OvsCollector {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        Some(Decoded::Packet(match event.source {
            EventSource::Upcall => {
                Point::Upcall { is_miss: event.section::<OvsKeySection>()?.is_by_action == 0 }
            }
            EventSource::Recirculation => Point::Recirculation,
            _ => return None,
        }))
    }

    /// Open vSwitch gives a packet a conntrack entry in each zone that it passes, and commits few
    /// of them. Only entries with NAT are kept, marked so that they are not taken for netfilter's.
    fn amend(&mut self, event: &RawEvent, observation: &mut Observation, facts: &Facts) {
        if self.client.is_none() {
            return;
        }
        let at = &mut observation.context;
        let entry = at.tracking.entry().copied();
        let has_key = matches!(event.source, EventSource::Upcall | EventSource::Recirculation);
        let section =
            if has_key { event.section().unwrap_or_default() } else { Default::default() };
        self.metadata = EventMetadata { section, entry, is_tagged: event.has(EventHeader::TAGGED) };
        if facts.comes_from_ovs(at) {
            at.tracking = match entry.filter(CtEntry::translates) {
                Some(entry) => Tracking::Ovs { zone: event.header.ct_zone, entry },
                None => Tracking::None,
            };
        }
    }

    fn refresh(&mut self, time: Time, _: ReadPriority, sink: &mut RecordSink) -> bool {
        if self.client.is_none() && sink.facts.has_ovs() {
            self.client = Some(OvsClient::start(time));
        }
        false
    }

    fn tick(&mut self, time: Time, sink: &mut RecordSink) {
        self.refresh(time, ReadPriority::Routine, sink);
        if let Some(client) = &mut self.client {
            client.poll(time, Duration::ZERO, sink);
        }
        self.flush_drops(time, false, sink);
    }
}
