//! Replies that reached the client without being translated back.

use tracer_model::record::{LinkKind, Tracking};

use super::{Code, Finding, case::Case, conntrack::liberal_fix};
use crate::flow::{Direction, Fate, Trip};

fn stray<'a>(case: &Case<'a>) -> Option<&'a Trip> {
    case.trouble(|trouble| &trouble.stray)
}

/// Conntrack saw the reply and gave it no entry, so NAT passed it by.
pub fn invalid_reply(case: &Case) -> Option<Finding> {
    let stray = stray(case).filter(|stray| stray.tracking == Tracking::None)?;
    let worked = case.flow.progress.heard(Direction::Reply).is_some();
    if stray.objection.is_none()
        && stray.switched
        && (!worked || skips_iptables(case, stray).is_some())
    {
        return None;
    }
    let reason = stray.objection.as_ref().map(|words| format!("conntrack's reason: {words}"));
    let message = "conntrack judged a reply invalid, so it went on without being translated back";
    let finding = Finding::new(Code::ConntrackInvalid, "untranslated", message)
        .inferred_if(reason.is_none())
        .seen(reason.unwrap_or_else(|| {
            "it had no conntrack entry, as happens to a segment outside the TCP window".to_owned()
        }))
        .seen(format!("it went on as {}, not {}", stray.tuple, case.flow.original.reversed()))
        .seen(case.outcome())
        .node(case.setting("net.netfilter.nf_conntrack_tcp_be_liberal"))
        .fix(format!("{}, or drop such packets with a rule on --ctstate INVALID", liberal_fix()));
    Some(finding)
}

/// The sysctl that keeps the reply's bridge from passing its traffic to iptables.
fn skips_iptables(case: &Case, stray: &Trip) -> Option<&'static str> {
    let ipv6 = stray.tuple.src.is_ipv6();
    let sysctl = match ipv6 {
        true => "net.bridge.bridge-nf-call-ip6tables",
        false => "net.bridge.bridge-nf-call-iptables",
    };
    let LinkKind::Bridge { calls_iptables, calls_ip6tables } =
        case.facts.bridge_of(stray.entry?)?.kind
    else {
        return None;
    };
    let own = if ipv6 { calls_ip6tables } else { calls_iptables };
    // The bridge's own switch does nothing without the module that has the sysctl.
    case.facts.number(sysctl).is_none_or(|on| on == 0 && !own).then_some(sysctl)
}

pub fn untranslated_reply(case: &Case) -> Option<Finding> {
    let stray = stray(case)?;
    let message = format!(
        "the reply came from {}, not from {}",
        stray.tuple.source(),
        case.facts.named(case.flow.service())
    );
    let message = match stray.tuple.source() == case.flow.service() {
        true => format!("the reply went to {}, not to the client", stray.tuple.destination()),
        false => message,
    };
    let ignored = match case.flow.progress.is_closed() {
        true => "the client answered with a reset",
        false => "the client cannot match it to its request",
    };
    let finding = |cause: &str| Finding::new(Code::ReplyNotTranslated, cause, &message);
    if stray.tracking == Tracking::Untracked {
        return Some(
            finding("untracked")
                .seen(format!(
                    "a rule exempted it from conntrack, so NAT was not undone; {ignored}"
                ))
                .fix("narrow the NOTRACK rule (iptables -t raw -S) so that it spares this traffic"),
        );
    }
    let bridge = stray.entry.and_then(|port| case.facts.bridge_of(port)).filter(|_| stray.switched);
    let Some(bridge) = bridge else {
        let exit = if let Fate::Left(link) = stray.fate { Some(link) } else { None };
        return Some(
            finding("routed")
                .seen(format!(
                    "it passed {} under another conntrack entry; {ignored}",
                    case.link(exit)
                ))
                .fix("look for a rule that puts the two directions in different conntrack zones"),
        );
    };
    let finding = finding(&bridge.name).seen(format!(
        "{} switched it between two ports without conntrack; {ignored}",
        bridge.name
    ));
    Some(match skips_iptables(case, stray).map(|sysctl| (sysctl, case.setting(sysctl))) {
        Some((sysctl, Some(value))) => finding.node(value).fix(format!("sysctl -w {sysctl}=1")),
        Some((sysctl, None)) => finding
            .node(format!("there is no {sysctl}: the br_netfilter module is not loaded"))
            .fix(format!("modprobe br_netfilter && sysctl -w {sysctl}=1")),
        None => finding.fix("masquerade traffic to services (kube-proxy --masquerade-all)"),
    })
}
