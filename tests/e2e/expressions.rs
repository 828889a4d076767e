//! pcap expressions, held against tcpdump on the same packets.

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::Environment;
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, fetch, lab, trace};

/// The flows of [`traffic`], by their client's port.
const FLOWS: [u16; 5] = [42001, 42002, 42003, 42004, 42005];

const EXPRESSIONS: [&str; 8] = [
    "tcp port 8443 and not host {shop} and not port 42001",
    "udp or tcp and dst port 443",
    "src host {api} and dst portrange 7000-7999",
    "greater 1000",
    "udp and (udp[4:2] * 2 / 4 - 4 > 100 or ip6[44:2] % 1000 > 200)",
    "tcp[tcpflags] & (tcp-syn|tcp-ack) = tcp-syn and tcp[0:2] & 1 = 0 or ip6[40:2] ^ 1 = 42003",
    "udp[8 + udp[4:2] - 9] >> 8 = 0 and udp[0:2] << 1 = 84008 or ip6 and port 42004",
    "(udp and ip[1000:4] != 1) or (udp and ip6[1000:4] != 1)",
];

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(select_what_tcpdump_does, Family::V4),
        case!(select_what_tcpdump_does, Family::V6),
        case!(a_match_is_followed).also(Environment::EVERY_GUEST),
    ]
}

fn traffic(lab: &Lab) -> Result<()> {
    lab.client().port(FLOWS[0]).fetch("{shop}:443")?;
    lab.client().port(FLOWS[1]).fetch("{api}:8443")?;
    lab.client().port(FLOWS[2]).resolve("{resolver}:53", 1)?;
    lab.from(Role::Api).port(FLOWS[3]).echo("{client}:7007", 10)?;
    lab.client().port(FLOWS[4]).echo("{api}:7007", 1300)
}

fn flows_in(trace: &Trace) -> Vec<u16> {
    let is_at = |port: u16, end: &str| !trace.matching(&json!({end: port})).is_empty();
    FLOWS.into_iter().filter(|&port| is_at(port, "sport") || is_at(port, "dport")).collect()
}

fn select_what_tcpdump_does(family: Family) -> Result<()> {
    let lab = Lab::build(family, Proxy::IptablesNft, Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let start = |expression: &str| {
        let mut command = Tracer::command(&lab, "-o json")?;
        command.arg("-f").arg(family.expand(expression));
        Tracer::spawn(&lab, command)?.ready()
    };
    let tracers = EXPRESSIONS.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let everything = folder.record(&lab, Role::Node, "all", "--all --snaplen 0")?;
    folder.tcpdump(&lab, "all.pcap", "-i any", || traffic(&lab))?;
    everything.stop()?;

    for (expression, tracer) in EXPRESSIONS.iter().zip(tracers) {
        let printed =
            folder.run(&family.expand(&format!("tcpdump -nq -r all.pcap {expression}")))?;
        let is_printed = |port: &u16| {
            [" >", ":"].iter().any(|after| printed.contains(&format!(".{port}{after}")))
        };
        let wanted: Vec<_> = FLOWS.into_iter().filter(is_printed).collect();
        ensure!(
            (1..FLOWS.len()).contains(&wanted.len()),
            "`{expression}` tells no flows apart: {wanted:?}"
        );

        let replay = |file| folder.read(&format!("{file} {expression}"));
        for (how, trace) in [
            ("live", tracer.stop()?),
            ("pcap", replay("all.pcap")?),
            ("pcapng", replay("all.pcapng")?),
        ] {
            let got = flows_in(&trace);
            trace.check(
                got == wanted,
                format_args!("{how}, `{expression}` gave {got:?}, and tcpdump {wanted:?}"),
            )?;
        }
    }
    Ok(())
}

/// Only the request before its translation matches.
fn a_match_is_followed() -> Result<()> {
    let trace = trace(&lab(Lab::routed)?, "dst host {shop} and tcp[13] = 2", |lab| {
        fetch(lab)?;
        lab.client().echo("{shop}:7", 10)
    })?;
    trace.has_path(&[
        json!({"step": "ingress", "dst": "{shop}", "flags": "SYN"}),
        json!({"step": "dnat", "dst": "{api}"}),
        json!({"step": "egress", "src": "{shop}", "flags": "FIN*"}),
    ])?;
    trace.has_only(json!({"proto": "tcp"}))
}
