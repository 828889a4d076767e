//! Holds the node's entries for services against the EndpointSlices, and keeps track of how long each difference lasts.
//!
//! Only cluster IPs are compared. Every proxy has those, and writes a service's other addresses in the same sync.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tracer_model::{
    cluster::{ObjectName, Service, ServiceEndpoint, ServicePort},
    facts::Facts,
    finding::ObjectFault,
    net::{Endpoint, Proto},
    record::{
        LinkKind, ServiceDifference, ServiceTable, StaleService, StaleServices, VirtualService,
    },
    time::Time,
};

use crate::{CNI_AGENTS, PROXIES, SYNC_TIME};

/// A hung proxy on a busy cluster soon differs in thousands.
const MAX_ENTRIES: usize = 256;

/// What the node has for cluster IPs.
pub struct ProgrammedServices {
    table: ServiceTable,
    entries: FxHashMap<Endpoint, (Option<ObjectName>, Box<[Endpoint]>)>,
    /// Entries that need not be the proxy's, and so are never leftovers.
    unclaimed: FxHashMap<Endpoint, Vec<Endpoint>>,
    /// Whether the proxy serves IPv4, and IPv6. It may serve only one.
    families: [bool; 2],
}

impl ProgrammedServices {
    pub fn new(table: ServiceTable) -> Self {
        Self {
            table,
            entries: FxHashMap::default(),
            unclaimed: FxHashMap::default(),
            families: [false; 2],
        }
    }

    pub fn insert(&mut self, frontend: Endpoint, backends: Vec<Endpoint>) {
        self.serve_family_of(frontend.address);
        self.entries.insert(frontend, (None, backends.into()));
    }

    pub fn serve_family_of(&mut self, address: std::net::IpAddr) {
        self.families[usize::from(address.is_ipv6())] = true;
    }

    /// One service as kube-proxy's rules have it. Those do not say which of its addresses is the cluster IP, so all are kept.
    pub fn add_rules(&mut self, service: &Service) {
        for (&address, port) in
            service.addresses.iter().flat_map(|it| service.ports.iter().map(move |port| (it, port)))
        {
            self.serve_family_of(address);
            let entry =
                (Some(service.name.clone()), service.backends(port, address.is_ipv6()).into());
            self.entries.insert(Endpoint::new(address, port.port, Proto(port.proto)), entry);
        }
    }

    /// A proxy keeps services' addresses on a dummy interface. Any other virtual service is a NodePort or another program's,
    /// unless its address is newer than the facts.
    pub fn add_ipvs(&mut self, facts: &Facts, service: &VirtualService) {
        let mut links =
            facts.addresses_like(service.address.address).iter().map(|it| Some(it.link));
        let servers =
            service.servers.iter().filter(|it| it.weight > 0).map(|it| it.address).collect();
        if links.any(|link| facts.link_is(link, |kind| *kind == LinkKind::Dummy)) {
            self.insert(service.address, servers);
        } else {
            self.unclaimed.insert(service.address, servers);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

/// The ports of its cluster IPs that a proxy serves.
pub fn frontends(service: &Service) -> impl Iterator<Item = (Endpoint, &ServicePort)> {
    let is_proxied = service.detail.as_ref().is_some_and(|it| it.has_slices && !it.has_own_proxy);
    let addresses = [false, true]
        .into_iter()
        .filter_map(move |ipv6| service.cluster_ip(ipv6).filter(|_| is_proxied));
    addresses.flat_map(|address| {
        service
            .ports
            .iter()
            .map(move |port| (Endpoint::new(address, port.port, Proto(port.proto)), port))
    })
}

/// The differences of the last comparison, each with when it began.
#[derive(Default)]
pub struct ProxyHistory {
    differences: Vec<StaleService>,
    /// Hashes of the services that were compared then.
    compared: FxHashSet<u64>,
}

/// One round. Show it each service as the API server has it.
pub struct ProxyComparison<'a> {
    history: &'a mut ProxyHistory,
    programmed: ProgrammedServices,
    own_node: Option<&'a str>,
    now: Time,
    earlier: FxHashMap<Endpoint, StaleService>,
    compared: FxHashSet<u64>,
}

impl ProxyHistory {
    /// `now` is by the wall clock, as the objects' times are.
    pub fn compare<'a>(
        &'a mut self,
        programmed: ProgrammedServices,
        own_node: Option<&'a str>,
        now: Time,
    ) -> ProxyComparison<'a> {
        let earlier = self.differences.drain(..).map(|it| (it.frontend, it)).collect();
        ProxyComparison {
            history: self,
            programmed,
            own_node,
            now,
            earlier,
            compared: FxHashSet::default(),
        }
    }

    /// Whether the node differs, and none of the differences is old enough to tell a sync from a proxy that has stopped.
    pub fn is_undecided(&self, now: Time, began_by: Time) -> bool {
        self.differences.iter().any(|it| it.since <= began_by)
            && self.differences.iter().all(|it| now.since(it.since) < SYNC_TIME)
    }
}

impl ProxyComparison<'_> {
    pub fn add(&mut self, service: &Service) {
        let key = FxBuildHasher.hash_one(&service.name);
        self.compared.insert(key);
        // At the first look, only the API server can tell for how long the service has been as it is.
        let changed = service
            .detail
            .as_ref()
            .and_then(|it| it.changed)
            .filter(|_| !self.history.compared.contains(&key));
        for (frontend, port) in frontends(service) {
            let entry =
                self.programmed.entries.remove(&frontend).map(|(_, backends)| backends.into());
            let difference = match entry.or_else(|| self.programmed.unclaimed.remove(&frontend)) {
                Some(backends) => self.backends(service, port, frontend, backends),
                None => self.programmed.families[usize::from(frontend.address.is_ipv6())]
                    .then_some(ServiceDifference::Missing),
            };
            if let Some(difference) = difference {
                self.note(Some(service.name.clone()), frontend, difference, changed);
            }
        }
        // Its other addresses, and all of one that is left to another proxy, are no leftovers.
        for (address, port) in service
            .addresses
            .iter()
            .flat_map(|it| service.ports.iter().map(move |port| (*it, port)))
        {
            self.programmed.entries.remove(&Endpoint::new(address, port.port, Proto(port.proto)));
        }
    }

    fn backends(
        &self,
        service: &Service,
        port: &ServicePort,
        frontend: Endpoint,
        programmed: Vec<Endpoint>,
    ) -> Option<ServiceDifference> {
        let those = |test: &dyn Fn(&ServiceEndpoint) -> bool| {
            let of_family = service
                .endpoints
                .iter()
                .filter(|it| it.address.is_ipv6() == frontend.address.is_ipv6());
            FxHashSet::from_iter(of_family.filter(|it| test(it)).filter_map(|it| it.serving(port)))
        };
        let usable = those(&|it| it.ready || it.is_draining());
        let is_here =
            |it: &ServiceEndpoint| it.node.is_some() && it.node.as_deref() == self.own_node;
        let mut wanted = those(&|it| it.ready && (!service.internal_local || is_here(it)));
        // With topology hints, a proxy takes only its own zone's.
        if service.detail.as_ref().is_some_and(|it| it.has_hints) && !programmed.is_empty() {
            wanted.clear();
        }
        programmed.iter().for_each(|it| _ = wanted.remove(it));
        let (mut missing, mut extra) = (Vec::from_iter(wanted), programmed);
        extra.retain(|it| !usable.contains(it));
        missing.sort();
        extra.sort();
        (!missing.is_empty() || !extra.is_empty())
            .then_some(ServiceDifference::Backends { missing, extra })
    }

    fn note(
        &mut self,
        service: Option<ObjectName>,
        frontend: Endpoint,
        difference: ServiceDifference,
        changed: Option<Time>,
    ) {
        let earlier = self.earlier.get(&frontend).filter(|it| goes_on(&it.difference, &difference));
        let since = earlier.map(|it| it.since).or(changed).unwrap_or(self.now).min(self.now);
        self.history.differences.push(StaleService { service, frontend, difference, since });
    }

    /// `is_whole` says that it was shown all the cluster's services, so that any other entry is a leftover.
    pub fn finish(mut self, is_whole: bool) -> StaleServices {
        for (frontend, (name, _)) in
            std::mem::take(&mut self.programmed.entries).into_iter().filter(|_| is_whole)
        {
            self.note(name, frontend, ServiceDifference::Leftover, None);
        }
        let (now, all) = (self.now, &mut self.history.differences);
        all.sort_by_key(|it| (it.since, it.frontend));
        self.history.compared = self.compared;
        // A young difference counts too once an old one shows that the proxy has stopped.
        let count = if all.first().is_some_and(|it| now.since(it.since) >= SYNC_TIME) {
            all.len()
        } else {
            0
        };
        StaleServices {
            table: self.programmed.table,
            entries: all[..count.min(MAX_ENTRIES)].to_vec(),
            count,
        }
    }
}

/// A service that is being rolled out differs at every look, and by another endpoint each time.
fn goes_on(earlier: &ServiceDifference, now: &ServiceDifference) -> bool {
    use ServiceDifference::Backends;
    match (earlier, now) {
        (Backends { missing, extra }, Backends { missing: still_missing, extra: still_extra }) => {
            missing.iter().any(|it| still_missing.contains(it))
                || extra.iter().any(|it| still_extra.contains(it))
        }
        _ => earlier == now,
    }
}

/// The node's lasting differences, as a fault.
pub fn fault(facts: &Facts, stale: &StaleServices, now: Time) -> ObjectFault {
    let programs = if matches!(stale.table, ServiceTable::Map(_)) { CNI_AGENTS } else { PROXIES };
    ObjectFault::StaleServices { stale: stale.clone(), agents: crate::agents(facts, programs), now }
}

/// Whether one of them sent a call to `backend`, or left it untranslated if that is what was called.
pub(crate) fn explains(
    facts: &Facts,
    stale: &StaleServices,
    called: Endpoint,
    backend: Endpoint,
) -> bool {
    let name = facts.service_at(called).map(|it| &it.name);
    let is_its = |it: &&StaleService| {
        it.frontend == called || (name.is_some() && it.service.as_ref() == name)
    };
    stale.entries.iter().filter(is_its).any(|entry| match &entry.difference {
        ServiceDifference::Missing => backend == called,
        ServiceDifference::Leftover => entry.frontend == called,
        ServiceDifference::Backends { missing, extra } => {
            extra.contains(&backend) || (backend == called && !missing.is_empty())
        }
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn backend(last: u8) -> Endpoint {
        Endpoint::new([10, 0, 0, last].into(), 8080, Proto::TCP)
    }

    /// Each endpoint is the last byte of its address and its further fields.
    fn service(spec: &str, endpoints: &[(u8, &str)]) -> Service {
        let endpoints =
            endpoints.iter().map(|(last, more)| format!("{{addresses: [10.0.0.{last}], {more}}}"));
        let directory = crate::directory(&format!(
            "{{kind: Service, metadata: {{name: web}}, spec: {{clusterIP: 10.96.0.1, ports: [{{port: 80}}], {spec}}}}}\n---\n\
             {{kind: EndpointSlice, apiVersion: discovery.k8s.io/v1, ports: [{{port: 8080}}], endpoints: [{}],\
               metadata: {{name: web, labels: {{kubernetes.io/service-name: web}}}}}}",
            Vec::from_iter(endpoints).join(",")
        ));
        directory.services().next().unwrap().clone()
    }

    fn round(
        history: &mut ProxyHistory,
        second: u64,
        service: &Service,
        programmed: &[u8],
    ) -> usize {
        let mut table = ProgrammedServices::new(ServiceTable::Rules);
        table.insert(
            frontends(service).next().unwrap().0,
            programmed.iter().copied().map(backend).collect(),
        );
        let mut comparison =
            history.compare(table, Some("here"), Time(0) + Duration::from_secs(second));
        comparison.add(service);
        comparison.finish(true).count
    }

    #[test]
    fn a_proxy_may_leave_out_only_what_the_service_lets_it() {
        let draining = "conditions: {ready: false, serving: true, terminating: true}";
        let (local, hinted) = ("internalTrafficPolicy: Local", "hints: {forZones: [{name: a}]}");
        for (spec, endpoints, programmed, is_stale) in [
            ("", &[(1, ""), (2, "")][..], &[2, 1][..], false),
            ("", &[(1, ""), (2, "")], &[1], true),
            ("", &[(1, "")], &[1, 2], true),
            ("", &[(1, "conditions: {ready: false}")], &[1], true),
            ("", &[(1, draining)], &[1], false),
            ("", &[(1, draining), (2, "")], &[2], false),
            ("", &[(1, hinted), (2, hinted)], &[1], false),
            ("", &[(1, hinted), (2, hinted)], &[], true),
            (local, &[(1, "nodeName: here"), (2, "nodeName: there")], &[1], false),
            (local, &[(1, "nodeName: here")], &[], true),
        ] {
            let (service, mut history) = (service(spec, endpoints), ProxyHistory::default());
            let counts =
                [0, 14, 15].map(|second| round(&mut history, second, &service, programmed));
            assert_eq!(
                counts,
                [0, 0, usize::from(is_stale)],
                "{spec} {endpoints:?} {programmed:?}"
            );
        }
    }

    #[test]
    fn a_proxy_that_is_always_one_change_behind_is_not_stale() {
        let mut history = ProxyHistory::default();
        for step in 1..40 {
            assert_eq!(
                round(&mut history, step.into(), &service("", &[(step + 1, "")]), &[step]),
                0
            );
        }
    }
}
