//! What must work on any node, and the calls that stand for each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Serialize;
use tracer_datapath::{Call, NetnsId};
use tracer_model::{
    net::{Endpoint, Proto},
    packet::Dns,
};

use super::{
    peers::{Peer, incoming},
    pods::LocalPod,
    proof::Untested,
};
use crate::{nodes::KnownNodes, services::Frontend};

/// From the ranges for documentation, so that no route or rule is meant for them.
const OUTSIDE: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(203, 0, 113, 1), Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));
const HTTPS: u16 = 443;
/// If a network policy stops one pod's call, up to this many pods are tried.
const SAMPLE_PODS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::EnumIter)]
#[serde(rename_all = "kebab-case")]
pub enum Requirement {
    PodToPod,
    /// To a service whose backend is another pod on the node.
    PodToService,
    PodToItself,
    PodToDns,
    PodToApi,
    PodToPeers,
    PeersToPod,
    PodToOutside,
    NodeToPod,
    NodeToService,
}

/// The ends of a node's calls in one family.
pub(super) struct Ends<'a> {
    pub nodes: &'a KnownNodes,
    pub ipv6: bool,
    pub pods: &'a [LocalPod],
    pub peers: &'a [Peer],
    pub frontends: &'a [&'a Frontend<'a>],
    /// The node translates no service at all, which is one concern by itself.
    pub is_bare: bool,
}

/// Calls of which any one shows the same. The later ones are for when a policy stops the first.
pub(super) type Alternatives = Vec<Call>;

impl Ends<'_> {
    pub(super) fn calls(&self, requirement: Requirement) -> Result<Vec<Alternatives>, Untested> {
        use Requirement::*;
        let (root, pods) = (NetnsId::of_node(0), self.pods);
        let next = |position: usize| pods[(position + 1) % pods.len()];
        let needs_service =
            matches!(requirement, PodToService | PodToItself | PodToDns | PodToApi | NodeToService);
        let calls: Vec<_> = match requirement {
            _ if needs_service && self.is_bare => return Err(Untested::NoServiceRules),
            PodToPod | PodToService if pods.len() < 2 => return Err(Untested::TooFewPods),
            PodToItself | PeersToPod | NodeToPod if pods.is_empty() => {
                return Err(Untested::TooFewPods);
            }
            PodToPeers | PeersToPod if self.peers.is_empty() => return Err(Untested::NoPeer),
            PodToPod => pods
                .iter()
                .enumerate()
                .map(|(at, pod)| vec![self.to_any_port(pod.ns, next(at).at)])
                .collect(),
            NodeToPod => pods.iter().map(|pod| vec![self.to_any_port(root, pod.at)]).collect(),
            PodToService => {
                let service = self.any_service()?;
                // kube-proxy masquerades a backend's own call, which would hide what happens to the others'.
                let is_backend =
                    |pod: &LocalPod| service.backends.iter().any(|it| it.address == pod.at.address);
                let mut clients: Vec<_> = pods.iter().enumerate().collect();
                clients.sort_by_key(|(_, pod)| is_backend(pod));
                let call = |(at, pod): (usize, &LocalPod)| {
                    let mut call = self.to_any_port(pod.ns, service.at);
                    call.intent.stand_in =
                        Some(Endpoint { proto: service.at.proto, ..next(at).at });
                    call
                };
                vec![clients.into_iter().take(SAMPLE_PODS).map(call).collect()]
            }
            PodToItself => pods.iter().filter_map(|pod| Some(vec![self.hairpin(pod)?])).collect(),
            PodToDns => vec![self.by_sample(|ns| self.dns().map(|to| self.nodes.call_in(ns, to)))?],
            PodToApi => vec![self.by_sample(|ns| self.api().map(|to| self.nodes.call_in(ns, to)))?],
            PodToOutside => {
                let address = if self.ipv6 { IpAddr::from(OUTSIDE.1) } else { OUTSIDE.0.into() };
                vec![self.by_sample(|ns| {
                    Ok(self.nodes.call_in(ns, Endpoint::new(address, HTTPS, Proto::TCP)))
                })?]
            }
            PodToPeers => self
                .peers
                .iter()
                .map(|peer| self.by_sample(|ns| Ok(self.to_peer(ns, peer))))
                .collect::<Result<_, _>>()?,
            PeersToPod => self.peers.iter().filter_map(|peer| self.by_peer(peer)).collect(),
            NodeToService => {
                vec![vec![self.to_any_port(
                    root,
                    self.api().or_else(|_| self.any_service().map(|it| it.at))?,
                )]]
            }
        };
        match requirement {
            PodToItself if calls.is_empty() => Err(Untested::NoLocalBackend),
            _ if calls.is_empty() => Err(Untested::OpaquePath),
            _ => Ok(calls),
        }
    }

    fn to_any_port(&self, from: NetnsId, to: Endpoint) -> Call {
        let mut call = self.nodes.call_in(from, to);
        call.intent.assumes_listener = true;
        call
    }

    /// From each of the first few pods or, if it has none, from the node.
    fn by_sample(
        &self,
        call: impl Fn(NetnsId) -> Result<Call, Untested>,
    ) -> Result<Alternatives, Untested> {
        let pods = self.pods.iter().take(SAMPLE_PODS).map(|pod| pod.ns);
        pods.chain(self.pods.is_empty().then_some(NetnsId::of_node(0))).map(call).collect()
    }

    fn to_peer(&self, from: NetnsId, peer: &Peer) -> Call {
        let mut call = self.nodes.call_in(from, Endpoint::new(peer.pod, HTTPS, Proto::TCP));
        call.intent.pod_networks.push(peer.network);
        call
    }

    fn by_peer(&self, peer: &Peer) -> Option<Alternatives> {
        let origin = incoming(self.nodes, peer.pod)?;
        let call = |pod: &LocalPod| {
            let mut call = self.nodes.call(0, origin, Some(peer.pod), pod.at);
            call.intent.assumes_listener = true;
            call
        };
        Some(self.pods.iter().take(SAMPLE_PODS).map(call).collect())
    }

    fn hairpin(&self, pod: &LocalPod) -> Option<Call> {
        let own = |service: &&Frontend| {
            Some((service.at, *service.backends.iter().find(|it| it.address == pod.at.address)?))
        };
        let (service, backend) = self.frontends.iter().find_map(own)?;
        Some(Call { backend: Some(backend), ..self.to_any_port(pod.ns, service) })
    }

    /// One with few backends is quick to simulate.
    fn any_service(&self) -> Result<&Frontend<'_>, Untested> {
        let facts = self.nodes.facts(0);
        let is_for_all = |it: &&&Frontend| {
            !it.backends.is_empty() && facts.service_at(it.at).is_none_or(|it| !it.internal_local)
        };
        let usable = self.frontends.iter().filter(is_for_all);
        usable
            .min_by_key(|it| (it.backends.len(), it.at.proto != Proto::TCP))
            .copied()
            .ok_or(Untested::NoService)
    }

    /// Kubernetes gives the cluster's DNS the tenth address of the services' range, so it is usually the lowest on its port.
    fn dns(&self) -> Result<Endpoint, Untested> {
        let on_port =
            self.frontends.iter().filter(|it| (it.at.port, it.at.proto) == (Dns::PORT, Proto::UDP));
        let is_systems = |it: &Frontend| {
            it.name.is_some_and(|it| ["kube-system", "openshift-dns"].contains(&&*it.namespace))
        };
        served(on_port.min_by_key(|it| (!is_systems(it), it.at)).copied())
    }

    /// It has the first address of that range, by which it is known in IPVS mode.
    fn api(&self) -> Result<Endpoint, Untested> {
        let is_named = |it: &&&Frontend| {
            it.name.is_some_and(|it| (&*it.namespace, &*it.name) == ("default", "kubernetes"))
        };
        let is_first_host = |at: Endpoint| match at.address {
            IpAddr::V4(address) => address.octets()[3] == 1,
            IpAddr::V6(address) => address.segments()[7] == 1,
        };
        let unnamed = || {
            self.frontends
                .iter()
                .find(|it| it.name.is_none() && it.at.port == HTTPS && is_first_host(it.at))
        };
        served(self.frontends.iter().find(is_named).or_else(unnamed).copied())
    }
}

fn served(service: Option<&Frontend>) -> Result<Endpoint, Untested> {
    let service = service.ok_or(Untested::NoService)?;
    if service.backends.is_empty() { Err(Untested::NoEndpoints) } else { Ok(service.at) }
}
