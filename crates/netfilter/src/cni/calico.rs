//! The chains of Calico's agent, Felix, in its iptables and nftables modes.
//!
//! An endpoint has one chain for each direction, which all tiers share. Each tier begins at a comment, calls its
//! policies' chains, directly or through a group's chain, and ends in a drop for what none of them allowed or passed
//! on. Profiles follow the last tier. A policy's own chain drops only for a `Deny` rule.

use tracer_model::rule::{Purpose, is_policy_name};

use super::commented;
use crate::model::{Chain, ChainId, NfRule, NfTable, RulePosition};

/// In nftables mode one table holds what iptables keeps in several, and a chain's name starts with which.
const LAYERS: [&str; 4] = ["filter-", "mangle-", "nat-", "raw-"];

/// What follows `cali-` in the name of one of Felix's chains.
fn own_name(chain: &str) -> Option<&str> {
    let bare = LAYERS.iter().find_map(|layer| chain.strip_prefix(layer)).unwrap_or(chain);
    bare.strip_prefix("cali-")
}

pub(super) fn owns(chain: &str) -> bool {
    own_name(chain).is_some()
}

enum ChainKind<'a> {
    /// With the policy's id, or a hash of one that is too long.
    Policy(&'a str),
    Group,
    Other,
}

fn kind(chain: &Chain) -> ChainKind<'_> {
    match own_name(&chain.name).and_then(|name| name.split_once('-')) {
        Some(("pi" | "po", id)) => ChainKind::Policy(id),
        Some(("gi" | "go", _)) => ChainKind::Group,
        _ => ChainKind::Other,
    }
}

/// In nftables mode a rule's hash and all of its comments are one text.
fn says(rule: &NfRule, words: &str) -> bool {
    rule.comments().any(|comment| comment.contains(words))
}

pub(super) fn unknown_pod(table: &NfTable, deciding: RulePosition) -> Option<Purpose> {
    if !says(&table[deciding], "Unknown interface") {
        return None;
    }
    let is_sender = own_name(&table[deciding.chain].name)?.starts_with("from-wl-dispatch");
    Some(if is_sender { Purpose::UnknownSender } else { Purpose::UnknownReceiver })
}

/// The policy whose `Deny` rule decided, or those of the tier that the deciding rule ends. `None` if one of them has
/// no readable name, since the others alone would be blamed.
pub(super) fn policies(table: &NfTable, deciding: RulePosition) -> Option<Vec<String>> {
    let (chain, rule) = (&table[deciding.chain], &table[deciding]);
    if let ChainKind::Policy(id) = kind(chain) {
        return Some(vec![policy_name(chain, id)?]);
    }
    // Every tier has passed such a packet on.
    if says(rule, "no profiles matched") {
        return None;
    }
    let before = &chain.rules[..deciding.index as usize];
    let starts_tier =
        |rule: &NfRule| says(rule, "Start of tier") || says(rule, "Start of policies");
    let tier = &before[before.iter().rposition(starts_tier).unwrap_or(0)..];
    let mut names = Vec::new();
    for called in called_by(table, tier) {
        let members = match kind(&table[called]) {
            ChainKind::Group => called_by(table, &table[called].rules).collect(),
            _ => vec![called],
        };
        for member in members.into_iter().map(|member| &table[member]) {
            if let ChainKind::Policy(id) = kind(member) {
                names.push(policy_name(member, id)?);
            }
        }
    }
    Some(if names.is_empty() { commented::names_on(rule).collect() } else { names })
}

fn called_by<'a>(table: &'a NfTable, rules: &'a [NfRule]) -> impl Iterator<Item = ChainId> + 'a {
    rules.iter().flat_map(|rule| table.targets(rule))
}

/// Felix names a policy on its chain's first rule. nftables cuts a long comment short, and allows a long chain name.
fn policy_name(chain: &Chain, id: &str) -> Option<String> {
    let commented =
        chain.rules.first().and_then(|rule| rule.comments().last()).and_then(in_comment);
    let name = commented.or_else(|| in_id(id))?;
    // Up to 3.31 a Kubernetes NetworkPolicy has this before its name.
    Some(name.replacen("knp.default.", "", 1))
}

/// `KIND NAME ingress`, after any annotations of the rule. The kind ends in `Policy`.
fn in_comment(comment: &str) -> Option<&str> {
    let mut words = comment.rsplit(' ');
    let (direction, name, kind) = (words.next()?, words.next()?, words.next()?);
    let is_whole = matches!(direction, "ingress" | "egress") && kind.ends_with("Policy");
    Some(name).filter(|_| is_whole)
}

/// A hash starts with an underscore. From 3.32 an id starts with the short form of its kind.
fn in_id(id: &str) -> Option<&str> {
    let name = match id.split_once('/') {
        Some(("knp" | "np" | "gnp" | "kcnp", name)) => name,
        _ => id,
    };
    Some(name).filter(|name| is_policy_name(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_whole_comment_and_no_part_of_one() {
        for (comment, name) in [
            ("Policy shop/knp.default.only-web ingress", Some("shop/knp.default.only-web")),
            ("cali:Ab_9; KubernetesNetworkPolicy shop/only-web egress", Some("shop/only-web")),
            ("cali:Ab_9; ticket=a/1 GlobalNetworkPolicy deny-all ingress", Some("deny-all")),
            ("cali:Ab_9; KubernetesNetworkPolicy shop/only-w", None),
            ("Profile kns.shop ingress", None),
        ] {
            assert_eq!(in_comment(comment), name, "{comment}");
        }
    }

    #[test]
    fn reads_an_id_and_no_hash() {
        assert_eq!(in_id("knp/shop/only-web"), Some("shop/only-web"));
        assert_eq!(in_id("gnp/deny-all"), Some("deny-all"));
        assert_eq!(in_id("_x7Qe-9"), None);
    }
}
