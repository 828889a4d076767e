//! The IP packet in a frame of an ordinary capture.

use bytes::{Buf, Bytes};
use tracer_model::packet::{Headers, Ip, TunnelHeader};

use super::link::{self, LinkHeader};
use crate::{frames::CapturedFrame, skipped::SkipReason};

/// As much as a probe can copy.
const MAX_BYTES: usize = 4096;

pub(crate) struct ImportedPacket {
    pub link: LinkHeader,
    /// From the IP header on.
    pub bytes: Bytes,
    pub headers: Headers,
    pub inner_at: Option<u16>,
    pub length_kib: u16,
}

impl ImportedPacket {
    pub(crate) fn of(frame: CapturedFrame, link_type: u16) -> Result<Self, SkipReason> {
        let length_kib = (frame.length >> 10).try_into().unwrap_or(u16::MAX);
        let mut bytes = frame.into_data();
        let link = link::parse(link_type, &bytes)?;
        bytes.advance(link.length.min(bytes.len()));
        bytes.truncate(MAX_BYTES);
        let inner_at = find_inner(&bytes);
        let headers = Headers::parse(&bytes, inner_at, length_kib).ok_or(SkipReason::NoIpHeader)?;
        Ok(Self { link, bytes, headers, inner_at, length_kib })
    }
}

/// Of the packet itself, or of the one that it is an ICMP error about.
fn find_inner(bytes: &[u8]) -> Option<u16> {
    const ICMP_HEADER: usize = 8;
    if Headers::parse(bytes, None, 0)?.error().is_none() {
        return TunnelHeader::find_inner(bytes);
    }
    let quoted_at = Ip::parse(bytes)?.header_length + ICMP_HEADER;
    TunnelHeader::find_inner(bytes.get(quoted_at..)?)?.checked_add(quoted_at.try_into().ok()?)
}
