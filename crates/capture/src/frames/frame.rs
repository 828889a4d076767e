//! A packet of a pcap or pcapng file, and how its file encodes numbers and times.

use std::sync::Arc;

use bytes::Bytes;
use tracer_model::time::Time;

use crate::block::COMMENT;

const NANOS: u128 = 1_000_000_000;

#[derive(Clone)]
pub(crate) struct CaptureInterface {
    /// As in the list at tcpdump.org/linktypes.html.
    pub link_type: u16,
    pub name: Option<Arc<str>>,
    pub(super) timestamps: TimestampFormat,
}

pub(crate) struct CapturedFrame {
    pub time: Time,
    /// The packet, and then the block's options.
    pub(super) bytes: Bytes,
    pub(super) captured: usize,
    /// Before it was cut.
    pub length: u32,
    /// Its interface's index among those of the section.
    pub interface: u32,
    pub(super) order: FileByteOrder,
}

impl CapturedFrame {
    pub(crate) fn comments(&self) -> impl Iterator<Item = &[u8]> {
        let options = self.bytes.get(self.captured.next_multiple_of(4)..).unwrap_or_default();
        self.order.options(options).filter(|(code, _)| *code == COMMENT).map(|(_, text)| text)
    }

    pub(crate) fn data(&self) -> &[u8] {
        &self.bytes[..self.captured]
    }

    pub(crate) fn into_data(mut self) -> Bytes {
        self.bytes.truncate(self.captured);
        self.bytes
    }
}

#[derive(Clone, Copy)]
pub(super) enum FileByteOrder {
    Little,
    Big,
}

impl FileByteOrder {
    /// The field's bytes, the least significant first.
    pub(super) fn field<const N: usize>(self, bytes: &[u8], at: usize) -> Option<[u8; N]> {
        let mut field: [u8; N] = *bytes.get(at..)?.first_chunk()?;
        if matches!(self, Self::Big) {
            field.reverse();
        }
        Some(field)
    }

    pub(super) fn u16(self, bytes: &[u8], at: usize) -> Option<u16> {
        self.field(bytes, at).map(u16::from_le_bytes)
    }

    pub(super) fn u32(self, bytes: &[u8], at: usize) -> Option<u32> {
        self.field(bytes, at).map(u32::from_le_bytes)
    }

    pub(super) fn options(self, mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
        std::iter::from_fn(move || {
            let code = self.u16(bytes, 0).filter(|&code| code != 0)?;
            let length = usize::from(self.u16(bytes, 2)?);
            let value = bytes.get(4..4 + length)?;
            bytes = bytes.get(4 + length.next_multiple_of(4)..).unwrap_or_default();
            Some((code, value))
        })
    }
}

/// How an interface counts time.
#[derive(Clone, Copy)]
pub(super) struct TimestampFormat {
    pub(super) per_second: u128,
    pub(super) offset_seconds: i64,
}

impl TimestampFormat {
    pub(super) fn time(self, count: u64) -> Time {
        let nanos = match self.per_second {
            NANOS => count.into(),
            per_second => u128::from(count) * NANOS / per_second,
        };
        let nanos = nanos as i128 + i128::from(self.offset_seconds) * NANOS as i128;
        Time(nanos.clamp(0, u64::MAX.into()) as u64)
    }
}
