//! Finds the addresses, port and protocol that TO stands for.

use std::{collections::BTreeMap, net::IpAddr};

use tracer_datapath::NetnsId;
use tracer_model::{
    cluster::{Origin, PortRef, Selector, Service, Target},
    net::{Endpoint, Proto},
    packet::Dns,
};

use super::{
    client::{Client, ClientPlace},
    error::QuestionError,
    question::{End, Question},
};
use crate::nodes::KnownNodes;

/// Of a workload's or a headless service's pods, this many are asked about.
const MAX_DESTINATIONS: usize = 64;

/// An address, and what TO says of its port and protocol.
type Candidate = (IpAddr, Option<u16>, Option<Proto>);

impl KnownNodes {
    /// There are several for a workload or a headless service.
    pub fn destinations(
        &self,
        question: &Question,
        client: &Client,
    ) -> Result<Vec<Endpoint>, QuestionError> {
        let candidates = self.candidates(question, client)?;
        let has_family = |ipv6: &bool| candidates.iter().any(|it| it.0.is_ipv6() == *ipv6);
        let Some(ipv6) = client.families().into_iter().find(has_family) else {
            return Err(QuestionError::Family {
                client: question.from.to_string(),
                to: question.to_text(),
            });
        };
        let mut by_address = BTreeMap::<_, Vec<_>>::new();
        for (address, port, proto) in candidates.into_iter().filter(|it| it.0.is_ipv6() == ipv6) {
            by_address.entry(address).or_default().push((port, proto));
        }
        let all = by_address.into_iter().take(MAX_DESTINATIONS);
        all.map(|(address, ports)| self.complete(question, address, ports)).collect()
    }

    fn candidates(
        &self,
        question: &Question,
        client: &Client,
    ) -> Result<Vec<Candidate>, QuestionError> {
        let directory = self.directory();
        let target = match &question.to {
            End::Host => return Err(QuestionError::NeedsLookup(question.to_text())),
            End::Node(name, port) => {
                return Ok(self
                    .node_addresses(name.as_ref(), client)?
                    .into_iter()
                    .map(|it| (it, *port, None))
                    .collect());
            }
            End::Target(target) => {
                directory.qualify(target).map_err(|error| question.unresolved(error))?
            }
        };
        let mut selectors = directory.select(&target)?;
        let service = target.query().and_then(|it| directory.service(&it.object_name()?));
        if let (Target::Service(query), Some(service)) =
            (&target, service.filter(|it| !it.headless))
        {
            let is_node_port = |port: &u16| service.ports.iter().all(|it| it.port != *port);
            if let Some(PortRef::Number(port)) = &query.port
                && is_node_port(port)
            {
                return Ok(self
                    .node_addresses(None, client)?
                    .into_iter()
                    .map(|it| (it, Some(*port), None))
                    .collect());
            }
            // A machine outside calls an external or a load balancer's address, if the service has one.
            let is_cluster_ip = |it: IpAddr| service.cluster_ip(it.is_ipv6()) == Some(it);
            let external = service
                .addresses
                .iter()
                .find(|it| !is_cluster_ip(**it))
                .filter(|_| client.place == ClientPlace::Outside);
            selectors.retain(|it| {
                it.net.is_some_and(|net| {
                    external.map_or(is_cluster_ip(net.addr()), |it| *it == net.addr())
                })
            });
        }
        let candidate = |Selector { net, port, proto }| Some((net?.addr(), port, proto.map(Proto)));
        Ok(selectors.into_iter().filter_map(candidate).collect())
    }

    /// The first in each family. With no name, it is the client's node or the only one.
    fn node_addresses(
        &self,
        name: Option<&String>,
        client: &Client,
    ) -> Result<Vec<IpAddr>, QuestionError> {
        let known = self.known();
        let all = match (name, client.place) {
            (Some(name), _) if let Some(node) = self.directory().node(name) => {
                node.internal_ips.clone()
            }
            (Some(name), _) => {
                let node = self
                    .position_of(name)
                    .ok_or(QuestionError::NoSuchNode { name: name.clone(), known })?;
                self.addresses_in(NetnsId::of_node(node))
            }
            (None, ClientPlace::Inside(ns)) => self.addresses_in(ns.root()),
            (None, ClientPlace::Outside) if self.all.len() == 1 => {
                self.addresses_in(NetnsId::of_node(0))
            }
            (None, ClientPlace::Outside) => return Err(QuestionError::WhichNode { known }),
        };
        Ok([false, true]
            .into_iter()
            .filter_map(|ipv6| all.iter().copied().find(|it| it.is_ipv6() == ipv6))
            .collect())
    }

    /// Fills in the port or the protocol from what is offered at the address, where TO leaves them open.
    fn complete(
        &self,
        question: &Question,
        address: IpAddr,
        given: Vec<(Option<u16>, Option<Proto>)>,
    ) -> Result<Endpoint, QuestionError> {
        if question.proto.is_some_and(Proto::is_icmp) {
            return Ok(Endpoint::echo(address));
        }
        let named: Vec<_> = given.iter().filter_map(|(port, proto)| port.zip(*proto)).collect();
        let is_named = !named.is_empty();
        let mut offered = if is_named { named } else { self.offered_at(address) };
        let has_proto = |(_, proto): &(u16, Proto)| question.proto.is_none_or(|it| it == *proto);
        let is_declared =
            |it: &Service| it.origin == Origin::Api && it.addresses.contains(&address);
        match question.proto.filter(|_| is_named && !offered.iter().any(has_proto)) {
            // The service's own `protocol` is then a fault to explain. The rules alone may only have lost the port.
            Some(_) if self.directory().services().any(is_declared) => {}
            Some(proto) => {
                return Err(QuestionError::OtherProtocol { to: question.to_text(), proto });
            }
            None => offered.retain(has_proto),
        }
        let mut numbers: Vec<_> = offered.iter().map(|(port, _)| *port).collect();
        numbers.sort();
        numbers.dedup();
        let has_port = matches!(&question.to, End::Target(it) if it.has_port());
        let port = match (
            given[0].0.filter(|_| !is_named || has_port).or(question.scheme_port),
            &numbers[..],
        ) {
            (Some(port), _) | (None, &[port]) => port,
            (None, _) => {
                let (to, example) = (question.to_text(), numbers.first().copied().unwrap_or(80));
                let example = if to.contains(':') {
                    format!("[{to}]:{example}")
                } else {
                    format!("{to}:{example}")
                };
                return Err(QuestionError::NoPort {
                    to,
                    example,
                    ports: numbers.iter().map(u16::to_string).collect(),
                });
            }
        };
        let usual = if port == Dns::PORT { Proto::UDP } else { Proto::TCP };
        let mut protos = offered.iter().filter(|it| it.0 == port).map(|it| it.1);
        let proto = if protos.clone().any(|it| it == usual) {
            usual
        } else {
            protos.next().unwrap_or(usual)
        };
        Ok(Endpoint::new(address, port, question.proto.unwrap_or(proto)))
    }

    /// The ports of the service at an address, or those on which its holder listens or has NodePorts.
    fn offered_at(&self, address: IpAddr) -> Vec<(u16, Proto)> {
        let services = || self.directory().services();
        let ports =
            services().filter(|it| it.addresses.contains(&address)).flat_map(|it| &it.ports);
        let mut offered: Vec<_> = ports.map(|it| (it.port, Proto(it.proto))).collect();
        let in_ipvs = self.world.roots().flat_map(|root| self.world[root].ipvs.known());
        offered.extend(
            in_ipvs
                .filter(|it| it.address.address == address)
                .map(|it| (it.address.port, it.address.proto)),
        );
        if let Some(ns) = self.owner_of(address).filter(|_| offered.is_empty()) {
            let listeners = self.world[ns].listeners.known().iter();
            let reached = listeners.filter(|it| it.takes(Endpoint { address, ..it.at }));
            offered.extend(reached.map(|it| (it.at.port, it.at.proto)));
            let node_ports = services().filter(|_| ns.is_node()).flat_map(|it| &it.ports);
            offered.extend(node_ports.filter_map(|it| Some((it.node_port?, Proto(it.proto)))));
        }
        offered
    }
}
