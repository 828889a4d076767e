//! What one pass over an ordinary capture shows of when and where it was made.

use std::{fs::File, path::Path, time::Duration};

use tracer_model::{
    packet::{Ip, Transport},
    time::Time,
};

use super::sketch::{BottomKSketch, Overlap};
use crate::{
    file::unpack,
    frames::FrameReader,
    import::{FrameDirection, ImportedPacket},
};

/// Frames from different processors reach a file up to this far out of order. TCP takes longer to send again.
const REORDERING: Duration = Duration::from_millis(50);
/// A packet or two can come in at the end of one file, and leave at the start of the next.
const MIN_SHARED: usize = 3;
const TCP_HEADER: usize = 20;

#[derive(Clone, Default)]
pub(super) struct Extent {
    pub first: Time,
    pub last: Time,
    pub count: u64,
    link_type: u16,
    is_directed: bool,
    packets: BottomKSketch,
    /// Each pair of hosts, with the interface and the MAC addresses that their packets had there.
    conversations: BottomKSketch,
}

impl Extent {
    /// As far as the file can be read. Its reader will say what is wrong with the rest.
    pub(super) fn of(path: &Path) -> Self {
        let mut extent = Self::default();
        let Ok(input) = File::open(path).and_then(|file| unpack(Box::new(file))) else {
            return extent;
        };
        let mut frames = FrameReader::new(input);
        while let Ok(Some(frame)) = frames.next() {
            let (time, link_type) = (frame.time, frames.interface_of(&frame).link_type);
            let Ok(packet) = ImportedPacket::of(frame, link_type) else { continue };
            if extent.count == 0 {
                (extent.first, extent.link_type) = (time, frames.first_link_type());
            }
            (extent.last, extent.count) = (extent.last.max(time), extent.count + 1);
            extent.add(&packet);
        }
        extent
    }

    /// Whether one run of tcpdump can have written this, and then that. `next` begins no earlier.
    pub(super) fn may_precede(&self, next: &Self) -> bool {
        let longer = self.last.since(self.first).max(next.last.since(next.first));
        self.link_type == next.link_type
            && self.last.since(next.first) <= REORDERING.min(longer / 4)
            && !self.has_packets_of(next)
    }

    /// Whether both saw some pair of hosts in the same way.
    pub(super) fn is_from_same_place(&self, other: &Self) -> bool {
        self.conversations.overlap(&other.conversations).shared > 0
    }

    pub(super) fn extend(&mut self, next: &Self) {
        (self.last, self.count) = (self.last.max(next.last), self.count + next.count);
        self.packets.extend(&next.packets);
        self.conversations.extend(&next.conversations);
    }

    /// Whether the two hold the same packets, as captures from the two ends of a connection do, whatever their
    /// clocks say.
    fn has_packets_of(&self, next: &Self) -> bool {
        let Overlap { shared, of } = self.packets.overlap(&next.packets);
        let is_one_hop = !self.is_directed && next.first.since(self.first) < REORDERING;
        shared * 2 >= of && shared >= if is_one_hop { 1 } else { MIN_SHARED }
    }

    fn add(&mut self, packet: &ImportedPacket) {
        let ImportedPacket { link, headers, .. } = packet;
        self.is_directed |= link.direction != FrameDirection::Unknown;
        let wire = headers.wire();
        let mut ends = [(wire.src, link.macs.src), (wire.dst, link.macs.dst)];
        if link.direction == FrameDirection::Unknown {
            ends.sort_unstable();
        }
        // These look the same on every node.
        if !wire.dst.is_loopback() && !wire.dst.is_multicast() && !link.is_for_group {
            self.conversations.add((link.index, link.direction, ends));
        }
        if let Some(options) = distinguishing_bytes(packet) {
            self.packets.add((headers.tuple, headers.fingerprint(), options));
        }
    }
}

/// What tells a packet from its retransmission, beside its fingerprint. `None` if nothing is sure to.
fn distinguishing_bytes(
    ImportedPacket { bytes, headers, inner_at, .. }: &ImportedPacket,
) -> Option<&[u8]> {
    match headers.transport {
        Transport::Echo { .. } => Some(&[]),
        Transport::Tcp { .. } if headers.id != 0 => Some(&[]),
        // Its options, for their timestamp.
        Transport::Tcp { .. } => {
            let ip_at = usize::from(inner_at.unwrap_or(0));
            let start = ip_at + Ip::parse(bytes.get(ip_at..)?)?.header_length + TCP_HEADER;
            bytes.get(start..headers.end.into()).filter(|options| !options.is_empty())
        }
        // Any other stream of datagrams repeats itself as the identifier wraps round.
        Transport::Udp { .. } if headers.id != 0 && headers.is_dns() => Some(&[]),
        _ => None,
    }
}
