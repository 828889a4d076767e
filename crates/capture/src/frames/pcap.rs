//! The format that tcpdump writes (`pcap-savefile(5)`).

use bytes::Buf;

use super::{
    CaptureInterface, CapturedFrame, FrameReader, MAX_KEPT, frame::TimestampFormat, magic::form,
};
use crate::{Error, error::damaged};

const FILE_HEADER: usize = 24;
const PACKET_HEADER: usize = 16;

/// With the version, 2.4, it cannot be a packet's time but for one microsecond in the year 2055.
fn is_file_header(start: &[u8]) -> bool {
    form(start)
        .is_some_and(|(order, _)| [4, 6].map(|at| order.u16(start, at)) == [Some(2), Some(4)])
}

impl FrameReader {
    pub(super) fn begin_pcap(&mut self) -> Result<(), Error> {
        let (true, Some((order, per_second))) = (self.fill(FILE_HEADER)?, form(&self.buffer))
        else {
            return Err(Error::NoPackets);
        };
        // The high half says whether frames end in a checksum.
        let link_type = order.u32(&self.buffer, 20).unwrap_or_default() as u16;

        let timestamps = TimestampFormat { per_second: per_second.into(), offset_seconds: 0 };
        self.interfaces = vec![CaptureInterface { link_type, name: None, timestamps }];
        self.buffer.advance(FILE_HEADER);
        (self.order, self.is_pcap) = (order, true);
        self.next_offset += FILE_HEADER as u64;
        Ok(())
    }

    pub(super) fn next_of_pcap(&mut self) -> Result<Option<CapturedFrame>, Error> {
        // `zcat` joins the files of a rotation with their headers.
        while self.fill(PACKET_HEADER)? && is_file_header(&self.buffer) && self.fill(FILE_HEADER)? {
            self.begin_pcap()?;
        }
        self.offset = self.next_offset;
        if !self.fill(PACKET_HEADER)? || self.buffer[..PACKET_HEADER] == [0; PACKET_HEADER] {
            return Ok(None);
        }
        let [seconds, fraction, captured, length] =
            [0, 4, 8, 12].map(|at| self.order.u32(&self.buffer, at).unwrap_or_default());
        let size = PACKET_HEADER.saturating_add(captured as usize);
        // pcap has nothing to check a length against, and one that is damaged is mostly far too large.
        let is_long = size > MAX_KEPT;
        if is_long && captured > length {
            return Err(damaged(format!("a packet claims {captured} bytes, and had {length}")));
        }
        let Some(mut bytes) = self.take(size)? else {
            let overrun =
                damaged(format!("a packet claims {captured} bytes, and the file ends first"));
            return if is_long { Err(overrun) } else { Ok(None) };
        };
        self.next_offset += size as u64;
        bytes.advance(PACKET_HEADER);
        let format =
            TimestampFormat { offset_seconds: seconds.into(), ..self.interfaces[0].timestamps };
        let (time, captured) = (format.time(fraction.into()), bytes.len());
        Ok(Some(CapturedFrame { time, captured, bytes, length, interface: 0, order: self.order }))
    }
}
