//! Splits flows into exchanges: a request and its answer.
//!
//! An exchange is a handshake, a DNS query, a ping, TCP data and its ACK, a request and the first byte back, or a
//! single datagram that showed a symptom. Harm belongs to an exchange and not to its flow, so a flow can fail,
//! recover and fail again.
//!
//! The [`PacketMatcher`] opens and answers exchanges as packets come, and attaches their [`Symptoms`], such as a
//! drop or an ICMP error. `harm` decides from those and from time-outs whether the caller was harmed. Nothing here
//! looks for causes.

mod abort;
mod attempts;
mod greeting;
mod harm;
mod icmp;
mod matcher;
mod request_response;
mod state;
mod symptoms;
mod table;
mod tcp;
mod unread;
mod unsampled;
mod unsent;

pub(crate) use abort::Abort;
pub(crate) use harm::{Assessment, AssessmentTime, CUT_SHORT_WAIT, Harm, WARN_AFTER_DROP};
pub(crate) use matcher::PacketMatcher;
pub(crate) use state::{Exchange, FULL_SIZE, RequestKind};
pub(crate) use symptoms::Symptoms;
pub(crate) use table::{ExchangeEvent, Exchanges};
