//! Counts the requests of TCP connections.

use tracer_common::{
    ConnectionHead, DataSegment, LONG_WAIT_MS, MessageClass, MessageStart, RequestEnd,
    RequestTracker, RequestUpdate, UNANSWERED_TICKS,
};

use super::{
    packet::{CountedPacket, counted_packet},
    rows::{self, settle},
    table::{Connection, ConnectionHash, Place, field, ticks},
};
use crate::{
    kernel::now,
    maps::{counters, is_watching},
    parse::{ACK, FIN, RST, SYN},
    sampler,
};

/// The lowest of Linux's ephemeral ports. NodePorts end just below it.
const EPHEMERAL_PORTS: u16 = 32768;
/// A segment further than this from the expected one is of another connection with the same tag.
const WINDOW: u32 = 1 << 26;
const CLIENT: usize = 0;
const SERVER: usize = 1;

/// The upper half of what [`find_connection`] returns.
pub(super) struct Sender;

impl Sender {
    const NOBODY: u32 = 0;
    pub(super) const CLIENT: u32 = 1;
    pub(super) const SERVER: u32 = 2;
}

/// Finds or begins the connection of the segment in [`counted_packet`]. Returns its [`Sender`] and the connection's place,
/// if there is anything to count.
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn find_connection() -> u32 {
    // SAFETY: no earlier result is in use, and this one is done with before the next function takes its own.
    let Some(packet) = unsafe { counted_packet() }.filter(|_| is_watching()) else {
        return Sender::NOBODY;
    };
    let is_syn = packet.flags & (SYN | ACK) == SYN;
    if !is_syn && let Some(place) = ConnectionHash::of(packet, false, 0).find() {
        return Sender::SERVER << u16::BITS | place.0;
    }
    let hash = ConnectionHash::of(packet, true, 0);
    let found = hash.find();
    // Open vSwitch clears `skb_iif`, so that a packet seems to enter again with its translated tuple.
    if !packet.is_entering || (found.is_none() && packet.seq == packet.entered_seq) {
        Connection::note_leaving(packet);
        return Sender::NOBODY;
    }
    let place = match found {
        Some(place) if !is_syn => place,
        _ if is_syn || is_first_request(packet) => {
            let Some(place) = begin(packet, hash, found) else { return Sender::NOBODY };
            place
        }
        _ => return Sender::NOBODY,
    };
    Connection::note_entered(packet, place);
    if is_syn { Sender::NOBODY } else { Sender::CLIENT << u16::BITS | place.0 }
}

/// Whether it is a client's data on a connection that is older than the watch, or has lost its place in the table.
#[inline(always)]
fn is_first_request(packet: &CountedPacket) -> bool {
    let (sport, dport) = (u16::from_be(packet.tuple.sport), u16::from_be(packet.tuple.dport));
    let is_to_server = || {
        MessageStart::from_bits(packet.message).class == MessageClass::HttpRequest
            || sampler::has_been_called(packet.tuple.dst.last_word(), packet.tuple.dport)
    };
    // A keepalive may carry one byte.
    packet.bytes > 1 && (is_to_server() || (dport < EPHEMERAL_PORTS && sport >= EPHEMERAL_PORTS))
}

#[inline(always)]
fn begin(packet: &mut CountedPacket, hash: ConnectionHash, found: Option<Place>) -> Option<Place> {
    let (now, is_syn) = (ticks(now()), packet.flags & SYN != 0);
    let place = found.or_else(|| hash.claim(now))?;
    let connection = place.connection()?;
    let next = packet.seq.wrapping_add(is_syn.into());
    if found.is_some() && field!(connection.head.next[CLIENT]) == next {
        return Some(place);
    }
    // Its port is used again before user space would have counted the earlier SYN as unanswered.
    if found.is_some()
        && field!(connection.head.state) == ConnectionHead::OPENING
        && now.wrapping_sub(field!(connection.head.since)) < UNANSWERED_TICKS
    {
        counters()?.uncounted.add(1);
    }
    let state = if is_syn { ConnectionHead::OPENING } else { ConnectionHead::OPEN };
    connection.begin(packet, hash, state, now);
    field!(connection.head.next[CLIENT] = next);
    field!(connection.head.next[SERVER] = packet.ack);
    connection.with_tracker(|it| {
        *it = if is_syn { RequestTracker::from_syn() } else { RequestTracker::default() }
    });
    Some(place)
}

/// The segment's data, unless it has none or that has been seen before.
#[inline(always)]
fn new_data<const SIDE: usize>(
    connection: Connection,
    packet: &CountedPacket,
    time: u64,
) -> Option<DataSegment> {
    let (expected, end) =
        (field!(connection.head.next[SIDE]), packet.seq.wrapping_add(packet.bytes));
    if packet.bytes == 0 || !(1..WINDOW).contains(&end.wrapping_sub(expected)) {
        return None;
    }
    field!(connection.head.next[SIDE] = end);
    field!(connection.head.since = ticks(time));
    let message = MessageStart::from_bits(if packet.seq == expected { packet.message } else { 0 });
    Some(DataSegment { time, bytes: packet.bytes, message })
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn count_client_segment(place: u32) -> bool {
    // SAFETY: the caller is done with its own.
    let packet = unsafe { counted_packet() }.filter(|_| is_watching());
    let (Some(packet), Some(connection)) = (packet, Place(place).connection()) else {
        return false;
    };
    // The client acknowledges what the probes have not seen. A FIN takes up one number.
    let is_one_sided = packet.flags & ACK != 0
        && match field!(connection.head.state) {
            ConnectionHead::OPENING => true,
            ConnectionHead::OPEN => {
                (2..WINDOW).contains(&packet.ack.wrapping_sub(field!(connection.head.next[SERVER])))
            }
            _ => false,
        };
    if is_one_sided {
        field!(connection.head.state = ConnectionHead::ONE_SIDED);
        counters().inspect(|it| it.uncounted.add(1));
    }
    let is_ending = packet.flags & (FIN | RST) != 0;
    if field!(connection.head.state) != ConnectionHead::OPEN || (packet.bytes == 0 && !is_ending) {
        return false;
    }

    let time = now();
    let update = match new_data::<CLIENT>(connection, packet, time) {
        Some(segment) => connection.with_tracker(|it| it.client_data(&segment)),
        // TCP is still sending the request again.
        None if packet.bytes > 1 => connection.with_tracker(|it| {
            let has_stalled =
                it.is_waiting() && time > it.sent() + u64::from(LONG_WAIT_MS) * 1_000_000;
            if has_stalled { it.fail(time) } else { RequestUpdate::NONE }
        }),
        None => RequestUpdate::NONE,
    };
    let mut has_failed = settle(place, true, update, 0);
    if is_ending {
        has_failed |= settle(place, true, connection.with_tracker(|it| it.client_leaves(time)), 0);
        close_if_over(connection, packet);
    }
    has_failed
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn count_server_segment(place: u32) -> bool {
    // SAFETY: the caller is done with its own.
    let packet = unsafe { counted_packet() }.filter(|_| is_watching());
    let (Some(packet), Some(connection)) = (packet, Place(place).connection()) else {
        return false;
    };
    let (flags, state) = (packet.flags, field!(connection.head.state));
    if packet.bytes == 0 && flags & (SYN | FIN | RST) == 0 {
        return false;
    }
    connection.note_answering(packet);
    let time = now();
    if state == ConnectionHead::OPENING {
        end_handshake(place, connection, packet, time);
    }
    if state != ConnectionHead::OPEN {
        return false;
    }

    let mut has_failed = false;
    if let Some(segment) = new_data::<SERVER>(connection, packet, time) {
        field!(connection.head.server_ttl = packet.ttl);
        let status = if segment.message.class == MessageClass::HttpStatus {
            segment.message.number
        } else {
            0
        };
        has_failed =
            settle(place, false, connection.with_tracker(|it| it.server_data(&segment)), status);
    }
    if flags & (FIN | RST) != 0 {
        let update = connection.with_tracker(|it| it.server_closes(time, flags & RST != 0));
        has_failed |= settle(place, false, update, 0);
        if flags & RST != 0 {
            rows::row(connection).inspect(|row| row.resets.atomic_add(1));
        }
        close_if_over(connection, packet);
    }
    has_failed
}

#[inline(always)]
fn end_handshake(place: u32, connection: Connection, packet: &CountedPacket, time: u64) {
    if packet.flags & SYN != 0 {
        field!(connection.head.state = ConnectionHead::OPEN);
        field!(connection.head.next[SERVER] = packet.seq.wrapping_add(1));
        field!(connection.head.server_ttl = packet.ttl);
    } else if packet.flags & RST != 0
        && ticks(time).wrapping_sub(field!(connection.head.since)) < UNANSWERED_TICKS
    {
        field!(connection.head.state = ConnectionHead::CLOSED);
        let refused = RequestUpdate { waited_us: 0, new_requests: 1, end: RequestEnd::Undelivered };
        settle(place, false, refused, 0);
    }
}

#[inline(always)]
fn close_if_over(connection: Connection, packet: &CountedPacket) {
    if packet.flags & RST != 0 || connection.with_tracker(|it| it.is_over()) {
        field!(connection.head.state = ConnectionHead::CLOSED);
    }
}
