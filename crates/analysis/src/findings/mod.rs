//! Judgements to incidents. An incident is one cause over time: it opens, may escalate, and is resolved.
//!
//! A warning that rests on silence is provisional. If its exchange then shows a cause, the incident takes
//! that cause and keeps its number. `assign` finds a judgement's incident, `inference` withdraws the causes that
//! answers disprove, `probing` makes one incident of a scan, and `resolve` says when an incident is over.
//! Everything here is bounded, and ages out.

mod assign;
mod failing_clients;
mod inference;
mod merge;
mod recurrence;
mod resolve;
mod round_trips;
mod scans;
mod successes;
mod table;
mod tracked;

pub(crate) use resolve::NodeQueries;
pub(crate) use table::FindingTable;
