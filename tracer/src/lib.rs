//! viptrace's arguments and wiring, which the kubectl plugin shares.
//!
//! The command line and its JSON are the stable interface. This library is internal, and its Rust
//! interface may change at any time.
#![doc(hidden)]

pub mod cli;
pub mod expression;
