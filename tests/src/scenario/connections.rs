//! Faults after the handshake, and the healthy habits that are nearest to them.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::Expected::Alarm;
use super::{HEALTHY, REPLACE_BACKEND, SILENT, Scenario};
use crate::environment::Environment;
use crate::lab::{Lab, Role};
use crate::traffic::{Server, Symptom, echo_after};

/// Longer than a client has to wait for its leaving to count as giving up.
const LONG_WAIT: Duration = Duration::from_millis(2300);

fn backend(lab: &Lab, handler: fn(std::net::TcpStream) -> std::io::Result<()>) -> Result<()> {
    lab.with_empty_backend()?;
    lab.keep(Server::tcp(lab.host(Role::Spare), "{any}:8443", handler)?);
    Ok(())
}

fn stuck_backend(lab: &Lab) -> Result<()> {
    lab.with_empty_backend()?;
    lab.keep(Server::stuck(lab.host(Role::Spare), "{any}:8443", 8)?);
    Ok(())
}

/// Puts a router between the node and the outsider, which forgets a connection after a second.
fn forgetful_gateway(lab: &Lab, verdict: &str) -> Result<()> {
    lab.with_outsider()?;
    lab.node().ip("route add {outsider} via {router}")?;
    lab.host(Role::Outsider).ip("route add {node} via {router}")?;
    let gateway = lab.host(Role::Backbone);
    gateway.iptables(
        "filter",
        &format!("-A FORWARD -p tcp -m conntrack --ctstate INVALID -j {verdict}"),
    )?;
    gateway.sysctl(
        "netfilter/nf_conntrack_tcp_loose=0 netfilter/nf_conntrack_tcp_timeout_established=1",
    )
}

const IDLE: Scenario = Scenario {
    name: "gateway_resets_an_idle_connection",
    build: |lab| forgetful_gateway(lab, "REJECT --reject-with tcp-reset"),
    poke: |lab| {
        let mut connection = lab.client().connect("{outsider}:8443")?;
        connection.exchange(100)?;
        sleep(Duration::from_millis(1500));
        connection.exchange(100)?;
        connection.close()
    },
    symptom: Symptom::Reset,
    repair: Some(|lab| {
        lab.host(Role::Backbone).sysctl("netfilter/nf_conntrack_tcp_timeout_established=3600")
    }),
    target: "{outsider}",
    expected: Alarm("idle-timeout"),
    evidence: &["something on the path", "idle for"],
    advice: "keepalives",
    ..HEALTHY
};

const SHAPED: Scenario = Scenario {
    name: "bandwidth_limit_into_a_pod",
    build: |lab| {
        lab.kubenet()?;
        lab.node().run("tc qdisc add dev vethapi root tbf rate 64kbit burst 2k limit 4k").map(drop)
    },
    poke: |lab| lab.patient_client().transfer("{shop}:443", 8000),
    repair: Some(|lab| {
        lab.node()
            .run("tc qdisc replace dev vethapi root tbf rate 64mbit burst 256k latency 25ms")
            .map(drop)
    }),
    expected: Alarm("rate-limited"),
    evidence: &["tbf", "leaves by vethapi", "64 kbit/s"],
    advice: "ingress-bandwidth",
    also: &[Environment::Linux5_10],
    ..HEALTHY
};

pub(super) const ALL: &[Scenario] = &[
    Scenario {
        name: "backend_resets_each_request",
        build: |lab| backend(lab, Server::reset),
        symptom: Symptom::Reset,
        repair: REPLACE_BACKEND,
        expected: Alarm("connection-reset"),
        evidence: &["{spare}:8443", "came out of calispare"],
        ..HEALTHY
    },
    Scenario {
        name: "backend_never_answers",
        build: stuck_backend,
        poke: |lab| {
            let mut connection = lab.patient_client().connect("{shop}:443")?;
            connection.set_patience(LONG_WAIT)?;
            connection.exchange(100)
        },
        repair: REPLACE_BACKEND,
        expected: Alarm("request-unanswered"),
        evidence: &["{spare}:8443", "100 bytes", "has yet to accept 1 connection"],
        advice: "does not read",
        ..SILENT
    },
    IDLE,
    // encode/httpx#2975
    Scenario {
        name: "gateway_drops_an_idle_connection",
        build: |lab| forgetful_gateway(lab, "DROP"),
        symptom: Symptom::Silence,
        evidence: &["went dead after being idle for"],
        ..IDLE
    },
    Scenario {
        name: "network_loses_every_other_syn",
        build: |lab| {
            lab.direct()?;
            lab.block_in_backbone("tcp flags == syn numgen inc mod 2 0")
        },
        poke: |lab| (0..2).try_for_each(|_| lab.patient_client().fetch("{shop}:443")),
        repair: Some(|lab| lab.host(Role::Backbone).run("nft delete table bridge cloud").map(drop)),
        expected: Alarm("packet-loss"),
        evidence: &["{far}", "2 of 3 requests", "left by ens5"],
        ..HEALTHY
    },
    SHAPED,
    Scenario {
        name: "bandwidth_limit_out_of_a_pod",
        build: |lab| {
            lab.kubenet()?;
            lab.node().ip("link add bwp0 up type ifb")?;
            let commands = "qdisc add dev bwp0 root tbf rate 64kbit burst 2k limit 40k
                qdisc add dev vethclient clsact
                filter add dev vethclient ingress u32 match u32 0 0 action mirred egress redirect dev bwp0";
            lab.node().feed("tc -batch -", commands).map(drop)
        },
        repair: Some(|lab| {
            lab.node()
                .run("tc qdisc replace dev bwp0 root tbf rate 64mbit burst 256k latency 25ms")
                .map(drop)
        }),
        evidence: &["comes in by vethclient", "queue on bwp0"],
        advice: "egress-bandwidth",
        also: &[],
        ..SHAPED
    },
    Scenario {
        name: "bandwidth_limit_lets_nothing_through",
        build: |lab| {
            lab.kubenet()?;
            lab.node()
                .run("tc qdisc add dev vethapi root tbf rate 64kbit burst 60 limit 60")
                .map(drop)
        },
        poke: |lab| lab.client().fetch("{shop}:443"),
        symptom: Symptom::Silence,
        also: &[],
        ..SHAPED
    },
    Scenario {
        name: "ordinary_long_poll",
        build: |lab| backend(lab, |stream| echo_after(stream, LONG_WAIT)),
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_probe_connects_and_resets",
        poke: |lab| lab.client().connect("{shop}:443").map(drop),
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_client_leaves_early",
        build: stuck_backend,
        poke: |lab| lab.client().connect("{shop}:443")?.send(100),
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_one_way_stream",
        // Packets cannot tell it from a hang.
        expected: Alarm("request-unanswered"),
        evidence: &["needs no answer"],
        advice: "nothing, if",
        build: |lab| backend(lab, Server::collect),
        poke: |lab| {
            let mut connection = lab.client().connect("{shop}:443")?;
            connection.send(100)?;
            sleep(LONG_WAIT);
            connection.close()
        },
        ..HEALTHY
    },
    Scenario {
        name: "ordinary_one_lost_syn",
        build: |lab| {
            lab.direct()?;
            lab.block_in_backbone("tcp flags == syn numgen inc mod 100 0")
        },
        ..HEALTHY
    },
];
