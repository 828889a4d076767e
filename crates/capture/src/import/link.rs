//! The link-layer headers of ordinary captures, as tcpdump.org/linktypes.html gives them.

use tracer_model::{
    net::{IfIndex, Mac},
    record::Macs,
};

use super::encapsulation::{field, find_ip, find_ip_in_ppp, word};
use crate::{
    block::{ETHERNET, ETHERNET_HEADER},
    note,
    skipped::SkipReason,
};

const NULL: u16 = 0;
const LOOP: u16 = 108;
/// Raw IP has had several numbers.
const RAW: [u16; 5] = [12, 14, 101, 228, 229];
/// With or without HDLC's address and control bytes.
const PPP: [u16; 2] = [9, 50];
const CISCO_HDLC: u16 = 104;
const COOKED: u16 = 113;
const COOKED2: u16 = 276;

// From the kernel's user API.
const PACKET_BROADCAST: u8 = 1;
const PACKET_MULTICAST: u8 = 2;
const PACKET_OTHERHOST: u8 = 3;
const PACKET_OUTGOING: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum FrameDirection {
    In,
    Out,
    #[default]
    Unknown,
}

#[derive(Default)]
pub(crate) struct LinkHeader {
    /// Where the IP packet starts.
    pub length: usize,
    pub direction: FrameDirection,
    pub index: Option<IfIndex>,
    /// It was sent to all on its interface, or to a group of them.
    pub is_for_group: bool,
    /// It came in with another's MAC address.
    pub is_for_other: bool,
    /// Zeros, where the header has none. A cooked one has only the source.
    pub macs: Macs,
}

pub(super) fn parse(link_type: u16, frame: &[u8]) -> Result<LinkHeader, SkipReason> {
    use FrameDirection::{In, Out};
    let bare = LinkHeader::default();
    let cooked = |length, packet_type, address_length, address| LinkHeader {
        length,
        direction: if packet_type == PACKET_OUTGOING { Out } else { In },
        is_for_group: matches!(packet_type, PACKET_BROADCAST | PACKET_MULTICAST),
        is_for_other: packet_type == PACKET_OTHERHOST,
        index: None,
        macs: Macs { src: Mac(if address_length == 6 { address } else { [0; 6] }), ..bare.macs },
    };
    let (header, type_at) = match link_type {
        _ if RAW.contains(&link_type) => return Ok(bare),
        NULL | LOOP => return Ok(LinkHeader { length: 4, ..bare }),
        _ if PPP.contains(&link_type) => {
            let at = if frame.starts_with(&[0xff, 3]) { 2 } else { 0 };
            return Ok(LinkHeader { length: find_ip_in_ppp(frame, at)?, ..bare });
        }
        CISCO_HDLC => (LinkHeader { length: 4, ..bare }, 2),
        ETHERNET => {
            let macs = Macs { dst: Mac(field(frame, 0)?), src: Mac(field(frame, 6)?) };
            let is_for_group = macs.dst.is_multicast();
            (LinkHeader { length: ETHERNET_HEADER, is_for_group, macs, ..bare }, 12)
        }
        COOKED => {
            let [_, packet_type, _, _, _, address_length] = field(frame, 0)?;
            (cooked(16, packet_type, address_length, field(frame, 6)?), 14)
        }
        COOKED2 => {
            let index = IfIndex::new(u32::from_be_bytes(field(frame, 4)?));
            let [packet_type, address_length] = field(frame, 10)?;
            (LinkHeader { index, ..cooked(20, packet_type, address_length, field(frame, 12)?) }, 0)
        }
        _ => return Err(SkipReason::LinkType(link_type)),
    };
    Ok(LinkHeader { length: find_ip(frame, word(frame, type_at)?, header.length)?, ..header })
}

/// Whether it is the note that each of viptrace's own files begins with.
pub(super) fn is_head_note(link_type: u16, frame: &[u8]) -> bool {
    link_type == ETHERNET
        && word(frame, 12) == Ok(note::ETHER_TYPE)
        && frame[ETHERNET_HEADER..].starts_with(b"{\"head\":")
}
