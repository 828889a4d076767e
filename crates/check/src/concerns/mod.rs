//! Settings that are likely to break services.
//!
//! Only packets prove a fault, so nothing here is an error. A warning is a setting that breaks
//! ordinary traffic on a node like this one. What breaks only some workloads is `info`.

mod pods;
mod services;

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Serialize;
use tracer_model::{facts::Facts, finding::Severity, record::Link};

use super::{layout, survey::Survey};

/// Where a trace has a finding for the same fault, the code is the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Code {
    StaleProxyRules,
    MixedBackends,
    EbpfDataplane,
    #[serde(untagged)]
    #[strum(transparent)]
    Finding(tracer_model::finding::Code),
}

#[derive(Serialize)]
pub(super) struct Concern {
    pub code: Code,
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

/// Pods that the node reaches by one link, in one IP family.
struct Pods<'a> {
    /// Their bridge, or the only pod's own link.
    link: &'a Link,
    network: IpNet,
}

impl Pods<'_> {
    /// An address that one of them could have, other than `taken`.
    fn address(&self, taken: IpAddr, facts: &Facts) -> Option<IpAddr> {
        let mut free = self.network.hosts().filter(|&it| it != taken && !facts.is_local(it));
        free.find(|&it| it != self.network.network() || !self.link.kind.is_bridge())
    }
}

/// The cluster's pods, without the containers on a runtime's own bridge where the two can be told apart.
fn pods(facts: &Facts) -> Vec<Pods<'_>> {
    let links = layout::pods_by_bridge(facts).into_iter().flat_map(|(bridge, pods)| {
        bridge.and_then(|bridge| facts.link(bridge)).map_or(pods, |bridge| vec![bridge])
    });
    let all = links.flat_map(|link| {
        layout::networks_on(link.index, facts).map(move |network| Pods { link, network })
    });
    let in_cluster = |pods: &Pods| {
        let address = pods.network.addr();
        !pods.link.kind.is_bridge() || facts.pod_networks(address).contains(address)
    };
    all.filter(in_cluster).collect()
}

/// Warnings first.
pub(super) fn all(survey: &Survey) -> Vec<Concern> {
    let pods = if survey.may_have_proxy() { pods(&survey.facts) } else { Vec::new() };
    let mut all: Vec<_> = [false, true]
        .into_iter()
        .flat_map(|ipv6| {
            let family: Vec<_> =
                pods.iter().filter(|it| it.network.addr().is_ipv6() == ipv6).collect();
            [
                pods::forwarding(&family, &survey.facts),
                pods::bridge_skips_rules(&family, survey),
                pods::forward_policy(&family, survey),
            ]
        })
        .chain([
            pods::hairpin(&pods, &survey.facts),
            pods::mtu(&survey.facts),
            survey.conntrack().and_then(services::conntrack),
            services::ovs_daemon(survey),
            services::stale_rules(survey),
            services::mixed_backends(survey),
            services::no_route(survey),
            services::no_endpoints(survey),
            services::ebpf_dataplane(survey),
        ])
        .flatten()
        .collect();
    all.sort_by_key(|concern| std::cmp::Reverse(concern.severity));
    all
}
