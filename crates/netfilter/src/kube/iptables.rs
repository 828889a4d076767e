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
    for rule in
        DISPATCH_CHAINS.iter().filter_map(|name| table.chain(name)).flat_map(|chain| &chain.rules)
    {
        let Some(comment) = rule.comments().next() else { continue };
        let target = table.targets(rule).next();
        // The other rules here accept health checks.
        let serves = target.is_some() || comment.ends_with(" endpoints");
        if let (true, Some(name), Some(frontend)) =
            (serves, PortName::parse(comment), frontend(table, rule))
        {
            let found = target.into_iter().flat_map(|chain| endpoints(table, chain));
            services.entry((name, frontend)).or_default().extend(found);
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
    let address =
        equal(PacketField::address(PacketEnd::Destination, ipv6)).map(|word| word.as_ip());
    let proto =
        equal(PacketField::L4PROTO).or_else(|| equal(PacketField::protocol(ipv6)))?.as_byte();
    Some(FrontendKey {
        address,
        proto,
        port: equal(PacketField::port(PacketEnd::Destination))?.as_port(),
    })
}
