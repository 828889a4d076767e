//! What only the API server or a manifest says of a pod or a service. All text here is untrusted and unescaped.

use std::{collections::BTreeMap, fmt};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{EndpointPort, Pod};
use crate::time::Time;

pub type Labels = BTreeMap<String, String>;

/// Its times are by the clocks of the kubelet and the API server, to the second.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodDetail {
    pub controller: Option<Controller>,
    /// Sidecars that are written as init containers are among them.
    pub containers: Vec<Container>,
    pub dns_policy: DnsPolicy,
    /// The condition that keeps it from being ready.
    pub failing: Option<PodCondition>,
    /// When its deletion began.
    pub terminating: Option<Time>,
    /// Its phase is `Succeeded` or `Failed`.
    pub has_finished: bool,
}

impl PodDetail {
    pub fn ports(&self) -> impl Iterator<Item = &EndpointPort> {
        self.containers.iter().flat_map(|container| &container.ports)
    }

    /// The container that declares a port, or else the only one.
    pub fn container_for(&self, port: u16) -> Option<&Container> {
        let declares = |it: &&Container| it.ports.iter().any(|own| own.port == port);
        let only = self.containers.first().filter(|_| self.containers.len() == 1);
        self.containers.iter().find(declares).or(only)
    }
}

/// The workload that makes a pod. For a Deployment's ReplicaSet, it is the Deployment.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Controller {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Container {
    pub name: String,
    pub ports: Vec<EndpointPort>,
    pub has_readiness_probe: bool,
    pub has_pre_stop: bool,
    pub is_ready: bool,
    pub restarts: u32,
    /// Since when it runs, if it does.
    pub started: Option<Time>,
    /// Why it does not run, such as `CrashLoopBackOff`.
    pub waiting: Option<String>,
    pub last_exit: Option<ContainerExit>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerExit {
    /// Such as `Error`, or [`Self::OOM_KILLED`].
    pub reason: String,
    pub status: i32,
    pub time: Time,
}

impl ContainerExit {
    pub const OOM_KILLED: &str = "OOMKilled";
}

/// One of `status.conditions` that is not `True`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodCondition {
    pub kind: String,
    pub reason: Option<String>,
    pub message: Option<String>,
}

impl fmt::Display for PodCondition {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} is False", self.kind)?;
        self.reason.iter().try_for_each(|reason| write!(out, " ({reason})"))?;
        self.message.iter().try_for_each(|message| write!(out, ": {message}"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum DnsPolicy {
    #[default]
    ClusterFirst,
    ClusterFirstWithHostNet,
    /// The node's own `resolv.conf`.
    Default,
    /// Only the pod's `dnsConfig`.
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceDetail {
    /// With none, something other than Kubernetes writes its endpoints.
    pub selector: Labels,
    /// `loadBalancerSourceRanges`, and the load balancer's addresses that they apply to.
    pub source_ranges: Vec<IpNet>,
    pub balancer_addresses: Vec<std::net::IpAddr>,
    /// Its type, or an external IP, lets machines outside the cluster call it.
    pub is_exposed: bool,
    /// It is an ExternalName service, and so only a DNS alias.
    pub is_alias: bool,
    /// Its label `service.kubernetes.io/service-proxy-name` tells kube-proxy to leave it alone.
    pub has_own_proxy: bool,
    /// Its EndpointSlices were read, so that a lack of endpoints is a fact.
    pub has_slices: bool,
    /// Its endpoints have topology hints, so a proxy may use only some of them.
    pub has_hints: bool,
    /// The latest write to it or to one of its EndpointSlices, by the API server's clock.
    pub changed: Option<Time>,
    /// Pods are listed only while a port of it has no ready endpoint.
    pub selected: Option<Box<SelectedPods>>,
}

/// What a service's selector finds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SelectedPods {
    /// The first few.
    pub matching: Vec<Pod>,
    /// If none matches: the pod that comes nearest. It may be one of another namespace that has all the labels.
    pub nearest: Option<Pod>,
}
