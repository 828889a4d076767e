//! What can be said of a whole ruleset with no packet to explain.

use tracer_model::{rule::Backend, ruleset::NfTable};

use crate::{ProxyMode, kube};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RulesSummary {
    /// Each backend that has a table, with its number of rules.
    pub rule_counts: Vec<(Backend, usize)>,
    pub proxy_mode: Option<ProxyMode>,
    /// The backends in which kube-proxy's rules serve at least one service.
    pub proxy_backends: Vec<Backend>,
    /// Each address or NodePort of a service counts once for each of its ports.
    pub frontends: usize,
    /// Whether any service's own address, as against a NodePort, leads to an endpoint.
    pub translates_address: bool,
    /// Packets reach kube-proxy's chain for services, and it has no chain for any single service.
    pub is_proxy_idle: bool,
}

impl RulesSummary {
    pub fn of(tables: &[NfTable]) -> Self {
        let rule_counts = rule_counts(tables.iter());
        let serves = |backend: &Backend| {
            !kube::services(tables.iter().filter(|table| table.backend == *backend)).is_empty()
        };
        let frontends = kube::services(tables.iter());
        Self {
            proxy_mode: kube::proxy_mode(tables.iter()),
            proxy_backends: rule_counts
                .iter()
                .map(|(backend, _)| *backend)
                .filter(serves)
                .collect(),
            frontends: frontends.len(),
            translates_address: frontends
                .iter()
                .any(|it| it.address.is_some() && !it.endpoints.is_empty()),
            is_proxy_idle: kube::is_idle(tables),
            rule_counts,
        }
    }
}

pub(crate) fn rule_counts<'a>(
    tables: impl Iterator<Item = &'a NfTable> + Clone,
) -> Vec<(Backend, usize)> {
    let count = |backend| {
        let own = tables.clone().filter(|table| table.backend == backend);
        Some((backend, own.map(NfTable::rule_count).reduce(|a, b| a + b)?))
    };
    let all = [Backend::IptablesNft, Backend::IptablesLegacy, Backend::Nftables];
    all.into_iter().filter_map(count).collect()
}
