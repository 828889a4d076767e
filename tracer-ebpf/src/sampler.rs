//! For `viptrace watch`: looks at every packet for a reason to follow its flow, and counts the rest.
//!
//! A packet is examined once, where it enters the node. There are two kinds of reason. A flow shows a sign of
//! harm itself: it is dropped, or a segment is sent again. Or it is a new call, and its destination has an
//! allowance left. That allowance is small, so that a destination that is seldom called is followed whole, and a
//! busy one only by a sample. It grows for a while when the destination becomes suspect: it resets a connection,
//! answers a query with an error, or leaves a call or a request unanswered. Those signs come too late for the
//! flow that shows them, so it is the calls after it that show the cause.
//!
//! Calls to a loopback address are passed over, at `connect()`, on `lo` and at a drop alike. They stay between two
//! programs of one namespace, such as the kubelet and the runtime's streaming server, which end their connections
//! with resets in the ordinary course of things.
//!
//! A sign costs no more than some events, and is no finding. So every table here may lose an entry to a
//! collision, and every race is tolerated.

use aya_ebpf::{macros::map, maps::Array};
use network_types::ip::IpProto;
use tracer_common::{Address, Prefilter, Tuple};

use crate::{
    budget::{SECOND, TokenBucket, Trigger},
    follow::now,
    maps::{counters, prefilter},
    parse::{PacketBytes, Parsed, TCP, UDP},
    relaxed::Relaxed,
};

const ICMP: u8 = IpProto::Icmp as u8;
const ICMP6: u8 = IpProto::Ipv6Icmp as u8;
const SCTP: u8 = IpProto::Sctp as u8;
const DNS_PORT: u16 = 53u16.to_be();
/// The last four bytes of `::1`.
const LOOPBACK6: u32 = 1u32.to_be();

const FIN: u8 = 1;
const SYN: u8 = 1 << 1;
const RST: u8 = 1 << 2;
const ACK: u8 = 1 << 4;

/// The time between two followed calls of a destination, of one that is suspect, and between two flows that are
/// followed for a sign of their own.
const SAMPLE_EVERY: u64 = 2 * SECOND;
const SUSPECT_EVERY: u64 = SECOND / 5;
const SYMPTOM_EVERY: u64 = SECOND / 4;
const SUSPECT_FOR: u64 = 30 * SECOND;
/// A call that has had no answer for this long is a sign, and so is a client that leaves after this many
/// milliseconds without a byte back.
const REPLY_TIMEOUT: u64 = SECOND / 2;
const GIVEN_UP_MS: u32 = 1500;
/// More calls than this are never on their way from one `connect()` each to the node.
const MAX_SAMPLED_CONNECTS: u32 = 16;
const UDP_CALLS: u32 = 64;

/// One direction of a flow, on the link that it enters by.
#[repr(C)]
struct SenderState {
    tag: Relaxed<u32>,
    /// Just past the highest sequence number seen.
    next: Relaxed<u32>,
    /// What the sender had acknowledged when it last began to send data, and when that was, or 0.
    acknowledged: Relaxed<u32>,
    sent_at: Relaxed<u32>,
}

/// An address and port that has been called.
#[repr(C)]
struct Destination {
    tag: Relaxed<u32>,
    /// The one call whose answer is waited for, or 0. It stands in for all the others.
    awaited: Relaxed<u32>,
    awaited_since: Relaxed<u64>,
    suspect_until: Relaxed<u64>,
    calls: TokenBucket,
    symptoms: TokenBucket,
}

/// The calls from one address to one destination that were chosen at `connect()`, and have yet to be seen.
#[repr(C)]
struct SampledConnects {
    tag: Relaxed<u32>,
    count: Relaxed<u32>,
}

#[repr(C)]
struct SamplerTables {
    senders: [SenderState; 1 << 14],
    destinations: [Destination; 1 << 13],
    connects: [SampledConnects; 1 << 10],
    /// The sockets of the chosen calls, until their handshakes end.
    sockets: [Relaxed<u64>; 1 << 10],
    /// How many more UDP calls are looked at before they have a packet.
    udp_calls: Relaxed<u32>,
}

#[map]
static SAMPLER: Array<SamplerTables> = Array::with_max_entries(1, 0);

/// An address's last four bytes, and a port.
#[derive(Clone, Copy)]
struct AddressPort(u32, u16);

impl AddressPort {
    #[inline(always)]
    fn hash(self) -> u32 {
        (self.0.wrapping_mul(0x9e37_79b1) ^ u32::from(self.1)).wrapping_mul(0x85eb_ca6b)
    }

    #[inline(always)]
    fn destination_of(tuple: &Tuple) -> Self {
        Self(tuple.dst.last_word(), tuple.dport)
    }
}

impl SamplerTables {
    #[inline(always)]
    fn destination(&self, hash: u32) -> &Destination {
        &self.destinations[(hash >> 19) as usize]
    }

    /// `None` if nobody is known to have called it.
    #[inline(always)]
    fn known_destination(&self, end: AddressPort) -> Option<&Destination> {
        Some(self.destination(end.hash())).filter(|it| it.tag.get() == end.hash())
    }

    #[inline(always)]
    fn connects(&self, caller: u32, called: AddressPort) -> (&SampledConnects, u32) {
        let tag = (called.hash() ^ caller).wrapping_mul(0xc2b2_ae35);
        (&self.connects[(tag >> 22) as usize], tag)
    }

    #[inline(always)]
    fn socket(&self, socket: u64) -> &Relaxed<u64> {
        &self.sockets[(socket.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize]
    }
}

impl Destination {
    #[inline(always)]
    fn mark_suspect(&self, time: u64) {
        if time > self.suspect_until.get() {
            self.calls.refill();
        }
        self.suspect_until.set(time + SUSPECT_FOR);
    }

    #[inline(always)]
    fn call_interval(&self, time: u64) -> u64 {
        if time < self.suspect_until.get() { SUSPECT_EVERY } else { SAMPLE_EVERY }
    }

    #[inline(always)]
    fn sample_call(&self, time: u64) -> Trigger {
        let interval = self.call_interval(time);
        if !self.calls.take(time, interval) {
            Trigger::None
        } else if interval == SUSPECT_EVERY {
            Trigger::Suspect
        } else if self.calls.allows(time, interval) {
            Trigger::RareDestination
        } else {
            Trigger::Sample
        }
    }
}

/// Where a packet is.
#[derive(Clone, Copy)]
pub(crate) struct SamplingPoint {
    pub ifindex: u32,
    /// It comes in by this link, or the node itself sends it.
    pub is_entering: bool,
}

/// A packet's bytes, from its IP header on, as words in the order that they lie in.
pub(crate) trait HeaderWords {
    fn word(&self, offset: usize) -> Option<u32>;
}

/// What is the same in both IP versions.
struct IpFields {
    src: u32,
    dst: u32,
    proto: u8,
    /// What follows the IP header, in bytes.
    length: u32,
}

/// A packet with IP options or extension headers, and a fragment, give a reason only by being dropped.
///
/// A call to a loopback address has one as its source too. A packet that `REDIRECT` has sent to the loopback keeps
/// its source, and is examined: its caller asked for another address.
#[inline(always)]
pub(crate) fn examine(words: &impl HeaderWords, point: SamplingPoint) -> Option<Trigger> {
    let (prefilter, tables) = (prefilter(), SAMPLER.get(0)?);
    if Prefilter::get(&prefilter.bridges, point.ifindex as u16) {
        return None;
    }
    let first = words.word(0)?;
    let second = words.word(4)?;
    if first as u8 == 0x45 {
        let is_fragment = (second >> 16) as u16 & 0x3fffu16.to_be() != 0;
        let packet = IpFields {
            src: words.word(12)?,
            dst: words.word(16)?,
            proto: (words.word(8)? >> 8) as u8,
            length: u32::from(u16::from_be((first >> 16) as u16)).saturating_sub(20),
        };
        let is_local =
            Address::v4(packet.src).is_loopback() && Address::v4(packet.dst).is_loopback();
        if is_fragment || is_local {
            return None;
        }
        transport::<20>(words, &packet, point, prefilter, tables)
    } else if first as u8 >> 4 == 6 {
        let packet = IpFields {
            src: words.word(20)?,
            dst: words.word(36)?,
            proto: (second >> 16) as u8,
            length: u16::from_be(second as u16).into(),
        };
        if packet.src == LOOPBACK6 && packet.dst == LOOPBACK6 && has_zero_prefix(words)? {
            return None;
        }
        transport::<40>(words, &packet, point, prefilter, tables)
    } else {
        None
    }
}

/// Whether the first twelve bytes of an IPv6 packet's destination are zero.
#[inline(always)]
fn has_zero_prefix(words: &impl HeaderWords) -> Option<bool> {
    Some(words.word(24)? | words.word(28)? | words.word(32)? == 0)
}

#[inline(always)]
fn transport<const AT: usize>(
    words: &impl HeaderWords,
    packet: &IpFields,
    point: SamplingPoint,
    prefilter: &Prefilter,
    tables: &SamplerTables,
) -> Option<Trigger> {
    let ports = words.word(AT)?;
    let (from, to) =
        (AddressPort(packet.src, ports as u16), AddressPort(packet.dst, (ports >> 16) as u16));
    // The packet inside is examined on the tunnel's own link.
    if packet.proto == UDP && Prefilter::get(&prefilter.tunnel_ports, to.1) {
        return None;
    }
    if point.is_entering {
        counters()?.packets.add(1);
    }
    match packet.proto {
        TCP => {
            let control = words.word(AT + 12)?;
            let segment = TcpSegment {
                flags: (control >> 8) as u8,
                payload: packet.length.saturating_sub((control >> 4 & 0xf) * 4),
                seq: u32::from_be(words.word(AT + 4)?),
                ack: words.word(AT + 8)?,
            };
            tcp(tables, (from, to), &segment, point)
        }
        UDP if from.1 == DNS_PORT || to.1 == DNS_PORT => {
            dns(tables, (from, to), words.word(AT + 8)?, point)
        }
        UDP | SCTP if point.is_entering => {
            let (sender, tag) = sender(tables, (from, to), point);
            if sender.tag.get() == tag {
                return None;
            }
            sender.tag.set(tag);
            // A client's port is usually higher than its server's.
            let is_from_client = u16::from_be(from.1) >= u16::from_be(to.1);
            if !is_from_client {
                return None;
            }
            Some(on_request(to.hash(), 0, take_sampled_connect(tables, from.0, to)))
        }
        ICMP | ICMP6 => {
            let request_id = words.word(AT + 4)? | 1 << 31;
            match (packet.proto, ports as u8) {
                (ICMP, 8) | (ICMP6, 128) if point.is_entering => {
                    Some(on_request(AddressPort(packet.dst, 0).hash(), request_id, false))
                }
                (ICMP, 0) | (ICMP6, 129) => {
                    on_reply(tables, AddressPort(packet.src, 0), request_id)
                }
                _ => None,
            }
        }
        _ => None,
    }
}

struct TcpSegment {
    flags: u8,
    payload: u32,
    seq: u32,
    /// In network order, since it is only compared.
    ack: u32,
}

#[inline(always)]
fn sender(
    tables: &SamplerTables,
    (from, to): (AddressPort, AddressPort),
    point: SamplingPoint,
) -> (&SenderState, u32) {
    let tag = (from.hash().rotate_left(13) ^ to.hash() ^ point.ifindex).wrapping_mul(0xc2b2_ae35);
    (&tables.senders[(tag >> 18) as usize], tag)
}

#[inline(always)]
fn tcp(
    tables: &SamplerTables,
    (from, to): (AddressPort, AddressPort),
    segment: &TcpSegment,
    point: SamplingPoint,
) -> Option<Trigger> {
    let flags = segment.flags;
    if flags & (SYN | ACK) == SYN | ACK {
        return on_reply(tables, from, to.1.into());
    }
    if flags & RST != 0
        && let Some(server) = tables.known_destination(from)
    {
        server.mark_suspect(now());
    }
    if !point.is_entering || (segment.payload == 0 && flags & (SYN | FIN | RST) == 0) {
        return None;
    }
    let (sender, tag) = sender(tables, (from, to), point);
    let is_known = sender.tag.get() == tag;
    if flags & SYN != 0 {
        let next = segment.seq.wrapping_add(1);
        if is_known && sender.next.get() == next {
            return Some(on_symptom(to.hash()));
        }
        sender.tag.set(tag);
        sender.next.set(next);
        sender.sent_at.set(0);
        return Some(on_request(
            to.hash(),
            from.1.into(),
            take_sampled_connect(tables, from.0, to),
        ));
    }
    let has_had_no_reply =
        is_known && sender.sent_at.get() != 0 && sender.acknowledged.get() == segment.ack;
    if flags & (FIN | RST) != 0
        && has_had_no_reply
        && let Some(server) = tables.known_destination(to)
        && milliseconds(now()).wrapping_sub(sender.sent_at.get()) > GIVEN_UP_MS
    {
        server.mark_suspect(now());
    }
    if segment.payload == 0 {
        return None;
    }
    let next = segment.seq.wrapping_add(segment.payload);
    if is_known && next.wrapping_sub(sender.next.get()).cast_signed() <= 0 {
        // Whichever end sends it again, the allowance is the server's.
        let server = if tables.known_destination(from).is_some() { from } else { to };
        return Some(on_symptom(server.hash()));
    }
    sender.tag.set(tag);
    sender.next.set(next);
    if !has_had_no_reply {
        sender.acknowledged.set(segment.ack);
        sender.sent_at.set(milliseconds(now()) | 1);
    }
    None
}

/// `header` is the message's id and its flags.
#[inline(always)]
fn dns(
    tables: &SamplerTables,
    (from, to): (AddressPort, AddressPort),
    header: u32,
    point: SamplingPoint,
) -> Option<Trigger> {
    const NXDOMAIN: u32 = 3;
    let request_id = |client: AddressPort| header << 16 | u32::from(client.1);
    let (is_answer, is_truncated) = (header >> 16 & 0x80 != 0, header >> 16 & 2 != 0);
    if !is_answer {
        if !point.is_entering {
            return None;
        }
        return Some(on_request(
            to.hash(),
            request_id(from),
            take_sampled_connect(tables, from.0, to),
        ));
    }
    if !matches!(header >> 24 & 0xf, 0 | NXDOMAIN) || is_truncated {
        tables.known_destination(from)?.mark_suspect(now());
    }
    on_reply(tables, from, request_id(to))
}

/// A new flow, query or ping. `identity` is what its answer will have too, or 0 if it expects none.
#[inline(never)]
fn on_request(called: u32, request_id: u32, is_sampled: bool) -> Trigger {
    let (Some(tables), Some(counters)) = (SAMPLER.get(0), counters()) else { return Trigger::None };
    counters.calls.add(1);
    let (destination, time) = (tables.destination(called), now());
    if destination.tag.get() != called {
        destination.tag.set(called);
        destination.awaited.set(0);
    }
    let is_waiting = destination.awaited.get() != 0;
    let has_timed_out = is_waiting && time > destination.awaited_since.get() + REPLY_TIMEOUT;
    if has_timed_out {
        destination.mark_suspect(time);
    }
    if has_timed_out || !is_waiting {
        destination.awaited.set(request_id);
        destination.awaited_since.set(time);
    }
    if is_sampled { Trigger::SampledConnect } else { destination.sample_call(time) }
}

/// An answer is no reason to follow its flow.
#[inline(always)]
fn on_reply(tables: &SamplerTables, server: AddressPort, request_id: u32) -> Option<Trigger> {
    let destination = tables.known_destination(server)?;
    if destination.awaited.get() == request_id {
        destination.awaited.set(0);
    }
    None
}

/// A flow to or from this server shows harm itself.
#[inline(never)]
fn on_symptom(server: u32) -> Trigger {
    let (Some(tables), Some(counters)) = (SAMPLER.get(0), counters()) else { return Trigger::None };
    let (destination, time) = (tables.destination(server), now());
    destination.mark_suspect(time);
    if destination.symptoms.take(time, SYMPTOM_EVERY) {
        return Trigger::Symptom;
    }
    counters.passed_over.add(1);
    Trigger::None
}

/// Whether a drop is one that TCP makes up for, or makes in the ordinary course of things. If it does harm, the
/// retransmission is the sign.
#[inline(always)]
pub(crate) fn is_routine_drop(bytes: &impl PacketBytes, parsed: &Parsed) -> bool {
    parsed.tuple.proto == u32::from(TCP)
        && !matches!(bytes.read::<u8>(parsed.at + 13), Some(flags) if flags & SYN != 0)
}

/// A drop on a loopback is a pod's own business, unless a rule in it sent a call there. Only that call can tell.
#[inline(always)]
pub(crate) fn on_drop(tuple: &Tuple) -> Trigger {
    if tuple.dst.is_loopback()
        && tuple.proto == u32::from(UDP)
        && let Some(tables) = SAMPLER.get(0)
    {
        tables.udp_calls.set(UDP_CALLS);
    }
    on_failure(tuple)
}

/// Seeing UDP's calls takes a look at every route lookup, so it is done only after such a drop.
#[inline(always)]
pub(crate) fn wants_udp_calls() -> bool {
    matches!(SAMPLER.get(0), Some(tables) if tables.udp_calls.get() != 0)
}

/// A packet has been dropped, or a call has failed before it had one.
#[inline(always)]
pub(crate) fn on_failure(tuple: &Tuple) -> Trigger {
    if tuple.dst.is_loopback() {
        return Trigger::None;
    }
    on_symptom(AddressPort::destination_of(tuple).hash())
}

/// Turns most calls away before their namespace is looked at, and takes nothing from the allowance.
#[inline(never)]
pub(crate) fn may_sample_connect(tuple: &Tuple) -> bool {
    let Some(tables) = SAMPLER.get(0).filter(|_| !tuple.dst.is_loopback()) else { return false };
    if tuple.proto == u32::from(UDP) {
        tables.udp_calls.set(tables.udp_calls.get().saturating_sub(1));
    }
    let (destination, time) =
        (tables.destination(AddressPort::destination_of(tuple).hash()), now());
    destination.calls.allows(time, destination.call_interval(time))
}

/// Whether a program's call is to be followed from its `connect()` on.
#[inline(never)]
pub(crate) fn sample_connect(tuple: &Tuple) -> Trigger {
    let Some(tables) = SAMPLER.get(0) else { return Trigger::None };
    tables.destination(AddressPort::destination_of(tuple).hash()).sample_call(now())
}

/// Has the first packet and the end of a chosen call followed.
#[inline(never)]
pub(crate) fn record_sampled_connect(tuple: &Tuple, socket: u64) -> bool {
    let Some(tables) = SAMPLER.get(0) else { return false };
    let (connects, tag) =
        tables.connects(tuple.src.last_word(), AddressPort::destination_of(tuple));
    let earlier = if connects.tag.get() == tag { connects.count.get() } else { 0 };
    connects.tag.set(tag);
    connects.count.set(MAX_SAMPLED_CONNECTS.min(earlier + 1));
    tables.socket(socket).set(socket);
    true
}

/// Whether the socket's call was chosen. It says so once.
#[inline(always)]
pub(crate) fn take_sampled_socket(socket: u64) -> bool {
    let Some(tables) = SAMPLER.get(0) else { return false };
    let is_chosen = tables.socket(socket).get() == socket;
    if is_chosen {
        tables.socket(socket).set(0);
    }
    is_chosen
}

#[inline(always)]
fn take_sampled_connect(tables: &SamplerTables, caller: u32, called: AddressPort) -> bool {
    let (connects, tag) = tables.connects(caller, called);
    let count = connects.count.get();
    if connects.tag.get() != tag || count == 0 {
        return false;
    }
    connects.count.set(count - 1);
    true
}

/// Roughly.
#[inline(always)]
fn milliseconds(time: u64) -> u32 {
    (time >> 20) as u32
}
