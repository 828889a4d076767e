//! `viptrace anonymize`, on the snapshot of a node with rules of every kind.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tracer_capture::Reader;
use tracer_capture::anonymize::{Anonymizer, Key};
use tracer_model::net::{Proto, Tuple};
use tracer_model::record::Record;
use tracer_model::ruleset::{ChainId, NfRule, NfTable, RulesetExcerpt};
use tracer_model::snapshot::{Classifier, Snapshot};
use tracer_netfilter::eval::{Evaluator, PacketView, Partial, Truth};
use tracer_netfilter::{PacketInfo, print};
use viptrace_tests::lab::{Lab, Role};

use super::Desk;
use crate::{Test, case};

const IPSETS: &str = "create payroll hash:net
    add payroll 198.51.100.0/24
    add payroll 198.51.100.77 nomatch
    create payroll-pairs hash:ip,port,net
    add payroll-pairs 203.0.113.9,tcp:80,198.51.100.128/25
    create payroll6 hash:ip family inet6
    add payroll6 2001:db8:77::9";

/// The rules that have `lossy` in their comment have no replacement.
const FILTER: &str = ":acme-audit -
    -A INPUT -i acme0 -j acme-audit
    -A acme-audit -s 198.51.100.0/24 ! -d 203.0.113.9 -m comment --comment \"ask Alice\" -j RETURN
    -A acme-audit -s 198.51.100.64/27 -i acme+ -j LOG --log-prefix \"payroll: \"
    -A acme-audit -s 198.51.100.77/255.255.0.255 -m comment --comment lossy
    -A acme-audit -m iprange --src-range 198.51.100.77-198.51.100.99 -m comment --comment lossy
    -A acme-audit -m iprange --dst-range 203.0.113.0-203.0.113.255
    -A acme-audit -m conntrack --ctorigdst 203.0.113.9 --ctreplsrc 198.51.100.0/24
    -A acme-audit -m mac --mac-source 00:1b:21:77:88:99
    -A acme-audit -m physdev --physdev-in acme+
    -A acme-audit -m recent --set --name payroll
    -A acme-audit -m set --match-set payroll src
    -A acme-audit -m set ! --match-set payroll-pairs dst,dst,src";
const NAT: &str = "-A PREROUTING -d 203.0.113.9 -p tcp -j DNAT --to-destination 198.51.100.77:8080
    -A POSTROUTING -o acme1 -j SNAT --to-source 198.51.100.77-198.51.100.99";
const FILTER6: &str = "*filter
-A INPUT -s 2001:db8:77::/48 -d 2001:db8:77::9
-A INPUT -m set --match-set payroll6 dst
COMMIT
";

const NFT: &str = r#"
table inet acme {
    set payroll { type ipv4_addr; elements = { 198.51.100.77 comment "ask Alice", 203.0.113.9, 198.51.100.99 }; }
    set payroll-nets { type ipv6_addr; flags interval; elements = { 2001:db8:77::/48, 2001:db8:99::9 }; }
    set payroll-range { type ipv4_addr; flags interval; elements = { 198.51.100.77-198.51.100.99 }; }
    set payroll-unused { type ipv4_addr; elements = { 203.0.113.9 }; }
    set payroll-pairs {
        type ipv4_addr . inet_service . ifname; flags interval
        elements = { 198.51.100.0/24 . 70-90 . "acme0", 203.0.113.9 . 80 . "acme1" }
    }
    map payroll-backends {
        type ipv4_addr : ipv4_addr . inet_service
        elements = { 203.0.113.9 : 198.51.100.77 . 8080 }
    }
    chain audit {
        ip saddr @payroll
        ip6 daddr @payroll-nets
        ip saddr @payroll-range comment "lossy"
        ip saddr . tcp dport . iifname @payroll-pairs
        ip saddr 198.51.100.77 ip daddr 203.0.113.9 log prefix "payroll"
        ip saddr & 255.255.255.0 { 198.51.100.0, 203.0.113.0 }
        ip daddr != { 198.51.100.0/25, 203.0.113.9 }
        ip6 saddr 2001:db8:77::/52
        ip saddr > 198.51.100.77 comment "lossy"
        iifname "acme*"
        iifname { "acme0", "cali*" }
        iif "acme0"
        ct original ip daddr 203.0.113.9 ct reply ip6 saddr 2001:db8:77::9
        icmpv6 type nd-neighbor-solicit @th,64,128 0x20010db8007700000000000000000009
        @nh,96,32 0xc633644d comment "lossy"
        @th,160,32 0xcb007109
        ip daddr set 203.0.113.9
        meta mark set ip saddr map { 198.51.100.77 : 7 }
    }
    chain translate {
        type nat hook prerouting priority -90
        ip saddr vmap { 198.51.100.77 : jump audit }
        meta l4proto tcp dnat ip to ip daddr map @payroll-backends
        ip6 daddr 2001:db8:99::9 dnat to 2001:db8:77::9
    }
}
table bridge acme {
    chain audit {
        ether saddr 00:1b:21:77:88:99 ip saddr 198.51.100.77
        ether daddr { 00:1b:21:77:88:99, 00:1b:21:77:88:9a }
        vlan id 7 ip daddr 203.0.113.9
        arp daddr ip 203.0.113.9
        ether daddr set 00:1b:21:77:88:99
    }
}
table arp acme {
    chain audit {
        type filter hook input priority 0
        arp saddr ether 00:1b:21:77:88:99 arp saddr ip 198.51.100.77 drop
        arp daddr ip { 198.51.100.0/24, 203.0.113.9 } drop
    }
}
table netdev acme {
    chain audit {
        type filter hook ingress device "acme0" priority 0
        ip saddr 198.51.100.0/24 ether saddr 00:1b:21:77:88:99 drop
    }
}
"#;

const LINKS: &str = "link add acme0 type veth peer name acme1
    link set acme0 address 00:1b:21:77:88:9a up
    link set acme1 up
    address add 203.0.113.9/24 dev acme0
    route add 198.51.100.0/24 via 203.0.113.99 table 77
    rule add from 198.51.100.77 iif acme0 table 77
    neigh add 203.0.113.99 lladdr 00:1b:21:77:88:99 dev acme0
    neigh add proxy 198.51.100.99 dev acme0";

const NAMES: &str = "acme payroll audit Alice lossy quarantine vethclient retail";
const ADDRESSES: [&str; 8] = [
    "198.51.100.77",
    "198.51.100.99",
    "198.51.100.200",
    "203.0.113.9",
    "203.0.113.99",
    "192.0.2.1",
    "2001:db8:77::9",
    "2001:db8:99::9",
];
/// As text and as bytes, the starts of those addresses, of the MAC addresses, and of the lab's own.
const STARTS: [(&str, &[u8]); 6] = [
    ("198.51.100.", &[198, 51, 100]),
    ("203.0.113.", &[203, 0, 113]),
    ("2001:db8:", &[0x20, 0x01, 0x0d, 0xb8]),
    ("00:1b:21:", &[0, 0x1b, 0x21, 0x77]),
    ("100.72.5.", &[100, 72, 5]),
    ("192.168.77.", &[192, 168, 77]),
];

pub(super) fn tests() -> Vec<Test> {
    vec![case!(keeps_its_meaning_and_nothing_of_the_site)]
}

fn keeps_its_meaning_and_nothing_of_the_site() -> Result<()> {
    let (desk, lab) = (Desk::new()?, crate::lab(Lab::flannel)?);
    furnish(&lab)?;
    let mut tracer = desk.start(&lab, Role::Node, "mercury", "{resolver}", "node.pcapng")?;
    super::ask(&lab, "payroll")?;
    tracer.wait_for(&json!({"type": "finding"}))?;
    tracer.stop()?;
    // With a key of chance, a replacement would now and then hold three of the bytes that are looked for.
    std::fs::write(desk.path("key"), "the same on every run")?;
    desk.run("anonymize node.pcapng --output copy.pcapng --key key")?;

    let [original, copy] = [snapshot(&desk, "node.pcapng")?, snapshot(&desk, "copy.pcapng")?];
    nothing_is_left(&original, &copy, &desk.bytes("copy.pcapng")?)?;
    let key = Key::from_secret(&desk.bytes("key")?).context("the key is too short")?;
    rules_select_the_same(&original, &copy, &Anonymizer::new(key))?;

    let filters = copy.namespaces[0].interfaces.iter().flat_map(|it| &it.filters);
    let kinds: Vec<_> = filters.map(|it| matches!(it.classifier, Classifier::U32(_))).collect();
    ensure!(kinds == [true, true, false], "the filters are {kinds:?}");

    let replay = serde_json::to_string(&desk.replay("copy.pcapng")?)?;
    let texts = rules(netfilter(&copy)?).map(|(table, id, rule)| print::rule(table, id, rule).text);
    let dropper =
        texts.into_iter().find(|text| text.contains("--dport 53") && text.ends_with("DROP"));
    let dropper = dropper.context("the copy lacks the rule that dropped the query")?;
    ensure!(replay.contains(&dropper), "{dropper} is not in {replay}");
    Ok(())
}

fn furnish(lab: &Lab) -> Result<()> {
    let node = lab.node();
    node.ip(LINKS)?;
    node.feed("ipset restore", &format!("{IPSETS}\n"))?;
    for tool in ["nft-restore --noflush", "legacy-restore --noflush -w"] {
        let rules = format!("*filter\n{FILTER}\nCOMMIT\n*nat\n{NAT}\nCOMMIT\n");
        node.feed(&format!("iptables-{tool}"), &rules)?;
        node.feed(&format!("ip6tables-{tool}"), FILTER6)?;
    }
    lab.nft(NFT)?;
    node.run("tc qdisc add dev acme0 clsact")?;
    for selector in [
        "pref 1 protocol ip u32 match ip src 198.51.100.0/24",
        "pref 2 protocol ipv6 u32 match ip6 dst 2001:db8:77::9",
        "pref 3 protocol all u32 match ip dst 203.0.113.9",
    ] {
        let action = "action mirred egress redirect dev acme1";
        node.run(&format!("tc filter add dev acme0 ingress {selector} {action}"))?;
    }
    let drop =
        "-I FORWARD -s {node_pods} -p udp --dport 53 -m comment --comment quarantine -j DROP";
    lab.iptables("filter", drop)
}

fn snapshot(desk: &Desk, file: &str) -> Result<Arc<Snapshot>> {
    for record in Reader::new(File::open(desk.path(file))?) {
        if let Record::Snapshot(_, snapshot) = record? {
            return Ok(snapshot);
        }
    }
    bail!("{file} has no snapshot")
}

fn netfilter(snapshot: &Snapshot) -> Result<&RulesetExcerpt> {
    Ok(snapshot.namespaces[0].netfilter.get().context("the rules were not read")?)
}

fn rules(excerpt: &RulesetExcerpt) -> impl Iterator<Item = (&NfTable, ChainId, &NfRule)> {
    excerpt.tables.iter().flat_map(|table| {
        let chains = (0..).map(ChainId).zip(&table.chains);
        chains.flat_map(move |(id, chain)| chain.rules.iter().map(move |rule| (table, id, rule)))
    })
}

/// A register's bytes are in hex, and an element's in an array.
fn spellings(text: &str, bytes: &[u8]) -> [String; 3] {
    let hex = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let list: Vec<_> = bytes.iter().map(u8::to_string).collect();
    [text.to_owned(), hex, list.join(",") + ","]
}

/// The search is in the snapshots too, since a file may have a long note in pieces.
fn nothing_is_left(original: &Snapshot, copy: &Snapshot, file: &[u8]) -> Result<()> {
    let (original, copy) = (serde_json::to_string(original)?, serde_json::to_string(copy)?);
    let file = String::from_utf8_lossy(file);
    let names = NAMES.split(' ').map(|name| (name, name.as_bytes()));
    for (text, bytes) in names.chain(STARTS) {
        let spellings = spellings(text, bytes);
        let found = spellings.iter().filter(|it| original.contains(*it)).count();
        let wanted =
            if ["acme", "198.51.100.", "2001:db8:", "00:1b:21:"].contains(&text) { 3 } else { 1 };
        ensure!(found >= wanted, "the search finds {found} of {spellings:?} in the original");
        for spelling in spellings {
            let left =
                copy.find(&spelling).map(|at| &copy[at.saturating_sub(200)..at + spelling.len()]);
            ensure!(left.is_none() && !file.contains(&spelling), "{spelling} is left: {left:?}");
        }
    }
    Ok(())
}

/// Each rule makes of a packet's replacement what it made of the packet.
fn rules_select_the_same(
    original: &Snapshot,
    copy: &Snapshot,
    anonymizer: &Anonymizer,
) -> Result<()> {
    let addresses: Vec<IpAddr> = ADDRESSES.iter().map(|it| it.parse()).collect::<Result<_, _>>()?;
    let pairs = addresses.iter().flat_map(|&src| addresses.iter().map(move |&dst| (src, dst)));
    let calls: Vec<_> = pairs
        .filter(|(src, dst)| src.is_ipv6() == dst.is_ipv6())
        .map(|(src, dst)| Tuple { proto: Proto::TCP, src, sport: 9, dst, dport: 80 })
        .collect();
    let bare = Snapshot { is_whole: false, calls: calls.clone(), namespaces: Vec::new() };
    let Some(Record::Snapshot(_, replaced)) =
        anonymizer.record(Record::Snapshot(Default::default(), Arc::new(bare)))
    else {
        bail!("a snapshot is dropped")
    };
    let (before, after) = (netfilter(original)?, netfilter(copy)?);
    ensure!(rules(before).count() == rules(after).count(), "the copy has other rules");
    let interfaces = original.namespaces[0].interfaces.iter().zip(&copy.namespaces[0].interfaces);
    for ((table, id, rule), (new_table, new_id, new_rule)) in rules(before).zip(rules(after)) {
        let is_lossy = rule.comments().any(|it| it == "lossy");
        let is_seen = |call: &&Tuple| match table.family {
            tracer_model::rule::Family::Ip => call.src.is_ipv4(),
            tracer_model::rule::Family::Ip6 => call.src.is_ipv6(),
            // The evaluator has no ARP packets.
            tracer_model::rule::Family::Arp => false,
            _ => true,
        };
        for (call, new_call) in calls.iter().zip(&replaced.calls).filter(|(it, _)| is_seen(it)) {
            for (link, new_link) in interfaces.clone() {
                let old = truth(before, table, rule, *call, &link.name);
                let new = truth(after, new_table, new_rule, *new_call, &new_link.name);
                ensure!(
                    old == new || is_lossy && new == Truth::Maybe,
                    "for {call:?} on {}, `{}` is {old:?} and `{}` is {new:?}",
                    link.name,
                    print::rule(table, id, rule).text,
                    print::rule(new_table, new_id, new_rule).text,
                );
            }
        }
    }
    Ok(())
}

fn truth(all: &RulesetExcerpt, table: &NfTable, rule: &NfRule, call: Tuple, link: &str) -> Truth {
    let (src, dst) = (SocketAddr::new(call.src, call.sport), SocketAddr::new(call.dst, call.dport));
    let packet = PacketInfo {
        in_interface: Some(link.into()),
        physdev_in: Some(link.into()),
        ct_original: Some((src, dst)),
        ct_reply: Some((dst, src)),
        ..PacketInfo::new(call.proto.0, src, dst)
    };
    let view = PacketView::new(&packet, None);
    let evaluator = Evaluator { table, ipsets: &all.ipsets, view: &view };
    rule.tests().map(|test| evaluator.test(test, Partial::UNKNOWN)).min().unwrap_or(Truth::Yes)
}
