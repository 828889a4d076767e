//! The analysis of one node, from its packets to the diagnoses of its exchanges.

mod aging;
mod answers;
mod calls;
mod clients;
mod diagnoser;
mod evidence;
mod judge;
mod peers;
mod routability;
mod sidecars;
mod state;

pub(crate) use state::NodeState;
