//! All the rules that kube-router's network policy controller writes for two pods with several policies each.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Client;

use super::ruleset::*;
use crate::trace;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Version {
    /// A pod's chain calls each of its policies for both directions.
    V1_2,
    V2_10,
    V2_11,
    Nftables,
}

const MATCHED: u32 = 0x10000;
const PASSED: u32 = 0x20000;
const TOP_CHAINS: [&str; 3] = ["INPUT", "FORWARD", "OUTPUT"];

struct Policy {
    name: &'static str,
    pod: &'static str,
    is_ingress: bool,
    is_egress: bool,
    /// Its one rule's peer and port.
    allows: Option<(&'static str, Option<u16>)>,
    /// The start of the SHA-256 of its namespace and name, in Base32.
    hash: &'static str,
}

const fn ingress(name: &'static str, pod: &'static str, hash: &'static str) -> Policy {
    Policy { name, pod, is_ingress: true, is_egress: false, allows: None, hash }
}

const fn egress(name: &'static str, pod: &'static str, hash: &'static str) -> Policy {
    Policy { is_ingress: false, is_egress: true, ..ingress(name, pod, hash) }
}

const POLICIES: [Policy; 6] = [
    ingress("no-callers", "client", "6W3JW5VKW3KPZW5G"),
    Policy { allows: Some(("{api}", None)), ..egress("only-api", "client", "CUK3G6JV5TM3M4AN") },
    ingress("default-deny", "api", "VQJDVMZT7YSBEIJW"),
    egress("no-calls", "api", "WRKWEUZB6V64KJPT"),
    Policy {
        allows: Some(("{client}", Some(8443))),
        ..ingress("from-client", "api", "Z5677Y747EY2JKBL")
    },
    Policy { is_egress: true, ..ingress("isolated", "api", "4UC4FVL6TUQF53RU") },
];

struct Controller {
    version: Version,
    family: Family,
    rules: Ruleset,
}

impl Controller {
    /// The comment up to 2.10, or the one from 2.11.
    fn says(&self, old: impl Into<String>, new: impl Into<String>) -> String {
        if self.has_short_comments() { new.into() } else { old.into() }
    }

    fn has_short_comments(&self) -> bool {
        matches!(self.version, Version::V2_11 | Version::Nftables)
    }

    fn top_chains(&mut self) -> Result<()> {
        for hook in TOP_CHAINS {
            let own = format!("KUBE-ROUTER-{hook}");
            if self.rules.is_nftables() {
                let hook = hook.to_lowercase();
                self.rules.chain(&format!("{own} {{ type filter hook {hook} priority 0; }}"))?;
            } else {
                self.rules.chain(&own)?;
                self.rules.rule(hook, &["kube-router netpol - TEMCG2JMHZYE7H7T"], &[jump(&own)])?;
            }
        }
        let comment =
            self.says("allow traffic to cluster IP - M66LPN4N3KB5HTJR", "allow cluster IP range");
        self.rules.rule("KUBE-ROUTER-INPUT", &[&comment], &[to("{shop}"), verdict("RETURN")])?;
        if self.version != Version::V1_2 {
            self.rules.chain("KUBE-NWPLCY-DEFAULT")?;
            let comment = "rule to mark traffic matching a network policy";
            self.rules.rule("KUBE-NWPLCY-DEFAULT", &[comment], &[set_mark(MATCHED)])?;
        }
        if self.has_short_comments() {
            self.rules.chain("KUBE-NWPLCY-COMMON")?;
            self.stateful_rules("KUBE-NWPLCY-COMMON")?;
            self.icmp_rules("KUBE-NWPLCY-COMMON")?;
        }
        Ok(())
    }

    fn icmp_rules(&mut self, chain: &str) -> Result<()> {
        let (proto, types) =
            self.family.pick(("icmp", &[8, 3, 11][..]), ("icmpv6", &[128, 1, 3, 135, 136, 129]));
        for number in types {
            let is_type = clause(
                format!("-p {proto} --{proto}-type {number}"),
                format!("{proto} type {number}"),
            );
            self.rules.rule(
                chain,
                &[&format!("allow icmp {number} messages")],
                &[is_type, verdict("ACCEPT")],
            )?;
        }
        Ok(())
    }

    fn stateful_rules(&mut self, chain: &str) -> Result<()> {
        let (known, invalid) = (state("RELATED,ESTABLISHED"), state("INVALID"));
        self.rules.rule(
            chain,
            &["rule for stateful firewall for pod"],
            &[known, verdict("ACCEPT")],
        )?;
        self.rules.rule(chain, &["rule to drop invalid state for pod"], &[invalid, verdict("DROP")])
    }

    fn policy(&mut self, policy: &Policy) -> Result<()> {
        let Policy { name, pod, hash, .. } = policy;
        let chain = format!("KUBE-NWPLCY-{hash}");
        let [sources, destinations] = ["SRC", "DST"].map(|side| format!("KUBE-{side}-{hash}"));
        self.rules.chain(&chain)?;
        for (set, is_made) in [(&sources, policy.is_egress), (&destinations, policy.is_ingress)] {
            if is_made {
                self.rules.set(self.family, set, &format!("{{{pod}}}"))?;
            }
        }
        let Some((peer, allowed_port)) = policy.allows else { return Ok(()) };
        let peers = format!("KUBE-{}-{:.15}7", if policy.is_ingress { "SRC" } else { "DST" }, hash);
        self.rules.set(self.family, &peers, peer)?;
        let (mut matches, kind) = match policy.is_ingress {
            true => (vec![from_set(&peers), to_set(&destinations)], "ingress"),
            false => (vec![from_set(&sources), to_set(&peers)], "egress"),
        };
        matches.extend(allowed_port.map(port));
        let comment = self.says(
            format!("rule to ACCEPT traffic from source pods to dest pods selected by policy name {name} namespace retail"),
            format!("retail/{name} {kind} pods"),
        );
        let mark_and_return = [set_mark(MATCHED), clause("", "return")];
        self.rules.rule(&chain, &[&comment], &[&matches[..], &mark_and_return].concat())?;
        if !self.rules.is_nftables() {
            matches.extend([has_mark(MATCHED, MATCHED), verdict("RETURN")]);
            self.rules.rule(&chain, &[&comment], &matches)?;
        }
        Ok(())
    }

    fn pod(&mut self, pod: &str) -> Result<()> {
        let (chain, address) =
            (format!("KUBE-POD-FW-{:A<16}", pod.to_uppercase()), format!("{{{pod}}}"));
        self.rules.chain(&chain)?;
        match self.has_short_comments() {
            true => {
                self.rules.rule(&chain, &["common netpol rules"], &[jump("KUBE-NWPLCY-COMMON")])
            }
            false => self.stateful_rules(&chain),
        }?;
        let is_local = clause("-m addrtype --src-type LOCAL", "fib saddr type local");
        let comment = self.says(
            "rule to permit the traffic traffic to pods when source is the pod's local node",
            "from local node",
        );
        self.rules.rule(&chain, &[&comment], &[is_local, to(&address), verdict("ACCEPT")])?;
        for policy in POLICIES.iter().filter(|policy| policy.pod == pod) {
            let mut call = match (policy.is_ingress, policy.is_egress) {
                _ if self.version == Version::V1_2 => Vec::new(),
                (true, false) => vec![to(&address)],
                (false, true) => vec![from(&address)],
                _ => Vec::new(),
            };
            call.push(jump(&format!("KUBE-NWPLCY-{}", policy.hash)));
            let name = policy.name;
            let comment =
                self.says(format!("run through nw policy {name}"), format!("retail/{name} policy"));
            self.rules.rule(&chain, &[&comment], &call)?;
        }
        let whose = format!("POD name:{pod} namespace: retail");
        let about = |old: &str, kind| {
            self.says(format!("rule to {old} {whose}"), format!("retail/{pod} {kind}"))
        };
        let [logs, rejects, inbound, outbound] = [
            about("log dropped traffic", "log-drop"),
            about("REJECT traffic destined for", "reject"),
            about("jump traffic destined to", "in"),
            about("jump traffic from", "out"),
        ];
        let log = clause(
            "-m limit --limit 10/minute --limit-burst 10 -j NFLOG --nflog-group 100",
            "limit rate 10/minute burst 10 packets log group 100",
        );
        let unmatched = clause("-m mark ! --mark 0x10000/0x10000", "meta mark and 0x10000 == 0x0");
        self.rules.rule(&chain, &[&logs], &[unmatched.clone(), log])?;
        self.rules.rule(&chain, &[&rejects], &[unmatched, verdict("REJECT")])?;
        self.rules.rule(&chain, &[], &[clear_mark(MATCHED)])?;
        let comment = self.says(
            "set mark to ACCEPT traffic that comply to network policies",
            "set netpol-ok mark",
        );
        self.rules.rule(&chain, &[&comment], &[set_mark(PASSED)])?;
        for hook in TOP_CHAINS {
            let top = format!("KUBE-ROUTER-{hook}");
            if hook != "INPUT" {
                self.rules.rule(&top, &[&inbound], &[to(&address), jump(&chain)])?;
            }
            self.rules.rule(&top, &[&outbound], &[from(&address), jump(&chain)])?;
        }
        Ok(())
    }

    fn tail(&mut self) -> Result<()> {
        let accept = [has_mark(PASSED, PASSED), verdict("ACCEPT")];
        if self.has_short_comments() {
            self.rules.chain("KUBE-NWPLCY-TAIL")?;
            self.rules.rule("KUBE-NWPLCY-TAIL", &["accept netpol-ok"], &accept)?;
            // With `--netpol-default-deny`, for a pod that has no chain yet.
            let comment = "reject pre-netpol (default-deny)";
            self.rules.rule(
                "KUBE-NWPLCY-TAIL",
                &[comment],
                &[from("{node_pods}"), verdict("REJECT")],
            )?;
        }
        for top in TOP_CHAINS.map(|hook| format!("KUBE-ROUTER-{hook}")) {
            if self.has_short_comments() {
                self.rules.rule(&top, &["netpol accept/reject"], &[jump("KUBE-NWPLCY-TAIL")])?;
            }
            let comment = "rule to explicitly ACCEPT traffic that comply to network policies";
            self.rules.rule(&top, &[comment], &accept)?;
        }
        Ok(())
    }
}

fn node(version: Version, proxy: Proxy, family: Family) -> Result<Lab> {
    let lab = Lab::build(family, proxy, Lab::with_empty_backend)?;
    let rules = match version {
        Version::Nftables => Ruleset::in_nftables("kube-router-filter-{ipv}"),
        _ => Ruleset::default(),
    };
    let mut controller = Controller { version, family, rules };
    controller.top_chains()?;
    POLICIES.iter().try_for_each(|policy| controller.policy(policy))?;
    ["client", "api"].into_iter().try_for_each(|pod| controller.pod(pod))?;
    controller.tail()?;
    controller.rules.load(&lab)?;
    Ok(lab)
}

fn fails(lab: &Lab, from: Role, to: &str) -> Result<()> {
    let client = Client::new(lab.host(from), Duration::from_millis(300));
    ensure!(client.fetch(to).is_err(), "{to} answers");
    Ok(())
}

pub(super) fn kube_router_policies(version: Version, proxy: Proxy, family: Family) -> Result<()> {
    let lab = node(version, proxy, family)?;
    trace(&lab, "{client}", |lab| lab.client().fetch("{api}:8443"))?.has_no_alarm()?;

    let namespace = if matches!(version, Version::V1_2 | Version::V2_10) { "" } else { "retail/" };
    let none_of = |names: &[&str]| {
        let names =
            Vec::from_iter(names.iter().map(|name| format!("{namespace}{name}"))).join(", ");
        format!("none of the network policies {names} allows the packet, so it was rejected")
    };
    let only = |name| format!("the network policy {namespace}{name} rejected the packet");
    for (from, to, message) in [
        (Role::Client, "{api}:9000", none_of(&["default-deny", "from-client", "isolated"])),
        (Role::Client, "{spare}:9000", only("only-api")),
        (Role::Api, "{spare}:9000", none_of(&["no-calls", "isolated"])),
        (Role::Spare, "{client}:9000", only("no-callers")),
    ] {
        let trace = trace(&lab, "--port 9000", |lab| fails(lab, from, to))?;
        trace.has(
            json!({"type": "summary", "findings": [{"code": "rule-drop", "message": message}]}),
        )?;
    }
    Ok(())
}

pub(super) fn kube_router_rejects_by_no_policy() -> Result<()> {
    let lab = node(Version::Nftables, Proxy::Nftables, Family::V4)?;
    let trace = trace(&lab, "{spare}", |lab| fails(lab, Role::Spare, "{vacant}:9000"))?;
    let message = "a rule in nftables kube-router-filter-ipv4/KUBE-NWPLCY-TAIL *";
    trace.has(json!({"code": "rule-drop", "message": message})).map(drop)
}
