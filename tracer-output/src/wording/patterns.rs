//! The words of the backend table, and what sets some of a service's backends apart from the others.

use tracer_analysis::{Backend, Summary};
use tracer_model::finding::{BackendPlace, Delayer, Pattern, SlowBackend};

use super::draft::{duration, list};

pub(crate) fn patterns<'a>(summary: &'a Summary) -> impl Iterator<Item = String> + 'a {
    summary.patterns.iter().map(pattern).chain(summary.slow.iter().map(slow))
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

fn slow(SlowBackend { service, backend, took, others_took, spent_in }: &SlowBackend) -> String {
    let place = match spent_in {
        Some(Delayer::Node) => "the time goes on this node, in a queue or on the way to the pod",
        Some(Delayer::Network) => "the time goes in the network, since its handshakes are as slow",
        Some(Delayer::Application) => {
            "the time goes in the application, since packets reach it promptly"
        }
        None => "whether the network or the application takes the time cannot be told from here",
    };
    let (took, others_took) = (duration(*took), duration(*others_took));
    format!(
        "{backend} is slow: it answers in {took}, and other backends of {service} in {others_took}; {place}"
    )
}

/// The median, the 99th percentile and the maximum.
pub(crate) fn response_times(row: &Backend) -> Option<String> {
    let times = row.responses.times()?;
    Some([times.median, times.p99, times.max].map(|took| duration(took).to_string()).join(" / "))
}

pub(crate) fn response_codes(row: &Backend) -> String {
    list(row.dns.iter().map(|(rcode, count)| format!("{count} {rcode}")))
}
