//! The table of matches, and those that look beyond the packet's headers.

use tracer_model::net::Mac;

use super::extension::{Blob, ExtensionBuilder};
use super::{conntrack, headers};
use crate::abi;
use crate::decode::{names::IndexNames, raw::Raw};
use crate::model::*;
use crate::print::iptables::{masked_hex, quoted};
use crate::print::names;

/// `-m limit` stores the time between packets in these parts of a second.
pub(crate) const LIMIT_SCALE: u64 = 10_000;

pub(super) fn decode(blob: Blob<'_>, names: &mut dyn IndexNames) -> Statement {
    let (info, ipv6) = (Raw(blob.data), blob.ipv6);
    let mut builder = ExtensionBuilder::new("-m", blob.name);
    let d = &mut builder;
    match (blob.name, blob.revision) {
        ("tcp", 0) => headers::tcp(d, info),
        ("udp" | "udplite", 0) => headers::ports(d, info, info.u8(8)),
        ("sctp", 0) => headers::sctp(d, info),
        ("multiport", 1) => headers::multiport(d, info),
        ("icmp" | "icmp6", 0) => headers::icmp(d, info, ipv6),
        ("iprange", 1) => headers::iprange(d, info, ipv6),
        ("length", 0) => headers::length(d, info),
        ("physdev", 0) => headers::physdev(d, info),
        ("conntrack", 3) => conntrack::conntrack(d, info, ipv6),
        ("state", 0) => conntrack::state(d, info),
        ("mac", 0) => mac(d, info),
        ("mark", 1) => mark(d, info, PacketField::MARK),
        ("connmark", 1) => mark(d, info, PacketField::Ct(Ct::MARK, None)),
        ("addrtype", 1) => addrtype(d, info, ipv6),
        ("set", 1..=4) => set(d, info, names),
        ("nfacct", _) => d.append(format!("--nfacct-name  {}", quoted(&info.text(0, 32)))),
        // kube-proxy's session affinity puts `--set`, which always matches, in its DNAT rules.
        ("recent", 1) if info.u8(8) & 2 != 0 && info.u8(9) == 0 => recent(d, info, ipv6),
        // ufw has one in each IPv6 chain. Only hop-by-hop and destination options come before a routing header.
        ("rt", _) => {
            let is_next = |it| Match::equals(PacketField::protocol(true), Word::new(&[it]));
            describe(d, blob.name, info, ipv6);
            d.require(Match::Any([0, 43, 60].map(is_next).into()));
            d.require(Match::Unknown);
        }
        _ => {
            describe(d, blob.name, info, ipv6);
            d.require(meaning(blob.name, info, ipv6).unwrap_or(Match::Unknown));
        }
    }
    builder.finish()
}

/// The test of a match that [`describe`] prints. Only a simulation knows the fields that these read.
fn meaning(name: &str, info: Raw<'_>, ipv6: bool) -> Option<Match> {
    Some(match name {
        "statistic" => Match::Random,
        "hl" | "ttl" => {
            let op = *[Op::Eq, Op::Ne, Op::Lt, Op::Gt].get(usize::from(info.u8(0)))?;
            Match::Compare(Expr::Field(PacketField::ttl(ipv6)), op, Word::new(&[info.u8(1)]))
        }
        "pkttype" => {
            let kind = Word::new(&[info.u32(0) as u8]);
            Match::equals(PacketField::Meta(Meta::PKTTYPE), kind).inverted(info.u32(4) != 0)
        }
        // The same lookup as nft's `fib saddr . mark . iif oif`, unless `--accept-local` is given.
        "rpfilter" if info.u8(0) & 4 == 0 => {
            let strict = if info.u8(0) & 1 == 0 { FibFlags::IIF } else { 0 };
            let marked = if info.u8(0) & 2 != 0 { FibFlags::MARK } else { 0 };
            let back =
                PacketField::Fib(FibResult::Oif, FibFlags(FibFlags::SADDR | strict | marked));
            Match::equals(back, Word::host(0)).inverted(info.u8(0) & 8 == 0)
        }
        _ => return None,
    })
}

/// `struct xt_mac_info`
fn mac(builder: &mut ExtensionBuilder, info: Raw<'_>) {
    let source = PacketField::Payload { layer: Layer::Link, offset: 6, len: 6 };
    let text = format!("--mac-source {}", Mac::from_slice(info.slice(0, 6)).unwrap_or_default());
    builder.option(info.u32(8) != 0, text, Match::equals(source, info.word(0, 6)));
}

/// Prints the options of matches whose outcome an observed packet cannot settle.
fn describe(builder: &mut ExtensionBuilder, name: &str, info: Raw<'_>, ipv6: bool) {
    match name {
        "statistic" => {
            let random = info.u16(0) == 0;
            builder.append(if random { "--mode random" } else { "--mode nth" });
            builder.append_if(info.u16(2) & 1 != 0, "!");
            builder.append(match random {
                true => format!("--probability {:.11}", f64::from(info.u32(4)) / 2f64.powi(31)),
                false => format!("--every {} --packet {}", u64::from(info.u32(4)) + 1, info.u32(8)),
            });
        }
        "limit" => builder.text = limit_text(info.u32(0).into(), info.u32(4)),
        "recent" => recent(builder, info, ipv6),
        // `struct xt_owner_match_info`
        "owner" => {
            let ids = |at| match (info.u32(at), info.u32(at + 4)) {
                (first, last) if first == last => first.to_string(),
                (first, last) => format!("{first}-{last}"),
            };
            for (bit, option) in [
                (4, "--socket-exists".to_owned()),
                (1, format!("--uid-owner {}", ids(0))),
                (2, format!("--gid-owner {}", ids(8))),
                (8, "--suppl-groups".to_owned()),
            ] {
                builder.append_if(info.u8(16) & info.u8(17) & bit != 0, "!");
                builder.append_if(info.u8(16) & bit != 0, option);
            }
        }
        "rpfilter" => {
            let options = [(1, "loose"), (2, "validmark"), (4, "accept-local"), (8, "invert")];
            for (bit, option) in options {
                builder.append_if(info.u8(0) & bit != 0, format!("--{option}"));
            }
        }
        "ipvs" if info.u8(39) == 1 => {
            builder.append_if(info.u8(38) & 1 != 0, "!");
            builder.append("--ipvs");
        }
        "ipvs" => {
            let address = info.word(0, if ipv6 { 16 } else { 4 }).as_ip().to_string();
            let (proto, port) = (info.u8(34).to_string(), info.be16(32).to_string());
            for (bit, option, value) in
                [(2, "vproto", proto), (4, "vaddr", address), (8, "vport", port)]
            {
                builder.append_if(info.u8(38) & info.u8(39) & bit != 0, "!");
                builder.append_if(info.u8(39) & bit != 0, format!("--{option} {value}"));
            }
        }
        "hl" | "ttl" => {
            let (mode, limit) = (info.u8(0), info.u8(1));
            builder.append_if(mode == 1, "!");
            let op = names::name(&[(0, "eq"), (1, "eq"), (2, "lt"), (3, "gt")], mode.into());
            builder.append(format!("--{name}-{op} {limit}"));
        }
        "rt" if info.u8(16) == 1 => {
            builder.append_if(info.u8(17) & 1 != 0, "!");
            builder.append(format!("--rt-type {}", info.u32(0)));
        }
        "pkttype" => {
            builder.append_if(info.u32(4) != 0, "!");
            let kinds = [(0, "unicast"), (1, "broadcast"), (2, "multicast")];
            builder.append(format!("--pkt-type {}", names::name(&kinds, info.u32(0))));
        }
        _ => {}
    }
}

pub(crate) fn limit_text(period: u64, burst: u32) -> String {
    let period = period.max(1);
    let units = [("day", 86_400), ("hour", 3600), ("min", 60), ("sec", 1)];
    let units = units.map(|(name, seconds)| (name, seconds * LIMIT_SCALE));
    // The shortest unit in which the rate is still close to a whole number.
    let fitting =
        units.iter().take_while(|(_, unit)| period <= *unit && unit / period >= unit % period);
    let (name, unit) = fitting.last().unwrap_or(&units[0]);
    match burst {
        5 => format!("-m limit --limit {}/{name}", unit / period),
        _ => format!("-m limit --limit {}/{name} --limit-burst {burst}", unit / period),
    }
}

/// `struct xt_mark_mtinfo1` and `struct xt_connmark_mtinfo1`
fn mark(builder: &mut ExtensionBuilder, info: Raw<'_>, field: PacketField) {
    let (mark, mask) = (info.u32(0), info.u32(4));
    let test = Match::masked(field, Word::host(mask), Word::host(mark));
    builder.option(info.u8(8) != 0, format!("--mark {}", masked_hex(mark, mask)), test);
}

/// `struct xt_addrtype_info_v1`
fn addrtype(builder: &mut ExtensionBuilder, info: Raw<'_>, ipv6: bool) {
    let flags = info.u32(4);
    let limit = |bit, to| if flags & bit != 0 { to } else { 0 };
    let limits = limit(4, FibFlags::IIF) | limit(8, FibFlags::OIF);
    for (at, end, name, invert) in [(0, FibFlags::SADDR, "src", 1), (2, FibFlags::DADDR, "dst", 2)]
    {
        let kinds = names::ADDRESS_TYPES.iter().filter(|(kind, _)| info.u16(at) & (1 << kind) != 0);
        let field = PacketField::Fib(FibResult::Type, FibFlags(end | limits));
        let is = |kind: u8| Match::equals(field, Word::host(kind.into()));
        let test = |kind| match kind {
            // `match_type6` goes by the address's own bits, and so a local address is unicast too.
            abi::RTN_UNICAST if ipv6 => is(abi::RTN_MULTICAST).inverted(true),
            _ => is(kind),
        };
        let (texts, tests): (Vec<_>, Vec<_>) =
            kinds.map(|(kind, text)| (text.to_uppercase(), test(*kind as u8))).unzip();
        if !tests.is_empty() {
            let text = format!("--{name}-type {}", texts.join(","));
            builder.option(flags & invert != 0, text, Match::Any(tests.into()));
        }
    }
    builder.append_if(flags & 4 != 0, "--limit-iface-in");
    builder.append_if(flags & 8 != 0, "--limit-iface-out");
}

/// `struct xt_set_info`, with which every revision from 1 on begins.
fn set(builder: &mut ExtensionBuilder, info: Raw<'_>, names: &mut dyn IndexNames) {
    let (index, dimensions, flags) = (info.u16(0), info.u8(2).min(6), info.u8(3));
    let name = names.ipset(index).unwrap_or_else(|| format!("#{index}"));
    let (source, destination) = ((PacketEnd::Source, "src"), (PacketEnd::Destination, "dst"));
    let side = |n: u8| if flags & (1 << n) != 0 { source } else { destination };
    let (sides, words): (Vec<_>, Vec<_>) = (1..=dimensions).map(side).unzip();
    let text = format!("--match-set {name} {}", words.join(","));
    let return_nomatch = flags & 0x80 != 0;
    let test = Match::Ipset(Box::new(IpsetMatch { name, sides }));
    builder.option(flags & 1 != 0, text, if return_nomatch { Match::Unknown } else { test });
    builder.append_if(return_nomatch, "--return-nomatch");
}

/// `struct xt_recent_mtinfo_v1`
fn recent(builder: &mut ExtensionBuilder, info: Raw<'_>, ipv6: bool) {
    let (seconds, hits, mode) = (info.u32(0), info.u32(4), info.u8(8));
    builder.append_if(info.u8(9) != 0, "!");
    for (bit, option) in [(2, "--set"), (1, "--rcheck"), (4, "--update"), (8, "--remove")] {
        builder.append_if(mode & bit != 0, option);
    }
    builder.append_if(seconds != 0, format!("--seconds {seconds}"));
    builder.append_if(mode & 32 != 0, "--reap");
    builder.append_if(hits != 0, format!("--hitcount {hits}"));
    builder.append_if(mode & 16 != 0, "--rttl");
    builder.append(format!("--name {}", info.text(10, 200)));
    builder.append(format!("--mask {}", info.word(212, if ipv6 { 16 } else { 4 }).as_ip()));
    builder.append(if info.u8(210) == 0 { "--rsource" } else { "--rdest" });
}
