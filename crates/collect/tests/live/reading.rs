//! Reading leaves no trace, and notices every change.

use tracer_collect::{LiveRuleset, NftraceKey};
use tracer_model::rule::Backend;

use crate::support::*;

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn reading_and_the_nftrace_key_create_nothing() {
    isolate();
    // This loads nf_tables where it is a module.
    assert_eq!(run("nft list ruleset"), "");
    let legacy =
        || std::fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
    let before = legacy();
    let _key = NftraceKey::hold().unwrap();
    let mut ruleset = LiveRuleset::read().unwrap();
    assert!(!ruleset.refresh().unwrap());
    assert_eq!((ruleset.rules(Backend::Nftables).count(), ruleset.proxy_mode()), (0, None));
    assert_eq!((run("nft list ruleset"), legacy()), (String::new(), before));
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn refresh_sees_changes_and_not_traffic() {
    for (tool, backend) in IPTABLES {
        isolate();
        run("ipset create peers hash:ip");
        let mut ruleset = LiveRuleset::read().unwrap();
        for change in [
            &format!(
                "{tool} -A OUTPUT -m set ! --match-set peers dst -m limit -m statistic --mode nth --every 2 --packet 0"
            ),
            &format!("{tool} -P FORWARD DROP"),
            "ipset add peers 192.0.2.1",
        ] {
            let before = ruleset.generation;
            run(change);
            assert!(ruleset.refresh().unwrap() && ruleset.generation > before, "{change}");
            send("127.0.0.1:9");
            assert!(!ruleset.refresh().unwrap(), "after {change}");
        }
        assert!(ruleset.backends().contains(&(backend, 1)));
    }
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_dormant_table_is_left_out() {
    isolate();
    nft("table ip t { flags dormant; chain c { type filter hook input priority 0; drop; }; }");
    assert_eq!(LiveRuleset::read().unwrap().rules(Backend::Nftables).count(), 0);
}
