//! `why -r`, from what `check -w` wrote.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use anyhow::Result;
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;

use super::{SHOP, blames, has_verdict, works};
use crate::{Test, case, fetch, lab};

const NOBODY: u32 = 65534;

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(a_call_is_followed_from_node_to_node),
        case!(a_gateway_that_nothing_vouches_for_is_unknown),
        case!(a_large_nodes_snapshot_is_whole),
        case!(an_anonymized_snapshot_gives_the_same_answer),
        case!(the_wrong_file_is_refused_with_the_next_command),
    ]
}

/// As a user who is not root, and in an empty namespace.
fn ask(lab: &Lab, folder: &Folder, arguments: &str) -> Result<Trace> {
    fs::set_permissions(folder.path(""), Permissions::from_mode(0o755))?;
    for file in fs::read_dir(folder.path(""))? {
        fs::set_permissions(file?.path(), Permissions::from_mode(0o644))?;
    }
    let binary = File::open(Tracer::binary()?)?;
    let program = format!("/proc/self/fd/{}", binary.as_raw_fd()).into();
    let mut command =
        Tracer::plain_command(program, lab.family, &format!("why {arguments} -o json"));
    command.current_dir(folder.path("")).uid(NOBODY).gid(NOBODY);
    Tracer::spawn_on(lab, Role::Spare, command)?.finish()
}

fn both(lab: &Lab, folder: &Folder, question: &str) -> Result<Trace> {
    folder.snapshot(lab, Role::Node, "near")?;
    folder.snapshot(lab, Role::Peer, "far")?;
    ask(lab, folder, &format!("{question} -r far.pcapng -r near.pcapng"))
}

fn a_call_is_followed_from_node_to_node() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    let folder = Folder::new(&lab)?;
    let healthy = both(&lab, &folder, SHOP)?;
    has_verdict(&healthy, "reachable", "predicted")?;
    healthy.has_path(&[
        json!({"node": "near", "step": "encap", "peer": "{peer}"}),
        json!({"node": "far", "step": "deliver", "dst": "{far}"}),
        json!({"node": "near", "step": "undo-dnat"}),
    ])?;

    lab.host(Role::Peer).sysctl("ipv4/conf/flannel.7/forwarding=0")?;
    let trace = both(&lab, &folder, SHOP)?;
    blames(&trace, "forwarding-disabled")?;
    has_verdict(&ask(&lab, &folder, &format!("{SHOP} -r near.pcapng"))?, "leaves", "predicted")?;
    trace.check(!works(&lab, Role::Client, "{shop}:443")?, "a real call works")?;
    let finding = trace.has(json!({"culprit": {"node": "far"}, "remedy": {"node": "far"}}))?;
    lab.paste_on(Role::Peer, &finding["remedy"])?;
    fetch(&lab)
}

fn a_gateway_that_nothing_vouches_for_is_unknown() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    let folder = Folder::new(&lab)?;
    lab.node()
        .ip("route add default via {vacant} table 70\nrule add pref 700 to {peer} lookup 70")?;
    let trace = both(&lab, &folder, SHOP)?;
    has_verdict(&trace, "unknown", "predicted")?;
    trace.has(json!({"type": "verdict", "message": "*gateway {vacant}*"}))?;

    lab.node().ip("route replace default via {router} table 70")?;
    fetch(&lab)?;
    has_verdict(&both(&lab, &folder, SHOP)?, "reachable", "predicted")
}

/// It is larger than any trace's, and has the pods and rules that a trace's leaves out.
fn a_large_nodes_snapshot_is_whole() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.add_whole_pods(0..40)?;
    lab.add_idle_services(3000)?;
    let folder = Folder::new(&lab)?;
    folder.snapshot(&lab, Role::Node, "node")?;
    has_verdict(
        &ask(&lab, &folder, "100.72.6.39 {shop}:443 -r node.pcapng")?,
        "reachable",
        "predicted",
    )?;
    let trace = ask(&lab, &folder, "100.72.6.17 svc/bulk/svc-2999 -r node.pcapng")?;
    let paths = trace.has(json!({"type": "verdict", "verdict": "leaves"}))?["predicted"].as_array();
    trace.check(paths.is_some_and(|it| it.len() == 3), "wanted a path for each of three backends")
}

fn an_anonymized_snapshot_gives_the_same_answer() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.iptables("filter", "-I FORWARD -d {api} -p tcp -j DROP")?;
    let folder = Folder::new(&lab)?;
    let called = super::why(&lab, &format!("{SHOP} --call {}", folder.write("called.pcapng")))?;
    has_verdict(&called, "blocked", "observed")?;
    folder.run(&format!(
        "{} anonymize called.pcapng -w shared.pcapng",
        Tracer::binary()?.display()
    ))?;
    let bytes = String::from_utf8_lossy(&fs::read(folder.path("shared.pcapng"))?).into_owned();
    let leaks =
        ["{client}", "{shop}", "{api}", "retail"].map(|it| bytes.contains(&Family::V4.expand(it)));
    called.check(
        leaks == [false; 4] && bytes.contains("own-call"),
        format_args!("the copy leaks {leaks:?}, or lacks the calls"),
    )?;

    let replay = folder.read("shared.pcapng")?;
    let seen = replay.has(json!({"code": "rule-drop", "service": {"address": "*:443"}}))?;
    let [client, service] =
        ["client", "service"].map(|end| seen[end]["address"].as_str().unwrap_or_default());
    let trace = ask(&lab, &folder, &format!("{client} {service} -r shared.pcapng"))?;
    has_verdict(&trace, "blocked", "predicted")?;
    trace.has(json!({"code": "rule-drop", "culprit": {"kind": "rule"}})).map(drop)
}

fn the_wrong_file_is_refused_with_the_next_command() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    let folder = Folder::new(&lab)?;
    folder.snapshot(&lab, Role::Peer, "far")?;
    folder.record(&lab, Role::Node, "trace", "{shop}")?.stop()?;
    fs::write(folder.path("notes.txt"), "no capture\n")?;
    for (arguments, status, advice) in [
        (
            "{client} {shop}:443 -r far.pcapng",
            2,
            "is on another node, and not on far. Run `kubectl viptrace why {client} {shop}:443`",
        ),
        ("{outsider} {node}:31443 -r far.pcapng", 2, "`viptrace check -w FILE`"),
        (
            "{client} {shop}:443 -r trace.pcapng",
            2,
            "has no whole snapshot. Take one on the node with `viptrace check -w FILE`",
        ),
        ("{client} {shop}:443 -r notes.txt", 1, "cannot read notes.txt"),
        ("{client} {shop}:443 -r absent.pcapng", 1, "cannot read absent.pcapng"),
        ("{far} {far}:8443 -r far.pcapng -w far.pcapng --force", 2, "is also an input"),
        ("{far} {far}:8443 -r far.pcapng --call", 2, "cannot be used with"),
        ("{client} {shop}:443", 1, "give it with -r"),
    ] {
        let trace = ask(&lab, &folder, arguments)?;
        trace.has_exit_code(status)?;
        trace.check(
            trace.status_text().contains(&lab.family.expand(advice)),
            format_args!("wanted `{advice}`"),
        )?;
    }
    has_verdict(
        &ask(&lab, &folder, "{far} {far}:8443 -r far.pcapng -r far.pcapng")?,
        "reachable",
        "predicted",
    )
}
