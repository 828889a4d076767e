//! `viptrace why`: can this client reach that destination?
//!
//! `question` parses the two ends, and `client` and `destination` find them on the known nodes. `answer` simulates the
//! call, and `steps` puts each path as a trace would. `plan` says which calls `--call` makes, and `observed` has what they
//! did overrule the prediction. `by_objects` answers from manifests, with no node.

mod answer;
mod by_objects;
mod client;
mod destination;
mod error;
mod observed;
mod plan;
mod question;
mod steps;

pub use answer::{Answer, AnswerBasis, BackendCalls, CallCounts, PathEnd, PredictedPath};
pub use by_objects::{DeclaredCluster, ObjectAnswer};
pub use client::{Client, ClientPlace};
pub use error::QuestionError;
pub use observed::TraceDigest;
pub use question::{End, HostName, Question};
pub use steps::PredictedStep;
