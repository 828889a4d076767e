//! Open vSwitch: a packet's path through it, and how viptrace lives beside its daemon.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{DEADLINE, Lab, Role};
use viptrace_tests::scenario;
use viptrace_tests::tracer::Tracer;

use crate::check::{check, warns_of};
use crate::{Test, case, fetch, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(a_packet_stays_one_packet).needs(&[Need::Modules]).also(Environment::RECENT_GUESTS),
        case!(a_storm_of_drops_asks_few_questions).needs(&[Need::Modules]),
        case!(a_check_up_describes_the_switch).needs(&[Need::Modules]),
        case!(a_module_that_is_loaded_later_gets_its_probes).needs(&[Need::WholeMachine]),
    ]
}

fn a_packet_stays_one_packet() -> Result<()> {
    let trace = trace(&lab(Lab::switch_with_geneve)?, "{shop}", fetch)?;
    let packet = &trace.has(json!({"step": "ingress", "flags": "SYN"}))?["packet"];
    trace.has_path(&[
        json!({"step": "ingress", "packet": packet, "interface": "caliclient"}),
        json!({"step": "upcall", "packet": packet, "miss": true}),
        json!({"step": "dnat", "packet": packet, "dst": "{far}", "ovs": {"zone": 4242}, "rule": null}),
        json!({"step": "encap", "packet": packet, "tunnel": "geneve", "peer": "{peer}", "port": 6081, "vni": 9}),
        json!({"step": "egress", "packet": packet, "interface": "ens5"}),
        json!({"step": "decap", "flags": "SYN-ACK", "tunnel": "geneve", "peer": "{peer}"}),
        json!({"step": "undo-dnat", "src": "{shop}"}),
        json!({"step": "deliver", "interface": "caliclient"}),
    ])?;
    trace.has(json!({"type": "summary", "flows": 1, "backends": [{"backend": "{far}:8443", "answered": 1}]}))?;
    trace.has_no_alarm()
}

/// Each datagram has another port, so that no answer does for the next.
fn a_storm_of_drops_asks_few_questions() -> Result<()> {
    const DATAGRAMS: u16 = 400;
    let lab = lab(Lab::switch)?;
    lab.change_flows(Role::Node, "cookie=0xd0e5,table=16,priority=70,udp,actions=drop")?;
    let (daemons, node) = (lab.daemons(Role::Node), lab.node());
    let coverage = format!(
        "ovs-appctl -t {} coverage/read-counter unixctl_received",
        daemons.control_socket()?.display()
    );
    let questions = || -> Result<u64> { Ok(daemons.tool(node, &coverage, "")?.trim().parse()?) };
    let (before, start) = (questions()?, Instant::now());
    let trace = trace(&lab, "{api}", |lab| {
        for port in 1000..1000 + DATAGRAMS {
            lab.client().datagrams(&format!("{{api}}:{port}"))?.send(b"storm")?;
        }
        thread::sleep(Duration::from_secs(2));
        Ok(())
    })?;
    let (asked, allowed) = (questions()? - before, 20 * start.elapsed().as_secs() + 20);
    ensure!(asked > 1 && asked <= allowed.min(u64::from(DATAGRAMS) / 2), "it asked {asked} times");
    trace.has(json!({"code": "rule-drop", "evidence": ["*cookie=0xd0e5*"]})).map(drop)
}

fn a_check_up_describes_the_switch() -> Result<()> {
    let lab = lab(Lab::switch)?;
    let healthy = check(&lab)?;
    healthy.has(json!({
        "ovs": {"daemon": "answers", "version": "*.*", "bridges": {"br-int": 5}, "ovn": false},
        "pods": [{"attachment": "ovs", "count": 2}],
        "tunnels": [{"kind": "geneve", "port": 6081, "external": true}],
    }))?;
    warns_of(&healthy, &[])?;
    lab.daemons(Role::Node).signal_vswitchd(Signal::SIGKILL)?;
    let dead = check(&lab)?;
    dead.has(json!({"ovs": {"daemon": "not-running"}}))?;
    warns_of(&dead, &["kernel-drop"])
}

fn a_module_that_is_loaded_later_gets_its_probes() -> Result<()> {
    let lab = lab(|_| Ok(()))?;
    // The namespaces of earlier tests take a moment to go.
    let start = Instant::now();
    while fs::exists("/sys/module/openvswitch")? {
        let removal = lab.node().run("modprobe --remove vport_geneve vport_vxlan openvswitch");
        ensure!(start.elapsed() < DEADLINE, "the module stays: {removal:?}");
    }
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    let reason = "the openvswitch module is not loaded";
    tracer.wait_for(&json!({"probes": {"missing": [{"probe": "ovs_dp_upcall", "reason": reason, "unused": true}]}}))?;
    let fault = scenario::named("switch_flow_drops").expect("it is in the table");
    (fault.build)(&lab)?;
    let is_attached = tracer.read_until(DEADLINE, |trace| {
        trace.status_text().contains("openvswitch module has been loaded")
    });
    fault.provoke(&lab)?;
    tracer.wait_for(&json!({"code": "rule-drop", "evidence": ["*cookie=0xd0e5*"]}))?;
    let trace = tracer.stop()?;
    trace.check(is_attached, "it does not say that the probes are attached")?;
    trace.has(json!({"step": "upcall"}))?;
    trace.has(json!({"reason": "OVS_DROP_LAST_ACTION", "function": "do_execute_actions", "openflow": {"table": 16}})).map(drop)
}
