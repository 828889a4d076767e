//! The two ends of a connection: processes, sidecars, and what the backend table says of them.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount, umount};
use nix::sys::signal::Signal;
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{DEADLINE, Host, Lab, Role};
use viptrace_tests::proxy::Rules;
use viptrace_tests::scenario;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::{Server, Symptom, echo_after};

use crate::{Test, case, fetch, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(both_processes_are_named).also(Environment::EVERY_GUEST),
        case!(the_nodes_own_processes_are_named),
        case!(a_working_sidecar_shows_the_applications_call),
        case!(a_slow_backend_is_pointed_out),
        case!(response_codes_are_tallied),
        case!(a_process_name_stays_text),
        case!(a_deleted_pod_is_not_kept_alive),
        case!(the_container_is_named).needs(&[Need::WholeMachine]),
        case!(looking_into_a_pod_loads_no_module).needs(&[Need::WholeMachine]),
    ]
}

fn both_processes_are_named() -> Result<()> {
    let trace = trace(&lab(Lab::kubenet)?, "{shop}", fetch)?;
    let process = json!({"pid": process::id(), "name": "e2e*"});
    trace.has_path(&[
        json!({"step": "connect", "interface": "vethclient", "dst": "{shop}", "process": process}),
        json!({"step": "ingress", "flags": "SYN", "ack": 0, "retransmission": false}),
        json!({"step": "deliver", "interface": "vethapi", "process": process}),
    ])?;
    trace.has_fired("inet_sock_set_state")
}

fn the_nodes_own_processes_are_named() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.serve(Role::Node)?;
    let trace = trace(&lab, "{shop} {node}:8443", |lab| {
        lab.from(Role::Node).fetch("{shop}:443")?;
        lab.client().fetch("{node}:8443")
    })?;
    let process = json!({"pid": process::id()});
    trace
        .has(json!({"step": "connect", "interface": null, "dst": "{shop}", "process": process}))?;
    trace
        .has(json!({"step": "deliver", "interface": null, "dst": "{node}", "process": process}))?;
    trace.has_no_alarm()
}

fn a_working_sidecar_shows_the_applications_call() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let pod = lab.host(Role::Client);
    pod.iptables("nat", "-A OUTPUT -p tcp -m comment --comment mesh -j REDIRECT --to-ports 15001")?;
    lab.keep(Server::tcp(pod, "{any}:15001", Server::echo)?);
    let trace = trace(&lab, "{shop}", fetch)?;
    let rule = json!({"chain": "OUTPUT", "comment": "mesh"});
    trace.has_path(&[
        json!({"step": "connect", "dst": "{shop}", "dport": 443}),
        json!({"step": "dnat", "in_pod": true, "dst": "127.0.0.1", "dport": 15001, "rule": rule}),
        json!({"step": "deliver", "interface": "vethclient"}),
    ])?;
    trace.lacks(json!({"rule": {"chain": "KUBE-*"}}))?;
    trace.has_no_alarm()
}

fn a_slow_backend_is_pointed_out() -> Result<()> {
    const DELAY: Duration = Duration::from_millis(600);
    let lab = lab(Lab::with_empty_backend)?;
    lab.keep(Server::tcp(lab.host(Role::Spare), "{any}:8443", |it| echo_after(it, DELAY))?);
    lab.sync(Rules::to(&["{api}", "{spare}"]))?;
    let trace = trace(&lab, "{shop}", |lab| (0..6).try_for_each(|_| fetch(lab)))?;
    let summary = trace.has(json!({
        "backends": [{"backend": "{spare}:8443", "answered": 3, "resets": 0}],
        "patterns": ["{spare}:8443 is slow*in the application*"],
    }))?;
    trace.check(summary["patterns"][1].is_null(), "the other backend is called slow too")?;
    let times = ["p50", "p99", "max"].map(|it| summary["backends"][1]["response_us"][it].as_u64());
    // The histogram is exact to one percent.
    let least = DELAY.as_micros() as u64 / 100 * 99;
    trace.check(times[0] >= Some(least) && times.is_sorted(), "the times are not the backend's")?;
    trace.has_no_alarm()
}

fn response_codes_are_tallied() -> Result<()> {
    let lab = scenario::named("resolver_answers_servfail").context("no such scenario")?.lab()?;
    lab.sync(Rules::to(&["{api}", "{spare}"]))?;
    let ask = |lab: &Lab| (0..4).try_for_each(|_| lab.client().resolve("{resolver}:53", 1));
    let rows = [
        json!({"backend": "{api}:53", "dns": {"NOERROR": 2, "SERVFAIL": null}}),
        json!({"backend": "{spare}:53", "dns": {"NOERROR": null, "SERVFAIL": 2}}),
    ];
    trace(&lab, "{resolver}", ask)?.has(json!({"type": "summary", "backends": rows})).map(drop)
}

/// Runs `prelude` and then calls the shop, in a process of this name.
fn call_as(lab: &Lab, name: &str, prelude: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let program = folder.path().join(name);
    symlink("/bin/bash", &program)?;
    let script = lab.family.expand(&format!("{prelude}\nexec 3<>/dev/tcp/{{shop}}/443"));
    lab.host(Role::Client).enter(|| Ok(Command::new(program).args(["-c", &script]).output()?))?;
    Ok(())
}

fn a_process_name_stays_text() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let rule = "-A OUTPUT -p tcp -m comment --comment treasury -j REDIRECT --to-ports 15001";
    lab.host(Role::Client).iptables("nat", rule)?;
    let folder = Folder::new(&lab)?;
    let mut tracer = Tracer::start_text(&lab, &format!("{{shop}} {}", folder.write("trace")))?;
    call_as(&lab, "payroll\x1b[2J", "")?;
    tracer.read_until(DEADLINE, |trace| trace.screen().contains("pod-redirect"));
    let trace = tracer.signal(Signal::SIGINT)?;
    let screen = trace.screen();
    trace.check(
        screen.contains("payroll\\u{1b}[2J") && screen.contains("treasury"),
        "a name is missing",
    )?;
    trace.check(!screen.contains('\x1b'), "the name reaches the terminal as it is")?;

    folder.run(&format!("{} anonymize trace -o copy", Tracer::binary()?.display()))?;
    for (file, has_names) in [("trace", true), ("copy", false)] {
        let text = String::from_utf8_lossy(&fs::read(folder.path(file))?).into_owned();
        for name in ["payroll", "treasury", &lab.family.expand("{client}")] {
            ensure!(text.contains(name) == has_names, "{file} is wrong about {name}");
        }
    }
    folder
        .read("copy")?
        .has(json!({"code": "pod-redirect", "evidence": ["*127.0.0.1:15001*"]}))
        .map(drop)
}

fn a_deleted_pod_is_not_kept_alive() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let pod = Host::new(lab.family)?;
    lab.node().ip(&format!(
        "link add vethgone up master cbr0 type veth peer name eth0 netns {}",
        pod.path()
    ))?;
    pod.ip("link set eth0 up\naddr add {departed}/{subnet} dev eth0")?;
    lab.settle()?;
    let mut tracer = Tracer::start(&lab, "{departed}")?;
    ensure!(Symptom::of(lab.client().fetch("{departed}:80"))? == Symptom::Refused);
    tracer.wait_for(
        &json!({"code": "port-closed", "evidence": ["no socket listens there at all"]}),
    )?;

    // A veth lasts for as long as the namespace of its other end.
    drop(pod);
    let start = Instant::now();
    while lab.node().run("ip -brief link")?.contains("vethgone") {
        ensure!(start.elapsed() < DEADLINE, "the pod's namespace is still there");
        thread::sleep(Duration::from_millis(50));
    }
    tracer.stop().map(drop)
}

fn the_container_is_named() -> Result<()> {
    let (lab, root, id) = (lab(Lab::kubenet)?, tempfile::tempdir()?, "c0ffee42".repeat(8));
    mount(Some("none"), root.path(), Some("cgroup2"), MsFlags::empty(), None::<&str>)?;
    let cgroup = root.path().join(format!("cri-containerd-{id}.scope"));
    fs::create_dir(&cgroup)?;
    let join = format!("echo $$ > {}/cgroup.procs", cgroup.display());
    let trace = trace(&lab, "{shop}", |lab| call_as(lab, "checkout", &join));
    umount(root.path())?;
    let process = json!({"name": "checkout", "container": id[..12]});
    trace?.has(json!({"step": "connect", "process": process})).map(drop)
}

fn looking_into_a_pod_loads_no_module() -> Result<()> {
    let modules = || -> Result<Vec<_>> {
        let entries = fs::read_dir("/sys/module")?.map(|entry| Ok(entry?.file_name()));
        entries.collect()
    };
    let fault = scenario::named("listener_on_loopback").context("no such scenario")?;
    let (lab, before) = (fault.lab()?, modules()?);
    ensure!(!Path::new("/sys/module/tcp_diag").exists(), "sock_diag is loaded already");
    let trace = fault.trace(&lab, "", |fault, lab| fault.provoke(lab))?;
    fault.judge(&trace)?;
    let loaded: Vec<_> = modules()?.into_iter().filter(|it| !before.contains(it)).collect();
    ensure!(loaded.is_empty(), "the trace loaded {loaded:?}");
    Ok(())
}
