//! Nodes with an eBPF dataplane.

use anyhow::Result;
use aya::programs::TcAttachType::Egress;
use aya::programs::XdpMode;

use super::Expected::Alarm;
use super::{FETCH_OUTSIDE, HEALTHY, SILENT, Scenario};
use crate::environment::{Environment, Need};
use crate::lab::{Action, Delivery, Hook, Lab, Maps, PodEntry, Role};
use crate::traffic::Symptom;

const WITHOUT_TCX: &[Environment] = &[Environment::Linux6_1, Environment::Linux5_10];
const ON_CGROUP: &[Need] = &[Need::WholeMachine, Need::Modules];
const ON_NETKIT: &[Need] = &[Need::Netkit, Need::Modules];
const SOCKET_HOOKS: &[&str] = &["connect", "sendmsg", "recvmsg"];

const GIVE_BACKEND: Option<Action> =
    Some(|lab| lab.dataplane().set_backend(Maps::Cilium, Some("{api}")));
const ALLOW: Option<Action> = Some(|lab| lab.dataplane().deny("{api}", false));

fn use_both_services(lab: &Lab) -> Result<()> {
    lab.client().resolve_unconnected("{resolver}:53")?;
    lab.client().resolve("{resolver}:53", 2)?;
    lab.client().fetch("{shop}:443")
}

fn screened(lab: &Lab, mode: XdpMode) -> Result<()> {
    lab.with_outsider()?;
    lab.dataplane().attach_xdp(lab.node(), "ens5", mode)
}

const WORKS: Scenario = Scenario {
    name: "healthy_tc_balancer",
    build: Lab::tc_balancer,
    poke: use_both_services,
    target: "{shop} {resolver}",
    fires: &["veth_peer_dev"],
    also: Environment::EVERY_GUEST,
    ..HEALTHY
};

const POLICY: Scenario = Scenario {
    name: "tc_program_drops",
    build: |lab| lab.tc_balancer().and_then(|()| lab.dataplane().deny("{api}", true)),
    repair: ALLOW,
    expected: Alarm("program-drop"),
    evidence: &["forward_from_pod (id", "ingress of caliclient", "translated to {api}:8443"],
    advice: "bpftool prog show id",
    also: WITHOUT_TCX,
    ..SILENT
};

const NO_UNDO: Scenario = Scenario {
    name: "tc_program_does_not_translate_back",
    build: |lab| lab.tc_balancer().and_then(|()| lab.register(Role::Client, Delivery::Peer, false)),
    repair: Some(|lab| lab.register(Role::Client, Delivery::Peer, true)),
    expected: Alarm("reply-not-translated"),
    evidence: &["came from {api}:8443", "passed forward_from_pod", "of caliapi"],
    advice: "reverse entry",
    ..SILENT
};

const XDP: Scenario = Scenario {
    name: "xdp_program_drops",
    build: |lab| {
        screened(lab, XdpMode::Driver).and_then(|()| lab.dataplane().block("{outsider}", true))
    },
    poke: FETCH_OUTSIDE,
    repair: Some(|lab| lab.dataplane().block("{outsider}", false)),
    target: "{outsider}",
    expected: Alarm("program-drop"),
    evidence: &["screen_uplink (id", "at XDP of ens5"],
    also: &[Environment::Linux6_1],
    ..SILENT
};

const EMPTY_MAP: Scenario = Scenario {
    name: "cilium_map_has_no_backend",
    build: |lab| lab.like_cilium().and_then(|()| lab.dataplane().set_backend(Maps::Cilium, None)),
    repair: GIVE_BACKEND,
    expected: Alarm("no-endpoints"),
    evidence: &[
        "_services_v2 has no backend for {shop}:443",
        "Cilium's program cil_from_container",
    ],
    ..SILENT
};

const AT_SOCKETS: Scenario = Scenario {
    name: "healthy_socket_balancer",
    build: |lab| lab.socket_balancer(SOCKET_HOOKS),
    fires: &[],
    needs: ON_CGROUP,
    also: &[],
    ..WORKS
};

const DENIED: Scenario = Scenario {
    name: "socket_program_refuses",
    build: |lab| {
        lab.socket_balancer(SOCKET_HOOKS)
            .and_then(|()| lab.dataplane().set_backend(Maps::Cilium, None))
    },
    symptom: Symptom::Forbidden,
    repair: GIVE_BACKEND,
    expected: Alarm("program-drop"),
    evidence: &["balance_connect", "at connect() refused the call to {shop}:443", "EPERM"],
    fires: &["__cgroup_bpf_run_filter_sock_addr"],
    needs: ON_CGROUP,
    also: WITHOUT_TCX,
    ..HEALTHY
};

pub(super) const ALL: &[Scenario] = &[
    WORKS,
    WORKS.in_ipv6("healthy_tc_balancer_ipv6"),
    Scenario { name: "healthy_tc_balancer_by_its_backend", target: "{api}", also: &[], ..WORKS },
    Scenario {
        name: "healthy_filter_balancer",
        build: Lab::filter_balancer,
        fires: &[],
        also: &[],
        ..WORKS
    },
    Scenario {
        name: "healthy_balancer_that_translates_back_at_egress",
        build: Lab::routed_balancer,
        fires: &["net_dev_queue"],
        also: &[Environment::Linux6_1],
        ..WORKS
    },
    POLICY,
    POLICY.in_ipv6("tc_program_drops_ipv6"),
    Scenario { name: "tc_program_drops_by_its_backend", target: "{api}", also: &[], ..POLICY },
    Scenario {
        name: "tc_filter_drops",
        build: |lab| lab.filter_balancer().and_then(|()| lab.dataplane().deny("{api}", true)),
        evidence: &["forward_from_pod (id", "at tc ingress of caliclient"],
        also: &[],
        ..POLICY
    },
    Scenario {
        name: "egress_program_drops",
        build: |lab| {
            lab.routed()?;
            lab.dataplane().attach(lab.node(), "guard_pod", "caliapi", Hook::Tc(Egress))?;
            lab.dataplane().block("{client}", true)
        },
        repair: Some(|lab| lab.dataplane().block("{client}", false)),
        evidence: &["guard_pod (id", "egress of caliapi"],
        ..POLICY
    },
    Scenario {
        name: "program_redirects_to_a_link_that_is_gone",
        build: |lab| {
            lab.tc_balancer()?;
            let gone = PodEntry {
                link: 9999,
                mac: [0xee; 6],
                delivery: Delivery::Peer,
                undoes_on_way: true,
            };
            lab.dataplane().set_pod("{api}", gone)
        },
        repair: Some(|lab| lab.register(Role::Api, Delivery::Peer, true)),
        evidence: &["forward_from_pod (id", "to an interface that is gone"],
        advice: "{api} still belongs to a running pod",
        also: &[],
        ..POLICY
    },
    Scenario {
        name: "program_sends_a_pod_its_own_call",
        build: |lab| {
            lab.tc_balancer()
                .and_then(|()| lab.dataplane().set_backend(Maps::Cilium, Some("{client}")))
        },
        repair: GIVE_BACKEND,
        expected: Alarm("hairpin-not-masqueraded"),
        advice: "eBPF dataplane",
        ..SILENT
    },
    NO_UNDO,
    Scenario {
        name: "tc_program_does_not_translate_back_by_its_backend",
        target: "{api}",
        ..NO_UNDO
    },
    XDP,
    Scenario {
        name: "generic_xdp_program_drops",
        build: |lab| {
            screened(lab, XdpMode::Skb).and_then(|()| lab.dataplane().block("{outsider}", true))
        },
        evidence: &["screen_uplink (id", "at generic XDP of ens5"],
        ..XDP
    },
    Scenario {
        name: "silence_behind_an_xdp_program",
        build: |lab| {
            screened(lab, XdpMode::Driver)?;
            lab.dataplane().block("{router}", true)?;
            lab.block_in_backbone("tcp dport 8443")
        },
        poke: |lab| {
            lab.from(Role::Backbone).datagrams("{node}:9")?.send(b"screened")?;
            lab.from(Role::Node).fetch("{outsider}:8443")
        },
        repair: None,
        expected: Alarm("no-reply"),
        evidence: &["ens5 runs the XDP program screen_uplink", "counted 1 XDP drop during"],
        also: &[],
        ..XDP
    },
    Scenario {
        name: "cilium_policy_drops",
        build: |lab| lab.like_cilium().and_then(|()| lab.dataplane().deny("{api}", true)),
        evidence: &[
            "Cilium's program cil_from_container",
            "no policy allows it",
            "identity 4711 to 4712",
        ],
        advice: "network policy",
        also: &[Environment::Linux6_1],
        ..POLICY
    },
    EMPTY_MAP,
    EMPTY_MAP.in_ipv6("cilium_map_has_no_backend_ipv6"),
    Scenario {
        name: "calico_map_has_no_backend",
        build: |lab| {
            lab.like_calico().and_then(|()| lab.dataplane().set_backend(Maps::Calico, None))
        },
        repair: Some(|lab| lab.dataplane().set_backend(Maps::Calico, Some("{api}"))),
        evidence: &[
            "cali_v4_nat_fe3 has no backend for {shop}:443",
            "Calico's program cali_tc_preamble",
        ],
        ..EMPTY_MAP
    },
    Scenario {
        name: "cilium_map_has_an_unknown_layout",
        build: |lab| {
            lab.like_another_cilium().and_then(|()| lab.dataplane().set_backend(Maps::Cilium, None))
        },
        expected: Alarm("program-drop"),
        evidence: &["the service has no backend", "cilium_lb4_services_v2 has an unknown layout"],
        ..EMPTY_MAP
    },
    AT_SOCKETS,
    AT_SOCKETS.in_ipv6("healthy_socket_balancer_ipv6"),
    DENIED,
    Scenario {
        name: "socket_program_refuses_without_kprobes",
        build: |lab| (DENIED.build)(lab).and_then(|()| lab.hide_kprobes()),
        fires: &["sys_exit"],
        also: &[],
        ..DENIED
    },
    Scenario {
        name: "socket_program_for_answers_is_missing",
        build: |lab| lab.socket_balancer(&["connect", "sendmsg"]),
        poke: |lab| lab.client().resolve_unconnected("{resolver}:53"),
        symptom: Symptom::Failure,
        repair: Some(|lab| lab.dataplane().attach_to_sockets(&["recvmsg"])),
        expected: Alarm("reply-not-translated"),
        evidence: &["balance_sendmsg4", "no program sits at recvmsg()"],
        ..AT_SOCKETS
    },
    Scenario {
        name: "healthy_netkit_balancer",
        build: Lab::netkit_balancer,
        fires: &["net_dev_queue"],
        needs: ON_NETKIT,
        also: &[],
        ..WORKS
    },
    Scenario {
        name: "netkit_program_drops",
        build: |lab| lab.netkit_balancer().and_then(|()| lab.dataplane().deny("{api}", true)),
        evidence: &[
            "forward_from_pod (id",
            "at netkit peer of caliclient",
            "translated to {api}:8443",
        ],
        needs: ON_NETKIT,
        also: &[],
        ..POLICY
    },
    Scenario {
        name: "netkit_program_drops_what_a_pod_gets",
        build: |lab| {
            lab.netkit()?;
            lab.dataplane().attach(lab.node(), "guard_pod", "caliapi", Hook::NetkitPrimary)?;
            lab.dataplane().block("{client}", true)
        },
        poke: |lab| lab.client().fetch("{api}:8443"),
        repair: Some(|lab| lab.dataplane().block("{client}", false)),
        target: "{api}",
        evidence: &["guard_pod (id", "at netkit primary of caliapi"],
        needs: ON_NETKIT,
        also: &[],
        ..POLICY
    },
];
