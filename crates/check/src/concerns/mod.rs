//! What in the node's configuration is likely to break services.
//!
//! Only packets prove a fault, so nothing here is an error. A warning is for what breaks
//! ordinary traffic on a node like this one. What breaks only some workloads is `info`.

mod concern;
mod pod_network;
mod pods;
mod services;

pub(super) use self::concern::Concern;
use self::pod_network::pod_networks;
use crate::survey::NodeSurvey;

/// Warnings first.
pub(super) fn all(survey: &NodeSurvey) -> Vec<Concern> {
    let pods = if survey.may_have_proxy() { pod_networks(&survey.facts) } else { Vec::new() };
    let mut all: Vec<_> = [false, true]
        .into_iter()
        .flat_map(|ipv6| {
            let family: Vec<_> =
                pods.iter().filter(|it| it.network.addr().is_ipv6() == ipv6).collect();
            [
                pods::forwarding(&family, &survey.facts),
                pods::bridge_skips_rules(&family, survey),
                pods::forward_policy(&family, survey),
            ]
        })
        .chain([
            pods::hairpin(&pods, &survey.facts),
            pods::mtu(&survey.facts),
            survey.conntrack().and_then(services::conntrack),
            services::ovs_daemon(survey),
            services::stale_rules(survey),
            services::mixed_backends(survey),
            services::no_route(survey),
            services::no_endpoints(survey),
            services::ebpf_dataplane(survey),
        ])
        .flatten()
        .collect();
    all.sort_by_key(|concern| std::cmp::Reverse(concern.severity));
    all
}
