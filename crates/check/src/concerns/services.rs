//! Concerns about services, the proxy and conntrack.

use std::collections::BTreeMap;

use tracer_model::{
    facts::RouteQuery,
    finding::{Code as Finding, Severity},
    record::Hook,
    record::OvsDaemon,
    rule::Backend,
};
use tracer_output::list;

use super::concern::{Concern, ConcernCode};
use crate::survey::{ConntrackUsage, NodeSurvey};

const NEARLY_FULL_PERCENT: u64 = 90;
/// The interfaces that Cilium and Calico's eBPF mode make.
const DATAPLANE_LINKS: [&str; 2] = ["cilium_host", "bpfin.cali"];

pub(super) fn conntrack(table: ConntrackUsage) -> Option<Concern> {
    (table.percent() >= NEARLY_FULL_PERCENT).then(|| Concern {
        code: ConcernCode::Finding(Finding::ConntrackFull),
        severity: Severity::Warning,
        message: "the conntrack table is nearly full, and a full one drops new connections"
            .to_owned(),
        evidence: format!("{} of {} entries are in use", table.entries, table.limit),
        fix:
            "raise net.netfilter.nf_conntrack_max (kube-proxy's --conntrack-max-per-core), or find \
              what opens so many connections"
                .to_owned(),
    })
}

pub(super) fn ovs_daemon(survey: &NodeSurvey) -> Option<Concern> {
    let evidence = match survey.ovs.as_ref()?.daemon {
        OvsDaemon::NotRunning => "ovs-vswitchd is not running",
        OvsDaemon::Hung => "ovs-vswitchd does not answer",
        OvsDaemon::Answers | OvsDaemon::OutOfReach => return None,
    };
    Some(Concern {
        code: ConcernCode::Finding(Finding::KernelDrop),
        severity: Severity::Warning,
        message: "Open vSwitch passes no new connection without its daemon".to_owned(),
        evidence: evidence.to_owned(),
        fix: "read its log, and start it again".to_owned(),
    })
}

pub(super) fn stale_rules(survey: &NodeSurvey) -> Option<Concern> {
    let ruleset = survey.ruleset.as_ref().ok().filter(|ruleset| ruleset.backends().len() > 1)?;
    let backends = ruleset.proxy_backends();
    (backends.len() > 1).then(|| Concern {
        code: ConcernCode::StaleProxyRules,
        severity: Severity::Warning,
        message:
            "kube-proxy keeps only one set of rules current, and an old one may translate first"
                .to_owned(),
        evidence: format!("services have rules in {}", list(&backends)),
        fix: "flush the set that kube-proxy no longer writes, or restart the node".to_owned(),
    })
}

pub(super) fn mixed_backends(survey: &NodeSurvey) -> Option<Concern> {
    let mut backends = survey.ruleset.as_ref().ok()?.backends();
    backends.retain(|(_, count)| *count > 0);
    let has_legacy = backends.iter().any(|(backend, _)| *backend == Backend::IptablesLegacy);
    (has_legacy && backends.len() > 1).then(|| Concern {
        code: ConcernCode::MixedBackends,
        severity: Severity::Info,
        message: "iptables-legacy and nftables both have rules: either can drop what the other \
                  accepts, and each tool lists only its own"
            .to_owned(),
        evidence: list(backends.iter().map(|(backend, count)| format!("{count} in {backend}"))),
        fix: "have kube-proxy, the CNI and the firewall use the same backend".to_owned(),
    })
}

/// A socket on the node needs a route to the service's address before any rule can translate it.
pub(super) fn no_route(survey: &NodeSurvey) -> Option<Concern> {
    let facts = &survey.facts;
    let mut addresses = survey.frontends.iter().filter_map(|it| Some((it.address?.ip(), &it.name)));
    let (address, name) = addresses.find(|&(address, _)| {
        !facts.is_local(address) && facts.route(RouteQuery::to(address)).kind().is_none()
    })?;
    Some(Concern {
        code: ConcernCode::Finding(Finding::NoRoute),
        severity: Severity::Warning,
        message: format!("the node and its hostNetwork pods cannot call {name}"),
        evidence: format!("no route leads to {address}"),
        fix: "add a default route, or one for the service network, by any interface".to_owned(),
    })
}

pub(super) fn no_endpoints(survey: &NodeSurvey) -> Option<Concern> {
    let mut served = BTreeMap::<_, bool>::new();
    for frontend in &survey.frontends {
        *served.entry(&frontend.name).or_default() |= !frontend.endpoints.is_empty();
    }
    let empty = list(served.into_iter().filter(|(_, served)| !served).map(|(name, _)| name));
    (!empty.is_empty()).then(|| Concern {
        code: ConcernCode::Finding(Finding::NoEndpoints),
        severity: Severity::Info,
        message: "some services have no endpoint that this node may use".to_owned(),
        evidence: empty,
        fix: "if they should answer, see why their pods are not ready (kubectl get endpointslices)"
            .to_owned(),
    })
}

pub(super) fn ebpf_dataplane(survey: &NodeSurvey) -> Option<Concern> {
    let link = survey.facts.links().into_iter().find(|link| DATAPLANE_LINKS.contains(&&*link.name));
    let mut at_hooks = survey.programs.cgroups.iter().flat_map(|(_, programs)| programs);
    let evidence = match at_hooks.find(|program| program.hook == Hook::Connect) {
        Some(program) => format!("the program {program} sits at connect()"),
        None => format!("the node has the interface {}", link?.name),
    };
    Some(Concern {
        code: ConcernCode::EbpfDataplane,
        severity: Severity::Info,
        message: "an eBPF dataplane may rewrite a service's address at connect(), before there is a packet"
            .to_owned(),
        evidence,
        fix: "tracing a service shows the calls that are made meanwhile; for an older connection, trace the pod".to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conntrack_is_a_concern_from_nine_tenths_of_a_limit() {
        for (entries, limit, warns) in
            [(899, 1000, false), (900, 1000, true), (1003, 1000, true), (5000, 0, false)]
        {
            assert_eq!(
                conntrack(ConntrackUsage { entries, limit }).is_some(),
                warns,
                "{entries}/{limit}"
            );
        }
    }
}
