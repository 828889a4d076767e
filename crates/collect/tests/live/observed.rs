//! From the handles that the kernel reports to rules.

use tracer_collect::LiveRuleset;
use tracer_model::rule::{Action, Basis, Family, NoEndpoints};
use tracer_netfilter::{CtState, Handle, PacketInfo, TracedVerdict};

use crate::support::*;

fn verdict(
    family: Family,
    table: &str,
    chain: &str,
    jumps: &[u64],
    rule: Option<u64>,
) -> TracedVerdict {
    let (table, base_chain) = (table.to_owned(), chain.to_owned());
    let jumps = jumps.iter().copied().map(Handle).collect();
    TracedVerdict { family, table, base_chain, jumps, rule: rule.map(Handle) }
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn the_path_is_whole_whatever_jumps_are_reported() {
    isolate();
    nft(include_str!("data/proxy.nft"));
    let ruleset = LiveRuleset::read().unwrap();
    let all = ["jump services", "vmap @service-ips", "!= 10.8.0.0/14", "numgen", "saddr 10.8.0.4"]
        .map(handle);
    let (rule, packet) = (handle("dnat to 10.8.0.4"), syn("10.8.0.4:9", "10.32.0.10:80"));
    let rewritten = syn("10.8.0.4:9", "10.8.0.4:8080");
    for (jumps, packet) in
        [(&all[..], &packet), (&all[2..], &packet), (&[], &packet), (&[], &rewritten)]
    {
        let found = ruleset
            .observed(
                &verdict(Family::Ip, "kube-proxy", "nat-prerouting", jumps, Some(rule)),
                packet,
            )
            .unwrap();
        assert_eq!((found.basis, found.rule_path.action), (Basis::Observed, Action::Dnat));
        assert_eq!(
            chains(&found.rule_path),
            ["nat-prerouting", "services", "service-WEB-shop/web/tcp/http", "endpoint-B"]
        );
    }
    assert_eq!(
        ruleset.observed(
            &verdict(Family::Ip, "kube-proxy", "nat-prerouting", &[], Some(9999)),
            &packet
        ),
        None
    );
    assert_eq!(
        ruleset.observed(
            &verdict(Family::Ip6, "kube-proxy", "nat-prerouting", &[], Some(rule)),
            &packet
        ),
        None
    );
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_map_element_gives_the_verdict_and_the_service() {
    isolate();
    nft(include_str!("data/proxy.nft"));
    let ruleset = LiveRuleset::read().unwrap();
    let explain = |chain, rule, dst| {
        let packet = PacketInfo { dst_local: true, ..syn("10.8.0.2:9", dst) };
        let rule_path = ruleset
            .observed(&verdict(Family::Ip, "kube-proxy", chain, &[], Some(handle(rule))), &packet)
            .unwrap()
            .rule_path;
        (rule_path.action, rule_path.no_endpoints)
    };
    let none =
        |service: &str, local_only| Some(NoEndpoints { service: service.into(), local_only });
    assert_eq!(
        explain("filter-forward", "\treject #", "10.32.0.11:80"),
        (Action::Reject, none("shop/empty:http", false))
    );
    assert_eq!(
        explain("filter-input", "@no-endpoint-nodeports", "192.0.2.1:30082"),
        (Action::Drop, none("shop/far", true))
    );
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_rule_that_was_just_deleted_is_still_named() {
    isolate();
    run("iptables-nft -A FORWARD -m conntrack --ctstate INVALID -j DROP");
    let (mut ruleset, rule) = (LiveRuleset::read().unwrap(), handle("drop"));
    let first = ruleset.generation;
    // The new table gives the same handle to another rule.
    feed(
        "iptables-nft-restore",
        "*filter\n:FORWARD DROP [0:0]\n-A FORWARD -p udp -j ACCEPT\n-A FORWARD -p udp -j ACCEPT\nCOMMIT\n",
    );
    assert!(ruleset.refresh().unwrap());
    let packet = PacketInfo { ct_state: Some(CtState::Invalid), ..syn("10.0.0.1:1", "10.0.0.2:2") };
    let old = ruleset
        .observed(&verdict(Family::Ip, "filter", "FORWARD", &[], Some(rule)), &packet)
        .unwrap();
    assert_eq!((old.generation, old.rule_path.on_invalid), (first, true));
    let policy =
        ruleset.observed(&verdict(Family::Ip, "filter", "FORWARD", &[], None), &packet).unwrap();
    assert_eq!(
        (policy.generation, &*policy.rule_path.rule.text),
        (ruleset.generation, "-P FORWARD DROP")
    );
}
