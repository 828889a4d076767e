//! Conntrack's own faults: invalid packets, a full table, clashing and stale entries.

use tracer_model::{net::Endpoint, record::Tracking};

use super::{
    Code, Finding,
    case::Case,
    explain_drop,
    finding::list,
    rules::{cite, rule_line},
};
use crate::flow::{Direction, Harm, Loss, Trip};

/// The source ports that SNAT chooses from when its rule names none.
const DEFAULT_PORTS: (u16, u16) = (1024, u16::MAX);

pub(super) fn liberal_fix() -> &'static str {
    "sysctl -w net.netfilter.nf_conntrack_tcp_be_liberal=1"
}

/// A drop by netfilter that no rule is known to be behind. A rule that only might be yields to what
/// conntrack shows.
fn unruled<'a>(case: &Case<'a>) -> Option<&'a Loss> {
    let loss = case.node_loss().filter(|loss| loss.dropped.by_netfilter())?;
    (loss.rule.is_none() || case.trip.clashed || loss.dropped.table_full).then_some(loss)
}

/// Whether conntrack would refuse the packet in any state of its connection.
fn is_malformed(trip: &Trip) -> bool {
    const WORDS: [&str; 4] = ["flag combination", "checksum", "short", "truncated"];
    let flags = trip.transport.tcp_flags();
    (flags.syn() && (flags.fin() || flags.rst()))
        || trip.objection.as_ref().is_some_and(|said| WORDS.iter().any(|word| said.contains(word)))
}

pub fn invalid(case: &Case) -> Option<Finding> {
    let trip = case.trip;
    let loss = case.node_loss().filter(|loss| loss.dropped.by_netfilter())?;
    let rule = loss.rule.as_deref();
    let by_state = rule.is_some_and(|rule| rule.trail.on_invalid);
    if trip.tracking != Tracking::None || !(by_state || trip.objection.is_some()) {
        return None;
    }
    let malformed = is_malformed(trip);
    let one_sided = !malformed && !case.flow.is_two_way();
    let message = match one_sided {
        true => {
            "conntrack judged the packet invalid, because this node sees only one direction of its connection"
        }
        false => "conntrack judged the packet invalid, and it was dropped for that",
    };
    let finding =
        Finding::new(Code::ConntrackInvalid, format!("dropped {one_sided} {malformed}"), message)
            .seen(trip.objection.as_ref().map(|words| format!("conntrack's reason: {words}")))
            .seen(format!("{} came from {} and got no entry", case.packet(), case.link(trip.entry)))
            .seen(one_sided.then(|| "no packet in the other direction passed this node".to_owned()))
            .seen(case.outcome());
    let finding = rule.into_iter().fold(finding, cite);
    // The window is not checked before the handshake, nor without an entry.
    let is_unknown = trip.transport.tcp_flags().syn()
        || trip.objection.as_ref().is_some_and(|said| said.contains("invalid new"));
    let no_entry = "look for what deletes entries, and for a rule that puts the two directions in \
                    different conntrack zones";
    Some(match one_sided {
        _ if malformed => finding.fix("the packet itself is malformed: check its sender, and checksum offload on the way"),
        true => finding.fix(
            "route both directions through the same node, or exempt this traffic from the rule that \
             drops invalid packets",
        ),
        false if is_unknown => finding.fix(format!("conntrack has no entry for its connection: {no_entry}")),
        false => finding
            .node(case.setting("net.netfilter.nf_conntrack_tcp_be_liberal"))
            .also(trip.objection.is_none().then(|| format!("if its entry is gone instead, {no_entry}")))
            .fix(liberal_fix()),
    })
}

pub fn full(case: &Case) -> Option<Finding> {
    let loss = case.node_loss().filter(|loss| loss.dropped.by_netfilter())?;
    let max = case.facts.number("net.netfilter.nf_conntrack_max").filter(|&max| max > 0);
    let count = case.facts.number("net.netfilter.nf_conntrack_count");
    // The count is read a moment after the drop.
    let looks_full = count.zip(max).is_some_and(|(count, max)| count >= max - max / 20);
    let untouched = case.trip.tracking == Tracking::None && loss.route_link.is_none();
    if !untouched || !(loss.dropped.table_full || (looks_full && loss.rule.is_none())) {
        return None;
    }
    let finding = Finding::new(Code::ConntrackFull, "", "the conntrack table is full")
        .inferred_if(!loss.dropped.table_full)
        .seen(format!("{} needed a new entry, and was dropped without one", case.packet()))
        .seen(case.outcome())
        .node(case.setting("net.netfilter.nf_conntrack_count"))
        .node(case.setting("net.netfilter.nf_conntrack_max"))
        .fix(
            "raise net.netfilter.nf_conntrack_max (kube-proxy's conntrack.maxPerCore), or find what \
             opens so many connections (conntrack -L)",
        );
    Some(finding)
}

pub fn insert_failed(case: &Case) -> Option<Finding> {
    let loss = unruled(case)?;
    let entry = case.trip.tracking.entry().filter(|entry| !entry.confirmed || case.trip.clashed)?;
    let wanted = entry.reply.reversed();
    let snat = case.flow.nat.as_ref().and_then(|nat| nat.snat.as_ref());
    let has_snat = wanted.source() != entry.original.source();
    if !case.trip.clashed && !has_snat && wanted == entry.original {
        return None;
    }
    let named_ports = case.flow.snat_ports.or(snat.and_then(|rule| rule.trail.snat_ports));
    let (low, high) = named_ports.unwrap_or(DEFAULT_PORTS);
    let size = u32::from(high.saturating_sub(low)) + 1;
    let is_repeated = case.wait.is_some_and(|wait| wait.repeats > 0 && wait.trip.loss().is_some());
    // The kernel gives up its search well before the last port is taken. Without a count: a race is won
    // by the next try, and a shortage is not.
    let exhausted = has_snat
        && match loss.dropped.ports_taken {
            Some(taken) => taken >= size - size / 10,
            None => is_repeated,
        };
    if is_repeated && !exhausted && !case.trip.clashed && loss.dropped.ports_taken == Some(0) {
        return None;
    }
    let destination = case.facts.named(wanted.destination());
    let finding = if exhausted {
        let message = format!("SNAT has no free source port on {} for {destination}", wanted.src);
        let taken =
            loss.dropped.ports_taken.map_or(String::new(), |n| format!("; {n} entries hold them"));
        Finding::new(Code::ConntrackInsertFailed, format!("ports {destination}"), message)
            .node(format!("it may use ports {low}-{high}{taken}"))
            .fix("widen the port range, add source addresses, or reuse connections to this destination")
    } else {
        let message = format!(
            "two new connections to {destination} raced for one conntrack tuple, and one lost"
        );
        let finding =
            Finding::new(Code::ConntrackInsertFailed, format!("race {has_snat}"), message);
        finding.fix(match has_snat {
            true => "add --random-fully to the MASQUERADE or SNAT rule",
            false => {
                "have the client send one request at a time from a socket (for DNS, options \
                      single-request-reopen), or use a node-local DNS cache"
            }
        })
    };
    let finding = finding
        .inferred_if(!case.trip.clashed)
        .seen(format!(
            "the {} was dropped as its entry for {wanted} was inserted",
            case.trip.noun()
        ))
        .seen(case.outcome())
        .rule(snat.map(|rule| rule_line(&rule.trail)));
    Some(finding)
}

/// The entry went away while the flow was still using it.
pub fn expired(case: &Case) -> Option<Finding> {
    let renewed = case.trouble(|trouble| &trouble.renewed)?;
    let strayed = case.trouble(|trouble| &trouble.stray).is_some();
    let has_nat = case.flow.translated != case.flow.original;
    let explains = strayed || case.harm == Harm::Broken || (has_nat && case.node_loss().is_none());
    if !explains || !has_nat {
        return None;
    }
    let timeout = match renewed.tuple.proto {
        tracer_model::net::Proto::TCP => "net.netfilter.nf_conntrack_tcp_timeout_established",
        _ => "net.netfilter.nf_conntrack_udp_timeout_stream",
    };
    let message = "the flow's conntrack entry expired or was deleted while the flow was alive";
    let finding = Finding::new(Code::ConntrackStale, "expired", message)
        .seen(format!("conntrack took a {} in mid-flow for a new connection", renewed.noun()))
        .seen(format!("the old translation was lost: it went on as {}", renewed.tuple))
        .seen(case.outcome())
        .node(case.setting(timeout))
        .fix(format!(
            "send keepalives more often than {timeout}, raise it, or find what deletes entries"
        ));
    Some(finding)
}

/// The entry sends the flow where today's rules would not.
pub fn stale(case: &Case) -> Option<Finding> {
    let flow = case.flow;
    let by_ipvs = case.facts.virtual_service(flow.service()).filter(|_| flow.has_dnat());
    let offered: Vec<Endpoint> = match by_ipvs {
        Some(service) => service.servers.iter().map(|server| server.address).collect(),
        None => {
            let offered = flow.nat.as_ref()?.offered.as_ref()?.iter();
            offered.map(|to| Endpoint::new(to.ip(), to.port(), flow.original.proto)).collect()
        }
    };
    let by_rule = case.loss().is_some_and(|loss| loss.rule.is_some());
    // An entry that is not in the table yet was made by this packet, and so by today's rules.
    let is_fresh = case.trip.tracking.entry().is_some_and(|entry| !entry.confirmed);
    if offered.contains(&flow.backend())
        || is_fresh
        || by_rule
        || case.trip.direction == Direction::Reply
        || (offered.is_empty() && !flow.has_dnat())
    {
        return None;
    }
    let service = case.facts.named(flow.service());
    let message = match flow.has_dnat() {
        true => format!(
            "a conntrack entry still sends {service} to {}, which is no longer a backend",
            flow.backend()
        ),
        false => format!(
            "a conntrack entry older than the rules for {service} keeps the flow from being translated"
        ),
    };
    let backends = list(offered.iter().filter(|&&to| to != flow.service()));
    let finding =
        Finding::new(Code::ConntrackStale, format!("{service} {}", flow.backend()), message)
            .inferred()
            .seen(format!(
                "{} followed that entry; NAT rules see only a flow's first packet",
                case.packet()
            ))
            .seen(
                case.loss().map(|loss| format!("it was dropped: {}", explain_drop(&loss.dropped))),
            )
            .seen(case.outcome())
            .node(match backends.is_empty() {
                true => "today's rules offer no backend".to_owned(),
                false => format!("today's rules would choose {backends}"),
            })
            .fix(match by_ipvs {
                // The entry is in IPVS's own table, which conntrack's tool does not reach.
                Some(_) => "sysctl -w net.ipv4.vs.expire_nodest_conn=1".to_owned(),
                None => format!(
                    "conntrack -D -p {} --orig-dst {} --reply-src {}",
                    flow.original.proto, flow.original.dst, flow.translated.dst
                ),
            });
    Some(finding)
}
