//! What lies behind a step: the rule and its network policies, the virtual service, or conntrack's reason.

mod calico;
mod kube_router;
mod local_policy;
mod ruleset;

use anyhow::Result;
use serde_json::json;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Family, Lab, Maps, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::trace::Trace;
use viptrace_tests::traffic::crafted;

use self::calico::calico_policies;
use self::kube_router::{Version, kube_router_policies, kube_router_rejects_by_no_policy};
use self::local_policy::local_policies;
use crate::{Test, case, fetch, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(dnat_rule, Proxy::IptablesNft).also(Environment::RECENT_GUESTS),
        case!(dnat_rule, Proxy::IptablesLegacy).also(Environment::NEWEST_GUEST),
        case!(nftables_dnat_rule).also(Environment::NEWEST_GUEST),
        case!(snat_rule).also(Environment::NEWEST_GUEST),
        case!(jumps_by_chance, 0).needs(&[Need::ModuleBtf]).also(&[Environment::Linux6_1]),
        case!(jumps_by_chance, 10).needs(&[Need::ModuleBtf]),
        case!(jumps_by_chance, 40).needs(&[Need::ModuleBtf]),
        case!(rules_left_out).needs(&[Need::ModuleBtf]),
        case!(ipvs_real_server, Family::V4).needs(&[Need::Ipvs]).also(&[Environment::Linux6_1]),
        case!(ipvs_real_server, Family::V6).needs(&[Need::Ipvs]),
        case!(invalid_reasons).needs(&[Need::ModuleBtf]).also(&[Environment::Linux6_1]),
        case!(flooded_frame).needs(&[Need::Kprobes]),
        case!(kube_router_policies, Version::V1_2, Proxy::IptablesNft, Family::V4),
        case!(kube_router_policies, Version::V2_10, Proxy::IptablesLegacy, Family::V4),
        case!(kube_router_policies, Version::V2_11, Proxy::IptablesNft, Family::V6),
        case!(kube_router_policies, Version::Nftables, Proxy::Nftables, Family::V4),
        case!(kube_router_rejects_by_no_policy),
        case!(calico_policies, Proxy::IptablesNft, Family::V4),
        case!(calico_policies, Proxy::IptablesLegacy, Family::V6),
        case!(calico_policies, Proxy::Nftables, Family::V4).also(Environment::NEWEST_GUEST),
        case!(ciliums_denial_has_its_direction),
        case!(local_policies, Maps::Calico, Family::V4),
        case!(local_policies, Maps::Calico, Family::V6),
        case!(local_policies, Maps::Cilium, Family::V4),
        case!(local_policies, Maps::Cilium, Family::V6),
    ]
}

/// A rule is observed where the kernel names it, and worked out elsewhere.
fn basis(trace: &Trace, proxy: Proxy) -> &'static str {
    let probed = json!({"type": "ready", "probes": {"attached": ["__nft_trace_packet"]}});
    let named = proxy != Proxy::IptablesLegacy && !trace.matching(&probed).is_empty();
    if named { "observed" } else { "inferred" }
}

fn dnat_rule(proxy: Proxy) -> Result<()> {
    let trace = trace(&Lab::build(Family::V4, proxy, Lab::routed)?, "{shop}", fetch)?;
    let rule = json!({
        "backend": if proxy == Proxy::IptablesLegacy { "*legacy*" } else { "*nft*" },
        "table": "nat",
        "chain": "KUBE-SEP-*",
        "text": "*DNAT*{api}:8443*",
        "comment": "retail/shop:https",
        "path": ["KUBE-SERVICES", "KUBE-SVC-*"],
        "basis": basis(&trace, proxy),
    });
    trace.has(json!({"step": "dnat", "rule": rule})).map(drop)
}

fn nftables_dnat_rule() -> Result<()> {
    let trace = trace(&Lab::build(Family::V6, Proxy::Nftables, Lab::routed)?, "{shop}", fetch)?;
    let rule = json!({
        "table": "*kube-proxy",
        "chain": "endpoint-*-retail/shop/tcp/https",
        "text": "*dnat*{api}:8443*",
        "path": ["services", "service-*"],
        "basis": basis(&trace, Proxy::Nftables),
    });
    trace.has(json!({"step": "dnat", "rule": rule})).map(drop)
}

fn snat_rule() -> Result<()> {
    let traffic = |lab: &Lab| lab.client().fetch("{outsider}:8443");
    let trace = trace(&lab(Lab::with_outsider)?, "{outsider}", traffic)?;
    let rule = json!({
        "chain": "POSTROUTING",
        "text": "*MASQUERADE*",
        "comment": "leaving the cluster",
        "basis": basis(&trace, Proxy::IptablesNft),
    });
    trace.has(json!({"step": "snat", "rule": rule})).map(drop)
}

/// Nothing but the kernel's word tells which path a packet took here, however many jumps came back before.
fn jumps_by_chance(idle_jumps: usize) -> Result<()> {
    let lab = lab(Lab::routed)?;
    let idle = "jump idle\n".repeat(idle_jumps);
    let rules = format!(
        "table ip toss {{
            chain idle {{ counter; }}
            chain last {{ drop; }}
            chain heads {{ {idle} jump last; }}
            chain tails {{ {idle} jump last; }}
            chain entry {{
                type filter hook forward priority -10
                ip protocol udp numgen inc mod 2 0 jump heads
                ip protocol udp jump tails
            }}
        }}"
    );
    lab.node().feed("nft -f -", &rules)?;
    let branches = [(41000, "heads"), (41001, "tails"), (41002, "heads"), (41003, "tails")];
    let trace = trace(&lab, "{api}", |lab| {
        for (port, _) in branches {
            lab.client().port(port).datagrams("{api}:7007")?.send(b"toss")?;
        }
        Ok(())
    })?;
    for (port, branch) in branches {
        let rule = json!({"chain": "last", "path": [branch], "basis": "observed"});
        trace.has(json!({"step": "rule", "sport": port, "rule": rule}))?;
    }
    Ok(())
}

fn rules_left_out() -> Result<()> {
    let trace = trace(&lab(Lab::routed)?, "{shop} --no-rules", fetch)?;
    trace.lacks(json!({"type": "ready", "probes": {"attached": ["__nft_trace_packet"]}}))?;
    trace.has(json!({"step": "dnat", "dst": "{api}"})).map(drop)
}

fn ipvs_real_server(family: Family) -> Result<()> {
    let trace = trace(&Lab::build(family, Proxy::Ipvs, Lab::routed)?, "{shop}", fetch)?;
    let ipvs = json!({"service": "*{shop}:443*", "scheduler": "rr", "real_server": "{api}:8443"});
    trace.has_path(&[
        json!({"step": "dnat", "before": {"dst": "{shop}"}, "dst": "{api}", "ipvs": ipvs}),
        json!({"step": "egress", "interface": "caliclient", "src": "{shop}", "flags": "SYN-ACK"}),
    ])?;
    trace.has_fired(if family == Family::V4 { "ip_vs_nat_xmit" } else { "ip_vs_nat_xmit_v6" })?;
    // IPVS takes the packet from netfilter, which is no drop.
    trace.lacks(json!({"step": "drop", "flags": "SYN"}))?;
    trace.has_no_alarm()
}

/// Both drops are on the client's interface, and have the same reason.
fn ciliums_denial_has_its_direction() -> Result<()> {
    let lab = lab(Lab::like_cilium)?;
    lab.dataplane().deny("{api}", true)?;
    let denial = || trace(&lab, "{shop}", |lab| fetch(lab).or(Ok(())));
    denial()?.has(json!({
        "code": "program-drop",
        "message": "*no policy allows it out of the sending pod (egress)",
        "fix": "*egress rules*selects the sending pod*",
    }))?;
    lab.dataplane().deny("{api}", false)?;
    lab.dataplane().isolate("{api}")?;
    let trace = denial()?;
    trace.has(json!({
        "code": "program-drop",
        "message": "*no policy allows it into the receiving pod (ingress)",
        "fix": "*ingress rules*selects the receiving pod*",
    }))?;
    trace.lacks(json!({"message": "*(egress)*"}))
}

fn invalid_reasons() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.host(Role::Api).ip("route add blackhole {client}")?;
    let trace = trace(&lab, "{api}", |lab| {
        crafted::segment(lab, 41000, |header| (header.syn, header.fin) = (true, true))?;
        // A FIN is no way to go on from an unanswered SYN.
        crafted::segment(lab, 41001, |header| header.syn = true)?;
        crafted::segment(lab, 41001, |header| (header.fin, header.ack) = (true, true))
    })?;
    trace.has(json!({"step": "conntrack", "state": "invalid", "reason": "*flag*"}))?;
    trace.has_fired("nf_l4proto_log_invalid")?;
    trace.has_fired("nf_ct_l4proto_log_invalid")
}

fn flooded_frame() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.node().ip("link set vethapi type bridge_slave learning off")?;
    let trace = trace(&lab, "{api}", |lab| lab.client().fetch("{api}:8443"))?;
    trace.has_fired("br_flood")?;
    trace.has_no_alarm()
}
