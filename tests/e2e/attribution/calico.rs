//! The rules that Felix writes for what two pods send and receive, with two tiers, a policy group and a profile.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Client;

use super::ruleset::*;
use crate::trace;

const ACCEPT: u32 = 0x10000;
const PASS: u32 = 0x20000;
const DROP: u32 = 0x40000;
const SCRATCH: u32 = 0x180000;
/// With it, a rule's comment is longer than nftables allows.
const LONG: &str = "deny-what-the-payment-card-industry-data-security-standard-keeps-from-the-api";

#[derive(Clone, Copy)]
enum Does {
    Allow,
    Deny,
    Pass,
}

/// Its kind, its name, and what it does to each port.
type Policy = (&'static str, &'static str, &'static [(Does, u16)]);
/// Its name, and its policies in groups that share a selector.
type Tier = (&'static str, &'static [&'static [Policy]]);

const GLOBAL: &str = "GlobalNetworkPolicy";
const KUBERNETES: &str = "KubernetesNetworkPolicy";
const PASSED_ON: &[(Does, u16)] = &[(Does::Pass, 8443), (Does::Pass, 9000), (Does::Pass, 9004)];
const INTO_API: &[Tier] = &[
    (
        "security",
        &[
            &[(GLOBAL, "guard", &[(Does::Deny, 9001)])],
            &[(GLOBAL, LONG, &[(Does::Deny, 9002)])],
            &[(GLOBAL, "platform", PASSED_ON)],
        ],
    ),
    (
        "default",
        &[
            &[
                (KUBERNETES, "retail/default-deny", &[]),
                (KUBERNETES, "retail/only-web", &[(Does::Allow, 8443)]),
            ],
            &[("NetworkPolicy", "retail/leave-to-profile", &[(Does::Pass, 9004)])],
        ],
    ),
];
const CALLS: &[(Does, u16)] = &[
    (Does::Allow, 8443),
    (Does::Allow, 9000),
    (Does::Allow, 9001),
    (Does::Allow, 9002),
    (Does::Allow, 9003),
    (Does::Allow, 9004),
];
const OUT_OF_CLIENT: &[Tier] = &[("default", &[&[(KUBERNETES, "retail/known-ports", CALLS)]])];

struct Felix {
    rules: Ruleset,
    /// Stands in for the hashes of rules and of chains' names.
    serial: u32,
}

impl Felix {
    fn name(&self, chain: &str) -> String {
        format!("{}cali-{chain}", if self.rules.is_nftables() { "filter-" } else { "" })
    }

    fn chain(&mut self, chain: &str) -> Result<String> {
        let name = self.name(chain);
        self.rules.chain(&name)?;
        Ok(name)
    }

    fn rule(&mut self, chain: &str, comment: &str, clauses: &[Clause]) -> Result<()> {
        self.serial += 1;
        let end = if self.rules.is_nftables() { ";" } else { "" };
        self.rules.rule(chain, &[&format!("cali:{:A<16}{end}", self.serial), comment], clauses)
    }

    fn policy(&mut self, (kind, name, rules): &Policy, direction: &str) -> Result<String> {
        let short_kind = match *kind {
            GLOBAL => "gnp",
            KUBERNETES => "knp",
            _ => "np",
        };
        let id = match self.rules.is_nftables() {
            true => format!("{short_kind}/{name}"),
            false => format!("_{:x<19}", self.serial),
        };
        let chain =
            self.chain(&format!("{}-{id}", if direction == "ingress" { "pi" } else { "po" }))?;
        let mut comment = format!("{kind} {name} {direction}");
        if rules.is_empty() {
            self.rule(&chain, &comment, &[clause("", "continue")])?;
        }
        for (place, (does, allowed)) in rules.iter().enumerate() {
            let (mark, then) = match does {
                Does::Allow => (ACCEPT, "RETURN"),
                Does::Pass => (PASS, "RETURN"),
                Does::Deny => (DROP, "DROP"),
            };
            self.rule(&chain, &std::mem::take(&mut comment), &[port(*allowed), set_mark(mark)])?;
            if then == "DROP" || place + 1 < rules.len() {
                self.rule(&chain, "", &[has_mark(mark, mark), verdict(then)])?;
            }
        }
        Ok(chain)
    }

    fn group(&mut self, policies: &[Policy], direction: &str) -> Result<String> {
        if let [only] = policies {
            return self.policy(only, direction);
        }
        let chain = self.chain(&format!("gi-{:x<20}", self.serial))?;
        for (place, policy) in policies.iter().enumerate() {
            let mut call = Vec::from_iter((place > 0).then(|| has_mark(0, ACCEPT | PASS)));
            call.push(jump(&self.policy(policy, direction)?));
            self.rule(&chain, "", &call)?;
        }
        Ok(chain)
    }

    fn endpoint(&mut self, chain: &str, tiers: &[Tier], direction: &str) -> Result<()> {
        let chain = &self.chain(chain)?;
        let accepted = [has_mark(ACCEPT, ACCEPT), verdict("RETURN")];
        self.rule(chain, "", &[state("RELATED,ESTABLISHED"), verdict("ACCEPT")])?;
        self.rule(chain, "", &[state("INVALID"), verdict("DROP")])?;
        self.rule(chain, "", &[clear_mark(ACCEPT | PASS)])?;
        if direction == "egress" {
            let vxlan = clause("-p udp -m multiport --dports 4789", "udp dport 4789");
            let comment = "Drop VXLAN encapped packets originating in workloads";
            self.rule(chain, comment, &[vxlan, verdict("DROP")])?;
        }
        for (tier, groups) in tiers {
            self.rule(chain, &format!("Start of tier {tier}"), &[clear_mark(PASS)])?;
            for group in *groups {
                let called = self.group(group, direction)?;
                self.rule(chain, "", &[has_mark(0, PASS), jump(&called)])?;
                self.rule(chain, "Return if policy accepted", &accepted)?;
            }
            let comment = format!("End of tier {tier}. Drop if no policies passed packet");
            self.rule(chain, &comment, &[has_mark(0, PASS), verdict("DROP")])?;
        }
        // The profile of a pod with tiers allows nothing, so that what they pass on reaches the last rule.
        let profile = self.chain(&format!("pri-_{:x<18}", self.serial))?;
        let does = if tiers.is_empty() { set_mark(ACCEPT) } else { clause("", "continue") };
        self.rule(&profile, &format!("Profile kns.retail {direction}"), &[does])?;
        self.rule(chain, "", &[jump(&profile)])?;
        self.rule(chain, "Return if profile accepted", &accepted)?;
        self.rule(chain, "Drop if no profiles matched", &[verdict("DROP")])
    }

    /// `side` is `i` or `o`. The pod `spare` is not programmed.
    fn dispatch(&mut self, forward: &str, name: &str, prefix: &str, side: char) -> Result<()> {
        let chain = self.chain(name)?;
        let links =
            ["caliclient", "caliapi"].map(|link| (link, self.name(&format!("{prefix}-{link}"))));
        if self.rules.is_nftables() {
            let map = self.name(&format!("{prefix}-dispatch"));
            let elements = links.map(|(link, to)| format!("\"{link}\" : goto {to}")).join(", ");
            let text = format!("{map} {{ type ifname : verdict; elements = {{ {elements} }}; }}");
            self.rules.declare("map", &text)?;
            self.rule(&chain, "", &[clause("", format!("{side}ifname vmap @{map}"))])?;
        } else {
            for (link, to) in links {
                self.rule(&chain, "", &[clause(format!("-{side} {link} -g {to}"), "")])?;
            }
        }
        self.rule(&chain, "Unknown interface", &[verdict("DROP")])?;
        let is_workload = clause(format!("-{side} cali+"), format!("{side}ifname \"cali*\""));
        self.rule(forward, "", &[is_workload, jump(&chain)])
    }
}

fn node(proxy: Proxy, family: Family) -> Result<Lab> {
    let lab = Lab::build(family, proxy, Lab::with_empty_backend)?;
    let (mut rules, mut base) = (Ruleset::default(), "FORWARD");
    if proxy == Proxy::Nftables {
        (rules, base) = (Ruleset::in_nftables("calico"), "filter-FORWARD");
        rules.chain("filter-FORWARD { type filter hook forward priority 0; }")?;
    }
    let mut felix = Felix { rules, serial: 0 };
    felix.endpoint("fw-caliclient", OUT_OF_CLIENT, "egress")?;
    felix.endpoint("tw-caliclient", &[], "ingress")?;
    felix.endpoint("fw-caliapi", &[], "egress")?;
    felix.endpoint("tw-caliapi", INTO_API, "ingress")?;
    let forward = felix.chain("FORWARD")?;
    felix.rule(&forward, "", &[clear_mark(PASS | SCRATCH)])?;
    felix.dispatch(&forward, "from-wl-dispatch", "fw", 'i')?;
    felix.dispatch(&forward, "to-wl-dispatch", "tw", 'o')?;
    felix.rule(base, "", &[jump(&forward)])?;
    let accepted = [has_mark(ACCEPT, ACCEPT), verdict("ACCEPT")];
    felix.rule(base, "Policy explicitly accepted packet.", &accepted)?;
    felix.rules.load(&lab)?;
    Ok(lab)
}

pub(super) fn calico_policies(proxy: Proxy, family: Family) -> Result<()> {
    let lab = node(proxy, family)?;
    trace(&lab, "{client}", |lab| lab.client().fetch("{api}:8443"))?.has_no_alarm()?;

    let only = |name| format!("the network policy {name} dropped the packet");
    let none_of = |names: &str| {
        format!("none of the network policies {names} allows the packet, so it was dropped")
    };
    let not_programmed = "Calico's agent has not programmed the pod behind calispare*".to_owned();
    let calls = [
        (
            Role::Client,
            "{api}:9000",
            none_of("retail/default-deny, retail/only-web, retail/leave-to-profile"),
        ),
        // The second `Deny` rule drops by the same mark as the first, whose counter has moved by then.
        (Role::Client, "{api}:9001", only("guard")),
        (Role::Client, "{api}:9002", only(LONG)),
        (Role::Client, "{api}:9003", none_of(&format!("guard, {LONG}, platform"))),
        (
            Role::Client,
            "{api}:9004",
            "a rule in * (\"Drop if no profiles matched\") dropped*".into(),
        ),
        (Role::Client, "{api}:9005", only("retail/known-ports")),
        (Role::Spare, "{api}:9006", not_programmed),
    ];
    let trace = trace(&lab, "{api}", |lab| {
        for (from, to, _) in &calls {
            let client = Client::new(lab.host(*from), Duration::from_millis(100));
            ensure!(client.fetch(to).is_err(), "{to} answers");
        }
        Ok(())
    })?;
    for (_, to, message) in calls {
        let evidence = format!("*→ {to} *");
        trace.has(json!({"code": "rule-drop", "message": message, "evidence": [evidence]}))?;
    }
    Ok(())
}
