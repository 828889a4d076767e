//! Rules print as their own tools print them.

use tracer_collect::LiveRuleset;
use tracer_model::rule::Backend;

use crate::support::*;

fn assert_same(ours: &[String], theirs: &[&str], tool: &str) {
    let missing: Vec<_> =
        theirs.iter().filter(|line| !ours.iter().any(|our| our == *line)).collect();
    let extra: Vec<_> = ours.iter().filter(|line| !theirs.contains(&line.as_str())).collect();
    assert!(
        missing.is_empty() && extra.is_empty(),
        "{tool} prints {missing:#?}\nwe print {extra:#?}"
    );
    assert_eq!(ours.len(), theirs.len());
}

fn texts(backend: Backend) -> Vec<String> {
    LiveRuleset::read().unwrap().rules(backend).map(|rule| rule.text).collect()
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn iptables_rules_print_as_iptables_save_does() {
    for (tool, backend) in IPTABLES {
        let ipv6 = tool.replace("ip", "ip6");
        for (tool, own) in
            [(tool, include_str!("data/ipv4.rules")), (&ipv6, include_str!("data/ipv6.rules"))]
        {
            isolate();
            run("ipset create ports bitmap:port range 1-100");
            restore(tool, include_str!("data/both.rules"));
            restore(tool, own);
            let saved = run(&format!("{tool}-save"));
            let saved: Vec<_> = saved.lines().filter(|line| line.starts_with("-A")).collect();
            assert!(saved.len() > 40);
            assert_same(&texts(backend), &saved, tool);
        }
    }
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn native_rules_print_as_nft_does() {
    isolate();
    nft(include_str!("data/native.nft"));
    nft(include_str!("data/proxy.nft"));
    let listing = run("nft --stateless --handle list ruleset");
    let rules = listing.lines().filter(|line| line.starts_with("\t\t"));
    let rules: Vec<_> =
        rules.filter_map(|line| Some(line.trim().split_once(" # handle")?.0)).collect();
    assert!(rules.len() > 50);
    assert_same(&texts(Backend::Nftables), &rules, "nft");
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn what_is_not_understood_prints_by_name() {
    isolate();
    run("iptables-nft -A INPUT -m cpu --cpu 0 -j DROP");
    nft("add rule ip filter INPUT ct state invalid drop");
    assert_eq!(texts(Backend::IptablesNft), ["-A INPUT -m cpu -j DROP", "ct state invalid drop"]);
}
