//! One concern, as `check` reports it.

use serde::Serialize;
use tracer_model::finding::Severity;

/// Where a trace has a finding for the same fault, the code is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum ConcernCode {
    StaleProxyRules,
    MixedBackends,
    EbpfDataplane,
    #[serde(untagged)]
    #[strum(transparent)]
    Finding(tracer_model::finding::Code),
}

#[derive(Serialize)]
pub(crate) struct Concern {
    pub code: ConcernCode,
    pub severity: Severity,
    pub message: String,
    #[serde(serialize_with = "as_list")]
    pub evidence: String,
    pub fix: String,
}

/// A finding's evidence is a list, and one reader should do for both.
fn as_list<S: serde::Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    [text].serialize(serializer)
}
