//! The packets that the kernel frees as drops, with its reason and the function that did it.

mod symbols;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use symbols::Symbols;
pub(crate) use symbols::why_hidden;
use tracer_common::{ABSENT, DropSection, Event, Source};
use tracer_model::{
    decision::Engine,
    facts::Facts,
    record::{Dropped, Point},
};

use crate::{
    collector::{Collector, Decoded},
    event::RawEvent,
    probe,
    throttle::Throttle,
};

/// Each search reads the types of every module.
const MAX_SOUGHT: usize = 8;

pub(crate) struct Drops {
    reasons: HashMap<u32, String>,
    /// The numbers that have been looked for in the modules.
    sought: HashSet<u32>,
    /// Read at the first drop, since reading takes longer than the rest of start-up.
    symbols: Option<Symbols>,
    /// The modules that were loaded then.
    modules: Vec<String>,
    module_checks: Throttle,
}

impl Drops {
    pub(crate) fn new(reasons: HashMap<u32, String>) -> Self {
        let module_checks = Throttle::new(100, 50);
        Self { reasons, sought: HashSet::new(), symbols: None, modules: Vec::new(), module_checks }
    }

    fn reason(&mut self, number: u32) -> Option<String> {
        let is_a_subsystems = number >> 16 != 0 && number != ABSENT;
        if is_a_subsystems
            && !self.reasons.contains_key(&number)
            && self.sought.len() < MAX_SOUGHT
            && self.sought.insert(number)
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

impl Collector for Drops {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        if event.source != Source::Drop {
            return None;
        }
        let section: DropSection = event.section()?;
        let mut dropped = Dropped {
            reason: self.reason(section.reason),
            function: self.function(section.location),
            in_pod: event.has(Event::IN_POD),
            table_full: section.table_full != 0,
            ..Dropped::default()
        };
        // A qdisc's reason is kept where segmentation keeps an offset, and `tbf` does not set it again for
        // the segments that it cuts. The kernel then passes that offset on as if it were a reason.
        if dropped.freed_in(&["tcf_kfree_skb_list"]) && dropped.engine() != Engine::TrafficControl {
            dropped.reason = Some("QDISC_DROP".to_owned());
        }
        Some(Decoded::Packet(Point::Drop(Arc::new(dropped))))
    }
}
