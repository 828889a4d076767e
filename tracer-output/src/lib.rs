//! Every sentence and picture of a trace: text, JSON and reports.
//!
//! `wording` turns typed causes into sentences, once for all the formats. Nothing reads those sentences
//! again. The crate is internal to viptrace, and its Rust interface may change at any time.

mod json;
mod report;
mod step;
mod text;
mod wording;

pub use json::Json;
pub use report::{Document, Report};
pub use text::Text;
pub use wording::{list, notice, unseen_xdp};
