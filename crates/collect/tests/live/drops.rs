//! The rule behind a drop, worked out from the ruleset and real packets' counts.

use tracer_collect::LiveRuleset;
use tracer_model::rule::{Action, Backend, Family};
use tracer_netfilter::{CtState, DropOrigin, NfHook, PacketInfo};

use crate::support::*;

fn dropping_rule(ruleset: &mut LiveRuleset, packet: &PacketInfo) -> Option<String> {
    let explanation = ruleset.explain_drop(packet, &[NfHook::Output], DropOrigin::Netfilter)?;
    assert_eq!(explanation.candidates, []);
    Some(explanation.rule_path.rule.text)
}

/// For each match, the kernel and the evaluator agree on which of some packets it takes.
#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn matches_agree_with_the_kernel() {
    let matches = [
        "-d 127.0.0.0/30",
        "! -d 127.1.0.0/16",
        "-o l+ -p udp --dport 100:200",
        "-p udp -m multiport ! --dports 7,100:120",
        "-m iprange --dst-range 127.0.0.2-127.1.0.0",
        "-m mark --mark 0x10/0x30",
        "-m set --match-set nets dst",
        "-m set ! --match-set pairs dst,dst",
        "-m set --match-set ports dst -m addrtype --dst-type LOCAL",
    ];
    for (tool, _) in IPTABLES {
        isolate();
        feed(
            "ipset restore",
            "create nets hash:net\nadd nets 127.0.0.0/24\nadd nets 127.0.0.9 nomatch
             create pairs hash:ip,port\nadd pairs 127.0.0.9,udp:110\nadd pairs 127.0.0.1,tcp:7
             create ports bitmap:port range 1-999\nadd ports 150\n",
        );
        run(&format!(
            "{tool} -t mangle -A OUTPUT -p udp --dport 150 -j MARK --set-xmark 0x10/0x10"
        ));
        for text in matches {
            run(&format!("{tool} -F"));
            // Starting the counter above zero leaves the answer to evaluation alone.
            run(&format!("{tool} -A OUTPUT {text} -j DROP -c 1 1"));
            let mut seen = Vec::new();
            for dst in ["127.0.0.1:7", "127.0.0.9:110", "127.1.0.1:150"] {
                let _listener = std::net::UdpSocket::bind(dst).unwrap();
                let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
                let dropped = socket.send_to(b"x", dst).is_err();
                let packet = PacketInfo { out_interface: Some("lo".into()), ..send(dst) };
                assert_eq!(
                    dropping_rule(&mut LiveRuleset::read().unwrap(), &packet).is_some(),
                    dropped,
                    "{tool} {text} {dst}"
                );
                seen.push(dropped);
            }
            assert!(seen.contains(&true) && seen.contains(&false), "{text} tells nothing apart");
        }
    }
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn counters_settle_between_rules_that_may_match() {
    for (tool, _) in IPTABLES {
        isolate();
        restore(
            tool,
            "*filter\n-A OUTPUT -m ttl --ttl-eq 1 -j DROP\n-A OUTPUT -m ttl --ttl-eq 2 -j DROP
-A OUTPUT -m ttl --ttl-gt 2 -j REJECT\nCOMMIT\n",
        );
        run(&format!("{tool} -I OUTPUT -m ttl --ttl-lt 1 -j DROP -c 9 9"));
        let mut ruleset = LiveRuleset::read().unwrap();
        assert!(dropping_rule(&mut ruleset, &send("127.0.0.1:9")).unwrap().contains("--ttl-gt 2"));
    }
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_rule_that_never_matched_is_not_blamed() {
    for (tool, _) in IPTABLES {
        isolate();
        run(&format!("{tool} -A OUTPUT -m conntrack --ctstate INVALID -j DROP"));
        let packet = PacketInfo { ct_state: Some(CtState::Invalid), ..send("127.0.0.1:9") };
        assert_eq!(dropping_rule(&mut LiveRuleset::read().unwrap(), &packet), None);
    }
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_zero_count_clears_only_a_rule_that_was_not_just_written() {
    isolate();
    run("iptables-nft -A OUTPUT -p udp --dport 1 -j DROP");
    let mut ruleset = LiveRuleset::read().unwrap();
    run("iptables-nft -A OUTPUT -p udp --dport 2 -j DROP");
    assert!(ruleset.refresh().unwrap());
    let to = |dst| PacketInfo::new(17, at("127.0.0.1:9"), at(dst));
    assert_eq!(dropping_rule(&mut ruleset, &to("127.0.0.1:1")), None);
    assert!(dropping_rule(&mut ruleset, &to("127.0.0.1:2")).is_some());
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn one_backend_drops_what_the_other_accepts() {
    for [(accepts, _), (drops, backend)] in [IPTABLES, [IPTABLES[1], IPTABLES[0]]] {
        isolate();
        run(&format!("{accepts} -A OUTPUT -j ACCEPT"));
        run(&format!("{drops} -P OUTPUT DROP"));
        let mut ruleset = LiveRuleset::read().unwrap();
        let packet = send("127.0.0.1:9");
        let rule_path = ruleset
            .explain_drop(&packet, &[NfHook::Output], DropOrigin::Netfilter)
            .unwrap()
            .rule_path;
        assert_eq!(
            (rule_path.backend, rule_path.policy, &*rule_path.rule.text),
            (backend, true, "-P OUTPUT DROP")
        );
        let other = if backend == Backend::IptablesLegacy {
            DropOrigin::Nftables
        } else {
            DropOrigin::Legacy
        };
        assert_eq!(ruleset.explain_drop(&packet, &[NfHook::Output], other), None);
        assert_eq!(ruleset.explain_drop(&packet, &[NfHook::Input], DropOrigin::Netfilter), None);
    }
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn native_chains_run_in_priority_order() {
    isolate();
    nft("table inet t {
            set s { type ipv4_addr . inet_service; flags interval; elements = { 10.0.0.0/8 . 5-9 }; }
            chain late { type filter hook forward priority 10; policy drop; meta mark 7 accept; }
            chain early { type filter hook forward priority -10;
                ct state vmap { invalid : drop }
                ip daddr . tcp dport @s reject
                tcp dport { 22, 80-90 } meta mark set 7
                iifname \"eth*\" tcp dport 23 drop
            }
        }
        table bridge b { chain c { type filter hook forward priority 0; tcp dport 85 drop; }; }");
    let mut ruleset = LiveRuleset::read().unwrap();
    let mut explain =
        |packet| ruleset.explain_drop(&packet, &[NfHook::Forward], DropOrigin::Netfilter);
    let routed = |dst| PacketInfo { bridged: Some(false), ..syn("10.0.0.1:1", dst) };

    assert_eq!(explain(routed("10.1.1.1:85")), None);
    assert_eq!(explain(routed("10.1.1.1:91")).unwrap().rule_path.rule.text, "policy drop");
    let rejected = explain(routed("10.1.1.1:9")).unwrap();
    assert_eq!(
        (rejected.rule_path.action, rejected.rule_path.on_invalid, rejected.candidates.len()),
        (Action::Reject, false, 0)
    );
    let invalid = explain(PacketInfo { ct_state: Some(CtState::Invalid), ..routed("10.1.1.1:85") })
        .unwrap()
        .rule_path;
    assert_eq!((invalid.action, invalid.on_invalid), (Action::Drop, true));
    assert_eq!(explain(routed("10.1.1.1:23")).unwrap().candidates.len(), 1);
    let bridged = PacketInfo { bridged: Some(true), ..routed("10.1.1.1:85") };
    assert_eq!(explain(bridged).unwrap().rule_path.family, Family::Bridge);
}
