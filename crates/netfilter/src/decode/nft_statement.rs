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
    Some(match name {
        "reject" => Statement::preformatted(
            reject(table.family, expr)?,
            [Statement::Verdict(RuleVerdict::Reject)],
        ),
        "notrack" => Statement::preformatted(name, [Statement::Notrack]),
        "queue" => {
            let text = format!("queue to {}", expr.be16(1).unwrap_or(0));
            Statement::preformatted(text, [Statement::Verdict(RuleVerdict::Queue)])
        }
        "limit" => {
            Statement::preformatted(limit(iptables, expr)?, [Statement::Match(Match::Unknown)])
        }
        "log" => match expr.be16(1) {
            Some(group) if iptables => {
                let prefix = expr.text(2).unwrap_or_default();
                let size = expr.be32(3).filter(|size| *size != 0);
                Statement::preformatted(
                    xt::nflog_text(&prefix, group, size, expr.be16(4).unwrap_or(0)),
                    [],
                )
            }
            _ => Statement::preformatted(log(expr), []),
        },
        "dynset" => {
            let verb = ["add", "update", "delete"].get(expr.be32(3)? as usize)?;
            // With expressions of its own, such as a limit, it is a condition too.
            let conditional =
                expr.get(7).or(expr.get(10)).map(|_| Statement::Match(Match::Unknown));
            Statement::preformatted(format!("{verb} @{}", expr.text(1)?), conditional)
        }
        "objref" if expr.be32(1) == Some(1) => {
            Statement::preformatted(format!("counter name \"{}\"", expr.text(2)?), [])
        }
        "flow_offload" => Statement::preformatted(format!("flow add @{}", expr.text(1)?), []),
        "dup" | "last" => Statement::preformatted(name, []),
        _ => return None,
    })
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
        return Some(xt::limit_text(
            xt::LIMIT_SCALE.checked_mul(seconds)?.checked_div(rate)?,
            burst,
        ));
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

fn log(expr: Attrs<'_>) -> String {
    const LEVELS: [&str; 9] =
        ["emerg", "alert", "crit", "err", "warn", "notice", "info", "debug", "audit"];
    let level = expr.be32(5).and_then(|level| LEVELS.get(level as usize));
    [
        Some("log".to_owned()),
        expr.text(2).map(|prefix| format!("prefix \"{prefix}\"")),
        expr.be16(1).map(|group| format!("group {group}")),
        expr.be32(3).map(|len| format!("snaplen {len}")),
        level.filter(|level| **level != "warn").map(|level| format!("level {level}")),
    ]
    .into_iter()
    .flatten()
    .collect::<Vec<_>>()
    .join(" ")
}
