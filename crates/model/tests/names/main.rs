//! Targets and the directory, which need no source and no root.

mod directory;
mod select;
mod target;

use std::net::IpAddr;

use tracer_model::cluster::{
    ClusterFact, Directory, EndpointPort, Node, ObjectName, Origin, Pod, Service, ServiceEndpoint,
    ServicePort,
};

const TCP: u8 = 6;
const UDP: u8 = 17;

fn ip(text: &str) -> IpAddr {
    text.parse().expect("an address")
}

fn name(text: &str) -> ObjectName {
    let (namespace, name) = text.split_once('/').expect("namespace/name");
    ObjectName::new(namespace, name)
}

fn pod(text: &str, addresses: &[&str], origin: Origin) -> Pod {
    Pod { addresses: addresses.iter().copied().map(ip).collect(), ..Pod::new(name(text), origin) }
}

fn port(name: &str, proto: u8, port: u16, node_port: Option<u16>) -> ServicePort {
    ServicePort { name: Some(name.into()), proto, port, target_port: None, node_port }
}

fn service(text: &str, addresses: &[&str], ports: &[ServicePort]) -> Service {
    Service {
        addresses: addresses.iter().copied().map(ip).collect(),
        ports: ports.to_vec(),
        ..Service::new(name(text), Origin::Api)
    }
}

fn headless(text: &str, members: &[(&str, &str)]) -> Service {
    let endpoint = |(host, address): &(&str, &str)| ServiceEndpoint {
        hostname: Some((*host).into()),
        ports: vec![EndpointPort { name: Some("sql".into()), proto: TCP, port: 15432 }],
        ..ServiceEndpoint::new(ip(address))
    };
    Service {
        headless: true,
        endpoints: members.iter().map(endpoint).collect(),
        ..service(text, &[], &[port("sql", TCP, 5432, None)])
    }
}

fn node(name: &str, address: &str) -> ClusterFact {
    let addresses = vec![ip(address)];
    let (name, internal_ips) = (name.into(), addresses.clone());
    ClusterFact::Node(Node { name, internal_ips, addresses, ..Node::default() })
}

fn facts() -> Vec<ClusterFact> {
    let http = [port("http", TCP, 80, None)];
    let dns = [port("dns", UDP, 53, Some(30053)), port("dns-tcp", TCP, 53, None)];
    let services = [
        service("shop/web", &["10.96.0.10", "fd00:96::10"], &http),
        service("blog/web", &["10.96.0.20"], &http),
        service("kube-system/dns", &["10.96.0.53"], &dns),
        service("edge/a", &["10.96.0.30", "192.0.2.1"], &http),
        service("edge/b", &["10.96.0.31", "192.0.2.1"], &[port("tls", TCP, 443, None)]),
        service("shop/alias", &[], &[]),
        headless("data/db", &[("db-0", "10.244.1.7"), ("db-1", "10.244.2.7")]),
        headless("data/agents", &[("agent", "192.0.2.1")]),
        headless("data/idle", &[]),
    ];
    let pods = [
        pod("shop/cart-5544f-x7k2p", &["10.244.1.3", "fd00:1::3"], Origin::Api),
        pod("shop/web", &["10.244.1.4"], Origin::Api),
        pod("shop/pending", &[], Origin::Api),
        Pod { host_network: true, ..pod("kube-system/etcd", &["192.0.2.1"], Origin::Api) },
    ];
    let objects = services.map(ClusterFact::Service).into_iter().chain(pods.map(ClusterFact::Pod));
    objects.chain([node("node1", "192.0.2.1")]).collect()
}

fn cluster() -> Directory {
    let mut directory = Directory::default();
    facts().iter().for_each(|fact| directory.apply(fact));
    directory
}
