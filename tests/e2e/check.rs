//! `viptrace check`: it describes a node, warns of what breaks services, and of nothing else.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Action, Family, Lab, PEER_VTEP_MAC, Role};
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
        case!(each_call_is_proved_or_said_not_to_be),
        case!(lost_state_is_named, Family::V4),
        case!(lost_state_is_named, Family::V6),
        case!(a_backend_beside_its_clients_is_assumed),
        case!(duplicates_and_overlaps),
        case!(what_is_meant_is_no_concern),
        case!(a_warning_sets_the_exit_status_on_request),
        case!(notes),
        case!(without_root),
        case!(probes_are_those_of_a_trace).also(&[Environment::Linux6_1]),
        case!(ipvs_mode).needs(&[Need::Ipvs]),
        case!(ipvs_beside_another_namespace).needs(&[Need::Ipvs]).also(Environment::EVERY_GUEST),
    ]
}

fn command(program: &Path, format: &str) -> Command {
    let mut command =
        Tracer::plain_command(program.to_owned(), Family::V4, &format!("check -o {format}"));
    command.env("NETCONFPATH", "/dev/null");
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
    let lines = [
        "flannel, port\\u{1b}map",
        "2 on the bridge cbr0",
        "iptables mode",
        "No simulated call fails",
    ];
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

fn each_call_is_proved_or_said_not_to_be() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    lab.sync(Rules::to(&["{api}", "{far}"]))?;
    lab.node().ip("link set vethapi type bridge_slave hairpin on")?;
    let proofs = [
        ("pod-to-pod", "works", 2),
        ("pod-to-service", "works", 1),
        ("pod-to-itself", "works", 1),
        ("pod-to-dns", "leaves", 2),
        ("pod-to-api", "untested", 0),
        ("pod-to-peers", "leaves", 1),
        ("peers-to-pod", "works", 1),
        ("pod-to-outside", "leaves", 1),
        ("node-to-pod", "works", 2),
        ("node-to-service", "leaves", 2),
    ];
    let proofs =
        proofs.map(|(call, result, paths)| json!({"call": call, "result": result, "paths": paths}));
    check(&lab)?.has(json!({"proofs": proofs})).map(drop)
}

/// Each remedy is run, and has to end the warning and the fault.
fn lost_state_is_named(family: Family) -> Result<()> {
    let faults: [(Action, Action, &str, Value); 6] = [
        (
            Lab::flannel,
            |lab| lab.iptables("filter", "-I INPUT -p udp --dport 8472 -j DROP"),
            "rule-drop",
            json!({"culprit": {"kind": "rule", "text": "*--dport 8472*"}, "remedy": {"commands": ["*-I INPUT*"]}}),
        ),
        (
            Lab::calico_vxlan,
            |lab| {
                lab.nft("table inet host { chain out { type filter hook output priority 0; udp dport 14790 drop; }; }")
            },
            "rule-drop",
            json!({"culprit": {"kind": "rule", "text": "*14790*"}, "remedy": {"commands": ["nft *"]}}),
        ),
        (
            Lab::flannel,
            |lab| lab.node().ip("route del {peer_pods}"),
            "no-route",
            json!({"culprit": {"kind": "route"}, "remedy": {"commands": ["*route add {peer_pods} via {peer_vtep}*"]}}),
        ),
        (
            Lab::calico_vxlan,
            |lab| {
                lab.node()
                    .run(&format!("bridge fdb del {PEER_VTEP_MAC} dev vxlan.calico"))
                    .map(drop)
            },
            "kernel-drop",
            json!({"culprit": {"kind": "fdb", "text": format!("*{PEER_VTEP_MAC}*")}}),
        ),
        (
            Lab::flannel,
            |lab| lab.nft("flush ruleset"),
            "no-service-rules",
            json!({"evidence": ["*no rules of kube-proxy*"]}),
        ),
        (
            Lab::kubenet,
            |lab| lab.node().run("{ip}tables-nft -t nat -F KUBE-SERVICES").map(drop),
            "no-service-rules",
            json!({"evidence": ["*chains are there*"]}),
        ),
    ];
    for (layout, fault, code, concern) in faults {
        let lab = Lab::build(family, Proxy::IptablesNft, layout)?;
        warns_of(&check(&lab)?, &[])?;
        fault(&lab)?;
        ensure!(!works(&lab)?, "the fault behind {concern} does no harm");
        let trace = check(&lab)?;
        warns_of(&trace, &[code])?;
        let found = trace.has(json!({"concerns": [concern], "proofs": [{"result": "fails"}]}))?;
        if lab.paste(&found["concerns"][0]["remedy"])? {
            fetch(&lab)?;
            warns_of(&check(&lab)?, &[])?;
        }
    }
    Ok(())
}

/// No service has a backend on the node yet, and the first that gets one will fail.
fn a_backend_beside_its_clients_is_assumed() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    lab.node().sysctl(SKIP_RULES)?;
    fetch(&lab)?;
    let trace = check(&lab)?;
    warns_of(&trace, &["reply-not-translated"])?;
    trace.has(json!({"concerns": [{"culprit": {"kind": "sysctl"}}]}))?;
    lab.sync(Rules::to(&["{api}"]))?;
    ensure!(!works(&lab)?, "the warning was false");
    Ok(())
}

fn duplicates_and_overlaps() -> Result<()> {
    let faults: [(Action, &str); 3] = [
        (|lab| lab.host(Role::Api).ip("addr add {client}/32 dev eth0"), "*{client}*"),
        (
            |lab| {
                lab.node()
                    .ip("link add docker0 up type bridge\naddr add 192.168.0.1/16 dev docker0")
            },
            "*192.168.0.0/16 of docker0*",
        ),
        (
            |lab| {
                lab.node().ip("link add br-old up type bridge\naddr add 172.28.0.1/16 dev br-old")
            },
            "*172.28.0.0/16 of br-old*",
        ),
    ];
    faults.into_iter().try_for_each(|(fault, message)| {
        let lab = lab(Lab::flannel)?;
        fault(&lab)?;
        let trace = check(&lab)?;
        warns_of(&trace, &["duplicate-address"])?;
        let concern = &trace.has(json!({"type": "check"}))?["concerns"][0];
        let named = lab.family.expand(message.trim_matches('*'));
        trace.check(concern.to_string().contains(&named), format_args!("it does not name {named}"))
    })
}

fn what_is_meant_is_no_concern() -> Result<()> {
    let oddities: [Action; 5] = [
        |lab| {
            lab.iptables("filter", ":KUBE-POD-FW-API -\n-A KUBE-POD-FW-API -j DROP\n-I FORWARD -d {api} -j KUBE-POD-FW-API")
        },
        |lab| lab.host(Role::Api).iptables("filter", "-A INPUT -p tcp --syn -j DROP"),
        |lab| lab.iptables("filter", "-I FORWARD -o ens5 -j DROP"),
        // Each pod has a Docker of its own.
        |lab| {
            let bridge = "link add docker0 up type bridge\naddr add 172.17.0.1/16 dev docker0";
            [Role::Node, Role::Client, Role::Api]
                .into_iter()
                .try_for_each(|role| lab.host(role).ip(bridge))
        },
        |lab| {
            lab.node().ip(&format!(
                "link add docker0 up type bridge
                addr add 172.17.0.1/16 dev docker0
                link add vethdocker up master docker0 type veth peer name eth0 netns {}",
                lab.host(Role::Spare).path()
            ))?;
            lab.host(Role::Spare).ip("link set eth0 up\naddr add 172.17.0.2/16 dev eth0")
        },
    ];
    oddities.into_iter().try_for_each(|oddity| {
        let lab = lab(Lab::flannel)?;
        oddity(&lab)?;
        warns_of(&check(&lab)?, &[])
    })
}

fn a_warning_sets_the_exit_status_on_request() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let strict = || {
        let mut command = command(&Tracer::binary()?, "text");
        command.arg("--fail-on-finding");
        Tracer::spawn(&lab, command)?.finish()
    };
    let healthy = strict()?;
    healthy.check(healthy.screen().contains("info["), "wanted a concern that is no warning")?;
    healthy.has_exit_code(0)?;
    lab.node().sysctl(SKIP_RULES)?;
    strict()?.has_exit_code(3)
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
    // The lab's IPVS has no rule that masquerades a pod's call to itself. `kubernetes::why` has kube-proxy's own.
    warns_of(&trace, &["hairpin-not-masqueraded"])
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
