//! The state of the proxy, of conntrack and of other dataplanes, which the model leaves out.

use std::collections::BTreeMap;

use tracer_model::{facts::Facts, record::OvsDaemon, rule::Backend};
use tracer_netfilter::RulesSummary;

use crate::{concern::Concern, nodes::KnownNode, services::Frontend};

const NEARLY_FULL_PERCENT: u64 = 90;
/// The interfaces that Cilium and Calico's eBPF mode make.
const DATAPLANE_LINKS: [&str; 2] = ["cilium_host", "bpfin.cali"];

pub(super) fn all(
    node: &KnownNode,
    rules: Option<&RulesSummary>,
    frontends: &[Frontend],
) -> impl Iterator<Item = Concern> {
    let facts = &node.facts;
    let number = |name| facts.number(&format!("net.netfilter.nf_conntrack_{name}"));
    let daemon = facts
        .ovs()
        .map(|it| it.daemon)
        .filter(|it| matches!(it, OvsDaemon::NotRunning | OvsDaemon::Hung));
    let stale = rules.map(|it| it.proxy_backends.clone()).filter(|it| it.len() > 1);
    [
        number("count").zip(number("max")).and_then(|(entries, limit)| conntrack(entries, limit)),
        daemon.map(Concern::OvsDaemon),
        stale.map(Concern::StaleProxyRules),
        rules.and_then(mixed_backends),
        no_endpoints(frontends),
        ebpf_dataplane(facts),
    ]
    .into_iter()
    .flatten()
}

fn conntrack(entries: u64, limit: u64) -> Option<Concern> {
    let percent = entries.saturating_mul(100).checked_div(limit)?;
    (percent >= NEARLY_FULL_PERCENT).then_some(Concern::ConntrackNearlyFull { entries, limit })
}

fn mixed_backends(rules: &RulesSummary) -> Option<Concern> {
    let used: Vec<_> = rules.rule_counts.iter().copied().filter(|(_, count)| *count > 0).collect();
    let has_legacy = used.iter().any(|(backend, _)| *backend == Backend::IptablesLegacy);
    (has_legacy && used.len() > 1).then_some(Concern::MixedBackends(used))
}

fn no_endpoints(frontends: &[Frontend]) -> Option<Concern> {
    let mut served = BTreeMap::<_, bool>::new();
    for Frontend { name, at, backends } in frontends {
        *served.entry(name.map_or_else(|| at.to_string(), ToString::to_string)).or_default() |=
            !backends.is_empty();
    }
    let empty: Vec<_> =
        served.into_iter().filter(|(_, is_served)| !is_served).map(|(name, _)| name).collect();
    (!empty.is_empty()).then_some(Concern::NoEndpoints(empty))
}

fn ebpf_dataplane(facts: &Facts) -> Option<Concern> {
    if facts.has_socket_programs() {
        return Some(Concern::EbpfDataplane(None));
    }
    let link = facts.links().into_iter().find(|link| DATAPLANE_LINKS.contains(&&*link.name))?;
    Some(Concern::EbpfDataplane(Some(link.name.clone())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conntrack_is_a_concern_from_nine_tenths_of_a_limit() {
        for (entries, limit, warns) in
            [(899, 1000, false), (900, 1000, true), (1003, 1000, true), (5000, 0, false)]
        {
            assert_eq!(conntrack(entries, limit).is_some(), warns, "{entries}/{limit}");
        }
    }
}
