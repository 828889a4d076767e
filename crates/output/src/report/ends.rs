//! Who a flow is between.

use serde::Serialize;
use tracer_analysis::Flow;
use tracer_model::{facts::Facts, net::Endpoint};

use super::excerpt::clip;

#[derive(Clone, Default, Serialize)]
pub(super) struct NamedAddress {
    pub address: String,
    /// Its pod's or service's, or empty.
    pub name: String,
    pub is_pod: bool,
    /// None until a packet of the flow has been seen, and for a node's lifeline.
    #[serde(skip)]
    pub at: Option<Endpoint>,
}

impl NamedAddress {
    pub(super) fn new(at: Endpoint, facts: &Facts) -> Self {
        let name = facts.last_name(at).map(clip).unwrap_or_default();
        Self { address: at.to_string(), name, is_pod: is_a_pods(at, facts), at: Some(at) }
    }

    fn learn(&mut self, at: Endpoint, overrules: bool, facts: &Facts) {
        let moves = self.at.is_none_or(|known| overrules && known != at);
        if moves || (self.at == Some(at) && self.name.is_empty() && facts.name(at).is_some()) {
            *self = Self::new(at, facts);
        }
    }
}

#[derive(Default, Serialize)]
pub(super) struct NamedEnds {
    pub client: NamedAddress,
    pub service: NamedAddress,
    pub backend: NamedAddress,
}

impl NamedEnds {
    /// The first node knows what was called, and the last to translate it where it went. Any of them may
    /// know a name.
    pub(super) fn learn(&mut self, flow: &Flow, facts: &Facts) {
        self.client.learn(flow.ends.original.source(), false, facts);
        self.service.learn(flow.ends.service(), false, facts);
        self.backend.learn(flow.ends.backend(), flow.ends.has_dnat(), facts);
    }

    pub(crate) fn backend_role(&self) -> &'static str {
        let [backend, service] = [&self.backend, &self.service].map(|it| (&it.address, &it.name));
        if backend == service { "server" } else { "backend" }
    }
}

fn is_a_pods(at: Endpoint, facts: &Facts) -> bool {
    facts.cluster.pod_at(at.address).is_some()
        || (!facts.is_local(at.address) && facts.pod_networks(at.address).contains(at.address))
}
