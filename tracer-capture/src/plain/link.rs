//! The link-layer headers of ordinary captures, as tcpdump.org/linktypes.html gives them.

use tracer_model::net::{IfIndex, Mac};

use crate::{block::ETHERNET, note};

const NULL: u16 = 0;
const LOOP: u16 = 108;
/// Raw IP has had several numbers.
const RAW: [u16; 5] = [12, 14, 101, 228, 229];
const COOKED: u16 = 113;
const COOKED2: u16 = 276;

const IP: [u16; 2] = [0x0800, 0x86dd];
const VLAN_TAGS: [u16; 3] = [0x8100, 0x88a8, 0x9100];
// From the kernel's user API.
const PACKET_BROADCAST: u8 = 1;
const PACKET_MULTICAST: u8 = 2;
const PACKET_OTHERHOST: u8 = 3;
const PACKET_OUTGOING: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Heading {
    In,
    Out,
    Unknown,
}

pub(super) struct LinkHeader {
    /// Where the IP packet starts.
    pub length: usize,
    pub heading: Heading,
    pub index: Option<IfIndex>,
    /// It was sent to all on its link, or to a group of them.
    pub is_for_group: bool,
    /// It came in with another's MAC address.
    pub is_for_other: bool,
}

pub(super) enum Content {
    Ip(LinkHeader),
    /// One of viptrace's own notes, which has lost its stamp.
    Note,
    Other,
    UnknownLinkType,
}

pub(super) fn parse(link_type: u16, frame: &[u8]) -> Content {
    let bare = LinkHeader {
        length: 0,
        heading: Heading::Unknown,
        index: None,
        is_for_group: false,
        is_for_other: false,
    };
    let cooked = |length, packet_type: Option<&u8>| LinkHeader {
        length,
        heading: if packet_type == Some(&PACKET_OUTGOING) { Heading::Out } else { Heading::In },
        is_for_group: matches!(packet_type, Some(&(PACKET_BROADCAST | PACKET_MULTICAST))),
        is_for_other: packet_type == Some(&PACKET_OTHERHOST),
        index: None,
    };
    let (mut header, type_at) = match link_type {
        _ if RAW.contains(&link_type) => return Content::Ip(bare),
        NULL | LOOP => return Content::Ip(LinkHeader { length: 4, ..bare }),
        ETHERNET => {
            let is_for_group = matches!(frame.first_chunk(), Some(&to) if Mac(to).is_multicast());
            (LinkHeader { length: 14, is_for_group, ..bare }, 12)
        }
        COOKED => (cooked(16, frame.get(1)), 14),
        COOKED2 => {
            let index = field(frame, 4).and_then(|index| IfIndex::new(u32::from_be_bytes(index)));
            (LinkHeader { index, ..cooked(20, frame.get(10)) }, 0)
        }
        _ => return Content::UnknownLinkType,
    };
    let mut ether_type = field(frame, type_at).map(u16::from_be_bytes);
    while matches!(ether_type, Some(tag) if VLAN_TAGS.contains(&tag)) {
        ether_type = field(frame, header.length + 2).map(u16::from_be_bytes);
        header.length += 4;
    }
    match ether_type {
        Some(kind) if IP.contains(&kind) => Content::Ip(header),
        Some(note::ETHER_TYPE)
            if frame[header.length.min(frame.len())..].starts_with(b"{\"head\":") =>
        {
            Content::Note
        }
        _ => Content::Other,
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}
