//! The answer to a question by Kubernetes' objects alone, as `why --objects` gives it. No node is read, so pods need no
//! addresses, and a service's backends are the pods that it selects.

use std::{net::IpAddr, sync::Arc};

use tracer_intent::{
    policy::{Connection, Party},
    services::{self, PodSearch},
};
use tracer_model::{
    cluster::{
        ClusterFact, Controller, Directory, NAMESPACE_LABEL, NamespacePolicies, ObjectName, Origin,
        Pod, PolicyDirection, PolicyPort, PolicyRule, PortRef, Service, ServicePort, Target,
        Unresolved,
    },
    finding::{
        Finding, FindingId, ObjectFault, PolicyCall, PolicyEnd, PolicyVerdict, ServiceFault,
        Severity,
    },
    net::{Endpoint, Proto},
    packet::Dns,
    time::Time,
};

use super::{
    client::pods_of,
    error::QuestionError,
    question::{End, Question},
};
use crate::{objects, outcome::Verdict};

const OPENSHIFT_DNS_PORT: u16 = 5353;

pub struct ObjectAnswer {
    pub verdict: Verdict,
    pub policy: Option<PolicyVerdict>,
    pub client: PolicyEnd,
    /// TO, with its namespace and port spelt out.
    pub called: String,
    /// One for each backend.
    pub calls: Vec<(PolicyCall, PolicyVerdict)>,
    pub findings: Vec<Finding>,
}

/// The cluster as it would be with the manifests applied.
pub struct DeclaredCluster {
    pub directory: Directory,
    /// The workloads that have `replicas: 0`, each with its namespace.
    pub scaled_to_zero: Vec<(String, Controller)>,
    /// There is no cluster, so the manifests have all the pods that there are.
    pub is_whole: bool,
    pub time: Time,
}

/// Where the call goes after DNAT, and what is wrong with its service.
#[derive(Default)]
struct Backends<'a> {
    called: String,
    all: Vec<(Party<'a>, u16, Proto)>,
    faults: Vec<(ObjectName, ServiceFault)>,
    /// kube-proxy gives the call the address of the node that it came to.
    is_masqueraded: bool,
    is_service: bool,
}

impl DeclaredCluster {
    pub fn answer(mut self, question: &Question) -> Result<ObjectAnswer, QuestionError> {
        let is_whole = self.is_whole;
        self.evaluate(question).map_err(|error| match error {
            QuestionError::Unresolved(Unresolved::Unknown { target, nearest })
                if is_whole && nearest.is_empty() =>
            {
                QuestionError::NotInManifests(target)
            }
            QuestionError::Unresolved(Unresolved::NoPods { target }) if is_whole => {
                QuestionError::NotInManifests(target)
            }
            other => other,
        })
    }

    /// A client that calls a service by its name has to look that up first, and an egress policy often forgets this. The DNS
    /// pods are taken to be as kubeadm makes them.
    fn denied_lookup(&self, client: Party) -> Option<ObjectFault> {
        let labels = Some([("k8s-app".to_owned(), "kube-dns".to_owned())].into());
        let server =
            Pod { labels, ..Pod::new(ObjectName::new("kube-system", "coredns"), Origin::Api) };
        let lookup = |port| {
            Connection {
                client,
                seen_as: None,
                server: Party::pod(&server, false),
                proto: Proto::UDP,
                port,
            }
            .verdict(&self.directory)
        };
        let PolicyVerdict::Denied(mut denial) = lookup(Dns::PORT) else { return None };
        denial.directions.retain(|it| it.direction == PolicyDirection::Egress);
        // A rule for that port with another peer may be for a cache on the node, or for DNS pods with other labels.
        let has_dns_port = |rule: &PolicyRule| {
            rule.ports.iter().any(|it| matches!(it, PolicyPort::Range { proto: Proto::UDP, first, last } if [Dns::PORT, OPENSHIFT_DNS_PORT].iter().any(|dns| (first..=last).contains(&dns))))
        };
        let denying = denial.directions.first()?;
        let own = &self.directory.namespace(&denying.pod.namespace)?.set.policies;
        let mut rules = own
            .iter()
            .filter(|it| denying.by.policies().contains(&it.name))
            .flat_map(|it| it.egress.iter().flatten());
        (!rules.any(has_dns_port)).then_some(ObjectFault::PolicyDenies(denial))
    }

    fn evaluate(&mut self, question: &Question) -> Result<ObjectAnswer, QuestionError> {
        if self.is_whole && self.directory.namespace("kube-system").is_none() {
            let (namespace, labels) = (
                "kube-system".to_owned(),
                Some([(NAMESPACE_LABEL.to_owned(), "kube-system".to_owned())].into()),
            );
            self.directory.apply(&ClusterFact::NamespacePolicies(Arc::new(NamespacePolicies {
                namespace,
                labels,
                ..NamespacePolicies::default()
            })));
        }
        let addresses = [&question.from, &question.to].map(|end| {
            if let End::Target(Target::Address(it, _)) = end { Some(*it) } else { None }
        });
        let endpoints = self.directory.services().flat_map(|it| &it.endpoints).map(|it| it.address);
        for address in Vec::from_iter(addresses.into_iter().flatten().chain(endpoints)) {
            if self.is_whole && self.directory.pod_name_at(address).is_none() {
                self.directory.apply(&ClusterFact::NoPodAt(address));
            }
        }
        let ipv6 = addresses.into_iter().flatten().next().map(|it| it.is_ipv6());
        let client = self.client(question, ipv6)?;
        let backends = self.backends(
            question,
            client,
            ipv6.or(client.address().map(|it| it.is_ipv6())).unwrap_or(false),
        )?;
        let seen_as =
            backends.is_masqueraded.then(|| self.entry_node(question, ipv6.unwrap_or(false)));
        let connections = backends.all.iter().map(|&(server, port, proto)| Connection {
            client,
            seen_as,
            server,
            proto,
            port,
        });
        let calls: Vec<_> =
            connections.map(|it| (it.call(), it.verdict(&self.directory))).collect();

        let mut faults = Vec::new();
        for (service, fault) in backends.faults {
            let severity = if matches!(fault, ServiceFault::TargetPortNumber { .. }) {
                Severity::Warning
            } else {
                Severity::Error
            };
            faults.push((ObjectFault::Service(service, fault), severity));
        }
        let is_in_doubt = faults.iter().any(|(fault, _)| is_other_protocol(fault));
        let is_broken = faults.iter().any(|(_, severity)| *severity == Severity::Error);
        for (_, verdict) in &calls {
            if let PolicyVerdict::Denied(denial) = verdict
                && let fault = ObjectFault::PolicyDenies(denial.clone())
                && faults.iter().all(|(known, _)| known.subject() != fault.subject())
            {
                faults.push((fault, Severity::Error));
            }
        }
        let is_named = backends.is_service
            && !matches!(question.to, End::Target(Target::Address(..)) | End::Node(..));
        let lookup = self
            .denied_lookup(client)
            .filter(|_| is_named && calls.iter().all(|(call, _)| call.port != Dns::PORT));
        faults.extend(lookup.map(|it| (it, Severity::Warning)));
        let verdicts = calls.iter().map(|(_, verdict)| match verdict {
            PolicyVerdict::Denied(_) => Verdict::Blocked,
            PolicyVerdict::Allowed if !is_in_doubt => Verdict::Leaves,
            _ => Verdict::Unknown,
        });
        let findings = faults.into_iter().zip(1..).map(|((fault, severity), id)| Finding {
            id: FindingId(id),
            ..objects::declared(fault, severity, None, self.time)
        });
        Ok(ObjectAnswer {
            verdict: if is_broken { Verdict::Blocked } else { Verdict::of_all(verdicts) },
            policy: objects::overall(calls.iter().map(|(_, verdict)| verdict.clone())),
            client: client.end(),
            called: backends.called,
            findings: findings.collect(),
            calls,
        })
    }

    fn client<'a>(
        &'a self,
        question: &'a Question,
        ipv6: Option<bool>,
    ) -> Result<Party<'a>, QuestionError> {
        Ok(match &question.from {
            _ if self.directory.node(&question.from_word).is_some() => {
                self.node(Some(&question.from_word), ipv6.unwrap_or(false))
            }
            End::Target(Target::Address(address, _)) => {
                Party::in_cluster(&self.directory, *address)
            }
            End::Target(name) => {
                let no_pods = || Unresolved::NoPods { target: name.to_string() };
                let pod = *self.pods(name)?.first().ok_or_else(no_pods)?;
                Party::pod(
                    pod,
                    ipv6.or(pod.addresses.first().map(IpAddr::is_ipv6)).unwrap_or(false),
                )
            }
            End::Node(name, _) => self.node(name.as_ref(), ipv6.unwrap_or(false)),
            End::Host => return Err(QuestionError::NeedsAddress(question.from.to_string())),
        })
    }

    /// A bare word may be a workload's name too, since manifests have those in place of pods.
    fn pods(&self, name: &Target) -> Result<Vec<&Pod>, QuestionError> {
        pods_of(&self.directory, name).or_else(|error| {
            let is_its = |pod: &&Pod| {
                let owner = pod.detail.as_ref().and_then(|it| it.controller.as_ref());
                owner.zip(name.query()).is_some_and(|(owner, query)| {
                    // `cronjob/backup` reads as a namespace and a name.
                    let has_kind = query
                        .namespace
                        .as_ref()
                        .is_some_and(|it| it.eq_ignore_ascii_case(&owner.kind));
                    (has_kind && query.name == owner.name)
                        || query.matches(&ObjectName::new(&pod.name.namespace, &owner.name))
                })
            };
            let mut pods: Vec<_> = self
                .directory
                .pods()
                .filter(is_its)
                .filter(|_| !matches!(name, Target::Service(_)))
                .collect();
            pods.sort_by_key(|it| &it.name);
            let is_one_workload = pods
                .first()
                .zip(pods.last())
                .is_some_and(|(first, last)| first.name.namespace == last.name.namespace);
            if is_one_workload { Ok(pods) } else { Err(error) }
        })
    }

    fn node<'a>(&'a self, name: Option<&'a String>, ipv6: bool) -> Party<'a> {
        let addresses =
            name.and_then(|it| self.directory.node(it)).into_iter().flat_map(|it| &it.internal_ips);
        Party::Node {
            name: name.map(|it| &**it),
            address: addresses.copied().find(|it| it.is_ipv6() == ipv6),
        }
    }

    fn entry_node<'a>(&'a self, question: &'a Question, ipv6: bool) -> Party<'a> {
        match &question.to {
            End::Node(name, _) => self.node(name.as_ref(), ipv6),
            End::Target(Target::Address(address, _))
                if self.directory.node_at(*address).is_some() =>
            {
                Party::in_cluster(&self.directory, *address)
            }
            _ => self.node(None, ipv6),
        }
    }

    fn backends<'a>(
        &'a self,
        question: &'a Question,
        client: Party,
        ipv6: bool,
    ) -> Result<Backends<'a>, QuestionError> {
        let directory = &self.directory;
        let (party, port) = match &question.to {
            End::Host => return Err(QuestionError::NeedsAddress(question.to_text())),
            End::Node(name, port) => (self.node(name.as_ref(), ipv6), *port),
            End::Target(Target::Address(address, port)) => {
                let has_it = |it: &&Service| {
                    it.addresses.contains(address)
                        && (it.cluster_ip(ipv6) == Some(*address)
                            || it.ports.iter().any(|own| Some(own.port) == *port))
                };
                if let Some(service) = directory.services().find(has_it) {
                    return self.of_service(
                        question,
                        service,
                        port.map(PortRef::Number),
                        client,
                        ipv6,
                    );
                }
                (Party::in_cluster(directory, *address), *port)
            }
            End::Target(target) => return self.of_name(question, target, client, ipv6),
        };
        let (port, proto) = complete(question, port.map(PortRef::Number), &[])?;
        match directory
            .service_on_node_port(port, proto.0)
            .filter(|_| matches!(party, Party::Node { .. }))
        {
            Some(service) => {
                self.of_service(question, service, Some(PortRef::Number(port)), client, ipv6)
            }
            None => Ok(Backends {
                called: question.to_text(),
                all: vec![(party, port, proto)],
                ..Backends::default()
            }),
        }
    }

    fn of_name<'a>(
        &'a self,
        question: &Question,
        target: &Target,
        client: Party,
        ipv6: bool,
    ) -> Result<Backends<'a>, QuestionError> {
        let wanted = match target {
            Target::Group(group) => group.port.clone(),
            other => other.query().and_then(|it| it.port.clone()),
        };
        let qualified = self.directory.qualify(target);
        if let Ok(Target::Service(query) | Target::Member(_, query)) = &qualified
            && let Some(service) = query.object_name().and_then(|it| self.directory.service(&it))
        {
            return self.of_service(question, service, wanted, client, ipv6);
        }
        let pods = self.pods(target).map_err(|error| {
            match qualified.map_err(|it| question.unresolved(it)) {
                Err(QuestionError::NeedsLookup(name)) => QuestionError::NeedsAddress(name),
                other => other.err().unwrap_or(error),
            }
        })?;
        let mut backends = Backends { called: question.to_text(), ..Backends::default() };
        for pod in pods {
            let ports = Vec::from_iter(
                pod.detail
                    .iter()
                    .flat_map(|it| it.ports())
                    .map(|it| (it.name.as_ref(), it.port, Proto(it.proto))),
            );
            let (port, proto) = complete(question, wanted.clone(), &ports)?;
            backends.all.push((Party::pod(pod, ipv6), port, proto));
        }
        Ok(backends)
    }

    fn of_service<'a>(
        &'a self,
        question: &Question,
        service: &'a Service,
        wanted: Option<PortRef>,
        client: Party,
        ipv6: bool,
    ) -> Result<Backends<'a>, QuestionError> {
        if service.detail.as_ref().is_some_and(|it| it.is_alias) {
            return Err(QuestionError::Alias(service.name.clone()));
        }
        let ports = Vec::from_iter(
            service.ports.iter().map(|it| (it.name.as_ref(), it.port, Proto(it.proto))),
        );
        let (number, proto) = complete(question, wanted, &ports)?;
        let balancer = service
            .detail
            .iter()
            .flat_map(|it| &it.balancer_addresses)
            .copied()
            .find(|it| it.is_ipv6() == ipv6);
        let called = Endpoint::new(balancer.unwrap_or(IpAddr::from([0; 4])), number, proto);
        let mut backends = Backends {
            called: format!("svc/{}:{number}", service.name),
            is_service: true,
            ..Backends::default()
        };
        // Clients of a headless service call its pods, on whichever port they are given.
        let direct = ServicePort {
            name: None,
            proto: proto.0,
            port: number,
            target_port: Some(PortRef::Number(number)),
            node_port: None,
        };
        let Some(port) = service.headless.then_some(&direct).or(service.port_at(called)) else {
            let no_such_port = || Unresolved::NoSuchPort {
                target: format!("svc/{}", service.name),
                port: PortRef::Number(number),
                ports: service.ports.iter().map(|it| it.port.to_string()).collect(),
            };
            backends.faults.push((
                service.name.clone(),
                services::other_protocol(service, called).ok_or_else(no_such_port)?,
            ));
            return Ok(backends);
        };
        let mut fault = self.serve(service, port, ipv6, &mut backends.all);
        let mapping = service
            .port(number, proto.0)
            .filter(|it| service.headless && it.target_port != direct.target_port);
        if let (Some(mapping), Some(ServiceFault::TargetPortNumber { .. })) = (mapping, &fault) {
            fault = Some(ServiceFault::Headless(mapping.clone()));
        }
        // A network that routes cluster IPs is rare, but whoever gives such an address may have one.
        let is_by_name = !matches!(question.to, End::Target(Target::Address(..)));
        match (client, service.detail.as_ref().is_none_or(|it| it.is_exposed)) {
            (Party::Outside(source), true) => {
                backends.is_masqueraded = !service.external_local;
                fault = services::outside_source_ranges(service, source)
                    .filter(|_| port.port == number)
                    .or(fault);
            }
            (Party::Outside(_), false) if is_by_name => fault = Some(ServiceFault::NotExposed),
            _ => {}
        }
        backends.faults.extend(fault.map(|it| (service.name.clone(), it)));
        Ok(backends)
    }

    /// Adds the backends of one port. Returns what is wrong with those, or why there are none.
    fn serve<'a>(
        &'a self,
        service: &'a Service,
        port: &ServicePort,
        ipv6: bool,
        all: &mut Vec<(Party<'a>, u16, Proto)>,
    ) -> Option<ServiceFault> {
        let (directory, proto) = (&self.directory, Proto(port.proto));
        let Some(mut search) = PodSearch::new(service) else {
            all.extend(
                service
                    .backends(port, ipv6)
                    .into_iter()
                    .map(|it| (Party::in_cluster(directory, it.address), it.port, proto)),
            );
            return None;
        };
        let mut pods: Vec<_> = directory.pods().collect();
        pods.sort_by_key(|it| &it.name);
        let stopped_workload = |pod: &Pod| {
            let owner = pod.detail.as_ref()?.controller.as_ref()?;
            self.scaled_to_zero
                .iter()
                .find(|(namespace, it)| *namespace == pod.name.namespace && it == owner)
                .map(|(_, it)| it.clone())
        };
        let (stopped, running): (Vec<&Pod>, Vec<_>) =
            pods.into_iter().partition(|it| stopped_workload(it).is_some());
        running.iter().for_each(|it| search.consider(it));
        let serving = running.iter().filter(|it| search.selects(it) && it.ready != Some(false));
        let serving: Vec<_> =
            serving.filter_map(|pod| Some((*pod, services::target_port(port, pod)?))).collect();
        all.extend(serving.iter().map(|(pod, number)| (Party::pod(pod, ipv6), *number, proto)));
        if !serving.is_empty() {
            return serving.iter().find_map(|(pod, _)| services::undeclared_port(port, pod));
        }
        let scaled_down = stopped
            .into_iter()
            .find(|it| search.selects(it) && !search.has_match())
            .and_then(stopped_workload);
        scaled_down
            .map(ServiceFault::NoReplicas)
            .or_else(|| services::why_empty(directory, service, &search.finish(), port))
    }
}

/// The pod declares the `targetPort`'s number for the other protocol only. That is far likelier a slip than a port left out.
fn is_other_protocol(fault: &ObjectFault) -> bool {
    let ObjectFault::Service(_, ServiceFault::TargetPortNumber { port, declared, .. }) = fault
    else {
        return false;
    };
    declared.iter().any(|it| port.target_port == Some(PortRef::Number(it.port)))
}

/// Fills in the port or the protocol from the ports that are declared, where the question leaves them open.
fn complete(
    question: &Question,
    wanted: Option<PortRef>,
    declared: &[(Option<&String>, u16, Proto)],
) -> Result<(u16, Proto), QuestionError> {
    if let Some(proto) = question.proto.filter(|it| it.is_icmp()) {
        return Ok((0, proto));
    }
    let is_meant = |(name, ..): &&(Option<&String>, u16, Proto)| !matches!(&wanted, Some(PortRef::Name(it)) if *name != Some(it));
    let mut numbers = Vec::from_iter(declared.iter().filter(is_meant).map(|(_, port, _)| *port));
    numbers.sort();
    numbers.dedup();
    let ports = || {
        Vec::from_iter(declared.iter().map(|(name, port, _)| {
            name.map_or(port.to_string(), |name| format!("{port} ({name})"))
        }))
    };
    let to = question.to_text();
    let port = match (&wanted, question.scheme_port, &numbers[..]) {
        (Some(PortRef::Number(port)), ..) => *port,
        (None, Some(port), _) | (_, _, &[port]) => port,
        (Some(name), ..) => {
            return Err(
                Unresolved::NoSuchPort { target: to, port: name.clone(), ports: ports() }.into()
            );
        }
        (None, ..) => {
            let example = numbers.first().copied().unwrap_or(80);
            let example = if to.contains(':') {
                format!("[{to}]:{example}")
            } else {
                format!("{to}:{example}")
            };
            return Err(QuestionError::NoPort { to, example, ports: ports() });
        }
    };
    let usual = if port == Dns::PORT { Proto::UDP } else { Proto::TCP };
    let protos = declared.iter().filter(is_meant).filter(|it| it.1 == port).map(|it| it.2);
    Ok((port, question.proto.or(protos.min_by_key(|it| *it != usual)).unwrap_or(usual)))
}
