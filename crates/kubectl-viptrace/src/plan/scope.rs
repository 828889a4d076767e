//! The addresses that a filter stands for across the cluster, and the nodes where they live.
//!
//! A backend's node never sees the service's address, since the client's node has translated it. So a
//! service stands for its endpoints too.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Result, anyhow};
use tracer_model::{
    cluster::{Directory, Selector, Service, Target},
    filter::{Filter, Host},
    net::Proto,
};

pub(super) const PROTOCOLS: [Proto; 3] = [Proto::TCP, Proto::UDP, Proto::SCTP];

#[derive(Debug, Default)]
pub(crate) struct TargetScope {
    pub selectors: BTreeSet<Selector>,
    /// The nodes of what was named itself: pods, and node addresses.
    named: BTreeSet<String>,
    /// How many of the services' endpoints each node has.
    backends: BTreeMap<String, usize>,
}

impl TargetScope {
    pub(crate) fn of(filter: &Filter, directory: &Directory) -> Result<Self> {
        let mut scope = Self::default();
        let of_hosts = filter.only.src.iter().chain(&filter.only.dst).filter_map(Host::name);
        for target in filter.targets.iter().chain(of_hosts) {
            let target = directory.qualify(target).map_err(|error| anyhow!("{error}"))?;
            let selectors = directory.select(&target).map_err(|error| anyhow!("{error}"))?;
            let name = target.query().and_then(|query| query.object_name());
            let service = match (&target, &name) {
                (Target::Address(address, port), _) => {
                    scope.named.extend(node_of(directory, *address));
                    service_at(directory, *address, port.unwrap_or(0))
                }
                (Target::Pod(_), Some(name)) => {
                    scope.named.extend(directory.pod(name).and_then(|pod| pod.node.clone()));
                    None
                }
                (Target::Group(group), _) => {
                    scope.named.extend(directory.members(group).filter_map(|pod| pod.node.clone()));
                    None
                }
                (_, name) => name.as_ref().and_then(|name| directory.service(name)),
            };
            service.inspect(|service| scope.add_backends(service, &selectors));
            scope.selectors.extend(selectors);
        }
        scope.named.extend(hosts(filter).filter_map(|address| node_of(directory, address)));
        Ok(scope)
    }

    /// Adds the endpoints that `selectors`, of `service`, lead to.
    fn add_backends(&mut self, service: &Service, selectors: &[Selector]) {
        let backends = service.select_backends(selectors);
        self.selectors.extend(backends.into_iter().map(|it| Selector { proto: None, ..it }));
        for endpoint in &service.endpoints {
            let net = Some(endpoint.address.into());
            if service.headless && !selectors.iter().any(|selector| selector.net == net) {
                continue;
            }
            if let Some(node) = &endpoint.node {
                *self.backends.entry(node.clone()).or_default() += 1;
            }
        }
    }

    /// The most telling first.
    pub(crate) fn nodes(&self) -> Vec<String> {
        let mut backends: Vec<_> =
            self.backends.keys().filter(|it| !self.named.contains(*it)).collect();
        backends.sort_by_key(|node| std::cmp::Reverse(self.backends[*node]));
        self.named.iter().chain(backends).cloned().collect()
    }

    /// Whether only services' backends chose the nodes, so that the clients may run elsewhere.
    pub(super) fn lacks_clients(&self) -> bool {
        self.named.is_empty() && !self.backends.is_empty()
    }

    /// Targets that a node understands without the API server. A NodePort is on `node_addresses`.
    pub(super) fn targets(&self, node_addresses: &[IpAddr]) -> Vec<Target> {
        let mut targets = Vec::new();
        for &Selector { net, port, .. } in &self.selectors {
            match net {
                Some(net) if net.prefix_len() < net.max_prefix_len() => {
                    targets.push(Target::Network(net))
                }
                Some(host) => targets.push(Target::Address(host.addr(), port)),
                None => targets.extend(node_addresses.iter().map(|&it| Target::Address(it, port))),
            }
        }
        let mut seen = std::collections::HashSet::new();
        targets.retain(|target| seen.insert(target.clone()));
        targets
    }
}

/// The single addresses of `--src` and `--dst`.
pub(super) fn hosts(filter: &Filter) -> impl Iterator<Item = IpAddr> {
    filter.only.src.iter().chain(&filter.only.dst).filter_map(|host| match host {
        Host::Net(net) if net.prefix_len() == net.max_prefix_len() => Some(net.addr()),
        _ => None,
    })
}

pub(super) fn service_at(directory: &Directory, address: IpAddr, port: u16) -> Option<&Service> {
    PROTOCOLS.iter().find_map(|proto| {
        let on_node =
            || directory.node_at(address).and(directory.service_on_node_port(port, proto.0));
        directory.service_at((address, port).into(), proto.0).or_else(on_node)
    })
}

fn node_of(directory: &Directory, address: IpAddr) -> Option<String> {
    let of_pod = directory.pod_at(address).and_then(|pod| pod.node.clone());
    of_pod.or_else(|| Some(directory.node_at(address)?.name.clone()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn directory() -> Directory {
        let endpoint = |address: &str, node: &str| {
            let ports = [("http", 8080), ("admin", 9090)]
                .map(|(name, port)| json!({"name": name, "proto": 6, "port": port}));
            json!({"address": address, "ports": ports, "ready": true, "node": node, "hostname": node})
        };
        let service = |name: &str, addresses: &[&str]| {
            json!({"service": {
                "name": {"namespace": "shop", "name": name}, "addresses": addresses,
                "ports": [
                    {"name": "http", "proto": 6, "port": 80, "node_port": 30080},
                    {"name": "admin", "proto": 6, "port": 90},
                ],
                "headless": addresses.is_empty(), "internal_local": false, "external_local": false,
                "endpoints": [endpoint("10.1.0.1", "a"), endpoint("10.2.0.1", "b"), endpoint("10.2.0.2", "b")],
                "origin": "api",
            }})
        };
        let pod = json!({"pod": {
            "name": {"namespace": "shop", "name": "cart"}, "addresses": ["10.3.0.1"], "node": "c",
            "host_network": false, "origin": "api",
        }});
        let mut directory = Directory::default();
        for fact in [service("web", &["10.96.0.1"]), service("db", &[]), pod] {
            directory.apply(&serde_json::from_value(fact).unwrap());
        }
        directory
    }

    #[test]
    fn targets_become_addresses_and_nodes() {
        for (given, nodes, addresses) in [
            (
                "svc/web:80",
                "b a",
                "192.0.2.1:30080 10.1.0.1:8080 10.2.0.1:8080 10.2.0.2:8080 10.96.0.1:80",
            ),
            ("10.96.0.1:90", "b a", "10.1.0.1:9090 10.2.0.1:9090 10.2.0.2:9090 10.96.0.1:90"),
            ("svc/db,cart", "c b a", "10.1.0.1 10.2.0.1 10.2.0.2 10.3.0.1"),
            ("a.db.shop.svc", "a", "10.1.0.1"),
            ("10.3.0.1:53", "c", "10.3.0.1:53"),
            ("198.51.100.0/24", "", "198.51.100.0/24"),
        ] {
            let filter =
                Filter { targets: Target::parse_list(given, None).unwrap(), ..Filter::default() };
            let scope = TargetScope::of(&filter, &directory()).unwrap();
            let targets = scope.targets(&["192.0.2.1".parse().unwrap()]);
            let targets: Vec<_> = targets.iter().map(Target::to_string).collect();
            assert_eq!(
                (&*scope.nodes().join(" "), &*targets.join(" ")),
                (nodes, addresses),
                "{given}"
            );
        }
    }

    #[test]
    fn a_source_adds_its_node() {
        for source in ["10.3.0.1", "pod/cart", "ns/shop"] {
            let mut filter = Filter::default();
            filter.only.src = Host::parse(source, None).unwrap();
            assert_eq!(TargetScope::of(&filter, &directory()).unwrap().nodes(), ["c"], "{source}");
        }
    }
}
