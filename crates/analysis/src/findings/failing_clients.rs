//! What each client has failed to reach, to tell a client with a real fault from a scanner.
//!
//! A client calls a few destinations again and again, and most are services. A scan calls many once or twice each.

use std::{collections::VecDeque, net::IpAddr};

use tracer_model::{
    bounded_map::BoundedMap,
    finding::{Code, DestinationRank, FindingId, Outcome, Severity, Subject},
    net::{Direction, Endpoint},
    packet::Transport,
};

use crate::{diagnosis::Diagnosis, ids::NodeId};

/// A destination is retried if it has so many of a client's latest failures.
const RETRIES: u64 = 3;
const LATEST: usize = 16;

/// One client's failed calls to destinations that are not known to be services.
#[derive(Default)]
pub(super) struct ClientFailures {
    /// The findings that they have gone to, some of which may have ended.
    pub findings: Vec<FindingId>,
    latest: VecDeque<Endpoint>,
    failures: u64,
    /// How many different destinations, addresses and ports the failures have had.
    pub destinations: u64,
    pub addresses: u64,
    pub ports: u64,
    /// Tells it from an earlier client with the same address.
    serial: u64,
}

impl ClientFailures {
    pub(super) fn tries(&self, called: Endpoint) -> u64 {
        self.latest.iter().filter(|it| **it == called).count() as u64
    }

    /// Whether so many tries of one destination are far more than the others have had. A scanner retries all alike.
    pub(super) fn stands_out(&self, tries: u64) -> bool {
        tries >= RETRIES && tries.saturating_mul(self.destinations) > 2 * self.failures
    }
}

/// What is counted once for each client.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum DestinationPart {
    Destination(Endpoint),
    Address(IpAddr),
    Port(u16),
}

#[derive(Default)]
pub(super) struct FailingClients {
    all: BoundedMap<(NodeId, IpAddr), ClientFailures, 1024>,
    seen: BoundedMap<(u64, DestinationPart), (), 8192>,
    /// What the cluster has as a service's port, and what has answered anybody.
    services: BoundedMap<Endpoint, (), 4096>,
    last_serial: u64,
}

impl FailingClients {
    pub(super) fn note_service(&mut self, called: Endpoint) {
        self.services.insert(called, ());
    }

    pub(super) fn get(&mut self, node: NodeId, client: IpAddr) -> Option<&mut ClientFailures> {
        self.all.get(&(node, client))
    }

    pub(super) fn forget(&mut self, node: NodeId, client: IpAddr) {
        self.all.remove(&(node, client));
    }

    /// `None` for a call that may be part of a scan, since only its client's other calls can tell.
    pub(super) fn evident_callee(&self, diagnosis: &Diagnosis) -> Option<DestinationRank> {
        let (witness, cause) = (&diagnosis.witness, &diagnosis.candidate.cause);
        // A SYN flood gives one such diagnosis for each source address that it forges.
        let is_about_client = witness.direction == Direction::Reply
            && cause.subject(witness) == Subject::Address(witness.tuple.dst);
        // A program may make up any number of names, and those must not crowd out a service's finding.
        let is_stray_name =
            cause.code() == Code::NameNotFound && diagnosis.severity < Severity::Error;
        if diagnosis.severity == Severity::Info || is_about_client || is_stray_name {
            return Some(DestinationRank::Unknown);
        }
        let (service, backend) = (&witness.service, &witness.backend);
        // A rule that translates a whole address does so for every port of a scan.
        let is_translated =
            witness.has_dnat() && (service.name.is_some() || service.at.port != backend.at.port);
        let is_service = is_translated
            || cause.code() == Code::NoEndpoints
            || self.services.peek(&service.at).is_some();
        (is_service || has_met_server(diagnosis)).then_some(DestinationRank::Service)
    }

    /// `is_new` is false for the second diagnosis of an exchange.
    pub(super) fn note_failure(&mut self, diagnosis: &Diagnosis, is_new: bool) -> DestinationRank {
        let (key, called) = ((diagnosis.node, diagnosis.class.client), diagnosis.class.service);
        let source = self.all.get_or_insert_mut(key, || {
            self.last_serial += 1;
            ClientFailures { serial: self.last_serial, ..ClientFailures::default() }
        });
        if is_new {
            source.failures += 1;
            if source.latest.len() == LATEST {
                source.latest.pop_front();
            }
            source.latest.push_back(called);
        }
        for (part, count) in [
            (DestinationPart::Destination(called), &mut source.destinations),
            (DestinationPart::Address(called.address), &mut source.addresses),
            (DestinationPart::Port(called.port), &mut source.ports),
        ] {
            *count += u64::from(self.seen.put((source.serial, part), ()).is_none());
        }
        if source.tries(called) >= RETRIES {
            DestinationRank::Retried
        } else {
            DestinationRank::Unknown
        }
    }
}

/// Whether the flow got further than its first request.
fn has_met_server(diagnosis: &Diagnosis) -> bool {
    let witness = &diagnosis.witness;
    match (diagnosis.outcome, witness.transport) {
        _ if witness.direction == Direction::Reply => true,
        // ACK, FIN and Xmas scans send no SYN.
        (Outcome::Refused | Outcome::Undelivered, _) => false,
        (Outcome::Waiting(_) | Outcome::Unanswered { .. }, Transport::Tcp { flags, .. }) => {
            !flags.syn()
        }
        (Outcome::Waiting(_) | Outcome::Unanswered { .. }, _) => false,
        _ => true,
    }
}
