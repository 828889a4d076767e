//! The tc programs' fast path, for the bulk of a node's traffic: unfragmented IPv4 TCP and UDP in no tunnel.
//!
//! It reads the headers by direct packet access. Such a packet is turned away by the prefilter alone, or reported if
//! its flow is already followed. Either saves most of the helper calls, which are most of a probe's cost. Any doubtful
//! packet takes the slow path in `tc.rs`.

use core::mem::offset_of;

use aya_ebpf::{EbpfContext, programs::TcContext};
use network_types::{
    eth::{EthHdr, EtherType},
    ip::Ipv4Hdr,
};
use tracer_common::{
    Address, DecryptedSection, EventHeader, EventSource, FAST_PATH_DATA, FlowKey, Prefilter,
    ProbeConfig, ShortTuple, Tuple,
};

use crate::{
    cache::cache,
    conntrack::Nfct,
    emit::{copy_packet, fill_header},
    flows::{FlowSlot, touch},
    kernel::{Pointer, hidden_from_verifier},
    last_packet::{PacketDirection, clear_last_packet, last_packet},
    maps::{config, is_watching},
    parse::{DNS_PORT, HeaderWords, PacketBytes, Parsed, TCP, UDP},
    payload::classify,
    prefilter::{address_may_match, is_tunnel_port, node_has},
    returning,
    ring::{EventPriority, RingRecord, submit},
    skb_tracking::track_skb,
    tc_packet::{Linear, TcPacket, fields, load_word, packet_meta, read_ipsec_state, skb_low},
};

/// The IP header, the ports, and the word after them.
const HEADER_BYTES: usize = Ipv4Hdr::LEN + 8;
/// With any of these flags, a followed packet needs more than the fast path does. `DIAGNOSTICS` is not among them:
/// the verifier skips dead code, and its log has to be of the code that it refused.
const NEEDS_SLOW_PATH: u16 = ProbeConfig::WATCH | ProbeConfig::EXPRESSION;

/// The context's `data`, known to be followed by a link-layer header of this length and then by [`HEADER_BYTES`].
/// That stays true, since no probe calls a helper that moves or trims a packet.
#[derive(Clone, Copy)]
struct Ipv4Headers<const LINK_HEADER: usize>(usize);

impl<const LINK_HEADER: usize> Ipv4Headers<LINK_HEADER> {
    /// `None` if the headers are not all in the skb's linear area.
    #[inline(always)]
    fn of(context: &TcContext) -> Option<Self> {
        let data = context.data();
        (data + LINK_HEADER + HEADER_BYTES <= context.data_end()).then_some(Self(data))
    }

    /// The word at this offset from the start of the IP header.
    #[inline(always)]
    fn word<const OFFSET: usize>(self) -> u32 {
        const { assert!(OFFSET + size_of::<u32>() <= HEADER_BYTES) };
        // SAFETY: the word is among the bytes that `of` has checked.
        unsafe { load_word::<LINK_HEADER, OFFSET>(self.0) }
    }

    /// Copies whole words, from this offset from the start of the link-layer header.
    #[inline(always)]
    fn copy<const FROM: usize, const N: usize>(self, to: &mut [u8; N]) {
        const { assert!(N <= 7 * size_of::<u32>() && FROM + N <= LINK_HEADER + HEADER_BYTES) };
        let words = to.as_chunks_mut().0;
        macro_rules! copy_words {
            ($($offset:literal)+) => {$(
                if let Some(word) = words.get_mut($offset / size_of::<u32>()) {
                    // SAFETY: the word is among the `N` bytes, and those are among the bytes that `of` has checked.
                    *word = unsafe { load_word::<FROM, $offset>(self.0) }.to_ne_bytes();
                }
            )+};
        }
        copy_words!(0 4 8 12 16 20 24);
    }

    #[inline(always)]
    fn proto(self) -> u8 {
        (self.word::<{ offset_of!(Ipv4Hdr, ttl) }>() >> 8) as u8
    }

    #[inline(always)]
    fn is_whole_tcp_or_udp(self) -> bool {
        let fragment_bits =
            (self.word::<{ offset_of!(Ipv4Hdr, id) }>() >> 16) as u16 & 0x3fffu16.to_be();
        self.word::<0>() as u8 == 0x45 && fragment_bits == 0 && matches!(self.proto(), TCP | UDP)
    }

    #[inline(always)]
    fn tuple(self) -> Tuple {
        let ports = self.word::<{ Ipv4Hdr::LEN }>();
        Tuple {
            src: Address::v4(self.word::<{ offset_of!(Ipv4Hdr, src_addr) }>()),
            dst: Address::v4(self.word::<{ offset_of!(Ipv4Hdr, dst_addr) }>()),
            sport: ports as u16,
            dport: (ports >> 16) as u16,
            proto: self.proto().into(),
        }
    }

    /// Where a TCP segment's headers end, from the start of its IP header.
    #[inline(always)]
    fn tcp_payload_at(self, context: &TcContext) -> Option<u32> {
        let control = Linear::<LINK_HEADER>(context).word(Ipv4Hdr::LEN + 12)?;
        Some(Ipv4Hdr::LEN as u32 + (control >> 4 & 0xf) * 4)
    }

    /// The same value as [`Parsed::fingerprint`].
    #[inline(always)]
    fn fingerprint(self) -> u64 {
        let sequence = if self.proto() == TCP { self.word::<{ Ipv4Hdr::LEN + 4 }>() } else { 0 };
        let of_ip =
            self.word::<0>() & 0xffff_0000 | self.word::<{ offset_of!(Ipv4Hdr, id) }>() & 0xffff;
        u64::from(sequence) << 32 | u64::from(of_ip)
    }
}

/// Whether it is a datagram that leaves, and is not DNS. A watch has examined that where it entered the node.
#[inline(always)]
pub(crate) fn is_forwarded_datagram<const LINK_HEADER: usize>(context: &TcContext) -> bool {
    let is_datagram = |packet: Ipv4Headers<LINK_HEADER>| {
        let ports = packet.word::<{ Ipv4Hdr::LEN }>();
        packet.word::<0>() as u8 == 0x45
            && packet.proto() == UDP
            && ports as u16 != DNS_PORT
            && (ports >> 16) as u16 != DNS_PORT
    };
    fields(context).ingress_ifindex != 0 && Ipv4Headers::of(context).is_some_and(is_datagram)
}

/// False if the packet has to take the slow path.
#[inline(always)]
pub(crate) fn handle<const LINK_HEADER: usize>(context: &TcContext, source: EventSource) -> bool {
    if fields(context).protocol != EtherType::Ipv4 as u32 || config().has(ProbeConfig::FROM_DROP) {
        return false;
    }
    let Some(packet) = Ipv4Headers::<LINK_HEADER>::of(context) else { return false };
    if !packet.is_whole_tcp_or_udp() {
        return false;
    }
    let tuple = packet.tuple();
    if tuple.proto == u32::from(UDP) && is_tunnel_port(tuple.dport) {
        return false;
    }
    if let Some(slot) = FlowSlot::find(FlowKey::of(&tuple)) {
        let needs_slow_path =
            LINK_HEADER == 0 || config().has(NEEDS_SLOW_PATH) || last_packet().is_some();
        return match source {
            _ if needs_slow_path => false,
            EventSource::Ingress => report::<true>(context, &slot),
            _ => report::<false>(context, &slot),
        };
    }
    let may_have_returned = || {
        source == EventSource::Ingress
            && !is_watching()
            && returning::may_have_left(packet.fingerprint())
    };
    if may_be_wanted(context, &tuple) || may_have_returned() {
        return false;
    }
    // At ingress a packet has a conntrack entry only at a bridge, and there its skb is tracked already.
    if source == EventSource::Ingress {
        if let Some(last) = last_packet() {
            last.set(
                (context.as_ptr() as u64, packet.fingerprint() as u32),
                fields(context).ifindex,
                PacketDirection::Ingress,
                &tuple,
            );
        }
        return true;
    }
    if node_has(Prefilter::OF_PACKETS) {
        clear_last_packet();
    }
    is_watching() || !entry_may_be_wanted(context)
}

#[inline(always)]
fn may_be_wanted(context: &TcContext, tuple: &Tuple) -> bool {
    let (src, dst) = (tuple.src.last_word(), tuple.dst.last_word());
    let (client, hash) = cache().client(dst, tuple.dport);
    let low = skb_low(context);
    // A watch has no filter, and expects TCP from another address only where IPsec has hidden the request's.
    let may_be_for_client =
        !is_watching() || tuple.proto == u32::from(UDP) || config().has(ProbeConfig::IPSEC);
    (!is_watching() && (address_may_match(src) || address_may_match(dst)))
        || (may_be_for_client && (client.get() >> 32) as u32 == hash)
        || cache().tracked(low.into()).skb.get() as u32 == low
}

#[inline(always)]
fn entry_may_be_wanted(context: &TcContext) -> bool {
    let conntrack = Nfct::of(Pointer(context.as_ptr() as u64));
    if !conntrack.has_entry() {
        return false;
    }
    let (src, dst) = conntrack.original_v4();
    address_may_match(src) || address_may_match(dst)
}

/// False if the packet has to take the slow path after all.
#[inline(never)]
fn report<const IS_ARRIVING: bool>(context: &TcContext, slot: &FlowSlot) -> bool {
    let Some(packet) = Ipv4Headers::<{ EthHdr::LEN }>::of(context) else { return false };
    let frame = TcPacket { context, network_at: EthHdr::LEN as u32, has_link_header: true };
    let parsed = Parsed {
        tuple: packet.tuple(),
        fingerprint: packet.fingerprint(),
        at: Ipv4Hdr::LEN as u32,
        available: frame.available(),
        ..Parsed::default()
    };
    let (payload_at, message) = if packet.proto() == TCP {
        let Some(at) = packet.tcp_payload_at(context) else { return false };
        (at, classify(&frame, at, parsed.available.saturating_sub(at)))
    } else {
        (HEADER_BYTES as u32, 0)
    };
    let needed = if parsed.is_dns() { parsed.available } else { payload_at };
    let length = hidden_from_verifier(needed.max(config().snaplen.into()).min(parsed.available));
    if length > FAST_PATH_DATA as u32
        || parsed.is_esp()
        || (IS_ARRIVING && read_ipsec_state(context, &mut DecryptedSection::default()))
    {
        return false;
    }
    let mut meta = packet_meta(context);
    if meta.conntrack.has_entry() && !meta.conntrack.is_short(packet.proto()) {
        return false;
    }
    let priority = touch(slot, &mut meta);
    if priority == EventPriority::Unwanted {
        return false;
    }
    track_skb(&parsed, &meta, if IS_ARRIVING { 0 } else { meta.ifindex });
    let source = if IS_ARRIVING { EventSource::Ingress } else { EventSource::Egress };
    meta.flags |= EventHeader::SHORT_TUPLES | EventHeader::HAS_MACS;
    submit(
        source,
        priority,
        #[inline(always)]
        |record: &mut RingRecord<(), FAST_PATH_DATA, ShortTuple>| {
            fill_header(&mut record.event, &meta);
            if meta.conntrack.has_entry() {
                meta.conntrack.short_tuples(&mut record.entry);
            }
            record.event.message = message;
            frame.describe_skb(&mut record.event);
            packet.copy::<0, _>(&mut record.event.macs);
            match record.data.first_chunk_mut::<HEADER_BYTES>() {
                Some(headers) if length == HEADER_BYTES as u32 => {
                    packet.copy::<{ EthHdr::LEN }, _>(headers);
                    record.event.captured = HEADER_BYTES as u16;
                }
                _ => copy_packet(record, &frame, length),
            }
            let flags = record.data[Ipv4Hdr::LEN + returning::TCP_FLAGS_AT];
            if !IS_ARRIVING && packet.proto() == TCP && returning::opens(flags) {
                returning::remember(parsed.fingerprint, meta.time);
            }
        },
    );
    true
}
