//! The matches on a packet's own headers and interfaces.

use super::extension::ExtensionBuilder;
use crate::decode::raw::Raw;
use crate::model::{PacketEnd::*, *};
use crate::print::iptables::{interface, tcp_flags};
use crate::print::range::span;

fn port_test(side: PacketEnd, low: u16, high: u16) -> Match {
    Match::between(Expr::Field(PacketField::port(side)), Word::port(low), Word::port(high))
}

fn port_option(builder: &mut ExtensionBuilder, side: PacketEnd, range: Raw<'_>, invert: bool) {
    let (low, high) = (range.u16(0), range.u16(2));
    if (low, high) != (0, u16::MAX) || invert {
        let option = if side == Source { "--sport" } else { "--dport" };
        let text = format!("{option} {}", span(low, high, ':'));
        builder.option(invert, text, port_test(side, low, high));
    }
}

/// `struct xt_udp`, or the ports of `struct xt_tcp`.
pub(super) fn ports(builder: &mut ExtensionBuilder, info: Raw<'_>, invert: u8) {
    port_option(builder, Source, info, invert & 1 != 0);
    port_option(builder, Destination, Raw(info.slice(4, 4)), invert & 2 != 0);
}

/// `struct xt_tcp`
pub(super) fn tcp(builder: &mut ExtensionBuilder, info: Raw<'_>) {
    let (option, mask, set, invert) = (info.u8(8), info.u8(9), info.u8(10), info.u8(11));
    ports(builder, info, invert);
    if option != 0 {
        builder.option(invert & 8 != 0, format!("--tcp-option {option}"), Match::Unknown);
    }
    if mask != 0 {
        let test = Match::masked(PacketField::TCP_FLAGS, Word::new(&[mask]), Word::new(&[set]));
        builder.option(invert & 4 != 0, tcp_flags(mask, set), test);
    }
}

/// `struct xt_sctp_info`
pub(super) fn sctp(builder: &mut ExtensionBuilder, info: Raw<'_>) {
    let (flags, invert) = (info.u32(284), info.u32(288));
    for (bit, side, at) in [(1, Source, 4), (2, Destination, 0)] {
        if flags & bit != 0 {
            port_option(builder, side, Raw(info.slice(at, 4)), invert & bit != 0);
        }
    }
    if flags & 4 != 0 {
        builder.option(invert & 4 != 0, "--chunk-types", Match::Unknown);
    }
}

/// `struct xt_multiport_v1`
pub(super) fn multiport(builder: &mut ExtensionBuilder, info: Raw<'_>) {
    let (option, sides): (_, &[PacketEnd]) = match info.u8(0) {
        0 => ("--sports", &[Source]),
        1 => ("--dports", &[Destination]),
        _ => ("--ports", &[Source, Destination]),
    };
    let (mut texts, mut tests) = (Vec::new(), Vec::new());
    let mut at = 0;
    while at < usize::from(info.u8(1)).min(15) {
        let last = at + usize::from(info.u8(32 + at) != 0);
        let (low, high) = (info.u16(2 + 2 * at), info.u16(2 + 2 * last));
        texts.push(span(low, high, ':'));
        tests.extend(sides.iter().map(|&side| port_test(side, low, high)));
        at = last + 1;
    }
    let text = format!("{option} {}", texts.join(","));
    builder.option(info.u8(47) != 0, text, Match::Any(tests.into()));
}

/// `struct ipt_icmp` and `struct ip6t_icmp`
pub(super) fn icmp(builder: &mut ExtensionBuilder, info: Raw<'_>, ipv6: bool) {
    let (kind, low, high, invert) = (info.u8(0), info.u8(1), info.u8(2), info.u8(3) & 1 != 0);
    let option = if ipv6 { "--icmpv6-type" } else { "--icmp-type" };
    if kind == u8::MAX && !ipv6 {
        builder.option(invert, format!("{option} any"), Match::Any([].into()).inverted(true));
    } else if (low, high) == (0, u8::MAX) {
        let test = Match::equals(PacketField::ICMP_TYPE, Word::new(&[kind]));
        builder.option(invert, format!("{option} {kind}"), test);
    } else {
        let both = PacketField::Payload { layer: Layer::Transport, offset: 0, len: 2 };
        let test = Match::equals(both, Word::new(&[kind, low]));
        builder.option(invert, format!("{option} {kind}/{low}"), test);
    }
}

/// `struct xt_iprange_mtinfo`
pub(super) fn iprange(builder: &mut ExtensionBuilder, info: Raw<'_>, ipv6: bool) {
    let (flags, len) = (info.u8(64), if ipv6 { 16 } else { 4 });
    for (bit, side, name, at) in [(1, Source, "src", 0), (2, Destination, "dst", 32)] {
        if flags & bit != 0 {
            let (low, high) = (info.word(at, len), info.word(at + 16, len));
            let text = format!("--{name}-range {}-{}", low.as_ip(), high.as_ip());
            let test = Match::between(Expr::Field(PacketField::address(side, ipv6)), low, high);
            builder.option(flags & (bit << 4) != 0, text, test);
        }
    }
}

/// `struct xt_length_info`
pub(super) fn length(builder: &mut ExtensionBuilder, info: Raw<'_>) {
    let (low, high) = (info.u16(0), info.u16(2));
    let mut length = Expr::Field(PacketField::Meta(Meta::LENGTH));
    if cfg!(target_endian = "little") {
        length = Expr::Swapped(Box::new(length));
    }
    let bound = |bound: u16| Word::new(&u32::from(bound).to_be_bytes());
    let text = format!("--length {}", span(low, high, ':'));
    builder.option(info.u8(4) != 0, text, Match::between(length, bound(low), bound(high)));
}

/// The part of an interface name that its mask covers: with the NUL if exact, without for `eth+`.
fn pattern(name: &[u8], mask: &[u8]) -> Word {
    Word::new(name).resized(mask.iter().take_while(|byte| **byte != 0).count())
}

/// `None` if every interface matches.
pub(crate) fn interface_test(field: PacketField, name: &[u8], mask: &[u8]) -> Option<Match> {
    (name.first().is_some_and(|first| *first != 0))
        .then(|| Match::equals(field, pattern(name, mask)))
}

/// `struct xt_physdev_info`
pub(super) fn physdev(builder: &mut ExtensionBuilder, info: Raw<'_>) {
    let (invert, present) = (info.u8(64), info.u8(65));
    for (side, word, at, named, any) in [(Source, "in", 0, 1, 8), (Destination, "out", 32, 2, 16)] {
        let port = PacketField::BridgePort(side);
        if present & any != 0 {
            let test = Match::equals(port, Word::new(&[0])).inverted(true);
            builder.option(invert & any != 0, format!("--physdev-is-{word}"), test);
        }
        if present & named != 0 {
            let name = pattern(info.slice(at, 16), info.slice(at + 16, 16));
            let text = format!("--physdev-{word} {}", interface(&name));
            builder.option(invert & named != 0, text, Match::equals(port, name));
        }
    }
    if present & 4 != 0 {
        let test = Match::equals(PacketField::Bridged, Word::new(&[1]));
        builder.option(invert & 4 != 0, "--physdev-is-bridged", test);
    }
}
