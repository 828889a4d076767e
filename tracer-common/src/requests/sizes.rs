//! Tells the TLS records that are no requests or answers by their sizes, which is all that encryption leaves.

use super::{DataSegment, Protocol, RequestTracker};
use crate::{HTTP2_CONTROL_SIZES, MessageClass, has_size};

/// What a record adds to its data: the header and a tag of 16 bytes, and then TLS 1.3's inner type, or the explicit
/// nonce of AES-GCM in TLS 1.2.
const CHACHA_OVERHEAD: u32 = 21;
const TLS13_OVERHEAD: u32 = 22;
const GCM_OVERHEAD: u32 = 29;

/// These are bitmaps of sizes.
const ALERT: u64 = 1 << 2;
const SETTINGS_ACK: u64 = 1 << 9;
/// The messages after which a server closes with no answer are this short: PostgreSQL's Terminate, MySQL's COM_QUIT,
/// MQTT's DISCONNECT and memcached's `quit`.
const GOODBYE: u64 = (1 << 7) - 2;

pub(super) const CHANGE_CIPHER_SPEC: u32 = 6;
pub(super) const TLS13_ALERT: u32 = 2 + TLS13_OVERHEAD;
/// ChangeCipherSpec and Finished, with SHA-384.
pub(super) const LONGEST_FINISHED: u32 = 80;

impl RequestTracker {
    /// The sizes of the records that hold data of these sizes.
    #[inline(always)]
    fn in_records(&self, sizes: u64) -> u64 {
        let tls12 = sizes << CHACHA_OVERHEAD | sizes << GCM_OVERHEAD;
        match (self.is_tls12, self.is_seen_from_syn && self.is_tls()) {
            (true, _) => tls12,
            (false, true) => sizes << TLS13_OVERHEAD,
            (false, false) => tls12 | sizes << TLS13_OVERHEAD,
        }
    }

    #[inline(always)]
    pub(super) fn is_alert(&self, segment: &DataSegment) -> bool {
        self.is_tls()
            && match segment.message.class {
                MessageClass::TlsAlert | MessageClass::EncryptedAlert => true,
                MessageClass::TlsData => segment.bytes == TLS13_ALERT && !self.is_tls12,
                _ => false,
            }
    }

    #[inline(always)]
    pub(super) fn is_settings_ack(&self, segment: &DataSegment) -> bool {
        segment.message.class == MessageClass::TlsData
            && !self.is_not_http2
            && has_size(self.in_records(SETTINGS_ACK), segment.message.number.into())
    }

    /// Whether a segment that cannot be read has the size of HTTP/2's control frames, or of an alert.
    #[inline(always)]
    pub(super) fn has_control_size(&self, segment: &DataSegment) -> bool {
        let sizes = self.in_records(HTTP2_CONTROL_SIZES | ALERT);
        match segment.message.class {
            MessageClass::TlsData if self.is_not_http2 => false,
            MessageClass::TlsData => {
                let first = u32::from(segment.message.number);
                has_size(sizes, first) && has_size(sizes | 1, segment.bytes.wrapping_sub(first))
            }
            // Finished is among these, and so are the alerts of TLS 1.2's block ciphers.
            MessageClass::Unread if self.protocol == Protocol::Unread || self.is_tls() => {
                has_size(sizes | HTTP2_CONTROL_SIZES, segment.bytes)
                    || matches!(segment.bytes, 53 | 58 | 64 | 69 | 74 | 80 | 85)
            }
            _ => false,
        }
    }

    #[inline(always)]
    pub(super) fn has_goodbye_size(&self, segment: &DataSegment) -> bool {
        let is_short = match segment.message.class {
            MessageClass::TlsData if self.is_tls() => {
                // The client's `close_notify` can share the segment.
                let first = u32::from(segment.message.number);
                has_size(self.in_records(GOODBYE), first)
                    && has_size(self.in_records(ALERT) | 1, segment.bytes.wrapping_sub(first))
            }
            _ if self.is_tls() => has_size(self.in_records(GOODBYE), segment.bytes),
            _ => has_size(GOODBYE, segment.bytes),
        };
        is_short && !self.is_first() && self.protocol != Protocol::Http1
    }

    /// Whether a record may hold HTTP/2's preface and no request. That is 24 bytes, and then SETTINGS with six bytes
    /// for each setting, and perhaps a WINDOW_UPDATE.
    #[inline(always)]
    pub(super) fn has_preface_size(&self, record: u32) -> bool {
        let fits = |overhead| {
            let bytes = record.wrapping_sub(overhead);
            bytes == 24 || (matches!(bytes, 33 | 39..=88) && matches!(bytes % 6, 3 | 4))
        };
        if self.is_tls12 {
            fits(CHACHA_OVERHEAD) || fits(GCM_OVERHEAD)
        } else {
            fits(TLS13_OVERHEAD)
        }
    }

    /// Whether a client's first record is neither HTTP/2's preface, nor long enough for one with a request behind it.
    #[inline(always)]
    pub(super) fn rules_http2_out(&self, segment: &DataSegment) -> bool {
        const SHORTEST_WITH_REQUEST: u32 = 45 + CHACHA_OVERHEAD;
        let record = u32::from(segment.message.number);
        segment.message.class == MessageClass::TlsData
            && record < SHORTEST_WITH_REQUEST
            && !self.has_preface_size(record)
    }
}
