//! From a target to the traffic it means.

use std::{collections::HashMap, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    Directory, Unresolved,
    index::{IndexedObject, ObjectIndex},
    nearest::Nearest,
};
use crate::cluster::{
    ObjectName, Pod, PortRef, Query, Service, ServiceEndpoint, ServicePort, Target,
};

/// One end of the traffic to trace. A field that is `None` matches anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Selector {
    /// `None` is any address of the node: a NodePort.
    pub net: Option<IpNet>,
    pub port: Option<u16>,
    pub proto: Option<u8>,
}

impl Selector {
    fn host(address: IpAddr, port: Option<u16>, proto: Option<u8>) -> Self {
        Self { net: Some(address.into()), port, proto }
    }
}

/// What each of some targets stands for now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResolvedTargets(pub HashMap<Target, Vec<Selector>>);

impl ResolvedTargets {
    pub fn of(&self, target: &Target) -> &[Selector] {
        self.0.get(target).map_or(&[], Vec::as_slice)
    }
}

impl Directory {
    /// The traffic that `target` means now: sorted, and never empty.
    pub fn select(&self, target: &Target) -> Result<Vec<Selector>, Unresolved> {
        let target = self.qualify(target)?;
        let name = target.query().and_then(Query::object_name);
        let pod = name.as_ref().and_then(|name| self.pod(name));
        let service = name.as_ref().and_then(|name| self.service(name));
        let mut selectors = match (&target, pod, service) {
            (Target::Address(address, port), ..) => vec![Selector::host(*address, *port, None)],
            (Target::Network(net), ..) => {
                vec![Selector { net: Some(*net), port: None, proto: None }]
            }
            (Target::Group(group), ..) => self.select_group(group)?,
            (Target::Pod(query), Some(pod), _) => select_pod(pod, query.port.as_ref())?,
            (Target::Service(query), _, Some(service)) if !service.headless => {
                select_service(service, query.port.as_ref())?
            }
            (Target::Service(query), _, Some(service)) => {
                self.select_endpoints(service, service.endpoints.iter(), query.port.as_ref())?
            }
            (Target::Member(host, query), _, Some(service)) => {
                let members = || service.endpoints.iter().filter(|one| is_called(one, host));
                if members().next().is_none() {
                    return Err(Unresolved::unknown(&target, member_names(service)));
                }
                self.select_endpoints(service, members(), query.port.as_ref())?
            }
            _ => return Err(Unresolved::unknown(&target, Vec::new())),
        };
        selectors.sort();
        selectors.dedup();
        Ok(selectors)
    }

    /// The same with a service's endpoints, for a trace. Some clients call those directly, and a backend's node never
    /// sees the service's address, since the client's node has translated it.
    pub fn select_traffic(&self, target: &Target) -> Result<Vec<Selector>, Unresolved> {
        let mut selectors = self.select(target)?;
        if let Target::Service(query) = self.qualify(target)?
            && let Some(service) = query.object_name().and_then(|name| self.service(&name))
        {
            selectors.extend(service.select_backends(&selectors));
            selectors.sort();
            selectors.dedup();
        }
        Ok(selectors)
    }

    /// `target` with its kind and namespace spelt out, so that it keeps meaning the same object.
    ///
    /// The preferred namespace goes before the others, and a service before a pod of its name.
    pub fn qualify(&self, target: &Target) -> Result<Target, Unresolved> {
        if let Target::Group(group) = target {
            return self.qualify_group(group).map(Target::Group);
        }
        let Some(query) = target.query() else { return Ok(target.clone()) };
        let within =
            |name: &ObjectName| Query { namespace: Some(name.namespace.clone()), ..query.clone() };
        let mut found = Vec::new();
        if !matches!(target, Target::Pod(_)) {
            found.extend(matching(&self.services, query).into_iter().map(|name| match target {
                Target::Member(host, _) => Target::Member(host.clone(), within(name)),
                _ => Target::Service(within(name)),
            }));
        }
        if matches!(target, Target::Pod(_) | Target::Either(_)) {
            let pods = matching(&self.pods, query).into_iter();
            let pods = pods
                .filter(|name| matches!(target, Target::Pod(_)) || self.service(name).is_none());
            found.extend(pods.map(|name| Target::Pod(within(name))));
        }
        let preferred =
            |one: &&Target| one.query().is_some_and(|it| it.namespace == self.preferred_namespace);
        match (found.iter().find(preferred), found.as_slice()) {
            (Some(one), _) | (None, [one]) => Ok(one.clone()),
            (None, []) => {
                let mut nearest = Nearest::to(target);
                nearest.consider_all(self);
                Err(Unresolved::unknown(target, nearest.finish()))
            }
            (None, several) => Err(Unresolved::Ambiguous {
                target: target.to_string(),
                matches: several.iter().map(Target::to_string).collect(),
            }),
        }
    }

    /// Clients reach these endpoints directly, on any port, unless the address is a whole node's.
    fn select_endpoints<'a>(
        &self,
        service: &Service,
        endpoints: impl Iterator<Item = &'a ServiceEndpoint>,
        wanted: Option<&PortRef>,
    ) -> Result<Vec<Selector>, Unresolved> {
        let name = match wanted {
            Some(PortRef::Name(name)) => ports_of(service, wanted).map(|_| Some(name))?,
            _ => None,
        };
        let mut selectors = Vec::new();
        for endpoint in endpoints {
            let address = endpoint.address;
            let on_node = self.node_at(address).is_some() && !endpoint.ports.is_empty();
            if let Some(PortRef::Number(port)) = wanted {
                selectors.push(Selector::host(address, Some(*port), None));
            } else if name.is_some() || on_node {
                let ports = endpoint.ports.iter();
                let ports = ports.filter(|port| name.is_none() || port.name.as_ref() == name);
                selectors
                    .extend(ports.map(|it| Selector::host(address, Some(it.port), Some(it.proto))));
            } else {
                selectors.push(Selector::host(address, None, None));
            }
        }
        let reason = "it is headless and has no endpoints; check its selector and its pods";
        non_empty(selectors, format!("svc/{}", service.name), reason)
    }
}

impl Service {
    /// The endpoints' ports that some of its own selectors lead to. A headless service is selected by those already.
    pub fn select_backends(&self, own: &[Selector]) -> Vec<Selector> {
        let is_selected = |port: &&ServicePort| {
            !self.headless
                && own.iter().any(|it| {
                    it.port.is_none_or(|it| it == port.port || Some(it) == port.node_port)
                })
        };
        let ports = self.ports.iter().filter(is_selected);
        let backends =
            ports.flat_map(|port| self.endpoints.iter().filter_map(|it| it.serving(port)));
        backends.map(|it| Selector::host(it.address, Some(it.port), Some(it.proto.0))).collect()
    }
}

fn matching<'a, T: IndexedObject>(index: &'a ObjectIndex<T>, query: &Query) -> Vec<&'a ObjectName> {
    let mut names: Vec<_> = match query.object_name() {
        Some(name) => index.get(&name).map(T::name).into_iter().collect(),
        None => index.iter().map(T::name).filter(|name| query.matches(name)).collect(),
    };
    names.sort();
    names
}

pub(super) fn select_pod(pod: &Pod, wanted: Option<&PortRef>) -> Result<Vec<Selector>, Unresolved> {
    let target = format!("pod/{}", pod.name);
    let port = match wanted {
        None if pod.host_network => return Err(Unresolved::HostNetwork { target }),
        None => None,
        Some(PortRef::Number(port)) => Some(*port),
        Some(port) => {
            return Err(Unresolved::NoSuchPort { target, port: port.clone(), ports: Vec::new() });
        }
    };
    let selectors = pod.addresses.iter().map(|address| Selector::host(*address, port, None));
    let reason = if pod.host_network {
        "it uses its node's network; give the node's address and the port"
    } else {
        "it has not started, or has ended; try again when it runs"
    };
    non_empty(selectors.collect(), target, reason)
}

fn select_service(
    service: &Service,
    wanted: Option<&PortRef>,
) -> Result<Vec<Selector>, Unresolved> {
    let mut selectors = Vec::new();
    for port in ports_of(service, wanted)? {
        let proto = Some(port.proto);
        let addresses = service.addresses.iter();
        selectors.extend(addresses.map(|address| Selector::host(*address, Some(port.port), proto)));
        if port.node_port.is_some() {
            selectors.push(Selector { net: None, port: port.node_port, proto });
        }
    }
    if service.ports.is_empty() {
        selectors.extend(service.addresses.iter().map(|it| Selector::host(*it, None, None)));
    }
    let reason = "an ExternalName service is only a DNS alias; trace the address it resolves to";
    non_empty(selectors, format!("svc/{}", service.name), reason)
}

fn ports_of<'a>(
    service: &'a Service,
    wanted: Option<&PortRef>,
) -> Result<Vec<&'a ServicePort>, Unresolved> {
    let Some(wanted) = wanted else { return Ok(service.ports.iter().collect()) };
    let fits = |port: &&ServicePort| match wanted {
        PortRef::Number(number) => port.port == *number || port.node_port == Some(*number),
        PortRef::Name(name) => port.name.as_ref() == Some(name),
    };
    let ports: Vec<_> = service.ports.iter().filter(fits).collect();
    if !ports.is_empty() {
        return Ok(ports);
    }
    let describe = |port: &ServicePort| match &port.name {
        Some(name) => format!("{} ({name})", port.port),
        None => port.port.to_string(),
    };
    Err(Unresolved::NoSuchPort {
        target: format!("svc/{}", service.name),
        port: wanted.clone(),
        ports: service.ports.iter().map(describe).collect(),
    })
}

/// Cluster DNS calls an endpoint by its hostname, or else by its address with dashes.
fn is_called(endpoint: &ServiceEndpoint, host: &str) -> bool {
    endpoint.hostname.as_deref() == Some(host)
        || endpoint.pod.as_ref().is_some_and(|pod| pod.name == host)
        || crate::cluster::target::dashed_address(host) == Some(endpoint.address)
}

fn member_names(service: &Service) -> Vec<String> {
    let ObjectName { namespace, name } = &service.name;
    let hosts = service.endpoints.iter().filter_map(|endpoint| endpoint.hostname.as_ref());
    let mut names: Vec<_> = hosts.map(|host| format!("{host}.{name}.{namespace}.svc")).collect();
    names.sort();
    names.dedup();
    names.truncate(3);
    names
}

fn non_empty(
    selectors: Vec<Selector>,
    target: String,
    reason: &'static str,
) -> Result<Vec<Selector>, Unresolved> {
    if selectors.is_empty() { Err(Unresolved::NoAddress { target, reason }) } else { Ok(selectors) }
}
