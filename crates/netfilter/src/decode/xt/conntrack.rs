//! The `conntrack` and `state` matches.

use super::extension::ExtensionBuilder;
use crate::decode::raw::Raw;
use crate::model::{Ct, CtDirection, Expr, Match, PacketField, Word, ct_bits};
use crate::print::{iptables::network, names, range::span};

const STATE_SNAT: u32 = 1 << 6;
const STATE_DNAT: u32 = 1 << 7;
const STATE_UNTRACKED: u32 = 1 << 8;

const STATES: &[(u32, &str)] = &[
    (ct_bits::INVALID, "INVALID"),
    (ct_bits::NEW, "NEW"),
    (ct_bits::RELATED, "RELATED"),
    (ct_bits::ESTABLISHED, "ESTABLISHED"),
    (STATE_UNTRACKED, "UNTRACKED"),
    (STATE_SNAT, "SNAT"),
    (STATE_DNAT, "DNAT"),
];
const STATUSES: &[(u32, &str)] =
    &[(1, "EXPECTED"), (2, "SEEN_REPLY"), (4, "ASSURED"), (8, "CONFIRMED")];

/// The four ends of an entry, in the order of the structure.
const ENDS: [(&str, CtDirection, Ct, Ct); 4] = [
    ("origsrc", CtDirection::Original, Ct::SRC, Ct::SRC_PORT),
    ("origdst", CtDirection::Original, Ct::DST, Ct::DST_PORT),
    ("replsrc", CtDirection::Reply, Ct::SRC, Ct::SRC_PORT),
    ("repldst", CtDirection::Reply, Ct::DST, Ct::DST_PORT),
];

fn state_test(states: u32) -> Match {
    let bit = |from, to| if states & from != 0 { to } else { 0 };
    let state = states & 0xf | bit(STATE_UNTRACKED, ct_bits::UNTRACKED);
    let state = Match::any_bit(PacketField::CT_STATE, state);
    match bit(STATE_SNAT, ct_bits::STATUS_SNAT) | bit(STATE_DNAT, ct_bits::STATUS_DNAT) {
        0 => state,
        status => Match::Any([state, Match::any_bit(PacketField::CT_STATUS, status)].into()),
    }
}

/// `struct xt_state_info`, whose bits are those of nftables.
pub(super) fn state(builder: &mut ExtensionBuilder, info: Raw<'_>) {
    let untracked = if info.u32(0) & ct_bits::UNTRACKED != 0 { STATE_UNTRACKED } else { 0 };
    let states = info.u32(0) & 0xf | untracked;
    builder.option(false, format!("--state {}", names::flags(STATES, states)), state_test(states));
}

/// `struct xt_conntrack_mtinfo3`
pub(super) fn conntrack(builder: &mut ExtensionBuilder, info: Raw<'_>, ipv6: bool) {
    const STATE_ALIAS: u16 = 1 << 13;
    let (present, invert) = (info.u16(146), info.u16(148));
    let (states, statuses) = (info.u16(150).into(), info.u16(152).into());
    let mut state_option = "--ctstate";
    if present & STATE_ALIAS != 0 {
        *builder = ExtensionBuilder::new("-m", "state");
        state_option = "--state";
    }
    let mut option = |bit: usize, text: String, test| {
        if present & (1 << bit) != 0 {
            builder.option(invert & (1 << bit) != 0, text, test);
        }
    };
    option(0, format!("{state_option} {}", names::flags(STATES, states)), state_test(states));
    let protocol =
        Match::equals(PacketField::Ct(Ct::PROTOCOL, None), Word::new(&[info.u16(136) as u8]));
    option(1, format!("--ctproto {}", info.u16(136)), protocol);
    let len = if ipv6 { 16 } else { 4 };
    for (n, (name, direction, key, _)) in ENDS.into_iter().enumerate() {
        let (address, mask) = (info.word(32 * n, len), info.word(32 * n + 16, len));
        let text = match mask.bits() == mask.span() {
            true => address.as_ip().to_string(),
            false => network(&address, &mask),
        };
        let address = Word::from_bits(address.bits() & mask.bits(), len);
        let test = Match::masked(PacketField::Ct(key, Some(direction)), mask, address);
        option(2 + n, format!("--ct{name} {text}"), test);
    }
    for (n, (name, direction, _, key)) in ENDS.into_iter().enumerate() {
        let (low, high) = (info.u16(138 + 2 * n), info.u16(154 + 2 * n));
        let port = Expr::Field(PacketField::Ct(key, Some(direction)));
        let test = Match::between(port, Word::port(low), Word::port(high));
        option(8 + n, format!("--ct{name}port {}", span(low, high, ':')), test);
    }
    let text = format!("--ctstatus {}", names::flags(STATUSES, statuses));
    option(6, text, Match::any_bit(PacketField::CT_STATUS, statuses));
    option(7, format!("--ctexpire {}", span(info.u32(128), info.u32(132), ':')), Match::Unknown);
    if present & (1 << 12) != 0 {
        let reply = invert & (1 << 12) != 0;
        let test = Match::equals(PacketField::Ct(Ct::DIRECTION, None), Word::new(&[reply.into()]));
        builder.option(false, if reply { "--ctdir REPLY" } else { "--ctdir ORIGINAL" }, test);
    }
}
