//! A watch on a node whose healthy traffic leaves no token for sampling a call by chance.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Attachment, DEADLINE, Lab, Role};
use viptrace_tests::proxy::Rules;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::{Client, Load, Server, dns};

use crate::tunnels::{call_in_vain, filtered_behind_vxlan};
use crate::{Test, case, fetch, lab};

const PATIENCE: Duration = Duration::from_millis(2300);

/// What is wrong with one backend of two.
#[derive(Clone, Copy, Debug)]
enum Fault {
    Dropped,
    Silent,
    Closed,
    Resets,
    Hangs,
    ServerFailure,
    NoAnswer,
}

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(healthy_traffic_is_only_counted).also(&[Environment::Linux5_10]),
        case!(a_single_dropped_call_is_found),
        case!(one_backend, Fault::Dropped),
        case!(one_backend, Fault::Silent),
        case!(one_backend, Fault::Closed),
        case!(one_backend, Fault::Resets),
        case!(one_backend, Fault::Hangs),
        case!(one_backend, Fault::ServerFailure),
        case!(one_backend, Fault::NoAnswer),
        case!(a_long_transfer_that_stalls_is_followed_again),
        case!(an_unsampled_flow_keeps_its_tunnel_from_blame),
        case!(a_new_pod_is_watched).also(&[Environment::Linux6_1]),
        case!(the_rule_probe_comes_on_after_a_drop).needs(&[Need::Kprobes, Need::ModuleBtf]),
        case!(memory_is_flat),
    ]
}

fn healthy_traffic_is_only_counted() -> Result<()> {
    const PACKETS: u64 = 20_000;
    const CALLS: u64 = 300;
    let lab = lab(Lab::kubenet)?;
    let load = Load::new(&lab)?;
    let (watch, start) = (Tracer::start(&lab, "watch")?, Instant::now());
    load.packets(PACKETS as usize, 50_000.0)?;
    lab.client().transfer("{shop}:443", 50_000)?;
    for _ in 0..CALLS {
        fetch(&lab)?;
        lab.client().resolve("{resolver}:53", 1)?;
    }
    let trace = watch.stop()?;
    trace.has_no_alarm()?;
    let summary = trace.has(json!({"type": "summary"}))?;
    let [packets, calls] =
        ["packets", "calls"].map(|name| summary["counted"][name].as_u64().unwrap_or(0));
    trace.check(
        (PACKETS + 8 * CALLS..PACKETS + 16 * CALLS).contains(&packets),
        "packets are miscounted",
    )?;
    trace.check((2 * CALLS..2 * CALLS + 20).contains(&calls), "calls are miscounted")?;
    // The token buckets refill with time, and on a busy machine retransmissions trigger further sampling.
    let allowed = 100 + 10 * start.elapsed().as_secs();
    trace.check(summary["flows"].as_u64() < Some(allowed), "too many flows were followed")?;
    trace.check(summary["offered"].as_u64() < Some(500 + 40 * allowed), "there are too many events")
}

fn a_single_dropped_call_is_found() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p udp --sport 21000 -j DROP")?;
    let folder = Folder::new(&lab)?;
    let mut watch = super::start(&lab, &folder, "")?;
    let resolve = || (0..100).try_for_each(|_| lab.client().resolve("{resolver}:53", 1));
    resolve()?;
    ensure!(
        Client::new(lab.host(Role::Client), PATIENCE / 10)
            .port(21000)
            .resolve("{resolver}:53", 1)
            .is_err()
    );
    resolve()?;
    watch.wait_for(&json!({"code": "rule-drop", "severity": "error"}))?;
    let trace = watch.stop()?;
    super::replay(&folder, &trace, trace.alarms()[0])?
        .has(json!({"type": "summary", "flows": 1}))
        .map(drop)
}

fn one_backend(fault: Fault) -> Result<()> {
    let lab = lab(|lab| {
        lab.direct()?;
        lab.add_empty_pod(Role::Spare, Attachment::Routed)?;
        lab.sync(Rules::to(&["{api}"]))
    })?;
    let spare = lab.host(Role::Spare);
    let (mut backend, mut is_dns) = ("{spare}", false);
    let code = match fault {
        Fault::Dropped => "rule-drop",
        Fault::Silent => {
            backend = "{far}";
            lab.block_in_backbone("tcp dport 8443").map(|()| "no-reply")?
        }
        Fault::Closed => "port-closed",
        Fault::Resets => {
            lab.keep(Server::tcp(spare, "{any}:8443", Server::reset)?);
            "connection-reset"
        }
        Fault::Hangs => {
            lab.keep(Server::stuck(spare, "{any}:8443", 1024)?);
            "request-unanswered"
        }
        Fault::ServerFailure => {
            lab.keep(Server::udp(spare, "{any}:53", |query| dns::empty(query, dns::SERVFAIL))?);
            is_dns = true;
            "dns-error"
        }
        Fault::NoAnswer => {
            (backend, is_dns) = ("{far}", true);
            lab.block_in_backbone("udp dport 53").map(|()| "no-reply")?
        }
    };
    let folder = Folder::new(&lab)?;
    let mut watch = super::start(&lab, &folder, "")?;
    let client = Client::new(lab.host(Role::Client), PATIENCE);
    let call =
        || if is_dns { client.resolve_well("{resolver}:53") } else { client.fetch("{shop}:443") };
    (0..100).try_for_each(|_| call())?;

    let broken: &'static [&str] =
        if backend == "{far}" { &["{api}", "{far}"] } else { &["{api}", "{spare}"] };
    lab.sync(Rules::to(broken))?;
    if let Fault::Dropped = fault {
        lab.iptables("filter", "-I FORWARD -d {spare} -j DROP")?;
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    // Half of them fail.
                    let _ = call();
                    thread::sleep(Duration::from_millis(20));
                }
            });
        }
        watch.saw_within(DEADLINE, &json!({"type": "finding", "code": code, "severity": "error"}));
        is_over.store(true, Ordering::Relaxed);
    });
    let trace = watch.stop()?;
    trace.has(json!({"type": "finding", "code": code, "severity": "error"}))?;
    for alarm in trace.alarms() {
        trace.check(alarm["code"] == code, format_args!("also blames {}", alarm["code"]))?;
        super::replay(&folder, &trace, alarm)?;
    }
    // Samples alone come to four, and one more every two seconds.
    let followed = trace.has(json!({"type": "summary"}))?["flows"].as_u64();
    trace.check(followed > Some(12), "no symptom had more calls sampled")
}

fn a_long_transfer_that_stalls_is_followed_again() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let mut watch = super::start(&lab, &folder, "")?;
    let mut connection = lab.client().connect("{shop}:443")?;
    (0..2000).try_for_each(|_| connection.exchange(100))?;
    watch.read_until(PATIENCE, |_| false);
    watch.so_far().has_no_alarm()?;
    lab.iptables("filter", "-I FORWARD -p tcp --dport 8443 -j DROP")?;
    connection.send(100)?;
    watch.wait_for(&json!({"code": "rule-drop", "severity": "error"}))?;
    let trace = watch.stop()?;
    let packets = trace.has(json!({"type": "summary", "flows": 2}))?["packets"].as_u64();
    trace.check(packets < Some(400), "the whole transfer was followed")?;
    super::replay(&folder, &trace, trace.alarms()[0]).map(drop)
}

fn an_unsampled_flow_keeps_its_tunnel_from_blame() -> Result<()> {
    let lab = lab(filtered_behind_vxlan)?;
    let mut watch = Tracer::start(&lab, "watch")?;
    let mut connection = lab.client().connect("{shop}:443")?;
    (0..200).try_for_each(|_| connection.exchange(100))?;
    call_in_vain(&lab, "{far}:9090")?;
    let error = json!({"code": "no-reply", "severity": "error"});
    watch.call_until_seen(&error, || connection.exchange(100))?;
    watch.so_far().lacks(json!({"code": "tunnel-no-reply"}))?;

    // When that flow stalls too, its retransmissions have it sampled again.
    lab.block_in_backbone("udp dport 8472")?;
    connection.send(100)?;
    watch.wait_for(&json!({"code": "tunnel-no-reply", "severity": "error"}))?;
    watch.stop().map(drop)
}

/// Without TCX, tracepoints watch its interface.
fn a_new_pod_is_watched() -> Result<()> {
    let lab = lab(Lab::direct)?;
    lab.block_in_backbone("tcp dport 8443")?;
    let mut watch = Tracer::start(&lab, "watch")?;
    lab.add_pod(Role::Spare, Attachment::Routed)?;
    lab.settle()?;
    let client = Client::new(lab.host(Role::Spare), PATIENCE);
    watch.call_until_seen(&json!({"code": "no-reply", "message": "*{far}*"}), || {
        ensure!(client.fetch("{shop}:443").is_err(), "the call worked");
        Ok(())
    })?;
    watch.stop()?.has(json!({"type": "summary", "backends": [{"service": "{shop}:443", "backend": "{far}:8443"}]})).map(drop)
}

fn the_rule_probe_comes_on_after_a_drop() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p udp --dport 5514 -j DROP")?;
    let calm = Tracer::start(&lab, "watch")?;
    fetch(&lab)?;
    calm.stop()?
        .has(json!({"type": "summary", "flows": 1, "probes": {"__nft_trace_packet": null}}))?;

    let mut watch = Tracer::start(&lab, "watch")?;
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(6) {
        lab.client().datagrams("{shop}:514")?.send(b"lost")?;
        watch.read_until(Duration::from_millis(300), |_| false);
    }
    let trace = watch.stop()?;
    trace.has_fired("__nft_trace_packet")?;
    trace.check(
        trace.alarms().len() == 1 && trace.alarms()[0]["code"] == "rule-drop",
        "wanted one finding",
    )
}

fn memory_is_flat() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let (load, folder) = (Load::new(&lab)?, Folder::new(&lab)?);
    let watch = super::start(&lab, &folder, "")?;
    let churn = |rounds: usize| {
        for _ in 0..rounds {
            lab.add_idle_pods(0..25)?;
            load.flows(10_000, 50_000.0)?;
            lab.remove_idle_pods(0..25)?;
        }
        watch.process().peak_memory()
    };
    let (early, late) = (churn(2)?, churn(8)?);
    watch.signal(Signal::SIGINT)?.has_exit_code(0)?;
    ensure!(
        late.total() < early.total() + (3 << 20),
        "it grew from {} to {} bytes",
        early.total(),
        late.total()
    );
    Ok(())
}
