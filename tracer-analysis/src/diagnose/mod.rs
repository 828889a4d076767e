//! Exchanges to candidates: finds the cause of an exchange's harm.
//!
//! Every detector sees the same [`Case`] and may offer one [`Candidate`]. A detector goes by its own
//! evidence alone, and never by what the others make of the case. [`Candidate::rank`] then picks one, so
//! the order of [`DETECTORS`] decides nothing.

mod case;
mod conntrack;
mod delivery;
mod hairpin;
mod mtu;
mod neighbour;
mod pod_routes;
mod routing;
mod rules;
mod services;
mod silence;
#[cfg(test)]
mod tests;
mod translation;
mod tunnel;

pub(crate) use case::Case;

use crate::candidate::{Candidate, Diagnosis};

type Detector = fn(&Case) -> Option<Candidate>;

const DETECTORS: &[Detector] = &[
    conntrack::expired,
    conntrack::full,
    conntrack::insert_failed,
    conntrack::invalid,
    conntrack::stale,
    delivery::dropped,
    delivery::duplicated,
    delivery::port_closed,
    hairpin::blocked,
    hairpin::not_masqueraded,
    mtu::black_hole,
    mtu::exceeded,
    neighbour::failed,
    pod_routes::diverted,
    pod_routes::missing,
    routing::forwarding,
    routing::no_route,
    routing::own_packet,
    routing::reverse_path,
    routing::ttl_expired,
    rules::dropped,
    rules::rejected_elsewhere,
    services::exempt_from_nat,
    services::no_endpoints,
    services::no_such_port,
    silence::no_reply,
    silence::not_masqueraded,
    silence::outside_pod_network,
    translation::stray_reply,
    tunnel::no_reply,
];

pub(crate) fn diagnose(case: &Case) -> Option<Diagnosis> {
    let candidate = best(DETECTORS, case)?;
    #[cfg(test)]
    tests::check_every_order(case, &candidate);
    Some(Diagnosis { candidate, witness: case.witness(), remarks: Vec::new() })
}

fn best(detectors: &[Detector], case: &Case) -> Option<Candidate> {
    detectors.iter().filter_map(|detect| detect(case)).min_by_key(Candidate::rank)
}
