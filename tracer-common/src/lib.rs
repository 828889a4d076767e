//! The types that cross between viptrace and its probes, and the few functions that both run.
//!
//! Both sides compile these definitions, so they cannot drift apart. No type that crosses has padding, which
//! the `zerocopy` derives prove. Both sides are little-endian.
#![no_std]

mod counting;
mod event;
mod filter;
mod flow_key;
mod layout;
mod message;
mod requests;
mod section;
mod tuple;

pub use counting::*;
pub use event::*;
pub use filter::*;
pub use flow_key::*;
pub use layout::*;
pub use message::*;
pub use requests::*;
pub use section::*;
pub use tuple::*;
