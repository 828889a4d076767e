//! The requests that took longest, whether they were answered in the end or not.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use tracer_model::{net::Endpoint, request::RequestOutcome, time::Time};

/// Its order is that of `took`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlowRequest {
    /// From its last byte to its end.
    pub took: Duration,
    /// By its node's clock.
    pub sent: Time,
    pub client: Endpoint,
    pub service: Endpoint,
    pub backend: Endpoint,
    pub outcome: RequestOutcome,
    pub status: Option<u16>,
}

#[derive(Default)]
pub(crate) struct SlowestRequests {
    pub limit: usize,
    kept: BinaryHeap<Reverse<SlowRequest>>,
}

impl SlowestRequests {
    pub(super) fn offer(&mut self, request: impl FnOnce() -> SlowRequest) {
        if self.limit > 0 {
            self.kept.push(Reverse(request()));
        }
        if self.kept.len() > self.limit {
            self.kept.pop();
        }
    }

    /// Of several nodes, the slowest first.
    pub(crate) fn merged<'a>(
        all: impl Iterator<Item = &'a Self>,
        limit: usize,
    ) -> Vec<SlowRequest> {
        let mut requests = Vec::from_iter(all.flat_map(|it| &it.kept).map(|it| it.0));
        requests.sort_by_key(|it| Reverse(*it));
        requests.truncate(limit);
        requests
    }
}
