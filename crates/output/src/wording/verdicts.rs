//! The verdicts of `why` and the proofs of `check`.

use tracer_model::{finding::PolicyVerdict, record::CallResult};
use tracer_reach::{
    Answer, AnswerBasis, CallCounts, ObjectAnswer, PathEnd, PredictedPath, Proof, ProofResult,
    Requirement, Untested, Verdict,
};

use super::{
    draft::{counted, list},
    policies,
    programs::errno,
    simulated::{doubt, failure},
};

/// Linux's number, since a capture may be read on another system.
const ECONNREFUSED: i32 = 111;

/// What becomes of the call on one path.
pub(crate) fn path_end(path: &PredictedPath, is_named: bool) -> String {
    match &path.end {
        PathEnd::Answered => "the reply comes back".to_owned(),
        PathEnd::Leaves { is_outside_pod_network: true, .. } => {
            "it leaves for an address outside every pod network, which is right only for a hostNetwork pod or an external endpoint".to_owned()
        }
        PathEnd::Leaves { has_pod_source: true, .. } => {
            "it leaves with no SNAT, so it is answered only if the network routes pods' addresses back".to_owned()
        }
        PathEnd::Leaves { .. } => "it leaves in good order, and an answer would get back".to_owned(),
        PathEnd::Fails(prediction) => {
            let length = path.length.map(|it| format!("at {it} bytes, ")).unwrap_or_default();
            length + &failure(prediction, is_named)
        }
        PathEnd::Declared => "by Kubernetes' objects, it gets no answer".to_owned(),
        PathEnd::Unknown(place, why) => doubt(place, why, is_named),
    }
}

/// The sentence of the last line.
pub(crate) fn verdict(answer: &Answer) -> String {
    let client = match answer.client.at.address.is_unspecified() {
        true => answer.client.name.as_ref().map_or("the client".to_owned(), ToString::to_string),
        false => answer.client.to_string(),
    };
    let mut called: Vec<_> = answer.paths.iter().map(|it| &it.called).collect();
    called.dedup();
    let called = list(called);
    let is_predicted = answer.basis == AnswerBasis::Predicted;
    let (failing, all) = match is_predicted {
        true => {
            (answer.paths.iter().filter(|it| it.verdict.is_failure()).count(), answer.paths.len())
        }
        false => (
            answer.calls.iter().filter(|it| it.observed().is_some_and(Verdict::is_failure)).count(),
            answer.calls.len(),
        ),
    };
    let unknown = answer.paths.iter().find(|it| it.verdict == Verdict::Unknown);
    let obstacle = unknown.map(|it| path_end(it, answer.has_several_nodes)).unwrap_or_default();
    match answer.verdict {
        _ if let Some(name) = &answer.unresolved => match failing {
            0 => format!(
                "{called} has no address for {name}, under any of the client's search domains"
            ),
            _ => format!("{client} cannot look {name} up at {called}"),
        },
        Verdict::Reachable => format!("{client} reaches {called}"),
        Verdict::Leaves => format!(
            "nothing on the known nodes keeps {client} from {called}. --call tests the rest of the way"
        ),
        Verdict::Blocked => format!("{client} cannot reach {called}"),
        Verdict::Partial if failing < all => {
            format!("{client} reaches {called} only in part: {failing} of {all} backends fail")
        }
        Verdict::Partial => format!("only some calls from {client} reach {called}"),
        Verdict::Unknown if is_predicted => {
            format!("{obstacle}. --call makes the call and traces it")
        }
        Verdict::Unknown => format!("the handshake was answered, but {obstacle}"),
    }
}

/// The same, for `why --objects`.
pub(crate) fn object_verdict(answer: &ObjectAnswer) -> String {
    let (client, called) = (policies::end(&answer.client), &answer.called);
    match (answer.verdict, &answer.policy) {
        (Verdict::Blocked, _) => format!("by these objects, {client} cannot reach {called}"),
        (Verdict::Partial, _) => {
            format!("by these objects, {client} reaches only some backends of {called}")
        }
        (Verdict::Unknown, Some(unknown @ PolicyVerdict::Unknown(_))) => policies::verdict(unknown),
        (Verdict::Unknown, Some(_)) => format!(
            "the policies let {client} call {called}, whose pods may not listen with that protocol"
        ),
        (Verdict::Unknown, None) => format!(
            "{called} has no selector and no EndpointSlice, so its backends are not known; add its slice"
        ),
        (Verdict::Leaves | Verdict::Reachable, _) => format!(
            "these objects let {client} reach {called}. No node's datapath is part of this answer"
        ),
    }
}

pub(crate) fn tally(tally: &CallCounts) -> Option<String> {
    let answered = (tally.answered > 0).then(|| format!("{} answered", tally.answered));
    let failed = tally.failure.map(|failure| match failure {
        CallResult::Failed(ECONNREFUSED) => format!("{} refused", tally.failed),
        CallResult::Failed(error) => format!("{} failed with {}", tally.failed, errno(error)),
        CallResult::Answered | CallResult::Unanswered => format!("{} unanswered", tally.failed),
    });
    Some(list(answered.into_iter().chain(failed))).filter(|it| !it.is_empty())
}

pub(crate) fn requirement(proof: &Proof) -> String {
    let name = match proof.requirement {
        Requirement::PodToPod => "pod to pod",
        Requirement::PodToService => "pod to pod by a service",
        Requirement::PodToItself => "pod to itself by a service",
        Requirement::PodToDns => "pod to the DNS service",
        Requirement::PodToApi => "pod to the API service",
        Requirement::PodToPeers => "pod to other nodes' pods",
        Requirement::PeersToPod => "other nodes' pods to pod",
        Requirement::PodToOutside => "pod to the outside",
        Requirement::NodeToPod => "node to pod",
        Requirement::NodeToService => "node to a service",
    };
    if proof.ipv6 { format!("{name}, IPv6") } else { name.to_owned() }
}

/// A word for the result, which is also the JSON's, and what more there is to say.
pub(crate) fn proof(proof: &Proof) -> (&'static str, String) {
    let calls = counted(proof.calls as u64, "path");
    let denied = if proof.denied > 0 {
        format!("; a network policy stops {}", proof.denied)
    } else {
        String::new()
    };
    match &proof.result {
        ProofResult::Works => ("works", format!("{calls}{denied}")),
        ProofResult::Leaves => ("leaves", format!("{calls}, as far as this node goes{denied}")),
        ProofResult::Fails => ("fails", format!("{} of {calls}{denied}", proof.failed)),
        ProofResult::Unknown(place, why) => ("unknown", doubt(place, why, false)),
        ProofResult::Untested(Untested::NoEndpoints) => {
            ("fails", "it has no ready endpoint".to_owned())
        }
        ProofResult::Untested(Untested::NoServiceRules) => {
            ("fails", "nothing translates services".to_owned())
        }
        ProofResult::Untested(why) => ("untested", untested(*why).to_owned()),
    }
}

fn untested(why: Untested) -> &'static str {
    match why {
        Untested::TooFewPods => "the node has too few pods",
        Untested::NoPeer => "no route, tunnel or Node object shows any",
        Untested::NoService | Untested::NoEndpoints | Untested::NoServiceRules => {
            "no such service is known"
        }
        Untested::NoLocalBackend => "no pod here backs a service",
        Untested::OpaquePath => "the model does not know the way by which they come",
        Untested::Denied => "a network policy stops the pods that were tried",
        Untested::Unprivileged => "the rules could not be read",
    }
}
