//! Whether calls can work, going by whole snapshots of nodes. It is pure: records go in, and verdicts come out.
//!
//! ```text
//! records ─► nodes ─► calls ─► outcomes ─► failures
//!                       ▲
//!                       ├─ why/      the call that the user asks about, and what `--call` saw of it
//!                       ├─ audit/    the calls that must work on any node
//!                       └─ cluster/  the calls between nodes whose snapshots disagree
//! ```
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.

mod audit;
mod cluster;
mod concern;
mod failures;
mod nodes;
mod objects;
mod outcome;
mod services;
mod why;

pub use audit::{Audit, Proof, ProofResult, Requirement, Untested};
pub use cluster::{ClusterAudit, EchoTargets, NodeOutline, NodePair, PairEchoes, partners};
pub use concern::{Concern, ConcernCode, Overlapped, Property};
pub use nodes::{KnownNode, KnownNodes};
pub use outcome::{UnknownReason, Verdict};
pub use tracer_datapath::Obstacle;
pub use why::{
    Answer, AnswerBasis, BackendCalls, CallCounts, Client, ClientPlace, DeclaredCluster, End,
    HostName, ObjectAnswer, PathEnd, PredictedPath, PredictedStep, Question, QuestionError,
    TraceDigest,
};
