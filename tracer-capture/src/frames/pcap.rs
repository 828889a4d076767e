//! The format that tcpdump writes (`pcap-savefile(5)`).

use bytes::Buf;

use super::{Clock, Frame, Frames, Interface, MAX_BLOCK, Order};
use crate::{Error, error::damaged};

const FILE_HEADER: usize = 24;
const PACKET_HEADER: usize = 16;
/// Each magic number, and the parts of a second that its files count in.
const MAGICS: [(u32, u64); 2] = [(0xa1b2_c3d4, 1_000_000), (0xa1b2_3c4d, 1_000_000_000)];

fn form(start: &[u8]) -> Option<(Order, u64)> {
    [Order::Little, Order::Big].into_iter().find_map(|order| {
        let (_, per_second) =
            MAGICS.into_iter().find(|(magic, _)| order.u32(start, 0) == Some(*magic))?;
        Some((order, per_second))
    })
}

pub(crate) fn is_pcap(start: &[u8]) -> bool {
    form(start).is_some()
}

impl Frames {
    pub(super) fn begin_pcap(&mut self) -> Result<(), Error> {
        let (true, Some((order, per_second))) = (self.fill(FILE_HEADER)?, form(&self.buffer))
        else {
            return Err(Error::NoPackets);
        };
        // The high half says whether frames end in a checksum.
        let link_type = order.u32(&self.buffer, 20).unwrap_or_default() as u16;
        let clock = Clock { per_second, offset_seconds: 0 };
        self.interfaces.push(Interface { link_type, name: None, clock });
        self.buffer.advance(FILE_HEADER);
        (self.order, self.is_pcap, self.next_offset) = (order, true, FILE_HEADER as u64);
        Ok(())
    }

    pub(super) fn next_of_pcap(&mut self) -> Result<Option<Frame>, Error> {
        self.offset = self.next_offset;
        if !self.fill(PACKET_HEADER)? || self.buffer[..PACKET_HEADER] == [0; PACKET_HEADER] {
            return Ok(None);
        }
        let [seconds, fraction, captured, length] =
            [0, 4, 8, 12].map(|at| self.order.u32(&self.buffer, at).unwrap_or_default());
        if captured as usize > MAX_BLOCK {
            return Err(damaged(format!(
                "a packet claims {captured} bytes, and the limit is {MAX_BLOCK}"
            )));
        }
        let size = PACKET_HEADER + captured as usize;
        if !self.fill(size)? {
            return Ok(None);
        }
        self.next_offset += size as u64;
        let mut bytes = self.buffer.split_to(size).freeze();
        bytes.advance(PACKET_HEADER);
        let time = Clock { offset_seconds: seconds.into(), ..self.interfaces[0].clock }
            .time(fraction.into());
        Ok(Some(Frame {
            time,
            bytes,
            captured: captured as usize,
            length,
            interface: 0,
            order: self.order,
        }))
    }
}
