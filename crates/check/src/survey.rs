//! Tries the probes, and reads what describes the node beside its snapshot. Without root, the probes are an error.

use std::{env, fs, path::PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use tracer_collect::{
    EncryptionSurvey, NodeReading, OvsSurvey, ProgramSurvey, survey_encryption, try_probes,
};
use tracer_model::{facts::Facts, record::Probes};
use tracer_netfilter::{ProxyMode, RulesSummary};
use tracer_reach::KnownNode;

const CNI_CONFIGURATION: &str = "/etc/cni/net.d";

pub(super) struct NodeSurvey<'a> {
    pub facts: &'a Facts,
    pub rules: Option<RulesSummary>,
    pub probes: Result<Probes>,
    pub cni_plugins: Vec<String>,
    pub ovs: Option<&'a OvsSurvey>,
    pub encryption: EncryptionSurvey,
    pub programs: &'a ProgramSurvey,
    ipvs_services: usize,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct ConntrackUsage {
    pub entries: u64,
    pub limit: u64,
}

impl ConntrackUsage {
    pub(super) fn percent(self) -> u64 {
        (100 * self.entries).checked_div(self.limit).unwrap_or(0)
    }
}

impl<'a> NodeSurvey<'a> {
    pub(super) fn take(reading: &'a NodeReading, node: &'a KnownNode) -> Self {
        Self {
            facts: &node.facts,
            rules: node.rules(),
            probes: try_probes(&node.facts),
            cni_plugins: cni_plugins().unwrap_or_default(),
            ovs: reading.ovs.as_ref(),
            encryption: survey_encryption(&node.facts),
            programs: &reading.programs,
            ipvs_services: node.snapshot.namespaces[0].ipvs.known().len(),
        }
    }

    /// With its number of frontends.
    pub(super) fn proxy(&self) -> Option<(ProxyMode, usize)> {
        let has_ipvs = self.ipvs_services > 0
            || self.facts.links().iter().any(|link| link.name == "kube-ipvs0");
        let mode = self
            .rules
            .as_ref()
            .and_then(|it| it.proxy_mode)
            .or(has_ipvs.then_some(ProxyMode::Ipvs))?;
        Some((mode, self.ipvs_services + self.rules.as_ref().map_or(0, |it| it.frontends)))
    }

    pub(super) fn conntrack(&self) -> Option<ConntrackUsage> {
        let number = |name| self.facts.number(&format!("net.netfilter.nf_conntrack_{name}"));
        Some(ConntrackUsage { entries: number("count")?, limit: number("max")? })
    }
}

/// The plugins of the first configuration by name, which is the one that a runtime uses.
fn cni_plugins() -> Option<Vec<String>> {
    let directory = env::var_os("NETCONFPATH").map_or(CNI_CONFIGURATION.into(), PathBuf::from);
    let files = fs::read_dir(directory).ok()?.flatten().map(|entry| entry.path());
    let is_configuration = |path: &PathBuf| {
        path.extension().is_some_and(|it| it == "conf" || it == "conflist" || it == "json")
    };
    let network: Value =
        serde_json::from_slice(&fs::read(files.filter(is_configuration).min()?).ok()?).ok()?;
    let plugins =
        network["plugins"].as_array().map_or(std::slice::from_ref(&network), Vec::as_slice);
    Some(plugins.iter().filter_map(|plugin| Some(plugin["type"].as_str()?.to_owned())).collect())
}
