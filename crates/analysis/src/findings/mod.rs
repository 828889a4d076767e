//! Groups diagnoses into findings. A finding is one cause over time: it opens, may escalate, and is resolved.
//!
//! A warning that rests on silence is provisional. If its exchange then shows a cause, the finding takes that cause
//! and keeps its number. `assign` picks a diagnosis's finding, `inference` withdraws the causes that answers
//! disprove, `scans` makes one finding of a port scan, and `resolve` says when a finding is over.

mod assign;
mod culprits;
mod failing_clients;
mod inference;
mod merge;
mod neighbours;
mod objects;
mod recurrence;
mod resolve;
mod round_trips;
mod scans;
mod successes;
mod table;
mod tracked;

pub(crate) use resolve::NodeQueries;
pub(crate) use table::FindingTable;
