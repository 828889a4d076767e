//! Overload and scale: nothing is lost in silence, memory stays capped, and a busy node is followed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::process::Child;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use nix::pty::openpty;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Attachment, DEADLINE, Lab, Role};
use viptrace_tests::programs::Programs;
use viptrace_tests::proxy::Rules;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Load;
use viptrace_tests::usage::Process;

use crate::{Test, case, lab};

/// More packets than the ring buffer and the queues behind it hold.
const FLOOD: usize = 60_000;
const MEMORY_CAP: u64 = 128 << 20;
const FIREWALL: &str = "-I FORWARD -p udp --dport 5514 -j DROP";

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(a_stalled_pipe),
        Test::new("load::a_syn_flood", || a_syn_flood("{visitor}")),
        Test::new("load::a_syn_flood_that_a_pod_resets", || a_syn_flood("{client}")),
        case!(a_stall_under_light_traffic),
        case!(a_stall_beside_a_capture),
        case!(a_slow_reader_gets_everything),
        case!(a_backlog_does_not_lengthen_the_trace),
        case!(the_status_line),
        case!(many_pods_come_and_go),
        case!(a_large_node_is_left_clean),
        case!(a_full_flow_table_is_counted),
        case!(rules_are_rewritten),
    ]
}

/// A JSON trace that is ready, and whose output nobody reads yet.
fn start_stalled(lab: &Lab, arguments: &str) -> Result<(Child, Process)> {
    let mut command = Tracer::command(lab, &format!("{{shop}} -o json {arguments}"))?;
    let mut child = lab.node().enter(|| Ok(command.spawn()?))?;
    let mut greeting = String::new();
    BufReader::new(child.stderr.as_mut().context("no pipe")?).read_line(&mut greeting)?;
    ensure!(greeting.starts_with("Tracing"), "viptrace said: {greeting}");
    let process = Process(Pid::from_raw(child.id().cast_signed()));
    Ok((child, process))
}

/// Reads a stalled trace up to the firewall's finding and ends it. It has to account for every event.
fn resume(child: Child, lab: &Lab, process: Process, packets: usize) -> Result<Trace> {
    let mut tracer = Tracer::adopt(child, lab.family);
    // The ring buffer has been read to its end once the last packet's finding is out.
    let is_judged = |trace: &Trace| trace.records().any(|it| it["code"] == "rule-drop");
    let start = Instant::now();
    while !tracer.read_until(Duration::ZERO, is_judged) && start.elapsed() < DEADLINE {
        thread::sleep(Duration::from_millis(250));
    }
    let memory = process.peak_memory()?.total();
    let trace = tracer.signal(Signal::SIGINT)?;
    trace.has_exit_code(0)?;
    trace.check(memory < MEMORY_CAP, format_args!("it took {memory} bytes"))?;

    let summary = trace.has(json!({"type": "summary"}))?;
    let count = |record: &Value, name: &str| record[name].as_u64().unwrap_or(0);
    let [offered, delivered, lost] = ["offered", "delivered", "lost"].map(|it| count(summary, it));
    let notices = trace.matching(&json!({"type": "lost", "cause": "ring-buffer"}));
    let announced: u64 = notices.iter().map(|notice| count(notice, "count")).sum();
    trace.check(lost > 0, "the load did not overwhelm it")?;
    trace.check(delivered + lost == offered && announced == lost, "the counts do not add up")?;
    // Each packet comes in by one interface and leaves by another.
    trace.check(offered >= 2 * packets as u64, "fewer events are counted than there were")?;
    trace.has(json!({"step": "drop", "dport": 5514}))?;
    trace.has(json!({"code": "rule-drop"}))?;
    // A forged sender really does leave the server's SYN-ACK unanswered, and that is seen being repeated.
    let forged = trace.matching(&json!({"code": "no-reply", "message": "*{visitor}*"}));
    let is_true = |alarm: &&Value| alarm["code"] == "rule-drop" || forged.contains(alarm);
    let invented = !trace.alarms().iter().all(is_true);
    trace.check(!invented, "a gap became a finding")?;
    Ok(trace)
}

fn hit_the_firewall(lab: &Lab) -> Result<()> {
    Ok(lab.client().datagrams("{shop}:514")?.send(b"dropped").map(drop)?)
}

fn a_stalled_pipe() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.iptables("filter", FIREWALL)?;
    let load = Load::new(&lab)?;
    let (child, process) = start_stalled(&lab, "")?;
    load.packets(FLOOD, 100_000.0)?;
    let when_full = process.peak_memory()?.total();
    load.packets(3 * FLOOD, f64::INFINITY)?;
    let growth = process.peak_memory()?.total().saturating_sub(when_full);
    lab.client().port(21000).fetch("{shop}:443")?;
    hit_the_firewall(&lab)?;
    let trace = resume(child, &lab, process, 4 * FLOOD)?;
    trace.check(growth < 6 << 20, format_args!("it grew by {growth} bytes while stalled"))?;
    trace.has(json!({"step": "ingress", "flags": "SYN", "sport": 21000})).map(drop)
}

fn a_syn_flood(source: &str) -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.iptables("filter", FIREWALL)?;
    let load = Load::new(&lab)?;
    let (child, process) = start_stalled(&lab, "")?;
    let ports = 10_000..35_000;
    load.syn_flood(source, ports.clone())?;
    hit_the_firewall(&lab)?;
    resume(child, &lab, process, ports.len()).map(drop)
}

/// The events come a few at a time, and are more than the ring buffer holds. The queue behind it takes the rest.
fn a_stall_under_light_traffic() -> Result<()> {
    const PACKETS: usize = 15_000;
    let lab = lab(Lab::kubenet)?;
    let load = Load::new(&lab)?;
    let (child, process) = start_stalled(&lab, "")?;
    load.packets(PACKETS, 3000.0)?;
    kill(process.0, Signal::SIGINT)?;
    let trace = Tracer::adopt(child, lab.family).finish()?;
    trace.has(json!({"type": "summary", "packets": PACKETS, "lost": 0})).map(drop)
}

fn a_stall_beside_a_capture() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let (load, folder) = (Load::new(&lab)?, Folder::new(&lab)?);
    let (child, process) = start_stalled(&lab, &folder.write("trace"))?;
    load.packets(3000, 1000.0)?;
    kill(process.0, Signal::SIGINT)?;
    Tracer::adopt(child, lab.family).finish()?.check_complete()
}

/// A signal gives up on output that nobody reads, but not on a reader that only takes its time.
fn a_slow_reader_gets_everything() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let load = Load::new(&lab)?;
    let (mut child, process) = start_stalled(&lab, "")?;
    // The packets linger, and so all become output at the same moment.
    load.packets(2000, f64::INFINITY)?;
    kill(process.0, Signal::SIGINT)?;
    let pipe = child.stdout.as_mut().context("no pipe")?;
    for _ in 0..12 {
        pipe.read_exact(&mut vec![0; 64 << 10])?;
        thread::sleep(Duration::from_secs(1));
    }
    let trace = Tracer::adopt(child, lab.family).finish()?;
    trace.has_exit_code(0)?;
    trace.has(json!({"type": "summary", "packets": 2000, "lost": 0})).map(drop)
}

/// Silence is judged by the trace's time, so that has to end when the probes stop, not when the last of
/// their events is read.
fn a_backlog_does_not_lengthen_the_trace() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let (load, folder) = (Load::new(&lab)?, Folder::new(&lab)?);
    let (mut child, process) = start_stalled(&lab, "-w - --quiet")?;
    load.packets(FLOOD, 100_000.0)?;
    kill(process.0, Signal::SIGINT)?;
    let start = Instant::now();
    while process.has_links()? {
        ensure!(start.elapsed() < DEADLINE, "the probes stay attached");
        thread::sleep(Duration::from_millis(20));
    }
    let detached = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
    io::copy(child.stdout.as_mut().context("no pipe")?, &mut File::create(folder.path("trace"))?)?;
    Tracer::adopt(child, lab.family).finish()?.has_exit_code(0)?;
    // The last frame is the end. A loss has the later time at which it was noticed.
    let times = folder.run("tshark -r trace -T fields -e frame.time_epoch")?;
    let end: f64 = times.split_whitespace().last().unwrap_or_default().parse()?;
    ensure!(end <= detached, "the trace claims {:.3} s that no probe saw", end - detached);
    Ok(())
}

fn the_status_line() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.iptables("filter", FIREWALL)?;
    let terminal = openpty(None, None)?;
    let mut command = Tracer::command(&lab, "{shop} -o json")?;
    command.env("TERM", "xterm").stderr(terminal.slave);
    let tracer = Tracer::spawn(&lab, command)?.ready()?;
    let (sender, shown) = mpsc::channel();
    let bytes = BufReader::new(File::from(terminal.master)).bytes();
    thread::spawn(move || bytes.map_while(Result::ok).try_for_each(|byte| sender.send(byte)));
    lab.client().echo("{shop}:7", 20)?;
    hit_the_firewall(&lab)?;

    let (mut screen, start) = (Vec::new(), Instant::now());
    while !screen.ends_with(b"\rpackets 3  flows 2  findings 1  lost 0") {
        let byte = shown.recv_timeout(DEADLINE.saturating_sub(start.elapsed()));
        screen.push(
            byte.with_context(|| format!("it showed {:?}", String::from_utf8_lossy(&screen)))?,
        );
    }
    tracer.stop()?;
    screen.extend(shown.try_iter());
    while !screen.ends_with(b"\r\x1b[K") {
        screen
            .push(shown.recv_timeout(DEADLINE).context("the status line was left on the screen")?);
    }
    Ok(())
}

fn many_pods_come_and_go() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.add_idle_pods(0..100)?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    for port in 21000..21003 {
        lab.add_idle_pods(100..130)?;
        lab.client().port(port).fetch("{shop}:443")?;
        lab.remove_idle_pods(100..130)?;
    }
    lab.add_pod(Role::Spare, Attachment::Routed)?;
    lab.settle()?;
    let seen = json!({"step": "ingress", "interface": "calispare", "flags": "SYN"});
    tracer.call_until_seen(&seen, || lab.from(Role::Spare).fetch("{shop}:443"))?;
    let trace = tracer.stop()?;
    for port in 21000..21003 {
        trace.has(
            json!({"step": "egress", "interface": "caliclient", "flags": "SYN-ACK", "dport": port}),
        )?;
    }
    trace.check(trace.status_text().contains("102 pod interfaces"), "it miscounts the pods")?;
    trace
        .check(!trace.status_text().contains("Cannot see"), "it complains of a pod that is gone")?;
    trace.has_no_alarm()
}

/// A child takes the programs off so many interfaces, and an interface may go while it does.
fn a_large_node_is_left_clean() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.add_idle_pods(0..30)?;
    let tracer = Tracer::start(&lab, "{shop}")?;
    let programs = Programs::of(tracer.process())?;
    tracer.stop()?;
    lab.remove_idle_pods(0..10)?;
    programs.wait_until_gone()
}

fn a_full_flow_table_is_counted() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let load = Load::new(&lab)?;
    for (flows, overflows) in [(2000, false), (60_000, true)] {
        let tracer = Tracer::start(&lab, "{shop} -q")?;
        load.flows(flows, 50_000.0)?;
        let trace = tracer.signal(Signal::SIGINT)?;
        let evicted = &trace.has(json!({"type": "summary"}))?["evicted_tuples"];
        trace
            .check((evicted != 0) == overflows, format!("{flows} flows evict {evicted} tuples"))?;
    }
    Ok(())
}

fn rules_are_rewritten() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.add_pod(Role::Spare, Attachment::Bridged)?;
    lab.settle()?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    let mut lasting = lab.client().connect("{shop}:443")?;
    let backends: [&'static [&str]; 2] = [&["{spare}"], &["{api}"]];
    for (port, backend) in (21000..21008).zip(backends.into_iter().cycle()) {
        lab.sync(Rules::to(backend))?;
        lab.client().port(port).fetch("{shop}:443")?;
        lasting.exchange(64)?;
        let rule = json!({"text": format!("*DNAT*{}:8443", backend[0])});
        tracer
            .wait_for(&json!({"step": "dnat", "sport": port, "dst": backend[0], "rule": rule}))?;
    }
    lasting.close()?;
    tracer.stop()?.has_no_alarm()
}
