//! What is known of each network namespace: its listening sockets and, for a pod's, its routes and NAT.

use std::net::IpAddr;

use super::{Facts, PodFacts, RouteLookup, RouteQuery};
use crate::{
    net::{Endpoint, IfIndex},
    record::{Listener, Namespace, PodNetns, PodSide, Redirect, Sockets},
};

impl PodFacts {
    pub fn new(pod_netns: &PodNetns) -> Self {
        let mut facts = Box::<Facts>::default();
        for fact in &pod_netns.facts {
            facts.apply(fact);
        }
        Self { pod_netns: pod_netns.clone(), facts }
    }

    pub fn redirect(&self, side: PodSide, called: Endpoint) -> Option<&Redirect> {
        self.pod_netns.redirects.iter().find(|it| (it.side, it.called) == (side, called))
    }

    /// How the pod routes a packet of its own.
    pub fn route(&self, from: Option<IpAddr>, to: IpAddr) -> RouteLookup<'_> {
        self.facts.route(RouteQuery { from, ..RouteQuery::to(to) })
    }
}

impl Facts {
    pub fn sockets(&self, namespace: Namespace) -> Option<&Sockets> {
        self.sockets.get(&namespace)
    }

    pub fn pod(&self, link: IfIndex) -> Option<&PodFacts> {
        self.pods.get(&link)
    }

    /// The interfaces, routes and sysctls of a namespace, if they are known.
    pub fn within(&self, namespace: Namespace) -> Option<&Self> {
        match namespace {
            Namespace::Node => Some(self),
            // Of a pod with very many routes, only the interfaces are kept.
            Namespace::Pod(link) => {
                Some(&*self.pod(link)?.facts).filter(|it| !it.addresses.is_empty())
            }
        }
    }

    /// Everything that listens in a namespace, if all of that is known.
    pub fn listeners(&self, namespace: Namespace) -> Option<&[Listener]> {
        Some(&self.sockets(namespace).filter(|it| !it.is_partial)?.listeners)
    }

    /// Whether it is known that no socket in a namespace takes packets for this address.
    pub fn lacks_listener(&self, namespace: Namespace, to: Endpoint) -> bool {
        matches!(self.listeners(namespace), Some(all) if !all.iter().any(|it| it.takes(to)))
    }

    /// The socket that takes a packet for this address, after any redirect of the pod's that is certain.
    pub fn listener(&self, namespace: Namespace, to: Endpoint) -> Option<&Listener> {
        let redirect = self.redirect(namespace, PodSide::Inbound, to).filter(|it| it.is_certain);
        self.sockets(namespace)?.listener(redirect.map_or(to, Redirect::target))
    }

    pub fn redirect(
        &self,
        namespace: Namespace,
        side: PodSide,
        called: Endpoint,
    ) -> Option<&Redirect> {
        self.pod(namespace.pod()?)?.redirect(side, called)
    }
}
