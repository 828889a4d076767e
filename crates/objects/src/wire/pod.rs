//! Pods.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::de::IgnoredAny;
use tracer_model::{
    cluster::{
        Container, ContainerExit, Controller, DnsPolicy, EndpointPort, Origin, Pod, PodCondition,
        PodDetail,
    },
    net::Proto,
};

use super::{IpEntry, Metadata, Object, Protocol, addresses, time};

/// In the order in which a pod meets them. A readiness gate's condition comes before `Ready`.
const CONDITIONS: [&str; 3] = ["PodScheduled", "Initialized", "ContainersReady"];

structs! {
    ApiPod { metadata: Metadata, spec: PodSpec, status: PodStatus }
    PodSpec {
        node_name: Option<String>,
        host_network: bool,
        dns_policy: DnsPolicy,
        containers: Vec<ContainerSpec>,
        init_containers: Vec<ContainerSpec>,
        readiness_gates: Vec<ReadinessGate>
    }
    ReadinessGate { condition_type: String }
    ContainerSpec {
        name: String,
        ports: Vec<ContainerPort>,
        readiness_probe: Option<IgnoredAny>,
        lifecycle: Lifecycle,
        restart_policy: String
    }
    Lifecycle { pre_stop: Option<IgnoredAny> }
    ContainerPort { name: Option<String>, protocol: Protocol, container_port: u16 }

    PodStatus {
        phase: String,
        #[serde(rename = "podIP")] pod_ip: String,
        #[serde(rename = "podIPs")] pod_ips: Vec<IpEntry>,
        conditions: Vec<Condition>,
        container_statuses: Vec<ContainerStatus>,
        init_container_statuses: Vec<ContainerStatus>
    }
    Condition { r#type: String, status: String, reason: Option<String>, message: Option<String> }
    ContainerStatus {
        name: String,
        ready: bool,
        restart_count: u32,
        state: ContainerState,
        last_state: ContainerState
    }
    ContainerState {
        waiting: Option<StateDetail>,
        running: Option<StateDetail>,
        terminated: Option<StateDetail>
    }
    StateDetail {
        reason: String,
        exit_code: i32,
        started_at: Option<Timestamp>,
        finished_at: Option<Timestamp>
    }
}

impl From<ApiPod> for Pod {
    fn from(pod: ApiPod) -> Self {
        let (name, detail) = (pod.name(), pod.detail());
        let ApiPod { metadata, spec, status } = pod;
        // A finished pod keeps its address in its status while the next pod uses it.
        let all = status.pod_ips.iter().map(|it| &it.ip).chain([&status.pod_ip]);
        Self {
            addresses: addresses(all.filter(|_| !detail.has_finished)),
            node: spec.node_name,
            host_network: spec.host_network,
            ready: Some(status.is_true("Ready")),
            labels: Some(metadata.labels),
            detail: Some(Arc::new(detail)),
            ..Self::new(name, Origin::Api)
        }
    }
}

impl ApiPod {
    fn detail(&self) -> PodDetail {
        let Self { metadata, spec, status } = self;
        let sidecars = spec.init_containers.iter().filter(|it| it.restart_policy == "Always");
        let statuses = || status.container_statuses.iter().chain(&status.init_container_statuses);
        let container =
            |spec: &ContainerSpec| container(spec, statuses().find(|it| it.name == spec.name));
        // `deletionTimestamp` is when the grace period ends.
        let grace = Duration::from_secs(metadata.deletion_grace_period_seconds);
        PodDetail {
            controller: controller(metadata),
            containers: spec.containers.iter().chain(sidecars).map(container).collect(),
            dns_policy: spec.dns_policy,
            failing: self.failing_condition(),
            terminating: metadata.deletion_timestamp.map(|end| time(end) - grace),
            has_finished: matches!(&*status.phase, "Succeeded" | "Failed"),
        }
    }

    fn failing_condition(&self) -> Option<PodCondition> {
        let Self { spec, status, .. } = self;
        let false_one = |kind: &str| {
            status.conditions.iter().find(|it| it.r#type == kind && it.status != "True").map(|it| {
                let Condition { r#type, reason, message, .. } = it.clone();
                PodCondition { kind: r#type, reason, message }
            })
        };
        // A gate whose condition nobody has set counts as false.
        let gate = || {
            let mut gates = spec.readiness_gates.iter().map(|it| &it.condition_type);
            let kind = gates.find(|it| !status.is_true(it))?;
            let unset = PodCondition { kind: kind.clone(), reason: None, message: None };
            Some(false_one(kind).unwrap_or(unset))
        };
        if status.is_true("Ready") || status.conditions.is_empty() {
            return None;
        }
        CONDITIONS.into_iter().find_map(false_one).or_else(gate).or_else(|| false_one("Ready"))
    }
}

impl PodStatus {
    fn is_true(&self, kind: &str) -> bool {
        self.conditions.iter().any(|it| it.r#type == kind && it.status == "True")
    }
}

/// A Deployment calls each of its ReplicaSets by its own name and the pods' `pod-template-hash`.
fn controller(metadata: &Metadata) -> Option<Controller> {
    let owner = metadata.owner_references.iter().find(|it| it.controller)?;
    let hash = metadata.labels.get("pod-template-hash").filter(|_| owner.kind == "ReplicaSet");
    Some(match hash.and_then(|hash| owner.name.strip_suffix(hash)?.strip_suffix('-')) {
        Some(name) => Controller { kind: "Deployment".to_owned(), name: name.to_owned() },
        None => Controller { kind: owner.kind.clone(), name: owner.name.clone() },
    })
}

fn container(spec: &ContainerSpec, status: Option<&ContainerStatus>) -> Container {
    let ContainerStatus { ready, restart_count, state, last_state, .. } =
        status.cloned().unwrap_or_default();
    let port = |it: &ContainerPort| EndpointPort {
        name: it.name.clone(),
        proto: Proto::from(it.protocol).0,
        port: it.container_port,
    };
    let exit = |it: StateDetail| {
        Some(ContainerExit { time: time(it.finished_at?), reason: it.reason, status: it.exit_code })
    };
    Container {
        name: spec.name.clone(),
        ports: spec.ports.iter().map(port).collect(),
        has_readiness_probe: spec.readiness_probe.is_some(),
        has_pre_stop: spec.lifecycle.pre_stop.is_some(),
        is_ready: ready,
        restarts: restart_count,
        started: state.running.and_then(|it| it.started_at).map(time),
        waiting: state.waiting.map(|it| it.reason),
        last_exit: state.terminated.or(last_state.terminated).and_then(exit),
    }
}
