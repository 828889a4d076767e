//! Lookups of which every candidate name is NXDOMAIN.
//!
//! A resolver tries one name for each domain of its search path, and stops at the first that exists. So a lookup has failed
//! when its client has had only NXDOMAINs for those names, and asks no more.

use std::{cell::LazyCell, collections::VecDeque, net::IpAddr, sync::Arc, time::Duration};

use tracer_model::{
    finding::{Cause, FailedLookup},
    packet::{Dns, Rcode, RecordType},
    time::Time,
};

use crate::{diagnosis::Diagnosis, lookups::is_made_by_search_path};

/// A resolver has sent its next query by then, and the API server has been searched for a like name.
const NEXT_QUERY_WAIT: Duration = Duration::from_millis(400);
/// A query that is open for longer has a finding of its own, and may have been for the name that exists.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
const MAX_PENDING: usize = 256;
const MAX_NAMES: usize = 16;

struct PendingLookup {
    /// In the order that they were tried, in lower case.
    names: Vec<String>,
    /// A name may well lack an address of a family that the client does not have.
    has_own_family: bool,
    answered: Time,
    /// Of its latest query.
    diagnosis: Diagnosis,
}

impl PendingLookup {
    fn has(&self, client: IpAddr, name: &str) -> bool {
        let is_related = |own: &String| {
            own == name || is_made_by_search_path(own, name) || is_made_by_search_path(name, own)
        };
        self.diagnosis.class.client == client && self.names.iter().any(is_related)
    }

    /// The name that the others were made from, if it was tried as it is.
    fn bare_name(&self) -> Option<&String> {
        let has_made_one =
            |own: &&String| self.names.iter().any(|it| domain_after(own, it).is_some());
        self.names
            .iter()
            .filter(|it| !it.contains('.') || has_made_one(it))
            .min_by_key(|it| it.len())
    }

    /// Whether its last name is one that no search path has made. A name of one label is always tried last.
    fn has_ended(&self) -> bool {
        self.names.iter().any(|it| !it.contains('.'))
            || (self.bare_name().is_some() && self.bare_name() == self.names.last())
    }

    fn lookup(&self) -> FailedLookup {
        let first = &self.names[0];
        let prefixes = first.rmatch_indices('.').map(|(at, _)| &first[..at]);
        let mut common = prefixes.filter(|prefix| {
            self.names.len() > 1 && self.names.iter().all(|it| domain_after(prefix, it).is_some())
        });
        let name = self.bare_name().map(|it| &**it).or_else(|| common.next()).unwrap_or(first);
        let search =
            self.names.iter().filter_map(|it| domain_after(name, it)).map(str::to_owned).collect();
        FailedLookup { name: name.to_owned(), search }
    }
}

fn domain_after<'a>(name: &str, longer: &'a str) -> Option<&'a str> {
    longer.strip_prefix(name)?.strip_prefix('.')
}

#[derive(Default)]
pub(crate) struct FailedLookups(VecDeque<PendingLookup>);

impl FailedLookups {
    /// `diagnose` is called for an NXDOMAIN.
    pub(crate) fn note(
        &mut self,
        client: IpAddr,
        time: Time,
        answer: &Dns,
        diagnose: impl FnOnce() -> Option<Diagnosis>,
    ) {
        let is_miss = answer.rcode == Some(Rcode::NXDOMAIN);
        if !answer.kind.is_address() || (!is_miss && self.0.is_empty()) {
            return;
        }
        let name = answer.name.to_ascii_lowercase();
        let position = self.0.iter().position(|it| it.has(client, &name));
        // Many upstream servers refuse a name of one label, which cannot exist.
        if !is_miss && answer.rcode != Some(Rcode::NOERROR) && !name.contains('.') {
            return;
        }
        let earlier = position.and_then(|at| self.0.remove(at));
        let Some(diagnosis) =
            is_miss.then(diagnose).flatten().filter(|_| self.0.len() < MAX_PENDING)
        else {
            return;
        };
        let is_own_family =
            answer.kind == if client.is_ipv6() { RecordType::AAAA } else { RecordType::A };
        let mut lookup = match earlier {
            Some(earlier) if is_own_family => PendingLookup {
                answered: time,
                diagnosis: Diagnosis { first_seen: earlier.diagnosis.first_seen, ..diagnosis },
                ..earlier
            },
            Some(earlier) => PendingLookup { answered: time, ..earlier },
            None => PendingLookup {
                names: Vec::new(),
                has_own_family: false,
                answered: time,
                diagnosis,
            },
        };
        lookup.has_own_family |= is_own_family;
        if !lookup.names.contains(&name) && lookup.names.len() < MAX_NAMES {
            lookup.names.push(name);
        }
        self.0.push_back(lookup);
    }

    /// Those that are over. `open` gives the queries that wait for an answer. Unless the trace `sees_all` of a client's
    /// queries, only the bare name shows that the search has come to its end.
    pub(crate) fn take_failed(
        &mut self,
        now: Time,
        is_end: bool,
        sees_all: bool,
        open: impl FnOnce() -> Vec<(IpAddr, Arc<Dns>)>,
    ) -> Vec<Diagnosis> {
        let (mut failed, open) = (Vec::new(), LazyCell::new(open));
        self.0.retain(|lookup| {
            let quiet = now.since(lookup.answered);
            // A client that tries again at once never pauses.
            let is_repeating =
                lookup.has_ended() && now.since(lookup.diagnosis.first_seen) >= ANSWER_WAIT;
            if quiet < NEXT_QUERY_WAIT && !is_end && !is_repeating {
                return true;
            }
            if !is_repeating
                && open
                    .iter()
                    .any(|(client, query)| lookup.has(*client, &query.name.to_ascii_lowercase()))
            {
                return quiet < ANSWER_WAIT && !is_end;
            }
            if lookup.has_own_family
                && (lookup.has_ended() || (sees_all && quiet >= NEXT_QUERY_WAIT))
            {
                let mut diagnosis = lookup.diagnosis.clone();
                diagnosis.candidate.cause = Cause::NameNotFound(lookup.lookup());
                failed.push(diagnosis);
            }
            false
        });
        failed
    }
}
