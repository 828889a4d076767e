//! The nftables statements that use no register: reject, log, limit and the like.
//!
//! iptables-nft writes `-m limit` and `-j NFLOG` as such statements, so those have two spellings.

use tracer_model::rule::{Backend, Family};

use super::{nft_scope::TableScope, xt};
use crate::{
    abi,
    attrs::Attrs,
    model::{Match, RuleVerdict, Statement},
    print::names,
};

pub(super) fn decode(table: &TableScope, name: &str, expr: Attrs<'_>) -> Option<Statement> {
    let iptables = table.backend == Backend::IptablesNft;
    let verdict = |verdict| Some(Statement::Verdict(verdict));
    let unknown = Statement::Match(Match::Unknown);
    let (text, meaning) = match name {
        "reject" => (reject(table.family, expr)?, verdict(RuleVerdict::Reject)),
        "notrack" => (name.into(), Some(Statement::Notrack)),
        "queue" => (format!("queue to {}", expr.be16(1).unwrap_or(0)), verdict(RuleVerdict::Queue)),
        "limit" => (limit(iptables, expr)?, Some(unknown)),
        "log" => (log(iptables, expr), None),
        "dynset" => {
            let verb = ["add", "update", "delete"].get(expr.be32(3)? as usize)?;
            // With expressions of its own, such as a limit, it is a condition too.
            (format!("{verb} @{}", expr.text(1)?), expr.get(7).or(expr.get(10)).map(|_| unknown))
        }
        "objref" if expr.be32(1) == Some(1) => {
            (format!("counter name \"{}\"", expr.text(2)?), None)
        }
        "flow_offload" => (format!("flow add @{}", expr.text(1)?), None),
        "dup" | "last" => (name.into(), None),
        _ => return None,
    };
    Some(Statement::preformatted(text, meaning))
}

fn reject(family: Family, expr: Attrs<'_>) -> Option<String> {
    let code = expr.u8(2).unwrap_or(0).into();
    let (protocol, codes) = match (expr.be32(1)?.cast_signed(), family) {
        (abi::NFT_REJECT_TCP_RST, _) => return Some("reject with tcp reset".into()),
        (abi::NFT_REJECT_ICMPX_UNREACH, _) => ("icmpx", names::ICMPX_CODES),
        (_, Family::Ip6) => ("icmpv6", names::ICMPV6_CODES),
        (_, Family::Ip) => ("icmp", names::ICMP_CODES),
        // Only the rest of the rule tells the two ICMPs apart, so the printer names the code.
        _ => return Some(format!("{}{code}", names::REJECT_WITH_CODE)),
    };
    Some(match names::name(codes, code) {
        code if code == "port-unreachable" => "reject".into(),
        code => format!("reject with {protocol} {code}"),
    })
}

fn limit(iptables: bool, expr: Attrs<'_>) -> Option<String> {
    const DEFAULT_BURST: u32 = 5;
    let (rate, seconds, burst) = (expr.be64(1)?, expr.be64(2)?, expr.be32(3).unwrap_or(0));
    if iptables {
        let period = xt::LIMIT_SCALE.checked_mul(seconds)?.checked_div(rate)?;
        return Some(xt::limit_text(period, burst));
    }
    let units = [(1, "second"), (60, "minute"), (3600, "hour"), (86400, "day"), (604800, "week")];
    let unit = names::name(&units, seconds.try_into().ok()?);
    let over = if expr.be32(5).unwrap_or(0) & 1 != 0 { "over " } else { "" };
    Some(match (expr.be32(4).unwrap_or(0), burst) {
        (0, 0 | DEFAULT_BURST) => format!("limit rate {over}{rate}/{unit}"),
        (0, _) => format!("limit rate {over}{rate}/{unit} burst {burst} packets"),
        _ => format!("limit rate {over}{rate} bytes/{unit}"),
    })
}

fn log(iptables: bool, expr: Attrs<'_>) -> String {
    const LEVELS: [&str; 9] =
        ["emerg", "alert", "crit", "err", "warn", "notice", "info", "debug", "audit"];
    let (group, prefix, size) = (expr.be16(1), expr.text(2), expr.be32(3));
    if iptables && let Some(group) = group {
        let (size, threshold) = (size.filter(|size| *size != 0), expr.be16(4).unwrap_or(0));
        return xt::nflog_text(&prefix.unwrap_or_default(), group, size, threshold);
    }
    let level = expr.be32(5).and_then(|level| LEVELS.get(level as usize));
    let mut text = "log".to_owned();
    text.extend(prefix.map(|prefix| format!(" prefix \"{prefix}\"")));
    text.extend(group.map(|group| format!(" group {group}")));
    text.extend(size.map(|len| format!(" snaplen {len}")));
    text.extend(level.filter(|level| **level != "warn").map(|level| format!(" level {level}")));
    text
}
