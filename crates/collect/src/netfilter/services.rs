//! Services, as kube-proxy's rules name them.

use std::iter;

use tracer_model::cluster::{
    EndpointPort, ObjectName, Origin, PortRef, Service, ServiceEndpoint, ServicePort,
};
use tracer_netfilter::ServiceFrontend;

/// Groups the rules' frontends into services. It is lazy, so that a large cluster's services are never all held at
/// once.
pub(crate) fn services(mut frontends: Vec<ServiceFrontend>) -> impl Iterator<Item = Service> {
    frontends.sort_by(|one, other| name(one).cmp(&name(other)));
    let mut frontends = frontends.into_iter().peekable();
    iter::from_fn(move || {
        let first = frontends.next()?;
        let mut service =
            Service::new(ObjectName::new(&first.namespace, &first.name), Origin::Rules);
        add(&mut service, &first);
        while let Some(next) = frontends.next_if(|next| name(next) == name(&first)) {
            add(&mut service, &next);
        }
        Some(service)
    })
}

fn name(frontend: &ServiceFrontend) -> (&str, &str) {
    (&frontend.namespace, &frontend.name)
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
            None => service.endpoints.push_mut(ServiceEndpoint::new(to.ip())),
        };
        let port = EndpointPort { name: name.clone(), proto, port: to.port() };
        if !endpoint.ports.contains(&port) {
            endpoint.ports.push(port);
        }
    }
}
