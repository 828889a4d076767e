//! Writing captures, and reading them back. `scenarios` replays every scenario's.

mod nodes;
mod tcpdump;
pub(crate) mod wireshark;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Attachment, DEADLINE, Lab, Role};
use viptrace_tests::scenario;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, fetch, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    let own = [
        case!(a_file_is_private_and_is_not_overwritten),
        case!(a_pipe_is_read_as_it_is_written),
        case!(payload_is_kept_only_if_asked_for),
        case!(only_dns_is_kept_of_port_53),
        case!(a_replay_shows_what_was_shown_live),
        case!(filters_mean_what_they_do_live),
        case!(wiresharks_tools_keep_it_whole),
        case!(a_kill_loses_no_more_than_a_second),
        case!(a_full_disk_ends_the_trace),
        case!(each_rotated_file_is_whole),
        case!(stop_on_finding),
    ];
    own.into_iter()
        .chain(nodes::tests())
        .chain(tcpdump::tests())
        .chain(wireshark::tests())
        .collect()
}

fn a_file_is_private_and_is_not_overwritten() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let (old, new) = (folder.path("old"), folder.path("new"));
    fs::write(&old, "precious")?;
    let run = |arguments: String| Tracer::spawn(&lab, Tracer::command(&lab, &arguments)?)?.finish();
    let refused = run(format!("--all {}", folder.write("old")))?;
    refused.has_exit_code(1)?;
    refused.check(refused.screen().contains("--force"), "it does not say what to do")?;
    run(format!("-i nosuch {} --force", folder.write("old")))?.has_exit_code(2)?;
    ensure!(fs::read(&old)? == b"precious", "a trace that did not start has harmed the file");

    trace(&lab, &format!("{{shop}} {} --force", folder.write("old")), fetch)?;
    trace(&lab, &format!("{{shop}} {}", folder.write("new")), fetch)?;
    for path in [old, new] {
        let mode = fs::metadata(&path)?.permissions().mode() & 0o777;
        ensure!(mode == 0o600, "{} has mode {mode:o}", path.display());
    }
    Ok(())
}

fn a_pipe_is_read_as_it_is_written() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let mut command = Tracer::command(&lab, "{shop} -w - -o json")?;
    let mut child = lab.node().enter(|| Ok(command.spawn()?))?;
    let mut read = Command::new(Tracer::binary()?);
    read.args(["read", "-", "-o", "json"]).stdin(child.stdout.take().context("no pipe")?);
    let writer = Tracer::adopt(child, lab.family);
    let mut reader =
        Tracer::adopt(read.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?, lab.family);
    reader.wait_for(&json!({"type": "ready"}))?;
    fetch(&lab)?;
    reader.wait_for(&json!({"step": "dnat", "dst": "{api}"}))?;
    let live = writer.signal(Signal::SIGINT)?;
    live.check(live.status_text().contains(r#""step":"dnat""#), "no results on standard error")?;
    reader.finish()?.check_complete()
}

fn payload_is_kept_only_if_asked_for() -> Result<()> {
    const SECRET: &[u8] = b"a password, which is no header";
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let tracers = [("headers", ""), ("all", "--snaplen 2000")]
        .map(|(name, more)| folder.record(&lab, Role::Node, name, &format!("{{shop}} {more}")));
    lab.client().datagrams("{shop}:7")?.send(&[SECRET, &[0; 1000], b"the end"].concat())?;
    tracers.into_iter().try_for_each(|tracer| tracer?.stop().map(drop))?;
    let holds = |name, text: &[u8]| -> Result<bool> {
        Ok(fs::read(folder.path(name))?.windows(text.len()).any(|bytes| bytes == text))
    };
    ensure!(!holds("headers.pcapng", &SECRET[..8])?, "payload was kept");
    ensure!(holds("all.pcapng", SECRET)? && holds("all.pcapng", b"the end")?, "payload is missing");
    Ok(())
}

fn only_dns_is_kept_of_port_53() -> Result<()> {
    const SECRET: &[u8] = b"Authorization: Bearer a-token";
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let tracer = folder.record(&lab, Role::Node, "dns", "{api}:53")?;
    lab.client().resolve("{api}:53", 1)?;
    lab.client().datagrams("{api}:53")?.send(SECRET)?;
    let live = tracer.stop()?;
    live.has(json!({"step": "ingress", "dns": {"rcode": "NOERROR"}}))?;
    live.has(json!({"type": "summary", "flows": 2}))?;
    let bytes = fs::read(folder.path("dns.pcapng"))?;
    ensure!(!bytes.windows(8).any(|it| SECRET.windows(8).any(|part| part == it)), "it was kept");
    folder.replays_as("dns.pcapng", &live)
}

fn a_replay_shows_what_was_shown_live() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let tracer = folder.record(&lab, Role::Node, "few", "{shop} --count 2")?;
    fetch(&lab)?;
    folder.replays_as("few.pcapng", &tracer.finish()?)?;
    folder.read("few.pcapng --count 1")?.has(json!({"type": "summary", "packets": 1}))?;
    folder.read("few.pcapng --all")?.has(json!({"step": "ingress", "packet": 3})).map(drop)
}

fn filters_mean_what_they_do_live() -> Result<()> {
    const FILTERS: [&str; 6] = [
        "{shop}",
        "{api}:53",
        "--dst {outsider}",
        "--interface ens5",
        "--src {client} --proto udp",
        "{node}",
    ];
    let lab = lab(Lab::with_outsider)?;
    let folder = Folder::new(&lab)?;
    let all = folder.record(&lab, Role::Node, "all", "--all")?;
    let tracers = FILTERS.map(|filter| Tracer::start(&lab, filter));
    fetch(&lab)?;
    lab.client().resolve("{resolver}:53", 1)?;
    lab.client().fetch("{outsider}:8443")?;
    lab.client().echo("{shop}:7", 4000)?;
    let live = tracers.into_iter().map(|tracer| tracer?.stop()).collect::<Result<Vec<_>>>()?;
    all.stop()?;
    // Two tracers can see two processors' packets in different orders.
    let paths = |trace: &Trace| {
        let fields = ["step", "interface", "src", "sport", "dst", "dport", "length"];
        let mut paths: Vec<_> =
            trace.events().iter().map(|event| fields.map(|it| event[it].to_string())).collect();
        paths.sort();
        paths.dedup();
        paths
    };
    FILTERS.iter().zip(live).try_for_each(|(filter, live)| {
        let replay = folder.read(&format!("all.pcapng {filter}"))?;
        let (wanted, got) = (paths(&live), paths(&replay));
        let odd: Vec<_> = wanted
            .iter()
            .chain(&got)
            .filter(|it| !(wanted.contains(it) && got.contains(it)))
            .collect();
        replay.check(
            !wanted.is_empty() && odd.is_empty(),
            format_args!("{filter} differs in {odd:?} from\n{live}"),
        )
    })
}

fn wiresharks_tools_keep_it_whole() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let folder = Folder::new(&lab)?;
    let mut tracer = folder.record(&lab, Role::Node, "a", "{shop}")?;
    fetch(&lab)?;
    // Its interface becomes an interface in the middle of the file.
    lab.add_pod(Role::Spare, Attachment::Bridged)?;
    lab.settle()?;
    tracer.read_until(Duration::from_millis(300), |_| false);
    lab.from(Role::Spare).fetch("{shop}:443")?;
    let live = tracer.stop()?;
    let frames = folder.dissect("a.pcapng")?;
    for frame in [
        "vethclient\tingress vethclient ",
        "vethapi\tegress vethapi, after dnat ",
        "ingress vethspare",
    ] {
        ensure!(frames.contains(frame), "no frame has {frame:?}:\n{frames}");
    }
    folder.run("tcpdump -r a.pcapng -n ip")?;
    for command in [
        "editcap a.pcapng b.pcapng",
        "editcap --capture-comment look a.pcapng b.pcapng",
        "mergecap -w b.pcapng a.pcapng",
        "mergecap -w b.pcapng a.pcapng a.pcapng",
        "mergecap -a -w b.pcapng a.pcapng a.pcapng",
        "tshark -n -r a.pcapng -w b.pcapng",
    ] {
        folder.run(command)?;
        folder.replays_as("b.pcapng", &live).context(command)?;
    }
    for (command, cause) in [
        ("editcap -F pcap a.pcapng b.pcapng", "saved as pcap"),
        ("editcap -s 60 a.pcapng b.pcapng", "shortened"),
        ("tshark -n -r a.pcapng -Y tcp -w b.pcapng", "display filter"),
    ] {
        folder.run(command)?;
        let refusal = folder.read("b.pcapng")?;
        refusal.has_exit_code(1)?;
        refusal.check(
            refusal.screen().contains(cause),
            format_args!("after {command}, wanted {cause}"),
        )?;
    }
    Ok(())
}

fn is_cut_short(folder: &Folder, name: &str) -> Result<Trace> {
    let replay = folder.read(name)?;
    replay.has_exit_code(0)?;
    replay.check(replay.status_text().contains("cut short"), "it does not say so")?;
    replay.has(json!({"type": "summary", "ending": "cut-short"}))?;
    Ok(replay)
}

fn a_kill_loses_no_more_than_a_second() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let mut tracer = folder.record(&lab, Role::Node, "killed", "{shop}")?;
    fetch(&lab)?;
    tracer.wait_for(&json!({"flags": "FIN"}))?;
    tracer.read_until(Duration::from_secs(1), |_| false);
    let live = tracer.signal(Signal::SIGKILL)?;
    let replay = is_cut_short(&folder, "killed.pcapng")?;
    replay.check(replay.events() == live.events(), format_args!("live, it was\n{live}"))
}

fn a_full_disk_ends_the_trace() -> Result<()> {
    const SCRIPT: &str = r#"mkdir disk && mount -t tmpfs -o size=64k none disk && "$0" "$@"
        status=$?; cp disk/full.pcapng .; exit $status"#;
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-c", SCRIPT])
        .arg(Tracer::binary()?)
        .current_dir(folder.path(""));
    command.args("--all -w disk/full.pcapng -o json --duration 60s".split(' '));
    command.stdin(File::open("/dev/null")?).stdout(Stdio::piped()).stderr(Stdio::piped());
    let tracer = Tracer::spawn(&lab, command)?.ready()?;
    (0..30).try_for_each(|_| fetch(&lab))?;
    let live = tracer.finish()?;
    live.has_exit_code(1)?;
    live.has(json!({"type": "summary"}))?;
    live.check(live.status_text().contains("No space left"), "it does not name the cause")?;
    is_cut_short(&folder, "full.pcapng")?.has(json!({"step": "dnat"})).map(drop)
}

fn each_rotated_file_is_whole() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let every =
        folder.record(&lab, Role::Node, "every", "{shop} --max-size 40k --max-files 1000")?;
    let last = folder.record(&lab, Role::Node, "last", "{shop} --max-size 40k --max-files 3")?;
    let mut connection = lab.client().connect("{shop}:443")?;
    (0..200).try_for_each(|_| connection.exchange(10))?;
    connection.close()?;
    let (live, _) = (every.stop()?, last.stop()?);
    let mut names = Vec::new();
    for entry in fs::read_dir(folder.path(""))? {
        let entry = entry?;
        let (name, file) = (entry.file_name().display().to_string(), entry.metadata()?);
        ensure!(
            file.len() <= 40_000 && file.permissions().mode() & 0o777 == 0o600,
            "{name}: {file:?}"
        );
        names.push(name);
    }
    let (every, last): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| name.starts_with("every"));
    ensure!(every.len() > 3 && last.len() == 3, "it kept {every:?} and {last:?}");
    folder.replays_as(&every.join(" "), &live)?;
    let middle = folder.read("every.2.pcapng")?;
    middle.has(json!({"step": "egress", "dst": "{api}", "interface": "caliapi"}))?;
    middle.has(json!({"type": "summary", "ending": "continued", "lost": 0}))?;
    let gapped = folder.read("every.1.pcapng every.3.pcapng")?;
    gapped.has(json!({"type": "lost", "cause": "capture"})).map(drop)
}

fn stop_on_finding() -> Result<()> {
    let fault = scenario::named("same_node_reply").context("no such scenario")?;
    let lab = fault.lab()?;
    let folder = Folder::new(&lab)?;
    let mut tracer = folder.record(&lab, Role::Node, "fault", "{shop} --stop-on-finding")?;
    fault.provoke(&lab)?;
    let stopped = tracer.saw_within(DEADLINE, &json!({"type": "summary"}));
    ensure!(stopped, "it did not stop");
    let live = tracer.finish()?;
    fault.judge(&live)?;
    folder.replays_as("fault.pcapng", &live)
}
