//! Makes the files that tcpdump would write.

pub(crate) const ETHERNET: u32 = 1;
pub(crate) const RAW: u32 = 101;
pub(crate) const COOKED2: u32 = 276;

pub(crate) const SECOND: u64 = 1_000_000;
const BEGINNING: u64 = 1_700_000_000 * SECOND;

/// The last byte of an address in 10.0.0.0/24, and a port.
pub(crate) type End = (u8, u16);

/// Its time is in microseconds from the beginning.
pub(crate) type Frame = (u64, Vec<u8>);

pub(crate) fn file(link_type: u32, frames: &[Frame]) -> Vec<u8> {
    let mut bytes =
        [0xa1b2_c3d4, 0x0004_0002, 0, 0, 262_144, link_type].map(u32::to_le_bytes).concat();
    for (time, frame) in frames {
        let (time, length) = (BEGINNING + time, frame.len() as u32);
        let header = [(time / SECOND) as u32, (time % SECOND) as u32, length, length];
        bytes.extend(header.map(u32::to_le_bytes).as_flattened());
        bytes.extend(frame);
    }
    bytes
}

pub(crate) fn ethernet(ether_type: u16, content: &[u8]) -> Vec<u8> {
    [&[2; 12][..], &ether_type.to_be_bytes(), content].concat()
}

/// As `tcpdump -i any` has an IPv4 packet.
pub(crate) fn cooked(interface: u8, is_outgoing: bool, packet: &[u8]) -> Vec<u8> {
    let kind = if is_outgoing { 4 } else { 0 };
    let header = [8, 0, 0, 0, 0, 0, 0, interface, 0, 1, kind, 6, 2, 0, 0, 0, 0, packet[15], 0, 0];
    [&header, packet].concat()
}

/// IPv4 packets, each with an identifier of its own.
#[derive(Default)]
pub(crate) struct Traffic(Vec<Frame>);

impl Traffic {
    pub(crate) fn frames(&self) -> Vec<Frame> {
        let mut frames = self.0.clone();
        frames.sort();
        frames
    }

    fn ip(&mut self, time: u64, [from, to]: [u8; 2], proto: u8, content: &[u8]) {
        let words = [20 + content.len() as u16, self.0.len() as u16 + 1].map(u16::to_be_bytes);
        let rest = [0x40, 0, 64, proto, 0, 0, 10, 0, 0, from, 10, 0, 0, to];
        self.0.push((time, [&[0x45, 0], words.as_flattened(), &rest, content].concat()));
    }

    pub(crate) fn udp(&mut self, time: u64, [from, to]: [End; 2], payload: &[u8]) {
        let header = [from.1, to.1, 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
        self.ip(time, [from.0, to.0], 17, &[header.as_flattened(), payload].concat());
    }

    pub(crate) fn tcp(
        &mut self,
        time: u64,
        [from, to]: [End; 2],
        numbers: [u32; 2],
        flags: u8,
        data: &[u8],
    ) {
        let (ports, numbers) =
            ([from.1, to.1].map(u16::to_be_bytes), numbers.map(u32::to_be_bytes));
        let rest = [0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
        let segment = [ports.as_flattened(), numbers.as_flattened(), &rest, data].concat();
        self.ip(time, [from.0, to.0], 6, &segment);
    }

    pub(crate) fn echo(&mut self, time: u64, hosts: [u8; 2], is_request: bool, seq: u16) {
        let [high, low] = seq.to_be_bytes();
        self.ip(time, hosts, 1, &[if is_request { 8 } else { 0 }, 0, 0, 0, 0, 7, high, low]);
    }

    /// Seven packets, `gap` apart.
    pub(crate) fn call(
        &mut self,
        time: u64,
        gap: u64,
        [client, server]: [End; 2],
        texts: [&[u8]; 2],
    ) {
        let (there, back) = ([client, server], [server, client]);
        let (own, other) = (u32::from(client.1) * 7919, u32::from(client.1) * 50_021);
        let (asked, told) = (own + 1 + texts[0].len() as u32, other + 1 + texts[1].len() as u32);
        let segments: [(_, _, _, &[u8]); 7] = [
            (there, [own, 0], 0x02, b""),
            (back, [other, own + 1], 0x12, b""),
            (there, [own + 1, other + 1], 0x18, texts[0]),
            (back, [other + 1, asked], 0x18, texts[1]),
            (there, [asked, told], 0x11, b""),
            (back, [told, asked + 1], 0x11, b""),
            (there, [asked + 1, told + 1], 0x10, b""),
        ];
        for (step, (ends, numbers, flags, data)) in (0..).zip(segments) {
            self.tcp(time + step * gap, ends, numbers, flags, data);
        }
    }

    /// A SYN, and its retransmissions after 1, 3 and 7 seconds.
    pub(crate) fn unanswered_call(&mut self, time: u64, ends: [End; 2]) {
        for after in [0, 1, 3, 7] {
            self.tcp(time + after * SECOND, ends, [u32::from(ends[0].1) * 7919, 0], 0x02, b"");
        }
    }
}

/// A query for `web`, or with `0x80` among the flags its response.
pub(crate) fn dns(flags: [u8; 2]) -> Vec<u8> {
    [&[0, 9], &flags[..], b"\0\x01\0\0\0\0\0\0\x03web\0\0\x01\0\x01"].concat()
}
