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
    allowance::{Allowance, Occasion, SECOND},
    follow::now,
    maps::{counters, prefilter},
    parse::{Bytes, Parsed, TCP, UDP},
    shared::Shared,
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
const SIGN_EVERY: u64 = SECOND / 4;
const SUSPECT_FOR: u64 = 30 * SECOND;
/// A call that has had no answer for this long is a sign, and so is a client that leaves after this many
/// milliseconds without a byte back.
const SILENCE: u64 = SECOND / 2;
const GIVEN_UP_MS: u32 = 1500;
/// More calls than this are never on their way from one `connect()` each to the node.
const MAX_ANNOUNCED: u32 = 16;
const UDP_CALLS: u32 = 64;

/// One direction of a flow, on the link that it enters by.
#[repr(C)]
struct Stream {
    tag: Shared<u32>,
    /// Just past the highest sequence number seen.
    next: Shared<u32>,
    /// What the sender had acknowledged when it last began to send data, and when that was, or 0.
    acknowledged: Shared<u32>,
    sent_at: Shared<u32>,
}

/// An address and port that has been called.
#[repr(C)]
struct Destination {
    tag: Shared<u32>,
    /// The one call whose answer is waited for, or 0. It stands in for all the others.
    awaited: Shared<u32>,
    awaited_since: Shared<u64>,
    suspect_until: Shared<u64>,
    calls: Allowance,
    signs: Allowance,
}

/// The calls from one address to one destination that were chosen at `connect()`, and have yet to be seen.
#[repr(C)]
struct Announced {
    tag: Shared<u32>,
    count: Shared<u32>,
}

#[repr(C)]
struct Tables {
    streams: [Stream; 1 << 14],
    destinations: [Destination; 1 << 13],
    announced: [Announced; 1 << 10],
    /// The sockets of the chosen calls, until their handshakes end.
    sockets: [Shared<u64>; 1 << 10],
    /// How many more UDP calls are looked at before they have a packet.
    udp_calls: Shared<u32>,
}

#[map]
static SENTRY: Array<Tables> = Array::with_max_entries(1, 0);

/// An address's last four bytes, and a port.
#[derive(Clone, Copy)]
struct End(u32, u16);

impl End {
    #[inline(always)]
    fn hash(self) -> u32 {
        (self.0.wrapping_mul(0x9e37_79b1) ^ u32::from(self.1)).wrapping_mul(0x85eb_ca6b)
    }

    #[inline(always)]
    fn destination_of(tuple: &Tuple) -> Self {
        Self(tuple.dst.last_word(), tuple.dport)
    }
}

impl Tables {
    #[inline(always)]
    fn destination(&self, hash: u32) -> &Destination {
        &self.destinations[(hash >> 19) as usize]
    }

    /// `None` if nobody is known to have called it.
    #[inline(always)]
    fn called(&self, end: End) -> Option<&Destination> {
        Some(self.destination(end.hash())).filter(|it| it.tag.get() == end.hash())
    }

    #[inline(always)]
    fn announced(&self, caller: u32, called: End) -> (&Announced, u32) {
        let tag = (called.hash() ^ caller).wrapping_mul(0xc2b2_ae35);
        (&self.announced[(tag >> 22) as usize], tag)
    }

    #[inline(always)]
    fn socket(&self, socket: u64) -> &Shared<u64> {
        &self.sockets[(socket.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize]
    }
}

impl Destination {
    #[inline(always)]
    fn suspect(&self, time: u64) {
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
    fn choose_call(&self, time: u64) -> Occasion {
        let interval = self.call_interval(time);
        if !self.calls.take(time, interval) {
            Occasion::None
        } else if interval == SUSPECT_EVERY {
            Occasion::Suspect
        } else if self.calls.allows(time, interval) {
            Occasion::Seldom
        } else {
            Occasion::Sample
        }
    }
}

/// Where a packet is.
#[derive(Clone, Copy)]
pub(crate) struct Post {
    pub ifindex: u32,
    /// It comes in by this link, or the node itself sends it.
    pub is_entering: bool,
}

/// A packet's bytes, from its IP header on, as words in the order that they lie in.
pub(crate) trait Words {
    fn word(&self, offset: usize) -> Option<u32>;
}

/// What is the same in both IP versions.
struct Packet {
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
pub(crate) fn examine(words: &impl Words, post: Post) -> Option<Occasion> {
    let (prefilter, tables) = (prefilter(), SENTRY.get(0)?);
    if Prefilter::get(&prefilter.bridges, post.ifindex as u16) {
        return None;
    }
    let first = words.word(0)?;
    let second = words.word(4)?;
    if first as u8 == 0x45 {
        let is_fragment = (second >> 16) as u16 & 0x3fffu16.to_be() != 0;
        let packet = Packet {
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
        transport::<20>(words, &packet, post, prefilter, tables)
    } else if first as u8 >> 4 == 6 {
        let packet = Packet {
            src: words.word(20)?,
            dst: words.word(36)?,
            proto: (second >> 16) as u8,
            length: u16::from_be(second as u16).into(),
        };
        if packet.src == LOOPBACK6 && packet.dst == LOOPBACK6 && has_zero_prefix(words)? {
            return None;
        }
        transport::<40>(words, &packet, post, prefilter, tables)
    } else {
        None
    }
}

/// Whether the first twelve bytes of an IPv6 packet's destination are zero.
#[inline(always)]
fn has_zero_prefix(words: &impl Words) -> Option<bool> {
    Some(words.word(24)? | words.word(28)? | words.word(32)? == 0)
}

#[inline(always)]
fn transport<const AT: usize>(
    words: &impl Words,
    packet: &Packet,
    post: Post,
    prefilter: &Prefilter,
    tables: &Tables,
) -> Option<Occasion> {
    let ports = words.word(AT)?;
    let (from, to) = (End(packet.src, ports as u16), End(packet.dst, (ports >> 16) as u16));
    // The packet inside is examined on the tunnel's own link.
    if packet.proto == UDP && Prefilter::get(&prefilter.tunnel_ports, to.1) {
        return None;
    }
    if post.is_entering {
        counters()?.packets.add(1);
    }
    match packet.proto {
        TCP => {
            let control = words.word(AT + 12)?;
            let segment = Segment {
                flags: (control >> 8) as u8,
                payload: packet.length.saturating_sub((control >> 4 & 0xf) * 4),
                seq: u32::from_be(words.word(AT + 4)?),
                ack: words.word(AT + 8)?,
            };
            tcp(tables, (from, to), &segment, post)
        }
        UDP if from.1 == DNS_PORT || to.1 == DNS_PORT => {
            dns(tables, (from, to), words.word(AT + 8)?, post)
        }
        UDP | SCTP if post.is_entering => {
            let (stream, tag) = stream(tables, (from, to), post);
            if stream.tag.get() == tag {
                return None;
            }
            stream.tag.set(tag);
            // A client's port is usually higher than its server's.
            let is_from_client = u16::from_be(from.1) >= u16::from_be(to.1);
            if !is_from_client {
                return None;
            }
            Some(call(to.hash(), 0, is_announced(tables, from.0, to)))
        }
        ICMP | ICMP6 => {
            let identity = words.word(AT + 4)? | 1 << 31;
            match (packet.proto, ports as u8) {
                (ICMP, 8) | (ICMP6, 128) if post.is_entering => {
                    Some(call(End(packet.dst, 0).hash(), identity, false))
                }
                (ICMP, 0) | (ICMP6, 129) => answer(tables, End(packet.src, 0), identity),
                _ => None,
            }
        }
        _ => None,
    }
}

struct Segment {
    flags: u8,
    payload: u32,
    seq: u32,
    /// In network order, since it is only compared.
    ack: u32,
}

#[inline(always)]
fn stream(tables: &Tables, (from, to): (End, End), post: Post) -> (&Stream, u32) {
    let tag = (from.hash().rotate_left(13) ^ to.hash() ^ post.ifindex).wrapping_mul(0xc2b2_ae35);
    (&tables.streams[(tag >> 18) as usize], tag)
}

#[inline(always)]
fn tcp(tables: &Tables, (from, to): (End, End), segment: &Segment, post: Post) -> Option<Occasion> {
    let flags = segment.flags;
    if flags & (SYN | ACK) == SYN | ACK {
        return answer(tables, from, to.1.into());
    }
    if flags & RST != 0
        && let Some(server) = tables.called(from)
    {
        server.suspect(now());
    }
    if !post.is_entering || (segment.payload == 0 && flags & (SYN | FIN | RST) == 0) {
        return None;
    }
    let (stream, tag) = stream(tables, (from, to), post);
    let is_known = stream.tag.get() == tag;
    if flags & SYN != 0 {
        let next = segment.seq.wrapping_add(1);
        if is_known && stream.next.get() == next {
            return Some(sign(to.hash()));
        }
        stream.tag.set(tag);
        stream.next.set(next);
        stream.sent_at.set(0);
        return Some(call(to.hash(), from.1.into(), is_announced(tables, from.0, to)));
    }
    let has_had_no_reply =
        is_known && stream.sent_at.get() != 0 && stream.acknowledged.get() == segment.ack;
    if flags & (FIN | RST) != 0
        && has_had_no_reply
        && let Some(server) = tables.called(to)
        && milliseconds(now()).wrapping_sub(stream.sent_at.get()) > GIVEN_UP_MS
    {
        server.suspect(now());
    }
    if segment.payload == 0 {
        return None;
    }
    let next = segment.seq.wrapping_add(segment.payload);
    if is_known && next.wrapping_sub(stream.next.get()).cast_signed() <= 0 {
        // Whichever end sends it again, the allowance is the server's.
        let server = if tables.called(from).is_some() { from } else { to };
        return Some(sign(server.hash()));
    }
    stream.tag.set(tag);
    stream.next.set(next);
    if !has_had_no_reply {
        stream.acknowledged.set(segment.ack);
        stream.sent_at.set(milliseconds(now()) | 1);
    }
    None
}

/// `header` is the message's id and its flags.
#[inline(always)]
fn dns(tables: &Tables, (from, to): (End, End), header: u32, post: Post) -> Option<Occasion> {
    const NXDOMAIN: u32 = 3;
    let identity = |client: End| header << 16 | u32::from(client.1);
    let (is_answer, is_truncated) = (header >> 16 & 0x80 != 0, header >> 16 & 2 != 0);
    if !is_answer {
        if !post.is_entering {
            return None;
        }
        return Some(call(to.hash(), identity(from), is_announced(tables, from.0, to)));
    }
    if !matches!(header >> 24 & 0xf, 0 | NXDOMAIN) || is_truncated {
        tables.called(from)?.suspect(now());
    }
    answer(tables, from, identity(to))
}

/// A new flow, query or ping. `identity` is what its answer will have too, or 0 if it expects none.
#[inline(never)]
fn call(called: u32, identity: u32, is_announced: bool) -> Occasion {
    let (Some(tables), Some(counters)) = (SENTRY.get(0), counters()) else { return Occasion::None };
    counters.calls.add(1);
    let (destination, time) = (tables.destination(called), now());
    if destination.tag.get() != called {
        destination.tag.set(called);
        destination.awaited.set(0);
    }
    let is_waiting = destination.awaited.get() != 0;
    let is_silent = is_waiting && time > destination.awaited_since.get() + SILENCE;
    if is_silent {
        destination.suspect(time);
    }
    if is_silent || !is_waiting {
        destination.awaited.set(identity);
        destination.awaited_since.set(time);
    }
    if is_announced { Occasion::Announced } else { destination.choose_call(time) }
}

/// An answer is no reason to follow its flow.
#[inline(always)]
fn answer(tables: &Tables, server: End, identity: u32) -> Option<Occasion> {
    let destination = tables.called(server)?;
    if destination.awaited.get() == identity {
        destination.awaited.set(0);
    }
    None
}

/// A flow to or from this server shows harm itself.
#[inline(never)]
fn sign(server: u32) -> Occasion {
    let (Some(tables), Some(counters)) = (SENTRY.get(0), counters()) else { return Occasion::None };
    let (destination, time) = (tables.destination(server), now());
    destination.suspect(time);
    if destination.signs.take(time, SIGN_EVERY) {
        return Occasion::Sign;
    }
    counters.passed_over.add(1);
    Occasion::None
}

/// Whether a drop is one that TCP makes up for, or makes in the ordinary course of things. If it does harm, the
/// retransmission is the sign.
#[inline(always)]
pub(crate) fn is_routine_drop(bytes: &impl Bytes, parsed: &Parsed) -> bool {
    parsed.tuple.proto == u32::from(TCP)
        && !matches!(bytes.read::<u8>(parsed.at + 13), Some(flags) if flags & SYN != 0)
}

/// A drop on a loopback is a pod's own business, unless a rule in it sent a call there. Only that call can tell.
#[inline(always)]
pub(crate) fn dropped(tuple: &Tuple) -> Occasion {
    if tuple.dst.is_loopback()
        && tuple.proto == u32::from(UDP)
        && let Some(tables) = SENTRY.get(0)
    {
        tables.udp_calls.set(UDP_CALLS);
    }
    failed(tuple)
}

/// Seeing UDP's calls takes a look at every route lookup, so it is done only after such a drop.
#[inline(always)]
pub(crate) fn wants_udp_calls() -> bool {
    matches!(SENTRY.get(0), Some(tables) if tables.udp_calls.get() != 0)
}

/// A packet has been dropped, or a call has failed before it had one.
#[inline(always)]
pub(crate) fn failed(tuple: &Tuple) -> Occasion {
    if tuple.dst.is_loopback() {
        return Occasion::None;
    }
    sign(End::destination_of(tuple).hash())
}

/// Turns most calls away before their namespace is looked at, and takes nothing from the allowance.
#[inline(never)]
pub(crate) fn may_choose_connect(tuple: &Tuple) -> bool {
    let Some(tables) = SENTRY.get(0).filter(|_| !tuple.dst.is_loopback()) else { return false };
    if tuple.proto == u32::from(UDP) {
        tables.udp_calls.set(tables.udp_calls.get().saturating_sub(1));
    }
    let (destination, time) = (tables.destination(End::destination_of(tuple).hash()), now());
    destination.calls.allows(time, destination.call_interval(time))
}

/// Whether a program's call is to be followed from its `connect()` on.
#[inline(never)]
pub(crate) fn choose_connect(tuple: &Tuple) -> Occasion {
    let Some(tables) = SENTRY.get(0) else { return Occasion::None };
    tables.destination(End::destination_of(tuple).hash()).choose_call(now())
}

/// Has the first packet and the end of a chosen call followed.
#[inline(never)]
pub(crate) fn announce(tuple: &Tuple, socket: u64) -> bool {
    let Some(tables) = SENTRY.get(0) else { return false };
    let (announced, tag) = tables.announced(tuple.src.last_word(), End::destination_of(tuple));
    let earlier = if announced.tag.get() == tag { announced.count.get() } else { 0 };
    announced.tag.set(tag);
    announced.count.set(MAX_ANNOUNCED.min(earlier + 1));
    tables.socket(socket).set(socket);
    true
}

/// Whether the socket's call was chosen. It says so once.
#[inline(always)]
pub(crate) fn was_announced(socket: u64) -> bool {
    let Some(tables) = SENTRY.get(0) else { return false };
    let is_chosen = tables.socket(socket).get() == socket;
    if is_chosen {
        tables.socket(socket).set(0);
    }
    is_chosen
}

#[inline(always)]
fn is_announced(tables: &Tables, caller: u32, called: End) -> bool {
    let (announced, tag) = tables.announced(caller, called);
    let count = announced.count.get();
    if announced.tag.get() != tag || count == 0 {
        return false;
    }
    announced.count.set(count - 1);
    true
}

/// Roughly.
#[inline(always)]
fn milliseconds(time: u64) -> u32 {
    (time >> 20) as u32
}
