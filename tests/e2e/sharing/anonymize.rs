//! `viptrace anonymize`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use viptrace_tests::lab::Family;
use viptrace_tests::scenario;

use super::Desk;
use crate::{Test, case};

const SCENARIOS: [&str; 14] = [
    "same_node_reply_dns",
    "no_ready_endpoint_ipv6",
    "no_ready_endpoint_nftables",
    "firewall_reject_nftables",
    "network_policy_legacy",
    "vxlan_blocked_between_nodes_ipv6",
    "endpoint_on_the_runtime_bridge",
    "strict_reverse_path",
    "no_real_server_ipvs",
    "ipip_blocked_between_nodes",
    "ovn_default_deny",
    "switch_geneve_is_blocked",
    "ipsec_has_no_state",
    "cilium_map_has_no_backend",
];

/// The lab's nodes, services, interfaces, chains and comments.
const NAMES: &str = "mercury neptune retail shop infra resolver vethclient caliclient caliapi \
                     tw-api guard denies audit quarantine payroll";
const ADDRESSES: &str = "router node peer outsider node_vtep node_bridge client api peer_vtep far \
                         stray shop resolver";

pub(super) fn tests() -> Vec<Test> {
    let scenario = |name| {
        let needs = scenario::named(name).map_or(&[][..], |row| row.needs);
        Test::new(format!("sharing::anonymize::{name}"), move || fault(name)).needs(needs)
    };
    let others = [case!(two_nodes_still_join), case!(nothing_is_overwritten_or_made_up)];
    SCENARIOS.into_iter().map(scenario).chain(others).collect()
}

fn fault(name: &str) -> Result<()> {
    let (desk, scenario) = Desk::with_fault(name)?;
    desk.run("anonymize node.pcapng --output copy.pcapng")?;
    tell_the_same(&desk.replay("node.pcapng")?, &desk.replay("copy.pcapng")?)?;
    nothing_is_left(&desk, scenario.family)
}

fn two_nodes_still_join() -> Result<()> {
    let desk = Desk::with_two_nodes()?;
    let original = desk.replay("node.pcapng peer.pcapng")?;
    desk.run("anonymize node.pcapng peer.pcapng node.pcapng -o copy.pcapng")?;
    tell_the_same(&original, &desk.replay("copy.pcapng")?)?;
    nothing_is_left(&desk, Family::V4)?;

    desk.run("anonymize node.pcapng -o a.pcapng --key key")?;
    desk.run("anonymize peer.pcapng -o b.pcapng --key key")?;
    tell_the_same(&original, &desk.replay("a.pcapng b.pcapng")?)?;
    for file in ["key", "a.pcapng"] {
        ensure!(fs::metadata(desk.path(file))?.permissions().mode() & 0o077 == 0, "{file} is open");
    }
    ensure!(desk.replay("copy.pcapng")? != desk.replay("a.pcapng b.pcapng")?, "the key is fixed");
    Ok(())
}

fn nothing_is_overwritten_or_made_up() -> Result<()> {
    let (desk, _) = Desk::with_fault("no_ready_endpoint")?;
    let original = desk.bytes("node.pcapng")?;
    fs::write(desk.path("notes"), "short")?;
    desk.refuses("anonymize node.pcapng -o notes", 1, "--force")?;
    desk.refuses("anonymize node.pcapng -o ./node.pcapng --force", 2, "also an input")?;
    desk.refuses("report node.pcapng -o node.pcapng --force", 2, "also an input")?;
    desk.refuses("anonymize node.pcapng -o key --key key --force", 2, "also an input")?;
    desk.refuses("anonymize node.pcapng -o copy.pcapng --key notes", 1, "a key has 16")?;
    desk.refuses("anonymize notes -o copy.pcapng", 1, "cannot read notes")?;
    desk.refuses("report notes -o copy.pcapng", 1, "cannot read notes")?;
    desk.refuses("anonymize node.pcapng -o /dev/full", 1, "No space left")?;
    ensure!(!desk.path("copy.pcapng").exists(), "a refusal left a file");
    ensure!(desk.bytes("notes")? == b"short" && desk.bytes("node.pcapng")? == original);

    fs::write(desk.path("cut.pcapng"), &original[..original.len() - 20])?;
    desk.run("anonymize cut.pcapng -o notes --force")?;
    ensure!(desk.run("report notes")?.contains("cut short"), "the copy passes for whole");
    Ok(())
}

/// The same events and findings, with each address always replaced by the same other one.
fn tell_the_same(original: &[Value], copy: &[Value]) -> Result<()> {
    const KEPT: &str = "type time flow packet step proto sport dport code severity basis flows \
                        packets events";
    ensure!(original.iter().any(|record| record["type"] == "finding"), "there is no finding");
    ensure!(original.len() == copy.len(), "{original:#?}\nbecame {copy:#?}");
    let mut aliases = BTreeMap::new();
    for (before, after) in original.iter().zip(copy) {
        let wording = |record: &Value| ["message", "fix"].map(|key| plain_words(&record[key]));
        let evidence = |record: &Value| record["evidence"].as_array().map(Vec::len);
        let is_same = KEPT.split_whitespace().all(|key| before[key] == after[key])
            && evidence(before) == evidence(after)
            && wording(before) == wording(after);
        ensure!(is_same, "{before}\nbecame {after}");
        for key in ["src", "dst", "node"] {
            if let (Some(name), Some(alias)) = (before[key].as_str(), after[key].as_str()) {
                ensure!(*aliases.entry(name).or_insert(alias) == alias, "{name} has two aliases");
            }
        }
    }
    ensure!(aliases.values().collect::<BTreeSet<_>>().len() == aliases.len(), "{aliases:?}");
    Ok(())
}

/// The words of a sentence that can be no address, interface, object or quoted comment, nor a node's name.
fn plain_words(sentence: &Value) -> Vec<String> {
    let unquoted = sentence.as_str().unwrap_or_default().split('"').step_by(2);
    let is_plain = |word: &&str| word.len() < 7 && word.bytes().all(|it| it.is_ascii_alphabetic());
    unquoted.flat_map(|part| part.split(' ')).filter(is_plain).map(str::to_owned).collect()
}

/// Holds `copy.pcapng` against `node.pcapng`, in which the same search has to succeed.
fn nothing_is_left(desk: &Desk, family: Family) -> Result<()> {
    let tshark = |arguments: &str| desk.succeed(Path::new("tshark"), arguments);
    let mut addresses = Vec::new();
    for name in ADDRESSES.split_whitespace() {
        // The answers of the lab's DNS server are IPv4 in either family.
        for family in [family, Family::V4] {
            addresses.push(family.address(&format!("{{{name}}}"))?);
        }
    }
    let macs = tshark("-n -r node.pcapng -T fields -e eth.src -e eth.dst")?;
    let macs: BTreeSet<_> = macs.split([',', '\t', '\n']).filter(|mac| is_unicast(mac)).collect();
    let octets = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let mac_octets =
        |mac: &&str| mac.split(':').flat_map(|it| u8::from_str_radix(it, 16)).collect();
    let as_json = |mac: Vec<u8>| format!("{mac:?}").replace(' ', "").into();
    let kinds: [(&str, Vec<Vec<u8>>); 5] = [
        ("names", NAMES.split_whitespace().map(Into::into).collect()),
        ("addresses as text", addresses.iter().map(|it| it.to_string().into()).collect()),
        ("addresses as bytes", addresses.iter().map(octets).collect()),
        ("MACs as bytes", macs.iter().map(mac_octets).collect()),
        ("MACs as text", {
            let as_lists = macs.iter().map(mac_octets).map(as_json);
            macs.iter()
                .map(|&mac| mac.into())
                .chain(as_lists)
                .chain(macs_of_links(&desk.bytes("node.pcapng")?))
                .collect()
        }),
    ];
    let [original, copy] = [desk.bytes("node.pcapng")?, desk.bytes("copy.pcapng")?];
    let [original, copy] = [original, copy].map(|file| [decoded(&file), file]);
    // Only a conntrack entry puts addresses into a stamp.
    let has_entries = desk.replay("node.pcapng")?.iter().any(|event| event["original"].is_object());
    for (kind, secrets) in kinds {
        let find =
            |file: &[u8]| secrets.iter().find(|it| file.windows(it.len()).any(|at| at == *it));
        let found = original.each_ref().map(|part| find(part).is_some());
        let is_sighted = found[1] && (found[0] || kind != "addresses as bytes" || !has_entries);
        ensure!(is_sighted, "the search finds no {kind} in the original");
        let left = copy.iter().find_map(|part| find(part)).map(|it| it.escape_ascii().to_string());
        ensure!(left.is_none(), "of the {kind}, {left:?} is left");
    }

    let check = "-o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE -o udp.check_checksum:TRUE";
    let dissected = tshark(&format!("-n -r copy.pcapng -V {check}"))?;
    ensure!(dissected.contains("[correct]"), "tshark checked no checksum\n{dissected}");
    for fault in ["Malformed", "incorrect"] {
        ensure!(!dissected.contains(fault), "tshark says {fault}\n{dissected}");
    }
    Ok(())
}

/// Whatever in a file can be read as base64, as its frames' stamps with their conntrack entries can.
fn decoded(file: &[u8]) -> Vec<u8> {
    let runs = file.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte));
    let whole_groups = runs.map(|run| &run[..run.len() / 4 * 4]);
    whole_groups.flat_map(|run| STANDARD.decode(run).unwrap_or_default()).collect()
}

/// As the notes spell them. Under OVN, no frame has any of these.
fn macs_of_links(capture: &[u8]) -> Vec<Vec<u8>> {
    let text = String::from_utf8_lossy(capture);
    let lists = text.split("\"mac\":[").skip(1).filter_map(|rest| Some(rest.split_once(']')?.0));
    lists.filter(|list| *list != "0,0,0,0,0,0").map(|list| format!("[{list}]").into()).collect()
}

fn is_unicast(mac: &str) -> bool {
    let first = mac.get(..2).and_then(|pair| u8::from_str_radix(pair, 16).ok());
    first.is_some_and(|byte| byte & 1 == 0) && mac != "00:00:00:00:00:00"
}
