//! Services, as kube-proxy's rules name them.

use std::collections::BTreeMap;

use tracer_model::cluster::{
    Endpoint, EndpointPort, ObjectName, Origin, PortRef, Service, ServicePort,
};
use tracer_rules::ServiceFrontend;

/// Gathers the addresses and ports that the rules list one by one.
pub(super) fn services(frontends: Vec<ServiceFrontend>) -> Vec<Service> {
    let mut services = BTreeMap::new();
    for frontend in frontends {
        let name = ObjectName::new(&frontend.namespace, &frontend.name);
        let service = services
            .entry(name)
            .or_insert_with_key(|name| Service::new(name.clone(), Origin::Rules));
        add(service, &frontend);
    }
    services.into_values().collect()
}

fn add(service: &mut Service, frontend: &ServiceFrontend) {
    let (name, proto) = (&frontend.port_name, frontend.proto);
    let known = service.ports.iter().position(|port| port.name == *name && port.proto == proto);
    let port = match known {
        Some(index) => &mut service.ports[index],
        None => service.ports.push_mut(ServicePort {
            name: name.clone(),
            proto,
            port: frontend.port,
            target_port: None,
            node_port: None,
        }),
    };
    let target = frontend.endpoints.first().map(|endpoint| PortRef::Number(endpoint.port()));
    port.target_port = port.target_port.take().or(target);
    match frontend.address {
        Some(address) => {
            port.port = frontend.port;
            if !service.addresses.contains(&address) {
                service.addresses.push(address);
            }
        }
        None => port.node_port = Some(frontend.port),
    }
    for to in &frontend.endpoints {
        let endpoint = match service.endpoints.iter().position(|known| known.address == to.ip()) {
            Some(index) => &mut service.endpoints[index],
            None => service.endpoints.push_mut(Endpoint::new(to.ip())),
        };
        let port = EndpointPort { name: name.clone(), proto, port: to.port() };
        if !endpoint.ports.contains(&port) {
            endpoint.ports.push(port);
        }
    }
}
