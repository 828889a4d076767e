//! The chains of kube-router's network policy controller, which k3s embeds, in its iptables and nftables backends.
//!
//! A pod has one chain for both directions. It calls a chain for each policy that selects the pod, and rejects what
//! none of them has marked. Only those calls name a policy: the other comments name the pod, or nothing.

use data_encoding::BASE32;
use sha2::{Digest, Sha256};
use tracer_model::rule::Family;

use crate::eval::{Evaluator, FiredRule};
use crate::model::{Chain, NfRule, NfTable, PacketEnd, PacketEnd::*};

const POD_CHAIN: &str = "KUBE-POD-FW-";
const POLICY_CHAIN: &str = "KUBE-NWPLCY-";
/// It came with the calls that test the pod's address, and so a policy's direction.
const DEFAULT_CHAIN: &str = "KUBE-NWPLCY-DEFAULT";
/// From 2.11 a comment is cut to this many bytes.
const MAX_COMMENT: usize = 120;

pub(super) fn owns(chain: &str) -> bool {
    [POD_CHAIN, POLICY_CHAIN, "KUBE-ROUTER-"].iter().any(|prefix| chain.starts_with(prefix))
}

/// The policies that isolate the pod in the packet's direction.
pub(super) fn policies(evaluator: Evaluator<'_>, path: &[FiredRule]) -> Option<Vec<String>> {
    let (table, (deciding, jumps)) = (evaluator.table, path.split_last()?);
    let chain =
        Some(&table[deciding.position.chain]).filter(|it| it.name.starts_with(POD_CHAIN))?;
    let pod_side = jumps.last().and_then(|jump| tested_side(table, &table[jump.position]));
    let has_set = |side, name: &str| matches!(namespace(chain), Some(it) if evaluator.ipsets.contains_key(&target_set(side, it, name)));
    let is_for_other_direction = |name: &str| match pod_side {
        Some(Source) => has_set(Destination, name) && !has_set(Source, name),
        Some(Destination) => has_set(Source, name) && !has_set(Destination, name),
        None => false,
    };
    let calls = chain.rules[..deciding.position.index as usize].iter();
    let names = calls.filter(|call| evaluator.may_match(call)).filter_map(|it| called(table, it));
    Some(names.filter(|name| !is_for_other_direction(name)).collect())
}

/// Which of a packet's addresses the jump to a pod's chain compares with the pod's.
fn tested_side(table: &NfTable, jump: &NfRule) -> Option<PacketEnd> {
    jump.tests().find_map(|test| Some(test.as_network(table.family == Family::Ip6)?.0))
}

/// The policy whose chain a rule calls.
fn called(table: &NfTable, rule: &NfRule) -> Option<String> {
    table.targets(rule).find(|chain| table[*chain].name.starts_with(POLICY_CHAIN))?;
    rule.comments().find_map(policy_name)
}

/// `run through nw policy NAME`, and from 2.11 `NAMESPACE/NAME policy`.
fn policy_name(comment: &str) -> Option<String> {
    if let Some(name) = comment.strip_prefix("run through nw policy ") {
        return Some(name.to_owned());
    }
    match comment.split_once(' ') {
        Some((name, kind)) if name.contains('/') && "policy".starts_with(kind) => Some(name.into()),
        None if comment.len() == MAX_COMMENT => Some(format!("{comment}…")),
        _ => None,
    }
}

/// The ipsets that tell the policies' directions, where a pod's chain calls every policy for both.
///
/// A policy has a set of the pods that it selects for each of its `policyTypes`. One that allows nothing has no rule
/// that refers to that set, so the sets are found by their names.
pub(crate) fn target_sets(table: &NfTable) -> Vec<String> {
    let mut sets = Vec::new();
    if table.chain(DEFAULT_CHAIN).is_some() {
        return sets;
    }
    for chain in table.chains.iter().filter(|chain| chain.name.starts_with(POD_CHAIN)) {
        let Some(namespace) = namespace(chain) else { continue };
        for name in chain.rules.iter().filter_map(|rule| called(table, rule)) {
            sets.extend([Source, Destination].map(|side| target_set(side, namespace, &name)));
        }
    }
    sets
}

/// The pod's, and so its policies'.
fn namespace(pod_chain: &Chain) -> Option<&str> {
    let mut comments = pod_chain.rules.iter().flat_map(NfRule::comments);
    comments.find_map(|comment| Some(comment.split_once(" namespace: ")?.1))
}

/// The selected pods are the sources of an egress policy, and the destinations of an ingress policy.
fn target_set(side: PacketEnd, namespace: &str, policy: &str) -> String {
    let hash = Sha256::new().chain_update(namespace).chain_update(policy).finalize();
    let prefix = if side == Source { "KUBE-SRC-" } else { "KUBE-DST-" };
    format!("{prefix}{}", BASE32.encode(&hash[..10]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_call_in_each_of_its_forms() {
        let long = format!("shop/{}", "x".repeat(115));
        for (comment, name) in [
            ("run through nw policy deny-all", Some("deny-all")),
            ("shop/only-web policy", Some("shop/only-web")),
            (&format!("{} pol", &long[..116]), Some(&long[..116])),
            (&long, Some(&format!("{long}…"))),
            ("run through default ingress network policy chain", None),
            ("common netpol rules", None),
            ("shop/web-0 reject", None),
        ] {
            assert_eq!(policy_name(comment).as_deref(), name, "{comment}");
        }
    }
}
