//! What a node is, which probes work on it, and what in its configuration is likely to break services.
//!
//! `survey` asks the kernel. `layout` and `concerns` work from its answers, and `text` shows them.
#![cfg(target_os = "linux")]

mod concerns;
mod dataplane;
mod layout;
mod survey;
mod text;

use anyhow::Result;
use serde::Serialize;
use tracer_model::{record::Probes, rule::Backend};
use tracer_netfilter::ProxyMode;

use self::{
    concerns::Concern,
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
    concerns: Vec<Concern>,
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
    pub fn take() -> Result<Self> {
        let survey = NodeSurvey::take()?;
        let concerns = concerns::all(&survey);
        let (layout, conntrack) = (NetworkLayout::of(&survey), survey.conntrack());
        let proxy =
            survey.proxy_mode().map(|mode| Proxy { mode, frontends: survey.frontends.len() });
        let (dataplane, ebpf) = (Dataplane::of(&survey), Ebpf::of(&survey));
        let failures =
            [("rules", survey.ruleset.as_ref().err()), ("probes", survey.probes.as_ref().err())];
        let unchecked = failures
            .into_iter()
            .filter_map(|(part, error)| Some(Unchecked { part, reason: format!("{:#}", error?) }))
            .collect();
        let rules = survey.ruleset.ok().map(|ruleset| {
            ruleset
                .backends()
                .into_iter()
                .map(|(backend, count)| RuleCount { backend, count })
                .collect()
        });
        Ok(Self {
            node: tracer_collect::host_name(),
            kernel: tracer_collect::kernel_release(),
            layout,
            dataplane,
            ebpf,
            proxy,
            rules,
            conntrack,
            probes: survey.probes.ok(),
            concerns,
            unchecked,
        })
    }
}
