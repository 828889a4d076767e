//! When each of the services' backends joined, answered and left, to tell a pod that is starting or stopping from one that
//! is broken.

use std::{net::IpAddr, time::Duration};

use rustc_hash::FxHashSet;
use tracer_model::{
    bounded_map::BoundedMap,
    cluster::{ClusterFact, ContainerExit, Pod, Service},
    facts::Facts,
    finding::{Code, Lifecycle, LifecyclePhase, ObjectFault},
    record::{Fact, VirtualService},
    time::Time,
};

use super::FailureView;

/// The default `terminationGracePeriodSeconds`.
const STOPPING_TIME: Duration = Duration::from_secs(30);
const STARTING_TIME: Duration = Duration::from_secs(60);
/// The kubelet's times are cut to the second, and it sees an exit a moment after the sockets have closed.
const EXIT_SLACK: Duration = Duration::from_secs(2);
/// A fact has the time of the event in hand, which may have waited in the ring buffer for this long.
const LONGEST_LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
struct Backend {
    /// It has no time of joining if it was there when its service was first read.
    joined: Option<Time>,
    first_answer: Option<Time>,
    left: Option<Time>,
}

#[derive(Default)]
pub(super) struct EndpointHistory(BoundedMap<IpAddr, Backend, 4096>);

impl EndpointHistory {
    /// Call it before the fact is applied. Returns whether a backend has joined or left.
    pub(super) fn note_fact(&mut self, time: Time, fact: &Fact, facts: &Facts) -> bool {
        let ready = |it: &Service| {
            FxHashSet::from_iter(it.endpoints.iter().filter(|it| it.ready).map(|it| it.address))
        };
        let servers = |it: &VirtualService| {
            FxHashSet::from_iter(
                it.servers.iter().filter(|it| it.weight > 0).map(|it| it.address.address),
            )
        };
        let sets = match fact {
            Fact::Cluster(ClusterFact::Service(new)) => {
                let old = facts
                    .cluster
                    .service_versions(&new.name)
                    .iter()
                    .find(|it| it.origin == new.origin);
                old.map(|old| (ready(old), ready(new)))
            }
            Fact::VirtualService(new) => {
                facts.virtual_service(new.address).map(|old| (servers(old), servers(new)))
            }
            _ => None,
        };
        let Some((before, after)) = sets else { return false };
        // The API server tells of each change first and the node's rules after it, and those are what calls go by.
        for &address in before.difference(&after) {
            self.0.get_or_insert_mut(address, Backend::default).left = Some(time);
        }
        for &address in after.difference(&before) {
            if self.0.peek(&address).is_none_or(|it| it.joined.is_none() || it.left.is_some()) {
                self.0.insert(address, Backend { joined: Some(time), ..Backend::default() });
            }
        }
        before != after
    }

    /// Returns whether it is the first answer of one that has joined.
    pub(super) fn note_answer(&mut self, address: IpAddr, time: Time) -> bool {
        let backend = self.0.get_or_insert_mut(address, Backend::default);
        let is_first = backend.first_answer.is_none();
        backend.first_answer.get_or_insert(time);
        is_first && backend.joined.is_some()
    }

    fn of(&self, failure: &FailureView) -> Option<Backend> {
        let witness = failure.witness;
        witness
            .has_dnat()
            .then(|| self.0.peek(&witness.backend.at.address).copied().unwrap_or_default())
    }

    pub(super) fn is_in_flux(&self, failure: &FailureView) -> bool {
        let is_refused = matches!(
            failure.cause.code(),
            Code::PortClosed | Code::ConnectionReset | Code::ConnectionClosed
        );
        self.of(failure)
            .is_some_and(|it| is_refused && (it.first_answer.is_some() || it.joined.is_some()))
    }

    pub(super) fn explain(&self, failure: &FailureView, facts: &Facts) -> Option<ObjectFault> {
        let address = failure.witness.backend.at.address;
        let running = facts.cluster.pod_at(address);
        let pod = running.or_else(|| facts.cluster.former_pod_at(address));
        let lifecycle = || {
            let backend = self.of(failure)?;
            let stopping = stopping(backend, failure, running, facts)
                .map(|gap| (LifecyclePhase::Stopping, gap));
            let (phase, gap) = stopping
                .or_else(|| Some((LifecyclePhase::Starting, starting(backend, failure, pod)?)))?;
            let detail = pod.and_then(|it| it.detail.as_deref());
            let container = detail.and_then(|it| it.container_for(failure.witness.backend.at.port));
            Some(ObjectFault::Lifecycle(Lifecycle {
                phase,
                service: failure.witness.service.clone(),
                workload: pod.zip(detail).and_then(|(pod, it)| {
                    Some((pod.name.namespace.clone(), it.controller.clone()?))
                }),
                backend: failure.witness.backend.clone(),
                gap,
                has_safeguard: container.map(|it| {
                    if phase == LifecyclePhase::Stopping {
                        it.has_pre_stop
                    } else {
                        it.has_readiness_probe
                    }
                }),
            }))
        };
        running.and_then(|pod| exit(pod, failure, facts)).or_else(lifecycle)
    }
}

/// The inner value is for how long it failed before it left.
fn stopping(
    backend: Backend,
    failure: &FailureView,
    running: Option<&Pod>,
    facts: &Facts,
) -> Option<Option<Duration>> {
    // A new call that was translated to it shows that it had yet to leave, whatever time a busy tracer has put on that. An old
    // connection that fails after it has left is no fault of the order.
    let is_new_call = failure.witness.transport.tcp_flags().syn();
    let slack = if is_new_call { LONGEST_LAG } else { Duration::ZERO };
    let failed = failure.first_seen;
    let is_in_time = |left: &Time| failed <= *left + slack && left.since(failed) <= STOPPING_TIME;
    let has_served = backend.first_answer.is_some_and(|it| it < failed);
    match running.and_then(|it| it.detail.as_deref()).map(|it| it.terminating) {
        // It has failed a probe, or lost a label, and is not being deleted.
        Some(None) => None,
        Some(Some(deleted)) if facts.clock_offset().to_trace(deleted) > failed + EXIT_SLACK => None,
        Some(Some(_)) if backend.left.is_none() => Some(None),
        None if !has_served => None,
        _ => backend.left.filter(is_in_time).map(|left| Some(left.since(failed))),
    }
}

/// The inner value is from its joining to its first answer. Until that answer, a wrong port would look the same.
fn starting(
    backend: Backend,
    failure: &FailureView,
    pod: Option<&Pod>,
) -> Option<Option<Duration>> {
    let is_refused = failure.cause.code() == Code::PortClosed;
    let joined =
        backend.joined.filter(|it| is_refused && failure.first_seen.since(*it) <= STARTING_TIME)?;
    let port = failure.witness.backend.at.port;
    let container = pod.and_then(|it| it.detail.as_deref()?.container_for(port));
    match backend.first_answer {
        Some(answered) => (answered > failure.first_seen).then(|| Some(answered.since(joined))),
        None => container
            .filter(|it| !it.has_readiness_probe && it.ports.iter().any(|own| own.port == port))
            .map(|_| None),
    }
}

/// The container of the port has exited at about the time of the failure, or before it and has not served since.
fn exit(pod: &Pod, failure: &FailureView, facts: &Facts) -> Option<ObjectFault> {
    let detail = pod.detail.as_deref().filter(|it| it.terminating.is_none())?;
    let [first, last] =
        [failure.first_seen, failure.last_seen].map(|it| facts.clock_offset().to_wall(it));
    let own = detail.container_for(failure.witness.backend.at.port);
    let mut suspects =
        detail.containers.iter().filter(|it| own.is_none_or(|own| own.name == it.name));
    let container = suspects.find(|container| {
        let is_down = container.started.is_none_or(|it| it + EXIT_SLACK >= first);
        matches!(container.last_exit, Some(ContainerExit { time, .. }) if is_down && time <= last + EXIT_SLACK)
    })?;
    Some(ObjectFault::ContainerExited { pod: pod.name.clone(), container: container.clone() })
}
