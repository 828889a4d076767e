//! For those who look into the kernel: `--stack`, `--probe` and `--btf`.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Lab, Role};
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, fetch, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(a_drop_has_its_stack).also(&[Environment::Linux5_10]),
        case!(functions_become_steps)
            .needs(&[Need::Kprobes, Need::ModuleBtf])
            .also(&[Environment::Linux6_1]),
        case!(a_useless_pattern_is_refused),
        case!(types_come_from_a_file).also(Environment::NEWEST_GUEST),
    ]
}

fn a_drop_has_its_stack() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p udp --dport 5514 -j DROP")?;
    let folder = Folder::new(&lab)?;
    let (with, without) =
        (folder.record(&lab, Role::Node, "a", "{shop} --stack")?, Tracer::start(&lab, "{shop}")?);
    lab.client().datagrams("{shop}:514")?.send(b"never arrives")?;

    let live = with.stop()?;
    live.has(json!({"step": "drop", "stack": ["nf_hook_slow*", "net_rx_action"]}))?;
    live.check(!live.screen().contains("ffffffff"), "a kernel address shows")?;
    folder.replays_as("a.pcapng", &live)?;
    without.stop()?.has(json!({"step": "drop", "stack": null})).map(drop)
}

fn functions_become_steps() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let tracer = folder.record(
        &lab,
        Role::Node,
        "a",
        "{shop}:443 --probe ip_forward,nf_nat_inet*,ip_output",
    )?;
    fetch(&lab)?;
    lab.client().echo("{api}:7007", 10)?;

    let live = tracer.stop()?;
    let function = |name| json!({"step": "function", "function": name, "flags": "SYN"});
    live.has_path(&[
        json!({"step": "ingress", "flags": "SYN"}),
        function("nf_nat_inet_fn"),
        json!({"step": "dnat", "flags": "SYN", "rule": {"chain": "KUBE-SEP-*"}}),
        function("ip_forward"),
        function("ip_output"),
        json!({"step": "egress", "dst": "{api}", "flags": "SYN"}),
    ])?;
    live.has_only(json!({"proto": "tcp"}))?;
    live.has_no_alarm()?;
    folder.replays_as("a.pcapng", &live)
}

fn a_useless_pattern_is_refused() -> Result<()> {
    let lab = lab(Lab::routed)?;
    for (pattern, words) in [("*", "the limit is 256"), ("schedule", "takes an sk_buff")] {
        let command = Tracer::command(&lab, &format!("--all --probe {pattern}"))?;
        let refusal = Tracer::spawn(&lab, command)?.finish()?;
        refusal.has_exit_code(2)?;
        refusal.check(
            refusal.status_text().contains(words),
            format_args!("it does not say `{words}`"),
        )?;
    }
    Ok(())
}

fn types_come_from_a_file() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    fs::write(folder.path("types"), fs::read("/sys/kernel/btf/vmlinux")?)?;
    fs::write(folder.path("other"), "no types")?;
    lab.cover("/sys/kernel/btf", "tmpfs")?;
    let arguments = |file| format!("{{shop}} --btf {}", folder.path(file).display());

    trace(&lab, &arguments("types"), fetch)?.has(json!({"step": "dnat", "dst": "{api}"}))?;
    let mut check = Command::new(Tracer::binary()?);
    check.args(["check", "--btf"]).arg(folder.path("types"));
    let checked = lab.node().enter(|| Ok(check.output()?))?;
    let said = String::from_utf8([checked.stdout, checked.stderr].concat())?;
    ensure!(checked.status.success() && !said.contains("no usable BTF"), "check says: {said}");
    let refusal = Tracer::spawn(&lab, Tracer::command(&lab, &arguments("other"))?)?.finish()?;
    refusal.has_exit_code(1)?;
    refusal.check(refusal.status_text().contains("neither BTF nor"), "it does not name the cause")
}
