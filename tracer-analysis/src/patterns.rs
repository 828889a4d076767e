//! What the backends that never answer have in common, when others of the same service do answer.

use tracer_model::{
    facts::Facts,
    finding::{BackendPlace, Pattern},
};

use crate::backends::{Backend, Way};

/// One for each service that has such a pattern. The rows are in the order of their services.
pub(crate) fn patterns(rows: &[Backend], facts: &Facts) -> Vec<Pattern> {
    let services = rows.chunk_by(|one, other| one.service == other.service);
    services.filter_map(|rows| pattern(rows, facts)).collect()
}

fn pattern(rows: &[Backend], facts: &Facts) -> Option<Pattern> {
    let is_failing =
        |row: &&Backend| row.answered == 0 && row.failed > 0 && row.backend != row.service;
    let failing: Vec<_> = rows.iter().filter(is_failing).collect();
    let answering: Vec<_> = rows.iter().filter(|row| row.answered > 0).collect();
    if failing.is_empty() || answering.is_empty() {
        return None;
    }
    let divides = |has: &dyn Fn(&Backend) -> bool| {
        failing.iter().all(|row| has(row)) && !answering.iter().any(|row| has(row))
    };
    let place = if divides(&|row| facts.is_outside_pod_network(row.backend.address)) {
        Some(BackendPlace::OutsidePodNetwork)
    } else if let Some(Way::Tunnel { peer }) = failing[0].way
        && divides(&|row| row.way == failing[0].way)
    {
        Some(BackendPlace::BehindTunnelTo(facts.named_node(peer)))
    } else if divides(&|row| matches!(row.way, Some(Way::Tunnel { .. }))) {
        Some(BackendPlace::BehindTunnels)
    } else if divides(&|row| matches!(row.way, Some(Way::Tunnel { .. } | Way::Uplink(_)))) {
        Some(BackendPlace::OtherNodes)
    } else if divides(&|row| row.way == Some(Way::OnThisNode)) {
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
