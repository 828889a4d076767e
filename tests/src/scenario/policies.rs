//! Network policies, in the shapes that their agents write. The rules are imitations: no agent runs.

use std::thread;

use anyhow::Result;
use nfq::{Queue, Verdict};

use super::Expected::Alarm;
use super::{SILENT, Scenario};
use crate::environment::Environment;
use crate::lab::Lab;
use crate::traffic::Symptom;

/// Felix names a policy on the first rule of its chain, and drops in the chain of the pod.
fn felix(lab: &Lab) -> Result<()> {
    lab.routed()?;
    lab.iptables(
        "filter",
        r#":cali-to-wl-dispatch -
        :cali-tw-caliapi -
        :cali-pi-_x7Qe -
        -I FORWARD -o cali+ -m comment --comment "cali:r3Tq" -j cali-to-wl-dispatch
        -A cali-to-wl-dispatch -o caliapi -m comment --comment "cali:b9Ka" -g cali-tw-caliapi
        -A cali-to-wl-dispatch -o caliclient -m comment --comment "cali:m2Zc" -j ACCEPT
        -A cali-to-wl-dispatch -m comment --comment "cali:u5Hd" -m comment --comment "Unknown interface" -j DROP
        -A cali-tw-caliapi -m comment --comment "cali:e1Wn" -j cali-pi-_x7Qe
        -A cali-tw-caliapi -m comment --comment "cali:k8Lp" -m mark --mark 0x10000/0x10000 -j RETURN
        -A cali-tw-caliapi -m comment --comment "cali:s4Vg" -j DROP
        -A cali-pi-_x7Qe -s {spare} -m comment --comment "cali:a6Yf" -m comment --comment "Policy retail/knp.default.only-web ingress" -j MARK --set-xmark 0x10000/0x10000"#,
    )
}

fn allow_all(lab: &Lab) -> Result<()> {
    lab.iptables("filter", "-A cali-pi-_x7Qe -j MARK --set-xmark 0x10000/0x10000")
}

pub(super) const ALL: &[Scenario] = &[
    Scenario {
        name: "calico_policy_denies",
        build: felix,
        repair: Some(allow_all),
        expected: Alarm("rule-drop"),
        evidence: &["the network policy retail/only-web dropped"],
        also: &[Environment::Linux6_12],
        ..SILENT
    },
    Scenario {
        name: "calico_has_not_programmed_the_pod",
        build: |lab| {
            felix(lab)?;
            allow_all(lab)?;
            lab.iptables("filter", "-D cali-to-wl-dispatch 1")
        },
        repair: Some(|lab| {
            lab.iptables("filter", "-I cali-to-wl-dispatch -o caliapi -g cali-tw-caliapi")
        }),
        expected: Alarm("rule-drop"),
        evidence: &["has not programmed the pod behind caliapi"],
        advice: "Felix",
        ..SILENT
    },
    // cloudnativelabs/kube-router#1617
    Scenario {
        name: "kube_router_policy_rejects",
        build: |lab| {
            lab.routed()?;
            lab.iptables(
                "filter",
                r#":KUBE-POD-FW-5TQ2 -
                :KUBE-NWPLCY-J7RC -
                -I FORWARD -d {api} -m comment --comment "rule to jump traffic destined to POD name:api namespace: retail" -j KUBE-POD-FW-5TQ2
                -A KUBE-POD-FW-5TQ2 -m comment --comment "run through nw policy deny-all" -j KUBE-NWPLCY-J7RC
                -A KUBE-POD-FW-5TQ2 -m comment --comment "rule to REJECT traffic destined for POD name:api namespace: retail" -m mark ! --mark 0x10000/0x10000 -j REJECT"#,
            )
        },
        symptom: Symptom::Refused,
        repair: Some(|lab| {
            lab.iptables("filter", "-A KUBE-NWPLCY-J7RC -j MARK --set-xmark 0x10000/0x10000")
        }),
        expected: Alarm("rule-drop"),
        evidence: &["the network policy deny-all rejected"],
        ..SILENT
    },
    Scenario {
        name: "policy_agent_on_a_queue_denies",
        build: |lab| {
            lab.routed()?;
            let mut queue = lab.node().enter(|| Ok(Queue::open()?))?;
            queue.bind(101)?;
            // The client sends its SYN twice before it gives up.
            thread::spawn(move || {
                (0..2).try_for_each(|_| {
                    let mut packet = queue.recv()?;
                    packet.set_verdict(Verdict::Drop);
                    queue.verdict(packet)
                })
            });
            lab.iptables(
                "mangle",
                "-A POSTROUTING -d {api} -m conntrack --ctstate NEW -j NFQUEUE --queue-num 101",
            )
        },
        expected: Alarm("rule-drop"),
        evidence: &["a program's queue", "101"],
        also: &[Environment::Linux6_12],
        ..SILENT
    },
];
