//! What the client's segments do to a connection's requests.

use super::{
    DataSegment, Handshake, IDLE_MS, Pending, Protocol, RequestEnd, RequestTracker, RequestUpdate,
    ServerAlert, millis,
    server::{LONGEST_SETTINGS, SHORTEST_SETTINGS},
    sizes::{CHANGE_CIPHER_SPEC, LONGEST_FINISHED, TLS13_ALERT},
};
use crate::MessageClass::{self, *};

/// A client that leaves sooner may only have shut its half of the connection down. Where a request is known to need an
/// answer, this wait is enough. Elsewhere it takes [`IDLE_MS`].
const SHORT_WAIT_MS: u32 = 200;
/// The segments of one message follow each other sooner, but for a slow start across a long path.
const PAUSE_MS: u32 = 45;
/// PostgreSQL's SSLRequest. A request for a tunnel, in which HTTP/2 may follow, is longer.
const LONGEST_STARTTLS: u32 = 8;

impl RequestTracker {
    #[inline(always)]
    pub fn client_data(&mut self, segment: &DataSegment) -> RequestUpdate {
        let DataSegment { time, message, .. } = *segment;
        if self.is_rejected || message.class == CancelRequest && self.is_unused() {
            self.last_data = time;
            return RequestUpdate::NONE;
        }
        if self.handshake == Handshake::Done && self.is_alert(segment) {
            return self.client_alert(time);
        }
        match self.handshake {
            // The rest of a long ClientHello.
            Handshake::AwaitsServerHello => return RequestUpdate::NONE,
            Handshake::AwaitsFinished => return self.client_flight(segment),
            Handshake::Done => {}
            _ if message.class == TlsAlert => return self.end(RequestEnd::TlsAlert, time),
            _ if self.is_alert(segment) => return self.client_alert(time),
            _ if matches!(message.class, TlsHandshake | ChangeCipherSpec) => {
                return RequestUpdate::NONE;
            }
            _ => {}
        }
        self.has_client_left = false;
        if self.protocol == Protocol::Upgraded {
            return RequestUpdate::NONE;
        }
        // A preface may have been in the segment with Finished, which is then what `request` is of.
        self.is_not_http2 |= self.is_before_first_answer()
            && self.request == ClientHello
            && self.rules_http2_out(segment);
        if self.is_client_control(segment) {
            return RequestUpdate::NONE;
        }
        let is_doubtful = self.has_control_size(segment);
        if is_doubtful && self.pending == Pending::Request && !self.has_doubtful_answer {
            return RequestUpdate::NONE;
        }

        self.has_doubtful_answer &= !self.may_have_had_settings(time);
        let mut update = if self.has_doubtful_answer {
            self.accept_doubtful_answer()
        } else {
            RequestUpdate::NONE
        };
        let idle_ms = self.note_data(time);
        if matches!(self.pending, Pending::Request | Pending::OneWay) {
            self.add_to_request(segment);
            return update;
        }
        self.begin(segment, idle_ms, is_doubtful);
        if self.has_server_left && self.must_have_failed() {
            return self.end(RequestEnd::Closed, time);
        }
        // A handshake counts as a request only if it fails.
        self.is_counted = self.pending == Pending::Request
            && message.class != ClientHello
            && !self.may_be_goodbye;
        update.new_requests += u8::from(self.is_counted);
        update
    }

    /// If it follows the server's own, the server's next segment shows what became of the request.
    #[inline(always)]
    fn client_alert(&mut self, time: u64) -> RequestUpdate {
        if self.has_doubtful_answer && self.server_alert == ServerAlert::Sent {
            (self.server_alert, self.has_client_left) = (ServerAlert::Returned, true);
        }
        self.client_leaves(time)
    }

    /// The client has sent a FIN, a reset or `close_notify`.
    #[inline(always)]
    pub fn client_leaves(&mut self, time: u64) -> RequestUpdate {
        if core::mem::replace(&mut self.has_client_left, true) || self.has_server_left {
            return RequestUpdate::NONE;
        }
        if self.has_doubtful_answer {
            // TLS 1.2 does not disguise its alerts.
            if self.server_alert == ServerAlert::Sent && self.is_tls12 {
                self.server_alert = ServerAlert::Returned;
                return RequestUpdate::NONE;
            }
            return self.settle_doubtful_answer(time);
        }
        let is_prompt = millis(self.last_data, time) < IDLE_MS;
        let patience = match self.protocol {
            Protocol::Http1 | Protocol::Http2 | Protocol::Tls => SHORT_WAIT_MS,
            _ => IDLE_MS,
        };
        let has_waited = millis(self.sent, time) >= patience;
        let has_only_finished = self.is_before_first_answer() && self.request == ClientHello;
        match self.pending {
            _ if self.handshake == Handshake::AwaitsFinished && is_prompt => {
                self.end(RequestEnd::LeftAtCertificate, time)
            }
            _ if has_only_finished && is_prompt => self.end(RequestEnd::LeftAfterHandshake, time),
            Pending::Request if has_waited => self.end(RequestEnd::GivenUp, time),
            Pending::Doubtful if has_waited && self.protocol == Protocol::Tls => {
                self.end(RequestEnd::None, time)
            }
            _ => RequestUpdate::NONE,
        }
    }

    /// The client's answer to the ServerHello.
    #[inline(always)]
    fn client_flight(&mut self, segment: &DataSegment) -> RequestUpdate {
        let DataSegment { time, bytes, message } = *segment;
        let is_encrypted_alert = match message.class {
            ChangeCipherSpec => bytes == CHANGE_CIPHER_SPEC + TLS13_ALERT,
            _ => self.is_alert(segment),
        };
        match message.class {
            TlsAlert if message.number == 0 => return self.client_leaves(time),
            _ if is_encrypted_alert => return self.end(RequestEnd::TlsAlert, time),
            ChangeCipherSpec if bytes == CHANGE_CIPHER_SPEC => return RequestUpdate::NONE,
            ClientHello => self.handshake = Handshake::AwaitsServerHello,
            // TLS 1.2 has its key exchange in the clear.
            TlsHandshake => {
                (self.handshake, self.is_tls12) = (Handshake::AwaitsAnswer, true);
                self.pending = Pending::Nothing;
            }
            // A request may share the segment with Finished, and so may the client's certificate.
            _ if bytes > LONGEST_FINISHED => {
                (self.handshake, self.pending) = (Handshake::AwaitsTickets, Pending::Doubtful);
                self.request = TlsData;
            }
            _ => (self.handshake, self.pending) = (Handshake::AwaitsTickets, Pending::Nothing),
        }
        (self.sent, self.last_data) = (time, time);
        RequestUpdate::NONE
    }

    /// Whether the segment only manages an HTTP/2 connection.
    #[inline(always)]
    fn is_client_control(&mut self, segment: &DataSegment) -> bool {
        /// A client's preface and SETTINGS, with no request, in one record.
        const LONGEST_PREFACE: u32 = 110;
        if segment.message.class == Http2Control {
            return true;
        }
        let has_server_spoken = self.answers > 0 || self.server_bytes > 0;
        if self.protocol == Protocol::Tls
            && self.is_seen_from_syn
            && self.answers < 2
            && has_server_spoken
            && self.is_settings_ack(segment)
        {
            self.protocol = Protocol::Http2InTls;
            if self.has_doubtful_answer && u32::from(self.server_bytes) <= LONGEST_SETTINGS {
                self.has_doubtful_answer = false;
                if self.bytes <= LONGEST_PREFACE {
                    self.pending = Pending::Doubtful;
                }
            }
        }
        self.protocol == Protocol::Http2InTls && self.has_control_size(segment)
    }

    /// Whether the first exchange may have been HTTP/2's preface and SETTINGS, so that the request comes only now.
    #[inline(always)]
    fn may_have_had_settings(&self, time: u64) -> bool {
        self.is_before_first_answer()
            && !self.is_not_http2
            && self.has_preface_size(self.bytes)
            && (SHORTEST_SETTINGS..=LONGEST_SETTINGS).contains(&self.server_bytes.into())
            && millis(self.last_data, time) < PAUSE_MS
    }

    #[inline(always)]
    fn add_to_request(&mut self, segment: &DataSegment) {
        // An upload may pause, and the streams of an HTTP/2 connection have their own times.
        let may_be_one_way = self.protocol != Protocol::Http1 && !self.is_http2();
        let pause_ms = millis(self.sent, segment.time);
        if may_be_one_way && pause_ms >= IDLE_MS {
            self.pending = Pending::OneWay;
        }
        self.is_in_parts |= may_be_one_way && pause_ms >= PAUSE_MS;
        self.may_be_goodbye = self.has_goodbye_size(segment);
        (self.sent, self.bytes) = (segment.time, self.bytes.saturating_add(segment.bytes));
    }

    #[inline(always)]
    fn begin(&mut self, segment: &DataSegment, idle_ms: u32, has_control_size: bool) {
        let class = segment.message.class;
        self.learn_protocol(class);
        let is_reply = core::mem::take(&mut self.is_server_asking) && idle_ms < IDLE_MS;
        let is_doubtful = match class {
            HttpRequest | ClientHello => false,
            // A request may follow in the same segment, or in the next.
            Http2Preface | ProxyHeader => true,
            // It may be the rest of a body that has had an early answer.
            Other if self.protocol == Protocol::Http1 => true,
            _ => is_reply || (has_control_size && !self.is_first()),
        };
        self.pending = if is_doubtful { Pending::Doubtful } else { Pending::Request };
        (self.sent, self.bytes, self.idle_ms) = (segment.time, segment.bytes, idle_ms);
        (self.request, self.is_counted, self.server_alert) = (class, false, ServerAlert::None);
        (self.is_in_parts, self.may_be_goodbye) = (false, self.has_goodbye_size(segment));
    }

    #[inline(always)]
    fn learn_protocol(&mut self, class: MessageClass) {
        self.protocol = match class {
            _ if self.is_tls() => return,
            ClientHello => {
                // What came before, as with STARTTLS, only led up to this.
                self.is_not_http2 = self.has_answered() && self.bytes <= LONGEST_STARTTLS;
                (self.handshake, self.answers) = (Handshake::AwaitsServerHello, 0);

                Protocol::Tls
            }
            HttpRequest => Protocol::Http1,
            Http2Preface => Protocol::Http2,
            TlsData if !self.is_seen_from_syn && self.protocol != Protocol::Http1 => Protocol::Tls,
            ProxyHeader => return self.has_proxy_header |= self.is_first(),
            Unread => return,
            _ if self.protocol == Protocol::Unread => Protocol::Other,
            _ => return,
        };
    }

    /// Whether a request that follows the server's FIN is lost. A server that has only shut its own half down goes on
    /// reading, so any other waits for the reset.
    #[inline(always)]
    fn must_have_failed(&self) -> bool {
        let is_reuse = self.has_answered() && self.idle_ms >= IDLE_MS && !self.may_be_goodbye;
        self.pending == Pending::Request
            && !self.is_http2()
            && (is_reuse || matches!(self.request, HttpRequest | ClientHello))
    }
}
