//! What kube-proxy's iptables and nftables modes share: a service's name, its frontends and their endpoints.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};

use crate::model::{ChainId, Expr, Nat, NatKind, NfTable};

/// `namespace/name:port`, as kube-proxy writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PortName<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub port: Option<&'a str>,
}

impl<'a> PortName<'a> {
    /// Reads the first word of a comment.
    pub(super) fn parse(comment: &'a str) -> Option<Self> {
        let (namespace, rest) = comment.split(' ').next()?.split_once('/')?;
        let (name, port) = rest.split_once(':').unwrap_or((rest, ""));
        let label = |text: &str| {
            !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        let port = Some(port).filter(|port| !port.is_empty());
        (label(namespace) && label(name)).then_some(Self { namespace, name, port })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FrontendKey {
    pub address: Option<IpAddr>,
    pub proto: u8,
    pub port: u16,
}

/// A frontend may be met more than once: in each IP family, and in both NAT and filter rules.
pub(super) type Services<'a> = BTreeMap<(PortName<'a>, FrontendKey), BTreeSet<SocketAddr>>;

/// The destination of every DNAT that a chain leads to.
pub(super) fn endpoints(table: &NfTable, from: Option<ChainId>) -> Vec<SocketAddr> {
    let mut seen: HashSet<_> = from.into_iter().collect();
    let (mut found, mut stack) = (Vec::new(), Vec::from_iter(from));
    while let Some(chain) = stack.pop() {
        for rule in &table[chain].rules {
            stack.extend(table.targets(rule).filter(|target| seen.insert(*target)));
            match rule.nat().filter(|nat| nat.kind == NatKind::Dnat) {
                Some(Nat { computed: Some(Expr::Mapped(lookup)), ipv6, ports, .. }) => {
                    let port = ports.map_or(0, |(port, _)| port);
                    let elements = table[lookup.set].elements.iter();
                    found.extend(elements.filter_map(|element| element.endpoint(*ipv6, port)));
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
