//! From a group of pods to the traffic it means.

use std::{collections::BTreeSet, net::IpAddr};

use super::{Directory, Selector, Unresolved, select::select_pod};
use crate::cluster::{Group, ObjectName, Pod};

impl Directory {
    pub fn members<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Pod> {
        self.pods().filter(|pod| group.has(pod))
    }

    /// The workload of the pod that has this address, or that last had it.
    pub fn workload_at(&self, address: IpAddr) -> Option<ObjectName> {
        self.pod_at(address).or_else(|| self.former_pod_at(address)).map(Pod::workload)
    }

    /// The group in the one namespace where it has pods, or else in the preferred one.
    pub(super) fn qualify_group(&self, group: &Group) -> Result<Group, Unresolved> {
        let within =
            |namespace: &str| Group { namespace: Some(namespace.to_owned()), ..group.clone() };
        let found: BTreeSet<_> =
            self.members(group).map(|pod| pod.name.namespace.as_str()).collect();
        let preferred = self.preferred_namespace().filter(|it| found.contains(it));
        match (preferred, Vec::from_iter(found).as_slice()) {
            (Some(one), _) | (None, &[one]) => Ok(within(one)),
            (None, []) => Err(Unresolved::NoPods { target: group.to_string() }),
            (None, several) => Err(Unresolved::Ambiguous {
                target: group.to_string(),
                matches: several.iter().map(|it| within(it).to_string()).collect(),
            }),
        }
    }

    /// Pods that cannot be traced, such as those that have yet to start, are passed over if others can.
    pub(super) fn select_group(&self, group: &Group) -> Result<Vec<Selector>, Unresolved> {
        let mut pods: Vec<_> = self.members(group).collect();
        pods.sort_by_key(|pod| &pod.name);
        let (mut selectors, mut failure) = (Vec::new(), None);
        for pod in pods {
            match select_pod(pod, group.port.as_ref()) {
                Ok(found) => selectors.extend(found),
                Err(why) => failure = failure.or(Some(why)),
            }
        }
        match failure {
            Some(why) if selectors.is_empty() => Err(why),
            _ => Ok(selectors),
        }
    }
}
