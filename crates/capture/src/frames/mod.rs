//! Finds the packets among pcapng's blocks, or in a pcap file, as any program may have written them.
//!
//! It asks its input for more only when it has no whole block, and checks a length before it allocates.

mod frame;
mod magic;
mod pcap;

use std::io::{self, Read};

use bytes::{Buf, Bytes, BytesMut};
pub(crate) use frame::{CaptureInterface, CapturedFrame};
use frame::{FileByteOrder, TimestampFormat};
use magic::foreign;
pub(crate) use magic::is_pcap;
use tracer_model::time::Time;

use super::{
    Error,
    block::{
        BYTE_ORDER, INTERFACE, NAME, OBSOLETE_PACKET, PACKET, RESOLUTION, SECTION, SIMPLE_PACKET,
        TIME_OFFSET,
    },
    error::{Limit, damaged},
    note,
};

/// Of a longer block or packet, only this much is kept.
const MAX_KEPT: usize = 1 << 20;
const CHUNK: usize = 64 << 10;
/// A block's type, its length, and its length again.
const FRAMING: usize = 12;

pub(crate) struct FrameReader {
    input: Box<dyn Read + Send>,
    buffer: BytesMut,
    /// Where the last block starts, and where the next does.
    pub offset: u64,
    next_offset: u64,
    /// That of the last packet.
    time: Time,
    order: FileByteOrder,
    interfaces: Vec<CaptureInterface>,
    /// It is in the older format, which has one interface and no blocks.
    is_pcap: bool,
    /// It has the interface that viptrace writes its notes on.
    pub has_notes: bool,
}

impl FrameReader {
    pub(crate) fn new(input: Box<dyn Read + Send>) -> Self {
        let (buffer, offset, next_offset, time, interfaces, is_pcap, has_notes) =
            Default::default();
        let order = FileByteOrder::Little;
        Self { input, buffer, offset, next_offset, time, order, interfaces, is_pcap, has_notes }
    }

    /// That of the frame which was given last.
    pub(crate) fn interface_of(&self, frame: &CapturedFrame) -> &CaptureInterface {
        &self.interfaces[frame.interface as usize]
    }

    pub(crate) fn first_link_type(&self) -> u16 {
        self.interfaces.first().map_or(0, |interface| interface.link_type)
    }

    /// At the end, whether that came in the middle of a frame.
    pub(crate) fn is_cut_short(&self) -> bool {
        self.buffer.iter().any(|&byte| byte != 0)
    }

    /// `None` at the end, even one in the middle of a block.
    pub(crate) fn next(&mut self) -> Result<Option<CapturedFrame>, Error> {
        if self.next_offset == 0 && self.fill(FRAMING)? && is_pcap(&self.buffer) {
            self.begin_pcap()?;
        }
        if self.is_pcap {
            return self.next_of_pcap();
        }
        while let Some((kind, body)) = self.block()? {
            match kind {
                SECTION if self.order.u16(&body, 4) != Some(1) => {
                    return Err(Error::Foreign(
                        "it is not in version 1 of pcapng; save it again with editcap",
                    ));
                }
                SECTION => self.interfaces.clear(),
                INTERFACE => self.interface(&body)?,
                PACKET | OBSOLETE_PACKET | SIMPLE_PACKET => {
                    let wrong = || damaged("a packet overruns its block or has no interface");
                    let frame = self.packet(kind, body).ok_or_else(wrong)?;
                    self.time = frame.time;
                    return Ok(Some(frame));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Whether that many bytes could be had.
    fn fill(&mut self, wanted: usize) -> Result<bool, Error> {
        while self.buffer.len() < wanted {
            let held = self.buffer.len();
            self.buffer.resize(held + CHUNK, 0);
            let read = self.input.read(&mut self.buffer[held..]);
            self.buffer.truncate(held + read.as_ref().map_or(0, |count| *count));
            match read.map_err(|error| (error.kind(), error)) {
                Ok(0) | Err((io::ErrorKind::UnexpectedEof, _)) => return Ok(false),
                Ok(_) | Err((io::ErrorKind::Interrupted, _)) => {}
                Err((io::ErrorKind::InvalidInput, error)) => {
                    return Err(damaged(error.to_string()));
                }
                Err((_, error)) => return Err(Error::Io(error)),
            }
        }
        Ok(true)
    }

    fn block(&mut self) -> Result<Option<(u32, Bytes)>, Error> {
        self.offset = self.next_offset;
        let has_head = self.fill(FRAMING)?;
        let is_section = self.buffer.starts_with(&SECTION.to_le_bytes());
        if self.offset == 0 && !is_section {
            return Err(foreign(&self.buffer));
        }
        // A machine that crashes can leave a file that ends in zeros.
        if !has_head || self.buffer[..FRAMING] == [0; FRAMING] {
            return Ok(None);
        }
        if is_section {
            let fits = |order: &FileByteOrder| order.u32(&self.buffer, 8) == Some(BYTE_ORDER);
            self.order = [FileByteOrder::Little, FileByteOrder::Big]
                .into_iter()
                .find(fits)
                .ok_or_else(|| damaged("a section has no byte order"))?;
        }
        let [kind, length] = [0, 4].map(|at| self.order.u32(&self.buffer, at).unwrap_or_default());
        let size = length as usize;
        if size < FRAMING || !size.is_multiple_of(4) {
            return Err(damaged(format!(
                "a block claims {size} bytes, and must have a multiple of 4, from {FRAMING} up"
            )));
        }
        // A length that is damaged is mostly far too large, and must not pass for a file that was cut short.
        let is_long = size - 4 > MAX_KEPT;
        if !is_long && !self.fill(size)? {
            return Ok(None);
        }
        let (Some(mut body), true) = (self.take(size - 4)?, self.fill(4)?) else {
            return Err(damaged(format!("a block claims {size} bytes, and the file ends first")));
        };
        match self.order.u32(&self.buffer, 0) {
            Some(0) if !is_long => return Ok(None),
            Some(again) if again == length => self.buffer.advance(4),
            _ => return Err(damaged("a block's two lengths differ")),
        }
        self.next_offset += u64::from(length);
        body.advance(8);
        Ok(Some((kind, body)))
    }

    /// Consumes so many bytes, and gives as many of them as are kept. `None` if the input ends first.
    fn take(&mut self, size: usize) -> Result<Option<Bytes>, Error> {
        let kept = size.min(MAX_KEPT);
        if !self.fill(kept)? {
            return Ok(None);
        }
        let (bytes, mut rest) = (self.buffer.split_to(kept).freeze(), size - kept);
        while rest > 0 {
            if !self.fill(1)? {
                return Ok(None);
            }
            let count = rest.min(self.buffer.len());
            self.buffer.advance(count);
            rest -= count;
        }
        Ok(Some(bytes))
    }

    fn interface(&mut self, body: &[u8]) -> Result<(), Error> {
        if self.interfaces.len() >= Limit::Interfaces.value() {
            return Err(Error::OverLimit(Limit::Interfaces));
        }
        let mut timestamps = TimestampFormat { per_second: 1_000_000, offset_seconds: 0 };
        let mut name = None;
        for option in self.order.options(body.get(8..).unwrap_or_default()) {
            match option {
                (RESOLUTION, &[power]) => {
                    let base: u128 = if power & 0x80 == 0 { 10 } else { 2 };
                    timestamps.per_second = base.saturating_pow((power & 0x7f).into());
                }
                (NAME, value) => {
                    name = Some(String::from_utf8_lossy(value).trim_end_matches('\0').into())
                }
                (TIME_OFFSET, value) => {
                    timestamps.offset_seconds =
                        self.order.field(value, 0).map_or(0, i64::from_le_bytes);
                }
                _ => {}
            }
        }
        self.has_notes |= name.as_deref() == Some(note::INTERFACE);
        let link_type = self.order.u16(body, 0).unwrap_or_default();
        self.interfaces.push(CaptureInterface { link_type, name, timestamps });
        Ok(())
    }

    fn packet(&self, kind: u32, mut body: Bytes) -> Option<CapturedFrame> {
        let word = |at| self.order.u32(&body, at);
        let interface = match kind {
            SIMPLE_PACKET => 0,
            OBSOLETE_PACKET => self.order.u16(&body, 0)?.into(),
            _ => word(0)?,
        };
        let timestamps = self.interfaces.get(interface as usize)?.timestamps;
        let (fixed, time, captured, length) = if kind == SIMPLE_PACKET {
            (4, self.time, word(0)?, word(0)?)
        } else {
            let time = timestamps.time(u64::from(word(4)?) << 32 | u64::from(word(8)?));
            (20, time, word(12)?, word(16)?)
        };
        let room = body.len().checked_sub(fixed)?;
        let may_be_shorter = kind == SIMPLE_PACKET || body.len() + 8 == MAX_KEPT;
        if captured as usize > room && !may_be_shorter {
            return None;
        }
        body.advance(fixed);
        let captured = room.min(captured as usize);
        Some(CapturedFrame { time, bytes: body, captured, length, interface, order: self.order })
    }
}
