//! The rules behind a translation.

use tracer_collect::LiveRuleset;
use tracer_model::rule::{Action, Basis};
use tracer_netfilter::PacketInfo;

use crate::support::*;

const POD: &str = "10.8.0.2:40000";
const VIP: &str = "10.32.0.10:80";
const A: &str = "10.8.0.3:8080";
const B: &str = "10.8.0.4:8080";

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn the_real_backend_chooses_among_random_branches() {
    with_services(|ruleset, backend| {
        for endpoint in [A, B] {
            let nat = ruleset.explain_nat(&translated(POD, VIP, POD, endpoint));
            let dnat = nat.dnat.unwrap();
            assert_eq!(
                (dnat.basis, dnat.rule_path.backend, dnat.rule_path.action),
                (Basis::Inferred, backend, Action::Dnat)
            );
            assert!(dnat.rule_path.rule.text.ends_with(endpoint), "{dnat:?}");
            assert_eq!((dnat.rule_path.jumps.len(), dnat.candidates.len()), (3, 0));
            assert_eq!(nat.offered, Some(vec![at(A), at(B)]));
            assert_eq!(nat.snat, None);
        }
        assert_eq!(ruleset.explain_nat(&syn(POD, VIP)).dnat.unwrap().candidates.len(), 1);
    });
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_stale_entry_has_no_rule() {
    with_services(|ruleset, _| {
        let nat = ruleset.explain_nat(&translated(POD, VIP, POD, "10.8.0.99:8080"));
        assert_eq!((nat.dnat, nat.offered), (None, Some(vec![at(A), at(B)])));
        let nat = ruleset.explain_nat(&translated(POD, "10.32.0.12:80", POD, A));
        assert_eq!((nat.dnat, nat.offered), (None, Some(vec![at("10.32.0.12:80")])));
    });
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_mark_set_before_dnat_leads_to_masquerade() {
    with_services(|ruleset, _| {
        let hairpin = translated("10.8.0.3:40000", VIP, "10.8.0.1:555", A);
        let node_port = translated("192.0.2.9:40000", "192.0.2.1:30080", "10.8.0.1:555", B);
        for packet in [hairpin, PacketInfo { dst_local: true, ..node_port }] {
            let snat = ruleset.explain_nat(&packet).snat.unwrap();
            assert!(snat.rule_path.random_fully && snat.candidates.is_empty(), "{snat:?}");
        }
        // The other branch sets no mark, so nothing explains a new source.
        assert_eq!(
            ruleset.explain_nat(&translated("10.8.0.3:40000", VIP, "10.8.0.1:555", B)).snat,
            None
        );
    });
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn egress_names_its_masquerade_or_its_exemption() {
    with_services(|ruleset, _| {
        let nat = ruleset.explain_nat(&translated(
            POD,
            "192.0.2.9:443",
            "192.0.2.1:61001",
            "192.0.2.9:443",
        ));
        assert_eq!((nat.dnat, nat.snat_skipped), (None, None));
        assert_eq!(nat.snat.unwrap().rule_path.snat_ports, Some((61000, 61003)));

        let nat = ruleset.explain_nat(&translated(POD, "10.99.0.1:443", POD, "10.99.0.1:443"));
        assert_eq!(nat.snat, None);
        assert!(nat.snat_skipped.unwrap().rule.text.contains("10.0.0.0/8"));
    });
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn either_backend_may_translate_first() {
    isolate();
    for ((tool, _), to) in IPTABLES.into_iter().zip([A, B]) {
        restore(tool, &format!("*nat\n-A PREROUTING -p tcp -j DNAT --to {to}\nCOMMIT\n"));
    }
    let ruleset = LiveRuleset::read().unwrap();
    for ((_, backend), to) in IPTABLES.into_iter().zip([A, B]) {
        let nat = ruleset.explain_nat(&translated(POD, VIP, POD, to));
        assert_eq!(nat.dnat.unwrap().rule_path.backend, backend);
        assert_eq!(nat.offered, Some(vec![at(A), at(B)]));
    }
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn inline_maps_are_right_after_a_change() {
    isolate();
    nft("add table ip kube-proxy; add chain ip kube-proxy first");
    let rules = include_str!("data/proxy.nft");
    nft(rules);
    let mut ruleset = LiveRuleset::read().unwrap();
    let mut offered_after = |change: &str| {
        nft(change);
        assert!(ruleset.refresh().unwrap());
        ruleset.explain_nat(&syn(POD, VIP)).offered.unwrap()
    };
    assert_eq!(offered_after("delete chain ip kube-proxy first"), [at(A), at(B)]);
    // The new table has the same handles inside.
    let rules = rules.replace("1 : goto endpoint-B", "1 : goto endpoint-A");
    let anew = "flush ruleset; add table ip kube-proxy; add chain ip kube-proxy first";
    assert_eq!(offered_after(&format!("{anew}\n{rules}")), [at(A)]);
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_map_of_ipv6_endpoints_is_followed() {
    isolate();
    nft("table inet t { chain c { type nat hook output priority -100;
            ip6 daddr fd00::10 tcp dport 80 dnat ip6 addr . port to numgen random mod 2 map { 0 : fd01::1 . 81, 1 : fd01::2 . 82 }
            tcp dport 90 redirect to :91
        }; }");
    let ruleset = LiveRuleset::read().unwrap();
    let explain = |dst, new| {
        ruleset.explain_nat(&PacketInfo {
            from_node: true,
            ..translated("[fd02::1]:9", dst, "[fd02::1]:9", new)
        })
    };
    let nat = explain("[fd00::10]:80", "[fd01::2]:82");
    assert_eq!(nat.dnat.unwrap().rule_path.table, "t");
    assert_eq!(nat.offered, Some(vec![at("[fd01::1]:81"), at("[fd01::2]:82")]));
    let nat = explain("[fd00::10]:90", "[::1]:91");
    assert_eq!(
        (nat.dnat.unwrap().rule_path.rule.text.as_str(), nat.offered),
        ("tcp dport 90 redirect to :91", None)
    );
}
