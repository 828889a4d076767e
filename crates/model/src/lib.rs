//! Records, packet headers and causes: the plain data that viptrace's other crates pass to each other.
//!
//! Nothing here does I/O or words a finding. The crate is internal to viptrace, and its Rust interface
//! may change at any time.

pub mod bounded_map;
pub mod cache;
pub mod cluster;
pub mod ct_invalid;
pub mod decision;
pub mod facts;
pub mod filter;
pub mod finding;
pub mod named;
pub mod net;
pub mod packet;
pub mod record;
pub mod request;
pub mod rule;
pub mod ruleset;
pub mod snapshot;
pub mod text;
pub mod time;
