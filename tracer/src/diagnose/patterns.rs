//! What the backends that never answer have in common, when others of the same service do.

use tracer_model::{facts::Facts, net::Endpoint};

use super::{finding::list, silence::is_outside};
use crate::flow::{Backend, Backends, Way};

/// A sentence for each service that has such a pattern.
pub fn patterns(backends: &Backends, facts: &Facts) -> Vec<String> {
    let mut services: Vec<_> =
        backends.iter().filter(|row| is_failing(row)).map(|row| row.service).collect();
    services.dedup();
    services.into_iter().filter_map(|service| pattern(service, backends, facts)).collect()
}

fn is_failing(row: &Backend) -> bool {
    row.answered == 0 && row.failed > 0 && row.backend != row.service
}

pub(super) fn pattern(service: Endpoint, backends: &Backends, facts: &Facts) -> Option<String> {
    let good: Vec<_> = backends.of_service(service).filter(|row| row.answered > 0).collect();
    let bad: Vec<_> = backends.of_service(service).filter(|row| is_failing(row)).collect();
    let first = bad.first().filter(|_| !good.is_empty())?;
    let divides = |has: &dyn Fn(&Backend) -> bool| {
        bad.iter().all(|row| has(row)) && !good.iter().any(|row| has(row))
    };
    let is_remote = |row: &Backend| row.way.is_some_and(|way| way != Way::OnThisNode);
    let shared = match first.way {
        _ if divides(&|row| is_outside(row.backend, facts)) => "outside the pod network".to_owned(),
        Some(way @ Way::Tunnel { peer }) if divides(&|row| row.way == Some(way)) => {
            format!("behind the tunnel to {}", facts.named_node(peer))
        }
        _ if divides(&|row| matches!(row.way, Some(Way::Tunnel { .. }))) => {
            "on other nodes, behind a tunnel".to_owned()
        }
        _ if divides(&is_remote) => "on other nodes".to_owned(),
        _ if divides(&|row| row.way == Some(Way::OnThisNode)) => "on this node".to_owned(),
        _ => String::new(),
    };
    let mut sentence = format!(
        "{} of the {} backends tried for {} never answered: {}",
        bad.len(),
        bad.len() + good.len(),
        facts.named(service),
        list(bad.iter().map(|row| row.backend)),
    );
    if !shared.is_empty() {
        sentence += &format!("; every failing one is {shared}, and no answering one is");
    }
    Some(sentence)
}
