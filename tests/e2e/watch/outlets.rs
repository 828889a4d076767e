//! What a watch does with its findings: the folder and the metrics. `kubernetes` has the Events.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{DEADLINE, Lab, Role};
use viptrace_tests::tracer::Tracer;

use crate::tunnels::{call_in_vain, filtered_behind_vxlan};
use crate::{Test, case, fetch, lab};

const RULE: &str = "FORWARD -p tcp --dport 8443 -j REJECT";
const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/alerts.yaml");

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(a_fault_is_kept_listed_and_measured),
        case!(the_folder_stays_under_its_limit),
        case!(a_full_disk_stops_nothing_else),
        case!(a_deleted_folder_is_made_again),
        case!(a_flood_of_findings_leaves_room_for_services),
        case!(a_withdrawn_cause_leaves_the_metrics_and_the_folder),
        case!(idle_clients_do_not_hold_up_health),
        case!(a_target_narrows_it),
        case!(what_cannot_work_is_refused_at_once),
    ]
}

fn get(lab: &Lab, path: &str) -> Result<String> {
    lab.node().run(&format!("curl -fsS --noproxy * http://127.0.0.1:9753{path}"))
}

pub(crate) fn metrics_with(lab: &Lab, line: &str) -> Result<String> {
    let start = Instant::now();
    loop {
        let metrics = get(lab, "/metrics")?;
        if metrics.lines().any(|it| it == line) {
            return Ok(metrics);
        }
        ensure!(start.elapsed() < DEADLINE, "wanted {line} in\n{metrics}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// A service with a fault of its own for each number.
fn hit_closed_port(lab: &Lab, watch: &mut Tracer, number: u16) -> Result<()> {
    let rule =
        format!("-d {{shop}} -p tcp --dport {number} -j DNAT --to {{api}}:{}", 7100 + number);
    lab.iptables("nat", &format!("-I PREROUTING {rule}"))?;
    ensure!(lab.client().fetch(&format!("{{shop}}:{number}")).is_err(), "the port is open");
    watch.wait_for(&json!({"type": "finding", "id": number, "code": "port-closed"}))
}

fn a_fault_is_kept_listed_and_measured() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let mut watch = super::start(&lab, &folder, "--metrics 127.0.0.1:9753")?;
    ensure!(
        get(&lab, "/healthz")? == "ok\n" && get(&lab, "/kept").is_err(),
        "it serves something else"
    );
    lab.iptables("filter", &format!("-I {RULE}"))?;
    ensure!((0..3).all(|_| fetch(&lab).is_err()), "the rule rejected nothing");
    let series =
        r#"viptrace_findings_open{code="rule-drop",service="retail/shop",severity="error"}"#;
    metrics_with(&lab, &format!("{series} 1"))?;
    metrics_with(&lab, r#"viptrace_failures_total{code="rule-drop",service="retail/shop"} 3"#)?;
    // The calls are dropped before they leave for a backend.
    let metrics = metrics_with(
        &lab,
        r#"viptrace_requests_failed_total{backend="retail/shop",service="retail/shop"} 3"#,
    )?;
    fs::write(folder.path("check"), "promtool check metrics <metrics")?;
    fs::write(folder.path("metrics"), &metrics)?;
    folder.run("sh check")?;
    lab.node().run(&format!("promtool check rules {ALERTS}"))?;
    let rules = fs::read_to_string(ALERTS)?;
    for name in rules
        .split(|it: char| !it.is_alphanumeric() && it != '_')
        .filter(|it| it.starts_with("viptrace_"))
    {
        ensure!(
            metrics.contains(&format!("# TYPE {name} ")),
            "an alert uses {name}, which is not served"
        );
    }

    lab.iptables("filter", &format!("-D {RULE}"))?;
    watch.call_until_seen(&json!({"type": "resolved", "id": 1}), || fetch(&lab))?;
    metrics_with(&lab, &format!("{series} 0"))?;
    let trace = watch.stop()?;
    trace.lacks(json!({"type": "event"}))?;
    super::replay(&folder, &trace, trace.alarms()[0])?
        .has(json!({"type": "summary", "flows": 3}))?;

    let viptrace = Tracer::binary()?.display().to_string();
    let listed: Value =
        serde_json::from_str(&folder.run(&format!("{viptrace} findings kept -o json"))?)?;
    ensure!(listed["state"] == "resolved" && listed["flows"] == 3, "{listed}");
    let report = folder.run(&format!(
        "{viptrace} report kept/{}",
        listed["capture"].as_str().unwrap_or_default()
    ))?;
    ensure!(report.contains("rule-drop"), "{report}");
    for path in fs::read_dir(folder.path("kept"))?
        .flatten()
        .map(|it| it.path())
        .chain([folder.path("kept")])
    {
        ensure!(
            path.metadata()?.permissions().mode() & 0o077 == 0,
            "{} is open to others",
            path.display()
        );
    }
    Ok(())
}

fn the_folder_stays_under_its_limit() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let mut watch = super::start(&lab, &folder, "--max-size 300k")?;
    ensure!(!lab.node().run("ss -Hltnp")?.contains("viptrace"), "it listens without --metrics");
    for number in 1..=12 {
        hit_closed_port(&lab, &mut watch, number)?;
        let files = fs::read_dir(folder.path("kept"))?.flatten();
        let size: u64 = files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum();
        ensure!(size <= 300_000, "the folder holds {size} bytes");
    }
    let trace = watch.stop()?;
    let is_kept: Vec<_> = trace
        .alarms()
        .iter()
        .map(|it| it["capture"].as_str().map(|it| fs::exists(it).ok()))
        .collect();
    let (gone, kept) = (Some(Some(false)), Some(Some(true)));
    trace.check(
        is_kept.is_sorted() && is_kept[0] == gone && is_kept[10] == kept,
        format_args!("kept: {is_kept:?}"),
    )
}

fn a_full_disk_stops_nothing_else() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let kept = folder.path("kept");
    fs::create_dir(&kept)?;
    let mut command =
        Tracer::command(&lab, &format!("watch -o json --metrics 9753 --dir {}", kept.display()))?;
    // The small disk is mounted for this thread and its child alone.
    let child = lab.node().enter(|| {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            None::<&str>,
        )?;
        mount(Some("tmpfs"), &kept, Some("tmpfs"), MsFlags::empty(), Some("size=256k"))?;
        fs::write(kept.join("filler"), vec![0; 256 << 10])?;
        Ok(command.spawn()?)
    })?;
    let mut watch = Tracer::adopt(child, lab.family).ready()?;
    hit_closed_port(&lab, &mut watch, 1)?;
    hit_closed_port(&lab, &mut watch, 2)?;
    metrics_with(&lab, "viptrace_captures_failed_total 2")?;
    fs::remove_file(format!("/proc/{}/root{}/filler", watch.process().0, kept.display()))?;
    hit_closed_port(&lab, &mut watch, 3)?;
    let trace = watch.stop()?;
    trace.has(json!({"type": "finding", "id": 1, "capture": null}))?;
    trace.has(json!({"type": "finding", "id": 3, "capture": "*.pcapng"}))?;
    let status = trace.status_text();
    trace.check(
        status.matches("No space left").count() == 1 && status.contains("saved again"),
        "wanted one line for each",
    )
}

fn listed(folder: &Folder) -> Result<Vec<Value>> {
    let lines = folder.run(&format!("{} findings kept -o json", Tracer::binary()?.display()))?;
    lines.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

fn a_deleted_folder_is_made_again() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let mut watch = super::start(&lab, &folder, "")?;
    hit_closed_port(&lab, &mut watch, 1)?;
    fs::rename(folder.path("kept"), folder.path("taken"))?;
    hit_closed_port(&lab, &mut watch, 2)?;
    let trace = watch.stop()?;
    super::replay(&folder, &trace, trace.alarms()[1])?;
    let ids: Vec<_> = listed(&folder)?.iter().map(|entry| entry["id"].as_u64()).collect();
    trace.check(ids == [Some(1), Some(2)], format_args!("kept: {ids:?}"))
}

/// Each of 40 sources tries one port, so that none is seen to scan.
fn a_flood_of_findings_leaves_room_for_services() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    lab.node().ip("route add 100.72.6.0/24 dev caliclient")?;
    let mut watch = super::start(&lab, &folder, "--max-size 600k --metrics 9753")?;
    hit_closed_port(&lab, &mut watch, 1)?;
    let api = lab.family.address("{api}")?;
    for host in 1..=40 {
        lab.host(Role::Client).ip(&format!("addr add 100.72.6.{host}/32 dev eth0"))?;
        lab.host(Role::Client).enter(|| {
            let socket = std::net::UdpSocket::bind(format!("100.72.6.{host}:40000"))?;
            Ok(socket.send_to(b"probe", (api, 9000 + host))?)
        })?;
    }
    watch.wait_for(&json!({"type": "finding", "id": 41}))?;
    lab.iptables("filter", &format!("-I {RULE}"))?;
    ensure!(fetch(&lab).is_err(), "the rule rejected nothing");
    let series = r#"{code="rule-drop",service="retail/shop",severity="error"}"#;
    let metrics = metrics_with(&lab, &format!("viptrace_findings_open{series} 1"))?;
    let others =
        r#"viptrace_findings_open{code="port-closed",service="other",severity="error"} 15"#;
    ensure!(metrics.contains(others), "wanted {others} in\n{metrics}");
    let trace = watch.stop()?;
    let kept = listed(&folder)?;
    let services: Vec<_> =
        kept.iter().filter(|it| it["callee"] == "service").map(|it| &it["id"]).collect();
    trace.check(services == [1, 42] && kept.len() < 42, format_args!("kept: {kept:?}"))
}

fn a_withdrawn_cause_leaves_the_metrics_and_the_folder() -> Result<()> {
    let lab = lab(filtered_behind_vxlan)?;
    let folder = Folder::new(&lab)?;
    let watch = super::start(&lab, &folder, "--metrics 9753")?;
    let open = |code| {
        let labels = format!(r#"code="{code}",service="{{far}}:9090",severity="error""#);
        format!("viptrace_findings_open{{{}}} 1", lab.family.expand(&labels))
    };
    call_in_vain(&lab, "{far}:9090")?;
    metrics_with(&lab, &open("tunnel-no-reply"))?;
    fetch(&lab)?;
    call_in_vain(&lab, "{far}:9090")?;
    let metrics = metrics_with(&lab, &open("no-reply"))?;
    ensure!(!metrics.contains("tunnel-no-reply"), "{metrics}");
    let trace = watch.stop()?;
    super::replay(&folder, &trace, trace.alarms()[0])?;
    let codes: Vec<_> = listed(&folder)?.iter().map(|entry| entry["code"].clone()).collect();
    trace.check(codes == ["no-reply"], format_args!("kept: {codes:?}"))
}

fn idle_clients_do_not_hold_up_health() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let watch = Tracer::start(&lab, "watch --metrics 9753")?;
    let mut idle = lab.node().enter(|| {
        let connect = |number: usize| {
            let mut stream = TcpStream::connect("127.0.0.1:9753")?;
            stream.write_all(&b"GET /he"[..number % 8])?;
            Ok(stream)
        };
        (0..600).map(connect).collect::<Result<Vec<_>>>()
    })?;
    ensure!(get(&lab, "/healthz")? == "ok\n", "it is not healthy");
    // The answer did not wait for the time-out of those that came before it.
    let last = idle.last_mut().context("no client")?;
    last.set_nonblocking(true)?;
    let waits = matches!(last.read(&mut [0]), Err(it) if it.kind() == ErrorKind::WouldBlock);
    ensure!(waits, "the idle clients had all timed out");
    watch.stop().map(drop)
}

fn a_target_narrows_it() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", &format!("-I {RULE}"))?;
    let mut watch = Tracer::start(&lab, "watch svc/shop -n retail")?;
    ensure!(lab.client().fetch("{api}:7100").is_err() && fetch(&lab).is_err(), "a call worked");
    watch.wait_for(&json!({"code": "rule-drop"}))?;
    watch.stop()?.lacks(json!({"code": "port-closed"}))
}

fn what_cannot_work_is_refused_at_once() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let first = super::start(&lab, &folder, "--metrics 9753")?;
    for (arguments, status, words) in [
        (format!("--dir {}", folder.path("kept").display()), 1, "another watch is using"),
        ("--dir /proc/version".to_owned(), 1, "cannot use the folder"),
        ("--metrics 9753".to_owned(), 1, "cannot listen on 127.0.0.1:9753"),
        ("--metrics 10.0.0.1".to_owned(), 2, "not an address with a port"),
        ("--max-size 1M".to_owned(), 2, "--dir"),
        ("--events".to_owned(), 1, "--events needs the API server"),
    ] {
        let trace =
            Tracer::spawn(&lab, Tracer::command(&lab, &format!("watch {arguments}"))?)?.finish()?;
        trace.has_exit_code(status)?;
        trace.check(
            trace.status_text().contains(words),
            format_args!("it does not say `{words}`"),
        )?;
    }
    first.stop().map(drop)
}
