//! Rate limits that tc puts on interfaces.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::net::IfIndex;

/// A qdisc or policer that limits an interface's ingress or egress.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limiter {
    pub link: IfIndex,
    pub is_ingress: bool,
    /// The interface that has the queue. For ingress, that is an `ifb` device.
    pub queue_link: IfIndex,
    pub kind: LimiterKind,
    pub bytes_per_second: u64,
    /// The bytes that were waiting in its queue.
    pub backlog: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum LimiterKind {
    Tbf,
    Htb,
    Police,
}

impl Limiter {
    /// How long the last packet in its queue has to wait.
    pub fn delay(&self) -> Duration {
        let micros = (u64::from(self.backlog) * 1_000_000).checked_div(self.bytes_per_second);
        Duration::from_micros(micros.unwrap_or(0))
    }
}
