//! How a request on an open connection has failed, with what was known of its server at that moment.

use std::time::Duration;

use tracer_model::{
    finding::{Cause, ProtocolEvidence, TlsFault},
    net::Endpoint,
    packet::{MessageClass, MessageStart},
    request::{Protocol, RequestDetail, RequestEnd, RequestUpdate},
    time::Time,
};

use crate::{
    flow::RequestState,
    servers::{SameWait, ServerHistory},
};

/// IANA's port for HTTPS, and the one that servers take which may not bind that.
const HTTPS_PORTS: [u16; 2] = [443, 8443];
/// A server that has answered this lately is serving.
const LATELY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Abort {
    pub end: RequestEnd,
    /// From the request's last byte.
    pub waited: Duration,
    pub request: RequestDetail,
    /// What the segment that ended it starts with.
    pub message: MessageStart,
    pub server: ServerHistory,
    /// The TTL of the server's other packets.
    pub usual_ttl: u8,
    pub is_window_closed: bool,
    pub same_wait: Option<SameWait>,
}

impl Abort {
    pub(super) fn new(
        update: RequestUpdate,
        request: RequestDetail,
        message: MessageStart,
        state: &RequestState,
        server: ServerHistory,
    ) -> Self {
        Self {
            end: update.end,
            waited: Duration::from_micros(update.waited_us.into()),
            request,
            message,
            server,
            usual_ttl: state.server_ttl,
            is_window_closed: state.is_window_closed,
            same_wait: None,
        }
    }

    /// Whether the request has not ended, and only lies unread in its server's socket.
    pub(crate) fn is_waiting(&self) -> bool {
        self.end == RequestEnd::None
    }

    pub(crate) fn serves_others(&self, now: Time) -> bool {
        self.server.last_answer != Time::default() && now.since(self.server.last_answer) < LATELY
    }

    /// The cause, if the connection began in a way that its server is known not to take.
    pub(crate) fn mismatch(&self, backend: Endpoint) -> Option<Cause> {
        let (request, server) = (&self.request, &self.server);
        let is_hello = request.class == MessageClass::ClientHello;
        let is_plain =
            matches!(request.protocol, Protocol::Http1 | Protocol::Http2 | Protocol::Other);
        let is_http =
            matches!(request.class, MessageClass::HttpRequest | MessageClass::Http2Preface);
        let is_refusal = self.end != RequestEnd::GivenUp;
        let is_read = request.protocol != Protocol::Unread || request.has_proxy_header;
        let (takes_own_start, takes_other_start) = match request.has_proxy_header {
            true => (server.takes_proxy_header, server.takes_no_proxy_header),
            false => (server.takes_no_proxy_header, server.takes_proxy_header),
        };
        Some(match () {
            _ if !request.is_first || !is_read => return None,
            _ if takes_other_start && !takes_own_start => {
                Cause::ProxyHeader { is_missing: !request.has_proxy_header, skips_balancer: false }
            }
            _ if is_hello && server.takes_plain && !server.takes_tls => {
                Cause::Tls(TlsFault::PlainServer(ProtocolEvidence::OtherCalls))
            }
            _ if !is_plain || server.takes_plain => return None,
            _ if server.takes_tls => {
                Cause::Tls(TlsFault::PlainClient(ProtocolEvidence::OtherCalls))
            }
            _ if is_http && is_refusal && HTTPS_PORTS.contains(&backend.port) => {
                Cause::Tls(TlsFault::PlainClient(ProtocolEvidence::Port))
            }
            _ => return None,
        })
    }
}
