//! What a node is, which probes work on it, and what the model proves of it.
//!
//! `survey` asks the kernel what a snapshot lacks. `layout` and `dataplane` describe the node, and `text` shows that.
#![cfg(target_os = "linux")]

mod dataplane;
mod layout;
mod survey;
mod text;

use anyhow::{Context, Result};
use serde::{Serialize, Serializer};
use tracer_collect::NodeReading;
use tracer_model::{record::Probes, rule::Backend};
use tracer_netfilter::ProxyMode;
use tracer_output::AuditFields;
use tracer_reach::{Audit, KnownNode, KnownNodes};

use self::{
    dataplane::{Dataplane, Ebpf},
    layout::NetworkLayout,
    survey::{ConntrackUsage, NodeSurvey},
};

/// `docs/check.md` lists the fields; they may be added to but never changed.
#[derive(Serialize)]
#[serde(tag = "type", rename = "check")]
pub struct CheckReport {
    node: String,
    kernel: String,
    #[serde(flatten)]
    layout: NetworkLayout,
    dataplane: Option<Dataplane>,
    ebpf: Ebpf,
    proxy: Option<Proxy>,
    rules: Option<Vec<RuleCount>>,
    conntrack: Option<ConntrackUsage>,
    probes: Option<Probes>,
    #[serde(flatten, serialize_with = "audit_fields")]
    audit: Audit,
    unchecked: Vec<Unchecked>,
}

#[derive(Serialize)]
struct Proxy {
    mode: ProxyMode,
    /// Each address or NodePort counts once for each of its ports.
    frontends: usize,
}

#[derive(Serialize)]
struct RuleCount {
    backend: Backend,
    count: usize,
}

#[derive(Serialize)]
struct Unchecked {
    part: &'static str,
    reason: String,
}

impl CheckReport {
    pub fn of(reading: &NodeReading) -> Result<Self> {
        let node = KnownNode::read(&Vec::from_iter(reading.records()));
        let nodes =
            KnownNodes::new(Vec::from_iter(node), None).context("the node has no snapshot")?;
        let (audit, survey) = (Audit::of(&nodes), NodeSurvey::take(reading, &nodes.nodes()[0]));
        let failures = [
            ("rules", reading.rules_error.as_ref().map(|error| format!("{error:#}"))),
            ("probes", survey.probes.as_ref().err().map(|error| format!("{error:#}"))),
        ];
        let unchecked = failures
            .into_iter()
            .filter_map(|(part, reason)| Some(Unchecked { part, reason: reason? }));
        let count = |&(backend, count)| RuleCount { backend, count };
        Ok(Self {
            node: reading.start.node.clone(),
            kernel: reading.start.kernel.clone(),
            layout: NetworkLayout::of(&survey),
            dataplane: Dataplane::of(&survey),
            ebpf: Ebpf::of(&survey),
            proxy: survey.proxy().map(|(mode, frontends)| Proxy { mode, frontends }),
            rules: survey.rules.as_ref().map(|it| it.rule_counts.iter().map(count).collect()),
            conntrack: survey.conntrack(),
            unchecked: unchecked.collect(),
            probes: survey.probes.ok(),
            audit,
        })
    }

    pub fn has_warning(&self) -> bool {
        self.audit.has_warning()
    }
}

fn audit_fields<S: Serializer>(audit: &Audit, serializer: S) -> Result<S::Ok, S::Error> {
    AuditFields::of(audit).serialize(serializer)
}
