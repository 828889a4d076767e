//! The summary's tables of requests.

use serde_json::{Value, json};
use tracer_analysis::{BackendStats, ClientStats, ProxiedCall, SlowRequest};
use tracer_model::{
    facts::Facts,
    net::Endpoint,
    request::{RequestCounts, RequestOutcome},
};

use super::{AsString, instant};

/// As JSON and the metrics have it.
pub fn outcome_name(outcome: RequestOutcome) -> &'static str {
    match outcome {
        RequestOutcome::Answered => "answered",
        RequestOutcome::ErrorAnswer => "error-answer",
        RequestOutcome::Reset => "reset",
        RequestOutcome::Closed => "closed",
        RequestOutcome::GivenUp => "given-up",
        RequestOutcome::TlsError => "tls-error",
        RequestOutcome::Undelivered => "undelivered",
    }
}

fn outcomes(requests: &RequestCounts) -> Value {
    let all = [RequestOutcome::Answered].into_iter().chain(RequestOutcome::FAILURES);
    let counts = all.map(|outcome| (outcome_name(outcome), requests.of(outcome)));
    counts.chain([("not-judged", requests.unjudged())]).filter(|(_, count)| *count > 0).collect()
}

pub(super) fn backend(row: &BackendStats, facts: &Facts) -> Value {
    json!({
        "service": AsString(row.service),
        "service_name": facts.last_name(row.service).map(AsString),
        "backend": AsString(row.backend),
        "backend_name": facts.last_name(row.backend).map(AsString),
        "proto": AsString(row.service.proto),
        "attempts": row.attempts(),
        "answered": row.answered,
        "failed": row.failed,
        "open": row.open,
        "requests": row.requests.total,
        "failed_requests": row.requests.failed(),
        "outcomes": outcomes(&row.requests),
        "handshake_us": row.handshake().map(|took| took.as_micros() as u64),
        "resets": row.resets,
        "retransmissions": row.retransmissions,
        "response_us": row.responses.times().map(|times| {
            let [p50, p99, max] = [times.median, times.p99, times.max].map(|it| it.as_micros() as u64);
            json!({ "p50": p50, "p99": p99, "max": max })
        }),
        "http": row.requests.http,
        "dns": row.requests.dns,
    })
}

fn end(at: Endpoint, facts: &Facts) -> Value {
    json!({ "address": AsString(at), "name": facts.last_name(at).map(AsString) })
}

pub(super) fn client(client: &ClientStats, facts: &Facts) -> Value {
    json!({
        "workload": client.workload.as_ref().map(AsString),
        "addresses": client.addresses,
        "called": Vec::from_iter(client.called.iter().map(|it| end(*it, facts))),
        "requests": client.requests,
        "failed_requests": client.failed_requests,
        "open": client.open,
        "idle": client.idle,
    })
}

pub(super) fn slow_request(request: &SlowRequest, facts: &Facts) -> Value {
    json!({
        "time": instant(request.sent),
        "took_us": request.took.as_micros() as u64,
        "client": end(request.client, facts),
        "service": end(request.service, facts),
        "backend": end(request.backend, facts),
        "outcome": outcome_name(request.outcome),
        "status": request.status,
    })
}

pub(super) fn proxied_call(call: &ProxiedCall) -> Value {
    json!({ "process": call.process, "called": AsString(call.called), "after_us": call.after.as_micros() as u64 })
}
