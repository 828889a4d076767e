//! Reads what the node has for services, in whichever table its proxy keeps them, and has that held against the API server.

use tracer_intent::proxy::{ProgrammedServices, ProxyHistory, frontends};
use tracer_kube::Cluster;
use tracer_model::{
    facts::Facts,
    record::{MapEntry, ServiceTable, StaleServices},
    time::Time,
};

use crate::{
    bpf_programs::{ServiceMapReader, find_maps},
    ipvs::virtual_services,
};

pub(crate) struct ProxyAudit {
    cluster: Cluster,
    /// It covers every service of the cluster, and not only those that are being followed.
    is_whole: bool,
    pub history: ProxyHistory,
    maps: ServiceMapReader,
}

impl ProxyAudit {
    pub(crate) fn new(cluster: Cluster, is_whole: bool) -> Self {
        Self {
            cluster,
            is_whole,
            history: ProxyHistory::default(),
            maps: ServiceMapReader::default(),
        }
    }

    pub(crate) fn has_api(&self) -> bool {
        self.cluster.has_api()
    }

    /// Starts the watches that cover the whole node.
    pub(crate) fn follow_node(&self, facts: &Facts) {
        if self.is_whole {
            self.cluster.index_all_services();
            tracer_intent::own_node(facts).inspect(|node| self.cluster.follow_pods_on(&node.name));
        }
    }

    /// `None` if the node has no table that viptrace can read. `now` is by the wall clock.
    pub(crate) fn compare(&mut self, facts: &Facts, now: Time) -> Option<StaleServices> {
        let (programmed, node) = (self.programmed(facts)?, tracer_intent::own_node(facts));
        let mut comparison = self.history.compare(programmed, node.map(|it| &*it.name), now);
        let is_whole = self.cluster.each_declared_service(&mut |service| comparison.add(service));
        let stale = comparison.finish(is_whole);
        if let Some(node) = node.filter(|_| stale.count > 0) {
            self.cluster.follow_pods_on(&node.name);
        }
        Some(stale)
    }

    /// A program takes a call before netfilter sees it, and IPVS mode's rules name no service.
    fn programmed(&mut self, facts: &Facts) -> Option<ProgrammedServices> {
        if let Some(in_maps) = self.in_maps(facts) {
            return in_maps;
        }
        let mut in_ipvs = ProgrammedServices::new(ServiceTable::Ipvs);
        virtual_services().iter().for_each(|it| in_ipvs.add_ipvs(facts, it));
        if !in_ipvs.is_empty() {
            return Some(in_ipvs);
        }
        let mut in_rules = ProgrammedServices::new(ServiceTable::Rules);
        self.cluster.each_service_in_rules(&mut |it| in_rules.add_rules(it));
        Some(in_rules).filter(|it| !it.is_empty())
    }

    /// The outer `None` is for a node with no such maps, and the inner for maps of an unknown layout.
    fn in_maps(&mut self, facts: &Facts) -> Option<Option<ProgrammedServices>> {
        if !facts.has_link_programs() && !facts.has_socket_programs() {
            return None;
        }
        let maps = find_maps();
        let mut programmed = ProgrammedServices::new(ServiceTable::Map(maps.first()?.product()));
        let mut wanted = Vec::new();
        self.cluster.each_declared_service(&mut |service| {
            wanted.extend(
                frontends(service)
                    .map(|(at, port)| (at, service.backends(port, at.address.is_ipv6()))),
            );
        });
        for (frontend, declared) in wanted {
            match self.maps.look_up(&maps, frontend).map(|it| it.entry) {
                Some(MapEntry::Backends(all)) => programmed.insert(frontend, all),
                Some(MapEntry::Missing) => programmed.serve_family_of(frontend.address),
                Some(MapEntry::UnknownLayout) => return Some(None),
                // An entry that is no plain list of backends is taken to be right.
                None => programmed.insert(frontend, declared),
            }
        }
        Some(Some(programmed))
    }
}
