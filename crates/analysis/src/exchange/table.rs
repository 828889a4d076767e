//! The open exchanges of one node.

use std::{collections::BTreeMap, ops::RangeInclusive};

use rustc_hash::FxHashSet;
use tracer_model::{decision::Engine, finding::FlowId, net::Direction};

use super::state::{Exchange, RequestKind};
use crate::{
    flow::{Flow, FlowEnds, Hop},
    ids::{ExchangeClass, ExchangeId},
};

/// With this many open, further requests are counted and not judged. It is less than the number of flows
/// that are kept, so a flow with an open exchange never has to make room.
const MAX_OPEN: usize = 16_384;
/// With this many open, waits are cut short to make room.
const CROWDED: usize = 12_288;

/// Tells a flow's exchanges apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Slot {
    Handshake,
    Query(u16),
    Ping(u16),
    Stream(Direction),
    Response,
    /// Drops by different engines are different exchanges, however close together they come.
    Single(Direction, Option<Engine>),
    Duplicate,
}

/// How an exchange ended, other than in certain harm.
pub(crate) enum ExchangeEvent {
    /// Traffic that needed no exchange got through, in a packet of this `length`.
    Worked { class: ExchangeClass, length: u32 },
    /// It was answered, by the packet in hand.
    Answered(Box<Exchange>),
    /// There is nothing more to say of an exchange that a warning was given for.
    Abandoned(ExchangeId),
    /// There was no room to open it.
    Unjudged,
    /// A rule dropped a multicast or broadcast packet, which nobody waits for.
    MulticastDrop(Box<Exchange>),
}

#[derive(Default)]
pub(crate) struct Exchanges {
    pub(super) open: BTreeMap<(FlowId, Slot), Box<Exchange>>,
    last_id: u64,
}

/// The keys of all of a flow's exchanges.
pub(super) fn slots_of(flow: FlowId) -> RangeInclusive<(FlowId, Slot)> {
    (flow, Slot::Handshake)..=(flow, Slot::Duplicate)
}

impl Exchanges {
    pub(crate) fn is_crowded(&self) -> bool {
        self.open.len() >= CROWDED
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Exchange> {
        self.open.values().map(AsRef::as_ref)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (FlowId, &mut Exchange)> {
        self.open.iter_mut().map(|((flow, _), exchange)| (*flow, &mut **exchange))
    }

    /// Marks the requests on idle connections whose server leaves a new connection unanswered too. A firewall or
    /// NAT that has only timed out the idle connection would still pass a new one.
    pub(crate) fn note_silent_peers(&mut self) {
        if !self.iter().any(|it| it.pause.is_some() && !it.is_peer_silent) {
            return;
        }
        let is_silent = |it: &&Exchange| it.request == RequestKind::Handshake && it.repeats > 0;
        let silent: FxHashSet<_> =
            self.iter().filter(is_silent).map(|it| it.ends.backend()).collect();
        for exchange in self.open.values_mut().filter(|it| it.pause.is_some()) {
            exchange.is_peer_silent |= silent.contains(&exchange.ends.backend());
        }
    }

    /// Keeps the exchanges for which `keep` is true. The caller takes the others off their flows' counts.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(FlowId, &mut Exchange) -> bool) {
        self.open.retain(|(flow, _), exchange| keep(*flow, exchange));
    }

    pub(super) fn get(&mut self, flow: &Flow, slot: Slot) -> Option<&mut Exchange> {
        if flow.progress.open_exchanges == 0 {
            return None;
        }
        self.open.get_mut(&(flow.id, slot)).map(AsMut::as_mut)
    }

    /// A new exchange that is not in the table.
    pub(super) fn make(
        &mut self,
        request: RequestKind,
        ends: FlowEnds,
        sent: &Hop,
    ) -> Box<Exchange> {
        self.last_id += 1;
        Box::new(Exchange {
            id: ExchangeId(self.last_id),
            request,
            ends,
            opened: sent.time,
            first_sent: sent.time,
            repeats: 0,
            sendings_since_drop: 0,
            has_looped: false,
            sent: sent.clone(),
            symptoms: None,
            question: None,
            other_answer: None,
            is_peer_silent: false,
            may_lack_drop: false,
            pause: None,
            queue: None,
            attempt: None,
            warning: None,
            before_change: None,
        })
    }

    /// Puts an exchange in a free slot. False if there is no room.
    pub(super) fn insert(&mut self, flow: &mut Flow, slot: Slot, exchange: Box<Exchange>) -> bool {
        if self.open.len() >= MAX_OPEN {
            return false;
        }
        flow.progress.open_exchanges += 1;
        self.open.insert((flow.id, slot), exchange);
        true
    }

    pub(super) fn remove(&mut self, flow: &mut Flow, slot: Slot) -> Option<Box<Exchange>> {
        if flow.progress.open_exchanges == 0 {
            return None;
        }
        let exchange = self.open.remove(&(flow.id, slot))?;
        flow.progress.open_exchanges -= 1;
        Some(exchange)
    }
}
