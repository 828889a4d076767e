//! What Kubernetes' objects add to a finding. A [`Cause`](super::Cause) says what happened to a packet, and these say which
//! object, or which difference between the objects and the node, made it happen.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;

use super::{Cause, Code, Denial, LabelMiss, PolicyCall, PolicyEnd, Severity};
use crate::{
    cluster::{
        Container, Controller, DnsPolicy, EndpointPort, Labels, ObjectName, Pod, PolicyDirection,
        PolicyName, ServicePort,
    },
    named::NamedEndpoint,
    net::{Endpoint, Proto},
    record::{CpuThrottling, StaleServices},
    time::Time,
};

#[derive(Clone, Debug, PartialEq)]
pub enum ObjectFault {
    PolicyDenies(Box<Denial>),
    /// The CNI's own rules drop a call that the policies allow.
    DropsAllowed(PolicyCall),
    /// The dataplane passes a call that they deny.
    PassesDenied(Box<Denial>),
    Service(ObjectName, ServiceFault),
    /// With the pods of the program that writes the table, on this node.
    StaleServices {
        stale: StaleServices,
        agents: Vec<Pod>,
        now: Time,
    },
    StalePeers {
        peers: Vec<StalePeer>,
        agents: Vec<Pod>,
        now: Time,
    },
    /// The client asks a nameserver that does not answer, and is not the cluster's.
    Nameserver(ForeignNameserver),
    NameNotFound(MissingName),
    Lifecycle(Lifecycle),
    /// A container of the pod that was called has exited at about that moment.
    ContainerExited {
        pod: ObjectName,
        container: Container,
    },
    Throttled(CpuThrottling),
}

impl ObjectFault {
    /// The code that takes the place of its finding's cause's.
    pub fn code(&self, of_cause: Code) -> Code {
        match self {
            Self::PolicyDenies(_) if of_cause == Code::ProgramDrop => of_cause,
            Self::PolicyDenies(_) => Code::RuleDrop,
            Self::DropsAllowed(_) | Self::PassesDenied(_) => Code::PolicyMismatch,
            Self::StaleServices { .. } => Code::StaleProxyRules,
            Self::StalePeers { .. } => Code::StaleNodeRoutes,
            Self::Lifecycle(_) => Code::EndpointLifecycle,
            Self::Service(..)
            | Self::Nameserver(_)
            | Self::NameNotFound(_)
            | Self::ContainerExited { .. }
            | Self::Throttled(_) => of_cause,
        }
    }

    /// `None` for one that only adds to its finding.
    pub fn subject(&self) -> Option<ObjectSubject> {
        let policies = |denial: &Denial| {
            Vec::from_iter(
                denial.directions.iter().map(|it| (it.direction, it.by.policies().to_vec())),
            )
        };
        Some(match self {
            Self::PolicyDenies(denial) => {
                ObjectSubject::Denied(policies(denial), denial.call.kind.clone())
            }
            Self::DropsAllowed(call) => ObjectSubject::Dropped(call.kind.clone()),
            Self::PassesDenied(denial) => ObjectSubject::Passed(policies(denial)),
            Self::StaleServices { .. } => ObjectSubject::Services,
            Self::StalePeers { .. } => ObjectSubject::Peers,
            Self::Nameserver(it) => ObjectSubject::Nameserver(it.nameserver),
            Self::Lifecycle(it) => ObjectSubject::Lifecycle(it.phase, it.service.at.address),
            Self::Service(_, ServiceFault::Protocol { called, .. }) => {
                ObjectSubject::Protocol(*called)
            }
            Self::Service(..)
            | Self::NameNotFound(_)
            | Self::ContainerExited { .. }
            | Self::Throttled(_) => return None,
        })
    }

    /// Whether it is `old` over again, with something that was not known then.
    pub fn adds_to(&self, old: &Self) -> bool {
        match (self, old) {
            (Self::Lifecycle(new), Self::Lifecycle(old)) => {
                new.phase == old.phase
                    && ((new.gap.is_some() && old.gap.is_none())
                        || (new.workload.is_some() && old.workload.is_none()))
            }
            (Self::NameNotFound(new), Self::NameNotFound(old)) => {
                (new.nearest.is_some() && old.nearest.is_none())
                    || (new.client.is_some() && old.client.is_none())
            }
            (Self::Nameserver(new), Self::Nameserver(old)) => {
                new.client.is_some() && old.client.is_none()
            }
            (Self::StaleServices { agents: new, .. }, Self::StaleServices { agents: old, .. })
            | (Self::StalePeers { agents: new, .. }, Self::StalePeers { agents: old, .. }) => {
                new.len() > old.len()
            }
            _ => false,
        }
    }

    /// For a difference between the node and the objects, when the oldest part of it began.
    pub fn since(&self) -> Option<Time> {
        match self {
            Self::StaleServices { stale, .. } => stale.entries.iter().map(|it| it.since).min(),
            Self::StalePeers { peers, .. } => peers.iter().map(|it| it.since).min(),
            _ => None,
        }
    }

    /// The severity of a failed lookup. Programs probe for names that need not exist, so only one that is meant for a service is
    /// surely an error.
    pub fn severity(&self, cause: &Cause) -> Option<Severity> {
        let (Self::NameNotFound(missing), Cause::NameNotFound(lookup)) = (self, cause) else {
            return None;
        };
        let labels: Vec<_> = lookup.name.split('.').collect();
        let is_probe = labels[0].starts_with('_')
            || PROBED_HOSTS.contains(&labels[0])
            || labels.last().is_some_and(|it| PROBED_DOMAINS.contains(it));
        // One query alone may be a search path's first, from a resolver that went on elsewhere.
        let is_lone = lookup.search.is_empty() && labels.len() > 1;
        Some(match &missing.nearest {
            Some(it)
                if !is_lone || it.likeness != NameLikeness::Exact || missing.bypassed.is_some() =>
            {
                Severity::Error
            }
            _ if is_probe || is_lone => Severity::Info,
            _ => Severity::Warning,
        })
    }
}

/// Programs look these up to learn where they run: for a proxy, a cloud's metadata server, or a resolver that forges answers.
const PROBED_HOSTS: [&str; 6] =
    ["wpad", "isatap", "metadata", "instance-data", "localhost", "host"];
const PROBED_DOMAINS: [&str; 2] = ["invalid", "arpa"];

/// Faults with the same subject are one finding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ObjectSubject {
    Denied(Vec<(PolicyDirection, Vec<PolicyName>)>, CallKind),
    Dropped(CallKind),
    Passed(Vec<(PolicyDirection, Vec<PolicyName>)>),
    Services,
    Peers,
    Nameserver(IpAddr),
    Protocol(Endpoint),
    /// With the service's address.
    Lifecycle(LifecyclePhase, IpAddr),
}

/// What the calls between the replicas of two workloads have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallKind {
    /// A pod that has a controller goes by that one's name, and a client outside the cluster has none.
    pub ends: [Option<PolicyEnd>; 2],
    pub proto: Proto,
    pub port: u16,
}

/// Why a service does not serve a call, by the field that decides.
#[derive(Clone, Debug, PartialEq)]
pub enum ServiceFault {
    SelectorMatchesNothing {
        selector: Labels,
        nearest: Option<NearestPod>,
    },
    /// No container of the pod has a port of the `targetPort`'s name and the port's protocol. With those that they have.
    TargetPortName {
        port: ServicePort,
        pod: ObjectName,
        declared: Vec<EndpointPort>,
    },
    /// The pod declares other ports than the `targetPort`'s number, or that one for another protocol. It may listen all the same.
    TargetPortNumber {
        port: ServicePort,
        pod: ObjectName,
        declared: Vec<EndpointPort>,
    },
    /// The service has the port that was called only for this protocol.
    Protocol {
        called: Endpoint,
        declared: Proto,
    },
    /// The pods that it selects, of which none is ready.
    NotReady(Vec<Pod>),
    /// It is headless, so nothing translates the port that was called to its `targetPort`.
    Headless(ServicePort),
    /// A machine outside calls it, and it has only a cluster IP.
    NotExposed,
    /// Its workload has `replicas: 0`.
    NoReplicas(Controller),
    SourceRanges {
        ranges: Vec<IpNet>,
        source: IpAddr,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct NearestPod {
    pub name: ObjectName,
    /// There are none for a pod in another namespace.
    pub misses: Vec<LabelMiss>,
}

/// Another node, for whose pods this one has no route or a wrong one.
#[derive(Clone, Debug, PartialEq)]
pub struct StalePeer {
    pub node: String,
    pub pod_cidr: IpNet,
    pub addresses: Vec<IpAddr>,
    pub difference: PeerDifference,
    pub since: Time,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerDifference {
    NoRoute,
    /// The route leads into this VXLAN device, which has no neighbour or FDB entry for its next hop.
    NoFdbEntry(String),
    /// The FDB entry of this device, or else the route's gateway, has an address that is not the node's.
    OtherAddress {
        address: IpAddr,
        tunnel: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct ForeignNameserver {
    pub nameserver: IpAddr,
    pub cluster_dns: NamedEndpoint,
    pub client: Option<DnsClient>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DnsClient {
    pub pod: ObjectName,
    pub policy: DnsPolicy,
}

/// What the objects add to a lookup that found nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct MissingName {
    pub nearest: Option<NearestService>,
    pub client: Option<DnsClient>,
    /// The cluster's DNS service, if another server was asked.
    pub bypassed: Option<NamedEndpoint>,
    /// The lookup came from the node's own network namespace.
    pub is_from_node: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NearestService {
    pub name: ObjectName,
    pub likeness: NameLikeness,
}

/// The better match goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameLikeness {
    /// The name is the service's own, and still was not found.
    Exact,
    OtherNamespace,
    /// It differs by this many letters, and is in the namespace that was tried or not.
    Misspelt {
        edits: usize,
        is_elsewhere: bool,
    },
}

/// Calls to a service reach pods that have stopped serving, or have not begun.
#[derive(Clone, Debug, PartialEq)]
pub struct Lifecycle {
    pub phase: LifecyclePhase,
    /// The service, by its name if it has one here.
    pub service: NamedEndpoint,
    pub workload: Option<(String, Controller)>,
    pub backend: NamedEndpoint,
    /// From the first failure until the endpoint left, or from its joining until its first answer. `None` while that goes on.
    pub gap: Option<Duration>,
    /// Whether its container has the `preStop` hook or the readiness probe that the phase calls for.
    pub has_safeguard: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LifecyclePhase {
    Starting,
    Stopping,
}
