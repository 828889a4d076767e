//! What goes on around healthy traffic, and must not be blamed for anything.

use std::fs;
use std::net::IpAddr;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tracer_capture::Reader;
use tracer_model::record::{Fact, Record};
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Attachment, Family, Lab, Role};
use viptrace_tests::proxy::{Proxy, Rules};
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Client;

use crate::{Test, case, fetch, lab, trace};

/// Long enough for silence to be judged when the trace ends.
const RIPENING: Duration = Duration::from_millis(1300);

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(a_flooded_copy).also(Environment::EVERY_GUEST),
        case!(an_unrelated_tunnel),
        case!(addresses_that_nobody_touched),
        case!(neighbour_discovery),
        case!(a_ping_from_a_raw_socket, Family::V4).also(&[Environment::Linux5_10]),
        case!(a_ping_from_a_raw_socket, Family::V6),
        case!(a_ping_in_fragments, Family::V4),
        case!(a_ping_in_fragments, Family::V6),
        case!(a_dropped_error_about_a_late_reply),
        case!(many_calls_to_a_dead_endpoint),
        case!(a_packet_that_loops, Family::V4),
        case!(a_packet_that_loops, Family::V6),
        case!(hidden_addresses).needs(&[Need::WholeMachine]).also(&[Environment::Linux5_10]),
    ]
}

/// A bridge that has forgotten every address gives each frame to the bystander too, which drops it.
fn a_flooded_copy() -> Result<()> {
    let lab = lab(|lab| {
        lab.kubenet()?;
        lab.add_pod(Role::Spare, Attachment::Bridged)?;
        lab.node().ip("link set cbr0 type bridge ageing_time 0")
    })?;
    let trace = trace(&lab, "--drops", |lab| {
        fetch(lab)?;
        lab.client().resolve("{resolver}:53", 1)?;
        lab.client().datagrams("{api}:5514")?.send(b"one way")?;
        thread::sleep(RIPENING);
        Ok(())
    })?;
    trace.has_no_alarm()
}

/// A tunnel to an office is no pod network, so a silent outsider is not a pod that is missing from it.
fn an_unrelated_tunnel() -> Result<()> {
    let lab = lab(Lab::with_outsider)?;
    lab.node().ip("link add office up type vxlan id 9 remote {vacant} dstport 4789 dev ens5
                   route add 10.200.0.0/16 dev office")?;
    lab.block_in_backbone("tcp dport 8443")?;
    let trace = trace(&lab, "{client}", |lab| {
        for to in ["{outsider}:8443", "10.88.0.14:8443"] {
            let attempt = Client::new(lab.host(Role::Client), RIPENING).fetch(to);
            ensure!(attempt.is_err(), "{to} answered");
        }
        Ok(())
    })?;
    trace.has(json!({"code": "no-reply"}))?;
    trace.lacks(json!({"type": "finding", "evidence": ["*10.200.*"]}))?;
    trace.lacks(json!({"code": "endpoint-outside-pod-network"}))
}

/// Deleting addresses interrupts the dumps that list the others.
fn addresses_that_nobody_touched() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let commands = |verb: &str, numbers: Range<u32>| {
        let line =
            |it: u32| format!("addr {verb} 10.201.{}.{}/32 dev ens5\n", it / 200, it % 200 + 1);
        numbers.map(line).collect::<String>()
    };
    lab.node().ip(&commands("add", 0..3000))?;
    let folder = Folder::new(&lab)?;
    let trace = trace(&lab, &format!("{{shop}} {}", folder.write("trace")), |lab| {
        fetch(lab)?;
        for first in (0..200).step_by(5) {
            lab.node().ip(&commands("del", first..first + 5))?;
        }
        thread::sleep(RIPENING);
        fetch(lab)
    })?;
    trace.has_no_alarm()?;
    let mut capture = Reader::open(&folder.path("trace"))?;
    let mut gone = Vec::new();
    while let Some(traced) = capture.next_traced() {
        if let Record::Fact(_, Fact::AddressGone(address)) = traced?.record {
            gone.push(address.net.addr());
        }
    }
    gone.sort();
    let deleted: Vec<_> = (1..=200).map(|host| IpAddr::from([10, 201, 0, host])).collect();
    ensure!(gone == deleted, "these addresses are said to be gone: {gone:?}");
    Ok(())
}

/// These packets have no ports or identifiers, and the kernel soon gives one's skb to the next.
fn neighbour_discovery() -> Result<()> {
    let lab = Lab::build(Family::V6, Proxy::IptablesNft, Lab::kubenet)?;
    let trace = trace(&lab, "--all", |lab| {
        lab.add_pod(Role::Spare, Attachment::Bridged)?;
        lab.settle()?;
        for role in [Role::Client, Role::Api, Role::Spare].repeat(3) {
            lab.host(role).ip("neigh flush all")?;
            lab.from(role).ping("{node_bridge}")?;
        }
        thread::sleep(RIPENING);
        Ok(())
    })?;
    trace.has(json!({"type": "event", "dst": "ff02::1:ff*"}))?;
    trace.has(json!({"type": "event", "dst": "ff02::16"}))?;
    trace.lacks(json!({"step": "snat"}))?;
    trace.lacks(json!({"step": "dnat"}))?;
    trace.has_no_alarm()
}

/// The kernel gives a raw socket a clone of the reply, and then frees the reply for lack of a ping socket.
fn a_ping_from_a_raw_socket(family: Family) -> Result<()> {
    let lab = Lab::build(family, Proxy::IptablesNft, Lab::kubenet)?;
    let trace = trace(&lab, "{api}", |lab| {
        [Role::Client, Role::Node].into_iter().try_for_each(|role| lab.from(role).raw_ping("{api}"))
    })?;
    trace.lacks(json!({"step": "drop", "src": "{api}", "dst": "{client}"}))?;
    trace.lacks(json!({"step": "drop", "src": "{api}", "dst": "{node_bridge}"}))?;
    trace.has(json!({"type": "summary", "backends": [{"attempts": 2, "answered": 2}]}))?;
    trace.has_no_alarm()
}

fn a_ping_in_fragments(family: Family) -> Result<()> {
    let lab = Lab::build(family, Proxy::IptablesNft, Lab::kubenet)?;
    let trace = trace(&lab, "{api}", |lab| lab.client().long_ping("{api}", 4000))?;
    trace.lacks(json!({"step": "drop", "src": "{client}", "dst": "{api}"}))?;
    trace.lacks(json!({"step": "drop", "src": "{api}", "dst": "{client}"}))?;
    trace.has(json!({"type": "summary", "backends": [{"attempts": 1, "answered": 1}]}))?;
    trace.has_no_alarm()
}

/// A watch that has not sampled a flow first learns of it from the drop of its client's ICMP error.
fn a_dropped_error_about_a_late_reply() -> Result<()> {
    let lab = lab(Lab::with_outsider)?;
    lab.host(Role::Outsider).ip("route add {node_pods} via {node}")?;
    lab.iptables("filter", "-I FORWARD -p icmp -j DROP")?;
    let late = lab.from(Role::Api).port(7100).datagrams("{outsider}:40100")?;
    let trace = trace(&lab, "watch", |_| {
        late.send(b"for a socket that has closed")?;
        thread::sleep(RIPENING);
        Ok(())
    })?;
    trace.has_no_alarm()
}

/// Each call waits in the neighbour's queue, where no probe has yet seen which backend it was given.
fn many_calls_to_a_dead_endpoint() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.sync(Rules::to(&["{departed}"]))?;
    let client = Client::new(lab.host(Role::Client), Duration::from_secs(4));
    let trace = trace(&lab, "{shop}", |_| {
        thread::scope(|scope| {
            for _ in 0..100 {
                scope.spawn(|| client.fetch("{shop}:443"));
                thread::sleep(Duration::from_millis(30));
            }
        });
        Ok(())
    })?;
    trace.has(json!({"code": "neighbour-failed", "severity": "error"}))?;
    trace.lacks(json!({"code": "conntrack-stale"}))
}

/// The router's ICMP error is filtered, so the client sends its SYN again.
fn a_packet_that_loops(family: Family) -> Result<()> {
    let lab = Lab::build(family, Proxy::IptablesNft, Lab::direct)?;
    lab.node().ip("route replace {peer_pods} via {router}")?;
    lab.host(Role::Backbone).ip("route add {peer_pods} via {node}")?;
    let trace = trace(&lab, "{far}", |lab| {
        lab.host(Role::Client).iptables("filter", "-A INPUT -j DROP")?;
        let attempt = Client::new(lab.host(Role::Client), RIPENING).fetch("{far}:8443");
        ensure!(attempt.is_err(), "the call got through a loop");
        Ok(())
    })?;
    let syns =
        |link| trace.matching(&json!({"step": "ingress", "flags": "SYN", "interface": link})).len();
    let (sent, looped) = (syns("caliclient"), syns("ens5"));
    trace.check(
        sent > 1 && looped > 20 * sent,
        format_args!("{sent} SYNs came back {looped} times"),
    )?;
    trace.has(json!({"type": "summary", "backends": [{"retransmissions": sent - 1}]})).map(drop)
}

fn hidden_addresses() -> Result<()> {
    const SYSCTL: &str = "/proc/sys/kernel/kptr_restrict";
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p udp --dport 5514 -j DROP")?;
    let before = fs::read_to_string(SYSCTL)?;
    fs::write(SYSCTL, "2")?;
    let started = Tracer::start(&lab, "{shop}");
    fs::write(SYSCTL, before)?;
    let mut tracer = started?;
    lab.client().datagrams("{shop}:514")?.send(b"dropped")?;
    tracer.wait_for(&json!({"type": "finding", "severity": "error"}))?;
    let trace = tracer.stop()?;
    trace.has(json!({"type": "ready", "probes": {"missing": [{"reason": "*kptr_restrict*"}]}}))?;
    trace.has(json!({"code": "rule-drop", "evidence": ["*--dport 5514 -j DROP*"]}))?;
    trace.lacks(json!({"type": "finding", "fix": "* -v*"}))
}
