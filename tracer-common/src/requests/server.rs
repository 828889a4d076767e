//! What the server's segments do to a connection's requests.

use super::{
    DataSegment, Handshake, IDLE_MS, Pending, Protocol, RequestEnd, RequestTracker, RequestUpdate,
    ServerAlert, micros, millis,
};
use crate::MessageClass::*;

/// The server's TLS library sends its tickets this soon, beyond the round trip.
const TICKETS_WITHIN_MS: u32 = 100;
/// Java's tickets hold the whole session.
const LONGEST_TICKET: u32 = 2400;
/// An HTTP/2 server's SETTINGS, with a WINDOW_UPDATE and an acknowledgement, in one record.
pub(super) const LONGEST_SETTINGS: u32 = 100;
/// The acknowledgement alone.
pub(super) const SHORTEST_SETTINGS: u32 = 30;

impl RequestTracker {
    #[inline(always)]
    pub fn server_data(&mut self, segment: &DataSegment) -> RequestUpdate {
        let DataSegment { time, message, .. } = *segment;
        let is_plain_call = self.is_first() && !self.is_tls() && self.pending != Pending::Nothing;
        match (self.handshake, message.class) {
            // It may be a second one after a HelloRetryRequest, and a ClientHello may have been behind a PROXY header.
            (_, ServerHello) if self.handshake != Handshake::Done || is_plain_call => {
                self.server_hello(time);
                return RequestUpdate::NONE;
            }
            (Handshake::Done, TlsAlert) if is_plain_call && self.request != ProxyHeader => {
                return self.end(RequestEnd::ClientLacksTls, time);
            }
            (Handshake::Done, TlsAlert) if is_plain_call => {
                return self.end(RequestEnd::TlsAlert, time);
            }
            (Handshake::Done, _) => {}
            (_, TlsAlert) if message.number != 0 => return self.end(RequestEnd::TlsAlert, time),
            (Handshake::AwaitsServerHello, HttpStatus | Other | Http2Control) => {
                return self.end(RequestEnd::ServerLacksTls, time);
            }
            (Handshake::AwaitsServerHello, Unread) => {
                self.server_hello(time);
                return RequestUpdate::NONE;
            }
            (Handshake::AwaitsServerHello | Handshake::AwaitsFinished, _) => {
                self.last_data = time;
                return RequestUpdate::NONE;
            }
            (_, TlsHandshake | ChangeCipherSpec) => {
                (self.handshake, self.is_tls12) = (Handshake::AwaitsAnswer, true);
                return RequestUpdate::NONE;
            }
            _ => {}
        }

        if self.is_alert(segment) {
            return self.server_alert(time);
        }
        let is_control = message.class == Http2Control
            || (self.protocol == Protocol::Http2InTls && self.has_control_size(segment));
        if is_control {
            return RequestUpdate::NONE;
        }
        let idle_ms = self.note_data(time);
        if self.is_before_first_answer() && self.is_ahead_of_answer(segment) {
            return RequestUpdate::NONE;
        }
        self.data_after_handshake(segment, idle_ms)
    }

    #[inline(always)]
    fn server_alert(&mut self, time: u64) -> RequestUpdate {
        // A TLS 1.3 server checks the client's certificate only now, and sends no ticket if it rejects it.
        let is_rejection = self.handshake == Handshake::AwaitsTickets
            && self.server_bytes == 0
            && self.pending != Pending::Nothing
            && !self.has_client_left
            && millis(self.sent, time) < IDLE_MS;
        if is_rejection {
            return self.end(RequestEnd::TlsAlert, time);
        }
        if self.has_doubtful_answer && self.server_alert == ServerAlert::Returned {
            return self.accept_doubtful_answer();
        }
        if !self.has_doubtful_answer && self.pending == Pending::Request && !self.has_client_left {
            self.server_alert = ServerAlert::Sent;
            self.hold_doubtful_answer(time);
        }
        RequestUpdate::NONE
    }

    /// The server has sent a FIN or a reset.
    #[inline(always)]
    pub fn server_closes(&mut self, time: u64, is_reset: bool) -> RequestUpdate {
        let had_left = core::mem::replace(&mut self.has_server_left, true);
        if self.has_doubtful_answer && self.server_alert == ServerAlert::None {
            return self.settle_doubtful_answer(time);
        }
        let has_client_left_first =
            self.has_client_left && self.server_alert != ServerAlert::Returned;
        if has_client_left_first || (had_left && self.is_http2()) {
            return RequestUpdate::NONE;
        }
        match self.pending {
            Pending::Request if self.may_be_goodbye && (had_left || !is_reset) => {
                RequestUpdate::NONE
            }
            Pending::Request if is_reset && !had_left => self.end(RequestEnd::Reset, time),
            Pending::Request => self.end(RequestEnd::Closed, time),
            // A server that rejects the first bytes has failed the call, whether or not a request was behind them.
            Pending::Doubtful
                if matches!(self.request, Http2Preface | ProxyHeader) && self.is_first() =>
            {
                match millis(self.sent, time) < IDLE_MS && self.has_more_than_header() {
                    true if is_reset => self.end(RequestEnd::Reset, time),
                    true => self.end(RequestEnd::Closed, time),
                    false => RequestUpdate::NONE,
                }
            }
            Pending::Doubtful if is_reset && self.protocol == Protocol::Tls => {
                self.end(RequestEnd::None, time)
            }
            _ => RequestUpdate::NONE,
        }
    }

    /// A load balancer's health check may be a PROXY header alone, which in version 1 has at most 107 bytes.
    #[inline(always)]
    fn has_more_than_header(&self) -> bool {
        self.request == Http2Preface || self.bytes > 107
    }

    #[inline(always)]
    fn server_hello(&mut self, time: u64) {
        self.round_trip_ms = millis(self.sent, time).min(u16::MAX.into()) as u16;
        (self.protocol, self.handshake) = (Protocol::Tls, Handshake::AwaitsFinished);
        (self.pending, self.request, self.last_data) = (Pending::Request, ClientHello, time);
    }

    #[inline(always)]
    fn hold_doubtful_answer(&mut self, time: u64) {
        (self.has_doubtful_answer, self.doubtful_after_us) = (true, micros(self.sent, time));
    }

    /// Whether one of the server's first records is, or may be, a session ticket or SETTINGS.
    #[inline(always)]
    fn is_ahead_of_answer(&mut self, segment: &DataSegment) -> bool {
        let DataSegment { time, bytes, message } = *segment;
        let is_prompt = millis(self.sent, time) < TICKETS_WITHIN_MS + u32::from(self.round_trip_ms);
        let previous =
            core::mem::replace(&mut self.server_bytes, bytes.min(u16::MAX.into()) as u16);
        let awaits_tickets = self.handshake == Handshake::AwaitsTickets;
        // OpenSSL sends two tickets, which have the same size.
        let is_pair = bytes == u32::from(previous) || bytes == 2 * u32::from(message.number);
        if awaits_tickets && is_pair && bytes <= LONGEST_TICKET {
            (self.handshake, self.has_doubtful_answer) = (Handshake::AwaitsAnswer, false);
            return true;
        }
        let may_be_ahead = bytes <= if awaits_tickets { LONGEST_TICKET } else { LONGEST_SETTINGS };
        let is_settled = self.protocol == Protocol::Http2InTls;
        if self.pending == Pending::Nothing {
            return true;
        }
        if may_be_ahead && is_prompt && !is_settled {
            self.hold_doubtful_answer(time);
            return true;
        }
        false
    }

    #[inline(always)]
    fn data_after_handshake(&mut self, segment: &DataSegment, idle_ms: u32) -> RequestUpdate {
        let DataSegment { time, message, .. } = *segment;
        let status = if message.class == HttpStatus && !self.is_tls() { message.number } else { 0 };
        match (self.pending, status) {
            (Pending::Nothing, _) => {
                self.is_server_asking |= self.has_answered() && idle_ms >= IDLE_MS;
                RequestUpdate::NONE
            }
            (Pending::OneWay, 0) => {
                self.pending = Pending::Nothing;
                RequestUpdate::NONE
            }
            // More of an answer that began before the client's last bytes.
            (Pending::Doubtful, 0) if self.protocol == Protocol::Http1 => RequestUpdate::NONE,
            (_, 101) => {
                self.protocol = Protocol::Upgraded;
                self.answer(RequestEnd::Answered, time)
            }
            (_, 100..200) => RequestUpdate::NONE,
            (_, 400) if self.request == ProxyHeader => {
                self.is_rejected = true;
                self.answer(RequestEnd::Answered, time)
            }
            (_, 500..) => self.answer(RequestEnd::ErrorAnswer, time),
            _ => self.answer(RequestEnd::Answered, time),
        }
    }
}
