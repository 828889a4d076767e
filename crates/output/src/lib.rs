//! Every sentence and picture of a trace: text, JSON, reports and the screens of `top`.
//!
//! `wording` turns typed causes into sentences, once for all the formats. Nothing reads those sentences
//! again. The crate is internal to viptrace, and its Rust interface may change at any time.

mod escape;
mod json;
mod quiet;
mod report;
mod step;
mod stream;
mod text;
pub mod top;
mod wording;

pub use escape::write_json;
pub use json::{
    AuditFields, Json, loss_name, outcome_name, write_answer_json, write_cluster_audit_json,
    write_object_answer_json,
};
pub use quiet::Quiet;
pub use report::{Document, Report};
pub use stream::{json_stream, text_stream};
pub use text::{Text, write_answer, write_audit, write_cluster_audit, write_object_answer};
pub use wording::{
    CulpritKind, CulpritText, RemedyText, culprit_and_remedy, list, message_and_fix, notice,
    unseen_xdp,
};
