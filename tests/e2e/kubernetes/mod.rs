//! Pods and services by name, against the real API server, kube-proxy, CNI plugin and containerd.
//!
//! A control plane takes seconds to start, so each test puts several questions to its own.

mod clients;
mod cluster;
mod events;
mod findings;
mod groups;
mod intent;
mod local_policy;
mod modes;
mod targets;
mod why;

use viptrace_cluster_lab::ProxyMode;
use viptrace_tests::environment::Need;

use self::clients::{
    a_services_clients_are_listed_by_workload, a_slow_pod_that_is_called_by_address_is_pointed_out,
};
use self::events::a_watch_writes_events;
use self::findings::findings_use_the_cluster;
use self::groups::groups_are_followed;
use self::local_policy::{a_refusal_in_the_services_name_is_no_firewall, local_policies_in_mode};
use self::modes::{pods_from_the_runtime, services_in_ipvs_mode, services_in_mode};
use self::targets::targets_are_followed;
use self::why::why_by_names_in_mode;
use crate::{Test, case};

pub(crate) fn tests() -> Vec<Test> {
    let own = vec![
        case!(services_in_mode, ProxyMode::Iptables),
        case!(services_in_mode, ProxyMode::IptablesLegacy),
        case!(services_in_mode, ProxyMode::Nftables),
        case!(services_in_ipvs_mode).needs(&[Need::Ipvs]),
        case!(local_policies_in_mode, ProxyMode::Iptables),
        case!(local_policies_in_mode, ProxyMode::Nftables),
        case!(local_policies_in_mode, ProxyMode::Ipvs).needs(&[Need::Ipvs]),
        case!(why_by_names_in_mode, ProxyMode::Iptables),
        case!(why_by_names_in_mode, ProxyMode::Nftables),
        case!(why_by_names_in_mode, ProxyMode::Ipvs).needs(&[Need::Ipvs]),
        case!(a_refusal_in_the_services_name_is_no_firewall),
        case!(pods_from_the_runtime),
        case!(targets_are_followed),
        case!(groups_are_followed),
        case!(a_services_clients_are_listed_by_workload),
        case!(a_slow_pod_that_is_called_by_address_is_pointed_out),
        case!(findings_use_the_cluster),
        case!(a_watch_writes_events),
    ];
    own.into_iter().chain(intent::tests()).collect()
}
