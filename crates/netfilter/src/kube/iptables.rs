//! Services in kube-proxy's iptables mode.
//!
//! Each frontend is one rule of a dispatching chain, with the service's name in its comment. Only
//! those comments are relied on: above 1,000 endpoints kube-proxy leaves the others out.

use tracer_model::rule::Family;

use super::frontend::{FrontendKey, PortName, Services, endpoints};
use crate::model::{Expr, Match, NfRule, NfTable, Op, PacketEnd, PacketField};

/// The chains whose rules list every service.
pub const DISPATCH_CHAINS: [&str; 3] =
    ["KUBE-SERVICES", "KUBE-NODEPORTS", "KUBE-EXTERNAL-SERVICES"];

pub(super) fn collect<'a>(table: &'a NfTable, services: &mut Services<'a>) {
    let chains = DISPATCH_CHAINS.iter().filter_map(|name| table.chain(name));
    for rule in chains.flat_map(|chain| &chain.rules) {
        let Some(comment) = rule.comments().next() else { continue };
        let target = table.targets(rule).next();
        // The other rules here accept health checks.
        let serves = target.is_some() || comment.ends_with(" endpoints");
        if serves && let Some(key) = PortName::parse(comment).zip(frontend(table, rule)) {
            services.entry(key).or_default().extend(endpoints(table, target));
        }
    }
}

fn frontend(table: &NfTable, rule: &NfRule) -> Option<FrontendKey> {
    let equal = |wanted: PacketField| {
        rule.tests().find_map(|test| match test {
            Match::Compare(Expr::Field(field), Op::Eq, word) if *field == wanted => Some(*word),
            _ => None,
        })
    };
    let ipv6 = table.family == Family::Ip6;
    // A NodePort's second rule, which counts connections to 127.0.0.0/8, has no single address.
    let address = equal(PacketField::address(PacketEnd::Destination, ipv6));
    let proto = equal(PacketField::L4PROTO).or_else(|| equal(PacketField::protocol(ipv6)))?;
    let port = equal(PacketField::port(PacketEnd::Destination))?.as_port();
    Some(FrontendKey { address: address.map(|word| word.as_ip()), proto: proto.as_byte(), port })
}
