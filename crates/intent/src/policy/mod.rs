//! Evaluates the network policies for one call, as the API's specification has it and whatever the CNI.
//!
//! The client's egress and the server's ingress are each decided by the first tier that has a verdict: the admin tier, then
//! NetworkPolicies, then the baseline tier. A call that no tier decides is allowed, and it needs both directions.

mod allowing;
mod matching;
mod party;
#[cfg(test)]
mod tests;

use matching::Matcher;
pub use party::Party;
use tracer_model::{
    cluster::{
        Directory, ObjectName, Pod, Policy, PolicyAction, PolicyDirection, PolicyPeer, PolicySet,
        Tier,
    },
    finding::{
        CallKind, Denial, DeniedBy, DeniedDirection, NearestRule, PolicyCall, PolicyUnknown,
        PolicyVerdict,
    },
    net::Proto,
    time::Time,
};

#[derive(Clone, Copy, Debug)]
pub struct Connection<'a> {
    pub client: Party<'a>,
    /// What the server's policies see in the client's place, after SNAT.
    pub seen_as: Option<Party<'a>>,
    pub server: Party<'a>,
    pub proto: Proto,
    pub port: u16,
}

/// `None` if the direction allows the call.
type Decision = Result<Option<DeniedBy>, PolicyUnknown>;

impl<'a> Connection<'a> {
    pub fn verdict(&self, directory: &Directory) -> PolicyVerdict {
        let (mut directions, mut unknown) = (Vec::new(), None);
        for direction in [PolicyDirection::Egress, PolicyDirection::Ingress] {
            match (self.decide(directory, direction), self.ends(direction).0) {
                (Ok(Some(by)), Party::Pod { name, .. }) => {
                    let allowing = allowing::policy(directory, self, direction, &by);
                    let also_covered = allowing
                        .iter()
                        .flat_map(|_| allowing::lookalikes(directory, self))
                        .collect();
                    directions.push(DeniedDirection {
                        direction,
                        pod: name.clone(),
                        by,
                        allowing,
                        also_covered,
                    });
                }
                (Ok(_), _) => {}
                (Err(why), _) => unknown = unknown.or(Some(why)),
            }
        }
        if directions.is_empty() {
            return unknown.map_or(PolicyVerdict::Allowed, PolicyVerdict::Unknown);
        }
        let is_due_to_snat = self.seen_as.is_some()
            && Self { seen_as: None, ..*self }.verdict(directory) == PolicyVerdict::Allowed;
        let varies_by_cni = directions.iter().all(|it| self.varies_by_cni(directory, it));
        let denial = Denial { call: self.call(), directions, is_due_to_snat, varies_by_cni };
        PolicyVerdict::Denied(Box::new(denial))
    }

    pub fn call(&self) -> PolicyCall {
        let Self { client, seen_as, server, proto, port } = *self;
        let seen_as = seen_as.map(|it| it.end());
        let caller = Some(client.workload()).filter(|_| !matches!(client, Party::Outside(_)));
        let kind = CallKind { ends: [caller, Some(server.workload())], proto, port };
        PolicyCall { client: client.end(), server: server.end(), proto, port, seen_as, kind }
    }

    /// When the policies that bear on it were last written.
    pub fn last_change(&self, directory: &Directory) -> Option<Time> {
        let of_end = |end| match end {
            Party::Pod { name, .. } => directory.namespace(&name.namespace)?.set.changed,
            _ => None,
        };
        of_end(self.client).max(of_end(self.server)).max(directory.cluster_policies()?.set.changed)
    }

    /// The end that a direction's policies are for, and its peer.
    fn ends(&self, direction: PolicyDirection) -> (Party<'a>, Party<'a>) {
        match direction {
            PolicyDirection::Egress => (self.client, self.server),
            PolicyDirection::Ingress => (self.server, self.seen_as.unwrap_or(self.client)),
        }
    }

    fn decide(&self, directory: &Directory, direction: PolicyDirection) -> Decision {
        let cluster = &directory.cluster_policies().ok_or(PolicyUnknown::NotRead)?.set;
        let (name, pod, peer) = match self.ends(direction) {
            (Party::Pod { name, pod, .. }, peer) => (name, pod, peer),
            (Party::Unknown(address), _) => return Err(PolicyUnknown::Holder(address)),
            // A CNI's own policies can be for nodes too.
            (Party::Node { .. }, _) => return is_evaluable(&[cluster]).map(|()| None),
            (Party::Outside(_), _) => return Ok(None),
        };
        let own = &directory.namespace(&name.namespace).ok_or(PolicyUnknown::NotRead)?.set;
        is_evaluable(&[own, cluster])?;
        if is_always_allowed(direction, name, pod, peer) {
            return Ok(None);
        }
        let side = Side { directory, call: self, direction, name, pod, peer };
        if let Some(decided) = side.ordered_tier(cluster, Tier::Admin)? {
            return Ok(decided);
        }
        if let Some(decided) = side.network_policies(own)? {
            return Ok(decided);
        }
        Ok(side.ordered_tier(cluster, Tier::Baseline)?.flatten())
    }

    /// The API leaves open whether a selector covers `hostNetwork` pods, and Cilium keeps pods out of every address range.
    fn varies_by_cni(&self, directory: &Directory, denied: &DeniedDirection) -> bool {
        let is_by_range = || {
            let DeniedBy::Rule { policy, index, .. } = &denied.by else { return None };
            let all = &directory.cluster_policies()?.set.policies;
            let rule =
                all.iter().find(|it| it.name == *policy)?.rules(denied.direction)?.get(*index)?;
            Some(rule.peers.iter().any(|it| matches!(it, PolicyPeer::Block { .. })))
        };
        match self.ends(denied.direction).1 {
            Party::Node { .. } => true,
            Party::Pod { .. } => is_by_range() == Some(true),
            Party::Outside(_) | Party::Unknown(_) => false,
        }
    }
}

fn is_evaluable(sets: &[&PolicySet]) -> Result<(), PolicyUnknown> {
    let foreign: Vec<_> = sets.iter().flat_map(|it| it.foreign.clone()).collect();
    let unread: Vec<_> = sets.iter().flat_map(|it| it.unread.clone()).collect();
    match (foreign.is_empty(), unread.is_empty()) {
        (false, _) => Err(PolicyUnknown::Foreign(foreign)),
        (_, false) => Err(PolicyUnknown::Forbidden(unread)),
        _ => Ok(()),
    }
}

/// No policy keeps a pod from itself, or its own node from a pod.
fn is_always_allowed(
    direction: PolicyDirection,
    name: &ObjectName,
    pod: Option<&Pod>,
    peer: Party,
) -> bool {
    match peer {
        // In manifests, one pod with no address stands for all of a workload's replicas.
        Party::Pod { name: other, address, .. } => name == other && address.is_some(),
        Party::Node { name: Some(node), .. } => {
            direction == PolicyDirection::Ingress
                && pod.is_some_and(|it| it.node.as_deref() == Some(node))
        }
        _ => false,
    }
}

/// One direction of a call, at the pod that its policies are for.
struct Side<'a> {
    directory: &'a Directory,
    call: &'a Connection<'a>,
    direction: PolicyDirection,
    name: &'a ObjectName,
    pod: Option<&'a Pod>,
    peer: Party<'a>,
}

/// `None` if a tier leaves the call to the next.
type TierDecision = Result<Option<Option<DeniedBy>>, PolicyUnknown>;

impl<'a> Side<'a> {
    /// Those of a tier that select the pod in this direction, by priority.
    fn selecting(&self, set: &'a PolicySet, tier: Tier) -> Result<Vec<Matcher<'a>>, PolicyUnknown> {
        let mut all = Vec::new();
        for policy in
            set.policies.iter().filter(|it| it.tier == tier && it.rules(self.direction).is_some())
        {
            // A namespace may have a thousand policies, and saying why each misses takes far longer than this.
            let labels = self.pod.and_then(|it| it.labels.as_ref());
            let matcher = Matcher { directory: self.directory, policy };
            if labels.is_none_or(|it| policy.subject.pods.matches(it))
                && matcher.pod(&policy.subject, self.name, self.pod)?.is_empty()
            {
                all.push(matcher);
            }
        }
        all.sort_by_key(|it| (it.policy.priority, &it.policy.name));
        Ok(all)
    }

    fn first_match(
        &self,
        matcher: &Matcher<'a>,
    ) -> Result<Option<(&'a Policy, usize, PolicyAction)>, PolicyUnknown> {
        for (index, rule) in matcher.policy.rules(self.direction).into_iter().flatten().enumerate()
        {
            if matcher.rule(rule, self.peer, self.call)?.is_empty() {
                return Ok(Some((matcher.policy, index, rule.action)));
            }
        }
        Ok(None)
    }

    fn ordered_tier(&self, set: &'a PolicySet, tier: Tier) -> TierDecision {
        let all = self.selecting(set, tier)?;
        for equals in all.chunk_by(|one, next| one.policy.priority == next.policy.priority) {
            let matches = equals.iter().filter_map(|it| self.first_match(it).transpose());
            let matches = matches.collect::<Result<Vec<_>, _>>()?;
            let Some(&(policy, index, action)) = matches.first() else { continue };
            if let Some((rival, ..)) = matches.iter().find(|(.., other)| *other != action) {
                return Err(PolicyUnknown::SamePriority([policy.name.clone(), rival.name.clone()]));
            }
            let name = policy.rules(self.direction).and_then(|all| all[index].name.clone());
            return Ok(match action {
                PolicyAction::Allow => Some(None),
                PolicyAction::Deny => {
                    Some(Some(DeniedBy::Rule { policy: policy.name.clone(), index, name }))
                }
                PolicyAction::Pass => None,
            });
        }
        Ok(None)
    }

    fn network_policies(&self, set: &'a PolicySet) -> TierDecision {
        let isolating = self.selecting(set, Tier::NetworkPolicy)?;
        if isolating.is_empty() {
            return Ok(None);
        }
        let (mut near, mut unknown) = (Vec::new(), None);
        for matcher in &isolating {
            for (index, rule) in
                matcher.policy.rules(self.direction).into_iter().flatten().enumerate()
            {
                match matcher.rule(rule, self.peer, self.call) {
                    Ok(misses) if misses.is_empty() => return Ok(Some(None)),
                    Ok(misses) => near.push(NearestRule {
                        policy: matcher.policy.name.clone(),
                        index,
                        misses,
                    }),
                    Err(why) => unknown = unknown.or(Some(why)),
                }
            }
        }
        let undefined =
            (!self.call.proto.has_ports()).then_some(PolicyUnknown::Protocol(self.call.proto));
        if let Some(why) = unknown.or(undefined) {
            return Err(why);
        }
        let distance = |rule: &NearestRule| matching::distance(&rule.misses);
        let nearest =
            near.into_iter().min_by(|one, other| distance(one).total_cmp(&distance(other)));
        let policies = isolating.iter().map(|it| it.policy.name.clone()).collect();
        Ok(Some(Some(DeniedBy::Isolation { policies, nearest })))
    }
}
