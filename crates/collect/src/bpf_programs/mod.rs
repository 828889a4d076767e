//! Third-party BPF programs, such as Cilium's and Calico's: where they are attached, which drops
//! are theirs, and what their service maps hold.
//!
//! viptrace attaches nothing to those programs or to their cgroups. It lists them through rtnetlink
//! and `bpf()`, and attributes a drop to them by its `kfree_skb` reason or function. The kernel
//! sends no notification for a TCX attachment, so an interface's programs are listed again from
//! time to time while traced packets cross it.

mod arrival;
mod attached;
mod counters;
mod drops;
mod layouts;
mod services;
mod survey;

use std::{sync::Arc, time::Duration};

pub(crate) use attached::AttachmentReader;
use attached::LinkAttachments;
use rustc_hash::FxHashMap;
use services::PinnedServiceMap;
pub(crate) use services::{ServiceMapReader, find_maps};
pub use survey::ProgramSurvey;
pub(crate) use survey::survey_programs;
use tracer_common::{ArrivalSection, DropSection, EventSource};
use tracer_model::{
    bounded_map::BoundedMap,
    facts::Facts,
    net::{Endpoint, IfIndex, Tuple},
    record::{
        Call, CallState, Fact, Hook, Link, LinkKind, MapEntry, Observation, Point, SkbId, XdpDrops,
    },
    time::Time,
};

use crate::{
    collector::{Collector, Decoded, RecordSink},
    event::{RawEvent, tuple},
    probe::{KernelSupport, Probe},
    throttle::{Throttle, TimeBudget},
};

/// How long the list of an interface's programs is cached.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// The same when a drop is to be explained. It also applies to lookups in the service maps.
const FRESH_FOR_DROP: Duration = Duration::from_millis(100);
const MAX_ARRIVALS: usize = 256;

pub(crate) const PEER_REDIRECTS: &str = "packets that an eBPF program sends straight into a pod";

/// `bpf_redirect_peer` moves a packet into a pod without passing the egress hook of the host's
/// interface. It finds the pod's device through `ndo_get_peer_dev`, which these kprobes are on.
pub(crate) const VETH_PEER: Probe = Probe::kprobe("veth_peer_dev", "viptrace_veth")
    .in_module("veth")
    .shows(&[EventSource::VethPeer], PEER_REDIRECTS);

pub(crate) const NETKIT_PEER: Probe = Probe::kprobe("netkit_peer_dev", "viptrace_netkit")
    .in_module("netkit")
    .shows(&[EventSource::NetkitPeer], PEER_REDIRECTS);

#[derive(Default)]
pub(crate) struct BpfProgramCollector {
    /// Whether the kernel has the drop reason `TC_INGRESS`.
    has_tc_reasons: bool,
    reader: AttachmentReader,
    links: FxHashMap<IfIndex, (Time, LinkAttachments)>,
    /// The ingress interface and original tuple of each skb whose next event shows it rewritten.
    arrivals: BoundedMap<SkbId, (IfIndex, Tuple), MAX_ARRIVALS>,
    maps: Vec<PinnedServiceMap>,
    map_searches: Throttle<2000, 100>,
    services: ServiceMapReader,
    looked_up: BoundedMap<Endpoint, Time, 1024>,
    /// Each driver's count of XDP drops when it was first read.
    xdp_baselines: FxHashMap<IfIndex, u64>,
    counter_reads: Throttle<250, 200>,
    budget: TimeBudget,
}

impl BpfProgramCollector {
    pub(crate) fn new(support: &KernelSupport) -> Self {
        let has_tc_reasons = support.drop_reasons.values().any(|name| name == "TC_INGRESS");
        Self { has_tc_reasons, ..Self::default() }
    }

    /// Lists an interface's programs unless the cached list is fresh. Returns whether it did.
    fn read_link(&mut self, link: &Link, time: Time, fresh_for: Duration) -> bool {
        let is_fresh =
            matches!(self.links.get(&link.index), Some((read, _)) if time.since(*read) < fresh_for);
        if is_fresh || matches!(link.kind, LinkKind::Stacked(_)) {
            return false;
        }
        let Some(start) = self.budget.begin() else { return false };
        // A deleted interface keeps its last list, for the packets that crossed it earlier.
        let known = self.links.remove(&link.index).map(|(_, known)| known);
        let attachments = self.reader.link(link).ok().or(known).unwrap_or_default();
        self.links.insert(link.index, (time, attachments));
        self.budget.end(start);
        true
    }

    /// Looks an address up in the service maps, and emits the result if it is relevant. Most
    /// addresses are no Service's, so a missing entry matters only for a known Service. An
    /// unreadable map matters also when the traffic has failed.
    fn look_up(&mut self, address: Endpoint, has_failed: bool, time: Time, sink: &mut RecordSink) {
        if let Some(maps) = self.map_searches.run(services::find_maps) {
            self.maps = maps;
        }
        let looked_up = self.looked_up.peek(&address);
        let is_fresh = looked_up.is_some_and(|then| time.since(*then) < FRESH_FOR_DROP);
        let is_due = has_failed || !is_fresh;
        if self.maps.is_empty() || !is_due || !address.proto.has_ports() {
            return;
        }
        let Some(start) = self.budget.begin() else { return };
        self.looked_up.insert(address, time);
        let mapped = self.services.look_up(&self.maps, address);
        self.budget.end(start);
        let Some(mapped) = mapped else { return };
        let is_service = sink.facts.service_at(address).is_some()
            || sink.facts.mapped_service(address).is_some();
        let is_relevant = match mapped.entry {
            MapEntry::Backends(_) => true,
            MapEntry::Missing => is_service,
            MapEntry::UnknownLayout => is_service || has_failed,
        };
        if is_relevant {
            sink.fact(time, Fact::MappedService(mapped));
        }
    }

    /// The same packet at ingress, if it did not match the filter until a BPF program rewrote it.
    /// No probe reported it then, so it is reconstructed and emitted first.
    pub(crate) fn before_rewrite(&mut self, observation: &Observation) -> Option<Observation> {
        let &(link, tuple) = self.arrivals.peek(&observation.context.skb)?;
        self.arrivals.remove(&observation.context.skb);
        arrival::restore_ingress(observation, link, tuple)
    }

    /// XDP in a driver drops a frame before it has an skb, so only the driver's counters show it.
    pub(crate) fn count_xdp_drops(&mut self, time: Time, sink: &mut RecordSink) {
        let has_xdp = |link: &&Link| sink.facts.has_programs_at(Some(link.index), &[Hook::Xdp]);
        let links = sink.facts.links().into_iter().filter(has_xdp);
        let counts: Vec<_> =
            links.map(|link| (link.index, counters::xdp_drops(&link.name))).collect();
        for (link, total) in counts {
            let count = total.map(|total| {
                total.saturating_sub(*self.xdp_baselines.entry(link).or_insert(total))
            });
            sink.fact(time, Fact::XdpDrops(XdpDrops { link, count }));
        }
    }
}

impl Collector for BpfProgramCollector {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        if event.source == EventSource::Arrival {
            let section: ArrivalSection = event.section()?;
            let link = IfIndex::new(section.ifindex as u32)?;
            self.arrivals.insert(event.skb, (link, tuple(section.tuple)));
        }
        None
    }

    fn amend(&mut self, event: &RawEvent, observation: &mut Observation, facts: &Facts) {
        let at = &observation.context;
        let (Point::Drop(dropped), Some(link)) =
            (&at.point, at.link.and_then(|link| facts.link(link)))
        else {
            return;
        };
        let hooks = drops::suspect_hooks(dropped, at, link, self.has_tc_reasons);
        if hooks.is_empty() {
            return;
        }
        let Some(section) = event.section::<DropSection>() else { return };
        self.read_link(link, at.time, FRESH_FOR_DROP);
        let attachments = self.links.get(&link.index);
        let bpf_drop = attachments.and_then(|(_, attachments)| {
            drops::bpf_drop(dropped, hooks, attachments, section.control)
        });
        if let (Some(bpf_drop), Point::Drop(dropped)) = (bpf_drop, &mut observation.context.point) {
            // XDP runs before the kernel sets `skb->skb_iif`.
            if hooks == Hook::XDP {
                observation.context.in_link = Some(link.index);
            }
            let dropped = Arc::make_mut(dropped);
            // A netkit program runs when `skb->dev` is already the pod's device, but the drop is
            // not the pod's.
            (dropped.program, dropped.in_pod) = (Some(Arc::new(bpf_drop)), false);
        }
    }

    fn new_flow(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        let Observation { context, headers, .. } = observation;
        if context.point == Point::Ingress && sink.facts.has_link_programs() {
            self.look_up(headers.tuple.destination(), false, context.time, sink);
        }
    }

    fn explain_drop(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        let Observation { context, headers, .. } = observation;
        if matches!(&context.point, Point::Drop(dropped) if dropped.program.is_some()) {
            self.look_up(headers.tuple.destination(), true, context.time, sink);
        }
    }

    fn packet(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        let at = &observation.context;
        let Some(link) = at.link.and_then(|link| sink.facts.link(link)) else { return };
        let index = link.index;
        // For a drop, `amend` may have just listed the programs again.
        let may_have_changed =
            self.read_link(link, at.time, FRESH_FOR) || matches!(at.point, Point::Drop(_));
        if may_have_changed && let Some((_, attachments)) = self.links.get(&index) {
            sink.fact(at.time, Fact::Programs(index, attachments.programs.clone()));
        }
    }

    fn call(&mut self, call: &Call, sink: &mut RecordSink) {
        if sink.facts.has_socket_programs() {
            let is_denied = matches!(call.state, CallState::Denied(_));
            self.look_up(call.asked().destination(), is_denied, call.time, sink);
        }
    }

    fn tick(&mut self, time: Time, sink: &mut RecordSink) {
        self.links.retain(|&link, _| sink.facts.link(link).is_some());
        if sink.facts.has_link_programs()
            && let Some(start) = self.counter_reads.begin()
        {
            self.count_xdp_drops(time, sink);
            self.counter_reads.end(start);
        }
    }
}
