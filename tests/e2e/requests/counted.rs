//! A watch counts every request in the kernel, and explains a failure that is too rare to be sampled by chance.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use socket2::SockRef;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::Environment;
use viptrace_tests::lab::{Action, Family, Lab, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::{Client, Connection, Load, Server, Symptom, dns};

use super::{has_backend, served_by};
use crate::watch::{metrics_with, replay, start};
use crate::{Test, case, lab};

const ONE_IN: u32 = 1000;
const FAILURES: u32 = 5;

#[derive(Clone, Copy, Debug)]
enum Failure {
    Reset,
    Close,
    Hang,
    Status503,
}

#[derive(Clone, Copy, Debug)]
enum Path {
    Bridge,
    BridgeInIpv6,
    Vxlan,
    FromTheNode,
}

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(one_failure_in_a_thousand, Failure::Reset).also(&[Environment::Linux5_10]),
        case!(one_failure_in_a_thousand, Failure::Close),
        case!(one_failure_in_a_thousand, Failure::Hang),
        case!(one_failure_in_a_thousand, Failure::Status503),
        case!(rare_failures_are_one_steady_finding),
        case!(one_servfail_in_a_thousand),
        case!(each_request_counts_once, Path::Bridge),
        case!(each_request_counts_once, Path::BridgeInIpv6),
        case!(each_request_counts_once, Path::Vxlan),
        case!(each_request_counts_once, Path::FromTheNode),
        case!(calls_that_get_no_connection_are_counted),
        case!(a_syn_whose_port_is_used_again_is_not_lost_in_silence),
        case!(a_call_with_no_route_is_found_on_a_busy_node),
    ]
}

impl Failure {
    /// The path that makes the server fail so.
    fn path(self) -> String {
        format!("/{self:?}")
    }
}

fn serve(mut stream: std::net::TcpStream) -> std::io::Result<()> {
    let mut buffer = [0; 1024];
    loop {
        let length = stream.read(&mut buffer)?;
        let request = String::from_utf8_lossy(&buffer[..length]);
        match request.split(' ').nth(1) {
            None | Some("/Close") => return Ok(()),
            Some("/Reset") => return SockRef::from(&stream).set_linger(Some(Duration::ZERO)),
            Some("/Hang") => {}
            Some("/Status503") => stream.write_all(b"HTTP/1.1 503 Busy\r\n\r\n")?,
            Some(_) => stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?,
        }
    }
}

fn get(connection: &mut Connection, path: &str) -> Result<Vec<u8>> {
    connection.ask(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes())
}

fn one_failure_in_a_thousand(failure: Failure) -> Result<()> {
    let lab = served_by(serve)?;
    let folder = Folder::new(&lab)?;
    // The first connection is older than the watch.
    let mut older = Some(lab.client().connect("{shop}:443")?);
    let mut watch = start(&lab, &folder, "--metrics 9753")?;
    for _ in 0..FAILURES {
        let mut connection = older.take().map_or_else(|| lab.client().connect("{shop}:443"), Ok)?;
        (1..ONE_IN).try_for_each(|_| get(&mut connection, "/").map(drop))?;
        if let Failure::Hang = failure {
            connection.set_patience(Duration::from_secs(2))?;
        }
        let answer = get(&mut connection, &failure.path());
        ensure!(!answer.is_ok_and(|it| it.ends_with(b"OK\r\n\r\n")), "the request worked");
    }
    let (code, outcome) = match failure {
        Failure::Reset => ("connection-reset", "reset"),
        Failure::Close => ("connection-closed", "closed"),
        Failure::Hang => ("request-unanswered", "given-up"),
        Failure::Status503 => ("http-error", "error-answer"),
    };
    let labels = lab.family.expand(r#"backend="{spare}:8443",service="retail/shop""#);
    watch.wait_for(&json!({"type": "finding", "code": code}))?;
    metrics_with(&lab, &format!("viptrace_requests_failed_total{{{labels}}} {FAILURES}"))?;
    let trace = watch.stop()?;
    has_backend(
        &trace,
        json!({"service": "{shop}:443", "backend": "{spare}:8443", "requests": FAILURES * ONE_IN, "outcomes": {outcome: FAILURES}}),
    )?;
    trace.has(json!({"type": "summary", "findings": [{"code": code, "flows": FAILURES}]}))?;
    trace.check(trace.alarms().len() == 1, "wanted one finding")?;
    replay(&folder, &trace, trace.alarms()[0]).map(drop)
}

/// Their gaps are longer than the quiet time that ends an outage.
fn rare_failures_are_one_steady_finding() -> Result<()> {
    let lab = served_by(serve)?;
    let mut connection = lab.client().connect("{shop}:443")?;
    let watch = Tracer::start(&lab, "watch")?;
    for _ in 0..3 {
        for _ in 1..ONE_IN {
            get(&mut connection, "/")?;
            thread::sleep(Duration::from_millis(7));
        }
        ensure!(get(&mut connection, &Failure::Reset.path()).is_err(), "the request worked");
        connection = lab.client().connect("{shop}:443")?;
    }
    let trace = watch.stop()?;
    let summary = trace
        .has(json!({"type": "summary", "findings": [{"code": "connection-reset", "flows": 3}]}))?;
    trace.check(summary["findings"][1].is_null(), "wanted one finding")
}

fn one_servfail_in_a_thousand() -> Result<()> {
    static QUERIES: AtomicU32 = AtomicU32::new(1);
    let lab = lab(Lab::with_empty_backend)?;
    lab.keep(Server::udp(lab.host(Role::Spare), "{any}:53", |query| {
        let fails = QUERIES.fetch_add(1, Ordering::Relaxed).is_multiple_of(ONE_IN);
        if fails { dns::empty(query, dns::SERVFAIL) } else { dns::response(query) }
    })?);
    let folder = Folder::new(&lab)?;
    let mut watch = start(&lab, &folder, "")?;
    (0..2 * ONE_IN).try_for_each(|_| lab.client().resolve("{resolver}:53", 1))?;
    watch.wait_for(&json!({"type": "finding", "code": "dns-error"}))?;
    let trace = watch.stop()?;
    has_backend(
        &trace,
        json!({"backend": "{spare}:53", "requests": 2 * ONE_IN, "failed_requests": 2, "dns": {"SERVFAIL": 2}}),
    )?;
    trace.check(trace.alarms().len() == 1, "wanted one finding")?;
    replay(&folder, &trace, trace.alarms()[0]).map(drop)
}

fn each_request_counts_once(path: Path) -> Result<()> {
    let (family, layout, caller, backend): (_, Action, _, _) = match path {
        Path::Bridge => (Family::V4, Lab::kubenet, Role::Client, "{api}"),
        Path::BridgeInIpv6 => (Family::V6, Lab::kubenet, Role::Client, "{api}"),
        Path::Vxlan => (Family::V4, Lab::flannel, Role::Client, "{far}"),
        Path::FromTheNode => (Family::V4, Lab::routed, Role::Node, "{api}"),
    };
    let lab = Lab::build(family, Proxy::IptablesNft, layout)?;
    let watch = Tracer::start(&lab, "watch")?;
    for _ in 0..50 {
        let mut connection = lab.from(caller).connect("{shop}:443")?;
        (0..4).try_for_each(|_| connection.exchange(100))?;
        connection.close()?;
        lab.from(caller).resolve("{resolver}:53", 2)?;
    }
    let trace = watch.stop()?;
    let summary = trace.has(json!({"type": "summary", "counted": {"uncounted": 0}}))?;
    trace.check(summary["backends"][2].is_null(), "wanted two rows")?;
    for (service, port, count) in [("*{shop}*:443", 8443, 200), ("*{resolver}*:53", 53, 100)] {
        let backend = format!("*{backend}*:{port}");
        has_backend(
            &trace,
            json!({"service": service, "backend": backend, "requests": count, "outcomes": {"answered": count}}),
        )?;
    }
    trace.has_no_alarm()
}

fn calls_that_get_no_connection_are_counted() -> Result<()> {
    let lab = lab(Lab::direct)?;
    lab.block_in_backbone("th dport { 53, 8443 }")?;
    let watch = Tracer::start(&lab, "watch --metrics 9753")?;
    let client = Client::new(lab.host(Role::Client), Duration::from_millis(5));
    for _ in 0..100 {
        let calls = [client.fetch("{shop}:443"), lab.client().fetch("{far}:9")];
        ensure!(calls.iter().all(Result::is_err), "a call worked");
    }
    // From one socket, since a query with the port and the ID of an earlier one counts as its repeat.
    ensure!(client.resolve("{resolver}:53", 100).is_err(), "a query was answered");
    for (backend, service) in
        [("{far}:8443", "retail/shop"), ("{far}:53", "infra/resolver"), ("{far}:9", "{far}:9")]
    {
        let labels = lab
            .family
            .expand(&format!(r#"backend="{backend}",outcome="undelivered",service="{service}""#));
        metrics_with(&lab, &format!("viptrace_request_failures_total{{{labels}}} 100"))?;
    }
    watch.stop().map(drop)
}

fn a_syn_whose_port_is_used_again_is_not_lost_in_silence() -> Result<()> {
    let lab = lab(Lab::direct)?;
    lab.block_in_backbone("th dport 8443")?;
    let watch = Tracer::start(&lab, "watch --metrics 9753")?;
    let client = Client::new(lab.host(Role::Client), Duration::from_millis(5)).port(40_000);
    // While another test forks, its child holds the last socket open. A call then finds the port taken, and sends nothing.
    let calls = (0..10_000).map(|_| Symptom::of(client.fetch("{shop}:443")));
    let sent = calls.filter(|it| matches!(it, Ok(Symptom::Silence)));
    ensure!(sent.take(10).count() == 10, "the calls did not time out");
    let labels = lab.family.expand(r#"backend="{far}:8443",service="retail/shop""#);
    metrics_with(&lab, &format!("viptrace_requests_failed_total{{{labels}}} 1"))?;
    metrics_with(&lab, "viptrace_requests_uncounted_total 9")?;
    watch.stop().map(drop)
}

fn a_call_with_no_route_is_found_on_a_busy_node() -> Result<()> {
    let lab = lab(|lab| {
        lab.kubenet()?;
        lab.add_pod(Role::Spare, viptrace_tests::lab::Attachment::Bridged)?;
        lab.host(Role::Spare).ip("route del {default}")
    })?;
    let (load, mut watch) = (Load::new(&lab)?, Tracer::start(&lab, "watch")?);
    load.packets(40_000, 40_000.0)?;
    ensure!(lab.from(Role::Spare).fetch("{shop}:443").is_err(), "the call worked");
    watch.wait_for(&json!({"type": "finding", "code": "no-route"}))?;
    watch.stop().map(drop)
}
