//! Parses the part of a ring buffer event that all probes share.
//!
//! An event is an [`EventHeader`], two conntrack tuples, a section whose type depends on the probe,
//! and the packet from its IP header on.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use bytes::{Buf, Bytes};
use tracer_common::{EventHeader, EventSource, FailedRequestSection, MessageStart, ShortTuple};
use tracer_model::{
    net::{Endpoint, IfIndex, Mac, Proto, Tuple},
    record::{
        Context, CtEntry, CtEntryState, FailedRequest, Macs, Observation, Point, SkbId, Tracking,
    },
    time::Time,
};
use zerocopy::{FromBytes, TryFromBytes};

use crate::clock::TraceClock;

// From `nf_conntrack_common.h`. In `enum ip_conntrack_info`, the reply direction adds
// `IP_CT_IS_REPLY` to the state.
const IP_CT_IS_REPLY: u8 = 3;
const IPS_CONFIRMED: u16 = 1 << 3;

pub(crate) struct RawEvent {
    pub header: EventHeader,
    /// The conntrack entry's original and reply tuples. Valid only with [`EventHeader::HAS_ENTRY`].
    pub entry: [tracer_common::Tuple; 2],
    pub source: EventSource,
    pub time: Time,
    pub skb: SkbId,
    /// The probe's section, followed by the packet.
    rest: Bytes,
}

impl RawEvent {
    /// `secret` keys the hash that keeps kernel addresses out of the records.
    pub(crate) fn read(mut bytes: Bytes, clock: &TraceClock, secret: &RandomState) -> Option<Self> {
        let header: EventHeader = take(&mut bytes)?;
        let entry = match header.flags & EventHeader::SHORT_TUPLES {
            0 => take(&mut bytes)?,
            _ => take::<[ShortTuple; 2]>(&mut bytes)?.map(Into::into),
        };
        Some(Self {
            header,
            entry,
            source: EventSource::try_read_from_bytes(&[header.source]).ok()?,
            time: clock.at(header.time),
            skb: SkbId(secret.hash_one(header.skb)),
            rest: bytes,
        })
    }

    pub(crate) fn has(&self, flag: u16) -> bool {
        self.header.flags & flag != 0
    }

    pub(crate) fn section<S: FromBytes>(&self) -> Option<S> {
        S::read_from_bytes(self.rest.get(..usize::from(self.header.section_bytes))?).ok()
    }

    pub(crate) fn packet(&self) -> Option<Bytes> {
        let start = usize::from(self.header.section_bytes);
        let range = start..start + usize::from(self.header.captured);
        self.rest.get(range.clone())?;
        Some(self.rest.slice(range))
    }

    /// The packet, as seen at this point.
    pub(crate) fn observation(&self, point: Point) -> Option<Observation> {
        Observation::new(self.context(point), self.packet()?)
    }

    pub(crate) fn failed_request(&self) -> Option<FailedRequest> {
        let section: FailedRequestSection = self.section()?;
        let ((end, request), seen) = (section.description()?, tuple(section.tuple));
        Some(FailedRequest {
            time: self.time,
            tuple: if section.is_from_client != 0 { seen } else { seen.reversed() },
            backend: Endpoint::new(
                section.backend.into(),
                u16::from_be(section.backend_port),
                seen.proto,
            ),
            end,
            waited: Duration::from_micros(section.waited_us.into()),
            request,
            server_ttl: Some(section.server_ttl).filter(|ttl| *ttl != 0),
        })
    }

    fn context(&self, point: Point) -> Context {
        let event = &self.header;
        let has = |flag| self.has(flag);
        let entry = || CtEntry {
            state: match event.ct_info % IP_CT_IS_REPLY {
                0 => CtEntryState::Established,
                1 => CtEntryState::Related,
                _ => CtEntryState::New,
            },
            is_reply: event.ct_info >= IP_CT_IS_REPLY,
            confirmed: event.ct_status & IPS_CONFIRMED != 0,
            original: tuple(self.entry[0]),
            reply: tuple(self.entry[1]),
        };
        let [dst, src]: [[u8; 6]; 2] = zerocopy::transmute!(event.macs);
        Context {
            time: self.time,
            point,
            skb: self.skb,
            link: IfIndex::new(event.ifindex),
            in_link: IfIndex::new(event.in_ifindex),
            route_link: IfIndex::new(event.route_ifindex),
            mark: event.mark,
            macs: has(EventHeader::HAS_MACS).then_some(Macs { dst: Mac(dst), src: Mac(src) }),
            gso_size: event.gso_size,
            length_kib: event.length_kib,
            inner_at: (event.inner_at != 0).then_some(event.inner_at),
            tracking: match (has(EventHeader::HAS_ENTRY), has(EventHeader::UNTRACKED)) {
                (true, _) => Tracking::Entry(entry()),
                (_, true) => Tracking::Untracked,
                _ => Tracking::None,
            },
            message: MessageStart::from_bits(event.message),
            nat: None,
            esp: None,
        }
    }
}

fn take<T: FromBytes>(bytes: &mut Bytes) -> Option<T> {
    let (value, _) = T::read_from_prefix(bytes).ok()?;
    bytes.advance(size_of::<T>());
    Some(value)
}

pub(crate) fn tuple(raw: tracer_common::Tuple) -> Tuple {
    Tuple {
        proto: Proto(raw.proto as u8),
        src: raw.src.into(),
        sport: u16::from_be(raw.sport),
        dst: raw.dst.into(),
        dport: u16::from_be(raw.dport),
    }
}

/// The tuple with 0 for its higher port, which is taken for the client's ephemeral one.
pub(crate) fn without_client_port(tuple: Tuple) -> Tuple {
    if tuple.sport > tuple.dport {
        Tuple { sport: 0, ..tuple }
    } else {
        Tuple { dport: 0, ..tuple }
    }
}

/// A NUL-terminated string from a fixed-size kernel array.
pub(crate) fn text(text: &[u8]) -> String {
    let bytes = text.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(bytes).into_owned()
}
