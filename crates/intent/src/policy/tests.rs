use tracer_model::{
    cluster::ClusterFact,
    finding::{PolicyEnd, RuleMiss},
};
use tracer_objects::policy_yaml;

use super::*;

const PODS: &str = "
{kind: Namespace, metadata: {name: data, labels: {team: storage}}}
---
{kind: Pod, metadata: {name: cart, labels: {app: cart, pod-template-hash: x7}}, status: {podIP: 10.1.0.2}}
---
{kind: Pod, metadata: {name: other, labels: {app: other}}, status: {podIP: 10.1.0.3}}
---
{kind: Pod, metadata: {name: db, namespace: data, labels: {app: db, 'on': 'no', n: '1'}}, status: {podIP: 10.1.1.2},
 spec: {nodeName: n2, containers: [{ports: [{name: sql, containerPort: 5432}]}]}}
---
{kind: Node, metadata: {name: n1, labels: {role: edge}}, status: {addresses: [{address: 192.168.0.1}]}}
---
{kind: Node, metadata: {name: n2}, status: {addresses: [{address: 192.168.0.2}]}}
";
const CART: &str = "10.1.0.2";
const OTHER: &str = "10.1.0.3";
const DB: &str = "10.1.1.2";
const OUTSIDE: &str = "203.0.113.7";

fn network(namespace: &str, spec: &str) -> String {
    format!(
        "---\n{{kind: NetworkPolicy, metadata: {{name: p{}, namespace: {namespace}}}, spec: {{{spec}}}}}\n",
        spec.len()
    )
}

fn admin(kind: &str, head: &str, rules: &str) -> String {
    let name = format!("p{}", head.len() + rules.len());
    format!(
        "---\n{{kind: {kind}, metadata: {{name: {name}}}, spec: {{{head} subject: {{namespaces: {{}}}}, {rules}}}}}\n"
    )
}

fn ask(policies: &str, from: &str, to: &str, port: u16) -> PolicyVerdict {
    let mut directory = crate::directory(&format!("{PODS}{policies}"));
    directory.apply(&ClusterFact::NoPodAt(OUTSIDE.parse().unwrap()));
    let [client, server] = [from, to].map(|it| Party::in_cluster(&directory, it.parse().unwrap()));
    let proto = if port == 0 { Proto::ICMP } else { Proto::TCP };
    Connection { client, seen_as: None, server, proto, port }.verdict(&directory)
}

fn letter(verdict: &PolicyVerdict) -> char {
    match verdict {
        PolicyVerdict::Allowed => '+',
        PolicyVerdict::Denied(_) => '-',
        PolicyVerdict::Unknown(_) => '?',
    }
}

/// Each set of policies, with its verdicts on [`CALLS`].
fn cases() -> Vec<(String, &'static str)> {
    let to_db = |rule: &str| network("data", &format!("ingress: [{rule}]"));
    let from_all = |action: &str, more: &str| {
        format!("ingress: [{{action: {action}, from: [{{namespaces: {{}}}}], {more}}}]")
    };
    let anp = |priority: u16, rules: &str| {
        admin("AdminNetworkPolicy", &format!("priority: {priority},"), rules)
    };
    let cnp = |tier: &str, rules: &str| {
        admin("ClusterNetworkPolicy", &format!("tier: {tier}, priority: 5,"), rules)
    };
    let (deny_all, baseline) =
        (network("data", ""), admin("BaselineAdminNetworkPolicy", "", &from_all("Deny", "")));
    let cart = "podSelector: {matchLabels: {app: cart}}";
    let calico = "---\n{kind: NetworkPolicy, apiVersion: projectcalico.org/v3, metadata: {name: c, namespace: data}, spec: {selector: all()}}";
    vec![
        (String::new(), "+++++++"),
        (deny_all.clone(), "----+?+"),
        (to_db("{}"), "+++++++"),
        (to_db(&format!("{{from: [{{{cart}}}]}}")), "----+?+"),
        (to_db(&format!("{{from: [{{{cart}, namespaceSelector: {{}}}}]}}")), "++--+++"),
        (to_db(&format!("{{from: [{{{cart}}}, {{namespaceSelector: {{}}}}]}}")), "+++-+++"),
        (to_db("{ports: [{port: sql}]}"), "+-+++?+"),
        (to_db("{ports: [{port: 5432, protocol: UDP}, {port: 70, endPort: 80}]}"), "-+--+?+"),
        (to_db("{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.1.0.3/32]}}]}"), "++-++++"),
        (network("shop", &format!("{cart}, policyTypes: [Egress]")), "--+++?-"),
        // With no policyTypes, an empty list of egress rules isolates nothing.
        (network("shop", "egress: []"), "+++++++"),
        (
            network(
                "shop",
                "egress: [{to: [{namespaceSelector: {matchLabels: {team: storage}}}]}]",
            ),
            "++++++-",
        ),
        (anp(9, &from_all("Deny", "")) + &to_db("{}"), "---++-+"),
        (anp(9, &from_all("Allow", "ports: [{namedPort: sql}]")) + &deny_all, "+-+-+?+"),
        (anp(9, &from_all("Pass", "")) + &anp(10, &from_all("Deny", "")), "+++++++"),
        (anp(9, &from_all("Allow", "")) + &anp(9, &from_all("Deny", "")), "???++?+"),
        (baseline.clone(), "---++-+"),
        (baseline + &to_db("{}"), "+++++++"),
        (
            cnp(
                "Admin",
                &from_all(
                    "Deny",
                    "protocols: [{tcp: {destinationPort: {range: {start: 1, end: 99}}}}]",
                ),
            ),
            "+-+++++",
        ),
        (
            cnp("Baseline", &from_all("Deny", ""))
                + &cnp("Admin", &from_all("Accept", "protocols: [{destinationNamedPort: sql}]")),
            "+-+++-+",
        ),
        (cnp("Admin", "egress: [{action: Deny, to: [{networks: [203.0.113.0/24]}]}]"), "++++++-"),
        (cnp("Admin", "egress: [{action: Accept, to: [{domainNames: [example.org]}]}]"), "++++++?"),
        (deny_all + calico, "??????+"),
    ]
}

const CALLS: [(&str, &str, u16); 7] = [
    (CART, DB, 5432),
    (CART, DB, 80),
    (OTHER, DB, 5432),
    (OUTSIDE, DB, 5432),
    ("192.168.0.2", DB, 5432),
    (CART, DB, 0),
    (CART, OUTSIDE, 443),
];

#[test]
fn each_kind_of_policy_decides_as_its_specification_says() {
    for (policies, wanted) in cases() {
        let verdicts = CALLS.map(|(from, to, port)| letter(&ask(&policies, from, to, port)));
        assert_eq!(String::from_iter(verdicts), wanted, "{policies}");
    }
}

#[test]
fn the_printed_policy_allows_its_call_and_no_other() {
    for (policies, _) in cases() {
        for call @ (from, to, port) in CALLS.into_iter().filter(|call| call.2 != 0) {
            let PolicyVerdict::Denied(denial) = ask(&policies, from, to, port) else { continue };
            let printed = denial
                .directions
                .iter()
                .map(|it| policy_yaml(it.allowing.as_ref().unwrap()).unwrap());
            let printed = String::from_iter(printed.map(|it| format!("\n---\n{it}")));
            assert!(!printed.contains("10.1.") && !printed.contains("hash"), "{printed}");
            for other @ (from, to, port) in CALLS {
                let [before, after] = ["", &printed]
                    .map(|more| letter(&ask(&format!("{policies}{more}"), from, to, port)));
                assert_eq!(
                    after == '+' && before != '+',
                    other == call,
                    "{other:?} with {policies}{printed}"
                );
            }
        }
    }
}

#[test]
fn the_nearest_rule_is_the_one_that_looks_like_a_slip() {
    let rule = |app: &str, port: u16| {
        format!(
            "{{from: [{{namespaceSelector: {{}}, podSelector: {{matchLabels: {{app: {app}}}}}}}], ports: [{{port: {port}}}]}}"
        )
    };
    for (rules, wanted) in [
        ([rule("billing", 5432), rule("crat", 5432), rule("web", 80)], (1, "app=crat")),
        ([rule("billing", 5432), rule("web", 5432), rule("cart", 80)], (2, "tcp 80")),
    ] {
        let verdict =
            ask(&network("data", &format!("ingress: [{}]", rules.join(","))), CART, DB, 5432);
        let PolicyVerdict::Denied(denial) = verdict else { panic!("{verdict:?}") };
        let DeniedBy::Isolation { nearest: Some(nearest), .. } = &denial.directions[0].by else {
            panic!("{denial:?}")
        };
        let missed = match &nearest.misses[..] {
            [RuleMiss::PodLabel(miss)] => miss.wanted.to_string(),
            [RuleMiss::Port(ports)] => ports[0].to_string(),
            other => panic!("{other:?}"),
        };
        assert_eq!((nearest.index, &*missed), wanted);
    }
}

#[test]
fn a_denial_says_when_only_snat_causes_it() {
    let policy = network("data", "ingress: [{from: [{ipBlock: {cidr: 203.0.113.0/24}}]}]");
    let directory = crate::directory(&format!("{PODS}{policy}"));
    let [node, server] =
        ["192.168.0.1", DB].map(|it| Party::in_cluster(&directory, it.parse().unwrap()));
    let client = Party::Outside(OUTSIDE.parse().unwrap());
    let verdict = Connection { client, seen_as: Some(node), server, proto: Proto::TCP, port: 5432 }
        .verdict(&directory);
    let PolicyVerdict::Denied(denial) = verdict else { panic!("{verdict:?}") };
    assert!(denial.is_due_to_snat && matches!(denial.call.seen_as, Some(PolicyEnd::Node { .. })));
}

#[test]
fn a_nodes_peer_goes_by_the_nodes_labels() {
    let policy = admin(
        "AdminNetworkPolicy",
        "priority: 1,",
        "egress: [{action: Deny, to: [{nodes: {matchLabels: {role: edge}}}]}]",
    );
    assert_eq!(
        ["192.168.0.1", "192.168.0.2"].map(|to| letter(&ask(&policy, CART, to, 22))),
        ['-', '+']
    );
}
