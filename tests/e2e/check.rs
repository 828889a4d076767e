//! `viptrace check`: it describes a node, warns of what breaks services, and of nothing else.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Action, Family, Lab, Role};
use viptrace_tests::proxy::{Proxy, Rules};
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Symptom;

use crate::{Test, case, fetch, lab};

const NOBODY: u32 = 65534;
const SKIP_RULES: &str = "bridge/bridge-nf-call-iptables=0 bridge/bridge-nf-call-ip6tables=0";

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(describes_the_node),
        case!(healthy_nodes, Family::V4),
        case!(healthy_nodes, Family::V6),
        case!(broken_settings, Family::V4),
        case!(broken_settings, Family::V6),
        case!(settings_that_only_look_broken),
        case!(notes),
        case!(without_root),
        case!(probes_are_those_of_a_trace).also(&[Environment::Linux6_1]),
        case!(ipvs_mode).needs(&[Need::Ipvs]),
        case!(ipvs_beside_another_namespace).needs(&[Need::Ipvs]).also(Environment::EVERY_GUEST),
    ]
}

fn command(program: &Path, format: &str) -> Command {
    let mut command = Command::new(program);
    command.args(["check", "-o", format]).env("NETCONFPATH", "/dev/null");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(lab: &Lab, command: Command) -> Result<Trace> {
    let trace = Tracer::spawn(lab, command)?.finish()?;
    trace.has_exit_code(0)?;
    Ok(trace)
}

pub(crate) fn check(lab: &Lab) -> Result<Trace> {
    run(lab, command(&Tracer::binary()?, "json"))
}

pub(crate) fn warns_of(trace: &Trace, wanted: &[&str]) -> Result<()> {
    let concerns = trace.has(json!({"type": "check"}))?["concerns"].as_array();
    let warnings = concerns.into_iter().flatten().filter(|it| it["severity"] != "info");
    let codes: Vec<&Value> = warnings.map(|it| &it["code"]).collect();
    trace.check(codes == wanted, format_args!("wanted warnings of {wanted:?}"))
}

/// Whether the client's call to the shop works, without a long wait if it does not.
fn works(lab: &Lab) -> Result<bool> {
    let patience = lab.patience.replace(Duration::from_millis(300));
    let symptom = Symptom::of(fetch(lab));
    lab.patience.set(patience);
    Ok(symptom? == Symptom::Works)
}

fn describes_the_node() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    fetch(&lab)?;
    let configuration = tempfile::tempdir()?;
    let plugins = json!({"plugins": [{"type": "flannel"}, {"type": "port\u{1b}map"}]});
    fs::write(configuration.path().join("10-flannel.conflist"), plugins.to_string())?;
    fs::write(configuration.path().join("99-unused.conf"), r#"{"type": "loopback"}"#)?;
    let check = |format| {
        let mut command = command(&Tracer::binary()?, format);
        command.env("NETCONFPATH", configuration.path());
        run(&lab, command)
    };
    let trace = check("json")?;
    let found = trace.has(json!({
        "cni_plugins": ["flannel"],
        "pods": [{"bridge": "cbr0", "count": 2, "networks": ["{node_pods}"]}],
        "tunnels": [{"interface": "flannel.7", "kind": "vxlan", "vni": 7, "port": 8472, "mtu": 1400}],
        "proxy": {"mode": "iptables", "frontends": 5},
        "rules": [{"backend": "iptables-nft"}],
    }))?;
    trace
        .check(found["conntrack"]["entries"].as_u64() > Some(0), "no conntrack entry is counted")?;
    let text = check("text")?;
    let screen = text.screen();
    let lines = ["flannel, port\\u{1b}map", "2 on the bridge cbr0", "iptables mode", "No setting"];
    text.check(lines.iter().all(|line| screen.contains(line)), format_args!("wanted {lines:?}"))?;
    text.check(screen.lines().all(|line| line.chars().count() <= 100), "a line is too long")
}

fn healthy_nodes(family: Family) -> Result<()> {
    let nodes: [(Proxy, Action, &str); 3] = [
        (Proxy::IptablesLegacy, Lab::kubenet, "iptables"),
        (Proxy::Nftables, Lab::calico_vxlan, "nftables"),
        (Proxy::IptablesNft, Lab::direct, "iptables"),
    ];
    nodes.into_iter().try_for_each(|(proxy, layout, mode)| {
        let trace = check(&Lab::build(family, proxy, layout)?)?;
        trace.has(json!({"proxy": {"mode": mode}}))?;
        warns_of(&trace, &[])
    })
}

fn broken_settings(family: Family) -> Result<()> {
    let faults: [(&str, Action, Action); 4] = [
        ("reply-not-translated", Lab::kubenet, |lab| lab.node().sysctl(SKIP_RULES)),
        ("forwarding-disabled", Lab::routed, |lab| {
            lab.node().sysctl("{ipv}/conf/all/forwarding=0")
        }),
        ("rule-drop", Lab::routed, |lab| lab.iptables("filter", ":FORWARD DROP")),
        ("no-route", Lab::routed, |lab| {
            lab.node().ip("route del {default}")?;
            ensure!(lab.from(Role::Node).fetch("{shop}:443").is_err());
            Ok(())
        }),
    ];
    for (code, layout, fault) in faults {
        let lab = Lab::build(family, Proxy::IptablesNft, layout)?;
        fault(&lab)?;
        ensure!(code == "no-route" || !works(&lab)?, "the fault behind {code} does no harm");
        warns_of(&check(&lab)?, &[code])?;
    }
    Ok(())
}

fn settings_that_only_look_broken() -> Result<()> {
    let remedies: [Action; 3] = [
        |lab| {
            lab.node().sysctl(SKIP_RULES)?;
            lab.node().ip("link set cbr0 type bridge nf_call_iptables 1")
        },
        |lab| {
            lab.node().sysctl(SKIP_RULES)?;
            lab.iptables("nat", "-I KUBE-SERVICES -d 172.28.0.0/16 -j KUBE-MARK-MASQ")
        },
        |lab| lab.iptables("filter", ":FORWARD DROP\n-A FORWARD -s {cluster} -j ACCEPT"),
    ];
    remedies.into_iter().try_for_each(|remedy| {
        let lab = lab(Lab::kubenet)?;
        remedy(&lab)?;
        fetch(&lab)?;
        warns_of(&check(&lab)?, &[])
    })
}

fn notes() -> Result<()> {
    let mut lab = lab(Lab::flannel)?;
    lab.sync(Rules::to(&[]))?;
    lab.node().ip("link set ens5 mtu 1420\nlink add cilium_host type bridge")?;
    let trace = check(&lab)?;
    warns_of(&trace, &[])?;
    trace.has(json!({"concerns": [
        {"code": "no-endpoints", "evidence": ["infra/resolver, retail/shop"]},
        {"code": "hairpin-blocked", "evidence": ["*vethclient, vethapi"]},
        {"code": "mtu-exceeded", "fix": "*1370*"},
        {"code": "ebpf-dataplane"},
    ]}))?;
    lab.proxy = Proxy::IptablesLegacy;
    lab.sync(Rules::to(&["{far}"]))?;
    let trace = check(&lab)?;
    trace.has(json!({"concerns": [{"code": "mixed-backends"}]}))?;
    warns_of(&trace, &["stale-proxy-rules"])
}

fn without_root() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.node().sysctl(SKIP_RULES)?;
    // Another user may not be able to reach the binary by its path.
    let binary = File::open(Tracer::binary()?)?;
    let check = |format| {
        let mut command = command(format!("/proc/self/fd/{}", binary.as_raw_fd()).as_ref(), format);
        command.uid(NOBODY).gid(NOBODY);
        run(&lab, command)
    };
    let trace = check("json")?;
    let unchecked = json!([{"part": "rules"}, {"part": "probes", "reason": "*sudo*"}]);
    trace.has(
        json!({"pods": [{"count": 2}], "probes": null, "rules": null, "unchecked": unchecked}),
    )?;
    warns_of(&trace, &["reply-not-translated"])?;
    let text = check("text")?;
    text.check(text.screen().contains("needs root"), "it does not say what it lacks")
}

fn probes_are_those_of_a_trace() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let before = lab.node().run("tc qdisc show")?;
    let checked = check(&lab)?;
    ensure!(lab.node().run("tc qdisc show")? == before, "the check left a qdisc behind");
    let traced = Tracer::start(&lab, "{shop}")?.stop()?;
    let probes = &traced.has(json!({"type": "ready", "probes": {"attached": ["tc"]}}))?["probes"];
    let agrees = checked.has(json!({"type": "check"}))?["probes"] == *probes;
    checked.check(agrees, format_args!("a trace has {probes}"))
}

fn ipvs_mode() -> Result<()> {
    let trace = check(&Lab::build(Family::V4, Proxy::Ipvs, Lab::kubenet)?)?;
    trace.has(json!({"proxy": {"mode": "ipvs", "frontends": 4}}))?;
    warns_of(&trace, &[])
}

/// The kernel keeps all namespaces' services in one hash table. A service that goes by mark is no frontend.
fn ipvs_beside_another_namespace() -> Result<()> {
    let lab = Lab::build(Family::V4, Proxy::Ipvs, Lab::kubenet)?;
    for (role, count) in [(Role::Node, 60), (Role::Client, 300)] {
        let services = (1..=count).map(|port| format!("-A -t 192.0.2.1:{port} -s rr\n"));
        lab.host(role).feed("ipvsadm --restore", &services.collect::<String>())?;
    }
    lab.node().run("ipvsadm --add-service --fwmark-service 1")?;
    check(&lab)?.has(json!({"proxy": {"mode": "ipvs", "frontends": 4 + 60}})).map(drop)
}
