//! Kubernetes' objects as viptrace's facts. It is pure: JSON or YAML goes in.
//!
//! `wire` has the API's own shapes, for the API client and for `manifests` alike. `print` goes the other way, for the policy
//! that would allow a call. The crate is internal to viptrace, and its Rust interface may change at any time.

mod manifests;
mod print;
pub mod wire;

pub use manifests::{ManifestError, Manifests};
pub use print::policy_yaml;
