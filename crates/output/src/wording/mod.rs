//! The sentences of findings. [`describe`] is the one place where a cause becomes words.

mod changes;
mod cilium;
mod concerns;
mod connection;
mod conntrack;
mod culprit;
mod delivery;
mod dns;
mod draft;
mod encryption;
mod failure;
mod flaw;
mod flaw_fix;
mod in_pod;
mod nat;
mod neighbours;
mod nodes;
mod objects;
mod ovs;
mod patterns;
pub(crate) mod policies;
mod programs;
mod reasons;
mod remarks;
mod requests;
mod routing;
mod rules;
mod seen_culprit;
mod silence;
mod simulated;
mod sockets;
mod stale;
mod targets;
#[cfg(test)]
mod tests;

use draft::Draft;
pub(crate) mod verdicts;

pub(crate) use concerns::concern;
pub use draft::{CulpritKind, CulpritText, RemedyText, list};
pub(crate) use draft::{Wording, counted, duration};
pub(crate) use neighbours::{neighbour_message, resolution_protocol};
pub use nodes::notice;
pub(crate) use patterns::{
    client_name, outcome_words, patterns, response_codes, response_times, unanswered,
};
pub use programs::unseen_xdp;
pub(crate) use programs::{errno, names_at_hook};
pub(crate) use reasons::explain_drop;
pub(crate) use targets::{changed, socket, target_change};
use tracer_model::finding::{Cause, EmptyService, Finding, Outcome};

/// What is wrong, and what to do about it.
pub fn message_and_fix(finding: &Finding) -> (String, String) {
    let Wording { message, fix, .. } = describe(finding);
    (message, fix)
}

pub fn culprit_and_remedy(finding: &Finding) -> (Option<CulpritText>, Option<RemedyText>) {
    let Wording { culprit, remedy, .. } = describe(finding);
    (culprit, remedy)
}

pub(crate) fn describe(finding: &Finding) -> Wording {
    let mut wording = match (&finding.cause, &finding.witness) {
        (Cause::NodeChanged { change, count }, _) => {
            changes::node_changed(change, *count, finding.node.as_deref())
        }
        (Cause::AddressNotAnnounced(requests), _) => {
            neighbours::not_announced(requests, finding.node.as_deref())
        }
        (Cause::DuplicateAddress(conflict), _) => {
            neighbours::duplicate_address(conflict, finding.node.as_deref())
        }
        (Cause::Simulated(call), _) => simulated::simulated(call, finding),
        (cause, Some(witness)) => describe_cause(cause, Draft::new(finding, witness)).finish(),
        (_, None) => Wording::default(),
    };
    // The cause's other explanations no longer apply.
    wording
        .evidence
        .retain(|(label, _)| finding.object.is_none() || *label != draft::EvidenceLabel::Also);
    remarks::add(&mut wording, finding);
    culprit::add(&mut wording, finding);
    objects::add(&mut wording, finding);
    wording.evidence.sort_by_key(|(label, _)| *label);
    // A guess from silence can still turn out to be something else, so nobody should act on it yet.
    if matches!(finding.outcome, Some(Outcome::Waiting(_))) && !wording.is_seen {
        wording.fix.insert_str(0, "wait 3 s for this to be confirmed or corrected; if it stands, ");
    }
    wording
}

fn describe_cause<'a>(cause: &Cause, draft: Draft<'a>) -> Draft<'a> {
    use Cause::*;
    match cause {
        ReplyNotTranslated { reply, bypass, client_reset } => {
            draft.reply_not_translated(*reply, bypass, *client_reset)
        }
        ReturnedWithOwnSource { path, is_martian } => {
            draft.returned_with_own_source(path, *is_martian)
        }
        NoEndpoints {
            service, shown_by: EmptyService::Rule(rule), shadows: Some(live), ..
        } => draft.leftover_reject(service, rule, live),
        NoEndpoints { service, shown_by, endpoints, local_policy, .. } => {
            draft.no_endpoints(service, shown_by, endpoints, *local_policy)
        }
        NoSuchPort { service, ports, rule, .. } => {
            draft.no_such_port(service, ports, rule.as_deref())
        }
        Rule(rule) => draft.rule_drop(rule),
        PodNotProgrammed { link, rule } => draft.pod_not_programmed(link.as_ref(), rule),
        UnreadRule => draft.unread_rule(),
        RemoteFirewall(at) => draft.remote_firewall(at),
        OvsDrop(verdict) => draft.ovs_drop(verdict),
        UnreadFlow(daemon) => draft.unread_flow(*daemon),
        UpcallLost(state) => draft.upcall_lost(*state),

        BpfDrop { link, drop } => draft.bpf_drop(link, drop),
        CallDenied { programs, error } => draft.call_denied(programs, *error),

        WireGuard { link, route, fault } => draft.wireguard(link, route, *fault),
        Ipsec(fault) => draft.ipsec(fault),
        TunnelPacketDropped { kind, drop } => draft.tunnel_packet_dropped(*kind, drop),

        InvalidDropped { why, ct_invalid, rule } => {
            draft.invalid_dropped(why, ct_invalid.as_deref(), rule.as_deref())
        }
        InvalidReply { reply, expected, ct_invalid, liberal } => {
            draft.invalid_reply(*reply, *expected, ct_invalid.as_deref(), liberal)
        }
        TableFull { count, limit } => draft.table_full(count, limit),
        PortsExhausted { wanted, ports, taken, snat } => {
            draft.ports_exhausted(*wanted, *ports, *taken).rule_of(snat)
        }
        InsertRace { wanted, has_snat, snat } => {
            draft.insert_race(*wanted, *has_snat).rule_of(snat)
        }
        EntryExpired { went_on_as, timeout } => draft.entry_expired(*went_on_as, timeout),
        EntryStale { engine, offered, .. } => draft.entry_stale(*engine, offered),
        RemoteUnroutable { from, to, route } => draft.remote_unroutable(*from, *to).route(route),
        TtlExpired { at, to, route } => draft.ttl_expired(*at, *to).route(route),
        RuleShadowed { taken, shadowed } => draft.rule_shadowed(taken, shadowed),
        NeighbourTableFull => draft.neighbour_table_full(),
        NeighbourSilent { address, place, role } => draft.neighbour_silent(*address, place, *role),
        GatewaySilent { pod, bridge } => draft.gateway_silent(pod, bridge.as_ref()),
        TooBig(bottleneck) => draft.too_big(bottleneck),
        Duplicated { receiver, copies, promiscuous_bridge } => {
            draft.duplicated(receiver, *copies, promiscuous_bridge.as_deref())
        }
        PortClosed { found_no_socket, listeners, note } => {
            draft.port_closed(*found_no_socket, listeners.as_deref(), note.as_ref())
        }
        AcceptQueueFull { listener, is_syn_queue } => draft.queue_full(listener, *is_syn_queue),
        NoFreePort { pod, range } => draft.no_free_port(pod.as_ref(), range),
        CallFailed { pod, error } => draft.call_failed(pod.as_ref(), *error),
        PodRedirect { pod, side, to, rule, listeners } => {
            draft.pod_redirect(pod, *side, *to, rule.as_ref(), listeners.as_deref())
        }
        RateLimited { limiter, link, queue_link } => draft.rate_limited(limiter, link, queue_link),
        ConnectionReset(resetter) => draft.connection_reset(resetter),
        RequestUnanswered(request) => draft.request_unanswered(request),
        ConnectionClosed(request) => draft.connection_closed(request),
        ClosedWhenIdle { pause, is_reset } => draft.closed_when_idle(*pause, *is_reset),
        Tls(fault) => draft.tls(*fault),
        ProxyHeader { is_missing, skips_balancer } => {
            draft.proxy_header(*is_missing, *skips_balancer)
        }
        HttpError { status, is_probe } => draft.http_error(*status, *is_probe),
        IdleTimeout { pause, resetter } => draft.idle_timeout(*pause, resetter.as_ref()),
        PacketLoss { peer, lost, sent } => draft.packet_loss(peer, *lost, *sent),
        DnsFailure(rcode) => draft.dns_failure(*rcode),
        DnsIgnored { answered } => draft.dns_ignored(answered),
        SearchPath { misses, lookups, example } => draft.search_path(*misses, *lookups, example),
        NameNotFound(lookup) => draft.name_not_found(lookup),
        KernelDrop(note) => draft.kernel_drop(note),
        MtuBlackHole { link, mtu } => draft.mtu_black_hole(link, *mtu),
        MtuGap { link, mtu, missing } => draft.mtu_gap(link, *mtu, *missing),
        OutsidePodNetwork { networks, route, pod } => {
            draft.outside_pod_network(&list(networks), route, pod.as_ref())
        }
        TunnelSilent { peer, fault } => draft.tunnel_silent(peer.as_ref(), fault.as_ref()),
        NoReply { receiver, hint, answers_others } => {
            draft.no_reply(receiver, hint.as_ref(), *answers_others)
        }
        NeverArrived { packet, guess } => {
            describe_cause(guess, draft.told_elsewhere()).never_arrived(packet, guess)
        }
        Predicted(prediction) => draft.predicted(Some(prediction)),
        OfCulprit(_, prediction) => draft.predicted(prediction.as_deref()),
        NodeChanged { .. }
        | AddressNotAnnounced(_)
        | DuplicateAddress(_)
        | Simulated(_)
        | Declared(..) => draft,
    }
}
