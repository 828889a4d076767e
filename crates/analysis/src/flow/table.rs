//! Flows, found by any tuple that they have had.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use tracer_model::{
    decision::Engine,
    facts::Facts,
    finding::FlowId,
    net::{Direction, Endpoint, IfIndex, Proto, Tuple},
    packet::Transport,
    record::{BpfProgram, Call, CtEntry, Esp, Process, SocketHook},
    rule::NatExplanation,
    time::Time,
};

use super::{
    key::Key,
    numbered::Numbered,
    packet::{BpfEffect, PacketId, ProbeHit},
    progress::Progress,
    transparent::LocalEnd,
};

/// Beyond this many, the least recently used flows are forgotten.
const MAX_FLOWS: usize = 20_000;
/// A flow with more tuples than this is found by its first ones.
const MAX_KEYS: usize = 8;
/// A flow that is forgotten this soon after its last packet counts as a loss.
const ACTIVE: Duration = Duration::from_secs(5);
/// Without a handshake to go by, a tuple that is idle for this long starts a new flow.
const IDLE: Duration = Duration::from_secs(60);

/// Who a flow is between, before and after NAT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowEnds {
    /// A request as the client sends it.
    pub original: Tuple,
    /// A request as the server gets it, as far as is known.
    pub translated: Tuple,
    /// What the client's program asked for, if a socket hook translated that before there was a packet.
    pub called: Option<Endpoint>,
}

impl FlowEnds {
    pub fn service(&self) -> Endpoint {
        self.called.unwrap_or(self.original.destination())
    }

    pub fn backend(&self) -> Endpoint {
        self.translated.destination()
    }

    pub fn has_dnat(&self) -> bool {
        self.service() != self.backend()
    }

    /// A packet in this direction as it should leave the node.
    pub fn outgoing(&self, direction: Direction) -> Tuple {
        match direction {
            Direction::Original => self.translated,
            Direction::Reply => self.original.reversed(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct EspExit {
    pub link: Option<IfIndex>,
    pub esp: Esp,
}

#[derive(Debug)]
pub struct Flow {
    pub id: FlowId,
    pub ends: FlowEnds,
    pub first_seen: Time,
    pub last_seen: Time,
    /// The length of the client's latest packet.
    pub last_length: u32,
    /// What the ruleset, as last read, says of its NAT.
    pub nat: Option<Arc<NatExplanation>>,
    /// The ports that SNAT was told to choose from.
    pub snat_ports: Option<(u16, u16)>,
    pub caller: Option<Box<Process>>,
    /// The socket hook that translated or refused its call.
    pub hook: Option<Box<SocketHook>>,
    /// The programs on links that translated its destination.
    pub translation: Option<Arc<BpfEffect>>,
    /// A program on a link has translated its source.
    pub has_program_snat: bool,
    pub progress: Progress,
    /// It has been shown to the user.
    pub shown: bool,
    /// Packets have been seen in both directions.
    pub two_way: bool,
    /// Some packet has been seen other than as a drop inside a pod, where any translation is over.
    pub was_seen_on_node: bool,
    /// Conntrack has said which end is the client.
    pub(super) tracked: bool,
    /// The last link that a datagram of the client's left the node by.
    pub(super) exit: Option<IfIndex>,
    /// Open vSwitch or a program translates it, so netfilter sees only a part of its way.
    is_translated_elsewhere: bool,
    /// How its last packet in each direction left, if IPsec had encrypted that.
    pub(super) esp_exits: Option<Box<[Option<EspExit>; 2]>>,
    /// The end that the node's own stack holds, if its address does not show that.
    pub(super) local_end: Option<LocalEnd>,
    /// The connection on the other side of a transparent proxy, if that has the same tuple.
    pub(super) other_side: Option<FlowId>,
    /// It was first seen by a reply.
    backwards: bool,
    opening_seq: Option<u32>,
    /// It was first seen by an ICMP error. The kernel sends one before it frees the packet that it is about.
    is_begun_by_error: bool,
    /// A SYN-ACK has been seen, whether or not it got through.
    pub has_syn_ack: bool,
    /// The highest time to live that a packet in each direction was first seen with.
    pub(super) highest_ttl: [u8; 2],
    pub(super) recent: [PacketId; 8],
    keys: Vec<Key>,
    queued_at: Time,
}

impl Flow {
    /// The engine that translates the flow's service, and where it would send a new flow today.
    pub(crate) fn offered_backends(&self, facts: &Facts) -> Option<(Engine, Vec<Endpoint>)> {
        if let Some(service) = facts.virtual_service(self.ends.service())
            && self.ends.has_dnat()
        {
            return Some((Engine::Ipvs, service.servers.iter().map(|it| it.address).collect()));
        }
        let offered = self.nat.as_ref()?.offered.as_ref()?.iter();
        let proto = self.ends.original.proto;
        Some((
            Engine::Netfilter,
            offered.map(|to| Endpoint::new(to.ip(), to.port(), proto)).collect(),
        ))
    }

    /// Whether it is known, and not guessed from the ports, which end is the client.
    pub(crate) fn has_known_client(&self) -> bool {
        self.tracked || self.opening_seq.is_some()
    }

    /// Takes a datagram for a reply from the wrong address, if the server's own machine or pod sent it
    /// from the port that was called. A socket that is bound to no address sends from whichever its route
    /// gives.
    pub(super) fn adopt_reply(&mut self, hit: &ProbeHit, facts: &Facts) -> bool {
        let source = hit.headers.tuple.source();
        let sender = if hit.is_ingress() { hit.at.link } else { hit.at.in_link };
        let is_from_server = match sender {
            Some(link) => self.exit == Some(link) && facts.is_pod_link(link),
            None => self.exit.is_none() && facts.is_local(source.address),
        };
        // A request that stays on the node is not seen after its translation.
        let endpoints =
            facts.service_at(self.ends.service()).into_iter().flat_map(|it| &it.endpoints);
        let mut on_node = endpoints.filter(|it| {
            facts.is_local(it.address) && it.ports.iter().any(|it| it.port == source.port)
        });
        let backend = match on_node.next() {
            Some(endpoint) if !self.ends.has_dnat() => {
                Endpoint { address: endpoint.address, ..source }
            }
            _ => self.ends.backend(),
        };
        let is_served_there = sender.is_some() || facts.is_local(backend.address);
        if !is_from_server
            || !is_served_there
            || self.backwards
            || backend.port != source.port
            || backend == source
        {
            return false;
        }
        (self.ends.translated.dst, self.ends.translated.dport) = (backend.address, backend.port);
        self.tracked = true;
        true
    }

    pub(super) fn direction(&self, forward: bool) -> Direction {
        if forward == self.backwards { Direction::Reply } else { Direction::Original }
    }

    /// Whether packets in this direction travel the same way as the one that the flow was first seen by.
    pub(super) fn is_forward(&self, direction: Direction) -> bool {
        self.direction(true) == direction
    }

    pub(super) fn add_packet(&mut self, packet: PacketId, forward: bool) {
        self.recent.rotate_right(1);
        self.recent[0] = packet;
        self.two_way |= !forward;
    }

    /// Learns the flow's two ends from an entry, on a packet that travels `forward` or not.
    pub(super) fn learn(&mut self, entry: &CtEntry, forward: bool) {
        if !self.tracked {
            self.tracked = true;
            self.backwards = forward == entry.is_reply;
            self.ends.original = entry.original;
        }
        if entry.original == self.ends.original
            && (entry.translates() || !self.is_translated_elsewhere)
        {
            self.ends.translated = entry.reply.reversed();
        }
    }

    /// The same for an entry of Open vSwitch's, which may be one of several that translate in turn.
    pub(super) fn learn_from_ovs(&mut self, entry: &CtEntry, forward: bool) {
        let translated = entry.reply.reversed();
        if !self.tracked {
            self.learn(entry, forward);
        } else if translated == self.ends.original {
            self.ends.original = entry.original;
        } else if entry.original == self.ends.translated {
            self.ends.translated = translated;
        } else {
            return;
        }
        self.is_translated_elsewhere = true;
    }

    pub(super) fn learn_from_handshake(&mut self, hit: &ProbeHit) {
        let Transport::Tcp { seq, flags, .. } = hit.headers.transport else { return };
        if flags.opens() && self.opening_seq.is_none() {
            (self.opening_seq, self.first_seen) = (Some(seq), hit.at.time);
        }
        self.has_syn_ack |= flags.syn() && flags.ack();
    }

    pub(super) fn learn_from_call(&mut self, call: &Call) {
        self.caller = call.process.clone().map(Box::new);
        self.hook.clone_from(&call.hook);
        self.ends.called = call.hook.as_ref().map(|hook| hook.called);
    }

    /// Learns of a translation that no entry records. An entry that is made after it holds only the rest.
    pub(super) fn learn_from_programs(&mut self, hit: &ProbeHit, forward: bool) {
        let Some(work) = hit.work.as_ref().filter(|work| work.has_rewritten()) else { return };
        if hit.headers.error().is_some() || hit.headers.fragment.is_later() {
            return;
        }
        if self.direction(forward) == Direction::Reply {
            return self.learn_from_rewritten_reply(hit.headers.tuple);
        }
        (self.tracked, self.is_translated_elsewhere) = (true, true);
        self.ends.translated = hit.headers.tuple;
        self.has_program_snat |= work.has_rewritten_source;
        if work.has_rewritten_destination {
            self.translation = Some(work.clone());
        }
    }

    /// If no request was seen, a reply as programs leave it is all that shows what the client called.
    pub(super) fn learn_from_rewritten_reply(&mut self, reply: Tuple) {
        if self.backwards && !self.two_way && (!self.tracked || self.is_translated_elsewhere) {
            (self.tracked, self.is_translated_elsewhere) = (true, true);
            self.ends.original = reply.reversed();
        }
    }

    /// Learns of a translation that was not seen from a reply, as that was before programs undid it.
    pub(super) fn learn_from_reply(&mut self, reply: Tuple) {
        (self.tracked, self.is_translated_elsewhere) = (true, true);
        self.ends.translated = reply.reversed();
    }

    /// The programs that translated its destination, at a socket hook or on a link.
    pub(crate) fn translators(&self) -> &[BpfProgram] {
        match (&self.translation, &self.hook) {
            (Some(work), _) => &work.programs,
            (None, Some(hook)) if self.ends.has_dnat() => &hook.programs,
            (None, _) => &[],
        }
    }

    /// Takes a decrypted packet for the reply to a request that IPsec encrypted, which hid the backend that
    /// NAT had chosen.
    pub(super) fn adopt_decrypted(&mut self, hit: &ProbeHit) -> bool {
        let source = hit.headers.tuple.source();
        let is_backend = !self.ends.has_dnat() || self.ends.backend() == source;
        if self.two_way || self.backwards || !is_backend {
            return false;
        }
        (self.ends.translated.dst, self.ends.translated.dport) = (source.address, source.port);
        true
    }

    /// Whether this packet has the flow's tuple but begins another.
    pub(super) fn is_superseded_by(&self, hit: &ProbeHit) -> bool {
        match hit.headers.transport {
            Transport::Tcp { .. } if self.is_begun_by_error && self.opening_seq.is_none() => false,
            Transport::Tcp { seq, flags, .. } => flags.opens() && self.opening_seq != Some(seq),
            _ => self.ends.original.proto != Proto::TCP && hit.at.time.since(self.last_seen) > IDLE,
        }
    }
}

/// Whether a flow's first packet comes from the server, going by the packet alone.
fn looks_like_reply(hit: &ProbeHit) -> bool {
    let Tuple { sport, dport, .. } = hit.headers.tuple;
    match hit.headers.transport {
        Transport::Tcp { flags, .. } if flags.syn() => flags.ack(),
        Transport::Tcp { .. } => sport < dport,
        Transport::Udp { .. } => hit.headers.is_dns() && sport < dport,
        Transport::Echo { request, .. } => !request,
        Transport::Error(error) => error.about.is_some(),
        other => other == Transport::SCTP_INIT_ACK,
    }
}

#[derive(Default)]
pub(super) struct Table {
    flows: Numbered<FlowId, Box<Flow>>,
    /// With whether the key itself points forward.
    keys: FxHashMap<Key, (FlowId, bool)>,
    queue: VecDeque<FlowId>,
    last_id: u64,
}

impl Table {
    pub(super) fn get(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.flows.get_mut(id).map(AsMut::as_mut)
    }

    pub(super) fn peek(&self, id: FlowId) -> Option<&Flow> {
        self.flows.get(id).map(AsRef::as_ref)
    }

    /// The flow with this tuple, and whether the tuple points forward.
    pub(super) fn find(&self, tuple: Tuple) -> Option<(FlowId, bool)> {
        let (key, turned) = Key::of(&tuple);
        self.keys.get(&key).map(|&(id, forward)| (id, forward != turned))
    }

    pub(super) fn create(&mut self, hit: &ProbeHit) -> FlowId {
        let direction = if looks_like_reply(hit) { Direction::Reply } else { Direction::Original };
        self.create_in_direction(hit, direction)
    }

    pub(super) fn create_in_direction(&mut self, hit: &ProbeHit, direction: Direction) -> FlowId {
        self.last_id += 1;
        let (id, time, tuple) = (FlowId(self.last_id), hit.at.time, hit.headers.flow());
        let backwards = direction == Direction::Reply;
        let original = if backwards { tuple.reversed() } else { tuple };
        let flow = Flow {
            id,
            ends: FlowEnds { original, translated: original, called: None },
            last_length: 0,
            was_seen_on_node: false,
            first_seen: time,
            last_seen: time,
            nat: None,
            snat_ports: None,
            caller: None,
            hook: None,
            translation: None,
            exit: None,
            progress: Progress::default(),
            shown: false,
            two_way: false,
            tracked: false,
            has_program_snat: false,
            is_translated_elsewhere: false,
            esp_exits: None,
            local_end: None,
            other_side: None,
            backwards,
            opening_seq: match hit.headers.transport {
                Transport::Tcp { seq, flags, .. } if flags.opens() => Some(seq),
                _ => None,
            },
            is_begun_by_error: hit.headers.error().is_some(),
            has_syn_ack: false,
            highest_ttl: [0; 2],
            recent: Default::default(),
            keys: Vec::with_capacity(2),
            // It gets a second chance like any other, or the newest flow would be the first to go.
            queued_at: Time::default(),
        };
        self.flows.insert(id, Box::new(flow));
        self.queue.push_back(id);
        id
    }

    /// Makes the flow the one that is found by this tuple.
    pub(crate) fn add_key(&mut self, id: FlowId, tuple: Tuple, forward: bool) {
        let (key, turned) = Key::of(&tuple);
        if let Some(flow) = self.flows.get_mut(id)
            && !flow.keys.contains(&key)
            && flow.keys.len() < MAX_KEYS
        {
            flow.keys.push(key);
            self.keys.insert(key, (id, forward != turned));
        }
    }

    /// Makes a later packet with any of the flow's tuples begin another flow.
    pub(super) fn release(&mut self, tuple: Tuple) {
        let Some(flow) = self.find(tuple).and_then(|(id, _)| self.flows.get_mut(id)) else {
            return;
        };
        // The probes know flows by their tuples, so they let go of both sides of a proxy at once.
        for id in [Some(flow.id), flow.other_side].into_iter().flatten() {
            let Some(flow) = self.flows.get_mut(id) else { continue };
            flow.progress.is_released = true;
            let keys = std::mem::take(&mut flow.keys);
            self.remove_keys(id, &keys);
        }
    }

    fn remove_keys(&mut self, id: FlowId, keys: &[Key]) {
        for key in keys {
            if matches!(self.keys.get(key), Some((owner, _)) if *owner == id) {
                self.keys.remove(key);
            }
        }
    }

    /// Removes a flow that has just been made, for a packet that turns out to be another's.
    pub(super) fn remove_new(&mut self, id: FlowId) -> Option<Box<Flow>> {
        let flow = self.flows.remove(id)?;
        self.remove_keys(id, &flow.keys);
        self.queue.remove(self.queue.iter().rposition(|queued| *queued == id)?);
        Some(flow)
    }

    /// Removes the flows that have had no packet since this time, and have nothing left to judge.
    pub(super) fn forget_idle(&mut self, since: Time) {
        self.flows.retain(|flow| flow.last_seen >= since || flow.progress.open_exchanges > 0);
        self.keys.retain(|_, (id, _)| self.flows.get(*id).is_some());
        self.queue.retain(|id| self.flows.get(*id).is_some());
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.flows.values().map(AsRef::as_ref)
    }

    /// Removes a flow if there are too many, and says whether it was still active. A flow with an open
    /// exchange stays until that has been judged, and there are fewer of those than flows are kept.
    pub(super) fn evict(&mut self, now: Time) -> Option<(Box<Flow>, bool)> {
        while self.flows.len() > MAX_FLOWS {
            let id = self.queue.pop_front()?;
            let flow = self.flows.get_mut(id)?;
            let was_used = flow.last_seen > flow.queued_at && !flow.progress.closed;
            if was_used || flow.progress.open_exchanges > 0 {
                flow.queued_at = flow.last_seen;
                self.queue.push_back(id);
                continue;
            }
            let flow = self.flows.remove(id)?;
            self.remove_keys(id, &flow.keys);
            let active = now.since(flow.last_seen) < ACTIVE && !flow.progress.closed;
            return Some((flow, active));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::{
        packet::Headers,
        record::{Context, Point, SkbId},
    };

    use super::*;

    #[test]
    fn the_oldest_flow_makes_room_though_all_but_the_newest_were_seen_again() {
        let datagram = [
            0x45, 0, 0, 28, 0, 1, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2, 4, 0, 0, 9, 0, 8,
            0, 0,
        ];
        let at = Context::bare(Time(1), Point::Ingress, SkbId(1));
        let hit = ProbeHit::new(at, Headers::parse(&datagram, None, 0).expect("it is a packet"));
        let mut table = Table::default();
        for _ in 0..MAX_FLOWS {
            let id = table.create(&hit);
            table.get(id).expect("it was just made").last_seen = Time(2);
        }
        table.create(&hit);
        assert_eq!(table.evict(Time(3)).map(|(flow, _)| flow.id), Some(FlowId(1)));
    }
}
