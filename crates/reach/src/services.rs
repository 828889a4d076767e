//! The addresses at which a node's pods call services, whichever proxy serves them.

use tracer_intent::proxy::{ProgrammedServices, ProxyHistory};
use tracer_model::{
    cluster::{ObjectName, Origin},
    net::{Endpoint, Proto},
    record::{ServiceTable, StaleServices},
    snapshot::Device,
};
use tracer_netfilter::RulesSummary;

use crate::nodes::KnownNode;

/// One port of a cluster IP.
pub(crate) struct Frontend<'a> {
    /// IPVS keeps no names.
    pub name: Option<&'a ObjectName>,
    pub at: Endpoint,
    /// The ready ones.
    pub backends: Vec<Endpoint>,
}

impl KnownNode {
    /// In the order of their addresses.
    pub(crate) fn frontends(&self) -> Vec<Frontend<'_>> {
        let mut all = Vec::new();
        for service in self.facts.cluster.services() {
            for address in [false, true].into_iter().filter_map(|ipv6| service.cluster_ip(ipv6)) {
                all.extend(service.ports.iter().map(|port| Frontend {
                    name: Some(&service.name),
                    at: Endpoint::new(address, port.port, Proto(port.proto)),
                    backends: service.backends(port, address.is_ipv6()),
                }));
            }
        }
        // A NodePort's virtual service is on one of the node's real interfaces.
        let netns = &self.snapshot.namespaces[0];
        let is_real = |link| netns.interface(link).is_some_and(|it| it.device != Device::Dummy);
        let own: Vec<_> =
            netns.addresses.iter().filter(|it| is_real(it.link)).map(|it| it.net.addr()).collect();
        for service in netns.ipvs.known().iter().filter(|it| !own.contains(&it.address.address)) {
            let servers = service.servers.iter().filter(|it| it.weight > 0);
            all.push(Frontend {
                name: None,
                at: service.address,
                backends: servers.map(|it| it.address).collect(),
            });
        }
        all.sort_by_key(|it| (it.at, it.name.is_none()));
        all.dedup_by_key(|it| it.at);
        all
    }

    /// Holds its rules or IPVS against the API server's services once, for a snapshot that was taken with no API server.
    pub fn stale_services(&self) -> Option<StaleServices> {
        let (facts, directory) = (&self.facts, &self.facts.cluster);
        let mut programmed = ProgrammedServices::new(ServiceTable::Ipvs);
        self.snapshot.namespaces[0]
            .ipvs
            .known()
            .iter()
            .for_each(|it| programmed.add_ipvs(facts, it));
        if programmed.is_empty() {
            programmed = ProgrammedServices::new(ServiceTable::Rules);
            let versions = directory.services().flat_map(|it| directory.service_versions(&it.name));
            versions
                .filter(|it| it.origin == Origin::Rules)
                .for_each(|it| programmed.add_rules(it));
        }
        let mut history = ProxyHistory::default();
        let mut comparison = history.compare(
            programmed,
            tracer_intent::own_node(facts).map(|it| &*it.name),
            self.time,
        );
        directory
            .services()
            .filter_map(|it| directory.declared_service(&it.name))
            .for_each(|it| comparison.add(it));
        Some(comparison.finish(false))
            .filter(|it| it.count > 0 && !facts.has_socket_programs() && !facts.has_link_programs())
    }

    /// `None` if the rules could not be read.
    pub fn rules(&self) -> Option<RulesSummary> {
        Some(RulesSummary::of(&self.snapshot.namespaces[0].netfilter.get()?.tables))
    }

    /// Whether it is known that nothing on the node translates any service's address: no rule, and no IPVS, Open
    /// vSwitch or BPF program that could. A kube-proxy that has written its rules, and knows of no service, is not that.
    pub(crate) fn translates_no_service(&self) -> bool {
        let facts = &self.facts;
        let has_other_dataplane =
            facts.has_ovs() || facts.has_link_programs() || facts.has_socket_programs();
        !has_other_dataplane
            && self.snapshot.namespaces[0].ipvs.known().is_empty()
            && self.rules().is_some_and(|it| !it.translates_address && !it.is_proxy_idle)
    }
}
