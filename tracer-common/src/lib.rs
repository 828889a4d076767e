//! The types that cross between viptrace and its probes.
//!
//! Both sides compile these definitions, so they cannot drift apart. None has padding, which the
//! `zerocopy` derives prove. Both sides are little-endian.
#![no_std]

mod event;
mod filter;
mod flow_key;
mod layout;
mod section;
mod tuple;

pub use event::*;
pub use filter::*;
pub use flow_key::*;
pub use layout::*;
pub use section::*;
pub use tuple::*;
