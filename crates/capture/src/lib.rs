//! Records to and from pcapng. `docs/capture-format.md` is the specification.
//!
//! Wireshark's tools keep a packet's bytes, time and comments, and drop what they do not know, so a
//! capture relies on nothing else. Each record is a frame whose comment ends in a [`stamp`]. An observation
//! is the packet itself, with its context in the stamp; any other record is a [`note`] in JSON.
//!
//! An ordinary packet capture is read too. [`import`] makes records of its frames. [`series`] tells which of many
//! files belong together, and [`mod@splice`] makes one trace of a watch's captures.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.

pub mod anonymize;
mod block;
mod decode;
mod encode;
mod error;
mod excerpt;
mod file;
mod frames;
mod history;
mod import;
mod note;
mod reader;
mod relevance;
mod rotate;
mod series;
mod skipped;
mod splice;
mod stamp;
mod ticks;
mod trace;
mod trace_state;
mod writer;

pub use error::{Error, Limit};
pub use excerpt::{ExcerptCutter, Plan};
pub use file::{check_free, create, is_capture};
pub use history::History;
pub use reader::Reader;
pub use relevance::Wanted;
pub use rotate::{Rotating, Rotation};
pub use series::Series;
pub use skipped::Skipped;
pub use splice::{Records, splice};
pub use trace::{TraceId, TraceRecord};
pub use writer::Writer;

/// The version of the format that is written, and the newest that is read.
pub const VERSION: u32 = 1;
