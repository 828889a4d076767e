//! Gives each observation to its packet and flow.

use std::{collections::VecDeque, net::IpAddr, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use tracer_model::{
    bounded_map::BoundedMap,
    cache::prefetch,
    facts::Facts,
    finding::FlowId,
    net::{Direction, Endpoint, Proto},
    packet::{Fingerprint, Fragment, Transport},
    record::{Call, NatChoice, NatSide, Observation, Point, SamplingEnd, SkbId},
    time::Time,
};

use super::{
    consumed::is_consumed,
    esp,
    numbered::Numbered,
    packet::{FunctionCall, MAX_FUNCTIONS, Packet, PacketId, ProbeHit},
    programs,
    table::{Flow, Table},
    transparent::{LocalEnd, is_sent_transparently},
};

/// A packet is handed on when it has not been seen for this long.
const LINGER: Duration = Duration::from_millis(100);
/// The same inside Open vSwitch, whose daemon takes a while with a packet, and with saying what became of it.
const LINGER_IN_SWITCH: Duration = Duration::from_millis(400);
/// How long a packet can wait in a queue and still be known again. Neighbour discovery gives up in 3 s.
const HOLD: Duration = Duration::from_secs(10);
/// The limit on packets that linger, on those that are held, and on fragmented datagrams.
const MAX_PACKETS: usize = 2048;
/// So many lingering packets are fetched into the processor's cache at once.
const FETCHED_TOGETHER: usize = 8;

/// The time by which every packet is due that was through the node when a change came.
pub(crate) fn before_change(change: Time) -> Time {
    const ON_ITS_WAY: Duration = Duration::from_micros(200);
    change + (LINGER - ON_ITS_WAY)
}

#[derive(Default)]
pub(crate) struct Tracker {
    flows: Table,
    packets: Numbered<PacketId, Box<Packet>>,
    lingering: VecDeque<PacketId>,
    held: VecDeque<(Time, PacketId)>,
    skbs: FxHashMap<SkbId, PacketId>,
    /// The flow of each datagram whose first fragment was seen. The others have no ports.
    fragments: FxHashMap<(IpAddr, IpAddr, u32), (FlowId, bool)>,
    /// The latest flow of each client's UDP socket.
    udp_clients: BoundedMap<Endpoint, FlowId, MAX_PACKETS>,
    /// The same for the clients whose last request IPsec encrypted.
    esp_clients: BoundedMap<Endpoint, FlowId, MAX_PACKETS>,
    /// The calls in buffers whose packets have had no hop yet.
    early_functions: BoundedMap<SkbId, (Fingerprint, Vec<FunctionCall>), MAX_PACKETS>,
    /// Emptied lists of hops, to save allocating one for each packet.
    spare: Vec<Vec<ProbeHit>>,
    last_id: u64,
}

impl Tracker {
    pub(crate) fn flow(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.flows.get(id)
    }

    pub(crate) fn peek(&self, id: FlowId) -> Option<&Flow> {
        self.flows.peek(id)
    }

    pub(crate) fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.flows.iter()
    }

    pub(crate) fn release(&mut self, release: &SamplingEnd) {
        self.flows.release(release.tuple);
    }

    pub(crate) fn forget_idle(&mut self, since: Time) {
        self.flows.forget_idle(since);
    }

    /// A flow that had to make room, and whether it was still active.
    pub(crate) fn evict(&mut self, now: Time) -> Option<(Box<Flow>, bool)> {
        self.flows.evict(now)
    }

    pub(crate) fn observation(
        &mut self,
        observation: &Observation,
        call: Option<Box<Call>>,
        facts: &Facts,
    ) {
        let Observation { context, bytes, headers } = observation;
        let mut hit = ProbeHit::new(context.clone(), *headers);
        if let Point::Function(name) = &hit.at.point {
            return self.function(
                FunctionCall {
                    name: name.clone(),
                    time: hit.at.time,
                    link: hit.at.link,
                    tuple: hit.headers.tuple,
                    hits: 0,
                },
                &hit,
            );
        }
        if is_consumed(&hit)
            || (hit.at.point == Point::Rewritten && !self.take_for_egress(&mut hit))
        {
            return;
        }
        let by_skb = self.skbs.get(&hit.at.skb).and_then(|id| self.packets.get(*id));
        if hit.is_encrypted()
            && let Some(packet) = by_skb
            && let Some(hit) = esp::next_hop(packet, &hit, facts)
        {
            if let Some(flow) = self.flows.peek(packet.flow).filter(|flow| !flow.two_way) {
                self.esp_clients.insert(flow.ends.original.source(), flow.id);
            }
            return self.add_hit(packet.id, hit, facts);
        }
        // Whoever read an ordinary capture has told its packets apart already.
        let is_settled = facts.is_packets_only();
        let by_skb = by_skb.filter(|packet| {
            is_settled || (packet.continues_with(&hit, facts) && packet.still_holds(&hit, facts))
        });
        let (known, (flow, forward)) = match by_skb {
            Some(packet) => (Some(packet.id), (packet.flow, packet.forward)),
            None => {
                let place = self.flow_of(&hit, facts);
                (if is_settled { None } else { self.copy_of(&hit, place, facts) }, place)
            }
        };
        let id = known.unwrap_or_else(|| self.begin(&hit, (flow, forward), facts));
        if facts.has_link_programs() {
            self.note_programs(&mut hit, id, facts);
        }
        let (flow, forward) =
            self.move_translated_reply(id, &hit, facts).unwrap_or((flow, forward));
        self.learn(&hit, flow, forward, facts);
        if let Some(call) = &call
            && let Some(flow) = self.flows.get(flow)
        {
            flow.learn_from_call(call);
        }
        self.skbs.insert(hit.at.skb, id);
        if let Some(packet) = self.packets.get_mut(id) {
            if packet.dns.is_none() {
                packet.dns = hit.headers.dns(bytes).map(Arc::new);
            }
            if call.is_some() {
                packet.call = call;
            }
        }
        self.add_hit(id, hit, facts);
    }

    /// A function's call is kept beside its packet's hops, so that asking for it changes no diagnosis.
    fn function(&mut self, call: FunctionCall, hit: &ProbeHit) {
        let print = hit.headers.fingerprint();
        let packet = self.skbs.get(&hit.at.skb).and_then(|id| self.packets.get_mut(*id));
        match packet {
            Some(packet)
                if packet.first().headers.fingerprint() == print
                    && call.time.since(packet.last_seen()) < LINGER =>
            {
                packet.add_function(call);
            }
            _ => match self.early_functions.get(&hit.at.skb) {
                Some((known, calls)) if *known == print && calls.len() < MAX_FUNCTIONS => {
                    calls.push(call)
                }
                _ => self.early_functions.insert(hit.at.skb, (print, vec![call])),
            },
        }
    }

    /// Makes a packet that egress programs have rewritten the one that leaves. False if it is not known.
    fn take_for_egress(&mut self, hit: &mut ProbeHit) -> bool {
        let packet = self.skbs.get(&hit.at.skb).and_then(|id| self.packets.get_mut(*id));
        let last = packet.and_then(|packet| packet.hits.last_mut());
        let Some(last) = last.filter(|last| last.is_egress() && last.at.link == hit.at.link) else {
            return false;
        };
        if last.headers.fingerprint() != hit.headers.fingerprint() {
            return false;
        }
        (last.at.point, hit.at.point) = (Point::BeforePrograms, Point::Egress);
        true
    }

    fn note_programs(&mut self, hit: &mut ProbeHit, id: PacketId, facts: &Facts) {
        let Some(packet) = self.packets.get(id) else { return };
        let earlier = packet.hits.iter().rfind(|earlier| earlier.at.skb == hit.at.skb);
        let (Some(earlier), Some(flow)) = (earlier, self.flows.get(packet.flow)) else { return };
        hit.work = programs::work_between(earlier, hit, flow, facts).map(Arc::new);
        flow.learn_from_programs(hit, packet.forward);
    }

    /// No probe sees a request that a program has translated and passed to the node's own stack, so its reply has an
    /// unknown tuple until a program translates that back. The packet then moves to the flow that it answers.
    fn move_translated_reply(
        &mut self,
        id: PacketId,
        hit: &ProbeHit,
        facts: &Facts,
    ) -> Option<(FlowId, bool)> {
        let is_by_program = matches!(&hit.work, Some(work) if work.has_rewritten());
        if !is_by_program && !facts.is_packets_only() {
            return None;
        }
        let packet = self.packets.get_mut(id).filter(|packet| !packet.is_resumed())?;
        // An ordinary capture names no programs, but nothing else rewrites what the node has sent between two links.
        let first = packet.hits.first()?;
        let is_rewritten_after_egress =
            first.is_egress() && hit.is_egress() && first.headers.tuple != hit.headers.tuple;
        if !is_by_program && !is_rewritten_after_egress {
            return None;
        }
        let Some((to, forward)) = self.flows.find(hit.headers.tuple) else {
            if facts.is_packets_only() && packet.forward {
                self.flows.get(packet.flow)?.learn_from_rewritten_reply(hit.headers.tuple);
            }
            return None;
        };
        let flow = self.flows.get(to).filter(|flow| flow.id != packet.flow)?;
        if flow.ends.original != hit.headers.tuple.reversed() {
            return None;
        }
        let untranslated = packet.first().headers.tuple;
        flow.learn_from_reply(untranslated);
        flow.add_packet(id, forward);
        let from = std::mem::replace(&mut packet.flow, to);
        packet.forward = forward;

        let is_only_packet = self.flows.peek(from)?.recent[..2] == [id, PacketId::default()];
        if is_only_packet && let Some(removed) = self.flows.remove_new(from) {
            self.flows.add_key(to, untranslated, forward);
            match removed.other_side {
                Some(upstream) => self.flows.pair(to, LocalEnd::Server, upstream),
                None => {
                    self.flows.get(to)?.local_end = removed.local_end.and(Some(LocalEnd::Server))
                }
            }
        }
        Some((to, forward))
    }

    fn add_hit(&mut self, id: PacketId, hit: ProbeHit, facts: &Facts) {
        let Some(packet) = self.packets.get_mut(id) else { return };
        if std::mem::take(&mut packet.held) {
            self.lingering.push_back(id);
        }
        if let Some((print, calls)) = self.early_functions.get(&hit.at.skb) {
            let is_own = |call: &FunctionCall| {
                *print == hit.headers.fingerprint() && hit.at.time.since(call.time) < LINGER
            };
            std::mem::take(calls)
                .into_iter()
                .filter(is_own)
                .for_each(|call| packet.add_function(call));
        }
        packet.is_in_ovs = facts.enters_ovs(&hit.at);
        packet.hits.push(hit);
    }

    pub(crate) fn nat_choice(&mut self, choice: &NatChoice) {
        let Some((id, _)) = self.flows.find(choice.original) else { return };
        let Some(flow) = self.flows.get(id).filter(|flow| flow.ends.original == choice.original)
        else {
            return;
        };
        match choice.side {
            NatSide::Source => flow.snat_ports = choice.ports,
            NatSide::Destination => {
                flow.ends.translated.dst = choice.address;
                flow.ends.translated.dport =
                    choice.ports.map_or(flow.ends.original.dport, |ports| ports.0);
            }
        }
    }

    fn flow_of(&mut self, hit: &ProbeHit, facts: &Facts) -> (FlowId, bool) {
        let tuple = hit.headers.flow();
        let by_entry = || {
            let entry = hit.entry().or(hit.ovs_entry())?;
            if let Some((id, forward)) = self.flows.find(entry.original) {
                return Some((id, forward != entry.is_reply));
            }
            // A flow that has been seen only after its translation is known by that tuple alone.
            let (id, forward) = self.flows.find(entry.reply).filter(|_| entry.confirmed)?;
            let is_untracked = !self.flows.peek(id)?.tracked;
            if is_untracked { Some((id, forward == entry.is_reply)) } else { None }
        };
        let by_fragment = || {
            let key = (tuple.src, tuple.dst, hit.headers.id);
            self.fragments.get(&key).copied().filter(|_| hit.headers.fragment.is_later())
        };
        let found = by_entry().or_else(by_fragment).or_else(|| self.flows.find(tuple));
        found
            .map(|found| self.flows.side_of_proxy(found, hit, facts))
            .filter(|(id, _)| self.flows.get(*id).is_some_and(|flow| !flow.is_superseded_by(hit)))
            .unwrap_or_else(|| self.flow_of_stranger(hit, facts))
    }

    /// A packet that no flow is known for begins one, unless it is a reply from the wrong address.
    fn flow_of_stranger(&mut self, hit: &ProbeHit, facts: &Facts) -> (FlowId, bool) {
        if hit.at.esp.is_some()
            && let Some(&id) = self.esp_clients.peek(&hit.headers.tuple.destination())
            && let Some(flow) = self.flows.get(id)
            && flow.adopt_decrypted(hit)
        {
            return (id, false);
        }
        let Transport::Udp { .. } = hit.headers.transport else {
            return (self.flows.create(hit), true);
        };
        if let Some(&id) = self.udp_clients.peek(&hit.headers.tuple.destination())
            && let Some(flow) = self.flows.get(id).filter(|flow| !flow.progress.is_released)
            && hit.at.time.since(flow.last_seen) < HOLD
            && flow.adopt_reply(hit, facts)
        {
            return (id, false);
        }
        let id = self.flows.create(hit);
        self.udp_clients.insert(hit.headers.tuple.source(), id);
        (id, true)
    }

    /// The packet that this is a copy of. Of several that look the same, the oldest that has not been
    /// here yet.
    fn copy_of(
        &mut self,
        hit: &ProbeHit,
        place: (FlowId, bool),
        facts: &Facts,
    ) -> Option<PacketId> {
        let recent = self.flows.get(place.0)?.recent;
        // Only the same buffer can come in a second time, except at a bridge, a switch or a tunnel.
        let arrives = hit.is_ingress()
            && !facts.link_is(hit.at.link, |kind| kind.is_inner() || kind.is_tunnel());
        let candidates = recent.iter().filter(|_| !arrives).filter_map(|id| self.packets.get(*id));
        candidates
            .filter(|packet| packet.forward == place.1 && packet.continues_with(hit, facts))
            .min_by_key(|packet| (packet.held, packet.has_passed(hit), packet.id.0))
            .map(|packet| packet.id)
    }

    /// Whether a packet is one that has just been here, and that a router has sent back. A sender's own
    /// retransmission starts with the full time to live again.
    fn is_looped(&mut self, hit: &ProbeHit, (flow, forward): (FlowId, bool)) -> bool {
        let Some(flow) = self.flows.get(flow) else { return false };
        let highest = &mut flow.highest_ttl[flow.direction(forward) as usize];
        *highest = hit.headers.ttl.max(*highest);
        if hit.headers.ttl == *highest {
            return false;
        }
        flow.recent.iter().filter_map(|id| self.packets.get(*id)).any(|earlier| {
            let headers = &earlier.first().headers;
            earlier.forward == forward
                && headers.ttl > hit.headers.ttl
                && headers.fingerprint() == hit.headers.fingerprint()
        })
    }

    fn begin(
        &mut self,
        hit: &ProbeHit,
        (flow, forward): (FlowId, bool),
        facts: &Facts,
    ) -> PacketId {
        self.last_id += 1;
        let id = PacketId(self.last_id);
        let hits = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(2));
        let (cursor, is_looped) = (Default::default(), self.is_looped(hit, (flow, forward)));
        self.packets.insert(
            id,
            Box::new(Packet {
                id,
                flow,
                forward,
                hits,
                functions: Vec::new(),
                dns: None,
                call: None,
                shown: false,
                cursor,
                held: false,
                is_in_ovs: false,
                is_looped,
            }),
        );
        self.lingering.push_back(id);
        if let Some(flow) = self.flows.get(flow) {
            flow.add_packet(id, forward);
            if is_sent_transparently(hit, facts) {
                flow.local_end = Some(LocalEnd::that_sends(flow.direction(forward)));
            }
        }
        id
    }

    /// Lets the flow be found by whatever tuples this observation shows.
    fn learn(&mut self, hit: &ProbeHit, id: FlowId, forward: bool, facts: &Facts) {
        let tuple = hit.headers.flow();
        let Some(flow) = self.flows.get(id) else { return };
        flow.last_seen = hit.at.time;
        if forward && tuple.proto == Proto::UDP && hit.exits(facts) {
            flow.exit = hit.at.link;
        }
        flow.was_seen_on_node |= !hit.in_pod();
        flow.learn_from_handshake(hit);
        if hit.at.nat.is_some() {
            flow.nat.clone_from(&hit.at.nat);
        }
        let entry = hit.entry();
        let before = flow.ends.translated;
        if let Some(entry) = entry {
            flow.learn(entry, forward);
        }
        if let Some(entry) = hit.ovs_entry() {
            flow.learn_from_ovs(entry, forward);
        }
        let is_news = flow.ends.translated != before || hit.at.nat.is_some();
        // Until a packet has left, its entry may have the very tuple that another flow holds.
        let tentative = entry.is_some_and(|entry| !entry.confirmed || hit.dropped().is_some())
            || matches!(hit.at.point, Point::Clash);
        let is_free = |flows: &Table, tuple| !tentative || flows.find(tuple).is_none();
        if is_free(&self.flows, tuple) {
            self.flows.add_key(id, tuple, forward);
        }
        if let Some(entry) = entry.filter(|_| is_news) {
            self.flows.add_key(id, entry.original, forward != entry.is_reply);
            if entry.confirmed && is_free(&self.flows, entry.reply) {
                self.flows.add_key(id, entry.reply, forward == entry.is_reply);
            }
        }
        if hit.headers.fragment == Fragment::First {
            if self.fragments.len() >= MAX_PACKETS {
                self.fragments.clear();
            }
            self.fragments.insert((tuple.src, tuple.dst, hit.headers.id), (id, forward));
        }
    }

    /// When the next packet to hand on was last seen. Every packet from before then has been handed on.
    pub(crate) fn next_due(&self) -> Option<Time> {
        self.lingering.iter().find_map(|id| self.packets.get(*id)).map(|it| it.last_seen())
    }

    /// The next packet to hand on, with its direction. With no time, every packet is due.
    pub(crate) fn due(
        &mut self,
        now: Option<Time>,
        facts: &Facts,
    ) -> Option<(Box<Packet>, Direction)> {
        loop {
            let id = *self.lingering.front()?;
            let quiet = |now: Time| match self.packets.get(id) {
                Some(packet) if packet.is_in_ovs => {
                    now.since(packet.last_seen()) >= LINGER_IN_SWITCH
                }
                Some(packet) => now.since(packet.last_seen()) >= LINGER,
                None => true,
            };
            if self.lingering.len() <= MAX_PACKETS && !now.is_none_or(quiet) {
                return None;
            }
            self.lingering.pop_front();
            if id.0.is_multiple_of(FETCHED_TOGETHER as u64) {
                self.prefetch_lingering();
            }
            let Some(mut packet) = self.packets.remove(id) else { continue };
            let Some(flow) = self.flows.get(packet.flow) else {
                self.forget(packet);
                continue;
            };
            let direction = flow.direction(packet.forward);
            esp::complete(&mut packet, direction, flow, facts);
            return Some((packet, direction));
        }
    }

    /// On a busy node, a packet has left the cache by the time that it is due. Fetching several overlaps the waits.
    fn prefetch_lingering(&self) {
        let next = self.lingering.iter().take(FETCHED_TOGETHER + 1);
        let packets = next.filter_map(|id| self.packets.get(*id));
        packets.clone().for_each(|packet| prefetch::<Packet>(packet));
        for packet in packets {
            prefetch(&packet.hits[..]);
            if let Some(flow) = self.flows.peek(packet.flow) {
                prefetch(flow);
            }
        }
    }

    /// Keeps a packet that has been handed on, in case it is seen again.
    pub(crate) fn hold(&mut self, mut packet: Box<Packet>) {
        let now = packet.last_seen();
        packet.held = true;
        self.held.push_back((now, packet.id));
        self.packets.insert(packet.id, packet);
        while let Some(&(since, id)) = self.held.front()
            && (self.held.len() > MAX_PACKETS || now.since(since) > HOLD)
        {
            self.held.pop_front();
            if self.packets.get(id).is_some_and(|packet| packet.held)
                && let Some(packet) = self.packets.remove(id)
            {
                self.forget(packet);
            }
        }
    }

    /// Lets go of a packet that has been handed on.
    pub(crate) fn forget(&mut self, mut packet: Box<Packet>) {
        for hit in &packet.hits {
            if self.skbs.get(&hit.at.skb) == Some(&packet.id) {
                self.skbs.remove(&hit.at.skb);
            }
        }
        packet.hits.clear();
        self.spare.push(packet.hits);
    }
}
