//! Reads the records of one node or several, from files or streams, and gives them to the analysis in the
//! order of their times.

mod ahead;
mod cut;
mod merge;
mod message;
mod moment;
mod observer;
mod run;
mod source;

pub use cut::{Choice, cut};
pub use message::Message;
pub use moment::Moment;
pub use observer::Listener;
pub use run::{Replayed, run};
pub use source::{Source, open};
