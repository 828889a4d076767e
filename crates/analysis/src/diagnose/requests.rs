//! Requests that reached a server which was there, and failed all the same.

use std::time::Duration;

use tracer_model::{
    finding::{
        Cause, ClosedRequest, HangEvidence, ProtocolEvidence, ResetSender, TlsFault,
        UnansweredRequest,
    },
    net::Direction,
    packet::MessageClass,
    record::Namespace,
    request::{LONG_WAIT, Protocol, RequestEnd},
};

use super::case::Case;
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::{Abort, Harm},
};

/// A server that closes this soon after a request was about to close anyway, if the connection had been idle.
const CROSSED_WITHIN: Duration = Duration::from_millis(100);

pub(super) fn aborted(case: &Case) -> Option<Candidate> {
    let Harm::Aborted(abort) = case.harm else { return None };
    let offer = |cause, support| Some(Candidate::new(cause, PathStage::Receiver, support));
    if abort.is_waiting() {
        return offer(unanswered(case, &abort), Support::Observed);
    }
    let status = (abort.message.class == MessageClass::HttpStatus).then_some(abort.message.number);
    let is_middlebox = abort.end == RequestEnd::Reset
        && matches!(resetter(case, abort.usual_ttl), ResetSender::Between { .. });
    let is_server_error = status.is_some_and(|it| it >= 500) && abort.end.is_answer();
    let is_of_client = abort.end != RequestEnd::GivenUp && case.is_request();
    match (abort.mismatch(case.ends().backend()), abort.end) {
        _ if is_middlebox || is_server_error || is_of_client => {}
        // A server that has stopped fails every kind of call.
        (_, RequestEnd::GivenUp) if has_stopped(case, &abort) => {}
        (Some(Cause::ProxyHeader { is_missing, .. }), _) => {
            let cause = Cause::ProxyHeader { is_missing, skips_balancer: skips_balancer(case) };
            return offer(cause, Support::Deduced);
        }
        // The server's own answer shows it better.
        (_, RequestEnd::ServerLacksTls | RequestEnd::ClientLacksTls | RequestEnd::TlsAlert) => {}
        (Some(cause), _) => return offer(cause, Support::Deduced),
        (None, _) => {}
    }

    let cause = match abort.end {
        RequestEnd::GivenUp => unanswered(case, &abort),
        RequestEnd::Reset | RequestEnd::Closed => closed(case, &abort),
        RequestEnd::ErrorAnswer => Cause::HttpError { status: status?, is_probe: is_probe(case) },
        RequestEnd::TlsAlert => Cause::Tls(TlsFault::Alert {
            is_from_server: case.packet().direction == Direction::Reply,
            description: (abort.message.class == MessageClass::TlsAlert)
                .then_some(abort.message.number as u8),
        }),
        RequestEnd::ServerLacksTls => {
            Cause::Tls(TlsFault::PlainServer(ProtocolEvidence::Answer(status)))
        }
        RequestEnd::ClientLacksTls => {
            Cause::Tls(TlsFault::PlainClient(ProtocolEvidence::Answer(None)))
        }
        RequestEnd::LeftAtCertificate | RequestEnd::LeftAfterHandshake => {
            Cause::Tls(TlsFault::ClientLeft {
                has_finished: abort.end == RequestEnd::LeftAfterHandshake,
                serves_others: abort.serves_others(case.packet().time),
            })
        }
        RequestEnd::None | RequestEnd::Answered | RequestEnd::Undelivered => return None,
    };
    offer(cause, Support::Observed)
}

/// A busy server always has some bytes unread, so those count only if it has answered nobody meanwhile.
fn has_stopped(case: &Case, abort: &Abort) -> bool {
    abort.server.last_answer < case.exchange.opened
        && case.listener().is_some_and(|it| it.queued > 0 || it.unread > 0)
}

fn unanswered(case: &Case, abort: &Abort) -> Cause {
    let Abort { request, waited, is_window_closed, .. } = *abort;
    // Workers that block on a queue in another protocol may well be stopped one after the other.
    let needs_answer =
        !matches!(request.protocol, Protocol::Other | Protocol::Unread) && !request.is_in_parts;
    let evidence = match abort.same_wait {
        _ if abort.is_waiting() => HangEvidence::StillUnread,
        None if waited < LONG_WAIT => HangEvidence::ShortWait,
        _ if has_stopped(case, abort) || is_window_closed => HangEvidence::Unread,
        _ if request.class == MessageClass::ClientHello => HangEvidence::TlsHandshake,
        _ if request.bytes == 0 => HangEvidence::Greeting,
        Some(same) if needs_answer && !same.serves_others => HangEvidence::AnswersNobody,
        Some(_) => HangEvidence::SameWait,
        None => HangEvidence::LongWait,
    };
    Cause::RequestUnanswered(UnansweredRequest {
        bytes: request.bytes,
        protocol: request.protocol,
        window_closed: is_window_closed,
        evidence,
    })
}

/// The server's side has sent a FIN or a reset.
fn closed(case: &Case, abort: &Abort) -> Cause {
    let Abort { request, waited, usual_ttl, .. } = *abort;
    let is_reset = abort.end == RequestEnd::Reset;
    let has_exited =
        case.server().is_some_and(|it| case.facts.lacks_listener(it, case.ends().backend()));
    let has_crossed = request.is_after_longest_idle
        && !request.is_first
        && waited < CROSSED_WITHIN
        && !has_exited;
    match case.exchange.pause {
        Some(pause) if is_reset => {
            Cause::IdleTimeout { pause, resetter: Some(resetter(case, usual_ttl)) }
        }
        _ if has_crossed => {
            Cause::ClosedWhenIdle { pause: Duration::from_millis(request.idle_ms.into()), is_reset }
        }
        _ if is_reset => Cause::ConnectionReset(resetter(case, usual_ttl)),
        _ => Cause::ConnectionClosed(ClosedRequest {
            protocol: request.protocol,
            is_first: request.is_first,
            is_certain: match request.protocol {
                Protocol::Http1 => true,
                Protocol::Http2 | Protocol::Http2InTls => request.is_first,
                _ => waited < LONG_WAIT || request.bytes == 0,
            },
            skips_balancer: request.is_first && skips_balancer(case),
        }),
    }
}

/// A machine on the way sends its reset in the server's name, but from another distance.
fn resetter(case: &Case, usual_ttl: u8) -> ResetSender {
    let reset = case.packet();
    match reset.sender(case.facts).filter(|_| !case.facts.is_packets_only()) {
        Some(Namespace::Pod(link)) => ResetSender::Pod(case.facts.named_link(link)),
        Some(Namespace::Node) => ResetSender::Node,
        None if reset.ttl == usual_ttl => ResetSender::Server,
        None => ResetSender::Between { ttl: reset.ttl, usual_ttl },
    }
}

/// kube-proxy translates a load balancer's address on the node, unless the service's status has `ipMode: Proxy`.
fn skips_balancer(case: &Case) -> bool {
    let called = case.ends().service().address;
    let is_from_here = case
        .flow
        .entry
        .as_ref()
        .is_some_and(|entry| entry.link.is_none_or(|link| case.facts.is_pod_link(link)));
    let is_external = case.service().is_some_and(|service| {
        service.addresses.contains(&called) && service.cluster_ip(called.is_ipv6()) != Some(called)
    });
    is_from_here && is_external && case.ends().has_dnat()
}

/// A pod that is starting or stopping fails its readiness probe on purpose.
fn is_probe(case: &Case) -> bool {
    let ends = case.ends();
    let is_kubelet = case.flow.caller.as_ref().is_some_and(|it| it.name == "kubelet");
    let is_unready =
        case.facts.cluster.pod_at(ends.backend().address).is_some_and(|it| it.ready == Some(false));
    case.facts.is_local(ends.original.src) && !ends.has_dnat() && (is_kubelet || is_unready)
}
