//! How a request ends, and the outcome that it is counted under.

use zerocopy::TryFromBytes;

use super::Protocol;
use crate::MessageClass;

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum RequestEnd {
    /// None has ended, or one has in a way that cannot be judged.
    None,
    Answered,
    /// The answer is an HTTP/1 status of 500 or more, or a DNS error.
    ErrorAnswer,
    Reset,
    /// The server sent its FIN, or had sent it already.
    Closed,
    GivenUp,
    /// The connection was refused, or the network lost its packets.
    Undelivered,
    /// The segment that ends it is an alert, from either end of a handshake.
    TlsAlert,
    /// A ClientHello was answered by something other than TLS.
    ServerLacksTls,
    /// Something other than TLS was answered by an alert.
    ClientLacksTls,
    /// The client left as soon as it had the server's part of the handshake, which holds the certificate.
    LeftAtCertificate,
    /// The client finished the handshake and left with no request. curl checks the certificate's names only then, and a
    /// health check looks the same.
    LeftAfterHandshake,
}

/// What requests are counted by. A request that has none of these is not judged.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RequestOutcome {
    Answered,
    ErrorAnswer,
    Reset,
    Closed,
    GivenUp,
    TlsError,
    Undelivered,
}

impl RequestOutcome {
    pub const COUNT: usize = Self::Undelivered as usize + 1;
    pub const FAILURES: [Self; Self::COUNT - 1] = [
        Self::ErrorAnswer,
        Self::Reset,
        Self::Closed,
        Self::GivenUp,
        Self::TlsError,
        Self::Undelivered,
    ];
}

impl RequestEnd {
    #[inline(always)]
    pub fn from_number(number: u8) -> Self {
        Self::try_read_from_bytes(&[number]).unwrap_or(Self::None)
    }

    #[inline(always)]
    pub const fn outcome(self) -> Option<RequestOutcome> {
        Some(match self {
            Self::None | Self::LeftAfterHandshake => return None,
            Self::Answered => RequestOutcome::Answered,
            Self::ErrorAnswer => RequestOutcome::ErrorAnswer,
            Self::Reset => RequestOutcome::Reset,
            Self::Closed => RequestOutcome::Closed,
            Self::GivenUp => RequestOutcome::GivenUp,
            Self::Undelivered => RequestOutcome::Undelivered,
            Self::TlsAlert
            | Self::ServerLacksTls
            | Self::ClientLacksTls
            | Self::LeftAtCertificate => RequestOutcome::TlsError,
        })
    }

    #[inline(always)]
    pub const fn is_answer(self) -> bool {
        matches!(self, Self::Answered | Self::ErrorAnswer)
    }
}

/// What one segment has done to its connection's requests.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestUpdate {
    /// From the last byte of the request that has ended.
    pub waited_us: u32,
    /// How many requests are to be counted now. Data that may be no request is counted only as it ends.
    pub new_requests: u8,
    pub end: RequestEnd,
}

impl RequestUpdate {
    pub const NONE: Self = Self { waited_us: 0, new_requests: 0, end: RequestEnd::None };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RequestDetail {
    pub bytes: u32,
    /// For how long neither end had sent data before it.
    pub idle_ms: u32,
    /// Of its first bytes.
    pub class: MessageClass,
    pub protocol: Protocol,
    /// The connection was seen from its SYN on, and has had no answer.
    pub is_first: bool,
    /// The connection had been idle, and for longer than ever before.
    pub is_after_longest_idle: bool,
    pub has_proxy_header: bool,
    /// The client paused within it, as between the messages of a one-way stream.
    pub is_in_parts: bool,
}
