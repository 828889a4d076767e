//! Reads the node once, and tries the probes. Without root, the rules and the probes are errors.

use std::{env, fs, net::SocketAddr, path::PathBuf, thread};

use anyhow::{Result, anyhow};
use serde::Serialize;
use serde_json::Value;
use tracer_collect::{
    EncryptionSurvey, LiveRuleset, OvsSurvey, ProgramSurvey, survey_encryption, survey_node,
    survey_ovs, survey_programs, try_probes, virtual_services,
};
use tracer_model::{
    facts::Facts,
    net::Proto,
    record::{Fact, Probes},
};
use tracer_netfilter::{ProxyMode, Ruleset};

const CNI_CONFIGURATION: &str = "/etc/cni/net.d";

pub(super) struct NodeSurvey {
    pub facts: Facts,
    pub ruleset: Result<Ruleset>,
    pub probes: Result<Probes>,
    pub frontends: Vec<ProxyFrontend>,
    pub cni_plugins: Vec<String>,
    pub ovs: Option<OvsSurvey>,
    pub encryption: EncryptionSurvey,
    pub programs: ProgramSurvey,
    has_ipvs_services: bool,
}

/// An address and port at which a service is called, from the rules or from IPVS.
pub(super) struct ProxyFrontend {
    /// The service's name where the node knows it, or else the address.
    pub name: String,
    pub proto: Proto,
    /// `None` for a NodePort.
    pub address: Option<SocketAddr>,
    pub endpoints: Vec<SocketAddr>,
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

impl NodeSurvey {
    pub(super) fn take() -> Result<Self> {
        let reading = thread::spawn(|| LiveRuleset::read().map(Ruleset::from));
        let mut facts = survey_node()?;
        let probes = try_probes(&facts);
        let ruleset = reading.join().map_err(|_| anyhow!("reading the rules failed"))?;
        facts.apply(&Fact::ClusterCidrs(ruleset.iter().flat_map(Ruleset::cluster_cidrs).collect()));

        let by_ipvs = virtual_services().into_iter().map(|service| ProxyFrontend {
            name: service.address.to_string(),
            proto: service.address.proto,
            address: Some(service.address.socket()),
            endpoints: (service.servers.iter().filter(|server| server.weight > 0))
                .map(|server| server.address.socket())
                .collect(),
        });
        let mut frontends: Vec<_> = by_ipvs.collect();
        let has_ipvs_services = !frontends.is_empty();
        frontends.extend(ruleset.iter().flat_map(Ruleset::services).map(|service| ProxyFrontend {
            name: format!("{}/{}", service.namespace, service.name),
            proto: Proto(service.proto),
            address: service.address.map(|address| (address, service.port).into()),
            endpoints: service.endpoints,
        }));
        let (ruleset, cni_plugins) =
            (ruleset.map_err(Into::into), cni_plugins().unwrap_or_default());
        let ovs = if facts.has_ovs() { Some(survey_ovs()) } else { None };
        let (encryption, programs) = (survey_encryption(&facts), survey_programs(&facts));
        Ok(Self {
            facts,
            ruleset,
            probes,
            frontends,
            cni_plugins,
            ovs,
            encryption,
            programs,
            has_ipvs_services,
        })
    }

    pub(super) fn proxy_mode(&self) -> Option<ProxyMode> {
        let by_rules = self.ruleset.as_ref().ok().and_then(Ruleset::proxy_mode);
        let has_ipvs_link = || self.facts.links().iter().any(|link| link.name == "kube-ipvs0");
        by_rules.or_else(|| (self.has_ipvs_services || has_ipvs_link()).then_some(ProxyMode::Ipvs))
    }

    /// False only where it is known that no proxy translates services' addresses.
    pub(super) fn may_have_proxy(&self) -> bool {
        self.ruleset.is_err() || self.proxy_mode().is_some()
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
