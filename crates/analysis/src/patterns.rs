//! What sets some of a service's backends apart from the others: they never answer, or they are slow.

use std::{collections::BTreeMap, time::Duration};

use tracer_model::{
    facts::Facts,
    finding::{BackendPeers, BackendPlace, DelaySource, Pattern, SlowBackend},
    net::Proto,
};

use crate::backends::{BackendPath, BackendStats};

/// A backend is slow if its median is this many times the others', and longer by this much.
const SLOW_FACTOR: u32 = 5;
const SLOW_MARGIN: Duration = Duration::from_millis(20);
/// Fewer responses say nothing of a backend's habits.
const MIN_RESPONSES: u64 = 3;

/// One for each service that has such a pattern. The rows are in the order of their services.
pub(crate) fn patterns(rows: &[BackendStats], facts: &Facts) -> Vec<Pattern> {
    let services = rows.chunk_by(|one, other| one.service == other.service);
    services.filter_map(|rows| pattern(rows, facts)).collect()
}

fn pattern(rows: &[BackendStats], facts: &Facts) -> Option<Pattern> {
    let is_failing = |row: &&BackendStats| {
        let has_answered = row.answered > 0 || row.responses.count() > 0;
        !has_answered && row.failed > 0 && row.backend != row.service
    };
    let failing: Vec<_> = rows.iter().filter(is_failing).collect();
    let answering: Vec<_> = rows.iter().filter(|row| row.answered > 0).collect();
    if failing.is_empty() || answering.is_empty() {
        return None;
    }
    let divides = |has: &dyn Fn(&BackendStats) -> bool| {
        failing.iter().all(|row| has(row)) && !answering.iter().any(|row| has(row))
    };
    let place = if divides(&|row| facts.is_outside_pod_network(row.backend.address)) {
        Some(BackendPlace::OutsidePodNetwork)
    } else if let Some(BackendPath::Tunnel { peer }) = failing[0].path
        && divides(&|row| row.path == failing[0].path)
    {
        Some(BackendPlace::BehindTunnelTo(facts.named_node(peer)))
    } else if divides(&|row| matches!(row.path, Some(BackendPath::Tunnel { .. }))) {
        Some(BackendPlace::BehindTunnels)
    } else if divides(&|row| {
        matches!(row.path, Some(BackendPath::Tunnel { .. } | BackendPath::Uplink(_)))
    }) {
        Some(BackendPlace::OtherNodes)
    } else if divides(&|row| row.path == Some(BackendPath::OnThisNode)) {
        Some(BackendPlace::ThisNode)
    } else {
        None
    };
    Some(Pattern {
        service: facts.named(failing[0].service),
        failing: failing.iter().map(|row| row.backend).collect(),
        answering: answering.len(),
        place,
    })
}

/// The rows are in the order of their services.
pub(crate) fn slow_backends(rows: &[BackendStats], facts: &Facts) -> Vec<SlowBackend> {
    let services = rows.chunk_by(|one, other| one.service == other.service);
    let of_services = services
        .map(|rows| (BackendPeers::OfService(facts.named(rows[0].service)), Vec::from_iter(rows)));
    let mut workloads = BTreeMap::<_, Vec<_>>::new();
    for row in rows.iter().filter(|row| row.service == row.backend) {
        if let Some(workload) = facts.cluster.workload_at(row.backend.address) {
            workloads.entry((workload, row.backend.proto, row.backend.port)).or_default().push(row);
        }
    }
    let of_workloads =
        workloads.into_iter().map(|((name, ..), rows)| (BackendPeers::OfWorkload(name), rows));

    let mut slow = Vec::new();
    for (peers, rows) in of_services.chain(of_workloads) {
        let measured = rows.into_iter().filter(|row| row.responses.count() >= MIN_RESPONSES);
        let mut medians: Vec<_> =
            measured.filter_map(|row| Some((row.responses.times()?.median, row))).collect();
        medians.sort_by_key(|(median, _)| *median);
        let Some(&(usual, peer)) = medians.get(medians.len().saturating_sub(1) / 2) else {
            continue;
        };
        let limit = (usual * SLOW_FACTOR).max(usual + SLOW_MARGIN);
        for &(took, row) in medians.iter().filter(|(took, _)| *took >= limit) {
            slow.push(SlowBackend {
                peers: peers.clone(),
                backend: facts.named(row.backend),
                took,
                others_took: usual,
                spent_in: delayer(row, peer, took - usual),
            });
        }
    }
    slow
}

/// A handshake is answered by the kernel, so it takes as long as the round trip, and no longer.
fn delayer(row: &BackendStats, peer: &BackendStats, excess: Duration) -> Option<DelaySource> {
    let is_here = row.path == Some(BackendPath::OnThisNode);
    if row.responses.mean_queued() >= excess / 4 {
        return Some(DelaySource::Node);
    }
    if row.service.proto != Proto::TCP {
        return if is_here { Some(DelaySource::Application) } else { None };
    }
    if row.handshake()?.saturating_sub(peer.handshake()?) >= excess / 2 {
        return Some(if is_here { DelaySource::Node } else { DelaySource::Network });
    }
    // The time may have gone in waiting for what was lost.
    if row.retransmissions >= row.responses.count() / 2 {
        None
    } else {
        Some(DelaySource::Application)
    }
}
