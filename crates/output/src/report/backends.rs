//! The backend table.

use std::cmp::Reverse;

use serde::Serialize;
use tracer_analysis::{BackendPath, BackendStats};
use tracer_model::{facts::Facts, request::RequestOutcome};

use super::{
    ends::NamedAddress,
    excerpt::{Excerpt, clip},
};
use crate::wording::{duration, response_codes, response_times, unanswered};

/// With more backends than this, those that failed most are shown.
const MAX_ROWS: usize = 100;

#[derive(Serialize)]
pub(super) struct BackendRow {
    pub service: NamedAddress,
    /// None if nothing translated the address that was called.
    pub backend: Option<NamedAddress>,
    pub path: String,
    pub attempts: u64,
    pub requests: u64,
    pub answered: u64,
    pub failed: u64,
    pub handshake: String,
    pub resets: u64,
    pub retransmissions: u64,
    /// The median, the 99th percentile and the maximum.
    pub response: String,
    /// How the other requests ended, and the codes of the answers.
    pub outcomes: String,
}

/// The services with failures come first.
pub(super) fn rows(backends: &[BackendStats], facts: &Facts) -> Excerpt<BackendRow> {
    let mut all: Vec<_> = backends.iter().collect();
    all.sort_by_key(|row| Reverse((row.requests.failed(), row.attempts())));
    let Excerpt { mut shown, more } = Excerpt::first(MAX_ROWS, all);
    let services: Vec<_> = shown.iter().map(|row| row.service).collect();
    shown.sort_by_cached_key(|row| services.iter().position(|service| *service == row.service));
    Excerpt { shown: shown.into_iter().map(|it| row(it, facts)).collect(), more }
}

fn row(row: &BackendStats, facts: &Facts) -> BackendRow {
    let codes = Some(response_codes(&row.requests)).filter(|it| !it.is_empty());
    let outcomes = unanswered(&row.requests).chain(codes);
    BackendRow {
        service: NamedAddress::new(row.service, facts),
        backend: (row.backend != row.service).then(|| NamedAddress::new(row.backend, facts)),
        path: clip(match row.path {
            Some(BackendPath::OnThisNode) => "same node".to_owned(),
            Some(BackendPath::Tunnel { peer }) => format!("tunnel to {}", facts.named_node(peer)),
            Some(BackendPath::Uplink(link)) => {
                facts.link(link).map_or("uplink", |link| &link.name).to_owned()
            }
            None => String::new(),
        }),
        attempts: row.attempts(),
        requests: row.requests.total,
        answered: row.requests.of(RequestOutcome::Answered),
        failed: row.requests.failed(),
        handshake: row.handshake().map(|took| duration(took).to_string()).unwrap_or_default(),
        resets: row.resets,
        retransmissions: row.retransmissions,
        response: response_times(row).unwrap_or_default(),
        outcomes: outcomes.collect::<Vec<_>>().join(", "),
    }
}
