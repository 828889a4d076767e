//! iptables-save's syntax.

use std::fmt::Display;

use tracer_model::rule::Family;

use super::names;
use super::range::{nat_range, span};
use crate::model::*;

/// The options that precede every match, in the order that iptables-save gives them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Position {
    Source,
    Destination,
    In,
    Out,
    Protocol,
    Fragment,
    Match,
    Target,
}

/// `None` if the rule has something that iptables cannot express.
pub(crate) fn rule(table: &NfTable, chain: &str, entry: &NfRule) -> Option<String> {
    let mut line = SaveLine { ipv6: table.family == Family::Ip6, ..SaveLine::default() };
    for statement in &entry.statements {
        let text = match statement {
            Statement::Match(test) => {
                line.test(test)?;
                continue;
            }
            Statement::Preformatted(preformatted) => preformatted.text.to_string(),
            Statement::Comment(text) => format!("-m comment --comment {}", quoted(text)),
            Statement::Nat(translation) => nat(translation)?,
            Statement::Assign(PacketField::Meta(Meta::NFTRACE), _) => "-j TRACE".into(),
            Statement::Verdict(to) => verdict(table, *to)?,
            _ => return None,
        };
        match text.get(..2)? {
            "-m" => line.add(Position::Match, false, text),
            "-j" | "-g" => line.add(Position::Target, false, text),
            _ => return None,
        }
        line.in_proto_match = false;
    }
    line.parts.sort_by_key(|(position, _)| *position);
    Some(line.parts.iter().fold(format!("-A {chain}"), |text, (_, part)| text + " " + part))
}

#[derive(Default)]
struct SaveLine {
    ipv6: bool,
    parts: Vec<(Position, String)>,
    proto: Option<u8>,
    /// `-m tcp` or the like has been written, and the next port or flag belongs to it.
    in_proto_match: bool,
}

impl SaveLine {
    fn add(&mut self, position: Position, invert: bool, text: impl Display) {
        self.parts.push((position, format!("{}{text}", if invert { "! " } else { "" })));
    }

    fn test(&mut self, test: &Match) -> Option<()> {
        let (value, mut invert, word, high) = match test {
            Match::Compare(value, op @ (Op::Eq | Op::Ne), word) => {
                (value, *op == Op::Ne, word, word)
            }
            Match::Range { value, bounds, invert } => (value, *invert, &bounds.0, &bounds.1),
            _ => return None,
        };
        let (field, mask) = value.as_masked()?;
        let full = mask.unwrap_or(Word::from_bits(u128::MAX, word.len()));
        if let PacketField::Payload { layer: Layer::Transport, offset, len } = field {
            return self.transport((offset, len), invert, (word, high), full);
        } else if word != high {
            return None;
        }
        let (side, len) = (field.as_address(self.ipv6), if self.ipv6 { 16 } else { 4 });
        let network = || network(&word.resized(len), &full.resized(len));
        let (position, text) = match field {
            _ if side == Some(PacketEnd::Source) => (Position::Source, format!("-s {}", network())),
            _ if side == Some(PacketEnd::Destination) => {
                (Position::Destination, format!("-d {}", network()))
            }
            _ if field == PacketField::L4PROTO || field == PacketField::protocol(self.ipv6) => {
                self.proto = Some(word.as_byte());
                (Position::Protocol, format!("-p {}", names::protocol(word.as_byte())))
            }
            PacketField::Meta(Meta::IIFNAME) => (Position::In, format!("-i {}", interface(word))),
            PacketField::Meta(Meta::OIFNAME) => (Position::Out, format!("-o {}", interface(word))),
            PacketField::FRAGMENT if !self.ipv6 => {
                invert = !invert;
                (Position::Fragment, "-f".into())
            }
            PacketField::MARK => {
                self.add(Position::Match, false, "-m mark");
                self.in_proto_match = false;
                (Position::Match, format!("--mark {}", masked_hex(word.as_host(), full.as_host())))
            }
            _ => return None,
        };
        self.add(position, invert, text);
        Some(())
    }

    /// iptables-nft compiles `-m tcp` and `-m udp` to comparisons of the header's bytes.
    fn transport(
        &mut self,
        at: (u16, u8),
        invert: bool,
        (low, high): (&Word, &Word),
        mask: Word,
    ) -> Option<()> {
        let proto = self.proto.filter(|proto| matches!(*proto, proto::TCP | proto::UDP))?;
        let ports = span(low.as_port(), high.as_port(), ':');
        let text = match at {
            (0, 2) => format!("--sport {ports}"),
            (2, 2) => format!("--dport {ports}"),
            (13, 1) => tcp_flags(mask.as_byte(), low.as_byte()),
            _ => return None,
        };
        if !std::mem::replace(&mut self.in_proto_match, true) {
            self.add(Position::Match, false, format!("-m {}", names::protocol(proto)));
        }
        self.add(Position::Match, invert, text);
        // The flags are compared first, and printed last.
        if let [.., before, last] = &mut self.parts[..]
            && before.1.trim_start_matches("! ").starts_with("--tcp-flags")
        {
            std::mem::swap(before, last);
        }
        Some(())
    }
}

fn verdict(table: &NfTable, verdict: RuleVerdict) -> Option<String> {
    Some(match verdict {
        RuleVerdict::Accept => "-j ACCEPT".into(),
        RuleVerdict::Drop => "-j DROP".into(),
        RuleVerdict::Queue => "-j QUEUE".into(),
        RuleVerdict::Return => "-j RETURN".into(),
        RuleVerdict::Jump(chain) => format!("-j {}", table[chain].name),
        RuleVerdict::Goto(chain) => format!("-g {}", table[chain].name),
        RuleVerdict::Reject | RuleVerdict::Continue => return None,
    })
}

fn nat(nat: &Nat) -> Option<String> {
    let ports = nat.ports.map(|(low, high)| format!(" --to-ports {}", span(low, high, '-')));
    let mut text = match nat.kind {
        _ if nat.computed.is_some() => return None,
        NatKind::Dnat => format!("-j DNAT --to-destination {}", nat_range(nat)),
        NatKind::Snat => format!("-j SNAT --to-source {}", nat_range(nat)),
        NatKind::Redirect => format!("-j REDIRECT{}", ports.unwrap_or_default()),
        NatKind::Masquerade => format!("-j MASQUERADE{}", ports.unwrap_or_default()),
    };
    let flags = [
        (NatFlags::RANDOM, " --random"),
        (NatFlags::RANDOM_FULLY, " --random-fully"),
        (NatFlags::PERSISTENT, " --persistent"),
    ];
    text.extend(flags.iter().filter(|(flag, _)| nat.flags.has(*flag)).map(|(_, option)| *option));
    Some(text)
}

pub(crate) fn network(address: &Word, mask: &Word) -> String {
    match mask.as_prefix() {
        Some(prefix) => format!("{}/{prefix}", address.as_ip()),
        None => format!("{}/{}", address.as_ip(), mask.as_ip()),
    }
}

/// A name that does not end in NUL is a prefix.
pub(crate) fn interface(name: &Word) -> String {
    let text = String::from_utf8_lossy(name.bytes());
    text.split_once('\0').map_or_else(|| format!("{text}+"), |(exact, _)| exact.to_owned())
}

pub(crate) fn masked_hex(value: u32, mask: u32) -> String {
    if mask == u32::MAX { format!("{value:#x}") } else { format!("{value:#x}/{mask:#x}") }
}

pub(crate) fn tcp_flags(mask: u8, set: u8) -> String {
    let list = |bits: u8| match bits & 0x3f {
        0 => "NONE".to_owned(),
        bits => names::flags(names::TCP_FLAGS, bits.into()).to_uppercase(),
    };
    format!("--tcp-flags {} {}", list(mask), list(set))
}

pub(crate) fn quoted(text: &str) -> String {
    if !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b)) {
        return text.to_owned();
    }
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\'', "\\'"))
}
