//! Decodes the events of the `kfree_skb` tracepoint, which fires when the kernel drops a packet.
//!
//! The tracepoint gives the address of the code that freed the skb and, on newer kernels, an
//! `enum skb_drop_reason`. The enum's numbers differ between kernels, so their names come from BTF.
//! Addresses are resolved through `/proc/kallsyms`. Stack traces and the hits of `--probe` are
//! decoded here too, since they need the same symbols.

mod symbols;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use symbols::Symbols;
pub(crate) use symbols::why_addresses_are_hidden;
use tracer_common::{ABSENT, DropSection, EventHeader, EventSource, FunctionSection, StackSection};
use tracer_model::{
    bounded_map::BoundedMap,
    decision::Engine,
    facts::Facts,
    record::{Dropped, Point, SkbId},
};

use crate::{
    collector::{Collector, Decoded},
    event::RawEvent,
    probe,
    throttle::Throttle,
};

/// Limits the searches for unknown drop reasons, since each reads the BTF of every module.
const MAX_REASON_SEARCHES: usize = 8;
/// For a function whose address the kernel hides.
const UNNAMED: &str = "?";

#[derive(Default)]
pub(crate) struct DropCollector {
    /// The name of each drop reason, without `SKB_DROP_REASON_`.
    reasons: HashMap<u32, String>,
    /// The unknown reasons that the modules' BTF has been searched for.
    searched_reasons: HashSet<u32>,
    /// Read at the first drop, since reading takes longer than the rest of start-up.
    symbols: Option<Symbols>,
    /// The modules that were loaded when `symbols` was read. A change invalidates it.
    modules: Vec<String>,
    module_checks: Throttle<100, 50>,
    /// A drop's stack trace is a separate event that comes first. Events from other CPUs can lie
    /// between the two, so stacks wait here for their drops.
    stacks: BoundedMap<SkbId, Vec<String>, 256>,
}

impl DropCollector {
    pub(crate) fn new(reasons: HashMap<u32, String>) -> Self {
        Self { reasons, ..Self::default() }
    }

    fn reason(&mut self, number: u32) -> Option<String> {
        // The bits from `SKB_DROP_REASON_SUBSYS_SHIFT` up name a subsystem, such as Open vSwitch.
        // Its reasons are in its module's BTF, and the module may have been loaded since start-up.
        let has_subsystem = number >> 16 != 0 && number != ABSENT;
        if has_subsystem
            && !self.reasons.contains_key(&number)
            && self.searched_reasons.len() < MAX_REASON_SEARCHES
            && self.searched_reasons.insert(number)
        {
            self.reasons.extend(probe::module_drop_reasons());
        }
        self.reasons.get(&number).filter(|name| *name != "NOT_SPECIFIED").cloned()
    }

    fn function(&mut self, address: u64) -> Option<String> {
        if let Some(modules) = self.module_checks.run(probe::loaded_modules)
            && modules != self.modules
        {
            (self.modules, self.symbols) = (modules, None);
        }
        self.symbols.get_or_insert_with(Symbols::read).name(address).map(str::to_owned)
    }

    /// The function names of a stack trace, without the frames of the tracepoint and the BPF
    /// program.
    fn stack(&mut self, section: &StackSection) -> Vec<String> {
        const TRACING_FRAMES: [&str; 3] = ["bpf_trace_run", "__bpf_trace_", "__traceiter_"];
        let addresses = section.frames.iter().take_while(|&&address| address != 0);
        // These are return addresses. If a call is its function's last instruction, the return
        // address lies in the next function, so the byte before it is looked up.
        let mut names: Vec<_> = addresses
            .map(|address| self.function(address - 1).unwrap_or(UNNAMED.to_owned()))
            .collect();
        let last_tracing_frame =
            names.iter().rposition(|name| TRACING_FRAMES.iter().any(|it| name.starts_with(it)));
        names.split_off(last_tracing_frame.map_or(0, |last| last + 1))
    }

    fn dropped(&mut self, event: &RawEvent) -> Option<Decoded> {
        let section: DropSection = event.section()?;
        let mut dropped = Dropped {
            reason: self.reason(section.reason),
            function: self.function(section.location),
            in_pod: event.has(EventHeader::IN_POD),
            table_full: section.table_full != 0,
            stack: self.stacks.remove(&event.skb).unwrap_or_default(),
            ..Dropped::default()
        };
        // A qdisc's drop reason is stored in `skb->cb`, where segmentation keeps an offset. `tbf`
        // does not reset it in the segments that it makes of a GSO packet, so the kernel reports
        // that offset as if it were a reason.
        if dropped.freed_in(&["tcf_kfree_skb_list"]) && dropped.engine() != Engine::TrafficControl {
            dropped.reason = Some("QDISC_DROP".to_owned());
        }
        Some(Decoded::Packet(Point::Drop(Arc::new(dropped))))
    }
}

impl Collector for DropCollector {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        match event.source {
            EventSource::Drop => self.dropped(event),
            EventSource::Stack => {
                let stack = self.stack(&event.section()?);
                self.stacks.insert(event.skb, stack);
                None
            }
            EventSource::Function => {
                let FunctionSection { address } = event.section()?;
                let name = self.function(address).unwrap_or(UNNAMED.to_owned());
                Some(Decoded::Packet(Point::Function(name.into())))
            }
            _ => None,
        }
    }
}
