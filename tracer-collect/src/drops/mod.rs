//! The packets that the kernel frees as drops, with its reason and the function that did it.

mod symbols;

use std::{collections::HashMap, sync::Arc};

use symbols::Symbols;
pub(crate) use symbols::why_hidden;
use tracer_common::{DropSection, Event, Source};
use tracer_model::{
    decision::Engine,
    facts::Facts,
    record::{Dropped, Point},
};

use crate::{
    collector::{Collector, Decoded},
    event::RawEvent,
};

pub(crate) struct Drops {
    reasons: HashMap<u32, String>,
    /// Read at the first drop, since reading takes longer than the rest of start-up.
    symbols: Option<Symbols>,
}

impl Drops {
    pub(crate) fn new(reasons: HashMap<u32, String>) -> Self {
        Self { reasons, symbols: None }
    }
}

impl Collector for Drops {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        if event.source != Source::Drop {
            return None;
        }
        let section: DropSection = event.section()?;
        let function = self.symbols.get_or_insert_with(Symbols::read).name(section.location);
        let mut dropped = Dropped {
            reason: self
                .reasons
                .get(&section.reason)
                .filter(|name| *name != "NOT_SPECIFIED")
                .cloned(),
            function: function.map(str::to_owned),
            in_pod: event.header.flags & Event::IN_POD != 0,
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
