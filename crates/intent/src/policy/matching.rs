//! Holds one rule against a call. A test gives the conditions that the call misses, so none is a match, and the same code
//! decides and explains. Where a fact that would decide is lacking, it says which.

use std::net::IpAddr;

use ipnet::IpNet;
use tracer_model::{
    cluster::{
        Directory, LabelSelector, Labels, NAMESPACE_LABEL, ObjectName, Pod, PodSelector, Policy,
        PolicyPeer, PolicyPort, PolicyRule,
    },
    finding::{LabelMiss, PolicyUnknown, RuleMiss},
};

use super::{Connection, Party};

pub(super) type Misses = Result<Vec<RuleMiss>, PolicyUnknown>;

/// Where a pod with no address is taken to get one, unless Nodes give their ranges.
const PRIVATE: [&str; 3] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"];

pub(super) struct Matcher<'a> {
    pub directory: &'a Directory,
    pub policy: &'a Policy,
}

impl Matcher<'_> {
    /// `peer` is the end that the policy is not for.
    pub(super) fn rule(&self, rule: &PolicyRule, peer: Party, call: &Connection) -> Misses {
        let of_peers = any(rule.peers.iter().map(|it| self.peer(it, peer)));
        let has_port = |port| {
            has_port(port, call)
                .map(|is_met| miss_unless(is_met, || RuleMiss::Port(rule.ports.clone())))
        };
        all([of_peers, any(rule.ports.iter().map(has_port))])
    }

    fn peer(&self, peer: &PolicyPeer, party: Party) -> Misses {
        match (peer, party) {
            (PolicyPeer::Block { cidr, except }, _) => self.block(*cidr, except, party),
            (PolicyPeer::DomainNames, Party::Pod { .. }) => Ok(vec![RuleMiss::OtherKindOfPeer]),
            (PolicyPeer::DomainNames, _) => {
                Err(PolicyUnknown::DomainNames(self.policy.name.clone()))
            }
            (PolicyPeer::Pods(selector), Party::Pod { name, pod, .. }) => {
                self.pod(selector, name, pod)
            }
            (PolicyPeer::Pods(_), Party::Unknown(address)) => Err(PolicyUnknown::Holder(address)),
            (PolicyPeer::Nodes(selector), Party::Node { name, .. }) => {
                let name = name.unwrap_or_default();
                let labels =
                    self.directory.cluster_policies().and_then(|it| it.node_labels.get(name));
                let misses = label_misses(selector, labels);
                let misses = misses.ok_or_else(|| PolicyUnknown::NodeLabels(name.to_owned()))?;
                Ok(misses.into_iter().map(RuleMiss::NodeLabel).collect())
            }
            _ => Ok(vec![RuleMiss::OtherKindOfPeer]),
        }
    }

    pub(super) fn pod(
        &self,
        selector: &PodSelector,
        name: &ObjectName,
        pod: Option<&Pod>,
    ) -> Misses {
        let of_namespace = match (&selector.namespaces, &self.policy.name.namespace) {
            (Some(wanted), _) => self.namespace(wanted, &name.namespace),
            (None, Some(own)) => {
                Ok(miss_unless(*own == name.namespace, || RuleMiss::OwnNamespaceOnly(own.clone())))
            }
            (None, None) => Ok(Vec::new()),
        };
        let of_pod = label_misses(&selector.pods, pod.and_then(|it| it.labels.as_ref()))
            .map(|misses| misses.into_iter().map(RuleMiss::PodLabel).collect())
            .ok_or_else(|| PolicyUnknown::PodLabels(name.clone()));
        all([of_namespace, of_pod])
    }

    /// The label with a namespace's name is known without the Namespace.
    fn namespace(&self, selector: &LabelSelector, name: &str) -> Misses {
        let is_by_name = selector.0.iter().all(|it| it.key == NAMESPACE_LABEL);
        let by_name =
            is_by_name.then(|| Labels::from([(NAMESPACE_LABEL.to_owned(), name.to_owned())]));
        let labels = self.directory.namespace(name).and_then(|it| it.labels.as_ref());
        let misses = label_misses(selector, labels.or(by_name.as_ref()));
        let misses = misses.ok_or_else(|| PolicyUnknown::NamespaceLabels(name.to_owned()))?;
        Ok(misses
            .into_iter()
            .map(|miss| RuleMiss::NamespaceLabel { namespace: name.to_owned(), miss })
            .collect())
    }

    fn block(&self, cidr: IpNet, except: &[IpNet], party: Party) -> Misses {
        let of_range = |range: &IpNet| match except.iter().find(|it| it.contains(range)) {
            Some(hole) => Some(vec![RuleMiss::Excepted(*hole)]),
            None if cidr.contains(range) && !except.iter().any(|it| range.contains(it)) => {
                Some(Vec::new())
            }
            None if !cidr.contains(range) && !range.contains(&cidr) => {
                Some(vec![RuleMiss::OutsideBlock(cidr)])
            }
            None => None,
        };
        let ranges =
            party.address().map_or_else(|| self.likely_ranges(party), |it| vec![it.into()]);
        let results: Option<Vec<_>> = ranges.iter().map(of_range).collect();
        let agree =
            |all: &Vec<Vec<_>>| all.windows(2).all(|two| two[0].is_empty() == two[1].is_empty());
        results.filter(agree).and_then(|all| all.into_iter().next()).ok_or_else(|| {
            PolicyUnknown::Address(match party {
                Party::Pod { name, .. } => name.to_string(),
                _ => "the node".to_owned(),
            })
        })
    }

    fn likely_ranges(&self, party: Party) -> Vec<IpNet> {
        let of_nodes = self.directory.nodes().filter(|_| matches!(party, Party::Pod { .. }));
        let declared =
            of_nodes.flat_map(|it| &it.pod_cidrs).filter(|it| matches!(it.addr(), IpAddr::V4(_)));
        match Vec::from_iter(declared.copied()) {
            none if none.is_empty() => PRIVATE.iter().filter_map(|it| it.parse().ok()).collect(),
            declared => declared,
        }
    }
}

fn has_port(port: &PolicyPort, call: &Connection) -> Result<bool, PolicyUnknown> {
    match (port, call.server) {
        (PolicyPort::Range { proto, first, last }, _) => {
            Ok(*proto == call.proto && (*first..=*last).contains(&call.port))
        }
        (PolicyPort::Named { proto, .. }, _) if proto.is_some_and(|it| it != call.proto) => {
            Ok(false)
        }
        (PolicyPort::Named { name: wanted, .. }, Party::Pod { name, pod, .. }) => {
            let detail = pod.and_then(|it| it.detail.as_ref());
            let mut ports = detail.ok_or_else(|| PolicyUnknown::PodLabels(name.clone()))?.ports();
            Ok(ports.any(|it| {
                (it.name.as_ref(), it.proto, it.port) == (Some(wanted), call.proto.0, call.port)
            }))
        }
        (PolicyPort::Named { .. }, Party::Unknown(address)) => Err(PolicyUnknown::Holder(address)),
        (PolicyPort::Named { .. }, _) => Ok(false),
    }
}

/// `None` if the selector tests labels, and they are not known.
fn label_misses(selector: &LabelSelector, labels: Option<&Labels>) -> Option<Vec<LabelMiss>> {
    if selector.0.is_empty() {
        return Some(Vec::new());
    }
    Some(crate::services::label_misses(selector, labels?))
}

fn miss_unless(is_met: bool, miss: impl FnOnce() -> RuleMiss) -> Vec<RuleMiss> {
    if is_met { Vec::new() } else { vec![miss()] }
}

/// One sure miss decides, whatever is not known of the others.
fn all(parts: [Misses; 2]) -> Misses {
    let misses: Vec<_> = parts.iter().flatten().flatten().cloned().collect();
    match parts.into_iter().find_map(Result::err) {
        Some(unknown) if misses.is_empty() => Err(unknown),
        _ => Ok(misses),
    }
}

/// One match decides, and so does an empty list. Otherwise it gives the nearest alternative's misses.
fn any(alternatives: impl Iterator<Item = Misses>) -> Misses {
    let (mut nearest, mut unknown) = (None::<Vec<_>>, None);
    for alternative in alternatives {
        match alternative {
            Ok(misses) if misses.is_empty() => return Ok(misses),
            Ok(misses) if nearest.as_ref().is_none_or(|it| distance(&misses) < distance(it)) => {
                nearest = Some(misses)
            }
            Ok(_) => {}
            Err(why) => unknown = unknown.or(Some(why)),
        }
    }
    unknown.map_or(Ok(nearest.unwrap_or_default()), Err)
}

/// Each miss counts for one, and for more the less it looks like a slip. A rule for the right peer and another port is nearer
/// than one for another peer and the right port.
pub(super) fn distance(misses: &[RuleMiss]) -> f64 {
    let beyond_one = |miss: &RuleMiss| match miss {
        RuleMiss::PodLabel(miss)
        | RuleMiss::NodeLabel(miss)
        | RuleMiss::NamespaceLabel { miss, .. } => miss.distance(),
        RuleMiss::Port(_) | RuleMiss::OwnNamespaceOnly(_) | RuleMiss::Excepted(_) => 0.2,
        RuleMiss::OutsideBlock(_) => 1.0,
        RuleMiss::OtherKindOfPeer => 1.5,
    };
    misses.iter().map(|miss| 1.0 + beyond_one(miss)).sum()
}
