//! One node's records, from its packets to the judgements of its exchanges.

mod aging;
mod answers;
mod calls;
mod clients;
mod diagnoser;
mod evidence;
mod judge;
mod peers;
mod routability;
mod state;

pub(crate) use state::NodeState;
