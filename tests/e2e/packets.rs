//! Every protocol, and every shape that a packet can take.

use anyhow::Result;
use serde_json::{Value, json};
use viptrace_tests::environment::Environment;
use viptrace_tests::lab::{Family, Lab};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::trace::Trace;
use viptrace_tests::traffic::{ANSWER, QUESTION, crafted};

use crate::{Test, case, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(ping, Family::V4),
        case!(ping, Family::V6),
        case!(header_options, Family::V4),
        case!(header_options, Family::V6),
        case!(fragments, Family::V4),
        case!(fragments, Family::V6),
        case!(look_alikes_are_told_apart),
        case!(vlan_tag),
        case!(segmentation_offload),
        case!(sctp),
        case!(dns, Family::V4).also(Environment::NEWEST_GUEST),
        case!(dns, Family::V6),
    ]
}

/// IPv6 has no identifier, and a promiscuous bridge sends each packet on in a recycled skb.
fn look_alikes_are_told_apart() -> Result<()> {
    const COUNT: usize = 50;
    let lab = Lab::build(Family::V6, Proxy::IptablesNft, Lab::kubenet)?;
    lab.node().ip("link set cbr0 promisc on")?;
    let trace = trace(&lab, "{shop}", |lab| {
        let socket = lab.client().datagrams("{shop}:7")?;
        (0..COUNT).try_for_each(|_| {
            socket.send(b"same").and_then(|_| socket.recv(&mut [0; 4])).map(drop)
        })?;
        Ok(())
    })?;
    let delivered = trace.matching(&json!({"step": "deliver"})).len();
    trace.check(delivered == 2 * COUNT, format_args!("{delivered} packets were delivered"))?;
    trace.has_no_alarm()
}

fn routed(family: Family) -> Result<Lab> {
    Lab::build(family, Proxy::IptablesNft, Lab::routed)
}

/// A request to the shop's `port` reaches the backend's `target`, and the answer comes back.
fn has_round_trip(trace: &Trace, proto: &str, port: u16, target: u16) -> Result<()> {
    trace.has_path(&[
        json!({"step": "ingress", "proto": proto, "dst": "{shop}", "dport": port}),
        json!({"step": "egress", "interface": "caliapi", "dst": "{api}", "dport": target}),
        json!({"step": "ingress", "interface": "caliapi", "src": "{api}", "sport": target}),
        json!({"step": "egress", "interface": "caliclient", "src": "{shop}", "sport": port}),
    ])?;
    trace.has_no_alarm()
}

fn ping(family: Family) -> Result<()> {
    let trace = trace(&routed(family)?, "{api}", |lab| lab.client().ping("{api}"))?;
    let proto = family.pick("icmp", "icmpv6");
    trace.has_path(&[
        json!({"step": "ingress", "interface": "caliclient", "proto": proto, "dst": "{api}"}),
        json!({"step": "egress", "interface": "caliclient", "proto": proto, "direction": "reply"}),
    ])?;
    trace.has_no_alarm()
}

fn header_options(family: Family) -> Result<()> {
    let traffic = |lab: &Lab| crafted::echo_with_options(lab, "{shop}:7");
    has_round_trip(&trace(&routed(family)?, "{shop}:7", traffic)?, "udp", 7, 7007)
}

fn fragments(family: Family) -> Result<()> {
    let trace = trace(&routed(family)?, "{shop}:7", |lab| lab.client().echo("{shop}:7", 4000))?;
    has_round_trip(&trace, "udp", 7, 7007)?;
    let arrivals = trace.matching(&json!({"step": "ingress", "interface": "caliclient"}));
    trace.check(arrivals.len() == 3, "wanted each of the request's three fragments")?;
    // A later fragment has no ports, and its payload must not be read as such.
    trace.has(json!({"type": "summary", "flows": 1})).map(drop)
}

fn vlan_tag() -> Result<()> {
    trace(&lab(Lab::kubenet)?, "{api}:5514", crafted::tagged_datagram)?.has_path(&[
        json!({"step": "ingress", "interface": "vethclient", "proto": "udp", "sport": 4100}),
        json!({"step": "egress", "interface": "vethapi", "dst": "{api}", "dport": 5514}),
    ])
}

fn segmentation_offload() -> Result<()> {
    let trace =
        trace(&lab(Lab::flannel)?, "{shop}", |lab| lab.client().transfer("{shop}:443", 50_000))?;
    let is_large = |event: &&Value| event["length"].as_u64() > Some(1500);
    for step in ["ingress", "dnat", "encap", "decap", "egress"] {
        let large = trace.matching(&json!({"step": step})).iter().any(is_large);
        trace.check(large, format_args!("no {step} of a packet above the MTU"))?;
    }
    trace.has_no_alarm()
}

fn sctp() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.node().sysctl("netfilter/nf_conntrack_checksum=0")?;
    lab.iptables("nat", "-I KUBE-SERVICES -d {shop} -p sctp -j DNAT --to {api}")?;
    has_round_trip(&trace(&lab, "{shop}:3868", crafted::sctp_handshake)?, "sctp", 3868, 3868)
}

fn dns(family: Family) -> Result<()> {
    let trace =
        trace(&routed(family)?, "{resolver}", |lab| lab.client().resolve("{resolver}:53", 1))?;
    let name = format!("{QUESTION}*");
    trace.has_path(&[
        json!({"direction": "original", "dns": {"id": 0x5100, "name": name, "type": "A"}}),
        json!({"direction": "reply", "dns": {"rcode": "NOERROR", "answers": [ANSWER.to_string()]}}),
    ])
}
