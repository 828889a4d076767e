//! The short ways for the bulk of a node's traffic: IPv4 TCP and UDP, whole and in no tunnel.
//!
//! Such a packet is turned away by hints alone, or reported if its flow is already followed. Either saves most of
//! the helper calls, which are most of a probe's cost. Whatever this is unsure of takes the full way in `tc.rs`.

use core::mem::offset_of;

use aya_ebpf::{EbpfContext, programs::TcContext};
use network_types::{
    eth::{EthHdr, EtherType},
    ip::Ipv4Hdr,
};
use tracer_common::{
    Address, DecryptedSection, EventHeader, EventSource, FlowKey, PLAIN_DATA, Prefilter,
    ProbeConfig, ShortTuple, Tuple,
};

use crate::{
    conntrack::Conntrack,
    crossing::{Way, forget_crossing, last_crossing},
    emit::{copy_packet, place, wanted_bytes},
    flows::Slot,
    follow::{carry, touch},
    frame::{Frame, fields, read_ipsec_state, skb_low, spot},
    kernel::{Pointer, blurred},
    maps::{config, is_watching, memory, prefilter},
    parse::{Bytes, Parsed, TCP, UDP},
    ring::{Interest, Record, fetch_ahead, submit},
};

/// The IP header, the ports, and the word after them.
const HEADER_BYTES: usize = Ipv4Hdr::LEN + 8;
/// With any of these, a followed packet has more done to it than is done here.
const NEEDS_FULL_WAY: u16 = ProbeConfig::WATCH | ProbeConfig::EXPRESSION | ProbeConfig::DIAGNOSTICS;

/// The headers of a plain packet, in place.
#[derive(Clone, Copy)]
struct Plain(usize);

impl Plain {
    /// `None` if its first bytes cannot be read in place.
    #[inline(always)]
    fn at(context: &TcContext, link_header: usize) -> Option<Self> {
        let ip = context.data() + link_header;
        (ip + HEADER_BYTES <= context.data_end()).then_some(Self(ip))
    }

    #[inline(always)]
    fn word(self, offset: usize) -> u32 {
        // SAFETY: every offset here is within the bytes that were checked, and both architectures load unaligned words.
        unsafe { ((self.0 + offset) as *const u32).read_volatile() }
    }

    /// Copies whole words, from within the link's header or those that were checked.
    #[inline(always)]
    fn copy<const N: usize>(self, offset: isize, to: &mut [u8; N]) {
        let from = Self(self.0.wrapping_add_signed(offset));
        for (index, word) in to.as_chunks_mut().0.iter_mut().enumerate() {
            *word = from.word(index * size_of::<u32>()).to_ne_bytes();
        }
    }

    #[inline(always)]
    fn proto(self) -> u8 {
        (self.word(offset_of!(Ipv4Hdr, ttl)) >> 8) as u8
    }

    #[inline(always)]
    fn is_plain(self) -> bool {
        let fragment_bits = (self.word(offset_of!(Ipv4Hdr, id)) >> 16) as u16 & 0x3fffu16.to_be();
        self.word(0) as u8 == 0x45 && fragment_bits == 0 && matches!(self.proto(), TCP | UDP)
    }

    #[inline(always)]
    fn tuple(self) -> Tuple {
        let ports = self.word(Ipv4Hdr::LEN);
        Tuple {
            src: Address::v4(self.word(offset_of!(Ipv4Hdr, src_addr))),
            dst: Address::v4(self.word(offset_of!(Ipv4Hdr, dst_addr))),
            sport: ports as u16,
            dport: (ports >> 16) as u16,
            proto: self.proto().into(),
        }
    }

    /// As [`Parsed`] has it.
    #[inline(always)]
    fn stamp(self) -> u64 {
        let sequence = if self.proto() == TCP { self.word(Ipv4Hdr::LEN + 4) } else { 0 };
        let of_ip = self.word(0) & 0xffff_0000 | self.word(offset_of!(Ipv4Hdr, id)) & 0xffff;
        u64::from(sequence) << 32 | u64::from(of_ip)
    }
}

/// Says whether the packet has been dealt with.
#[inline(always)]
pub(crate) fn settle(context: &TcContext, source: EventSource, link_header: usize) -> bool {
    if fields(context).protocol != EtherType::Ipv4 as u32 || config().has(ProbeConfig::FROM_DROP) {
        return false;
    }
    let Some(packet) = Plain::at(context, link_header) else { return false };
    if !packet.is_plain() {
        return false;
    }
    let tuple = packet.tuple();
    if tuple.proto == u32::from(UDP) && Prefilter::get(&prefilter().tunnel_ports, tuple.dport) {
        return false;
    }
    if let Some(slot) = Slot::find(FlowKey::of(&tuple)) {
        let needs_full_way =
            link_header == 0 || config().has(NEEDS_FULL_WAY) || last_crossing().is_some();
        return match source {
            _ if needs_full_way => false,
            EventSource::Ingress => report::<true>(context, &slot),
            _ => report::<false>(context, &slot),
        };
    }
    if may_be_wanted(context, &tuple) {
        return false;
    }
    // A packet has an entry on its way in only at a bridge, and then it was carried there.
    if source == EventSource::Ingress {
        if let Some(crossing) = last_crossing() {
            crossing.set(
                (context.as_ptr() as u64, packet.stamp() as u32),
                fields(context).ifindex,
                Way::In,
                &tuple,
            );
        }
        return true;
    }
    if prefilter().features != 0 {
        forget_crossing();
    }
    is_watching() || !entry_may_be_wanted(context)
}

#[inline(always)]
fn may_be_wanted(context: &TcContext, tuple: &Tuple) -> bool {
    let (src, dst) = (tuple.src.last_word(), tuple.dst.last_word());
    let (client, hash) = memory().client(dst, tuple.dport);
    let low = skb_low(context);
    prefilter().has_address(src)
        || prefilter().has_address(dst)
        || (client.get() >> 32) as u32 == hash
        || memory().carried(low.into()).skb.get() as u32 == low
}

#[inline(always)]
fn entry_may_be_wanted(context: &TcContext) -> bool {
    let conntrack = Conntrack::of(Pointer(context.as_ptr() as u64));
    if !conntrack.has_entry() {
        return false;
    }
    let (src, dst) = conntrack.original_v4();
    prefilter().has_address(src) || prefilter().has_address(dst)
}

/// False if the packet takes the full way after all.
#[inline(never)]
fn report<const IS_ARRIVING: bool>(context: &TcContext, slot: &Slot) -> bool {
    let Some(packet) = Plain::at(context, EthHdr::LEN) else { return false };
    let frame = Frame { context, network_at: EthHdr::LEN as u32, has_link_header: true };
    let parsed = Parsed {
        tuple: packet.tuple(),
        stamp: packet.stamp(),
        at: Ipv4Hdr::LEN as u32,
        available: frame.available(),
        ..Parsed::default()
    };
    let are_headers_enough = packet.proto() == UDP && !parsed.is_dns() && config().snaplen == 0;
    let length =
        blurred(if are_headers_enough { HEADER_BYTES as u32 } else { wanted_bytes(&parsed) });
    if length > PLAIN_DATA as u32
        || parsed.is_esp()
        || (IS_ARRIVING && read_ipsec_state(context, &mut DecryptedSection::default()))
    {
        return false;
    }
    let mut spot = spot(context);
    if spot.conntrack.has_entry() && !spot.conntrack.is_short(packet.proto()) {
        return false;
    }
    let interest = touch(slot, &mut spot);
    if interest == Interest::None {
        return false;
    }
    carry(&parsed, &spot, if IS_ARRIVING { 0 } else { spot.ifindex });
    let source = if IS_ARRIVING { EventSource::Ingress } else { EventSource::Egress };
    spot.flags |= EventHeader::SHORT_TUPLES | EventHeader::HAS_MACS;
    submit(
        source,
        interest,
        #[inline(always)]
        |record: &mut Record<(), PLAIN_DATA, ShortTuple>| {
            fetch_ahead(record);
            place(&mut record.event, &spot);
            if spot.conntrack.has_entry() {
                spot.conntrack.short_tuples(&mut record.entry);
            }
            frame.describe_skb(&mut record.event);
            packet.copy(-(EthHdr::LEN as isize), &mut record.event.macs);
            match record.data.first_chunk_mut::<HEADER_BYTES>() {
                Some(headers) if length == HEADER_BYTES as u32 => {
                    packet.copy(0, headers);
                    record.event.captured = HEADER_BYTES as u16;
                }
                _ => copy_packet(record, &frame, length),
            }
        },
    );
    true
}
