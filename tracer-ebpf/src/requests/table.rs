//! The table of connections: an array with two places for each hash.
//!
//! A connection's two directions can be on two CPUs at once, and nothing is locked. Its segments take turns as requests
//! and answers do, so such a race is rare, and costs one request's count.

use aya_ebpf::{macros::map, maps::Array};
use tracer_common::{
    Address, BackendKey, CONNECTION_CHUNKS, CONNECTIONS_PER_CHUNK, ConnectionHead,
    CountedConnection, Prefilter, RequestTracker, TICK_BITS, UNANSWERED_TICKS,
};

use super::{packet::CountedPacket, rows};
use crate::{kernel::hidden_from_compiler, maps::counters, prefilter::node_has};

/// A connection that waits for an answer keeps its place for this long, whatever else wants it.
const WAITING_TICKS: u32 = 16 * UNANSWERED_TICKS;
/// One whose handshake has failed keeps it until user space has seen that.
pub(super) const OPENING_TICKS: u32 = 2 * UNANSWERED_TICKS;
const PLACE_BITS: u32 = (CONNECTION_CHUNKS as usize * CONNECTIONS_PER_CHUNK).ilog2();

/// The loader gives it its chunks only in watch mode.
#[map]
static CONNECTIONS: Array<[CountedConnection; CONNECTIONS_PER_CHUNK]> =
    Array::with_max_entries(1, 0);

/// An index into the table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place(pub u32);

/// Reads or writes a field of a connection, in one access that the compiler neither repeats nor merges.
macro_rules! field {
    ($connection:ident $(. $field:ident)+ $([$index:expr])?) => {
        // SAFETY: the pointer is that of a map's value, every byte of which the probes have given a valid value.
        unsafe { (&raw const (*$connection.0) $(.$field)+ $([$index])?).read_volatile() }
    };
    ($connection:ident $(. $field:ident)+ $([$index:expr])? = $value:expr) => {{
        let value = $value;
        // SAFETY: the pointer is that of a map's value, and no reference to it is made.
        unsafe { (&raw mut (*$connection.0) $(.$field)+ $([$index])?).write_volatile(value) }
    }};
}
pub(super) use field;

#[derive(Clone, Copy)]
pub(super) struct Connection(pub(super) *mut CountedConnection);

/// A connection's first place, and its tag.
#[derive(Clone, Copy)]
pub(super) struct ConnectionHash {
    place: Place,
    tag: u32,
}

#[inline(always)]
pub(super) fn ticks(time: u64) -> u32 {
    (time >> TICK_BITS) as u32
}

impl ConnectionHash {
    /// `salt` tells apart the DNS queries of one socket.
    #[inline(always)]
    pub(super) fn of(packet: &CountedPacket, is_from_client: bool, salt: u16) -> Self {
        let end = |address: Address, port: u16| {
            (address.last_word().wrapping_mul(0x9e37_79b1) ^ u32::from(port))
                .wrapping_mul(0x85eb_ca6b)
        };
        let tuple = &packet.tuple;
        let (from, to) = (end(tuple.src, tuple.sport), end(tuple.dst, tuple.dport));
        let (client, server) = if is_from_client { (from, to) } else { (to, from) };
        // A program that undoes NAT may redirect an answer straight into its pod, so that it is seen only as the
        // backend sent it.
        let server = if node_has(Prefilter::LINK_PROGRAMS) { 0 } else { server };
        // The sum is the same in both directions, so that both searches read the same cache lines.
        let sum = client.wrapping_add(server).wrapping_add(salt.into());
        let place = (sum ^ sum >> 15).wrapping_mul(0xc2b2_ae35) >> (u32::BITS - PLACE_BITS);
        Self { place: Place(place & !1), tag: (client.rotate_left(13) ^ sum) | 1 }
    }

    #[inline(always)]
    pub(super) fn find(self) -> Option<Place> {
        let first = self.place.connection()?;
        let second = first.neighbour();
        match self.tag {
            tag if field!(first.head.tag) == tag => Some(self.place),
            tag if field!(second.head.tag) == tag => Some(Place(self.place.0 | 1)),
            _ => None,
        }
    }

    /// A place for a new connection. If both hold connections that are waiting, it is counted as having none.
    #[inline(always)]
    pub(super) fn claim(self, now: u32) -> Option<Place> {
        let first = self.place.connection()?;
        let (one, other) = (first.staleness(now), first.neighbour().staleness(now));
        if one == 0 && other == 0 {
            counters()?.uncounted.add(1);
            return None;
        }
        Some(Place(self.place.0 | u32::from(other > one)))
    }
}

impl Place {
    #[inline(always)]
    pub(super) fn connection(self) -> Option<Connection> {
        let chunk = CONNECTIONS.get_ptr_mut(self.0 / CONNECTIONS_PER_CHUNK as u32)?;
        let index = hidden_from_compiler(self.0.into()) as usize % CONNECTIONS_PER_CHUNK;
        // SAFETY: the index is within the chunk.
        Some(Connection(unsafe { chunk.cast::<CountedConnection>().add(index) }))
    }
}

impl Connection {
    /// The second place of a hash, given its first.
    #[inline(always)]
    fn neighbour(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// How readily it gives up its place. 0 is not at all.
    #[inline(always)]
    fn staleness(self, now: u32) -> u32 {
        let age = now.wrapping_sub(field!(self.head.since));
        match field!(self.head.state) {
            ConnectionHead::CLOSED => u32::MAX,
            ConnectionHead::OPENING if age < OPENING_TICKS => 0,
            ConnectionHead::OPENING => u32::MAX,
            _ if age < WAITING_TICKS && field!(self.head.is_waiting) != 0 => 0,
            _ => age.saturating_add(1),
        }
    }

    /// Makes it the connection of a client's packet.
    #[inline(always)]
    pub(super) fn begin(
        self,
        packet: &mut CountedPacket,
        hash: ConnectionHash,
        state: u8,
        now: u32,
    ) {
        let has_entry = packet.conntrack.has_entry();
        if has_entry {
            packet.conntrack.original(&mut packet.scratch);
        }
        let called = if has_entry { &packet.scratch } else { &packet.tuple };
        field!(self.head.key.service = called.dst);
        field!(self.head.key.service_port = called.dport);
        field!(self.head.key.backend = packet.tuple.dst);
        field!(self.head.key.backend_port = packet.tuple.dport);
        field!(self.head.key.proto = packet.tuple.proto as u16);
        field!(self.head.tag = hash.tag);
        field!(self.head.since = now);
        field!(self.head.state = state);
        field!(self.head.has_backend = u8::from(has_entry));
        field!(self.head.uncounted = 0);
        field!(self.head.server_ttl = 0);
        field!(self.head.is_waiting = 0);
    }

    /// A client's packet has entered the node, and may leave it next.
    #[inline(always)]
    pub(super) fn note_entered(packet: &mut CountedPacket, place: Place) {
        (packet.entered_seq, packet.entered_place) = (packet.seq, place.0);
    }

    /// If the packet is the request that has just entered the node, its destination is its connection's backend.
    #[inline(always)]
    pub(super) fn note_leaving(packet: &CountedPacket) {
        if packet.seq == packet.entered_seq
            && let Some(connection) = Place(packet.entered_place).connection()
            && field!(connection.head.has_backend) == 0
        {
            connection.set_backend(packet.tuple.dst, packet.tuple.dport);
        }
    }

    /// A request to a server on the node never leaves, so only the conntrack entry of the answer shows its backend.
    #[inline(always)]
    pub(super) fn note_answering(self, packet: &mut CountedPacket) {
        if field!(self.head.has_backend) == 0 && packet.conntrack.has_entry() {
            packet.conntrack.reply(&mut packet.scratch);
            self.set_backend(packet.scratch.src, packet.scratch.sport);
        }
    }

    #[inline(always)]
    fn set_backend(self, address: Address, port: u16) {
        field!(self.head.key.backend = address);
        field!(self.head.key.backend_port = port);
        field!(self.head.has_backend = 1);
        if field!(self.head.uncounted) != 0
            && let Some(row) = rows::row(self)
        {
            row.requests.atomic_add(self.take_uncounted());
        }
    }

    #[inline(always)]
    pub(super) fn take_uncounted(self) -> u64 {
        let count = field!(self.head.uncounted);
        field!(self.head.uncounted = 0);
        count.into()
    }

    #[inline(always)]
    pub(super) fn key(self) -> *const BackendKey {
        // SAFETY: the pointer is that of a map's value, and no reference is made.
        unsafe { &raw const (*self.0).head.key }
    }

    /// Runs `work` on the connection's tracker, in place.
    #[inline(always)]
    pub(super) fn with_tracker<T>(self, work: impl FnOnce(&mut RequestTracker) -> T) -> T {
        // SAFETY: another CPU may write the tracker meanwhile, as the head of this file says. Its enums and flags are
        // single bytes, so each always holds one of its values, and none of its numbers is an index or a length.
        work(unsafe { &mut (*self.0).tracker })
    }
}
