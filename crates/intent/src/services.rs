//! Why a service has no endpoint for a call, by the field that decides.

use std::net::IpAddr;

use tracer_model::{
    cluster::{
        Directory, LabelSelector, Labels, ObjectName, Pod, PortRef, SelectedPods, Service,
        ServicePort,
    },
    finding::{LabelMiss, NearestPod, ServiceFault},
    net::{Endpoint, Proto},
};

/// So many of a service's pods are kept to show why none is an endpoint.
const SHOWN_PODS: usize = 4;

pub(crate) fn label_misses(selector: &LabelSelector, labels: &Labels) -> Vec<LabelMiss> {
    let missed = selector.0.iter().filter(|it| !it.is_met_by(labels));
    missed.map(|it| LabelMiss::new(it, labels)).collect()
}

/// Keeps what a selector finds among the pods that it is shown, of any namespace.
pub struct PodSearch<'a> {
    service: &'a ObjectName,
    selector: LabelSelector,
    found: SelectedPods,
    /// Of the nearest pod so far.
    distance: f64,
}

impl<'a> PodSearch<'a> {
    /// `None` for a service with no selector.
    pub fn new(service: &'a Service) -> Option<Self> {
        let selector = Some(&service.detail.as_ref()?.selector).filter(|it| !it.is_empty())?;
        let (selector, found) = (LabelSelector::of(selector), SelectedPods::default());
        Some(Self { service: &service.name, selector, found, distance: f64::INFINITY })
    }

    pub fn selector(&self) -> &LabelSelector {
        &self.selector
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        pod.name.namespace == self.service.namespace
            && pod.labels.as_ref().is_some_and(|it| self.selector.matches(it))
            && pod.detail.as_ref().is_none_or(|it| !it.has_finished)
    }

    pub fn has_match(&self) -> bool {
        !self.found.matching.is_empty()
    }

    pub fn consider(&mut self, pod: &Pod) {
        if self.selects(pod) {
            self.found.matching.push(pod.clone());
            self.found.matching.sort_by(|one, other| one.name.cmp(&other.name));
            self.found.matching.truncate(SHOWN_PODS);
        } else if let Some(distance) = self.distance(pod) {
            let nearest = self.found.nearest.as_ref().map(|it| &it.name);
            if (distance, Some(&pod.name)) < (self.distance, nearest) {
                (self.distance, self.found.nearest) = (distance, Some(pod.clone()));
            }
        }
    }

    /// `None` for a pod that has too little in common with the service to be the one that was meant.
    fn distance(&self, pod: &Pod) -> Option<f64> {
        const LIKE: f64 = 0.25;
        let labels = pod
            .labels
            .as_ref()
            .filter(|_| pod.detail.as_ref().is_none_or(|it| !it.has_finished))?;
        let misses = label_misses(&self.selector, labels);
        if pod.name.namespace != self.service.namespace {
            // A slip in a label of a pod in the right namespace is likelier.
            return misses.is_empty().then_some(1.0 + LIKE);
        }
        let has_like_label = |miss: &LabelMiss| {
            let is_part = |(_, own): &(_, String)| {
                miss.wanted
                    .values
                    .iter()
                    .any(|it| !own.is_empty() && (it.contains(own) || own.contains(it)))
            };
            miss.distance() <= LIKE || miss.found.as_ref().is_some_and(is_part)
        };
        let has_like_name = pod.name.name.starts_with(&self.service.name);
        let is_related = misses.len() < self.selector.0.len()
            || has_like_name
            || misses.iter().any(has_like_label);
        let distance = misses.iter().map(|it| 1.0 + it.distance()).sum::<f64>();
        is_related.then_some(distance - if has_like_name { LIKE } else { 0.0 })
    }

    pub fn finish(mut self) -> SelectedPods {
        self.found.nearest.take_if(|_| !self.found.matching.is_empty());
        self.found
    }
}

/// Whether a port of it has no ready endpoint, going by the API server.
pub fn lacks_endpoints(service: &Service) -> bool {
    let is_served =
        |port| service.endpoints.iter().any(|it| it.ready && it.serving(port).is_some());
    service.detail.as_ref().is_some_and(|it| it.has_slices) && !service.ports.iter().all(is_served)
}

/// Why the pods that a service selects give one of its ports no endpoint. `None` if they would give it one.
pub fn why_empty(
    directory: &Directory,
    service: &Service,
    selected: &SelectedPods,
    port: &ServicePort,
) -> Option<ServiceFault> {
    let selector = &service.detail.as_ref()?.selector;
    if selected.matching.is_empty() {
        let nearest = selected.nearest.as_ref().map(|pod| NearestPod {
            name: pod.name.clone(),
            misses: label_misses(
                &LabelSelector::of(selector),
                pod.labels.as_ref().unwrap_or(selector),
            ),
        });
        return Some(ServiceFault::SelectorMatchesNothing { selector: selector.clone(), nearest });
    }
    // A pod that is watched is more current than the copy from the list.
    let current =
        |pod| directory.pod(&(pod as &Pod).name).filter(|it| it.detail.is_some()).unwrap_or(pod);
    let pods: Vec<&Pod> = selected.matching.iter().map(current).collect();
    let serving: Vec<_> =
        pods.iter().copied().filter(|pod| target_port(port, pod).is_some()).collect();
    if serving.is_empty() {
        let declared = pods[0].detail.as_ref()?.ports().cloned().collect();
        return Some(ServiceFault::TargetPortName {
            port: port.clone(),
            pod: pods[0].name.clone(),
            declared,
        });
    }
    let is_terminating = |pod: &Pod| pod.detail.as_ref().is_some_and(|it| it.terminating.is_some());
    let is_none_ready = serving.iter().all(|pod| pod.ready == Some(false) || is_terminating(pod));
    is_none_ready.then(|| ServiceFault::NotReady(serving.into_iter().cloned().collect()))
}

/// As the EndpointSlice controller's `FindPort`: a name has to match in its protocol too, and a number is taken as it is.
pub fn target_port(port: &ServicePort, pod: &Pod) -> Option<u16> {
    match port.target_port.as_ref()? {
        PortRef::Number(number) => Some(*number),
        PortRef::Name(name) => {
            let mut declared = pod.detail.as_ref()?.ports();
            declared
                .find(|it| (it.name.as_ref(), it.proto) == (Some(name), port.proto))
                .map(|it| it.port)
        }
    }
}

/// The pod declares ports, and the service's `targetPort` is none of them.
pub fn undeclared_port(port: &ServicePort, pod: &Pod) -> Option<ServiceFault> {
    let (number, declared) =
        (target_port(port, pod)?, Vec::from_iter(pod.detail.as_ref()?.ports().cloned()));
    let is_declared = declared.iter().any(|it| (it.port, it.proto) == (number, port.proto));
    (!is_declared && !declared.is_empty()).then(|| ServiceFault::TargetPortNumber {
        port: port.clone(),
        pod: pod.name.clone(),
        declared,
    })
}

/// The service has the port's number, but for another protocol.
pub fn other_protocol(service: &Service, called: Endpoint) -> Option<ServiceFault> {
    let same =
        service.ports.iter().find(|it| it.port == called.port || it.node_port == Some(called.port));
    let declared = Proto(same.filter(|_| service.port_at(called).is_none())?.proto);
    Some(ServiceFault::Protocol { called, declared })
}

/// The ranges apply only to the load balancer's own addresses.
pub fn source_ranges(service: &Service, source: IpAddr, called: Endpoint) -> Option<ServiceFault> {
    let is_balancers = service.detail.as_ref()?.balancer_addresses.contains(&called.address);
    outside_source_ranges(service, source).filter(|_| is_balancers)
}

/// Only the ranges of the caller's family count.
pub fn outside_source_ranges(service: &Service, source: IpAddr) -> Option<ServiceFault> {
    let ranges = service
        .detail
        .as_ref()?
        .source_ranges
        .iter()
        .filter(|it| it.addr().is_ipv6() == source.is_ipv6());
    let ranges: Vec<_> = ranges.copied().collect();
    let is_refused = !ranges.is_empty() && !ranges.iter().any(|it| it.contains(&source));
    is_refused.then_some(ServiceFault::SourceRanges { ranges, source })
}

/// For a call that no endpoint has taken: what the API server's objects say is the reason.
pub fn untranslated(
    directory: &Directory,
    service: &Service,
    called: Endpoint,
) -> Option<ServiceFault> {
    let service = directory.declared_service(&service.name)?;
    let Some(port) = service.port_at(called) else { return other_protocol(service, called) };
    let is_empty = service.backends(port, called.address.is_ipv6()).is_empty();
    why_empty(
        directory,
        service,
        service.detail.as_ref()?.selected.as_ref().filter(|_| is_empty)?,
        port,
    )
}
