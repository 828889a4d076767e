//! Policies that a rule's comment names, as Azure NPM and Antrea write it, or as `NetworkPolicy NAME`.

use tracer_model::rule::is_policy_name;

use crate::eval::{Evaluator, FiredRule};
use crate::model::{Chain, NfRule};

/// How deep the chains that a packet came back from are searched.
const MAX_DEPTH: usize = 3;

/// The names on the deciding rule and on the jumps to it, or else in what its chain called before it.
pub(super) fn policies(evaluator: Evaluator<'_>, path: &[FiredRule]) -> Option<Vec<String>> {
    let deciding = path.last()?.position;
    let mut names: Vec<_> =
        path.iter().flat_map(|fired| names_on(&evaluator.table[fired.position])).collect();
    if names.is_empty() {
        let chain = &evaluator.table[deciding.chain];
        names = search(evaluator, chain, deciding.index as usize, 0);
    }
    Some(names)
}

/// Gathers names from a chain's first rules, and from the chains that those may have called.
fn search(evaluator: Evaluator<'_>, chain: &Chain, count: usize, depth: usize) -> Vec<String> {
    let (table, mut names) = (evaluator.table, Vec::new());
    // What comes before a rule in a base chain can be anybody's.
    if chain.base.is_some() || depth > MAX_DEPTH {
        return names;
    }
    for rule in chain.rules.iter().take(count).filter(|rule| evaluator.may_match(rule)) {
        names.extend(names_on(rule));
        if let Some(called) = table.targets(rule).next() {
            names.extend(search(evaluator, &table[called], usize::MAX, depth + 1));
        }
    }
    names
}

pub(super) fn names_on(rule: &NfRule) -> impl Iterator<Item = String> {
    rule.comments().filter_map(policy_name).map(str::to_owned)
}

fn policy_name(comment: &str) -> Option<&str> {
    if let Some((_, rest)) = comment.split_once("GRESS-POLICY-") {
        let end = ["-TO-", "-FROM-"].iter().filter_map(|mark| rest.find(mark)).min()?;
        return Some(&rest[..end]).filter(|name| is_policy_name(name));
    }
    let words: Vec<_> = comment.split([' ', ':', '=']).filter(|word| !word.is_empty()).collect();
    words.windows(2).find_map(|pair| {
        let (kind, name) = (pair[0].to_ascii_lowercase(), pair[1].trim_end_matches([',', '.']));
        let is_kind = kind.ends_with("networkpolicy") || kind == "netpol";
        // After the bare word "policy", only a qualified name is told from the rest of a sentence.
        let is_named = is_kind || (kind == "policy" && name.contains(['/', '.']));
        Some(name).filter(|name| is_named && is_policy_name(name))
    })
}

#[cfg(test)]
mod tests {
    use super::policy_name;

    #[test]
    fn reads_each_form_of_a_policys_name() {
        for (comment, name) in [
            ("NetworkPolicy shop/only-web", Some("shop/only-web")),
            ("INGRESS-POLICY-shop/only-web-TO-podlabel-app:db-IN-ns-shop", Some("shop/only-web")),
            ("Antrea: for rule in, policy AntreaClusterNetworkPolicy:guard", Some("guard")),
            ("kube-router netpol - TEMCG2JMHZYE7H7T", None),
            ("Return if policy accepted", None),
            ("denied by policy.", None),
        ] {
            assert_eq!(policy_name(comment), name, "{comment}");
        }
    }
}
