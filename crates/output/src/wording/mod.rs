//! The sentences of findings. [`describe`] is the one place where a cause becomes words.

mod changes;
mod cilium;
mod connection;
mod conntrack;
mod delivery;
mod dns;
mod draft;
mod encryption;
mod in_pod;
mod nat;
mod nodes;
mod ovs;
mod patterns;
mod programs;
mod reasons;
mod remarks;
mod routing;
mod rules;
mod silence;
mod sockets;
mod targets;
#[cfg(test)]
mod tests;

use draft::Draft;
pub use draft::list;
pub(crate) use draft::{Wording, counted, duration};
pub use nodes::notice;
pub(crate) use patterns::{patterns, response_codes, response_times};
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

pub(crate) fn describe(finding: &Finding) -> Wording {
    let mut wording = match (&finding.cause, &finding.witness) {
        (Cause::NodeChanged { change, count }, _) => {
            changes::node_changed(change, *count, finding.node.as_deref())
        }
        (cause, Some(witness)) => {
            let draft = Draft::new(finding, witness);
            describe_cause(cause, draft).finish()
        }
        (_, None) => Wording::default(),
    };
    remarks::add(&mut wording, finding);
    // A guess from silence can still turn out to be something else, so nobody should act on it yet.
    if matches!(finding.outcome, Some(Outcome::Waiting(_))) && !wording.is_seen {
        wording.fix = format!(
            "wait 3 s for this to be confirmed or corrected; if it stands, {}",
            wording.fix
        );
    }
    wording
}

fn describe_cause<'a>(cause: &Cause, draft: Draft<'a>) -> Draft<'a> {
    use Cause::*;
    match cause {
        ReplyNotTranslated { reply, bypass, client_reset } => {
            nat::not_translated(draft, *reply, bypass, *client_reset)
        }
        HairpinOff { bridge, port, promiscuous } => {
            nat::hairpin_off(draft, bridge, port, *promiscuous)
        }
        HairpinNotMasqueraded => nat::hairpin_not_masqueraded(draft),
        NoEndpoints {
            service, shown_by: EmptyService::Rule(rule), shadows: Some(live), ..
        } => rules::leftover_reject(draft, service, rule, live),
        NoEndpoints { service, shown_by, endpoints, local_policy, .. } => {
            rules::no_endpoints(draft, service, shown_by, endpoints, *local_policy)
        }
        NoSuchPort { service, ports, rule, .. } => {
            rules::no_such_port(draft, service, ports, rule.as_deref())
        }
        ExemptFromNat { service } => rules::exempt_from_nat(draft, service),
        Rule(rule) => rules::rule(draft, rule),
        PodNotProgrammed { link, rule } => rules::pod_not_programmed(draft, link.as_ref(), rule),
        UnreadRule => rules::unread_rule(draft),
        RemoteFirewall(at) => rules::remote_firewall(draft, at),
        OvsDrop(verdict) => ovs::dropped(draft, verdict),
        UnreadFlow(daemon) => ovs::unread_flow(draft, *daemon),
        UpcallLost(state) => ovs::upcall_lost(draft, *state),

        BpfDrop { link, drop } => programs::dropped(draft, link, drop),
        CallDenied { programs, error } => programs::call_denied(draft, programs, *error),

        WireGuard { link, way, fault } => encryption::wireguard(draft, link, way, *fault),
        Ipsec(fault) => encryption::ipsec(draft, fault),
        TunnelPacketDropped { kind, drop } => encryption::tunnel_packet_dropped(draft, *kind, drop),

        InvalidDropped { why, ct_invalid, rule } => {
            conntrack::invalid_dropped(draft, why, ct_invalid.as_deref(), rule.as_deref())
        }
        InvalidReply { reply, expected, ct_invalid, liberal } => {
            conntrack::invalid_reply(draft, *reply, *expected, ct_invalid.as_deref(), liberal)
        }
        TableFull { count, limit } => conntrack::table_full(draft, count, limit),
        PortsExhausted { wanted, ports, taken, snat } => {
            conntrack::ports_exhausted(draft, *wanted, *ports, *taken).rule_of(snat)
        }
        InsertRace { wanted, has_snat, snat } => {
            conntrack::insert_race(draft, *wanted, *has_snat).rule_of(snat)
        }
        EntryExpired { went_on_as, timeout } => {
            conntrack::entry_expired(draft, *went_on_as, timeout)
        }
        EntryStale { engine, offered } => conntrack::entry_stale(draft, *engine, offered),
        ForwardingOff(sysctl) => routing::forwarding_off(draft, sysctl),
        Unroutable { to, kind, route } => routing::unroutable(draft, *to, *kind, route),
        RemoteUnroutable { from, to, route } => {
            routing::remote_unroutable(draft, *from, *to).route(route)
        }
        TtlExpired { at, to, route } => routing::ttl_expired(draft, *at, *to).route(route),
        LocalhostSource(sysctl) => routing::localhost_source(draft, sysctl),
        TunnelSourceGone { tunnel, source } => routing::tunnel_source_gone(draft, tunnel, *source),
        TunnelRemoteUnroutable { tunnel, remote, route } => {
            routing::tunnel_unroutable(draft, tunnel, *remote).route(route)
        }
        PodRouteDiverted { priority, taken, bypassed, pods } => {
            routing::pod_route_diverted(draft, *priority, taken, bypassed, pods)
        }
        PodRouteMissing { taken, expected } => routing::pod_route_missing(draft, taken, expected),
        RuleShadowed { taken, shadowed } => routing::rule_shadowed(draft, taken, shadowed),
        ReversePath { link, back, own, all } => routing::reverse_path(draft, link, back, own, all),
        NeighbourTableFull => delivery::neighbour_table_full(draft),
        NeighbourSilent { address, place, role } => {
            delivery::neighbour_silent(draft, *address, place, *role)
        }
        GatewaySilent { pod, bridge } => delivery::gateway_silent(draft, pod, bridge.as_ref()),
        TooBig(bottleneck) => delivery::too_big(draft, bottleneck),
        Duplicated { receiver, copies, promiscuous_bridge } => {
            delivery::duplicated(draft, receiver, *copies, promiscuous_bridge.as_deref())
        }
        PortClosed { found_no_socket, listeners, note } => {
            sockets::port_closed(draft, *found_no_socket, listeners.as_deref(), note.as_ref())
        }
        AcceptQueueFull { listener, is_syn_queue } => {
            sockets::queue_full(draft, listener, *is_syn_queue)
        }
        NoFreePort { pod, range } => sockets::no_free_port(draft, pod.as_ref(), range),
        PodRedirect { pod, side, to, rule, listeners } => {
            in_pod::redirect(draft, pod, *side, *to, rule.as_ref(), listeners.as_deref())
        }
        RouteInPod { pod, to, route, is_reply: false, .. } => {
            in_pod::request_route(draft, pod, *to, route.as_ref())
        }
        RouteInPod { pod, to, route, is_filtered, .. } => {
            in_pod::reply_route(draft, pod, *to, route.as_ref(), *is_filtered)
        }
        RateLimited { limiter, link, queue_link } => {
            connection::rate_limited(draft, limiter, link, queue_link)
        }
        ConnectionReset(resetter) => connection::reset(draft, resetter),
        RequestUnanswered { bytes, window_closed } => {
            connection::unanswered(draft, *bytes, *window_closed)
        }
        IdleTimeout { pause, resetter } => connection::idle(draft, *pause, resetter.as_ref()),
        PacketLoss { peer, lost, sent } => connection::loss(draft, peer, *lost, *sent),
        DnsFailure(rcode) => dns::failure(draft, *rcode),
        DnsIgnored { answered } => dns::ignored(draft, answered),
        SearchPath { misses, lookups, example } => {
            dns::search_path(draft, *misses, *lookups, example)
        }
        KernelDrop(note) => delivery::kernel_drop(draft, note),
        MtuBlackHole { link, mtu } => silence::mtu_black_hole(draft, link, *mtu),
        MtuGap { link, mtu, missing } => silence::mtu_gap(draft, link, *mtu, *missing),
        OutsidePodNetwork { networks, route, pod } => {
            silence::outside_pod_network(draft, &list(networks), route, pod.as_ref())
        }
        NotMasqueraded { skipped, hint } => {
            silence::not_masqueraded(draft, hint.as_ref()).rule_of(skipped)
        }
        TunnelSilent { peer, fault } => {
            silence::tunnel_silent(draft, peer.as_ref(), fault.as_ref())
        }
        NoReply { receiver, hint, answers_others } => {
            silence::no_reply(draft, receiver, hint.as_ref(), *answers_others)
        }
        NeverArrived { packet, guess } => {
            nodes::never_arrived(describe_cause(guess, draft.told_elsewhere()), packet, guess)
        }
        NodeChanged { .. } => draft,
    }
}
