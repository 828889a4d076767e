//! What DNS answers mean together.
//!
//! A program's lookup is several queries, often from several sockets: one for each name that its search
//! path makes, for each type of record, and for each try. So this goes by the client's address.

use std::{collections::VecDeque, net::IpAddr, sync::Arc, time::Duration};

use tracer_model::{
    bounded_map::BoundedMap,
    finding::{Cause, Outcome, Severity},
    net::{Endpoint, Proto},
    packet::{Dns, Rcode},
    time::Time,
};

use crate::{
    diagnosis::Diagnosis,
    exchange::{Exchange, RequestKind},
    flow::FlowEnds,
};

/// A resolver library that tries again after a failure has done so by then.
const RETRY_WAIT: Duration = Duration::from_millis(300);
/// The queries of one lookup are no further apart than this.
const SAME_LOOKUP: Duration = Duration::from_secs(5);
/// An answer from this long before a query to this long after it shows that the server was there for it.
const JUST_BEFORE: Duration = Duration::from_millis(50);
const JUST_AFTER: Duration = Duration::from_secs(1);
const MAX_MISSES: usize = 32;
const MAX_FAILURES: usize = 1024;

type TimedAnswer = (Time, Arc<Dns>);

#[derive(Default)]
pub(crate) struct Lookups {
    /// The latest answer that each client has had from each server.
    answers: BoundedMap<(IpAddr, Endpoint), TimedAnswer, 1024>,
    /// The latest truncated answer, by client and called address.
    truncated: BoundedMap<(IpAddr, IpAddr), TimedAnswer, 256>,
    /// Each client's NXDOMAINs that no later query has yet shown to come from a search path, each with how many its
    /// lookup has had.
    misses: BoundedMap<IpAddr, VecDeque<(TimedAnswer, u64)>, 256>,
    search_misses: u64,
    search_lookups: u64,
    /// Failures that a retry may yet make up for, each with when it came.
    failures: VecDeque<(Time, Diagnosis)>,
}

impl Lookups {
    /// Returns the totals of the search paths' misses, if this answer has added to them.
    pub(crate) fn note(&mut self, ends: &FlowEnds, time: Time, answer: &Arc<Dns>) -> Option<Cause> {
        let client = ends.original.src;
        self.answers.insert((client, ends.backend()), (time, answer.clone()));
        if answer.truncated {
            self.truncated.insert((client, ends.original.dst), (time, answer.clone()));
        }
        let (mut made, mut count) = (None, 0);
        if let Some(misses) = self.misses.get(&client) {
            misses.retain(|((then, miss), misses)| {
                let is_recent = time.since(*then) < SAME_LOOKUP;
                let is_made = is_recent
                    && miss.kind == answer.kind
                    && is_made_by_search_path(&miss.name, &answer.name);
                if is_made {
                    count += misses;
                    made = Some(miss.name.clone());
                }
                is_recent && !is_made
            });
        }
        if answer.rcode == Some(Rcode::NXDOMAIN) {
            let misses = self.misses.get_or_insert_mut(client, VecDeque::new);
            misses.truncate(MAX_MISSES - 1);
            misses.push_front(((time, answer.clone()), count + 1));
        }
        // A lookup that finds nothing has failed, and was not merely slow.
        let example = made.filter(|_| answer.rcode == Some(Rcode::NOERROR))?;
        self.search_misses += count;
        self.search_lookups += 1;
        Some(Cause::SearchPath {
            misses: self.search_misses,
            lookups: self.search_lookups,
            example: (example, answer.name.clone()),
        })
    }

    /// Holds a failure back for a moment. Returns the oldest if there is no room for that.
    pub(crate) fn hold(&mut self, time: Time, failure: Diagnosis) -> Option<Diagnosis> {
        self.failures.push_back((time, failure));
        if self.failures.len() > MAX_FAILURES { Some(self.failures.pop_front()?.1) } else { None }
    }

    /// Takes the failures that this answer makes up for.
    pub(crate) fn recover(&mut self, client: IpAddr, answer: &Dns) -> Vec<Diagnosis> {
        let mut recovered = Vec::new();
        self.failures.retain(|(_, failure)| {
            let Some(asked) = &failure.witness.question else { return true };
            let is_same_name =
                asked.name == answer.name || is_made_by_search_path(&asked.name, &answer.name);
            if failure.class.client != client || asked.kind != answer.kind || !is_same_name {
                return true;
            }
            // That is how a client finds out that a server knows no EDNS.
            if failure.candidate.cause != Cause::DnsFailure(Rcode::FORMERR) {
                let outcome = Outcome::Failed { has_recovered: true };
                let severity = Severity::Warning;
                recovered.push(Diagnosis { severity, outcome, ..failure.clone() });
            }
            false
        });
        recovered
    }

    /// The next failure that no retry has made up for in time.
    pub(crate) fn next_certain(&mut self, now: Time, is_end: bool) -> Option<Diagnosis> {
        Some(self.failures.pop_front_if(|(time, _)| is_end || now.since(*time) >= RETRY_WAIT)?.1)
    }

    /// An answer to another question, which a query's server gave its client at about the query's time.
    pub(crate) fn other_answer(&self, query: &Exchange) -> Option<Arc<Dns>> {
        let asked = query.question.as_ref()?;
        let (time, answer) = self.answers.peek(&(query.ends.original.src, query.ends.backend()))?;
        let is_near = (query.opened - JUST_BEFORE..query.opened + JUST_AFTER).contains(time);
        let is_other = (&answer.name, answer.kind) != (&asked.name, asked.kind);
        (is_near && is_other).then(|| answer.clone())
    }

    /// The truncated answer that made a client try again with this exchange.
    pub(crate) fn truncated_before(&self, exchange: &Exchange) -> Option<Arc<Dns>> {
        let original = exchange.ends.original;
        let is_call = matches!(
            exchange.request,
            RequestKind::Handshake | RequestKind::Query | RequestKind::Response
        );
        if !is_call || original.proto != Proto::TCP || original.dport != Dns::PORT {
            return None;
        }
        let (time, answer) = self.truncated.peek(&(original.src, original.dst))?;
        if exchange.opened.since(*time) < SAME_LOOKUP { Some(answer.clone()) } else { None }
    }
}

/// Whether `earlier` is what `later` was made from, with a domain of a search path added. Kubernetes' own
/// search paths go from longer domains to shorter ones, and all but the last have the label `svc`.
pub(crate) fn is_made_by_search_path(earlier: &str, later: &str) -> bool {
    let has_domain_added =
        matches!(earlier.strip_prefix(later), Some(rest) if rest.starts_with('.'));
    let is_same_host = earlier.split('.').next() == later.split('.').next();
    has_domain_added || (is_same_host && earlier.contains(".svc.") && earlier.len() > later.len())
}

#[cfg(test)]
mod tests {
    use super::is_made_by_search_path;

    #[test]
    fn a_search_path_is_told_from_names_that_only_do_not_exist() {
        for (earlier, later, is_made) in [
            ("example.org.shop.svc.cluster.local", "example.org.svc.cluster.local", true),
            ("example.org.cluster.local", "example.org", true),
            ("db.data.shop.svc.cluster.local", "db.data.svc.cluster.local", true),
            ("db.shop.svc.cluster.local", "db.shop.svc.cluster.local", false),
            ("typo.shop.svc.cluster.local", "db.shop.svc.cluster.local", false),
            ("example.organic", "example.org", false),
        ] {
            assert_eq!(is_made_by_search_path(earlier, later), is_made, "{earlier} then {later}");
        }
    }
}
