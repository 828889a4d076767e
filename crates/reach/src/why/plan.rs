//! The calls that `--call` makes.

use tracer_model::{
    net::{Endpoint, Proto},
    packet::Dns,
    record::CallPurpose,
};

use super::{answer::Answer, error::QuestionError};
use crate::{nodes::KnownNodes, outcome::Verdict};

const MAX_TO_DESTINATIONS: usize = 32;
const MAX_DIRECT: usize = 32;
/// The kernel picks a backend by chance. With this many calls for each, one of two is missed once in 4,000 runs.
const CALLS_PER_BACKEND: usize = 6;
/// To an address whose backends, if it has any, the model cannot see.
const BLIND_CALLS: usize = 4;

impl KnownNodes {
    /// To each destination, and straight to each backend. `more` are backends that only the caller knows of.
    pub fn plan_calls(
        &self,
        predicted: &Answer,
        more: &[Endpoint],
    ) -> Result<Vec<(Endpoint, CallPurpose)>, QuestionError> {
        let (mut calls, mut direct) = (Vec::new(), Vec::new());
        for paths in predicted.paths.chunk_by(|one, next| one.called == next.called) {
            let called = paths[0].called.at;
            if called.proto == Proto::UDP && !self.is_dns(called) {
                return Err(QuestionError::NotDns(called));
            }
            let mut known: Vec<_> =
                paths.iter().map(|it| it.backend.at).filter(|it| *it != called).collect();
            let is_blind =
                known.is_empty() && paths.iter().any(|it| it.verdict == Verdict::Unknown);
            if known.is_empty() {
                known = self.backends_at(called);
                known.extend(more.iter().filter(|it| !known.contains(it)).collect::<Vec<_>>());
            }
            let count = match known.len() {
                0 if is_blind && self.owner_of(called.address).is_none() => BLIND_CALLS,
                0 | 1 => 1,
                several => several * CALLS_PER_BACKEND,
            };
            calls.extend(std::iter::repeat_n((called, CallPurpose::Target), count));
            direct.extend(known.into_iter().map(|it| (it, CallPurpose::Backend)));
        }
        calls.truncate(MAX_TO_DESTINATIONS);
        calls.extend(direct.into_iter().take(MAX_DIRECT));
        Ok(calls)
    }

    /// The ready endpoints of the service that is called there.
    pub fn backends_at(&self, called: Endpoint) -> Vec<Endpoint> {
        let service = self.all.iter().find_map(|node| node.facts.service_at(called));
        let port = service.and_then(|it| it.port_at(called));
        service
            .zip(port)
            .map(|(service, port)| service.backends(port, called.address.is_ipv6()))
            .unwrap_or_default()
    }

    /// A DNS server's pod may listen on another port than its service has.
    fn is_dns(&self, called: Endpoint) -> bool {
        let is_behind_dns = || {
            let frontends = self.all.iter().flat_map(|node| node.frontends());
            frontends.filter(|it| it.at.port == Dns::PORT).any(|it| it.backends.contains(&called))
        };
        called.port == Dns::PORT || is_behind_dns()
    }
}
