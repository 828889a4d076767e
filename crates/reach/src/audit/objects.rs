//! Where the node, or a service, is not as Kubernetes' objects say.

use std::collections::BTreeMap;

use tracer_intent::{dns, peers, proxy, services};
use tracer_model::finding::{Finding, ObjectFault, Severity};

use crate::nodes::KnownNodes;

/// Of the first node.
pub(super) fn all(nodes: &KnownNodes) -> Vec<Finding> {
    let (facts, now) = (nodes.facts(0), nodes.all[0].time);
    let stale = [
        facts.stale_services().map(|it| proxy::fault(facts, it, now)),
        peers::fault(facts, &peers::differences(facts, now), now),
    ];
    let mut faults = Vec::from_iter(stale.into_iter().flatten().map(|it| (it, Severity::Warning)));

    // A pod that has the cluster's DNS among its nameservers gets its answers.
    let of_pod = |(pod, all): (_, &[_])| {
        all.iter().map(|it| dns::foreign_nameserver(facts, pod, *it)).collect::<Option<Vec<_>>>()
    };
    let mut foreign: Vec<_> = facts.nameservers().collect();
    foreign.sort();
    let foreign = BTreeMap::from_iter(
        foreign.into_iter().filter_map(of_pod).flatten().map(|it| (it.nameserver, it)),
    );
    faults.extend(foreign.into_values().map(|it| (ObjectFault::Nameserver(it), Severity::Warning)));

    let mut declared: Vec<_> = facts
        .cluster
        .services()
        .filter_map(|it| facts.cluster.declared_service(&it.name))
        .collect();
    declared.sort_by_key(|it| &it.name);
    for service in declared {
        let fault = proxy::frontends(service)
            .find_map(|(at, _)| services::untranslated(&facts.cluster, service, at));
        // A workload that is scaled to zero leaves its service so, and no pod that comes near.
        let is_telling = |it: &_| {
            !matches!(
                it,
                tracer_model::finding::ServiceFault::SelectorMatchesNothing { nearest: None, .. }
            )
        };
        faults.extend(
            fault
                .filter(is_telling)
                .map(|it| (ObjectFault::Service(service.name.clone(), it), Severity::Info)),
        );
    }
    faults.into_iter().map(|(fault, severity)| nodes.declared(0, fault, severity, None)).collect()
}
