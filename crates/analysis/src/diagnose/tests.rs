//! The ranking, and the check that the recordings exercise every detector.

use std::{collections::BTreeSet, fs, path::Path};

use tracer_capture::Reader;
use tracer_model::finding::{Bypass, Cause, EmptyService, SilenceHint};

use super::DETECTORS;
use crate::{
    candidate::{Candidate, PathStage, Support},
    tests::Trace,
};

/// The detector that alone gives this cause. Each has one arm, and a cause that two can give has none.
fn detector_of(cause: &Cause) -> Option<&'static str> {
    use Cause::*;
    Some(match cause {
        RequestUnanswered(_) | ConnectionReset(_) => "requests::aborted",
        IdleTimeout { resetter: None, .. } => "connection::lost_after_pause",
        DnsIgnored { .. } => "connection::query_ignored",
        EntryExpired { .. } => "conntrack::expired",
        TableFull { .. } => "conntrack::full",
        PortsExhausted { .. } | InsertRace { .. } => "conntrack::insert_failed",
        InvalidDropped { .. } => "conntrack::invalid",
        EntryStale { .. } => "conntrack::stale",
        KernelDrop(_) => "delivery::dropped",
        Duplicated { .. } => "delivery::duplicated",
        Ipsec(_) => "encryption::ipsec",
        TunnelPacketDropped { .. } => "encryption::tunnel_packet_dropped",
        WireGuard { .. } => "encryption::wireguard",
        PodRedirect { .. } => "in_pod::redirected",
        RateLimited { .. } => "limits::rate_limited",
        MtuBlackHole { .. } | MtuGap { .. } => "mtu::black_hole",
        TooBig(_) => "mtu::exceeded",
        NeighbourSilent { .. } => "neighbour::failed",
        Predicted(it) if it.pod.is_some() => "predicted::in_pod",
        Predicted(_) => "predicted::on_node",
        CallDenied { .. } => "programs::call_denied",
        BpfDrop { .. } => "programs::dropped",
        NoEndpoints { shown_by: EmptyService::Map(..), .. } => "programs::no_backend",
        ReturnedWithOwnSource { .. } => "returning::own_source",
        RemoteUnroutable { .. } | TtlExpired { .. } => "routing::reported_elsewhere",
        RuleShadowed { .. } => "routing::shadowed_rule",
        Rule(_) => "rules::dropped",
        RemoteFirewall(_) => "rules::rejected_elsewhere",
        NoEndpoints { shown_by: EmptyService::Rule(_), .. } => "services::no_endpoints",
        NoSuchPort { .. } => "services::no_such_port",
        NoReply { hint: Some(SilenceHint::FirstFullSize), .. } => "silence::no_reply",
        OutsidePodNetwork { .. } => "silence::outside_pod_network",
        AcceptQueueFull { .. } => "sockets::accept_queue_full",
        CallFailed { .. } => "sockets::call_failed",
        NoFreePort { .. } => "sockets::no_free_port",
        PortClosed { .. } => "sockets::port_closed",
        OvsDrop(_) => "ovs::dropped",
        UpcallLost(_) => "ovs::upcall_lost",
        ReplyNotTranslated { bypass: Bypass::Bridge { .. }, .. } => "translation::stray_reply",
        TunnelSilent { .. } => "tunnel::no_reply",
        _ => return None,
    })
}

#[test]
fn every_detector_gives_a_finding_on_some_recording() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tracer/tests/recordings/data");
    let mut fired = BTreeSet::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.extension() != Some("gz".as_ref()) {
            continue;
        }
        let (mut reader, mut trace) = (Reader::open(&path).unwrap(), Trace::default());
        while let Some(traced) = reader.next_traced() {
            trace.feed(traced.unwrap().record);
        }
        let findings = trace.finish().findings;
        fired.extend(findings.iter().filter_map(|(_, finding)| detector_of(&finding.cause)));
    }
    assert_eq!(fired.len(), DETECTORS.len(), "only these detectors gave a finding: {fired:#?}");
}

fn rank(stage: PathStage, support: Support) -> impl Ord {
    Candidate { cause: Cause::UnreadRule, stage, support }.rank()
}

#[test]
fn what_was_seen_late_outranks_what_silence_suggests_early() {
    assert!(
        rank(PathStage::Receiver, Support::Deduced) < rank(PathStage::SendingPod, Support::Silence)
    );
}

#[test]
fn of_two_things_that_were_seen_the_earlier_is_the_cause() {
    assert!(
        rank(PathStage::Conntrack, Support::Deduced) < rank(PathStage::Filter, Support::Observed)
    );
    assert!(rank(PathStage::Filter, Support::Observed) < rank(PathStage::Filter, Support::Deduced));
}

#[test]
fn what_names_no_cause_comes_last() {
    assert!(
        rank(PathStage::Receiver, Support::Silence) < rank(PathStage::Ingress, Support::DropOnly)
    );
    assert!(
        rank(PathStage::Receiver, Support::DropOnly) < rank(PathStage::Ingress, Support::LastSeen)
    );
}

#[test]
fn different_causes_never_tie() {
    let rank =
        |cause| Candidate { cause, stage: PathStage::Filter, support: Support::Observed }.rank();
    assert!(rank(Cause::UnreadRule) != rank(Cause::NeighbourTableFull));
}
