//! Counts DNS queries over UDP. Each query has a place in the table of connections until it is answered.

use tracer_common::{
    ConnectionHead, RequestEnd, RequestTracker, RequestUpdate, TICK_BITS, UNANSWERED_TICKS,
};

use super::{
    packet::{CountedPacket, counted_packet},
    rows::settle,
    table::{Connection, ConnectionHash, OPENING_TICKS, field, ticks},
};
use crate::{kernel::now, maps::is_watching};

const NOERROR: u16 = 0;
const NXDOMAIN: u16 = 3;

/// Counts the message in [`counted_packet`]. True if it is a failure.
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn count_dns() -> bool {
    // SAFETY: no earlier result is in use, and this one is done with before `settle` takes its own.
    let Some(packet) = unsafe { counted_packet() }.filter(|_| is_watching()) else { return false };
    let [_, _, flags, rcode] = packet.seq.to_le_bytes();
    let (is_answer, opcode) = (flags & 0x80 != 0, flags >> 3 & 0xf);
    let hash = ConnectionHash::of(packet, !is_answer, packet.seq as u16);
    match is_answer {
        _ if opcode != 0 => false,
        true => answer(packet, hash, (rcode & 0xf).into()).unwrap_or(false),
        false => query(packet, hash).is_some_and(|()| false),
    }
}

#[inline(always)]
fn query(packet: &mut CountedPacket, hash: ConnectionHash) -> Option<()> {
    if !packet.is_entering {
        Connection::note_leaving(packet);
        return None;
    }
    let (found, time) = (hash.find(), now());
    let place = found.or_else(|| hash.claim(ticks(time)))?;
    let connection = place.connection()?;
    let is_repeat = found.is_some()
        && field!(connection.head.state) == ConnectionHead::OPENING
        && ticks(time).wrapping_sub(field!(connection.head.since)) < OPENING_TICKS;
    if !is_repeat {
        connection.begin(packet, hash, ConnectionHead::OPENING, ticks(time));
        connection.with_tracker(|it| *it = RequestTracker::default());
        // Ticks are too coarse to time it by, and a query has no sequence numbers.
        field!(connection.head.next[0] = (time / 1000) as u32);
    }
    Connection::note_entered(packet, place);
    None
}

#[inline(always)]
fn answer(packet: &mut CountedPacket, hash: ConnectionHash, rcode: u16) -> Option<bool> {
    let place = hash.find()?;
    let (connection, time) = (place.connection()?, now());
    let age = ((time >> TICK_BITS) as u32).wrapping_sub(field!(connection.head.since));
    if field!(connection.head.state) != ConnectionHead::OPENING || age >= UNANSWERED_TICKS {
        return None;
    }
    connection.note_answering(packet);
    field!(connection.head.state = ConnectionHead::CLOSED);
    let update = RequestUpdate {
        waited_us: ((time / 1000) as u32).wrapping_sub(field!(connection.head.next[0])),
        new_requests: 1,
        end: match rcode {
            NOERROR | NXDOMAIN => RequestEnd::Answered,
            _ => RequestEnd::ErrorAnswer,
        },
    };
    Some(settle(place.0, false, update, rcode + 1))
}
