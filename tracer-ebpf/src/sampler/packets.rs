//! Looks for new calls and for symptoms in the IP, TCP, DNS and ICMP headers of every packet.

use network_types::ip::{IpProto, Ipv4Hdr};
use tracer_common::Address;

use super::{
    connects::take_sampled_connect,
    tables::{AddressPort, SAMPLER, SamplerTables, SenderState, on_reply, on_request, on_symptom},
};
use crate::{
    budget::Trigger,
    conntrack::Nfct,
    kernel::now,
    maps::counters,
    parse::{ACK, DNS_PORT, HeaderWords, RST, SYN, TCP, UDP},
    prefilter::is_tunnel_port,
    requests::{CountedKind, CountedPacket, counted_packet},
};

const ICMP: u8 = IpProto::Icmp as u8;
const ICMP6: u8 = IpProto::Ipv6Icmp as u8;
const SCTP: u8 = IpProto::Sctp as u8;
/// The last four bytes of `::1`.
const LOOPBACK6: u32 = 1u32.to_be();

/// Where a packet is examined.
#[derive(Clone, Copy)]
pub(crate) struct SamplingPoint {
    pub ifindex: u32,
    /// It comes in by this interface, or the node itself sends it.
    pub is_entering: bool,
    /// Its entry, if the node itself sends it.
    pub conntrack: Nfct,
}

/// The fields that both IP versions have. An address is its last four bytes.
struct IpFields {
    src: u32,
    dst: u32,
    proto: u8,
    /// What follows the IP header, in bytes.
    length: u32,
}

/// The trigger that a packet gives its flow, if any. A fragment, and a packet with IP options or extension headers,
/// give one only by being dropped. It is not for a bridge, whose packets have been examined on its ports.
///
/// A call to a loopback address has one as its source too. A packet that `REDIRECT` has sent to the loopback keeps its
/// source, and is examined, since its caller asked for another address.
#[inline(always)]
pub(crate) fn examine(words: &impl HeaderWords, point: SamplingPoint) -> Option<Trigger> {
    let tables = SAMPLER.get(0)?;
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
        transport::<20>(words, &packet, point, tables)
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
        transport::<40>(words, &packet, point, tables)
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

    tables: &SamplerTables,
) -> Option<Trigger> {
    let ports = words.word(AT)?;
    let (from, to) =
        (AddressPort(packet.src, ports as u16), AddressPort(packet.dst, (ports >> 16) as u16));
    // The packet inside is examined on the tunnel's own interface.
    if packet.proto == UDP && is_tunnel_port(to.1) {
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
            };
            // Only where it enters can a bare ACK show anything: that the server's packets bypass the node.
            if point.is_entering || segment.payload > 0 || segment.flags != ACK {
                let counted = fill_counted::<AT>(words, packet, (from, to), point)?;
                (counted.seq, counted.ack) = (segment.seq, u32::from_be(words.word(AT + 8)?));
                (counted.bytes, counted.flags) = (segment.payload, segment.flags);
                counted.message =
                    words.message(AT as u32 + (control >> 4 & 0xf) * 4, segment.payload);
                counted.kind = CountedKind::Tcp;
            }
            tcp(tables, (from, to), &segment, point)
        }
        UDP if from.1 == DNS_PORT || to.1 == DNS_PORT => {
            let header = words.word(AT + 8)?;
            let counted = fill_counted::<AT>(words, packet, (from, to), point)?;
            (counted.seq, counted.kind) = (header, CountedKind::Dns);
            dns(tables, (from, to), header, point, || has_short_name::<AT>(words))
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

/// Leaves the packet's tuple and place for `requests::count_after`.
#[inline(always)]
fn fill_counted<const AT: usize>(
    words: &impl HeaderWords,
    packet: &IpFields,
    (from, to): (AddressPort, AddressPort),
    point: SamplingPoint,
) -> Option<&'static mut CountedPacket> {
    // SAFETY: this is the first use of it for this packet.
    let counted = unsafe { counted_packet() }?;
    let tuple = &mut counted.tuple;
    if AT == Ipv4Hdr::LEN {
        (tuple.src, tuple.dst) = (Address::v4(packet.src), Address::v4(packet.dst));
        counted.ttl = words.word(8)? as u8;
    } else {
        let half = |at| Some(u64::from(words.word(at)?) | u64::from(words.word(at + 4)?) << 32);
        (tuple.src.head, tuple.src.tail) = (half(8)?, half(16)?);
        (tuple.dst.head, tuple.dst.tail) = (half(24)?, half(32)?);
        counted.ttl = (words.word(4)? >> 24) as u8;
    }
    (tuple.sport, tuple.dport, tuple.proto) = (from.1, to.1, packet.proto.into());
    (counted.conntrack, counted.is_entering) = (point.conntrack, point.is_entering);
    Some(counted)
}

struct TcpSegment {
    flags: u8,
    payload: u32,
    seq: u32,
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
    if !point.is_entering || (segment.payload == 0 && flags & SYN == 0) {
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
        return Some(on_request(
            to.hash(),
            from.1.into(),
            take_sampled_connect(tables, from.0, to),
        ));
    }
    if segment.payload == 0 {
        return None;
    }
    let next = segment.seq.wrapping_add(segment.payload);
    if is_known && next.wrapping_sub(sender.next.get()).cast_signed() <= 0 {
        // A retransmission. Whichever end makes it, it is charged to the server's token bucket.
        let server = if tables.known_destination(from).is_some() { from } else { to };
        return Some(on_symptom(server.hash()));
    }
    sender.tag.set(tag);
    sender.next.set(next);
    None
}

/// `header` is the first word of the DNS header: the message's id and its flags.
#[inline(always)]
fn dns(
    tables: &SamplerTables,
    (from, to): (AddressPort, AddressPort),
    header: u32,
    point: SamplingPoint,
    has_short_name: impl FnOnce() -> Option<bool>,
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
    let ends_lookup = header >> 24 & 0xf == NXDOMAIN && has_short_name() == Some(true);
    if ends_lookup || is_truncated {
        tables.known_destination(from)?.mark_suspect(now());
    }
    on_reply(tables, from, request_id(to))
}

/// Whether the question's name has one or two labels. No search path makes such a name, so a resolver tries it last, and an
/// NXDOMAIN for it ends a lookup that has failed.
#[inline(always)]
fn has_short_name<const AT: usize>(words: &impl HeaderWords) -> Option<bool> {
    const QUESTION: usize = 8 + 12;
    // A label has at most 63 bytes, and the mask shows the verifier that.
    let length_at = |offset: usize| Some(words.word(AT + QUESTION + offset)? as usize & 63);
    let second = 1 + length_at(0)?;
    let length = length_at(second)?;
    Some(length == 0 || length_at(second + 1 + length)? == 0)
}
