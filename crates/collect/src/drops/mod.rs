//! The packets that the kernel frees as drops, with its reason and the function that did it, and the functions
//! that the user chose to see. Both need the kernel's symbols.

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

/// Each search reads the types of every module.
const MAX_REASON_SEARCHES: usize = 8;
/// For a function whose address the kernel hides.
const UNNAMED: &str = "?";

pub(crate) struct DropCollector {
    reasons: HashMap<u32, String>,
    /// The numbers that have been looked for in the modules.
    searched_reasons: HashSet<u32>,
    /// Read at the first drop, since reading takes longer than the rest of start-up.
    symbols: Option<Symbols>,
    /// The modules that were loaded then.
    modules: Vec<String>,
    module_checks: Throttle,
    /// Of the drops that are yet to come. Another processor's events can lie between the two.
    stacks: BoundedMap<SkbId, Vec<String>, 256>,
}

impl DropCollector {
    pub(crate) fn new(reasons: HashMap<u32, String>) -> Self {
        let module_checks = Throttle::new(100, 50);
        Self {
            reasons,
            searched_reasons: HashSet::new(),
            symbols: None,
            modules: Vec::new(),
            module_checks,
            stacks: BoundedMap::default(),
        }
    }

    fn reason(&mut self, number: u32) -> Option<String> {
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
}

impl Collector for DropCollector {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        match event.source {
            EventSource::Drop => self.dropped(event),
            EventSource::Stack => {
                let stack = self.stack(&event.section()?);
                self.stacks.insert(event.skb, stack);
                Some(Decoded::Nothing)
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

impl DropCollector {
    /// Less the frames of the probe itself.
    fn stack(&mut self, section: &StackSection) -> Vec<String> {
        const TRACING_FRAMES: [&str; 3] = ["bpf_trace_run", "__bpf_trace_", "__traceiter_"];
        let addresses = section.frames.iter().take_while(|&&address| address != 0);
        // A call that never returns may be its function's last instruction.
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
            stack: self.stacks.peek(&event.skb).cloned().unwrap_or_default(),
            ..Dropped::default()
        };
        self.stacks.remove(&event.skb);
        // A qdisc's reason is kept where segmentation keeps an offset, and `tbf` does not set it again for
        // the segments that it cuts. The kernel then passes that offset on as if it were a reason.
        if dropped.freed_in(&["tcf_kfree_skb_list"]) && dropped.engine() != Engine::TrafficControl {
            dropped.reason = Some("QDISC_DROP".to_owned());
        }
        Some(Decoded::Packet(Point::Drop(Arc::new(dropped))))
    }
}
