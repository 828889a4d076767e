//! Reading what tcpdump itself has recorded.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::Lab;
use viptrace_tests::scenario;
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, fetch, lab};

#[derive(Clone, Copy, Debug)]
enum Cooked {
    V1,
    V2,
}

impl Cooked {
    fn arguments(self) -> &'static str {
        match self {
            Self::V1 => "-i any -y LINUX_SLL",
            Self::V2 => "-i any -y LINUX_SLL2",
        }
    }
}

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(a_fault_is_found, Cooked::V1),
        case!(a_fault_is_found, Cooked::V2),
        case!(healthy_ways_are_rebuilt, Cooked::V1),
        case!(healthy_ways_are_rebuilt, Cooked::V2),
        case!(one_link_in_every_form),
    ]
}

fn a_fault_is_found(form: Cooked) -> Result<()> {
    let fault = scenario::named("same_node_reply").context("no such scenario")?;
    let lab = fault.lab()?;
    let folder = Folder::new(&lab)?;
    folder.tcpdump(&lab, "a.pcap", form.arguments(), || fault.provoke(&lab))?;

    let replay = folder.read("a.pcap")?;
    replay.has(json!({"type": "finding", "code": "reply-not-translated", "severity": "error"}))?;
    replay.check(replay.alarms().len() == 1, "it blames something else too")?;
    replay.check(replay.status_text().contains("ordinary"), "it does not say what is missing")?;
    let report = folder.run(&format!("{} report a.pcap", Tracer::binary()?.display()))?;
    ensure!(report.contains("reply-not-translated"), "the report lacks the finding:\n{report}");
    Ok(())
}

fn healthy_ways_are_rebuilt(form: Cooked) -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    lab.add_outsider()?;
    let folder = Folder::new(&lab)?;
    folder.tcpdump(&lab, "a.pcap", form.arguments(), || {
        lab.patient_client().transfer("{shop}:443", 300_000)?;
        lab.patient_client().resolve("{resolver}:53", 3)?;
        lab.patient_client().fetch("{outsider}:8443")
    })?;

    let replay = folder.read("a.pcap")?;
    replay.has_no_alarm()?;
    replay.has_path(&[
        json!({"step": "ingress", "dst": "{shop}", "flags": "SYN"}),
        json!({"step": "dnat", "dst": "{api}"}),
        json!({"step": "egress", "dst": "{api}"}),
        json!({"step": "egress", "src": "{shop}", "flags": "SYN-ACK"}),
    ])?;
    replay.has(json!({"step": "snat", "src": "{node}", "dst": "{outsider}"}))?;
    let backend = json!({"backend": "{api}:8443", "attempts": 1, "answered": 1});
    replay.has(json!({"type": "summary", "backends": [backend]})).map(drop)
}

fn one_link_in_every_form() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    folder.tcpdump(&lab, "a.pcap", "-i caliclient", || fetch(&lab))?;

    for command in [
        "cp a.pcap b",
        "editcap -F pcapng a.pcap b",
        "editcap -F nsecpcap a.pcap b",
        "editcap -s 96 a.pcap b",
        "editcap -F pcap -L -C 14 -T rawip a.pcap b",
    ] {
        folder.run(command)?;
        let replay = folder.read("./b")?;
        replay.has_exit_code(0).context(command)?;
        replay.has_no_alarm().context(command)?;
        let seen = |flags| json!({"step": "seen", "flags": flags});
        replay.has_path(&["SYN", "SYN-ACK", "FIN*"].map(seen)).context(command)?;
    }
    Ok(())
}
