//! The calls that viptrace itself makes under `--call`.

use serde::{Deserialize, Serialize};

use crate::net::Tuple;

/// One call, and what its socket reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnCall {
    pub purpose: CallPurpose,
    /// The destination is the one given to `connect()`. A source that the kernel never chose is zero.
    pub tuple: Tuple,
    pub result: CallResult,
    /// For an echo request that fills its route's MTU, that MTU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub full_size: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallPurpose {
    /// A DNS query for the name that the user gave.
    Lookup,
    /// To the address that the user gave, or that the name stands for.
    Target,
    /// Straight to one of that service's backends.
    Backend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallResult {
    Answered,
    Unanswered,
    /// With the socket's `errno`, as Linux numbers it.
    Failed(i32),
}
