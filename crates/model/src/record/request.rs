//! What a watch's probes find out about requests without sampling their flows.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    net::{Endpoint, Tuple},
    request::{RequestCounts, RequestDetail, RequestEnd},
    time::Time,
};

/// A request has failed, and the next packet of its flow shows that. The packets before it may not have been sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedRequest {
    pub time: Time,
    /// As the client sends it.
    pub tuple: Tuple,
    pub backend: Endpoint,
    pub end: RequestEnd,
    /// From the request's last byte.
    pub waited: Duration,
    pub request: RequestDetail,
    /// The TTL of the server's earlier packets, if any was seen.
    pub server_ttl: Option<u8>,
}

/// What the kernel has counted for one backend of a service since it was last read. No capture holds this.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CountedRequests {
    pub service: Endpoint,
    pub backend: Endpoint,
    pub requests: RequestCounts,
    pub resets: u64,
    /// How many answers took about each time.
    pub latencies: Vec<(Duration, u32)>,
}
