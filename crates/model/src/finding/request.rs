//! The parts of the causes for which a request fails on a connection that works.

use super::{Cause, Severity};
use crate::request::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnansweredRequest {
    pub bytes: u32,
    pub protocol: Protocol,
    pub window_closed: bool,
    pub evidence: HangEvidence,
}

/// What tells a server that hangs from a long poll that was cancelled, or a message that needs no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HangEvidence {
    /// Nothing does, and the client did not wait long.
    ShortWait,
    /// Nothing does.
    LongWait,
    /// Three clients in a row left after the same wait, as they do when a time-out expires. So may those of long polls.
    SameWait,
    /// The same, with requests that seem to need an answer, and the server has answered nobody meanwhile.
    AnswersNobody,
    /// The client waited for the greeting that this server has sent on other connections.
    Greeting,
    /// The server has not read what it was sent, and has answered nobody meanwhile.
    Unread,
    /// The same, and the client still waits.
    StillUnread,
    /// It is a ClientHello, which no server keeps waiting on purpose.
    TlsHandshake,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClosedRequest {
    pub protocol: Protocol,
    pub is_first: bool,
    /// It is known to have needed an answer, or the server closed right after it.
    pub is_certain: bool,
    /// A pod called a load balancer's address, and this node translated that itself.
    pub skips_balancer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsFault {
    /// There is no description if the alert was encrypted.
    Alert { is_from_server: bool, description: Option<u8> },
    /// The server does not speak TLS.
    PlainServer(ProtocolEvidence),
    /// The client does not.
    PlainClient(ProtocolEvidence),
    /// The client left when it had the certificate, or once the handshake was over.
    ClientLeft { has_finished: bool, serves_others: bool },
}

/// What shows whether a server speaks TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProtocolEvidence {
    /// Its answer to this call, which has this status if it is HTTP/1.
    Answer(Option<u16>),
    /// Its answers to other calls.
    OtherCalls,
    /// It refused HTTP on a port that is HTTPS's by convention.
    Port,
}

impl Cause {
    /// The highest severity that it may have. It is lower where healthy traffic can look the same.
    pub fn severity_limit(&self) -> Severity {
        match *self {
            Self::RequestUnanswered(request) => match request.evidence {
                HangEvidence::ShortWait => Severity::Info,
                HangEvidence::LongWait | HangEvidence::SameWait => Severity::Warning,
                _ => Severity::Error,
            },
            Self::ConnectionClosed(ClosedRequest { is_certain: false, .. }) => Severity::Warning,
            Self::Tls(TlsFault::ClientLeft { has_finished, serves_others })
                if has_finished || serves_others =>
            {
                Severity::Warning
            }
            Self::HttpError { is_probe: true, .. } => Severity::Info,
            _ => Severity::Error,
        }
    }
}
