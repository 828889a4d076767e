//! IPVS: its virtual services, and the packets that `ip_vs_nat_xmit` rewrites.

mod table;

use std::net::IpAddr;

use rustc_hash::{FxHashMap, FxHashSet};
use table::IpvsClient;
pub(crate) use table::{has_virtual_services, virtual_services, virtual_services_in};
use tracer_common::EventSource;
use tracer_model::{
    facts::Facts,
    net::Endpoint,
    record::{Fact, Observation, Point, VirtualService},
    time::Time,
};

use crate::{
    collector::{Collector, Decoded, RecordSink},
    event::RawEvent,
    probe::Probe,
    throttle::{ReadPriority, Throttle},
};

const IPVS: &str = "IPVS translating the node's own connections without conntrack";

pub(crate) const KPROBES: &[Probe] = &[
    Probe::kprobe("ip_vs_nat_xmit", "viptrace_ipvs4")
        .in_module("ip_vs")
        .shows(&[EventSource::Ipvs4], IPVS),
    Probe::kprobe("ip_vs_nat_xmit_v6", "viptrace_ipvs6")
        .in_module("ip_vs")
        .shows(&[EventSource::Ipvs6], IPVS),
];

#[derive(Default)]
pub(crate) struct Ipvs {
    /// Of every virtual service.
    addresses: FxHashSet<Endpoint>,
    /// The services that traced flows have used. Listing real servers takes one netlink request for each service, so
    /// the others' are not read.
    services: FxHashMap<Endpoint, VirtualService>,
    reads: Throttle<20, 20>,
}

impl Ipvs {
    pub(crate) fn translates(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|service| service.address == address)
    }

    /// Stores a new reading of `services`, and reports those that were deleted. True if it differs from the last.
    fn replace(
        &mut self,
        services: Vec<VirtualService>,
        time: Time,
        sink: &mut RecordSink,
    ) -> bool {
        let services = services.into_iter().map(|service| (service.address, service)).collect();
        let before = std::mem::replace(&mut self.services, services);
        for &deleted in before.keys().filter(|address| !self.services.contains_key(address)) {
            sink.fact(time, Fact::VirtualServiceGone(deleted));
        }
        before != self.services
    }
}

impl Collector for Ipvs {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        match event.source {
            EventSource::Ipvs4 | EventSource::Ipvs6 => Some(Decoded::Packet(Point::Ipvs)),
            _ => None,
        }
    }

    fn refresh(&mut self, time: Time, priority: ReadPriority, sink: &mut RecordSink) -> bool {
        let read = |ipvs: &mut IpvsClient| {
            Ok((ipvs.addresses()?, ipvs.services(self.services.keys().copied())?))
        };
        let Some((addresses, services)) = self.reads.run_at(priority, || IpvsClient::read(read))
        else {
            return false;
        };
        let has_new_service = !addresses.is_subset(&self.addresses);
        self.addresses = addresses;
        self.replace(services, time, sink) || has_new_service
    }

    fn new_flow(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        for end in observation.endpoints().filter(|end| self.addresses.contains(end)) {
            if !self.services.contains_key(&end) {
                let read = IpvsClient::read(|ipvs| ipvs.services([end]));
                self.services.extend(read.into_iter().map(|service| (end, service)));
            }
        }
        for service in observation.endpoints().filter_map(|end| self.services.get(&end)) {
            if sink.facts.virtual_service(service.address) != Some(service) {
                sink.fact(observation.context.time, Fact::VirtualService(service.clone()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::{net::Proto, record::Record};

    use super::*;

    #[test]
    fn a_deleted_service_leaves_the_stream_if_it_was_in_it() {
        let [kept, deleted, never_called] = [1, 2, 3].map(|port| VirtualService {
            address: Endpoint::new([192, 0, 2, 1].into(), port, Proto::TCP),
            scheduler: "rr".to_owned(),
            servers: Vec::new(),
        });
        let (mut ipvs, mut sink, time) = (Ipvs::default(), RecordSink::default(), Time(1));
        ipvs.replace(vec![kept.clone(), deleted.clone(), never_called], time, &mut sink);
        for called in [&kept, &deleted] {
            sink.facts.apply(&Fact::VirtualService(called.clone()));
        }
        assert!(ipvs.replace(vec![kept.clone()], time, &mut sink));
        assert!(!ipvs.replace(vec![kept.clone()], time, &mut sink));
        assert_eq!(sink.records, [Record::Fact(time, Fact::VirtualServiceGone(deleted.address))]);
        assert_eq!(sink.facts.virtual_service(deleted.address), None);
        assert_eq!(sink.facts.virtual_service(kept.address), Some(&kept));
    }
}
