//! Without `--call`. Each prediction is held against a real call.

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_tests::environment::Need;
use viptrace_tests::lab::{Action, Attachment, Family, Lab, Role};
use viptrace_tests::proxy::{Proxy, Rules};
use viptrace_tests::traffic::Server;

use super::{SHOP, blames, has_verdict, run, why, works};
use crate::{Test, case, fetch, lab};

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(healthy_nodes, Family::V4),
        case!(healthy_nodes, Family::V6),
        case!(nothing_is_sent),
        case!(faults_are_named_and_their_remedies_work, Family::V4),
        case!(faults_are_named_and_their_remedies_work, Family::V6),
        case!(faults_of_objects_and_servers_are_named),
        case!(a_service_without_endpoints, Proxy::IptablesNft),
        case!(a_service_without_endpoints, Proxy::Nftables),
        case!(a_service_without_endpoints, Proxy::Ipvs).needs(&[Need::Ipvs]),
        case!(one_backend_of_two_fails),
        case!(hundreds_of_backends_fit_one_screen),
        case!(from_outside_and_from_the_node),
        case!(what_the_model_cannot_tell_is_unknown),
        case!(a_bpf_program_is_unknown),
    ]
}

fn healthy_nodes(family: Family) -> Result<()> {
    let nodes: [(Proxy, Action, &str, &str); 5] = [
        (Proxy::IptablesNft, Lab::kubenet, "{api}", "reachable"),
        (Proxy::IptablesLegacy, Lab::routed, "{api}", "reachable"),
        (Proxy::Nftables, Lab::hairpin, "{client}", "reachable"),
        (Proxy::Nftables, Lab::calico_vxlan, "{far}", "leaves"),
        (Proxy::IptablesNft, Lab::direct, "{far}", "leaves"),
    ];
    nodes.into_iter().try_for_each(|(proxy, layout, backend, verdict)| {
        let lab = Lab::build(family, proxy, layout)?;
        let trace = why(&lab, "{client} svc/shop:https -n retail")?;
        has_verdict(&trace, verdict, "predicted")?;
        trace.has_only(json!({"predicted": true}))?;
        trace.has_path(&[
            json!({"step": "ingress", "interface": "*client", "src": "{client}", "dst": "{shop}", "dst_name": "retail/shop"}),
            json!({"step": "dnat", "dst": backend, "dport": 8443, "before": {"dport": 443}, "rule": {"chain": "*-*"}}),
            json!({"step": "undo-dnat", "direction": "reply", "src": "{shop}"}),
            json!({"step": "deliver", "direction": "reply", "dst": "{client}"}),
        ])?;
        fetch(&lab)
    })
}

fn nothing_is_sent() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    let count = "table netdev count { counter sent {}; chain out { type filter hook egress device LINK priority 0; \
        ip protocol igmp accept; counter name sent; }; }";
    let hosts = [(Role::Node, "ens5"), (Role::Client, "eth0")];
    hosts.iter().try_for_each(|(role, link)| {
        lab.host(*role).feed("nft -f -", &count.replace("LINK", link)).map(drop)
    })?;
    let are_silent = || {
        let counters =
            hosts.iter().map(|(role, _)| lab.host(*role).run("nft list counter netdev count sent"));
        anyhow::Ok(
            counters
                .collect::<Result<Vec<_>>>()?
                .iter()
                .map(|it| it.contains("packets 0 "))
                .collect::<Vec<_>>(),
        )
    };
    for question in [SHOP, "node {far}:8443", "{client} {resolver}", "{client} https://example.com"]
    {
        run(&lab, question)?;
    }
    crate::check::check(&lab)?;
    ensure!(are_silent()? == [true; 2], "a packet was sent");
    has_verdict(&why(&lab, &format!("{SHOP} --call"))?, "reachable", "observed")?;
    ensure!(are_silent()? == [false; 2], "the counters do not count");
    Ok(())
}

fn faults_are_named_and_their_remedies_work(family: Family) -> Result<()> {
    let faults: [(Action, Action, &str, &str); 7] = [
        (
            Lab::kubenet,
            |lab| lab.node().sysctl("bridge/bridge-nf-call-{ip}tables=0"),
            "reply-not-translated",
            "sysctl",
        ),
        (Lab::routed, |lab| lab.node().ip("route del {api}"), "no-route", "route"),
        (
            Lab::routed,
            |lab| lab.host(Role::Client).ip("route add prohibit {shop}"),
            "no-route",
            "route",
        ),
        (
            Lab::flannel,
            |lab| lab.iptables("filter", "-I INPUT -p udp -j DROP"),
            "rule-drop",
            "rule",
        ),
        // The handshake works.
        (
            Lab::routed,
            |lab| lab.iptables("filter", "-I FORWARD -s {api} -m length --length 900:9000 -j DROP"),
            "rule-drop",
            "rule",
        ),
        // Nothing but the service's own chain says that its address is a service's.
        (
            Lab::routed,
            |lab| delete_rule(lab, "KUBE-SERVICES", "retail/shop:https cluster IP"),
            "no-reply",
            "rule",
        ),
        // The rule would also take the tunnel's own packet, which keeps the mark.
        (
            Lab::flannel,
            |lab| {
                lab.iptables("mangle", "-A PREROUTING -s {client} -j MARK --set-mark 8")?;
                lab.node().run(&format!(
                    "ip -{} rule add pref 700 fwmark 8 lookup 70",
                    lab.family.pick(4, 6)
                ))?;
                lab.node().ip("route add {default} via {vacant} table 70")
            },
            "no-route",
            "ip-rule",
        ),
    ];
    faults.into_iter().try_for_each(|(layout, fault, code, kind)| {
        let lab = Lab::build(family, Proxy::IptablesNft, layout)?;
        fault(&lab)?;
        let trace = why(&lab, SHOP)?;
        has_verdict(&trace, "blocked", "predicted")?;
        blames(&trace, code)?;
        let finding = trace.has(json!({"basis": "inferred", "culprit": {"kind": kind}, "service": {"address": "{shop}:443"}}))?;
        trace.check(!works(&lab, Role::Client, "{shop}:443")?, "a real call works")?;
        trace.check(lab.paste(&finding["remedy"])?, "it has no remedy")?;
        lab.node().run("conntrack -F")?;
        trace.check(works(&lab, Role::Client, "{shop}:443")?, "its remedy does not work")?;
        why(&lab, SHOP)?.has_exit_code(0)
    })
}

fn delete_rule(lab: &Lab, chain: &str, holding: &str) -> Result<()> {
    let rules = lab.node().run(&format!("{{ip}}tables-nft -t nat -S {chain}"))?;
    let found =
        rules.lines().filter(|it| it.contains(holding)).map(|it| it.replacen("-A", "-D", 1));
    let found: Vec<_> = found.collect();
    ensure!(!found.is_empty(), "no rule holds {holding}: {rules}");
    lab.iptables("nat", &found.join("\n"))
}

fn faults_of_objects_and_servers_are_named() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let closed = why(&lab, SHOP)?;
    blames(&closed, "port-closed")?;
    closed.has(json!({"message": "nothing listens on tcp {spare}:8443", "culprit": null}))?;

    let _on_loopback = Server::tcp(lab.host(Role::Spare), "127.0.0.1:8443", Server::echo)?;
    let hidden = why(&lab, SHOP)?;
    hidden.has(json!({"code": "port-closed", "culprit": {"kind": "socket", "text": "tcp 127.0.0.1:8443, and not on {spare}"}}))?;
    ensure!(!works(&lab, Role::Client, "{shop}:443")?);

    let _server = Server::tcp(lab.host(Role::Spare), "{spare}:8443", Server::echo)?;
    has_verdict(&why(&lab, SHOP)?, "reachable", "predicted")?;
    // It has one port, and so needs none.
    has_verdict(&why(&lab, "{client} {spare}")?, "reachable", "predicted")?;
    fetch(&lab)
}

fn a_service_without_endpoints(proxy: Proxy) -> Result<()> {
    let lab = Lab::build(Family::V4, proxy, Lab::kubenet)?;
    has_verdict(&why(&lab, SHOP)?, "reachable", "predicted")?;
    lab.sync(Rules::to(&[]))?;
    let trace = why(&lab, SHOP)?;
    has_verdict(&trace, "blocked", "predicted")?;
    blames(&trace, "no-endpoints")?;
    trace.lacks(json!({"remedy": {"node": "*"}}))?;
    trace.has(json!({"culprit": {"kind": "object"}})).map(drop)
}

fn one_backend_of_two_fails() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.add_pod(Role::Spare, Attachment::Routed)?;
    lab.sync(Rules::to(&["{api}", "{spare}"]))?;
    lab.host(Role::Spare).ip("route del default")?;
    let trace = why(&lab, SHOP)?;
    has_verdict(&trace, "partial", "predicted")?;
    let backend = |address, verdict| json!({"backend": {"address": address}, "verdict": verdict});
    trace.has(json!({"predicted": [backend("{api}:8443", "reachable"), backend("{spare}:8443", "blocked")]}))?;
    trace.has(json!({"code": "no-route", "culprit": {"pod": "calispare"}, "backend": {"address": "{spare}:8443"}}))?;
    let real = [works(&lab, Role::Client, "{shop}:443")?, works(&lab, Role::Client, "{shop}:443")?];
    trace.check(real == [true, false], format_args!("real calls did {real:?}"))
}

fn hundreds_of_backends_fit_one_screen() -> Result<()> {
    const BACKENDS: usize = 200;
    let lab = lab(Lab::flannel)?;
    let dnat = |number: usize| {
        let chance = 1.0 / (BACKENDS - number) as f64;
        let pick = format!("-m statistic --mode random --probability {chance:.6}");
        format!(
            "-A KUBE-SVC-MANY -p tcp {} -j DNAT --to 100.72.9.{}:8443\n",
            if chance < 1.0 { &pick } else { "" },
            number + 2
        )
    };
    let rules: String = (0..BACKENDS).map(dnat).collect();
    lab.iptables("nat", &format!(":KUBE-SVC-MANY -\n{rules}-I KUBE-SERVICES -d 172.28.1.1 -p tcp --dport 80 -j KUBE-SVC-MANY"))?;
    lab.node().ip("route add unreachable 100.72.9.128/27")?;
    let trace = why(&lab, "{client} 172.28.1.1:80")?;
    has_verdict(&trace, "partial", "predicted")?;
    blames(&trace, "no-route")?;
    trace.has(json!({"type": "verdict", "message": "*32 of 200 backends fail"}))?;
    let text = run(&lab, "{client} 172.28.1.1:80")?;
    let screen = text.screen();
    text.check(
        screen.lines().count() <= 50 && screen.lines().all(|it| it.chars().count() <= 100),
        "it does not fit",
    )
}

fn from_outside_and_from_the_node() -> Result<()> {
    let lab = lab(Lab::with_outsider)?;
    let questions = [
        (Role::Outsider, "{outsider} node:31443", "{node}:31443"),
        (Role::Node, "node {shop}:443", "{shop}:443"),
    ];
    for (role, question, to) in questions {
        has_verdict(&why(&lab, question)?, "reachable", "predicted")?;
        ensure!(works(&lab, role, to)?);
    }
    has_verdict(&why(&lab, "{client} {outsider}:8443")?, "leaves", "predicted")?;

    lab.host(Role::Outsider).ip("neigh flush all")?;
    lab.node().sysctl("ipv4/conf/ens5/arp_ignore=8")?;
    let trace = why(&lab, "{outsider} {node}:31443")?;
    trace.has(json!({"culprit": {"text": "*ens5.arp_ignore*"}}))?;
    trace.check(!works(&lab, Role::Outsider, "{node}:31443")?, "a real call works")
}

fn what_the_model_cannot_tell_is_unknown() -> Result<()> {
    let cases: [(Action, &str); 4] = [
        (|lab| lab.iptables("filter", "-I FORWARD -j NFQUEUE --queue-num 3"), "*NFQUEUE*"),
        (
            |lab| {
                lab.host(Role::Client)
                    .iptables("filter", "-A OUTPUT -m owner --uid-owner 7 -j DROP")
            },
            "*--uid-owner 7*",
        ),
        (
            |lab| {
                lab.host(Role::Client)
                    .iptables("nat", "-A OUTPUT -p tcp -j REDIRECT --to-ports 8443")
            },
            "*proxy on port 8443*",
        ),
        (|lab| lab.nft("flush ruleset"), "*no rules for any service*"),
    ];
    cases.into_iter().try_for_each(|(change, obstacle)| {
        let lab = lab(Lab::routed)?;
        change(&lab)?;
        let trace = why(&lab, SHOP)?;
        has_verdict(&trace, "unknown", "predicted")?;
        trace.has(json!({"type": "verdict", "message": obstacle})).map(drop)
    })
}

fn a_bpf_program_is_unknown() -> Result<()> {
    let lab = lab(Lab::tc_balancer)?;
    let trace = why(&lab, SHOP)?;
    has_verdict(&trace, "unknown", "predicted")?;
    trace.has(json!({"type": "verdict", "message": "a BPF program on caliclient*--call*"}))?;
    has_verdict(&why(&lab, &format!("{SHOP} --call"))?, "reachable", "observed")
}
