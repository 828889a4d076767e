//! Recognises kube-proxy's rules.

mod iptables;
mod nftables;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

pub(crate) use self::iptables::DISPATCHERS;
use tracer_model::rule::{Family, NoEndpoints};

use crate::{ProxyMode, ServiceFrontend, model::*};

/// `namespace/name:port`, as kube-proxy writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PortName<'a> {
    namespace: &'a str,
    name: &'a str,
    port: Option<&'a str>,
}

impl<'a> PortName<'a> {
    /// Reads the first word of a comment.
    fn parse(comment: &'a str) -> Option<Self> {
        let (namespace, rest) = comment.split(' ').next()?.split_once('/')?;
        let (name, port) = rest.split_once(':').unwrap_or((rest, ""));
        let label = |text: &str| {
            !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        (label(namespace) && label(name)).then_some(Self {
            namespace,
            name,
            port: Some(port).filter(|p| !p.is_empty()),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Frontend {
    address: Option<IpAddr>,
    proto: u8,
    port: u16,
}

/// A frontend may be met more than once: in each IP family, and in both NAT and filter rules.
type Services<'a> = BTreeMap<(PortName<'a>, Frontend), BTreeSet<SocketAddr>>;

pub(crate) fn services<'a>(tables: impl Iterator<Item = &'a Table>) -> Vec<ServiceFrontend> {
    let mut services = Services::new();
    for table in tables {
        match table.name.as_str() {
            nftables::TABLE => nftables::collect(table, &mut services),
            _ => iptables::collect(table, &mut services),
        }
    }
    let frontend =
        |((name, at), endpoints): ((PortName<'_>, Frontend), BTreeSet<_>)| ServiceFrontend {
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

/// The destination of every DNAT that a chain leads to.
fn endpoints(table: &Table, from: ChainId) -> Vec<SocketAddr> {
    let (mut found, mut seen, mut stack) = (Vec::new(), HashSet::from([from]), vec![from]);
    while let Some(chain) = stack.pop() {
        for rule in &table[chain].rules {
            stack.extend(table.targets(rule).filter(|target| seen.insert(*target)));
            match rule.nat().filter(|nat| nat.kind == NatKind::Dnat) {
                Some(Nat { computed: Some(Value::Mapped(lookup)), ipv6, ports, .. }) => {
                    let port = ports.map_or(0, |(port, _)| port);
                    found.extend(
                        table[lookup.set].elements.iter().filter_map(|e| e.endpoint(*ipv6, port)),
                    );
                }
                Some(Nat { addresses: Some((address, _)), ports: Some((port, _)), .. }) => {
                    found.push(SocketAddr::new(*address, *port));
                }
                _ => {}
            }
        }
    }
    found
}

/// kube-proxy masquerades what comes to a cluster IP from outside the cluster's network.
pub(crate) fn cluster_cidrs<'a>(tables: impl Iterator<Item = &'a Table>) -> Vec<IpNet> {
    let mut networks = BTreeSet::new();
    for table in tables {
        let native = table.name == nftables::TABLE;
        let marks = |step: &Step| match step {
            Step::Verdict(Verdict::Jump(to)) => {
                matches!(&*table[*to].name, "KUBE-MARK-MASQ" | "mark-for-masquerade")
            }
            step => native && matches!(step, Step::Assign(Field::MARK, _)),
        };
        let chains = table.chains.iter().filter(|chain| native || chain.name.starts_with("KUBE-S"));
        for rule in
            chains.flat_map(|chain| &chain.rules).filter(|rule| rule.steps.iter().any(marks))
        {
            for test in rule.tests() {
                if let Some((Side::Source, Op::Ne, network)) =
                    test.as_network(table.family == Family::Ip6)
                {
                    networks.insert(network);
                }
            }
        }
    }
    networks.into_iter().collect()
}

pub(crate) fn proxy_mode<'a>(
    mut tables: impl Iterator<Item = &'a Table> + Clone,
) -> Option<ProxyMode> {
    let in_nat =
        |chain| tables.clone().any(|table| table.name == "nat" && table.chain(chain).is_some());
    if in_nat("KUBE-LOAD-BALANCER") || in_nat("KUBE-NODE-PORT") {
        return Some(ProxyMode::Ipvs);
    }
    let iptables = in_nat("KUBE-SERVICES").then_some(ProxyMode::Iptables);
    tables.any(|table| table.name == nftables::TABLE).then_some(ProxyMode::Nftables).or(iptables)
}

/// Reads the comment of a rule that refused a packet, or of the map element that it chose.
pub(crate) fn no_endpoints(rule: &Entry, element: Option<(&Set, &Element)>) -> Option<NoEndpoints> {
    if let Some((_, element)) =
        element.filter(|(set, _)| nftables::NO_ENDPOINTS.contains(&set.name.as_str()))
    {
        let service = element.comment.as_deref()?.split(' ').next()?.to_owned();
        return Some(NoEndpoints { service, local_only: element.verdict == Some(Verdict::Drop) });
    }
    rule.comments().find_map(|comment| match comment.split_once(' ')? {
        (service, reason @ ("has no endpoints" | "has no local endpoints")) => Some(NoEndpoints {
            service: service.trim_end_matches(':').to_owned(),
            local_only: reason.contains("local"),
        }),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_service_from_a_comment() {
        let name = |namespace, name, port| Some(PortName { namespace, name, port });
        for (comment, expected) in [
            ("shop/web:http cluster IP", name("shop", "web", Some("http"))),
            ("shop/web has no endpoints", name("shop", "web", None)),
            ("shop/web: cluster IP", name("shop", "web", None)),
            ("kubernetes service nodeports; NOTE: a/b", None),
            ("10.0.0.0/8", None),
            ("/", None),
            ("", None),
        ] {
            assert_eq!(PortName::parse(comment), expected, "{comment}");
        }
    }
}
