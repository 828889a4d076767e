//! Recognises kube-proxy's rules.

mod frontend;
mod iptables;
mod nftables;

use std::collections::BTreeSet;

use ipnet::IpNet;
use tracer_model::rule::{Family, NoEndpoints};

use self::frontend::{FrontendKey, PortName, Services};
pub use self::iptables::DISPATCH_CHAINS;
use crate::{ProxyMode, ServiceFrontend, model::*};

pub(crate) fn services<'a>(tables: impl Iterator<Item = &'a NfTable>) -> Vec<ServiceFrontend> {
    let mut services = Services::new();
    for table in tables {
        match table.name.as_str() {
            nftables::TABLE => nftables::collect(table, &mut services),
            _ => iptables::collect(table, &mut services),
        }
    }
    let frontend =
        |((name, at), endpoints): ((PortName<'_>, FrontendKey), BTreeSet<_>)| ServiceFrontend {
            namespace: name.namespace.to_owned(),
            name: name.name.to_owned(),
            port_name: name.port.map(Into::into),
            proto: at.proto,
            address: at.address,
            port: at.port,
            endpoints: endpoints.into_iter().collect(),
        };
    services.into_iter().map(frontend).collect()
}

/// kube-proxy masquerades what comes to a cluster IP from outside the cluster's network.
pub(crate) fn cluster_cidrs<'a>(tables: impl Iterator<Item = &'a NfTable>) -> Vec<IpNet> {
    let mut networks = BTreeSet::new();
    for table in tables {
        let native = table.name == nftables::TABLE;
        let marks = |statement: &Statement| match statement {
            Statement::Verdict(RuleVerdict::Jump(to)) => {
                matches!(&*table[*to].name, "KUBE-MARK-MASQ" | "mark-for-masquerade")
            }
            statement => native && matches!(statement, Statement::Assign(PacketField::MARK, _)),
        };
        let chains = table.chains.iter().filter(|chain| native || chain.name.starts_with("KUBE-S"));
        let rules = chains.flat_map(|chain| &chain.rules);
        let tests = rules.filter(|rule| rule.statements.iter().any(marks)).flat_map(NfRule::tests);
        let ipv6 = table.family == Family::Ip6;
        networks.extend(tests.filter_map(|test| match test.as_network(ipv6)? {
            (PacketEnd::Source, Op::Ne, network) => Some(network),
            _ => None,
        }));
    }
    networks.into_iter().collect()
}

pub(crate) fn proxy_mode<'a>(
    mut tables: impl Iterator<Item = &'a NfTable> + Clone,
) -> Option<ProxyMode> {
    let in_nat =
        |chain| tables.clone().any(|table| table.name == "nat" && table.chain(chain).is_some());
    if in_nat("KUBE-LOAD-BALANCER") || in_nat("KUBE-NODE-PORT") {
        return Some(ProxyMode::Ipvs);
    }
    let iptables = in_nat("KUBE-SERVICES").then_some(ProxyMode::Iptables);
    tables.any(|table| table.name == nftables::TABLE).then_some(ProxyMode::Nftables).or(iptables)
}

/// Whether kube-proxy's rules are as it writes them when it knows of no service. A flush leaves no jump to its chains, or
/// leaves the chains of single services.
pub(crate) fn is_idle(tables: &[NfTable]) -> bool {
    let is_hooked = |table: &NfTable| {
        let rules = table.bases().filter(|(_, base)| base.nat).flat_map(|(id, _)| &table[id].rules);
        rules
            .flat_map(|rule| table.targets(rule))
            .any(|to| matches!(&*table[to].name, "KUBE-SERVICES" | "services"))
    };
    let mut chains = tables.iter().flat_map(|table| &table.chains);
    tables.iter().any(is_hooked)
        && !chains.any(|it| {
            it.name.starts_with("KUBE-SVC-")
                || it.name.starts_with("service-") && it.name.contains('/')
        })
}

/// Reads the comment of a rule that refused a packet, or of the map element that it chose.
pub(crate) fn no_endpoints(
    rule: &NfRule,
    element: Option<(&Set, &Element)>,
) -> Option<NoEndpoints> {
    if let Some((_, element)) =
        element.filter(|(set, _)| nftables::NO_ENDPOINTS.contains(&set.name.as_str()))
    {
        let service = element.comment.as_deref()?.split(' ').next()?.to_owned();
        let local_only = element.verdict == Some(RuleVerdict::Drop);
        return Some(NoEndpoints { service, local_only });
    }
    rule.comments().find_map(|comment| match comment.split_once(' ')? {
        (service, reason @ ("has no endpoints" | "has no local endpoints")) => Some(NoEndpoints {
            service: service.trim_end_matches(':').to_owned(),
            local_only: reason.contains("local"),
        }),
        _ => None,
    })
}
