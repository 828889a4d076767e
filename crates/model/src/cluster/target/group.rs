//! Targets that stand for several pods, which come and go.
//!
//! A workload's pods are known by the names that its controller gives them. That needs no API server, and so
//! works on any node and in any capture.

use std::{fmt, ops::RangeInclusive};

use serde::{Deserialize, Serialize};

use super::LabelSelector;
use crate::cluster::{ObjectName, Pod, PortRef};

/// The letters of the hashes and random parts that Kubernetes puts into names.
const GENERATED: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const RANDOM_LENGTH: usize = 5;
/// What comes before the random part is cut to this length.
const MAX_STEM: usize = 58;
/// A hash has a letter for each decimal digit of 32 bits. Shorter ones are rarer than a DaemonSet called `NAME-dns`.
const HASH_LENGTHS: RangeInclusive<usize> = 5..=10;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Group {
    pub namespace: Option<String>,
    pub members: Members,
    pub port: Option<PortRef>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Members {
    /// Every pod of the namespace.
    All,
    Of(Workload, String),
    Labelled(LabelSelector),
}

/// It displays as kubectl's short name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    #[strum(to_string = "deploy")]
    Deployment,
    #[strum(to_string = "sts")]
    StatefulSet,
    #[strum(to_string = "ds")]
    DaemonSet,
    #[strum(to_string = "rs")]
    ReplicaSet,
}

impl Group {
    pub fn has(&self, pod: &Pod) -> bool {
        if matches!(&self.namespace, Some(own) if *own != pod.name.namespace) {
            return false;
        }
        match &self.members {
            Members::All => true,
            Members::Of(workload, name) => {
                let controller = pod.detail.as_ref().and_then(|it| it.controller.as_ref());
                controller.is_some_and(|it| it.kind == workload.kind() && it.name == *name)
                    || workload.names(name, &pod.name.name)
            }
            Members::Labelled(selector) => {
                matches!(&pod.labels, Some(labels) if selector.matches(labels))
            }
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.members, self.namespace.as_deref()) {
            (Members::All, namespace) => write!(f, "ns/{}", namespace.unwrap_or_default()),
            (Members::Of(workload, name), Some(namespace)) => {
                write!(f, "{workload}/{namespace}/{name}")
            }
            (Members::Of(workload, name), None) => write!(f, "{workload}/{name}"),
            (Members::Labelled(selector), Some(namespace)) => {
                write!(f, "-l '{selector}' -n {namespace}")
            }
            (Members::Labelled(selector), None) => write!(f, "-l '{selector}'"),
        }?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

impl Pod {
    /// The workload that it is a replica of, or else the pod itself. Without the API server, that is its name less what a
    /// controller would have added.
    pub fn workload(&self) -> ObjectName {
        let (namespace, pod) = (&self.name.namespace, self.name.name.as_str());
        if let Some(detail) = &self.detail {
            return ObjectName::new(
                namespace,
                detail.controller.as_ref().map_or(pod, |it| &it.name),
            );
        }
        let stem = |name| str::rsplit_once(name, '-').map(|(stem, _)| stem);
        let guesses = [
            (Workload::Deployment, stem(pod).and_then(stem)),
            (Workload::DaemonSet, stem(pod)),
            (Workload::StatefulSet, stem(pod)),
        ];
        let name =
            guesses.into_iter().find_map(|(kind, name)| name.filter(|it| kind.names(it, pod)));
        ObjectName::new(namespace, name.unwrap_or(pod))
    }
}

impl Workload {
    fn kind(self) -> &'static str {
        match self {
            Self::Deployment => "Deployment",
            Self::StatefulSet => "StatefulSet",
            Self::DaemonSet => "DaemonSet",
            Self::ReplicaSet => "ReplicaSet",
        }
    }

    /// Whether a workload of this kind and name would call one of its pods so.
    fn names(self, name: &str, pod: &str) -> bool {
        let prefix = format!("{name}-");
        if self == Self::StatefulSet {
            return matches!(pod.strip_prefix(&prefix), Some(ordinal) if ordinal.parse::<u32>().is_ok());
        }
        let is_generated = |text: &str| text.bytes().all(|letter| GENERATED.contains(&letter));
        let Some((stem, random)) = pod.split_at_checked(pod.len().saturating_sub(RANDOM_LENGTH))
        else {
            return false;
        };
        if !is_generated(random) {
            return false;
        }
        let is_cut = stem.len() == MAX_STEM;
        match stem.strip_prefix(&prefix) {
            None => is_cut && prefix.starts_with(stem),
            Some(rest) if self != Self::Deployment => rest.is_empty(),
            Some(rest) => match rest.strip_suffix('-') {
                Some(hash) => HASH_LENGTHS.contains(&hash.len()) && is_generated(hash),
                None => is_cut && is_generated(rest),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Workload::*;

    #[test]
    fn a_workload_has_its_own_pods_and_not_those_of_a_longer_name() {
        let long = "a".repeat(54);
        for (workload, name, pod, is_own) in [
            (Deployment, "web", "web-7d4b9c8f6d-x2k9p", true),
            (Deployment, "web", "web-api-7d4b9c8f6d-x2k9p", false),
            (Deployment, "web", "web-agent-x2k9p", false),
            (Deployment, "web", "web-x2k9p", false),
            (Deployment, "web", "web-dns-x2k9p", false),
            (Deployment, &long, &format!("{long}-7d4x2k9p"), true),
            (Deployment, &long.repeat(2), &format!("{long}aaaax2k9p"), true),
            (StatefulSet, "db", "db-12", true),
            (StatefulSet, "db", "db-replica-0", false),
            (DaemonSet, "proxy", "proxy-x2k9p", true),
            (DaemonSet, "proxy", "proxy-admin", false),
            (DaemonSet, "proxy", "p", false),
            (ReplicaSet, "web-7d4b9c8f6d", "web-7d4b9c8f6d-x2k9p", true),
        ] {
            assert_eq!(workload.names(name, pod), is_own, "{workload}/{name} and {pod}");
        }
    }
}
