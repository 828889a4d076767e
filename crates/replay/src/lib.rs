//! Reads the records of one node or several, from files or streams, and gives them to the analysis in the
//! order of their times.
//!
//! `source` opens the inputs, `merge` orders their records, and `run` drives the analysis. `cut` uses all three to
//! write a capture of the flows that the user selects.

mod ahead;
mod cut;
mod merge;
mod message;
mod observer;
mod run;
mod source;
mod time_spec;

pub use cut::{FlowSelection, cut};
pub use message::ReplayMessage;
pub use observer::ReplayObserver;
pub use run::{Replayed, run};
pub use source::{RecordSource, open};
pub use time_spec::TimeSpec;
