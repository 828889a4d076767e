//! Requests that fail on a connection that works: hangs, closes, TLS, the PROXY protocol and HTTP's errors.

use std::time::Duration;

use tracer_model::{
    finding::{ClosedRequest, HangEvidence, ProtocolEvidence, TlsFault, UnansweredRequest},
    request::Protocol,
};

use super::draft::{Draft, EvidenceLabel::*, counted, duration};

const SKIPS_BALANCER: &str =
    "that is a load balancer's address, so the call skips the balancer and whatever it would add";
const THROUGH_BALANCER: &str = "have the balancer's controller set `ipMode: Proxy` or a host name in the service's status, so that pods' calls go through it";

/// The name of a TLS alert (RFC 8446, section 6), and what to do about it.
fn alert(description: u8) -> (String, &'static str) {
    const TRUST: &str = "give the end that sent the alert the CA that signed the other's certificate, and have the other send its whole chain";
    const AGREE: &str = "give both ends a TLS version and a cipher suite in common, and the client a certificate if the server asks for one";
    let (name, fix) = match description {
        10 => (
            "unexpected_message",
            "see whether both ends speak TLS from the first byte, with no PROXY header or STARTTLS before it",
        ),
        40 => ("handshake_failure", AGREE),
        42 => (
            "bad_certificate",
            "the other end's certificate was rejected: check its names, its dates and who signed it",
        ),
        43 => (
            "unsupported_certificate",
            "issue the other end's certificate with the key usage and the key type that its role needs",
        ),
        44 => ("certificate_revoked", "replace the other end's certificate"),
        45 => (
            "certificate_expired",
            "renew the other end's certificate, or set the clock of the end that sent the alert",
        ),
        46 => ("certificate_unknown", TRUST),
        48 => ("unknown_ca", TRUST),
        70 => ("protocol_version", AGREE),
        71 => ("insufficient_security", AGREE),
        80 => (
            "internal_error",
            "read the log of the end that sent the alert: it may have no certificate for the name that was asked for",
        ),
        112 => (
            "unrecognized_name",
            "have the client send a server name (SNI) that the server has a certificate for",
        ),
        116 => ("certificate_required", "give the client a certificate"),
        120 => (
            "no_application_protocol",
            "give both ends an application protocol (ALPN) in common, such as h2",
        ),
        _ => {
            return (format!("alert {description}"), "read the log of the end that sent the alert");
        }
    };
    (format!("alert {description} ({name})"), fix)
}

/// What viptrace cannot see of such a connection.
fn blind_spot(protocol: Protocol) -> Option<String> {
    let text = match protocol {
        Protocol::Tls => {
            "the connection is encrypted, so only the sizes and times of its records are known"
        }
        Protocol::Http2 | Protocol::Http2InTls => {
            "HTTP/2's streams are not read, so data for any of them counts as an answer"
        }
        _ => return None,
    };
    Some(text.to_owned())
}

impl Draft<'_> {
    pub(super) fn request_unanswered(self, request: &UnansweredRequest) -> Self {
        let UnansweredRequest { bytes, protocol, window_closed, evidence } = *request;
        let backend = &self.witness.backend;
        let lookalike = match protocol {
            Protocol::Http1 => "a long poll that was cancelled",
            _ => "a long poll that was cancelled, or a message that needs no answer,",
        };
        let is_in_doubt = matches!(
            evidence,
            HangEvidence::ShortWait | HangEvidence::LongWait | HangEvidence::SameWait
        );
        let message = match evidence {
            _ if is_in_doubt => {
                format!("a client left {backend} with no answer; {lookalike} looks the same")
            }
            HangEvidence::StillUnread => {
                format!("{backend} leaves requests unread, and answers nobody")
            }
            HangEvidence::TlsHandshake => {
                format!("{backend} took a TLS ClientHello and never answered it")
            }
            _ if bytes == 0 => format!("{backend} took the connection and never sent its greeting"),
            _ => format!("{backend} took the request and never answered it"),
        };
        let draft = if evidence == HangEvidence::StillUnread { self.certain() } else { self };
        draft
            .message(message)
            .translation()
            .seen(match bytes {
                0 => "the handshake worked, and the server has spoken first on other connections".to_owned(),
                _ => format!("the client sent {}, and its server's kernel took them; no answer came back", counted(bytes.into(), "byte")),
            })
            .add_if(window_closed, Seen, "the server's window was closed, so the program had stopped reading")
            .add_if(matches!(evidence, HangEvidence::SameWait | HangEvidence::AnswersNobody), Seen, "three clients in a row left after the same wait, as they do when a time-out expires")
            .add_if(evidence == HangEvidence::AnswersNobody, Seen, "the server answered no other request meanwhile")
            .listener()
            .also(blind_spot(protocol))
            .fix(match evidence {
                _ if is_in_doubt => "nothing, if the client reports no time-out; otherwise the network is sound: find what the server waits for",
                HangEvidence::Unread | HangEvidence::StillUnread => "the network is sound: find why the program does not read its requests",
                HangEvidence::TlsHandshake => "the network is sound: see whether the program speaks TLS on that port, and is not stuck",
                _ => "the network is sound: find what the program waits for, or give the client a longer time-out",
            })
    }

    pub(super) fn connection_closed(self, request: &ClosedRequest) -> Self {
        let ClosedRequest { protocol, is_first, is_certain, skips_balancer } = *request;
        let backend = &self.witness.backend;
        let doubt =
            if is_certain { "" } else { "; the client's last message may have needed none" };
        let fix = match (skips_balancer, is_first) {
            (true, _) => format!("if the server wants a PROXY protocol header from the balancer, {THROUGH_BALANCER}; otherwise read its log"),
            (false, true) => "read the server's log: it may crash on the request, be a proxy with no upstream, or expect another protocol, such as TLS".to_owned(),
            (false, false) => "read the server's log: it may crash, restart, or limit the time or the requests of a connection".to_owned(),
        };
        self.message(format!("{backend} closed the connection without an answer{doubt}"))
            .translation()
            .add_if(skips_balancer, Seen, SKIPS_BALANCER)
            .seen(match is_first {
                true => "it sent a FIN, and had answered nothing on this connection".to_owned(),
                false => "it sent a FIN, with the connection's last request unanswered".to_owned(),
            })
            .listener()
            .also(blind_spot(protocol))
            .fix(fix)
    }

    pub(super) fn closed_when_idle(self, pause: Duration, is_reset: bool) -> Self {
        let (backend, pause) = (&self.witness.backend, duration(pause));
        let segment = if is_reset { "reset" } else { "FIN" };
        self.message(format!("{backend} closed a connection that had been idle for {pause}, just as its client used it again"))
            .outcome_told()
            .translation()
            .seen(format!("the server's {segment} met the first request after the pause, which was not answered"))
            .also("a server that fails at once on that very request would look the same".to_owned())
            .fix("have the client close idle connections sooner than that, or raise the server's keep-alive time-out above the client's")
    }

    pub(super) fn proxy_header(self, is_missing: bool, skips_balancer: bool) -> Self {
        let backend = &self.witness.backend;
        let (message, seen, fix) = match is_missing {
            true => (
                format!(
                    "{backend} wants a PROXY protocol header, and this caller's path adds none"
                ),
                "it has served only connections that began with a PROXY header, and failed this one, which had none",
                if skips_balancer {
                    THROUGH_BALANCER
                } else {
                    "call it through the load balancer that adds the header, or give it a second port that wants none"
                },
            ),
            false => (
                format!("{backend} was sent a PROXY protocol header that it does not expect"),
                "it has served only connections with no PROXY header, and failed this one, which began with one",
                "turn the PROXY protocol on in the server, or off in the load balancer",
            ),
        };
        self.message(message)
            .translation()
            .add_if(skips_balancer, Seen, SKIPS_BALANCER)
            .seen(seen.to_owned())
            .listener()
            .fix(fix)
    }

    pub(super) fn http_error(self, status: u16, is_probe: bool) -> Self {
        let backend = &self.witness.backend;
        let request = if is_probe { "the node's probe" } else { "a request" };
        self.message(format!("{backend} answered {request} with HTTP {status}"))
            .translation()
            .seen("the connection worked, and only the status code of the answer was read".to_owned())
            .listener()
            .fix(match status {
                502 | 504 => "the network is sound up to this server, which is a proxy whose own call failed: trace that call, with the proxy's pod as the target",
                _ => "the network is sound: read the server's log, and if it is a proxy, see whether it has an upstream",
            })
    }

    pub(super) fn tls(self, fault: TlsFault) -> Self {
        let (client, backend) = (&self.witness.client, &self.witness.backend);
        let draft = self.translation();
        let draft = match fault {
            TlsFault::Alert { is_from_server, description: Some(description) } => {
                let (name, fix) = alert(description);
                let sender = if is_from_server { "the server" } else { "the client" };
                draft.message(format!("the TLS handshake with {backend} failed: {sender} sent {name}")).fix(fix)
            }
            TlsFault::Alert { is_from_server: true, description: None } => draft
                .message(format!("{backend} sent a TLS alert right after the handshake, as when it rejects the client's certificate or wants one"))
                .also("TLS 1.3 encrypts the alert, so its reason cannot be seen, and it may only be close_notify".to_owned())
                .fix("read the server's log, and see whether the client has a certificate that the server trusts"),
            TlsFault::Alert { is_from_server: false, description: None } => draft
                .message(format!("the TLS handshake with {backend} failed: the client sent an alert when it had the certificate"))
                .also("TLS 1.3 encrypts the alert, so its reason cannot be seen".to_owned())
                .fix("read the client's error, and check the certificate's names, its dates and who signed it"),
            TlsFault::PlainServer(evidence) => draft
                .message(format!("{client} speaks TLS to {backend}, which speaks plain text"))
                .seen(match evidence {
                    ProtocolEvidence::Answer(Some(status)) => format!("the ClientHello was answered with HTTP/1 status {status}"),
                    ProtocolEvidence::Answer(None) => "the ClientHello was answered with something that is not TLS".to_owned(),
                    _ => "the ClientHello had no answer, and the server has answered other calls, none of them in TLS".to_owned(),
                })
                .fix("have the client call without TLS, or call the port on which the server speaks it"),
            TlsFault::PlainClient(evidence) => draft
                .message(match evidence {
                    ProtocolEvidence::Port => format!("{backend} refused plain HTTP from {client}, on a port that is usually for TLS"),
                    _ => format!("{client} speaks plain text to {backend}, which speaks TLS"),
                })
                .seen(match evidence {
                    ProtocolEvidence::Answer(_) => "the request was answered with a TLS alert",
                    ProtocolEvidence::OtherCalls => "the request failed, and the server has accepted only calls that began with a ClientHello",
                    ProtocolEvidence::Port => "the first request failed, and no call to this server has been seen to work",
                }.to_owned())
                .fix("have the client use TLS, or call a port on which the server speaks plain text"),
            TlsFault::ClientLeft { has_finished: false, .. } => draft
                .message(format!("the TLS handshake with {backend} failed: the client closed as soon as it had the certificate"))
                .also("a check that only sends a ClientHello would look the same".to_owned())
                .fix("read the client's error, and check the certificate's names, its dates and who signed it"),
            TlsFault::ClientLeft { has_finished: true, .. } => draft
                .message(format!("the client closed right after its TLS handshake with {backend}, as when the certificate lacks the name that it called; a health check looks the same"))
                .fix("nothing, if the client is a health check; otherwise add the name that it calls to the certificate"),
        };
        draft.listener()
    }
}
