//! The kernel and the node, as records.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.
#![cfg(target_os = "linux")]

mod clock;
pub mod live;
pub mod node;
pub mod probe;
