//! A call that fails in the model, and what keeps the model from telling.

use tracer_model::{
    cluster::ServiceEndpoint,
    finding::{Failure, FailureDetail, Finding, Place, Prediction, SimulatedFailure},
    net::Proto,
    record::TrafficPolicy,
};
use tracer_reach::{Obstacle, UnknownReason};

use super::{
    draft::{CulpritKind, CulpritText, EvidenceLabel::*, Wording, list},
    failure::{advice, describe, input, who},
    sockets,
};

/// How and where a call fails. `is_named` is whether there are several nodes to tell apart.
pub(crate) fn failure(
    Prediction { node, pod, failure, .. }: &Prediction,
    is_named: bool,
) -> String {
    describe(
        failure,
        &who(&Place { node: node.clone().unwrap_or_default(), pod: pod.clone() }, is_named),
    )
}

pub(super) fn simulated(call: &SimulatedFailure, finding: &Finding) -> Wording {
    let SimulatedFailure { client, service, backend, prediction, length, others, .. } = call;
    let is_in_pod = prediction.pod.is_some();
    let mut wording = Wording {
        message: failure(prediction, finding.node.is_some()),
        fix: advice(&prediction.failure, is_in_pod, false).to_owned(),
        ..Wording::default()
    };
    let from =
        if client.at.address.is_unspecified() { String::new() } else { format!("from {client} ") };
    let sent_to =
        if backend.at == service.at { String::new() } else { format!(", sent to {backend}") };
    wording.add(Call, format!("{} {from}to {service}{sent_to}", service.at.proto));
    if let Some(length) = length {
        wording.add(Call, format!("its handshake works, and a packet of {length} bytes does not"));
    }
    prediction.inputs.iter().for_each(|it| wording.add(Node, input(it, is_in_pod)));
    if !others.is_empty() {
        wording.add(Also, format!("calls to {} fail in the same way", list(others)));
    }
    if prediction.failure.is_beyond_the_nodes() && finding.culprit.is_none() {
        wording.add(
            Also,
            "a network outside that is set up for such packets would carry them; --call shows it"
                .to_owned(),
        );
    }
    if let Some(detail) = &call.detail {
        add_detail(&mut wording, detail, call, finding);
    }
    if wording.fix.is_empty() {
        wording.fix = "no single change cures it in the model; make the call with `viptrace why --call`, which traces it".to_owned();
    }
    wording
}

fn add_detail(
    wording: &mut Wording,
    detail: &FailureDetail,
    call: &SimulatedFailure,
    finding: &Finding,
) {
    let (called, backend) = (call.service.at, &call.backend);
    let pod = call
        .prediction
        .pod
        .as_ref()
        .map(|it| it.name.as_ref().map_or(it.link.clone(), ToString::to_string));
    let culprit = |kind, text| Some(CulpritText { kind, node: finding.seen_on.clone(), pod, text });
    match detail {
        FailureDetail::NoEndpoints { service, endpoints, local_policy } => {
            let service = service.as_ref().map_or(called.to_string(), ToString::to_string);
            wording.culprit = culprit(
                CulpritKind::Object,
                format!("service {service} has no endpoint for this call"),
            );
            no_endpoints(
                wording,
                &service,
                endpoints,
                *local_policy,
                call.prediction.failure == Failure::NoRealServer,
            );
        }
        FailureDetail::NoSuchPort { service, ports } => {
            wording.culprit = culprit(
                CulpritKind::Object,
                format!("service {service} lacks the port that is called"),
            );
            wording.message = match called.proto.has_ports() {
                true => format!("{service} has no {} port {}", called.proto, called.port),
                false => {
                    format!("{service} is a service, whose address answers on its ports alone")
                }
            };
            wording.add(
                Node,
                format!(
                    "its ports: {}",
                    list(ports.iter().map(|it| format!("{} {}", Proto(it.proto), it.port)))
                ),
            );
            wording.fix = "call one of its ports, not a targetPort, or add this one to the service"
                .to_owned();
        }
        FailureDetail::Listeners(_) if called.proto.is_icmp() => {
            wording.message = format!("{backend} ignores echo requests");
            wording.fix = "ask about a port on which it listens".to_owned();
        }
        FailureDetail::Listeners(all) => {
            wording.message = format!("nothing listens on {} {backend}", called.proto);
            let listening = if all.is_empty() {
                "nothing".to_owned()
            } else {
                list(all.iter().map(sockets::describe))
            };
            wording.add(Node, format!("listening there: {listening}"));
            wording.fix = "see that the server runs, and that this is its port; a service sends calls to its targetPort".to_owned();
            if let Some(other) = all
                .iter()
                .find(|it| (it.at.proto, it.at.port) == (backend.at.proto, backend.at.port))
            {
                let text =
                    format!("{}, and not on {}", sockets::describe(other), backend.at.address);
                wording.culprit = culprit(CulpritKind::Socket, text);
                wording.fix = format!(
                    "have the server listen on {}, or on all addresses",
                    backend.at.address
                );
            }
        }
    }
}

fn no_endpoints(
    wording: &mut Wording,
    service: &str,
    endpoints: &[ServiceEndpoint],
    local_policy: Option<TrafficPolicy>,
    is_ipvs: bool,
) {
    let named = |it: &ServiceEndpoint| {
        it.pod.as_ref().map_or(it.address.to_string(), |pod| format!("{pod} ({})", it.address))
    };
    let [ready, not_ready] = [true, false]
        .map(|wanted| list(endpoints.iter().filter(|it| it.ready == wanted).map(named)));
    for (label, all) in [("ready", &ready), ("not ready", &not_ready)]
        .into_iter()
        .filter(|(_, all)| !all.is_empty())
    {
        wording.add(Node, format!("{label}: {all}"));
    }
    (wording.message, wording.fix) = match (ready.is_empty(), local_policy, is_ipvs) {
        (false, Some(policy), _) => (
            format!("{service} has no ready endpoint on this node, and its {policy} is Local"),
            "run one of its pods on this node, or set that policy to Cluster".to_owned(),
        ),
        (false, None, true) => (
            format!("IPVS has no real server for {service} on this node"),
            "see in the log of kube-proxy on this node why it has not written them".to_owned(),
        ),
        _ => (
            format!("{service} has no ready endpoint that this node may use"),
            "see why its pods are not ready (kubectl describe pod), and that the service's selector matches them (kubectl \
             get endpointslices)"
                .to_owned(),
        ),
    };
}

/// What is in the model's way.
pub(crate) fn doubt(place: &Place, doubt: &UnknownReason, is_named: bool) -> String {
    let who = who(place, is_named);
    match doubt {
        UnknownReason::Model(Obstacle::Unread(part)) => {
            format!("the snapshot of {who} lacks {part}")
        }
        UnknownReason::Model(Obstacle::Interface(link)) => {
            format!("the model does not know what {link} of {who} does with a packet")
        }
        UnknownReason::Model(Obstacle::Program(link)) => {
            format!("a BPF program on {link} of {who} decides")
        }
        UnknownReason::Model(Obstacle::Rule(rule)) => {
            format!(
                "no snapshot tells what this rule of {who} does with it: {}, table {}: {}",
                rule.backend, rule.table, rule.text
            )
        }
        UnknownReason::Model(Obstacle::Route) => {
            format!("{who} routes it by its TOS or its source, or encapsulates it")
        }
        UnknownReason::Model(Obstacle::Ipsec) => format!("{who} hands it to IPsec"),
        UnknownReason::Model(Obstacle::TooComplex) => {
            "it can take more paths than are followed".to_owned()
        }
        UnknownReason::Guess => {
            format!("it works or fails in {who} by something that no snapshot tells")
        }
        UnknownReason::SocketProgram => {
            format!("a BPF program of {who} may change the address at connect()")
        }
        UnknownReason::Sidecar(port) => {
            format!("{who} redirects it to a proxy on port {port}, which makes a call of its own")
        }
        UnknownReason::Gateway(gateway) => {
            format!(
                "{who} sends it by the gateway {gateway}, which it has never resolved, in place of straight to a machine on its link"
            )
        }
        UnknownReason::NoServiceRules => {
            format!(
                "{who} has no rules for any service, so if this is a service's address, nothing translates it; run viptrace check"
            )
        }
    }
}
