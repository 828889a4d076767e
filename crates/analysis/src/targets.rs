//! Changes to the traced services and pods.
//!
//! A service is traced if it is a target, or if a traced flow has called it. Each source of names is only held
//! against what it said itself, since the sources learn of a change at different times.

use std::net::{IpAddr, SocketAddr};

use tracer_model::{
    cluster::{ClusterFact, ObjectName, Origin, Pod, Service, Target},
    facts::Facts,
    net::Endpoint,
    record::{Fact, VirtualService},
    time::Time,
};

use crate::{
    backends::Backends,
    output::{Changed, TargetChange},
};

pub(crate) struct TracedTargets<'a> {
    pub targets: &'a [Target],
    /// None for a watch, which follows some calls to every service.
    pub called: Option<&'a Backends>,
    /// As they are before the fact in hand.
    pub facts: &'a Facts,
}

impl TracedTargets<'_> {
    pub(crate) fn change(&self, time: Time, fact: &Fact) -> Option<TargetChange> {
        let (subject, mut before, mut after) = match fact {
            Fact::Cluster(ClusterFact::Service(new)) => {
                let old = self.service(&new.name, new.origin)?;
                (Changed::Service(new.name.clone()), ready_endpoints(old), ready_endpoints(new))
            }
            Fact::Cluster(ClusterFact::ServiceGone(name, origin)) => {
                let old = self.service(name, *origin)?;
                (Changed::Service(name.clone()), ready_endpoints(old), Vec::new())
            }
            Fact::Cluster(ClusterFact::Pod(new)) => {
                let before = self.pod(&new.name, new.origin)?;
                (Changed::Pod(new.name.clone()), before, addresses(new))
            }
            Fact::Cluster(ClusterFact::PodGone(name, origin)) => {
                (Changed::Pod(name.clone()), self.pod(name, *origin)?, Vec::new())
            }
            Fact::VirtualService(new) => {
                let old = self.virtual_service(new.address)?;
                (Changed::VirtualService(new.address), servers(old), servers(new))
            }
            &Fact::VirtualServiceGone(at) => {
                (Changed::VirtualService(at), servers(self.virtual_service(at)?), Vec::new())
            }
            _ => return None,
        };
        for list in [&mut before, &mut after] {
            list.sort();
            list.dedup();
        }
        if before == after { None } else { Some(TargetChange { time, subject, before, after }) }
    }

    /// A traced IPVS service that has no name.
    fn virtual_service(&self, address: Endpoint) -> Option<&VirtualService> {
        let old = self.facts.virtual_service(address)?;
        let is_traced = self.has_address(address.address) || self.has_called(|at| at == address);
        Some(old).filter(|_| is_traced && self.facts.service_at(address).is_none())
    }

    /// What this source has said of a traced service, if no source of more authority knows it.
    fn service(&self, name: &ObjectName, origin: Origin) -> Option<&Service> {
        let versions = self.facts.cluster.service_versions(name).iter();
        let old = versions.max_by_key(|it| it.origin).filter(|it| it.origin == origin)?;
        let is_called = |at| matches!(self.facts.service_at(at), Some(it) if it.name == *name);
        let is_traced = self.has_name(name, false)
            || old.addresses.iter().any(|&address| self.has_address(address))
            || self.has_called(is_called);
        Some(old).filter(|_| is_traced)
    }

    /// The addresses that this source has given a traced pod. One that was gone has none.
    fn pod(&self, name: &ObjectName, origin: Origin) -> Option<Vec<SocketAddr>> {
        let versions = self.facts.cluster.pod_versions(name).iter();
        let Some(old) = versions.max_by_key(|it| it.origin) else {
            return Some(Vec::new()).filter(|_| self.has_name(name, true));
        };
        let is_traced = self.has_name(name, true)
            || old.addresses.iter().any(|&address| self.has_address(address));
        Some(addresses(old)).filter(|_| is_traced && old.origin == origin)
    }

    fn has_name(&self, name: &ObjectName, is_pod: bool) -> bool {
        let of_kind = self.targets.iter().filter(|it| matches!(it, Target::Pod(_)) == is_pod);
        of_kind.filter_map(Target::query).any(|query| {
            query.name == name.name
                && !matches!(&query.namespace, Some(it) if *it != name.namespace)
        })
    }

    fn has_address(&self, address: IpAddr) -> bool {
        self.targets.iter().any(|target| matches!(target, Target::Address(it, _) if *it == address))
    }

    fn has_called(&self, test: impl Fn(Endpoint) -> bool) -> bool {
        matches!(self.called, Some(backends) if backends.has_called(test))
    }
}

fn ready_endpoints(service: &Service) -> Vec<SocketAddr> {
    let mut ready = Vec::new();
    for endpoint in service.endpoints.iter().filter(|endpoint| endpoint.ready) {
        ready.extend(endpoint.ports.iter().map(|it| SocketAddr::new(endpoint.address, it.port)));
        if endpoint.ports.is_empty() {
            ready.push(SocketAddr::new(endpoint.address, 0));
        }
    }
    ready
}

fn addresses(pod: &Pod) -> Vec<SocketAddr> {
    pod.addresses.iter().map(|&address| SocketAddr::new(address, 0)).collect()
}

fn servers(service: &VirtualService) -> Vec<SocketAddr> {
    service.servers.iter().filter(|it| it.weight > 0).map(|it| it.address.socket()).collect()
}
