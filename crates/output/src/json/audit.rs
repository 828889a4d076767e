//! What `check` proved and what it found.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;
use tracer_model::finding::Severity;
use tracer_reach::{Audit, ClusterAudit, Concern, ConcernCode, Requirement};

use super::Json;
use crate::wording::{CulpritText, RemedyText, Wording, concern, verdicts};

/// The fields that a node's `check` record has of its audit.
#[derive(Serialize)]
pub struct AuditFields {
    proofs: Vec<JsonProof>,
    concerns: Vec<JsonConcern>,
}

#[derive(Serialize)]
struct JsonProof {
    call: Requirement,
    family: &'static str,
    result: &'static str,
    paths: usize,
    failed: usize,
    denied: usize,
    message: String,
}

#[derive(Serialize)]
struct JsonConcern {
    code: ConcernCode,
    severity: Severity,
    message: String,
    evidence: Vec<String>,
    fix: String,
    culprit: Option<CulpritText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<RemedyText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    manifest: Option<String>,
}

impl JsonConcern {
    fn of(it: &Concern) -> Self {
        let Wording { message, evidence, fix, culprit, remedy, manifest, .. } = concern(it);
        let evidence = evidence.into_iter().map(|(_, text)| text).collect();
        Self {
            code: it.code(),
            severity: it.severity(),
            message,
            evidence,
            fix,
            culprit,
            remedy,
            manifest,
        }
    }
}

impl AuditFields {
    pub fn of(audit: &Audit) -> Self {
        let proofs = audit.proofs.iter().map(|it| {
            let ((result, message), family) =
                (verdicts::proof(it), if it.ipv6 { "ipv6" } else { "ipv4" });
            JsonProof {
                call: it.requirement,
                family,
                result,
                paths: it.calls,
                failed: it.failed,
                denied: it.denied,
                message,
            }
        });
        Self {
            proofs: proofs.collect(),
            concerns: audit.concerns.iter().map(JsonConcern::of).collect(),
        }
    }
}

/// A `node` record for each, and then the `cluster` record.
pub fn write_cluster_audit_json(out: impl Write, cluster: &ClusterAudit) -> io::Result<()> {
    #[derive(Serialize)]
    struct NodeFields<'a> {
        node: &'a str,
        #[serde(flatten)]
        audit: AuditFields,
    }
    let mut json = Json::new(out);
    for (node, audit) in &cluster.nodes {
        json.line("node", NodeFields { node, audit: AuditFields::of(audit) })?;
    }
    let fields = json!({
        "nodes": cluster.nodes.len(),
        "compared": cluster.pairs,
        "unknown": cluster.unknown_pairs,
        "called": cluster.called,
        "answered": cluster.answered,
        "concerns": Vec::from_iter(cluster.concerns.iter().map(JsonConcern::of)),
    });
    json.line("cluster", fields)
}
