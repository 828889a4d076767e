//! Machines as they are: stalled pipes, full disks, few descriptors and odd names.

use std::fs;
use std::io::{self, BufRead, BufReader, PipeReader};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{DEADLINE, Lab};
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, fetch, lab, trace};

/// Their steps are many times what a pipe holds.
const EXCHANGES: usize = 1500;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Signal,
    Duration,
}

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(a_stalled_screen_holds_up_no_end, Stop::Signal),
        case!(a_stalled_screen_holds_up_no_end, Stop::Duration),
        case!(a_stalled_screen_holds_up_no_capture),
        case!(a_full_disk_leaves_a_rotation_readable),
        case!(a_file_has_one_writer),
        case!(a_links_name_need_not_be_text),
        case!(few_descriptors_leave_no_link_out),
        case!(a_rules_comment_stays_text_in_json),
        case!(the_kernel_logs_no_warning)
            .needs(&[Need::WholeMachine])
            .also(Environment::EVERY_GUEST),
    ]
}

/// A trace whose two streams share a pipe, which nobody reads once it is ready.
struct Stalled {
    child: Child,
    _pipe: BufReader<PipeReader>,
}

impl Stalled {
    fn with_traffic(lab: &Lab, arguments: &str) -> Result<Self> {
        let (reader, writer) = io::pipe()?;
        let mut command = Tracer::command(lab, &format!("{{shop}} -o json {arguments}"))?;
        command.stdout(writer.try_clone()?).stderr(writer);
        let child = lab.node().enter(move || Ok(command.spawn()?))?;
        let mut pipe = BufReader::new(reader);
        let is_ready = (&mut pipe)
            .lines()
            .map_while(Result::ok)
            .any(|line| line.contains(r#""type":"ready""#));
        let stalled = Self { child, _pipe: pipe };
        ensure!(is_ready, "viptrace never became ready");

        let mut connection = lab.client().connect("{shop}:443")?;
        (0..EXCHANGES).try_for_each(|_| connection.exchange(10))?;
        connection.close()?;
        Ok(stalled)
    }

    fn end(mut self, stop: Stop) -> Result<()> {
        if stop == Stop::Signal {
            kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM)?;
        }
        let start = Instant::now();
        while start.elapsed() < DEADLINE {
            if self.child.try_wait()?.is_some() {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(100));
        }
        bail!("viptrace did not end")
    }
}

impl Drop for Stalled {
    fn drop(&mut self) {
        // Both do nothing to a child that was already waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn a_stalled_screen_holds_up_no_end(stop: Stop) -> Result<()> {
    let arguments = if stop == Stop::Duration { "--duration 4s" } else { "" };
    Stalled::with_traffic(&lab(Lab::routed)?, arguments)?.end(stop)
}

fn a_stalled_screen_holds_up_no_capture() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    Stalled::with_traffic(&lab, &folder.write("a.pcapng"))?.end(Stop::Signal)?;

    let replay = folder.read("a.pcapng -q")?;
    let packets =
        replay.has(json!({"type": "summary", "lost": 0, "ending": "finished"}))?["packets"]
            .as_u64();
    replay.check(packets >= Some(2 * EXCHANGES as u64), "packets are missing")
}

/// viptrace, after a line of shell.
fn after(script: &str, lab: &Lab, folder: &Folder, arguments: &str) -> Result<Tracer> {
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-c", script])
        .arg(Tracer::binary()?)
        .current_dir(folder.path(""));
    command.args(lab.family.expand(arguments).split(' ')).args([
        "-o",
        "json",
        "--duration",
        "120s",
    ]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Tracer::spawn(lab, command)?.ready()
}

fn a_full_disk_leaves_a_rotation_readable() -> Result<()> {
    const SCRIPT: &str = r#"mkdir disk && mount -t tmpfs -o size=80k none disk && "$0" "$@"
        status=$?; cp disk/* .; exit $status"#;
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let tracer = after(SCRIPT, &lab, &folder, "{shop} -w disk/web.pcapng --max-size 40k")?;
    (0..60).try_for_each(|_| fetch(&lab))?;
    tracer.finish()?.has_exit_code(1)?;

    let mut names = Vec::new();
    for entry in fs::read_dir(folder.path(""))? {
        let (entry, is_capture) = (entry?, |name: &String| name.ends_with(".pcapng"));
        if let Some(name) = entry.file_name().into_string().ok().filter(is_capture) {
            ensure!(entry.metadata()?.len() > 0, "{name} is empty");
            names.push(name);
        }
    }
    ensure!(names.len() >= 2, "it did not rotate: {names:?}");
    let replay = folder.read(&names.join(" "))?;
    replay.has_exit_code(0)?;
    replay.has(json!({"step": "dnat"})).map(drop)
}

fn a_file_has_one_writer() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let arguments = format!("{{shop}} {} --force", folder.write("a.pcapng"));
    let live = trace(&lab, &arguments, |lab| {
        fetch(lab)?;
        let second = Tracer::spawn(lab, Tracer::command(lab, &arguments)?)?.finish()?;
        second.has_exit_code(1)?;
        second.check(second.status_text().contains("another"), "it does not name the cause")?;
        fetch(lab)
    })?;
    folder.replays_as("a.pcapng", &live)
}

fn a_links_name_need_not_be_text() -> Result<()> {
    const RENAME: &str = r#"name=$(printf 'cali\377'); ip link set caliapi down && ip link set caliapi name "$name" &&
        ip link set "$name" up && echo 1 > "/proc/sys/net/ipv4/conf/$name/proxy_arp" && ip route add "$0" dev "$name""#;
    let lab = lab(Lab::routed)?;
    let mut rename = Command::new("sh");
    rename.args(["-c", RENAME, &lab.family.expand("{api}")]);
    ensure!(lab.node().enter(|| Ok(rename.status()?))?.success(), "cannot rename the interface");

    let trace = trace(&lab, "{shop}", |lab| lab.patient_client().fetch("{shop}:443"))?;
    trace.has(json!({"step": "egress", "dst": "{api}", "interface": "cali?"}))?;
    trace.has(json!({"step": "ingress", "src": "{api}", "interface": "cali?"})).map(drop)
}

fn few_descriptors_leave_no_link_out() -> Result<()> {
    // The two real pods come last.
    let lab = lab(|lab| lab.add_idle_pods(0..250).and_then(|()| lab.routed()))?;
    let folder = Folder::new(&lab)?;
    let tracer = after(r#"ulimit -n 256 && exec "$0" "$@""#, &lab, &folder, "{shop}")?;
    fetch(&lab)?;

    let trace = tracer.stop()?;
    trace.check(!trace.status_text().contains("No such file"), "it names a wrong cause")?;
    trace.has_path(&[
        json!({"step": "ingress", "interface": "caliclient"}),
        json!({"step": "egress", "interface": "caliapi"}),
        json!({"step": "ingress", "interface": "caliapi"}),
        json!({"step": "egress", "interface": "caliclient"}),
    ])?;
    trace.has_no_alarm()
}

fn a_rules_comment_stays_text_in_json() -> Result<()> {
    const COMMENT: &str = "a\u{9b}2J\u{202e}z";
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", &format!("-I FORWARD -p udp -m comment --comment {COMMENT} -j DROP"))?;
    let trace = trace(&lab, "{shop}", |lab| {
        Ok(lab.client().datagrams("{shop}:514")?.send(b"x").map(drop)?)
    })?;

    let step = trace.has(json!({"step": "rule"}))?;
    trace.check(
        !trace.screen().contains(['\u{9b}', '\u{202e}']),
        "a control character is not escaped",
    )?;
    let comment = step["rule"]["comment"].as_str().context("the rule has no comment")?;
    trace.check(comment == COMMENT, "the comment has changed")
}

/// A `WARN` taints a node's kernel, and with `panic_on_warn` ends it. The log has the earlier tests' traces too.
fn the_kernel_logs_no_warning() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    trace(&lab, "{shop}", fetch)?.has_no_alarm()?;
    let log = lab.node().run("dmesg --level=emerg,alert,crit,err,warn")?;
    let own: Vec<_> = log.lines().filter(|line| line.contains("viptrace")).collect();
    ensure!(own.is_empty(), "the kernel warned of viptrace: {own:?}\n{log}");
    Ok(())
}
