//! Recognises the rules that network plugins write: network policies, their agents' gaps, and hostPorts.

use tracer_model::rule::{Action, Purpose};

use crate::{
    eval::{Hop, Judge, Partial, Truth},
    model::{ChainId, Entry, Table},
};

/// The chains that dispatch hostPorts: the portmap plugin's in both of its backends, and kubenet's and CRI-O's.
const HOST_PORT_CHAINS: [&str; 4] =
    ["CNI-HOSTPORT-DNAT", "hostports", "hostip_hostports", "KUBE-HOSTPORTS"];
/// How deep the chains that a packet came back from are searched, and how many names are kept.
const MAX_DEPTH: usize = 3;
const MAX_NAMES: usize = 8;

/// `way` is the jumps and then the deciding rule, unless a chain's policy decided.
pub(crate) fn purpose(judge: Judge<'_>, way: &[Hop], action: Action) -> Option<Purpose> {
    let table = judge.table;
    let chain_of = |hop: &Hop| &*table[hop.place.chain].name;
    let last = way.last()?;
    match action {
        Action::Dnat if way.iter().any(|hop| HOST_PORT_CHAINS.contains(&chain_of(hop))) => {
            Some(Purpose::HostPort)
        }
        Action::Drop | Action::Reject if is_for_unknown_pods(table, *last) => {
            let is_sender = chain_of(last).starts_with("cali-from-wl-dispatch");
            Some(if is_sender { Purpose::UnknownSender } else { Purpose::UnknownReceiver })
        }
        Action::Drop | Action::Reject => policies(judge, way).map(Purpose::Policies),
        _ => None,
    }
}

fn is_for_unknown_pods(table: &Table, hop: Hop) -> bool {
    table[hop.place.chain].name.starts_with("cali-")
        && table[hop.place].comments().any(|comment| comment == "Unknown interface")
}

/// The policies that had their say in the packet's drop.
///
/// An engine calls a chain for each policy that selects the pod, and drops what none of them has marked.
/// So the names are on the rule itself, on the jumps to it, or in the chains that its own chain called
/// before it. Chains that were called further up belong to the other end's policies, which let it pass.
fn policies(judge: Judge<'_>, way: &[Hop]) -> Option<Vec<String>> {
    let (table, deciding) = (judge.table, way.last()?.place);
    let mut names = Vec::new();
    for hop in way {
        add_names(&table[hop.place], &mut names);
    }
    if names.is_empty() {
        search(judge, deciding.chain, deciding.index as usize, 0, &mut names);
    }
    if names.is_empty() { None } else { Some(names) }
}

/// Gathers names from a chain's first rules, and from the chains that those may have called.
fn search(judge: Judge<'_>, chain: ChainId, count: usize, depth: usize, names: &mut Vec<String>) {
    let table = judge.table;
    // What comes before a rule in a base chain can be anybody's.
    if table[chain].base.is_some() || depth > MAX_DEPTH {
        return;
    }
    for (index, rule) in table[chain].rules.iter().enumerate().take(count) {
        let may_match = rule.tests().all(|test| judge.test(test, Partial::UNKNOWN) != Truth::No);
        // Calico names a policy on its chain's first rule, whatever that rule matches.
        if may_match || (index == 0 && table[chain].name.starts_with("cali-p")) {
            add_names(rule, names);
        }
        if may_match && let Some(called) = table.targets(rule).next() {
            search(judge, called, usize::MAX, depth + 1, names);
        }
    }
}

fn add_names(rule: &Entry, names: &mut Vec<String>) {
    for name in rule.comments().filter_map(policy_name) {
        if names.len() < MAX_NAMES && !names.contains(&name) {
            names.push(name);
        }
    }
}

/// The policy that a comment names, in the ways of Calico, kube-router, Azure NPM and Antrea, or as
/// `NetworkPolicy NAME`.
fn policy_name(comment: &str) -> Option<String> {
    if let Some((_, rest)) = comment.split_once("GRESS-POLICY-") {
        let end = ["-TO-", "-FROM-"].iter().filter_map(|mark| rest.find(mark)).min()?;
        return Some(rest[..end].to_owned());
    }
    if let Some((_, name)) = comment.split_once("run through nw policy ") {
        return Some(name.trim().to_owned());
    }
    let words: Vec<_> = comment.split([' ', ':', '=']).filter(|word| !word.is_empty()).collect();
    let name = words.windows(2).find_map(|pair| {
        let (kind, name) = (pair[0].to_ascii_lowercase(), pair[1].trim_end_matches([',', '.']));
        let is_kind = kind.ends_with("networkpolicy") || kind == "netpol";
        // After the bare word "policy", only a qualified name is told from the rest of a sentence.
        let is_named = is_kind || (kind == "policy" && name.contains(['/', '.']));
        if is_named { Some(name) } else { None }
    })?;
    // Calico puts this before the name of a Kubernetes NetworkPolicy.
    Some(name.replacen("knp.default.", "", 1))
}

#[cfg(test)]
mod tests {
    use super::policy_name;

    #[test]
    fn reads_each_engines_way_of_naming_a_policy() {
        for (comment, name) in [
            ("Policy shop/knp.default.only-web ingress", Some("shop/only-web")),
            ("KubernetesNetworkPolicy shop/only-web egress", Some("shop/only-web")),
            ("GlobalNetworkPolicy default.deny-all ingress", Some("default.deny-all")),
            ("run through nw policy deny-all", Some("deny-all")),
            ("INGRESS-POLICY-shop/only-web-TO-podlabel-app:db-IN-ns-shop", Some("shop/only-web")),
            ("Antrea: for rule in, policy AntreaClusterNetworkPolicy:guard", Some("guard")),
            ("Return if policy accepted", None),
            ("Drop if no policies passed packet", None),
            ("run through default ingress network policy  chain", None),
            ("denied by policy.", None),
        ] {
            assert_eq!(policy_name(comment).as_deref(), name, "{comment}");
        }
    }
}
