//! Faults of the sockets at the two ends.

use anyhow::Result;

use super::Expected::Alarm;
use super::{HEALTHY, REFUSED, REPLACE_BACKEND, SILENT, Scenario};
use crate::environment::Environment;
use crate::lab::{Lab, Role};
use crate::traffic::{Server, Symptom, dns};

fn listen(lab: &Lab, at: &str) -> Result<()> {
    lab.keep(Server::tcp(lab.host(Role::Spare), at, Server::echo)?);
    Ok(())
}

const ON_LOOPBACK: Scenario = Scenario {
    name: "listener_on_loopback",
    build: |lab| {
        lab.with_empty_backend()?;
        listen(lab, lab.family.pick("127.0.0.1:8443", "[::1]:8443"))
    },
    repair: Some(|lab| listen(lab, "{spare}:8443")),
    expected: Alarm("port-closed"),
    evidence: &["on 127.0.0.1 only|on ::1 only", "(pid "],
    advice: "listen on",
    fires: &["inet_sock_set_state"],
    also: &[Environment::Linux5_10],
    ..REFUSED
};

pub(super) const ALL: &[Scenario] = &[
    ON_LOOPBACK,
    ON_LOOPBACK.in_ipv6("listener_on_loopback_ipv6"),
    // stalwartlabs/stalwart#320
    Scenario {
        name: "listener_for_the_other_family",
        build: |lab| {
            lab.with_empty_backend()?;
            listen(lab, "0.0.0.0:8443")
        },
        evidence: &["for IPv4 only"],
        advice: "[::]:8443",
        ..ON_LOOPBACK.in_ipv6("")
    },
    Scenario {
        name: "listener_on_another_port",
        build: |lab| {
            lab.with_empty_backend()?;
            listen(lab, "{any}:8080")
        },
        evidence: &["on tcp 0.0.0.0:8080"],
        advice: "targetPort",
        also: &[],
        ..ON_LOOPBACK
    },
    Scenario {
        name: "accept_queue_is_full",
        build: |lab| {
            lab.with_empty_backend()?;
            lab.keep(Server::stuck(lab.host(Role::Spare), "{any}:8443", 2)?);
            for _ in 0..3 {
                lab.keep(lab.client().connect("{shop}:443")?);
            }
            Ok(())
        },
        repair: REPLACE_BACKEND,
        expected: Alarm("accept-queue-full"),
        evidence: &["accept 3 connections", "backlog is 2", "(pid "],
        also: &[Environment::Linux5_10],
        ..SILENT
    },
    // kubernetes-sigs/cluster-api-provider-openstack#3227
    Scenario {
        name: "client_has_no_free_port",
        build: |lab| {
            lab.kubenet()?;
            lab.host(Role::Client)
                .feed("tee /proc/sys/net/ipv4/ip_local_port_range", "40000 40001")?;
            for _ in 0..2 {
                lab.keep(lab.client().connect("{shop}:443")?);
            }
            Ok(())
        },
        symptom: Symptom::NoFreePort,
        repair: Some(|lab| {
            lab.host(Role::Client)
                .feed("tee /proc/sys/net/ipv4/ip_local_port_range", "40000 50000")
                .map(drop)
        }),
        expected: Alarm("no-free-port"),
        evidence: &["vethclient", "40001", "the caller is"],
        fires: &["inet_sock_set_state"],
        also: &[Environment::Linux6_12],
        ..HEALTHY
    },
    // kubernetes/kubernetes#95565
    Scenario {
        name: "udp_reply_from_another_address",
        build: |lab| {
            lab.kubenet()?;
            lab.keep(Server::udp(lab.node(), "{any}:53", dns::response)?);
            Ok(())
        },
        poke: |lab| lab.client().resolve("{node}:53", 1),
        repair: Some(|lab| lab.node().ip("route replace {client} dev cbr0 src {node}")),
        target: "{node}:53",
        expected: Alarm("reply-not-translated"),
        evidence: &["came from {node_bridge}:53", "bound to no address"],
        advice: "bind to {node}",
        ..SILENT
    },
    Scenario {
        name: "cache_on_the_node_does_not_answer",
        build: |lab| {
            lab.routed()?;
            lab.node()
                .ip("link add nodelocaldns type bridge\naddr add {resolver} dev nodelocaldns")?;
            lab.iptables("raw", "-A PREROUTING -d {resolver} -j CT --notrack")?;
            lab.keep(Server::udp(lab.node(), "{resolver}:53", |_| None)?);
            Ok(())
        },
        poke: super::RESOLVE,
        repair: Some(|lab| lab.iptables("raw", "-F PREROUTING")),
        target: "{resolver}",
        expected: Alarm("no-reply"),
        evidence: &["reached the node itself", "listens on udp {resolver}:53"],
        advice: "reads its requests and does not answer",
        fires: &["fib_table_lookup"],
        ..SILENT
    },
];
