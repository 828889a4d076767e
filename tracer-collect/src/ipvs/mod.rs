//! IPVS: its services, and the packets that it rewrites.

mod table;

use rustc_hash::FxHashMap;
pub use table::virtual_services;
use tracer_common::Source;
use tracer_model::{
    facts::Facts,
    net::Endpoint,
    record::{Fact, Observation, Point, VirtualService},
    time::Time,
};

use crate::{
    collector::{Collector, Decoded, Stream},
    event::RawEvent,
    probe::Kprobe,
    throttle::Throttle,
};

const IPVS: &str = "IPVS translating the node's own connections without conntrack";

pub(crate) const KPROBES: &[Kprobe] = &[
    Kprobe {
        function: "ip_vs_nat_xmit",
        program: "viptrace_ipvs4",
        module: Some("ip_vs"),
        is_described: |_| true,
        names_rules: false,
        hides: IPVS,
        sources: &[Source::Ipvs4],
    },
    Kprobe {
        function: "ip_vs_nat_xmit_v6",
        program: "viptrace_ipvs6",
        module: Some("ip_vs"),
        is_described: |_| true,
        names_rules: false,
        hides: IPVS,
        sources: &[Source::Ipvs6],
    },
];

pub(crate) struct Ipvs {
    services: FxHashMap<Endpoint, VirtualService>,
    reads: Throttle,
}

impl Ipvs {
    pub(crate) fn new() -> Self {
        Self { services: FxHashMap::default(), reads: Throttle::new(20, 20) }
    }
}

impl Collector for Ipvs {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        match event.source {
            Source::Ipvs4 | Source::Ipvs6 => Some(Decoded::Packet(Point::Ipvs)),
            _ => None,
        }
    }

    fn refresh(&mut self, _: Time, _: &mut Stream) -> bool {
        let Some(services) = self.reads.run(virtual_services) else { return false };
        let services = services.into_iter().map(|service| (service.address, service)).collect();
        std::mem::replace(&mut self.services, services) != self.services
    }

    fn new_flow(&mut self, observation: &mut Observation, stream: &mut Stream) {
        for service in observation.endpoints().filter_map(|end| self.services.get(&end)) {
            if stream.facts.virtual_service(service.address) != Some(service) {
                stream.fact(observation.context.time, Fact::VirtualService(service.clone()));
            }
        }
    }
}
