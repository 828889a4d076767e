//! Writes pcapng's blocks, little-endian.

use bytes::BufMut;
use tracer_model::time::Time;

pub(crate) const SECTION: u32 = 0x0a0d_0d0a;
pub(crate) const INTERFACE: u32 = 1;
/// The Packet Block, which old programs wrote, and the Simple Packet Block, which has no time.
pub(crate) const OBSOLETE_PACKET: u32 = 2;
pub(crate) const SIMPLE_PACKET: u32 = 3;
pub(crate) const PACKET: u32 = 6;
pub(crate) const BYTE_ORDER: u32 = 0x1a2b_3c4d;

pub(crate) const COMMENT: u16 = 1;
const APPLICATION: u16 = 4;
pub(crate) const NAME: u16 = 2;
const DESCRIPTION: u16 = 3;
pub(crate) const RESOLUTION: u16 = 9;
pub(crate) const TIME_OFFSET: u16 = 14;

pub(crate) const ETHERNET: u16 = 1;
pub(crate) const ETHERNET_HEADER: usize = 14;
/// The longest frame that Wireshark and tcpdump take.
const SNAPLEN: u32 = 262_144;

/// An interface's index among those of its section.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct InterfaceId(pub u32);

pub(crate) struct PacketBlock<'a> {
    pub interface: InterfaceId,
    pub time: Time,
    pub ethernet: [u8; ETHERNET_HEADER],
    pub payload: &'a [u8],
    /// The payload's length before it was cut.
    pub length: u32,
    pub comment: &'a [u8],
}

pub(crate) fn section(out: &mut Vec<u8>) {
    block(out, SECTION, |out| {
        out.put_u32_le(BYTE_ORDER);
        out.put_u16_le(1);
        out.put_u16_le(0);
        out.put_i64_le(-1);
        option(out, APPLICATION, concat!("viptrace ", env!("CARGO_PKG_VERSION")).as_bytes());
    });
}

pub(crate) fn interface(out: &mut Vec<u8>, name: &str, description: &str) {
    block(out, INTERFACE, |out| {
        out.put_u16_le(ETHERNET);
        out.put_u16_le(0);
        out.put_u32_le(SNAPLEN);
        option(out, NAME, name.as_bytes());
        option(out, DESCRIPTION, description.as_bytes());
        option(out, RESOLUTION, &[9]);
    });
}

pub(crate) fn packet(out: &mut Vec<u8>, frame: &PacketBlock) {
    block(out, PACKET, |out| {
        let captured = frame.payload.len() as u32;
        out.put_u32_le(frame.interface.0);
        out.put_u32_le((frame.time.0 >> 32) as u32);
        out.put_u32_le(frame.time.0 as u32);
        out.put_u32_le(ETHERNET_HEADER as u32 + captured);
        out.put_u32_le(ETHERNET_HEADER as u32 + frame.length.max(captured));
        out.put_slice(&frame.ethernet);
        out.put_slice(frame.payload);
        pad(out);
        option(out, COMMENT, frame.comment);
    });
}

fn block(out: &mut Vec<u8>, kind: u32, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_u32_le(kind);
    out.put_u32_le(0);
    body(out);
    // The end of the options.
    out.put_u32_le(0);
    let length = (out.len() - start + 4) as u32;
    out[start + 4..start + 8].copy_from_slice(&length.to_le_bytes());
    out.put_u32_le(length);
}

fn option(out: &mut Vec<u8>, code: u16, value: &[u8]) {
    let length = u16::try_from(value.len()).unwrap_or(u16::MAX);
    out.put_u16_le(code);
    out.put_u16_le(length);
    out.put_slice(&value[..length.into()]);
    pad(out);
}

fn pad(out: &mut Vec<u8>) {
    out.resize(out.len().next_multiple_of(4), 0);
}
