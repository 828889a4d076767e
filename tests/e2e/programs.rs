//! eBPF dataplanes: a packet's path through their programs, and how viptrace lives beside their agents.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use aya::programs::TcAttachType::Ingress;
use aya::programs::XdpMode;
use nix::net::if_::if_nametoindex;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Attachment, DEADLINE, Delivery, Hook, Host, Lab, Maps, PodEntry, Role};
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::{Symptom, Upstream};

use crate::check::check;
use crate::{Test, case, fetch, lab, trace};

const ON_CGROUP: &[Need] = &[Need::WholeMachine];

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(a_redirected_packet_stays_one_packet).also(Environment::RECENT_GUESTS),
        case!(a_backend_target_shows_the_service),
        case!(an_egress_program_is_seen_to_translate_back),
        case!(an_egress_program_is_seen_to_masquerade),
        case!(a_service_on_the_node_is_one_flow),
        case!(a_proxys_two_connections_are_told_apart),
        case!(a_netkit_pod_is_traced_both_ways).needs(&[Need::Netkit]),
        case!(a_call_is_followed_from_its_translation)
            .needs(ON_CGROUP)
            .also(&[Environment::Linux5_10]),
        case!(without_kprobes_only_a_program_is_blamed_for_a_refusal).needs(ON_CGROUP),
        case!(a_backend_that_is_no_pod_is_called_that),
        case!(a_dataplane_that_comes_later_is_followed),
        case!(a_new_pod_can_be_set_up_and_is_traced)
            .also(&[Environment::Linux6_1, Environment::Linux5_10]),
        case!(a_displaced_filter_is_noticed).needs(&[Need::TcFilters]),
        case!(a_pod_that_was_attached_to_is_not_kept_alive),
        case!(a_check_up_lists_the_programs),
        case!(silence_names_an_xdp_program_and_its_drops),
    ]
}

/// The SYN and its answer, each as one packet from pod to pod.
fn has_whole_way(trace: &Trace) -> Result<()> {
    let program = json!({"name": "forward_from_pod"});
    let packet = |flags| -> Result<Value> {
        Ok(trace.has(json!({"step": "ingress", "flags": flags}))?["packet"].clone())
    };
    let (syn, answer) = (packet("SYN")?, packet("SYN-ACK")?);
    trace.has_path(&[
        json!({"step": "ingress", "packet": syn, "interface": "caliclient", "dst": "{shop}"}),
        json!({"step": "dnat", "packet": syn, "dst": "{api}", "dport": 8443, "program": program}),
        json!({"step": "redirect", "packet": syn, "interface": "caliapi", "program": program}),
        json!({"step": "deliver", "packet": syn, "interface": "caliapi"}),
        json!({"step": "ingress", "packet": answer, "interface": "caliapi"}),
        json!({"step": "undo-dnat", "packet": answer, "src": "{shop}", "program": program}),
        json!({"step": "deliver", "packet": answer, "interface": "caliclient"}),
    ])?;
    let row =
        json!({"service": "{shop}:443", "backend": "{api}:8443", "attempts": 1, "answered": 1});
    trace.has(json!({"type": "summary", "flows": 1, "backends": [row]}))?;
    trace.has_no_alarm()
}

fn a_redirected_packet_stays_one_packet() -> Result<()> {
    has_whole_way(&trace(&lab(Lab::tc_balancer)?, "{shop}", fetch)?)
}

fn a_backend_target_shows_the_service() -> Result<()> {
    has_whole_way(&trace(&lab(Lab::tc_balancer)?, "{api}", fetch)?)
}

fn a_netkit_pod_is_traced_both_ways() -> Result<()> {
    let lab = lab(Lab::netkit_balancer)?;
    has_whole_way(&trace(&lab, "{shop}", fetch)?)?;
    lab.add_outsider()?;
    lab.host(Role::Outsider).ip("route add {node_pods} via {node}")?;
    lab.dataplane().attach(lab.node(), "forward_from_pod", "ens5", Hook::Tc(Ingress))?;
    let link = lab.node().enter(|| Ok(if_nametoindex("caliapi")?))?;
    let entry = PodEntry { link, mac: [0; 6], delivery: Delivery::Peer, undoes_on_way: true };
    lab.dataplane().set_pod("{api}", entry)?;
    let trace = trace(&lab, "{api}", |lab| lab.from(Role::Outsider).fetch("{api}:8443"))?;
    trace.has_path(&[
        json!({"step": "ingress", "interface": "ens5", "flags": "SYN"}),
        json!({"step": "redirect", "interface": "caliapi"}),
        json!({"step": "ingress", "interface": "caliapi", "flags": "SYN-ACK"}),
        json!({"step": "egress", "interface": "ens5"}),
    ])?;
    trace.has_fired("netkit_peer_dev")?;
    trace.has_no_alarm()
}

fn an_egress_program_is_seen_to_translate_back() -> Result<()> {
    let trace = trace(&lab(Lab::routed_balancer)?, "{shop}", fetch)?;
    trace.has_path(&[
        json!({"step": "dnat", "dst": "{api}", "program": {"name": "forward_from_pod", "hook": "tcx-ingress"}}),
        json!({"step": "undo-dnat", "src": "{shop}", "program": {"name": "guard_pod", "hook": "tcx-egress"}}),
        json!({"step": "egress", "interface": "caliclient", "src": "{shop}"}),
    ])?;
    trace.lacks(json!({"step": "redirect"}))?;
    trace.lacks(json!({"step": "egress", "interface": "caliclient", "src": "{api}"}))
}

fn an_egress_program_is_seen_to_masquerade() -> Result<()> {
    let lab = lab(Lab::cilium_masquerade)?;
    let trace = trace(&lab, "{client}", |lab| lab.client().fetch("{outsider}:8443"))?;
    trace.has_path(&[
        json!({"step": "snat", "src": "{node}", "program": {"name": "cil_to_netdev"}}),
        json!({"step": "egress", "interface": "ens5", "src": "{node}"}),
        json!({"step": "undo-snat", "dst": "{client}", "program": {"name": "cil_from_netdev"}}),
    ])?;
    trace.has(json!({"type": "summary", "flows": 1, "backends": [{"answered": 1}]})).map(drop)
}

fn a_service_on_the_node_is_one_flow() -> Result<()> {
    let lab = lab(Lab::cilium_service_on_node)?;
    ["{shop}", "{client}"]
        .iter()
        .try_for_each(|target| is_served_by_node(&trace(&lab, target, fetch)?))
}

fn is_served_by_node(trace: &Trace) -> Result<()> {
    trace.has_path(&[
        json!({"step": "dnat", "dst": "{node}", "dport": 8443}),
        json!({"step": "deliver", "flags": "SYN"}),
        json!({"step": "undo-dnat", "src": "{shop}", "program": {"name": "cil_from_host"}}),
    ])?;
    let row =
        json!({"service": "{shop}:443", "backend": "{node}:8443", "attempts": 1, "answered": 1});
    trace.has(json!({"type": "summary", "flows": 1, "backends": [row]})).map(drop)
}

/// Both have one tuple, and sequence numbers of their own.
fn a_proxys_two_connections_are_told_apart() -> Result<()> {
    let lab = lab(|lab| lab.cilium_proxies(Upstream::AsClient))?;
    let trace = trace(&lab, "{client}", |lab| lab.client().fetch("{api}:8443"))?;
    let flows = |link, dst| {
        let events = trace.matching(&json!({"interface": link, "dst": dst}));
        events.iter().map(|it| it["flow"].as_u64()).collect::<BTreeSet<_>>()
    };
    let (downstream, upstream) = (flows("caliclient", "{api}"), flows("caliapi", "{api}"));
    let is_apart = downstream.len() == 1 && upstream.len() == 1 && downstream != upstream;
    let is_whole =
        flows("caliclient", "{client}") == downstream && flows("caliapi", "{client}") == upstream;
    trace.check(is_apart && is_whole, "the two connections are mixed up")?;
    let row = json!({"attempts": 2, "answered": 2});
    trace.has(json!({"type": "summary", "flows": 2, "backends": [row]})).map(drop)
}

fn a_call_is_followed_from_its_translation() -> Result<()> {
    let lab = lab(|lab| lab.socket_balancer(&["connect", "sendmsg", "recvmsg"]))?;
    let folder = Folder::new(&lab)?;
    let trace =
        trace(&lab, &format!("{{shop}} {{resolver}} {}", folder.write("trace.pcapng")), |lab| {
            lab.from(Role::Api).fetch("{client}:8443")?;
            fetch(lab)?;
            lab.client().resolve_unconnected("{resolver}:53")?;
            lab.from(Role::Node).resolve_unconnected("{resolver}:53")?;
            lab.from(Role::Api).fetch("{shop}:443")
        })?;
    let path = |service: &str, program: &str, hook: &str| {
        [
            json!({"step": "connect", "dst": service, "interface": "caliclient"}),
            json!({"step": "dnat", "dst": "{api}", "before": {"dst": service}, "program": {"name": program, "hook": hook}}),
            json!({"step": "ingress", "interface": "caliclient", "dst": "{api}"}),
            json!({"step": "deliver", "interface": "caliclient"}),
        ]
    };
    trace.has_path(&path("{shop}", "balance_connect4", "connect"))?;
    trace.has_path(&path("{resolver}", "balance_sendmsg4", "sendmsg"))?;
    trace.has(json!({"step": "dnat", "interface": "caliapi", "dst": "{api}", "dport": 8443}))?;
    trace.lacks(json!({"dst": "{client}", "dport": 8443}))?;
    let queries =
        json!({"service": "{resolver}:53", "backend": "{api}:53", "attempts": 2, "answered": 2});
    trace.has(json!({"type": "summary", "backends": [queries]}))?;
    trace.has_no_alarm()?;
    let replay = folder.read("trace.pcapng {shop}")?;
    replay.has_path(&path("{shop}", "balance_connect4", "connect"))?;
    replay.lacks(json!({"dport": 53}))?;
    let listed = json!({"name": "balance_connect4", "hook": "connect", "cgroup": "/"});
    check(&lab)?
        .has(json!({"ebpf": {"programs": [listed]}, "concerns": [{"code": "ebpf-dataplane"}]}))
        .map(drop)
}

/// A rule and a route give a caller the same errors as a program does.
fn without_kprobes_only_a_program_is_blamed_for_a_refusal() -> Result<()> {
    let lab = lab(|lab| lab.socket_balancer(&["connect", "sendmsg", "recvmsg"]))?;
    lab.hide_kprobes()?;
    let pod = lab.host(Role::Client);
    pod.iptables("filter", "-A OUTPUT -p udp -j DROP")?;
    pod.ip("route add unreachable {far}")?;
    let trace = trace(&lab, "{client}", |lab| {
        ensure!(
            Symptom::of(lab.client().resolve_unconnected("{resolver}:53"))? == Symptom::Forbidden
        );
        ensure!(Symptom::of(lab.client().fetch("{far}:8443"))? == Symptom::Unreachable);
        fetch(lab)
    })?;
    trace.has(json!({"type": "ready", "probes": {"attached": ["sys_exit"]}}))?;
    trace.has(json!({"step": "dnat", "flags": "SYN", "program": {"hook": "connect"}}))?;
    trace.has(json!({"code": "no-route"}))?;
    trace.lacks(json!({"code": "program-drop"}))
}

fn a_backend_that_is_no_pod_is_called_that() -> Result<()> {
    let lab = lab(Lab::like_cilium)?;
    // As under Cilium, one route covers all of the node's pods.
    lab.node().ip("route del {client}\nroute del {api}")?;
    lab.cover("/var/lib", "tmpfs")?;
    fs::create_dir_all("/var/lib/cni/results")?;
    let result = json!({
        "kind": "cniCacheV1",
        "containerId": "c0ffee",
        "ifName": "eth0",
        "networkName": "lab",
        "cniArgs": [["K8S_POD_NAMESPACE", "retail"], ["K8S_POD_NAME", "till"]],
        "result": {
            "interfaces": [{"name": "caliclient"}, {"name": "eth0", "sandbox": lab.host(Role::Client).path()}],
            "ips": [{"address": lab.family.expand("{client}/32"), "interface": 1}],
        },
    });
    fs::write("/var/lib/cni/results/lab-c0ffee-eth0", result.to_string())?;
    lab.patience.set(Duration::from_millis(1500));
    let no_pod = json!({"type": "finding", "evidence": ["*lists {departed}:8443 for {shop}:443, and this backend is no pod"]});
    lab.dataplane().set_backend(Maps::Cilium, Some("{departed}"))?;
    trace(&lab, "{shop}", |lab| Symptom::of(fetch(lab)).map(drop))?.has(no_pod)?;
    lab.dataplane().set_backend(Maps::Cilium, Some("{client}"))?;
    lab.dataplane().deny("{client}", true)?;
    let trace = trace(&lab, "{shop}", |lab| Symptom::of(fetch(lab)).map(drop))?;
    trace.has(json!({"code": "program-drop"}))?;
    trace.lacks(json!({"evidence": ["*no pod*"]}))
}

fn a_dataplane_that_comes_later_is_followed() -> Result<()> {
    let lab = lab(|_| Ok(()))?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    lab.tc_balancer()?;
    lab.settle()?;
    let undone = json!({"step": "undo-dnat", "program": {"name": "forward_from_pod"}});
    tracer.call_until_seen(&undone, || fetch(&lab))?;
    tracer.stop().map(drop)
}

/// The bandwidth plugin adds an ingress qdisc, and an agent adds `clsact` and a filter of its own kind.
fn a_new_pod_can_be_set_up_and_is_traced() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let mut tracer = Tracer::start(&lab, "{spare}")?;
    lab.add_pod(Role::Spare, Attachment::Routed)?;
    let call = |port| lab.client().port(port).fetch("{spare}:8443");
    tracer.call_until_seen(&json!({"step": "ingress", "interface": "calispare"}), || call(0))?;
    lab.node().feed(
        "tc -batch -",
        r#"qdisc add dev calispare ingress
        qdisc del dev calispare ingress
        qdisc add dev calispare clsact
        filter add dev calispare ingress pref 1 protocol ip bpf da bytecode "1,6 0 0 0""#,
    )?;
    call(43001)?;
    let trace = tracer.stop()?;
    trace.has_path(&[
        json!({"step": "egress", "interface": "calispare", "sport": 43001, "flags": "SYN"}),
        json!({"step": "ingress", "interface": "calispare", "flags": "SYN-ACK"}),
    ])?;
    let by_tracepoint =
        trace.has(json!({"type": "summary"}))?["probes"]["netif_receive_skb"].is_number();
    let has_tcx = matches!(Environment::current(), Environment::Host | Environment::Linux6_12);
    trace.check(by_tracepoint != has_tcx, "the wrong probe saw the new interface")
}

fn a_displaced_filter_is_noticed() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    lab.dataplane().attach(lab.node(), "forward_from_pod", "caliclient", Hook::Filter(Ingress))?;
    lab.node().feed("tc -batch -", "qdisc del dev caliapi clsact\nqdisc add dev caliapi clsact")?;
    let says =
        |trace: &Trace, link| trace.status_text().contains(&format!("viptrace's filter on {link}"));
    let has_noticed =
        tracer.read_until(DEADLINE, |trace| says(trace, "caliclient") && says(trace, "caliapi"));
    lab.client().port(43001).fetch("{shop}:443")?;
    lab.dataplane().deny("{shop}", true)?;
    lab.patience.set(Duration::from_millis(1500));
    ensure!(Symptom::of(fetch(&lab))? == Symptom::Silence, "the agent's verdict no longer counts");
    let trace = tracer.stop()?;
    trace.check(has_noticed, "it does not say that its filters were displaced")?;
    trace.has_path(&[
        json!({"step": "ingress", "interface": "caliclient", "sport": 43001}),
        json!({"step": "egress", "interface": "caliapi"}),
        json!({"step": "ingress", "interface": "caliapi"}),
        json!({"step": "egress", "interface": "caliclient"}),
    ])?;
    trace.has(json!({"code": "program-drop"}))?;
    let (filters, qdiscs) = (
        lab.node().run("tc filter show dev caliclient ingress")?,
        lab.node().run("tc qdisc show dev caliapi")?,
    );
    ensure!(filters.contains("forward_from") && !filters.contains("viptrace"), "{filters}");
    ensure!(qdiscs.contains("clsact"), "the agent's qdisc is gone: {qdiscs}");
    Ok(())
}

fn a_pod_that_was_attached_to_is_not_kept_alive() -> Result<()> {
    let lab = lab(Lab::tc_balancer)?;
    let pod = Host::new(lab.family)?;
    lab.node()
        .ip(&format!("link add calibrief up type veth peer name eth0 netns {}", pod.path()))?;
    let tracer = Tracer::start(&lab, "{shop}")?;
    drop(pod);
    let start = Instant::now();
    while lab.node().run("ip link show calibrief").is_ok() {
        ensure!(start.elapsed() < DEADLINE, "the pod's namespace outlives it");
        thread::sleep(Duration::from_millis(50));
    }
    tracer.stop().map(drop)
}

fn a_check_up_lists_the_programs() -> Result<()> {
    check(&lab(Lab::routed)?)?.has(json!({"dataplane": "kernel"}))?;
    check(&lab(Lab::tc_balancer)?)?.has(json!({"dataplane": "ebpf"}))?;
    check(&lab(Lab::like_calico)?)?.has(
        json!({"dataplane": "calico-ebpf", "ebpf": {"service_maps": [{"known_layout": true}]}}),
    )?;
    let lab = lab(Lab::like_another_cilium)?;
    lab.dataplane().attach_xdp(lab.node(), "ens5", XdpMode::Skb)?;
    let programs = [
        json!({"name": "cil_from_container", "hook": "tcx-ingress", "interface": "caliapi"}),
        json!({"name": "screen_uplink", "hook": "xdp-generic", "interface": "ens5"}),
    ];
    let map = json!({"product": "cilium", "name": "cilium_lb4_services_v2", "known_layout": false});
    check(&lab)?
        .has(json!({"dataplane": "cilium", "ebpf": {"programs": programs, "service_maps": [map]}}))
        .map(drop)
}

fn silence_names_an_xdp_program_and_its_drops() -> Result<()> {
    let lab = lab(Lab::with_outsider)?;
    lab.dataplane().attach_xdp(lab.node(), "ens5", XdpMode::Driver)?;
    let mut tracer = Tracer::start_text(&lab, "{departed}")?;
    let said = |trace: &Trace| trace.status_text().replace('\n', " ");
    let is_told =
        tracer.read_until(DEADLINE, |trace| said(trace).contains("has counted no XDP drop"));
    let trace = tracer.signal(Signal::SIGINT)?;
    trace.check(is_told && said(&trace).contains("screen_uplink"), "it does not name the program")
}
