//! Who a flow is between.

use serde::Serialize;
use tracer_analysis::Flow;
use tracer_model::{facts::Facts, net::Endpoint};

use super::excerpt::clip;

#[derive(Clone, Default, PartialEq, Eq, Serialize)]
pub(super) struct NamedAddress {
    pub address: String,
    /// Its pod's or service's, or empty.
    pub name: String,
}

impl NamedAddress {
    pub(super) fn new(at: Endpoint, facts: &Facts) -> Self {
        Self { address: at.to_string(), name: facts.name(at).map(clip).unwrap_or_default() }
    }
}

#[derive(Default, Serialize)]
pub(super) struct NamedEnds {
    pub client: NamedAddress,
    pub service: NamedAddress,
    pub backend: NamedAddress,
    pub client_is_pod: bool,
    pub backend_is_pod: bool,
    /// Where each of the three is.
    #[serde(skip)]
    places: [Option<Endpoint>; 3],
}

impl NamedEnds {
    /// The first node knows what was called, and the last to translate it where it went. Any of them may
    /// know a name.
    pub(super) fn learn(&mut self, flow: &Flow, facts: &Facts) {
        let ends = [
            (&mut self.client, flow.ends.original.source(), false, Some(&mut self.client_is_pod)),
            (&mut self.service, flow.ends.service(), false, None),
            (
                &mut self.backend,
                flow.ends.backend(),
                flow.ends.has_dnat(),
                Some(&mut self.backend_is_pod),
            ),
        ];
        for (place, (named, at, overrules, is_pod)) in self.places.iter_mut().zip(ends) {
            let moves = place.is_none_or(|known| overrules && known != at);
            if moves || (*place == Some(at) && named.name.is_empty() && facts.name(at).is_some()) {
                (*place, *named) = (Some(at), NamedAddress::new(at, facts));
                is_pod.into_iter().for_each(|is_pod| *is_pod = is_a_pods(at, facts));
            }
        }
    }

    pub(crate) fn backend_role(&self) -> &'static str {
        if self.backend == self.service { "server" } else { "backend" }
    }
}

fn is_a_pods(at: Endpoint, facts: &Facts) -> bool {
    facts.cluster.pod_at(at.address).is_some()
        || (!facts.is_local(at.address) && facts.pod_networks(at.address).contains(at.address))
}
