//! What Kubernetes' objects show to be behind a finding. It takes the place of the cause's message and fix, and keeps its
//! evidence.

use std::time::Duration;

use tracer_model::{
    cluster::{
        ContainerExit, DnsPolicy, EndpointPort, LabelSelector, ObjectName, Pod, ServicePort,
    },
    finding::{
        Cause, Culprit, DnsClient, Finding, Flaw, ForeignNameserver, Lifecycle, LifecyclePhase,
        MissingName, NameLikeness, NearestPod, ObjectFault, ServiceFault,
    },
    net::Proto,
};

use super::{
    draft::{
        CulpritKind, CulpritText, EvidenceLabel::*, Wording, counted, duration, list, on_node,
    },
    policies, stale,
};

/// The message, the culprit if it is an object, and the fix.
pub(super) type Account = (String, Option<String>, String);

pub(super) fn add(wording: &mut Wording, finding: &Finding) {
    let Some(fault) = finding.object.as_deref() else { return };
    if matches!(finding.cause, Cause::Simulated(_))
        || (finding.witness.is_some()
            && matches!(fault, ObjectFault::ContainerExited { .. } | ObjectFault::Throttled(_)))
    {
        let symptom = std::mem::take(&mut wording.message);
        wording.add(if finding.witness.is_some() { Seen } else { Call }, symptom);
    }
    if let (Cause::Declared(..), Some([client, service, backend])) =
        (&finding.cause, finding.ends())
    {
        let sent_to =
            if backend.at == service.at { String::new() } else { format!(", sent to {backend}") };
        wording.add(
            Call,
            format!("{} from {} to {service}{sent_to}", service.at.proto, client.at.address),
        );
    }
    let (message, culprit, fix) = match fault {
        ObjectFault::PolicyDenies(denial) => {
            policies::add_denial(wording, denial);
            policies::add_manifest(wording, denial);
            (
                policies::headline(denial),
                Some(policies::culprit(denial)),
                policies::fix(denial, wording.manifest.is_some()),
            )
        }
        ObjectFault::DropsAllowed(call) => {
            wording.add(Policy, "the NetworkPolicies and the admin policies allow it, and the CNI has no policy objects of its own".to_owned());
            let fix = "read the log of the CNI's agent on the node that drops it, and restart that agent if it no longer syncs";
            (
                format!(
                    "the dataplane drops {}, which the network policies allow",
                    policies::call(call)
                ),
                None,
                fix.to_owned(),
            )
        }
        ObjectFault::PassesDenied(denial) => {
            policies::add_denial(wording, denial);
            let fix = "see that the CNI enforces network policies at all (flannel and kubenet do not), and that its agent runs on both pods' nodes";
            (
                format!(
                    "the dataplane passes {}, which the network policies deny",
                    policies::call(&denial.call)
                ),
                None,
                fix.to_owned(),
            )
        }
        ObjectFault::Service(name, fault) => service(wording, name, fault),
        ObjectFault::StaleServices { stale, agents, now } => {
            stale::services(wording, stale, agents, *now)
        }
        ObjectFault::StalePeers { peers, agents, now } => {
            stale::peers(wording, peers, agents, *now)
        }
        ObjectFault::Nameserver(found) => nameserver(wording, found),
        ObjectFault::NameNotFound(missing) => return missing_name(wording, missing),
        ObjectFault::Lifecycle(found) => lifecycle(wording, found),
        ObjectFault::ContainerExited { pod, container } => exit(wording, pod, container),
        ObjectFault::Throttled(it) => {
            let periods = format!("{} of {} periods", it.throttled_periods, it.periods);
            wording.add(
                Node,
                format!(
                    "cpu.stat of its cgroup: throttled in {periods}, within {}",
                    duration(it.span)
                ),
            );
            let text = format!("the CPU limit of {}", it.process);
            (
                format!("{} is throttled by its CPU limit, and does not keep up", it.process),
                Some(text),
                "raise or remove the container's resources.limits.cpu, or run more replicas"
                    .to_owned(),
            )
        }
    };
    (wording.message, wording.fix) = (on_node(finding.node.as_deref(), message), fix);
    // Deleting a rule or a route would only last until the agent's next sync, or undo what the objects ask for.
    wording.remedy = None;
    wording.is_seen |= !matches!(fault, ObjectFault::PolicyDenies(_) | ObjectFault::Nameserver(_));
    if let Some(text) = culprit {
        let is_dropping_rule =
            matches!(finding.culprit.as_deref(), Some(Culprit { flaw: Flaw::Rule { .. }, .. }));
        let has_rule = wording.evidence.iter().any(|(label, _)| *label == Rule);
        if let Some(searched) = wording.culprit.take().filter(|_| is_dropping_rule && !has_rule) {
            wording.add(Rule, searched.text);
        }
        wording.culprit = Some(CulpritText {
            kind: CulpritKind::Object,
            node: finding.seen_on.clone(),
            pod: None,
            text,
        });
        wording.is_culprit_told = true;
    }
}

fn container_ports(all: &[EndpointPort]) -> String {
    let one = |it: &EndpointPort| {
        format!(
            "{} {}{}",
            Proto(it.proto),
            it.port,
            it.name.as_ref().map(|it| format!(" ({it})")).unwrap_or_default()
        )
    };
    if all.is_empty() { "no ports".to_owned() } else { list(all.iter().map(one)) }
}

fn service(wording: &mut Wording, name: &ObjectName, fault: &ServiceFault) -> Account {
    let target =
        |it: &ServicePort| it.target_port.as_ref().map_or(it.port.to_string(), ToString::to_string);
    let (message, field, fix) = match fault {
        ServiceFault::SelectorMatchesNothing { selector, nearest } => {
            let fix = match nearest {
                Some(NearestPod { name: pod, misses }) if misses.is_empty() => {
                    wording.add(Object, format!("{pod} has those labels, but a service selects only in its own namespace"));
                    "put the service and its pods in one namespace"
                }
                Some(NearestPod { name: pod, misses }) => {
                    let misses = Vec::from_iter(
                        misses.iter().map(|it| policies::label_miss("that pod", it)),
                    );
                    wording.add(Object, format!("nearest is {pod}: {}", misses.join("; ")));
                    "correct the service's spec.selector, or the labels in the pods' template"
                }
                None => {
                    "see that its workload exists and has replicas, and compare spec.selector with `kubectl get pods --show-labels`"
                }
            };
            (
                format!(
                    "the selector {} of service {name} matches no pod",
                    LabelSelector::of(selector)
                ),
                "spec.selector",
                fix.to_owned(),
            )
        }
        ServiceFault::TargetPortName { port, pod, declared } => {
            wording.add(Object, format!("{pod} declares {}", container_ports(declared)));
            let message = format!(
                "service {name} has the targetPort {}, and no container of its pods has a {} port of that name",
                target(port),
                Proto(port.proto)
            );
            (
                message,
                "targetPort",
                "give the targetPort and the containerPort the same name and protocol".to_owned(),
            )
        }
        ServiceFault::TargetPortNumber { port, pod, declared } => {
            wording.add(Object, format!("{pod} declares {}", container_ports(declared)));
            let message = format!(
                "service {name} has the targetPort {} with protocol {}, which its pods do not declare",
                target(port),
                Proto(port.proto).to_string().to_uppercase()
            );
            (
                message,
                "targetPort",
                "set the service's targetPort and protocol to what the container listens on"
                    .to_owned(),
            )
        }
        ServiceFault::Protocol { called, declared } => {
            let wanted = called.proto.to_string().to_uppercase();
            let message = format!(
                "service {name} has port {} with protocol {}, and the call is {wanted}",
                called.port,
                declared.to_string().to_uppercase()
            );
            (
                message,
                "protocol",
                format!(
                    "set protocol: {wanted} on that port, or add a second port with it; the default is TCP"
                ),
            )
        }
        ServiceFault::NotReady(pods) => {
            pods.iter().for_each(|pod| wording.add(Object, pod_state(pod)));
            (
                format!("no pod of service {name} is ready"),
                "the pods' status.conditions",
                "see why that condition fails, with kubectl describe pod and the pod's log"
                    .to_owned(),
            )
        }
        ServiceFault::Headless(port) => {
            let message = format!(
                "service {name} is headless, so nothing translates port {} to its targetPort {}",
                port.port,
                target(port)
            );
            (
                message,
                "spec.clusterIP",
                "call the pods' own port, or give the service a cluster IP".to_owned(),
            )
        }
        ServiceFault::NotExposed => (
            format!(
                "service {name} has only a cluster IP, which no machine outside the cluster can call"
            ),
            "spec.type",
            "set type: NodePort or LoadBalancer, or ask about the ingress controller's pods"
                .to_owned(),
        ),
        ServiceFault::NoReplicas(owner) => (
            format!(
                "service {name} selects the pods of {} {}, which has replicas: 0",
                owner.kind, owner.name
            ),
            "its workload's spec.replicas",
            "give that workload a replica".to_owned(),
        ),
        ServiceFault::SourceRanges { ranges, source } => {
            wording.add(Object, format!("loadBalancerSourceRanges: {}", list(ranges)));
            (
                format!("the loadBalancerSourceRanges of service {name} do not include {source}"),
                "spec.loadBalancerSourceRanges",
                "add the client's range there, if it is meant to call".to_owned(),
            )
        }
    };
    (message, Some(format!("service {name}: {field}")), fix)
}

pub(super) fn pod_state(pod: &Pod) -> String {
    let Some(detail) = &pod.detail else { return pod.name.to_string() };
    let mut parts = Vec::from_iter(detail.terminating.map(|_| "it is terminating".to_owned()));
    parts.extend(detail.failing.as_ref().map(ToString::to_string));
    for container in &detail.containers {
        let name = &container.name;
        match &container.waiting {
            Some(reason) => parts.push(format!("container {name} waits in {reason}")),
            None if container.has_readiness_probe
                && !container.is_ready
                && container.started.is_some() =>
            {
                parts.push(format!("container {name} fails its readinessProbe"))
            }
            None => {}
        }
        if let Some(exit) = container.last_exit.as_ref().filter(|_| !container.is_ready) {
            parts.push(format!(
                "container {name} last exited with {} ({})",
                exit.status, exit.reason
            ));
        }
    }
    let state = match (parts.is_empty(), pod.ready) {
        (true, Some(true)) => "running and ready".to_owned(),
        (true, _) => "not ready".to_owned(),
        _ => parts.join("; "),
    };
    let restarts: u32 = detail.containers.iter().map(|it| it.restarts).fold(0, u32::saturating_add);
    let restarts = if restarts > 0 {
        format!(", {}", counted(restarts.into(), "restart"))
    } else {
        String::new()
    };
    format!("{}: {state}{restarts}", pod.name)
}

fn add_dns_policy(wording: &mut Wording, client: Option<&DnsClient>) {
    wording
        .evidence
        .extend(client.map(|it| (Object, format!("{} has dnsPolicy: {}", it.pod, it.policy))));
}

fn nameserver(
    wording: &mut Wording,
    ForeignNameserver { nameserver, cluster_dns, client }: &ForeignNameserver,
) -> Account {
    add_dns_policy(wording, client.as_ref());
    let service = cluster_dns.at.address;
    let fix = match client.as_ref().map(|it| it.policy) {
        Some(DnsPolicy::None) => format!("correct the pod's dnsConfig.nameservers, or use {service}"),
        Some(DnsPolicy::Default) => "that policy gives the pod its node's resolv.conf; use dnsPolicy: ClusterFirst, or repair that nameserver".to_owned(),
        _ => format!("unless that nameserver is meant, set the kubelet's clusterDNS (--cluster-dns) to {service}, restart the kubelet, and have the pods made again"),
    };
    let name = cluster_dns.name.as_ref().map_or(String::new(), |it| format!(" {it}"));
    let message = format!(
        "the pod's nameserver {nameserver} is no service's address, and the cluster's DNS service{name} is at {service}"
    );
    (message, Some(format!("nameserver {nameserver} in the pod's resolv.conf")), fix)
}

fn missing_name(
    wording: &mut Wording,
    MissingName { nearest, client, bypassed, is_from_node }: &MissingName,
) {
    add_dns_policy(wording, client.as_ref());
    if let Some(dns) = bypassed {
        wording
            .add(Object, format!("the cluster's DNS service is {dns}, and was not the one asked"));
    }
    let Some(nearest) = nearest else { return };
    let ObjectName { namespace, name } = &nearest.name;
    let (evidence, fix) = match nearest.likeness {
        NameLikeness::Exact => ("exists", match (bypassed, is_from_node) {
            (Some(_), true) => "a hostNetwork pod asks the cluster's DNS only with dnsPolicy: ClusterFirstWithHostNet".to_owned(),
            (Some(_), false) => "have the pod ask the cluster's DNS: set dnsPolicy: ClusterFirst, and check the kubelet's clusterDNS".to_owned(),
            (None, _) => "check the cluster's domain in the name and in the search path; a headless service has no record while no pod of it is ready".to_owned(),
        }),
        NameLikeness::OtherNamespace => ("is in another namespace", format!("call it {name}.{namespace}")),
        NameLikeness::Misspelt { is_elsewhere: false, .. } => ("has nearly that name", format!("correct the name to {name}")),
        NameLikeness::Misspelt { is_elsewhere: true, .. } => ("has nearly that name, in another namespace", format!("correct the name to {name}.{namespace}")),
    };
    wording.add(Object, format!("service {} {evidence}", nearest.name));
    wording.fix = fix;
}

fn lifecycle(
    wording: &mut Wording,
    Lifecycle { phase, service, workload, backend, gap, has_safeguard }: &Lifecycle,
) -> Account {
    let pods = match workload {
        Some((namespace, owner)) => {
            format!("the pods of {} {namespace}/{}", owner.kind, owner.name)
        }
        None => format!("the pods of {service}"),
    };
    let (message, evidence, fix) = match phase {
        LifecyclePhase::Stopping => (
            format!("{pods} stop listening before they leave the endpoints"),
            match *gap {
                Some(Duration::ZERO) => {
                    format!("{backend} was still sent calls after it had stopped listening")
                }
                Some(gap) => {
                    format!("{backend} stopped listening at least {} before it left", duration(gap))
                }
                None => format!("{backend} is terminating, and this node still sends it calls"),
            },
            match has_safeguard {
                Some(true) => {
                    "lengthen the container's preStop delay, and its terminationGracePeriodSeconds with it"
                }
                _ => {
                    "add a preStop delay to the container (lifecycle.preStop.sleep.seconds: 10), so that it serves until every node has dropped it"
                }
            },
        ),
        LifecyclePhase::Starting => (
            format!("{pods} get calls before they listen"),
            match gap {
                Some(gap) => format!(
                    "{backend} first answered {} after it joined the endpoints",
                    duration(*gap)
                ),
                None => {
                    format!("{backend} has just joined the endpoints, and has not answered yet")
                }
            },
            match has_safeguard {
                Some(true) => {
                    "have the container's readinessProbe test the port that the service calls"
                }
                _ => {
                    "add a readinessProbe for that port to the container, so that it joins only once it listens"
                }
            },
        ),
    };
    wording.add(Object, evidence);
    let lack = if *phase == LifecyclePhase::Stopping { "preStop hook" } else { "readinessProbe" };
    wording.evidence.extend(
        (*has_safeguard == Some(false)).then(|| (Object, format!("its container has no {lack}"))),
    );
    (message.clone(), Some(message), fix.to_owned())
}

fn exit(
    wording: &mut Wording,
    pod: &ObjectName,
    container: &tracer_model::cluster::Container,
) -> Account {
    let subject = format!("container {} of {pod}", container.name);
    let is_oom =
        container.last_exit.as_ref().is_some_and(|it| it.reason == ContainerExit::OOM_KILLED);
    if let Some(ContainerExit { reason, status, time }) = &container.last_exit {
        let restarts = counted(container.restarts.into(), "restart");
        wording.add(
            Object,
            format!(
                "it exited at {} with status {status} ({reason}), and has had {restarts}",
                time.timestamp()
            ),
        );
    }
    let (message, fix) = match is_oom {
        true => (
            format!("{subject} was OOM-killed"),
            "raise its resources.limits.memory, or find what makes it grow",
        ),
        false => (
            format!("{subject} has exited, and is being restarted"),
            "read why with kubectl logs --previous, and see if its livenessProbe fails",
        ),
    };
    (message.clone(), Some(message), fix.to_owned())
}
