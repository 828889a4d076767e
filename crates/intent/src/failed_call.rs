//! Which object, or which difference between the objects and the node, is behind a call that fails.
//!
//! A trace and the model both end in the same few ways, so they share this.

use std::{net::IpAddr, time::Duration};

use tracer_model::{
    cluster::PolicyDirection,
    facts::Facts,
    finding::{ObjectFault, PolicyUnknown, PolicyVerdict, ServiceFault},
    net::Endpoint,
    packet::Dns,
    record::StaleServices,
    time::Time,
};

use crate::{
    dns,
    policy::{Connection, Party},
    proxy, services,
};

/// A CNI's agent has acted on a change to a policy by then. The API server's times are cut to the second.
pub const POLICY_SYNC_TIME: Duration = Duration::from_secs(2);

/// The chains and tables in which Calico, kube-router, Weave, Azure's NPM and kube-network-policies enforce policies.
const POLICY_CHAINS: [&str; 9] = [
    "cali-tw-",
    "cali-fw-",
    "cali-pi-",
    "cali-po-",
    "KUBE-POD-FW-",
    "KUBE-NWPLCY-",
    "WEAVE-NPC",
    "AZURE-NPM",
    "network-policies",
];

/// What became of a call's first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It was dropped where a CNI enforces policies.
    PolicyEngine,
    /// Some other rule or program dropped it.
    Filter,
    /// It went to another machine, or into a dataplane that shows no more, and was not answered.
    Unseen,
    /// Nothing has the address that it was sent to.
    NoHost,
    NoListener,
    /// The node has a fault of its own.
    Other,
}

impl Stop {
    pub fn by_rule(table: &str, chain: &str) -> Self {
        let is_for_policies =
            POLICY_CHAINS.iter().any(|it| table.contains(it) || chain.contains(it));
        if is_for_policies { Self::PolicyEngine } else { Self::Filter }
    }

    pub fn found_no_server(self) -> bool {
        matches!(self, Self::Unseen | Self::NoHost | Self::NoListener)
    }
}

/// A call as one node handles it.
#[derive(Clone, Copy)]
pub struct NodeCall<'a> {
    pub facts: &'a Facts,
    pub client: IpAddr,
    /// Its source after SNAT, if it has left for another node.
    pub left_as: Option<IpAddr>,
    pub called: Endpoint,
    pub backend: Endpoint,
    /// When it was last tried, by the wall clock.
    pub time: Time,
    /// How the node differed from the EndpointSlices then.
    pub stale: Option<&'a StaleServices>,
}

impl<'a> NodeCall<'a> {
    pub fn connection(&self) -> Connection<'a> {
        let party = |address| Party::at(self.facts, address);
        Connection {
            client: party(self.client),
            seen_as: self.left_as.filter(|it| *it != self.client).map(party),
            server: party(self.backend.address),
            proto: self.backend.proto,
            port: self.backend.port,
        }
    }

    /// Policies apply after DNAT, so they say nothing of a call that still has a service's address.
    pub fn policies(&self) -> Option<PolicyVerdict> {
        let is_untranslated =
            self.called == self.backend && self.facts.service_at(self.called).is_some();
        (!is_untranslated).then(|| self.connection().verdict(&self.facts.cluster))
    }

    /// Whether the policies had been as they are for this long when it was tried.
    fn is_after_change(&self, by: Duration) -> bool {
        self.connection().last_change(&self.facts.cluster).is_none_or(|it| it + by <= self.time)
    }

    pub fn fault(&self, stop: Stop) -> Option<ObjectFault> {
        let is_misdirected = self.called == self.backend || stop.found_no_server();
        let stale = || {
            let stale = self
                .stale
                .filter(|it| proxy::explains(self.facts, it, self.called, self.backend))?;
            Some(proxy::fault(self.facts, stale, self.time))
        };
        let is_query =
            self.called == self.backend && self.called.port == Dns::PORT && stop == Stop::Unseen;
        let nameserver = || {
            dns::foreign_nameserver(self.facts, self.client, self.called.address)
                .map(ObjectFault::Nameserver)
        };
        (is_misdirected.then(stale).flatten())
            .or_else(|| self.service_fault(stop))
            .or_else(|| self.policy_fault(stop))
            .or_else(|| is_query.then(nameserver).flatten())
    }

    fn service_fault(&self, stop: Stop) -> Option<ObjectFault> {
        let directory = &self.facts.cluster;
        let service = directory.declared_service(&self.facts.service_at(self.called)?.name)?;
        let fault: ServiceFault = if self.called == self.backend {
            let refused = services::source_ranges(service, self.client, self.called);
            refused
                .filter(|_| stop == Stop::Filter)
                .or_else(|| services::untranslated(directory, service, self.called))?
        } else {
            let pod =
                directory.pod_at(self.backend.address).filter(|_| stop == Stop::NoListener)?;
            services::undeclared_port(service.port_at(self.called)?, pod)?
        };
        Some(ObjectFault::Service(service.name.clone(), fault))
    }

    fn policy_fault(&self, stop: Stop) -> Option<ObjectFault> {
        match (stop, matches!(stop, Stop::PolicyEngine | Stop::Unseen).then(|| self.policies())??) {
            (Stop::PolicyEngine, PolicyVerdict::Allowed)
                if self.is_after_change(POLICY_SYNC_TIME) && !self.may_be_denied_anyway() =>
            {
                Some(ObjectFault::DropsAllowed(self.connection().call()))
            }
            (_, PolicyVerdict::Denied(denial)) if self.is_after_change(Duration::ZERO) => {
                // A packet that has left the client's node has passed its egress policies, enforced or not.
                let is_ahead = self.left_as.is_none()
                    || denial.directions.iter().any(|it| it.direction == PolicyDirection::Ingress);
                is_ahead.then_some(ObjectFault::PolicyDenies(denial))
            }
            _ => None,
        }
    }

    /// Cilium keeps nodes out of every `ipBlock`, and Calico applies policies to a pod's call to itself through a service.
    fn may_be_denied_anyway(&self) -> bool {
        let Connection { client, server, .. } = self.connection();
        self.client == self.backend.address
            || [client, server].iter().any(|it| matches!(it, Party::Node { .. }))
    }

    /// What the policies add to a failure that they are not known to have caused.
    pub fn policy_remark(&self, stop: Stop) -> Option<PolicyVerdict> {
        let has_api = self.facts.cluster.cluster_policies().is_some();
        match (
            stop,
            matches!(stop, Stop::PolicyEngine | Stop::Filter | Stop::Unseen)
                .then(|| self.policies())??,
        ) {
            (Stop::PolicyEngine, verdict) => Some(verdict),
            (_, verdict @ PolicyVerdict::Denied(_)) => Some(verdict),
            (
                _,
                verdict @ PolicyVerdict::Unknown(
                    PolicyUnknown::Foreign(_) | PolicyUnknown::Forbidden(_),
                ),
            ) => Some(verdict),
            (Stop::Filter, verdict) => {
                Some(verdict).filter(|it| has_api && *it == PolicyVerdict::Allowed)
            }
            _ => None,
        }
    }

    /// For a call that has been answered.
    pub fn passed_though_denied(&self) -> Option<ObjectFault> {
        let Some(PolicyVerdict::Denied(denial)) = self.policies() else { return None };
        // A private address that is no pod's may be a service's that some proxy further on translates.
        let is_server_known = match self.connection().server {
            Party::Pod { .. } => true,
            Party::Outside(address) => !tracer_model::net::is_private(address),
            _ => false,
        };
        (is_server_known && !denial.varies_by_cni && self.is_after_change(POLICY_SYNC_TIME))
            .then_some(ObjectFault::PassesDenied(denial))
    }
}
