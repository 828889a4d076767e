//! One flow: its tuples before and after NAT, and how they are learnt from its packets.

use std::{sync::Arc, time::Duration};

use tracer_model::{
    decision::Engine,
    facts::Facts,
    finding::FlowId,
    net::{Direction, Endpoint, IfIndex, Mac, Proto, Tuple},
    packet::{Transport, Tunnel},
    record::{BpfProgram, Call, CtEntry, Esp, Process, SocketHook},
    rule::NatExplanation,
    time::Time,
};

use super::{
    key::TupleKey,
    packet::{BpfEffect, PacketId, ProbeHit},
    progress::FlowProgress,
};

/// Without a handshake to go by, a tuple that is idle for this long starts a new flow.
const IDLE: Duration = Duration::from_secs(60);

/// A flow's tuple before and after NAT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowEnds {
    /// A request as the client sends it: conntrack's original tuple.
    pub original: Tuple,
    /// A request as the server gets it, as far as is known: conntrack's reply tuple, reversed.
    pub translated: Tuple,
    /// The address given to `connect()` or `sendmsg()`, if a cgroup BPF program changed it before there was a
    /// packet.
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

/// The interface and the ESP header with which an encrypted packet left.
#[derive(Clone, Copy, Debug)]
pub(super) struct EspExit {
    pub link: Option<IfIndex>,
    pub esp: Esp,
}

/// How a flow's first request came to the node. One that the node itself sent has no interface.
#[derive(Debug)]
pub(crate) struct FlowEntry {
    pub link: Option<IfIndex>,
    pub mac: Option<Mac>,
    pub tunnel: Option<Box<Tunnel>>,
}

/// The application's call that a sidecar makes this one for.
#[derive(Debug)]
pub struct ProxiedCall {
    pub(crate) flow: FlowId,
    pub process: Option<Process>,
    pub called: Endpoint,
    /// From the application's `connect()` to the sidecar's.
    pub after: Duration,
}

#[derive(Debug)]
pub struct Flow {
    pub id: FlowId,
    pub ends: FlowEnds,
    pub(crate) entry: Option<FlowEntry>,
    pub first_seen: Time,
    pub last_seen: Time,
    /// The length of the client's latest packet.
    pub last_length: u32,
    /// What the ruleset, as last read, says of its NAT.
    pub nat: Option<Arc<NatExplanation>>,
    /// The ports that SNAT was told to choose from.
    pub snat_ports: Option<(u16, u16)>,
    pub caller: Option<Box<Process>>,
    pub proxied: Option<Box<ProxiedCall>>,
    /// The cgroup BPF programs that translated or refused its `connect()`.
    pub hook: Option<Box<SocketHook>>,
    /// The BPF programs on interfaces that translated its destination.
    pub translation: Option<Arc<BpfEffect>>,
    /// A BPF program on an interface has translated its source.
    pub has_program_snat: bool,
    pub progress: FlowProgress,
    /// It has been shown to the user.
    pub shown: bool,
    /// Packets have been seen in both directions.
    pub two_way: bool,
    /// Some packet has been seen other than as a drop inside a pod, where any translation is over.
    pub was_seen_on_node: bool,
    /// A conntrack entry or a translation has shown which end is the client.
    pub(super) has_known_ends: bool,
    /// The last interface that a datagram of the client's left the node by.
    pub(super) exit: Option<IfIndex>,
    /// Open vSwitch or a BPF program translates it, so netfilter's entry covers only a part of its path.
    is_translated_elsewhere: bool,
    /// How its last packet in each direction left, if IPsec had encrypted that.
    pub(super) esp_exits: Option<Box<[Option<EspExit>; 2]>>,
    /// The direction in which a local `IP_TRANSPARENT` socket sends, under an address that is not the node's.
    pub(super) sent_by_node: Option<Direction>,
    /// The connection on the other side of a transparent proxy, if that has the same tuple.
    pub(super) other_side: Option<FlowId>,
    /// Its first packet that was seen was a reply, so `forward` means from the server to the client.
    first_seen_in_reply: bool,
    /// The sequence number of its SYN, which tells a retransmitted SYN from a new connection on the same ports.
    opening_seq: Option<u32>,
    /// Its first packet that was seen was an ICMP error. The kernel sends one before it frees the packet that it
    /// quotes.
    is_begun_by_error: bool,
    /// A SYN-ACK has been seen, whether or not it got through.
    pub has_syn_ack: bool,
    /// The highest TTL that a packet in each direction was first seen with.
    pub(super) highest_ttl: [u8; 2],
    /// Its latest packets, newest first, among which a clone's original is sought.
    pub(super) recent: [PacketId; 8],
    pub(super) keys: Vec<TupleKey>,
    /// Its `last_seen` when eviction last passed it over.
    pub(super) queued_at: Time,
}

impl Flow {
    /// `hit` is the first of the flow, and travels in `direction`.
    pub(super) fn new(id: FlowId, hit: &ProbeHit, direction: Direction) -> Self {
        let (time, tuple) = (hit.at.time, hit.headers.flow());
        let first_seen_in_reply = direction == Direction::Reply;
        let original = if first_seen_in_reply { tuple.reversed() } else { tuple };
        Self {
            id,
            ends: FlowEnds { original, translated: original, called: None },
            entry: None,
            last_length: 0,
            was_seen_on_node: false,
            first_seen: time,
            last_seen: time,
            nat: None,
            snat_ports: None,
            caller: None,
            proxied: None,
            hook: None,
            translation: None,
            exit: None,
            progress: FlowProgress::default(),
            shown: false,
            two_way: false,
            has_known_ends: false,
            has_program_snat: false,
            is_translated_elsewhere: false,
            esp_exits: None,
            sent_by_node: None,
            other_side: None,
            first_seen_in_reply,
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
        }
    }

    /// The engine that translates the flow's service, and where it would send a new flow today.
    pub(crate) fn offered_backends(&self, facts: &Facts) -> Option<(Engine, Vec<Endpoint>)> {
        if let Some(service) = facts.virtual_service(self.ends.service())
            && self.ends.has_dnat()
        {
            return Some((Engine::Ipvs, service.servers.iter().map(|it| it.address).collect()));
        }
        let offered = self.nat.as_ref()?.offered.as_ref()?.iter();
        let proto = self.ends.original.proto;
        let backends = offered.map(|to| Endpoint::new(to.ip(), to.port(), proto));
        Some((Engine::Netfilter, backends.collect()))
    }

    /// The flow whose number it is shown under: its own earlier crossing of the node, or the call that a sidecar makes it for.
    pub(crate) fn continues(&self) -> Option<FlowId> {
        self.progress.first_crossing().or(self.proxied.as_ref().map(|it| it.flow))
    }

    /// Whether it is known, and not guessed from the ports, which end is the client.
    pub(crate) fn has_known_client(&self) -> bool {
        self.has_known_ends || self.opening_seq.is_some()
    }

    /// Takes a UDP datagram as this flow's reply from the wrong address, if the server's own pod or node sent it
    /// from the port that was called. A socket that is bound to the wildcard address sends from whichever address
    /// its route gives, and conntrack does not match such a reply.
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
        let differs_only_in_address = backend.port == source.port && backend != source;
        if self.first_seen_in_reply
            || !(is_from_server && is_served_there && differs_only_in_address)
        {
            return false;
        }
        (self.ends.translated.dst, self.ends.translated.dport) = (backend.address, backend.port);
        self.has_known_ends = true;
        true
    }

    pub(super) fn direction(&self, forward: bool) -> Direction {
        if forward == self.first_seen_in_reply { Direction::Reply } else { Direction::Original }
    }

    /// Whether the first packet that was seen of the flow had this direction.
    pub(super) fn is_forward(&self, direction: Direction) -> bool {
        self.direction(true) == direction
    }

    pub(super) fn add_packet(&mut self, packet: PacketId, forward: bool) {
        self.recent.rotate_right(1);
        self.recent[0] = packet;
        self.two_way |= !forward;
    }

    /// Takes the flow's ends from a conntrack entry's original and reply tuples. `forward` is that of the entry's
    /// packet.
    pub(super) fn learn_from_conntrack(&mut self, entry: &CtEntry, forward: bool) {
        if !self.has_known_ends {
            self.has_known_ends = true;
            self.first_seen_in_reply = forward == entry.is_reply;
            self.ends.original = entry.original;
        }
        if entry.original == self.ends.original
            && (entry.translates() || !self.is_translated_elsewhere)
        {
            self.ends.translated = entry.reply.reversed();
        }
    }

    /// The same for an entry that Open vSwitch made. A packet can pass several conntrack zones there, each of which
    /// translates the result of the one before.
    pub(super) fn learn_from_ovs(&mut self, entry: &CtEntry, forward: bool) {
        let translated = entry.reply.reversed();
        if !self.has_known_ends {
            self.learn_from_conntrack(entry, forward);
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

    /// Learns of NAT by a BPF program, which no conntrack entry records. An entry that is made afterwards has the
    /// translated tuple as its original.
    pub(super) fn learn_from_programs(&mut self, hit: &ProbeHit, forward: bool) {
        let Some(effect) = hit.work.as_ref().filter(|effect| effect.has_rewritten()) else {
            return;
        };
        if hit.headers.error().is_some() || hit.headers.fragment.is_later() {
            return;
        }
        if self.direction(forward) == Direction::Reply {
            return self.learn_service_from_reply(hit.headers.tuple);
        }
        (self.has_known_ends, self.is_translated_elsewhere) = (true, true);
        self.ends.translated = hit.headers.tuple;
        self.has_program_snat |= effect.has_rewritten_source;
        if effect.has_rewritten_destination {
            self.translation = Some(effect.clone());
        }
    }

    /// `reply` is the tuple after BPF programs have undone their NAT. If no request was seen, nothing else shows
    /// what the client called.
    pub(super) fn learn_service_from_reply(&mut self, reply: Tuple) {
        let has_only_replies = self.first_seen_in_reply && !self.two_way;
        let has_ends_from_netfilter = self.has_known_ends && !self.is_translated_elsewhere;
        if has_only_replies && !has_ends_from_netfilter {
            (self.has_known_ends, self.is_translated_elsewhere) = (true, true);
            self.ends.original = reply.reversed();
        }
    }

    /// `reply` is the tuple before BPF programs have undone their NAT. It shows a translation that no probe saw.
    pub(super) fn learn_backend_from_reply(&mut self, reply: Tuple) {
        (self.has_known_ends, self.is_translated_elsewhere) = (true, true);
        self.ends.translated = reply.reversed();
    }

    /// The programs that translated its destination, at a cgroup BPF program or on an interface.
    pub(crate) fn translators(&self) -> &[BpfProgram] {
        match (&self.translation, &self.hook) {
            (Some(effect), _) => &effect.programs,
            (None, Some(hook)) if self.ends.has_dnat() => &hook.programs,
            (None, _) => &[],
        }
    }

    /// Takes a decrypted packet as this flow's reply. The request was encrypted right after DNAT, so no probe saw
    /// which backend it went to.
    pub(super) fn adopt_decrypted(&mut self, hit: &ProbeHit) -> bool {
        let source = hit.headers.tuple.source();
        let is_backend = !self.ends.has_dnat() || self.ends.backend() == source;
        if self.two_way || self.first_seen_in_reply || !is_backend {
            return false;
        }
        (self.ends.translated.dst, self.ends.translated.dport) = (source.address, source.port);
        true
    }

    /// Whether this packet reuses the flow's tuple for a new flow: by a SYN with another sequence number or,
    /// outside TCP, after a long silence.
    pub(super) fn is_superseded_by(&self, hit: &ProbeHit) -> bool {
        match hit.headers.transport {
            Transport::Tcp { .. } if self.is_begun_by_error && self.opening_seq.is_none() => false,
            Transport::Tcp { seq, flags, .. } => flags.opens() && self.opening_seq != Some(seq),
            _ => self.ends.original.proto != Proto::TCP && hit.at.time.since(self.last_seen) > IDLE,
        }
    }
}
