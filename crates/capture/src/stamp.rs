//! The last word of a frame's comment: which record the frame is, and an observation's context.

use std::net::IpAddr;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD as BASE64};
use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use tracer_model::{
    net::{IfIndex, Proto, Tuple},
    packet::{MessageClass, MessageStart},
    record::{Context, CtEntry, CtEntryState, Esp, Macs, SkbId, Tracking},
};

use super::{Error, TraceId, VERSION, error::damaged};

const PREFIX: &str = "viptrace";
/// Room for the longest stamp of this version, and for fields that are added to it.
const MAX_BYTES: usize = 384;

const HAS_MACS: u8 = 1;
const NAT_REPEATED: u8 = 1 << 1;
const IS_REPLY: u8 = 1 << 2;
const CONFIRMED: u8 = 1 << 3;
const HAS_OVS_ENTRY: u8 = 1 << 4;
const HAS_ESP: u8 = 1 << 5;
const HAS_MESSAGE: u8 = 1 << 6;

/// Where a reader keeps a point or a NAT explanation that a note has defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SlotId(pub u16);

impl SlotId {
    pub(crate) const INGRESS: Self = Self(0);
    pub(crate) const EGRESS: Self = Self(1);
    pub(crate) const FIRST_FREE: Self = Self(2);
    pub(crate) const COUNT: u16 = 4096;
}

#[derive(Clone, Debug)]
pub(crate) struct FrameStamp {
    pub trace: TraceId,
    /// Counts the trace's frames, through all its files.
    pub number: u64,
    /// Of the frame's payload, as it was written.
    pub length: u32,
    pub kind: FrameKind,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every frame is an observation")]
pub(crate) enum FrameKind {
    /// A note, or its last piece.
    Note,
    Piece,
    /// The context lacks its time, point and NAT, and its MACs are zeros.
    Observation(Context, SlotRefs),
    Unknown,
}

/// The parts of a context that notes define.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlotRefs {
    pub point: SlotId,
    pub nat: Option<SlotId>,
    /// The live observation had no NAT explanation; this is the one from an earlier file.
    pub nat_repeated: bool,
}

/// The bytes of a stamp that is being written.
#[derive(Default)]
pub(crate) struct StampBuilder(Vec<u8>);

impl StampBuilder {
    fn begin(&mut self, kind: u8, (trace, number): (TraceId, u64), length: usize) {
        self.0.clear();
        self.0.put_u8(kind);
        self.0.put_u32_le(trace.0);
        self.0.put_u64_le(number);
        self.0.put_u32_le(length as u32);
    }

    pub(crate) fn note(&mut self, id: (TraceId, u64), length: usize, is_last: bool) {
        self.begin(if is_last { 0 } else { 1 }, id, length);
    }

    pub(crate) fn observation(
        &mut self,
        id: (TraceId, u64),
        length: usize,
        at: &Context,
        slot_refs: SlotRefs,
    ) {
        self.begin(2, id, length);
        let out = &mut self.0;
        let (entry, zone) = match &at.tracking {
            Tracking::Ovs { zone, entry } => (Some(entry), Some(*zone)),
            other => (other.entry(), None),
        };
        let has_message = at.message.class != MessageClass::Unread;
        let flags = [
            (HAS_MACS, at.macs.is_some()),
            (NAT_REPEATED, slot_refs.nat_repeated),
            (IS_REPLY, entry.is_some_and(|entry| entry.is_reply)),
            (CONFIRMED, entry.is_some_and(|entry| entry.confirmed)),
            (HAS_OVS_ENTRY, zone.is_some()),
            (HAS_ESP, at.esp.is_some()),
            (HAS_MESSAGE, has_message),
        ];
        out.put_u8(flags.into_iter().filter(|(_, on)| *on).map(|(flag, _)| flag).sum());
        out.put_u16_le(slot_refs.point.0);
        out.put_u16_le(slot_refs.nat.map_or(0, |slot| slot.0));
        out.put_u64_le(at.skb.0);
        for link in [at.link, at.in_link, at.route_link] {
            out.put_u32_le(link.map_or(0, IfIndex::get));
        }
        out.put_u32_le(at.mark);
        out.put_u16_le(at.gso_size);
        out.put_u16_le(at.length_kib);
        out.put_u16_le(at.inner_at.unwrap_or(0));
        // A release that knows no entries of Open vSwitch's reads the packet as having none.
        if let Some(zone) = zone {
            out.put_u8(0);
            out.put_u16_le(zone);
        }
        out.put_u8(match entry.map(|entry| entry.state) {
            None => u8::from(at.tracking == Tracking::Untracked),
            Some(CtEntryState::New) => 2,
            Some(CtEntryState::Established) => 3,
            Some(CtEntryState::Related) => 4,
        });
        if let Some(entry) = entry {
            put_tuple(out, &entry.original);
            put_tuple(out, &entry.reply);
        }
        if let Some(esp) = at.esp {
            put_tuple(out, &esp.outer);
            out.put_u32_le(esp.spi);
        }
        if has_message {
            out.put_u16_le(at.message.to_bits());
        }
    }

    pub(crate) fn append_to(&self, comment: &mut Vec<u8>) {
        const { assert!(VERSION < 10) };
        comment.put_u8(b' ');
        comment.put_slice(PREFIX.as_bytes());
        comment.put_slice(&[b'0' + VERSION as u8, b':']);
        let start = comment.len();
        comment.resize(start + 2 * self.0.len(), 0);
        let length = BASE64.encode_slice(&self.0, &mut comment[start..]).unwrap_or_default();
        comment.truncate(start + length);
    }
}

fn put_tuple(out: &mut Vec<u8>, tuple: &Tuple) {
    out.put_u8(tuple.proto.0);
    for (address, port) in [(tuple.src, tuple.sport), (tuple.dst, tuple.dport)] {
        out.put_u8(if address.is_ipv4() { 4 } else { 6 });
        match address {
            IpAddr::V4(address) => out.put_slice(&address.octets()),
            IpAddr::V6(address) => out.put_slice(&address.octets()),
        }
        out.put_u16_le(port);
    }
}

impl FrameStamp {
    /// `None` if the comment has no stamp.
    pub(crate) fn find(comment: &[u8]) -> Option<Result<Self, Error>> {
        let (version, text) = words_from_the_last(comment).find_map(|word| {
            let word = word.strip_prefix(PREFIX.as_bytes())?;
            let (version, text) = word.split_at(word.iter().position(|&byte| byte == b':')?);
            Some((str::from_utf8(version).ok()?.parse::<u32>().ok()?, text[1..].trim_ascii_end()))
        })?;
        if version > VERSION {
            return Some(Err(Error::Newer(version)));
        }
        // What lies beyond can only be fields of a later release.
        let text = text.get(..MAX_BYTES / 3 * 4).unwrap_or(text);
        let mut bytes = [0; MAX_BYTES];
        let length = BASE64.decode_slice(text, &mut bytes).ok();
        let stamp = length.and_then(|length| Self::parse(&bytes[..length]));
        Some(stamp.ok_or_else(|| damaged("a packet's comment has been changed")))
    }

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        let kind = bytes.try_get_u8().ok()?;
        Some(Self {
            trace: TraceId(bytes.try_get_u32_le().ok()?),
            number: bytes.try_get_u64_le().ok()?,
            length: bytes.try_get_u32_le().ok()?,
            kind: match kind {
                0 => FrameKind::Note,
                1 => FrameKind::Piece,
                2 => observation(bytes)?,
                _ => FrameKind::Unknown,
            },
        })
    }
}

fn words_from_the_last(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let starts = memchr::memrchr2_iter(b' ', b'\n', text).map(|gap| gap + 1).chain([0]);
    starts.scan(text.len(), |end, start| {
        Some(&text[start..std::mem::replace(end, start.saturating_sub(1))])
    })
}

fn observation(mut bytes: &[u8]) -> Option<FrameKind> {
    const FIXED: usize = 36;
    let mut fixed = bytes.split_off(..FIXED)?;
    let flags = fixed.get_u8();
    let has = |flag| flags & flag != 0;
    let slot_refs = SlotRefs {
        point: SlotId(fixed.get_u16_le()),
        nat: Some(SlotId(fixed.get_u16_le())).filter(|slot| slot.0 != 0),
        nat_repeated: has(NAT_REPEATED),
    };
    let mut context = Context {
        skb: SkbId(fixed.get_u64_le()),
        link: IfIndex::new(fixed.get_u32_le()),
        in_link: IfIndex::new(fixed.get_u32_le()),
        route_link: IfIndex::new(fixed.get_u32_le()),
        mark: fixed.get_u32_le(),
        gso_size: fixed.get_u16_le(),
        length_kib: fixed.get_u16_le(),
        inner_at: Some(fixed.get_u16_le()).filter(|&at| at != 0),
        tracking: tracking(fixed.get_u8(), flags, &mut bytes)?,
        macs: has(HAS_MACS).then(Macs::default),
        ..Context::default()
    };
    if has(HAS_OVS_ENTRY) {
        let zone = bytes.try_get_u16_le().ok()?;
        let entry = *tracking(bytes.try_get_u8().ok()?, flags, &mut bytes)?.entry()?;
        context.tracking = Tracking::Ovs { zone, entry };
    }
    if has(HAS_ESP) {
        context.esp = Some(Esp { outer: tuple(&mut bytes)?, spi: bytes.try_get_u32_le().ok()? });
    }
    if has(HAS_MESSAGE) {
        context.message = MessageStart::from_bits(bytes.try_get_u16_le().ok()?);
    }
    Some(FrameKind::Observation(context, slot_refs))
}

fn tracking(number: u8, flags: u8, bytes: &mut &[u8]) -> Option<Tracking> {
    let state = match number {
        0 => return Some(Tracking::None),
        1 => return Some(Tracking::Untracked),
        2 => CtEntryState::New,
        3 => CtEntryState::Established,
        4 => CtEntryState::Related,
        _ => return None,
    };
    let (original, reply) = (tuple(bytes)?, tuple(bytes)?);
    let (is_reply, confirmed) = (flags & IS_REPLY != 0, flags & CONFIRMED != 0);
    Some(Tracking::Entry(CtEntry { state, is_reply, confirmed, original, reply }))
}

fn tuple(bytes: &mut &[u8]) -> Option<Tuple> {
    let proto = Proto(bytes.try_get_u8().ok()?);
    let mut end = || {
        let address = match bytes.try_get_u8().ok()? {
            4 => IpAddr::V4(bytes.try_get_u32().ok()?.into()),
            6 => IpAddr::V6(bytes.try_get_u128().ok()?.into()),
            _ => return None,
        };
        Some((address, bytes.try_get_u16_le().ok()?))
    };
    let ((src, sport), (dst, dport)) = (end()?, end()?);
    Some(Tuple { proto, src, sport, dst, dport })
}
