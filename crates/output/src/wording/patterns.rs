//! The words of the backend table, and what a finding's flows show together with others.

use tracer_analysis::{BackendStats, ClientStats, Summary, WaitingRequests};
use tracer_model::finding::{
    BackendPeers, BackendPlace, DelaySource, DisprovingFlow, NoAnswerClaim, Pattern, PortScan,
    SlowBackend,
};

use tracer_model::request::{RequestCounts, RequestOutcome};

use super::draft::{Wording, counted, duration, list};

pub(super) const OVERFLOW: &str = "too many findings are open, so this one also counts the further failures of its kind that hit no service";

pub(crate) fn patterns<'a>(summary: &'a Summary) -> impl Iterator<Item = String> + 'a {
    summary
        .patterns
        .iter()
        .map(pattern)
        .chain(summary.slow.iter().map(slow))
        .chain(summary.waiting.iter().map(waiting))
}

pub(super) fn pattern(Pattern { service, failing, answering, place }: &Pattern) -> String {
    let (count, tried) = (failing.len(), failing.len() + answering);
    let sentence = format!(
        "{count} of the {tried} backends tried for {service} never answered: {}",
        list(failing)
    );
    let place = match place {
        None => return sentence,
        Some(BackendPlace::OutsidePodNetwork) => "outside the pod network".to_owned(),
        Some(BackendPlace::BehindTunnelTo(peer)) => format!("behind the tunnel to {peer}"),
        Some(BackendPlace::BehindTunnels) => "on other nodes, behind a tunnel".to_owned(),
        Some(BackendPlace::OtherNodes) => "on other nodes".to_owned(),
        Some(BackendPlace::ThisNode) => "on this node".to_owned(),
    };
    format!("{sentence}; every failing one is {place}, and no answering one is")
}

pub(super) fn counterevidence(DisprovingFlow { claim, is_earlier, .. }: DisprovingFlow) -> String {
    let requests = match claim {
        NoAnswerClaim::Tunnel(peer) => {
            format!("other requests through the tunnel to {}", peer.address)
        }
        NoAnswerClaim::TunnelDevice(_) => "other requests through that tunnel".to_owned(),
        NoAnswerClaim::Unmasqueraded(_) => {
            "other calls that left the cluster with a pod's address".to_owned()
        }
        NoAnswerClaim::Route { to, .. } => format!("other calls to {to} by the same route"),
        NoAnswerClaim::Length { to, length } => format!("other packets of {length} bytes to {to}"),
    };
    match is_earlier {
        true => format!("{requests} were answered before, and none has been seen to fail"),
        false => format!("{requests} are answered"),
    }
}

/// Makes the words about one failed call those about all of a source's.
pub(super) fn probing(
    wording: &mut Wording,
    PortScan { source, destinations, addresses }: PortScan,
) {
    let reach = match addresses {
        1 => format!("{destinations} ports of one address"),
        _ if addresses == destinations => format!("{addresses} addresses"),
        _ => format!("{destinations} ports of {addresses} addresses"),
    };
    wording.message = format!(
        "calls from {source} to {reach} failed, as in a scan; for one, {}",
        wording.message
    );
    wording.fix = format!(
        "nothing, if {source} is a scanner or a monitor that is meant to probe; otherwise, {}",
        wording.fix
    );
}

fn slow(SlowBackend { peers, backend, took, others_took, spent_in }: &SlowBackend) -> String {
    let place = match spent_in {
        Some(DelaySource::Node) => {
            "the time goes on this node, in a queue or on the path to the pod"
        }
        Some(DelaySource::Network) => {
            "the time goes in the network, since its handshakes are as slow"
        }
        Some(DelaySource::Application) => {
            "the time goes in the application, since packets reach it promptly"
        }
        None => "whether the network or the application takes the time cannot be told from here",
    };
    let (took, others_took) = (duration(*took), duration(*others_took));
    let others = match peers {
        BackendPeers::OfService(service) => format!("backends of {service}"),
        BackendPeers::OfWorkload(workload) => format!("pods of {workload}"),
    };
    format!("{backend} is slow: it answers in {took}, and other {others} in {others_took}; {place}")
}

fn waiting(WaitingRequests { backend, count, longest }: &WaitingRequests) -> String {
    let (requests, longest) = (counted(*count, "request"), duration(*longest));
    format!(
        "{backend} has yet to answer {requests}, after up to {longest}, and answers no others; long polls look the same"
    )
}

/// The median, the 99th percentile and the maximum.
pub(crate) fn response_times(row: &BackendStats) -> Option<String> {
    let times = row.responses.times()?;
    Some([times.median, times.p99, times.max].map(|took| duration(took).to_string()).join(" / "))
}

/// HTTP's status codes and DNS's response codes, each with its count.
pub(crate) fn response_codes(requests: &RequestCounts) -> String {
    let http = requests.http.iter().map(|(status, count)| format!("{count} HTTP {status}"));
    list(http.chain(requests.dns.iter().map(|(rcode, count)| format!("{count} {rcode}"))))
}

/// How the requests ended that had no answer at all. An answer that is an error shows among the codes.
pub(crate) fn unanswered(requests: &RequestCounts) -> impl Iterator<Item = String> {
    let failures =
        RequestOutcome::FAILURES.into_iter().filter(|it| *it != RequestOutcome::ErrorAnswer);
    let counts = failures.map(|outcome| (requests.of(outcome), outcome_words(outcome)));
    let counts = counts.chain([(requests.unjudged(), "not judged")]);
    counts.filter(|(count, _)| *count > 0).map(|(count, words)| format!("{count} {words}"))
}

pub(crate) fn outcome_words(outcome: RequestOutcome) -> &'static str {
    match outcome {
        RequestOutcome::Answered => "answered",
        RequestOutcome::ErrorAnswer => "answered with an error",
        RequestOutcome::Reset => "reset",
        RequestOutcome::Closed => "closed without an answer",
        RequestOutcome::GivenUp => "given up on",
        RequestOutcome::TlsError => "failed in TLS",
        RequestOutcome::Undelivered => "refused or lost",
    }
}

pub(crate) fn client_name(client: &ClientStats) -> String {
    match (&client.workload, client.addresses.len()) {
        (Some(workload), 1) => workload.to_string(),
        (Some(workload), pods) => format!("{workload} ({pods} addresses)"),
        (None, _) => list(&client.addresses),
    }
}
