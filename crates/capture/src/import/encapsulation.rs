//! What can lie between a link-layer header and the IP header: VLAN tags, MPLS labels, PPPoE and SNAP.

use crate::{block::ETHERNET_HEADER, skipped::SkipReason};

// As in the kernel's if_ether.h.
const IP: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLAN_TAGS: [u16; 5] = [0x8100, 0x88a8, 0x9100, 0x9200, 0x9300];
const MPLS: [u16; 2] = [0x8847, 0x8848];
const PPP_SESSION: u16 = 0x8864;
/// IEEE 802.1ah's tag, which a whole frame follows.
const BACKBONE: u16 = 0x88e7;
/// Below this, the field is a length and LLC follows.
const FIRST_ETHER_TYPE: u16 = 0x0600;
/// ARP, RARP, pause frames, LACP, PPPoE's discovery, 802.1X, LLDP, PTP, and Ethernet's loopback test.
const NOT_IP: [u16; 9] = [0x0806, 0x8035, 0x8808, 0x8809, 0x8863, 0x888e, 0x88cc, 0x88f7, 0x9000];

/// LLC and SNAP, before an EtherType (RFC 1042).
const SNAP: [u8; 6] = [0xaa, 0xaa, 3, 0, 0, 0];
const TAG: usize = 4;
const PPPOE_HEADER: usize = 6;

/// Where the IP header is, given the EtherType of what starts at `at`.
pub(super) fn find_ip(frame: &[u8], mut kind: u16, mut at: usize) -> Result<usize, SkipReason> {
    loop {
        // Each of these ends in the EtherType of what follows it.
        at += match kind {
            IP | IPV6 => return Ok(at),
            PPP_SESSION => return find_ip_in_ppp(frame, at + PPPOE_HEADER),
            BACKBONE => TAG + ETHERNET_HEADER,
            _ if VLAN_TAGS.contains(&kind) => TAG,
            _ if MPLS.contains(&kind) => {
                let end = end_of_labels(frame, at)?;
                // MPLS does not say what it carries. A pseudowire's control word begins with 0 (RFC 4385).
                match word(frame, end)? >> 12 {
                    4 | 6 => return Ok(end),
                    0 => end - at + TAG + ETHERNET_HEADER,
                    _ => return Err(SkipReason::EtherType(kind)),
                }
            }
            ..FIRST_ETHER_TYPE if field(frame, at) == Ok(SNAP) => SNAP.len() + 2,
            ..FIRST_ETHER_TYPE => return Err(SkipReason::NotIp),
            _ if NOT_IP.contains(&kind) => return Err(SkipReason::NotIp),
            _ => return Err(SkipReason::EtherType(kind)),
        };
        kind = word(frame, at - 2)?;
    }
}

/// `at` is the offset of PPP's protocol field, whose first byte may be left out if it is 0 (RFC 1661).
pub(super) fn find_ip_in_ppp(frame: &[u8], at: usize) -> Result<usize, SkipReason> {
    const PROTOCOLS: [u8; 2] = [0x21, 0x57];
    match field(frame, at)? {
        [protocol, _] if PROTOCOLS.contains(&protocol) => Ok(at + 1),
        [0, protocol] if PROTOCOLS.contains(&protocol) => Ok(at + 2),
        // PPP's own control protocols.
        [0x80..=0xff, _] => Err(SkipReason::NotIp),
        _ => Err(SkipReason::NoIpHeader),
    }
}

/// The last label has the bottom-of-stack bit (RFC 3032).
fn end_of_labels(frame: &[u8], mut at: usize) -> Result<usize, SkipReason> {
    while word(frame, at + 2)? & 0x0100 == 0 {
        at += TAG;
    }
    Ok(at + TAG)
}

pub(super) fn word(frame: &[u8], at: usize) -> Result<u16, SkipReason> {
    field(frame, at).map(u16::from_be_bytes)
}

pub(super) fn field<const N: usize>(frame: &[u8], at: usize) -> Result<[u8; N], SkipReason> {
    frame.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(SkipReason::NoIpHeader)
}
