//! Splits one TCP connection into requests, and says how each one ends.
//!
//! A request is the client's data up to the server's next. That needs no knowledge of a protocol, and the class of a
//! segment's first bytes corrects it where it would be wrong: a TLS handshake, an alert, a session ticket, an HTTP/2
//! control frame and `100 Continue` are neither requests nor answers.
//!
//! The analysis runs this on the flows that are traced, and a watch's probes run it on all, so both count alike. That
//! is why it has no loop and no allocation, and why every function is inlined.

mod client;
mod ending;
mod server;
mod sizes;
#[cfg(test)]
mod tests;

pub use ending::*;

use crate::{MessageClass, MessageStart};

const MILLISECOND: u64 = 1_000_000;
/// A connection counts as idle after this long. It is a second, less a delayed ACK.
pub const IDLE_MS: u32 = 900;
/// A client that has waited this long, which is two seconds less a little, has timed out and not just cancelled.
pub const LONG_WAIT_MS: u32 = 1950;

/// What a connection is known to speak.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, zerocopy::TryFromBytes)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum Protocol {
    /// No first bytes have been read, so it may be any of these.
    #[default]
    Unread,
    Other,
    Http1,
    /// After `101 Switching Protocols`, as for a WebSocket, either end sends when it likes.
    Upgraded,
    Http2,
    Tls,
    /// The client has sent a record with the size of HTTP/2's acknowledgement of SETTINGS.
    Http2InTls,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Pending {
    #[default]
    Nothing,
    /// Data that may need no answer. It counts as a request only once it has had one.
    Doubtful,
    Request,
    /// The client has gone on writing after a pause, so it is not waiting for anything.
    OneWay,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd)]
enum Handshake {
    /// It is over, or there is none.
    #[default]
    Done,
    AwaitsServerHello,
    AwaitsFinished,
    /// The client has sent Finished. A TLS 1.3 server may now send session tickets, which look like an answer.
    AwaitsTickets,
    /// An HTTP/2 server's SETTINGS may still come, and look like one too.
    AwaitsAnswer,
}

/// A record with an alert's size, while a request is pending. In TLS 1.3 it may be an answer of two bytes instead.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum ServerAlert {
    #[default]
    None,
    Sent,
    /// The client has sent its `close_notify` since. If the server then sends one, the first record was none.
    Returned,
}

/// A segment with data that has not been seen before.
#[derive(Clone, Copy, Debug)]
pub struct DataSegment {
    /// In nanoseconds, by any clock that is never 0.
    pub time: u64,
    pub bytes: u32,
    /// Unread if data before it is missing, since it then need not start a message.
    pub message: MessageStart,
}

/// The state of one connection. All zeros are its default, which is for a connection whose SYN was not seen.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestTracker {
    /// When either end last sent data, and when the client last added to its request.
    last_data: u64,
    sent: u64,
    /// How long after `sent` the server sent what may or may not be the answer, if `has_doubtful_answer`.
    doubtful_after_us: u32,
    /// The request's bytes, and how long the connection had been idle before it.
    bytes: u32,
    idle_ms: u32,
    /// The longest idle time after which a request has been answered.
    survived_ms: u32,
    /// From the ClientHello to the ServerHello.
    round_trip_ms: u16,
    /// The size of the server's latest segment since the handshake.
    server_bytes: u16,
    request: MessageClass,
    pending: Pending,
    protocol: Protocol,
    handshake: Handshake,
    /// How many requests have been answered, up to 255.
    answers: u8,
    is_seen_from_syn: bool,
    is_counted: bool,
    has_proxy_header: bool,
    is_tls12: bool,
    has_doubtful_answer: bool,
    server_alert: ServerAlert,
    /// The client's first record, or STARTTLS before it, rules HTTP/2 out.
    is_not_http2: bool,
    /// The client has paused within its request.
    is_in_parts: bool,
    /// The request's last segment is so short that the server's closing may be all that it asks for.
    may_be_goodbye: bool,
    /// The connection has failed as it began. What its client was already sending is no further request.
    is_rejected: bool,
    /// The server spoke unasked, so what the client sends next is an answer.
    is_server_asking: bool,
    has_client_left: bool,
    has_server_left: bool,
}

impl RequestTracker {
    /// For a connection whose SYN has just been seen.
    #[inline(always)]
    pub fn from_syn() -> Self {
        Self { is_seen_from_syn: true, ..Self::default() }
    }

    #[inline(always)]
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline(always)]
    pub fn has_answered(&self) -> bool {
        self.answers > 0
    }

    /// Whether the client is waiting for the server, as far as can be told.
    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.pending == Pending::Request && !self.has_client_left && !self.has_doubtful_answer
    }

    /// Whether the connection has been seen from its SYN on, and neither end has sent data or closed.
    #[inline(always)]
    pub fn is_unused(&self) -> bool {
        self.is_seen_from_syn
            && self.last_data == 0
            && !self.has_client_left
            && !self.has_server_left
    }

    /// Whether both ends have closed.
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.has_client_left && self.has_server_left
    }

    /// When the client last added to its request.
    #[inline(always)]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// What is known of the request that is pending, or that the latest [`RequestUpdate`] has ended.
    #[inline(always)]
    pub fn request(&self) -> RequestDetail {
        RequestDetail {
            bytes: self.bytes,
            idle_ms: self.idle_ms,
            class: self.request,
            protocol: self.protocol,
            is_first: self.is_first(),
            is_after_longest_idle: self.idle_ms >= IDLE_MS && self.idle_ms > self.survived_ms,
            has_proxy_header: self.has_proxy_header,
            is_in_parts: self.is_in_parts,
        }
    }

    /// The network has lost the connection's packets. That ends the request that is pending, if there is one.
    #[inline(always)]
    pub fn fail(&mut self, time: u64) -> RequestUpdate {
        match self.pending {
            Pending::Nothing => RequestUpdate::NONE,
            _ => self.end(RequestEnd::Undelivered, time),
        }
    }

    /// The trace ends.
    #[inline(always)]
    pub fn finish(&mut self, time: u64) -> RequestUpdate {
        self.settle_doubtful_answer(time)
    }

    #[inline(always)]
    fn is_first(&self) -> bool {
        self.is_seen_from_syn && self.answers == 0
    }

    #[inline(always)]
    fn is_tls(&self) -> bool {
        matches!(self.protocol, Protocol::Tls | Protocol::Http2InTls)
    }

    #[inline(always)]
    fn is_http2(&self) -> bool {
        matches!(self.protocol, Protocol::Http2 | Protocol::Http2InTls)
    }

    #[inline(always)]
    fn is_before_first_answer(&self) -> bool {
        self.handshake >= Handshake::AwaitsTickets
    }

    #[inline(always)]
    fn end(&mut self, end: RequestEnd, time: u64) -> RequestUpdate {
        let is_new = !self.is_counted || self.pending == Pending::Nothing;
        (self.pending, self.has_doubtful_answer) = (Pending::Nothing, false);
        self.handshake = Handshake::Done;
        self.is_rejected |= matches!(end.outcome(), Some(RequestOutcome::TlsError));
        RequestUpdate { new_requests: is_new.into(), end, waited_us: micros(self.sent, time) }
    }

    #[inline(always)]
    fn answer(&mut self, end: RequestEnd, time: u64) -> RequestUpdate {
        self.answers = self.answers.saturating_add(1);
        self.survived_ms = self.survived_ms.max(self.idle_ms);
        self.end(end, time)
    }

    /// What the server sent was the answer after all, since the client has moved on.
    #[inline(always)]
    fn accept_doubtful_answer(&mut self) -> RequestUpdate {
        self.server_alert = ServerAlert::None;
        self.answer(RequestEnd::Answered, self.sent + u64::from(self.doubtful_after_us) * 1000)
    }

    /// The connection ends. After a long silence the client may have had its answer or only a session ticket, and then
    /// the request is not judged.
    #[inline(always)]
    fn settle_doubtful_answer(&mut self, time: u64) -> RequestUpdate {
        if !self.has_doubtful_answer {
            return RequestUpdate::NONE;
        }
        if millis(self.last_data, time) < IDLE_MS && self.pending == Pending::Request {
            return self.accept_doubtful_answer();
        }
        (self.pending, self.has_doubtful_answer) = (Pending::Nothing, false);
        RequestUpdate::NONE
    }

    /// Notes the time of a segment with data, and returns how long the connection had been idle.
    #[inline(always)]
    fn note_data(&mut self, time: u64) -> u32 {
        let idle_ms = if self.last_data == 0 { 0 } else { millis(self.last_data, time) };
        self.last_data = time;
        idle_ms
    }
}

#[inline(always)]
fn millis(from: u64, to: u64) -> u32 {
    (to.saturating_sub(from) / MILLISECOND).min(u32::MAX.into()) as u32
}

#[inline(always)]
fn micros(from: u64, to: u64) -> u32 {
    (to.saturating_sub(from) / 1000).min(u32::MAX.into()) as u32
}
