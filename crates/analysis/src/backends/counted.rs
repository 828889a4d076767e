//! The requests that a watch's probes have counted. They take the place of those of its sampled flows.

use std::collections::{BTreeMap, BTreeSet};

use tracer_model::{
    bounded_map::BoundedMap, net::Proto, packet::Dns, record::CountedRequests,
    request::RequestCounts,
};

use super::{BackendStats, MAX_ROWS, Responses, RowKey};

#[derive(Default)]
pub(crate) struct CountedBackends(BoundedMap<RowKey, BackendStats, MAX_ROWS>);

impl CountedBackends {
    pub(crate) fn add(&mut self, counted: &CountedRequests) {
        let key = RowKey { service: Some(counted.service), backend: counted.backend };
        let row = self.0.get_or_insert_mut(key, || BackendStats::new(key));
        row.requests.add(&counted.requests);
        row.resets += counted.resets;
        for &(took, count) in &counted.latencies {
            row.responses.record_many(took, count);
        }
    }

    /// Gives the rows of the sampled flows the kernel's counts, and adds those that had no flow sampled.
    pub(crate) fn complete(&self, sampled: Vec<BackendStats>) -> Vec<BackendStats> {
        if self.0.is_empty() {
            return sampled;
        }
        let known: BTreeSet<_> =
            self.0.iter().flat_map(|(_, row)| [row.service, row.backend]).collect();
        let mut rows = BTreeMap::new();
        for mut row in sampled {
            // The kernel counts no ping, and no call that fails before it has a packet.
            let is_counted = (row.service.proto == Proto::TCP || row.service.port == Dns::PORT)
                && (known.contains(&row.service) || known.contains(&row.backend));
            if is_counted {
                (row.requests, row.resets) = (RequestCounts::default(), 0);
                row.responses = Responses::default();
            }
            rows.insert(RowKey { service: Some(row.service), backend: row.backend }, row);
        }
        for (key, counted) in self.0.iter() {
            rows.entry(*key).or_insert_with(|| BackendStats::new(*key)).add(counted);
        }
        rows.into_values().collect()
    }
}
