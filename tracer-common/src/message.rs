//! Classifies the first bytes of a TCP segment's payload.
//!
//! The probes do this, so that only a class and a number leave the kernel. An ordinary capture's packets go through
//! the same function.

use zerocopy::TryFromBytes;

/// How many bytes of payload are looked at. It is the length of `HTTP/1.1 200`.
pub const CLASSIFIED_BYTES: usize = 12;
/// A TLS record's type, version and length.
pub const TLS_HEADER: u32 = 5;
/// An HTTP/2 frame's length, type, flags and stream.
const HTTP2_HEADER: u32 = 9;

/// Captures store these numbers.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum MessageClass {
    /// There is no payload, or the probe could not reach it, or the capture is from before it was classified.
    #[default]
    Unread,
    /// None of those below. The middle of a message is this too.
    Other,
    HttpRequest,
    /// Its number is the status code.
    HttpStatus,
    Http2Preface,
    /// The segment holds only HTTP/2 frames that manage the connection, such as SETTINGS, PING or WINDOW_UPDATE.
    Http2Control,
    /// Of either version of the PROXY protocol.
    ProxyHeader,
    ClientHello,
    ServerHello,
    /// Any other handshake record, or an alert that is only a warning.
    TlsHandshake,
    ChangeCipherSpec,
    /// A fatal alert, or `close_notify`, in the clear. Its number is the `AlertDescription`.
    TlsAlert,
    /// Up to TLS 1.2. Version 1.3 disguises its alerts as application data.
    EncryptedAlert,
    /// Its number is the record's length with its header, up to [`MessageStart::MAX_NUMBER`].
    TlsData,
    /// PostgreSQL's CancelRequest. It has a connection of its own, which the server closes with no answer.
    CancelRequest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct MessageStart {
    pub class: MessageClass,
    pub number: u16,
}

/// Up to eight bytes of text, as a little-endian load gives them.
const fn word(text: &[u8]) -> u64 {
    let (mut word, mut at) = (0, 0);
    while at < text.len() {
        word |= (text[at] as u64) << (8 * at);
        at += 1;
    }
    word
}

/// It follows the message's length.
const CANCEL_REQUEST_CODE: u64 = word(&80_877_102_u32.to_be_bytes());

/// Whether a word starts with any of these texts.
macro_rules! starts_with {
    ($word:expr, $($text:literal)|+) => {
        $($word & const { u64::MAX >> (64 - 8 * $text.len()) } == const { word($text) })||+
    };
}

impl MessageStart {
    const NUMBER_BITS: u32 = 12;
    pub const MAX_NUMBER: u16 = (1 << Self::NUMBER_BITS) - 1;

    #[inline(always)]
    pub const fn new(class: MessageClass, number: u16) -> Self {
        Self { class, number }
    }

    /// As an event and a capture hold it: the class in the top four bits, and the number below.
    #[inline(always)]
    pub const fn to_bits(self) -> u16 {
        (self.class as u16) << Self::NUMBER_BITS | self.number
    }

    /// A class of a later release counts as unread.
    #[inline(always)]
    pub fn from_bits(bits: u16) -> Self {
        match MessageClass::try_read_from_bytes(&[(bits >> Self::NUMBER_BITS) as u8]) {
            Ok(class) => Self::new(class, bits & Self::MAX_NUMBER),
            Err(_) => Self::default(),
        }
    }

    /// `captured` is what there is of a payload of `length` bytes.
    pub fn of_captured(captured: &[u8], length: u32) -> Self {
        let mut first = [0; 16];
        match captured.get(..CLASSIFIED_BYTES.min(length as usize)) {
            None | Some([]) => return Self::default(),
            Some(bytes) => first[..bytes.len()].copy_from_slice(bytes),
        }
        let [head, tail]: [u64; 2] = zerocopy::transmute!(first);
        Self::of(head, tail as u32, length)
    }

    /// `head` and `tail` are the first eight bytes of a payload and the next four, with zeros past its `length`.
    #[inline(always)]
    pub fn of(head: u64, tail: u32, length: u32) -> Self {
        use MessageClass::*;
        let class = match head as u8 {
            0 if is_http2_control(head, length) => Http2Control,
            0 if head >> 32 == CANCEL_REQUEST_CODE => CancelRequest,
            20..=23 => return tls_record(head),
            _ if starts_with!(head, b"HTTP/1.") => return http_status(tail),
            _ if starts_with!(head, b"PRI * HT") => Http2Preface,
            _ if starts_with!(head, b"PROXY TC" | b"PROXY UN" | b"\r\n\r\n\0\r\nQ") => ProxyHeader,
            // Redis has an inline `GET key`, so the target has to be a path or a URL.
            _ if starts_with!(head, b"GET /" | b"GET http" | b"PUT /" | b"PUT http") => HttpRequest,
            _ if starts_with!(head, b"POST " | b"HEAD /" | b"HEAD htt" | b"PATCH ") => HttpRequest,
            _ if starts_with!(head, b"DELETE /" | b"DELETE h" | b"OPTIONS ") => HttpRequest,
            _ => Other,
        };
        Self::new(class, 0)
    }
}

/// `tail` is a space and three digits.
#[inline(always)]
fn http_status(tail: u32) -> MessageStart {
    let digit = |place: u32| u16::from(((tail >> (8 * place)) as u8).wrapping_sub(b'0'));
    if tail as u8 != b' ' || !(1..=5).contains(&digit(1)) || digit(2) > 9 || digit(3) > 9 {
        return MessageStart::new(MessageClass::Other, 0);
    }
    MessageStart::new(MessageClass::HttpStatus, digit(1) * 100 + digit(2) * 10 + digit(3))
}

/// RFC 8446, sections 5.1 and 6.
#[inline(always)]
fn tls_record(head: u64) -> MessageStart {
    use MessageClass::*;
    const MAX_RECORD: u16 = (1 << 14) + 2048;
    const FATAL: u8 = 2;
    let [kind, major, minor, high, low, first, second, _] = head.to_le_bytes();
    let length = u16::from_be_bytes([high, low]);
    let (class, number) = match kind {
        _ if major != 3 || minor > 4 || length == 0 || length > MAX_RECORD => (Other, 0),
        20 => (ChangeCipherSpec, 0),
        21 if length != 2 => (EncryptedAlert, 0),
        21 if first == FATAL || second == 0 => (TlsAlert, second.into()),
        22 if first == 1 && second == 0 => (ClientHello, 0),
        22 if first == 2 && second == 0 => (ServerHello, 0),
        23 => (TlsData, (length + TLS_HEADER as u16).min(MessageStart::MAX_NUMBER)),
        _ => (TlsHandshake, 0),
    };
    MessageStart::new(class, number)
}

/// The sizes of one or two of the frames that need no answer, as a bitmap. An acknowledgement of SETTINGS has 9 bytes,
/// WINDOW_UPDATE and RST_STREAM have 13, and PING and GOAWAY 17 (RFC 9113, section 6).
pub(crate) const HTTP2_CONTROL_SIZES: u64 =
    1 << 9 | 1 << 13 | 1 << 17 | 1 << 22 | 1 << 26 | 1 << 30;

#[inline(always)]
pub(crate) const fn has_size(sizes: u64, bytes: u32) -> bool {
    bytes < u64::BITS && sizes >> bytes & 1 != 0
}

/// Whether the first frame is one that manages the connection, and what follows has only the size of such frames.
#[inline(always)]
fn is_http2_control(head: u64, length: u32) -> bool {
    let [_, high, low, kind, flags, ..] = head.to_le_bytes();
    let is_control = match kind {
        // RST_STREAM and WINDOW_UPDATE, SETTINGS, PING, and GOAWAY.
        3 | 8 => low == 4,
        4 => low % 6 == 0,
        6 => low == 8,
        7 => low >= 8,
        _ => false,
    };
    let rest = length.wrapping_sub(HTTP2_HEADER + u32::from(low));
    is_control && high == 0 && flags <= 1 && has_size(HTTP2_CONTROL_SIZES | 1, rest)
}

#[cfg(test)]
mod tests {
    use super::{MessageClass::*, *};

    fn start(payload: &[u8]) -> (MessageClass, u16) {
        let start = MessageStart::of_captured(payload, payload.len() as u32);
        assert_eq!(MessageStart::from_bits(start.to_bits()), start);
        (start.class, start.number)
    }

    #[test]
    fn each_kind_of_message_has_its_class() {
        let cases: [(&[u8], _); _] = [
            (b"GET /a HTTP/1.1\r\n", (HttpRequest, 0)),
            (b"DELETE /a HTTP/1.1\r\n", (HttpRequest, 0)),
            (b"HTTP/1.1 503 Busy\r\n", (HttpStatus, 503)),
            (b"HTTP/1.0 200", (HttpStatus, 200)),
            (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", (Http2Preface, 0)),
            (b"\0\0\0\x04\x01\0\0\0\0", (Http2Control, 0)),
            (b"\0\0\x04\x08\0\0\0\0\0\0\0\x10\0", (Http2Control, 0)),
            (b"PROXY TCP4 192.0.2.1", (ProxyHeader, 0)),
            (b"\r\n\r\n\0\r\nQUIT\n\x21\x11", (ProxyHeader, 0)),
            (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc", (ClientHello, 0)),
            (b"\x16\x03\x03\x00\x7a\x02\x00\x00\x76", (ServerHello, 0)),
            (b"\x14\x03\x03\x00\x01\x01", (ChangeCipherSpec, 0)),
            (b"\x15\x03\x03\x00\x02\x02\x30", (TlsAlert, 48)),
            (b"\x15\x03\x03\x00\x02\x01\x70", (TlsHandshake, 0)),
            (b"\x15\x03\x03\x00\x1a\x02\x30", (EncryptedAlert, 0)),
            (b"\x17\x03\x03\x00\x13abc", (TlsData, 24)),
            (b"\x17\x03\x03\x40\x11abc", (TlsData, 4095)),
            (b"\0\0\0\x10\x04\xd2\x16\x2eabcdefgh", (CancelRequest, 0)),
        ];
        for (payload, expected) in cases {
            assert_eq!(start(payload), expected, "{}", payload.escape_ascii());
        }
    }

    #[test]
    fn what_only_resembles_one_gives_no_number() {
        let payloads: [&[u8]; _] = [
            b"GET key\r\n",
            b"HTTP/1.1 5",
            b"HTTP/1.1 abc",
            b"\x17\x04\x03\x00\x13abc",
            // PostgreSQL's SSLRequest, and a message of Kafka's with 1,032 bytes.
            b"\0\0\0\x08\x04\xd2\x16\x2f",
            b"\0\0\x04\x08\0\x01\0\x0b\0\0\0\x07\0\x03abc",
        ];
        for payload in payloads {
            assert_eq!(start(payload), (Other, 0), "{}", payload.escape_ascii());
        }
    }

    #[test]
    fn a_payload_that_was_cut_off_is_unread() {
        assert_eq!(MessageStart::of_captured(b"HTTP/1.1", 200), MessageStart::default());
    }
}
