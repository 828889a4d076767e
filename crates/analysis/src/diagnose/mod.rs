//! Finds the cause of an exchange's harm.
//!
//! Every detector sees the same [`Case`] and may offer one [`Candidate`], and [`Candidate::rank`] picks one. No
//! detector sees another's result, but a few stand down on evidence that another explains better.
//!
//! What routes, sysctls and interfaces do to a packet has no detectors of its own. `predicted` asks the model of the
//! datapath. The other detectors read what a probe, an ICMP error or another program reported, or what the model
//! leaves out: time, load, payload and Kubernetes' objects.

mod case;
mod connection;
mod conntrack;
mod delivery;
mod encryption;
mod failed_call;
mod flood;

mod in_pod;
mod limits;
mod mtu;
mod neighbour;
mod ovs;
mod packets_only;

mod predicted;
mod programs;
mod remarks;
mod requests;
mod returning;
mod routing;
mod rules;
mod services;
mod silence;
mod sockets;
#[cfg(test)]
mod tests;
mod translation;
mod tunnel;

pub(crate) use case::Case;
pub(crate) use limits::rate_limited;
pub(crate) use sockets::full_listener;

use self::case::Detector;
use crate::{candidate::Candidate, diagnosis::Diagnosis};

const DETECTORS: &[Detector] = &[
    connection::lost_after_pause,
    connection::query_ignored,
    conntrack::expired,
    conntrack::full,
    conntrack::insert_failed,
    conntrack::invalid,
    conntrack::stale,
    delivery::dropped,
    delivery::duplicated,
    encryption::ipsec,
    encryption::tunnel_packet_dropped,
    encryption::wireguard,
    in_pod::redirected,
    limits::rate_limited,
    mtu::black_hole,
    mtu::exceeded,
    neighbour::failed,
    predicted::in_pod,
    predicted::on_node,
    programs::call_denied,
    programs::dropped,
    programs::no_backend,
    requests::aborted,
    returning::own_source,
    routing::reported_elsewhere,
    routing::shadowed_rule,
    rules::dropped,
    rules::rejected_elsewhere,
    services::no_endpoints,
    services::no_such_port,
    silence::no_reply,
    silence::outside_pod_network,
    sockets::accept_queue_full,
    sockets::call_failed,
    sockets::no_free_port,
    sockets::port_closed,
    ovs::dropped,
    ovs::upcall_lost,
    translation::stray_reply,
    tunnel::no_reply,
];

pub(crate) fn diagnose(case: &Case) -> Option<Diagnosis> {
    if case.facts.is_packets_only() {
        return Some(case.diagnosis(best(packets_only::DETECTORS, case)?));
    }
    let candidate = best(DETECTORS, case)?;
    let remarks = remarks::of(case, &candidate);
    Some(Diagnosis { remarks, ..case.diagnosis(candidate) })
}

fn best(detectors: &[Detector], case: &Case) -> Option<Candidate> {
    detectors.iter().filter_map(|detect| detect(case)).min_by_key(Candidate::rank)
}
