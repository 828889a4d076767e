//! What the network policies say of a call.

use std::fmt::Display;

use tracer_model::{
    cluster::{self, PolicyDirection, PolicyPeer, Tier},
    finding::{
        Denial, DeniedBy, DeniedDirection, LabelMiss, NearestRule, PolicyCall, PolicyEnd,
        PolicyUnknown, PolicyVerdict, RuleMiss,
    },
    packet::Dns,
};

use super::draft::{EvidenceLabel::*, Wording, list};

pub(crate) fn end(end: &PolicyEnd) -> String {
    match end {
        PolicyEnd::Pod(name) => name.to_string(),
        PolicyEnd::Node { name: Some(name), address: Some(address) } => {
            format!("node {name} ({address})")
        }
        PolicyEnd::Node { name: Some(name), .. } => format!("node {name}"),
        PolicyEnd::Node { address: Some(address), .. } => format!("the node ({address})"),
        PolicyEnd::Node { .. } => "a node".to_owned(),
        PolicyEnd::Address(address) => address.to_string(),
    }
}

fn port(call: &PolicyCall) -> String {
    if call.proto.has_ports() {
        format!("{} {}", call.proto, call.port)
    } else {
        call.proto.to_string()
    }
}

pub(crate) fn call(call: &PolicyCall) -> String {
    format!("{} from {} to {}", port(call), end(&call.client), end(&call.server))
}

pub(super) fn headline(denial: &Denial) -> String {
    let directions =
        Vec::from_iter(denial.directions.iter().map(|it| it.direction.to_string())).join(" and ");
    format!("network policy denies {} at {directions}", call(&denial.call))
}

pub(super) fn culprit(denial: &Denial) -> String {
    Vec::from_iter(denial.directions.iter().map(denied_by)).join("; ")
}

fn denied_by(DeniedDirection { direction, pod, by, .. }: &DeniedDirection) -> String {
    match by {
        DeniedBy::Isolation { policies, .. } => {
            let verb = if policies.len() == 1 { "isolates" } else { "isolate" };
            format!("{} {verb} {pod} for {direction}, and no rule allows this call", list(policies))
        }
        DeniedBy::Rule { policy, index, name } => {
            let name = name.as_ref().map(|it| format!(" ({it})")).unwrap_or_default();
            format!("{direction}[{index}]{name} of {policy} denies it")
        }
    }
}

/// The evidence, and the policies that would allow the call.
pub(super) fn add_denial(wording: &mut Wording, denial: &Denial) {
    let Denial { call, directions, is_due_to_snat, varies_by_cni } = denial;
    for denied in directions {
        wording.add(Policy, denied_by(denied));
        if let DeniedBy::Isolation {
            nearest: Some(NearestRule { policy, index, misses }), ..
        } = &denied.by
        {
            let peer = match denied.direction {
                PolicyDirection::Egress => &call.server,
                PolicyDirection::Ingress => call.seen_as.as_ref().unwrap_or(&call.client),
            };
            let misses =
                Vec::from_iter(misses.iter().map(|it| miss(it, &end(peer), call))).join("; and ");
            wording.add(
                Policy,
                format!("nearest is {}[{index}] of {policy}, but {misses}", denied.direction),
            );
        }
    }
    let is_ingress = directions.iter().any(|it| it.direction == PolicyDirection::Ingress);
    if let Some(seen) = call.seen_as.as_ref().filter(|_| is_ingress) {
        let effect = if *is_due_to_snat { "; with its own source it would be allowed" } else { "" };
        wording.add(
            Policy,
            format!(
                "after SNAT, the policies see {} as the source, and not {}{effect}",
                end(seen),
                end(&call.client)
            ),
        );
    } else if is_ingress && matches!(call.client, PolicyEnd::Node { .. }) {
        wording.add(Also, "a node's address is the source of its hostNetwork pods' calls, and of what it forwards from a NodePort with SNAT".to_owned());
    }
    if call.port == Dns::PORT && directions.iter().any(|it| it.direction == PolicyDirection::Egress)
    {
        wording
            .add(Also, format!("with no DNS, {} can call nothing by its name", end(&call.client)));
    }
    if *varies_by_cni {
        wording.add(Also, "CNIs differ on such a peer, so one may let this call pass".to_owned());
    }
}

pub(super) fn add_manifest(wording: &mut Wording, denial: &Denial) {
    let documents =
        denial.directions.iter().map(|it| tracer_objects::policy_yaml(it.allowing.as_ref()?));
    wording.manifest = documents.collect::<Option<Vec<_>>>().map(|all| all.join("---\n"));
    let covered = denial
        .directions
        .iter()
        .map(|it| &it.also_covered)
        .find(|it| !it.is_empty())
        .filter(|_| wording.manifest.is_some());
    if let Some(others) = covered {
        wording.add(Also, format!("the policy below also selects {}; to keep those out, give the pods a label of their own", list(others.iter().map(end))));
    }
    let is_bare = |it: &cluster::Policy| {
        let peers = it.ingress.iter().chain(&it.egress).flatten().flat_map(|rule| &rule.peers);
        let selectors =
            peers.filter_map(|peer| if let PolicyPeer::Pods(it) = peer { Some(it) } else { None });
        selectors.chain([&it.subject]).any(|it| it.pods.0.is_empty())
    };
    if wording.manifest.is_some()
        && denial.directions.iter().filter_map(|it| it.allowing.as_ref()).any(is_bare)
    {
        wording.add(
            Also,
            "a pod has no labels, so the policy below selects its whole namespace; label it first"
                .to_owned(),
        );
    }
    let begins_isolation = |it: &DeniedDirection| {
        matches!(it.by, DeniedBy::Rule { .. })
            && it.allowing.as_ref().is_some_and(|it| it.tier == Tier::NetworkPolicy)
    };
    if wording.manifest.is_some() && denial.directions.iter().any(begins_isolation) {
        wording.add(Also, "the NetworkPolicy below isolates its pods, so every other call in that direction then needs a rule too".to_owned());
    }
}

pub(super) fn fix(denial: &Denial, has_manifest: bool) -> String {
    match (denial.is_due_to_snat, has_manifest) {
        (true, _) => "keep the client's address, as externalTrafficPolicy: Local does for a NodePort or a load balancer; or allow the nodes' addresses",
        (false, true) => "if the call is meant to work, correct that rule, or apply the policy below",
        (false, false) => "if the call is meant to work, change those policies; no further policy can go before them, or name the other end by labels",
    }
    .to_owned()
}

pub(super) fn label_miss(holder: impl Display, LabelMiss { wanted, found }: &LabelMiss) -> String {
    match found {
        Some((key, value)) => format!("it wants {wanted}, and {holder} has {key}={value}"),
        None => format!("it wants {wanted}, and {holder} has no label {}", wanted.key),
    }
}

fn miss(miss: &RuleMiss, peer: &str, call: &PolicyCall) -> String {
    match miss {
        RuleMiss::PodLabel(it) | RuleMiss::NodeLabel(it) => label_miss(peer, it),
        RuleMiss::NamespaceLabel { namespace, miss } => {
            label_miss(format!("namespace {namespace}"), miss)
        }
        RuleMiss::OwnNamespaceOnly(namespace) => format!(
            "with no namespaceSelector in the same peer, it selects only pods of namespace {namespace}"
        ),
        RuleMiss::OtherKindOfPeer => format!("its selectors cannot match {peer}"),
        RuleMiss::OutsideBlock(net) => format!("{peer} is outside its ipBlock {net}"),
        RuleMiss::Excepted(net) => format!("{peer} is in {net}, which its ipBlock excepts"),
        RuleMiss::Port(ports) => {
            format!("it allows {}, and the pod is called on {}", list(ports), port(call))
        }
    }
}

pub(crate) fn unknown(why: &PolicyUnknown) -> String {
    match why {
        PolicyUnknown::NotRead => "no API server has listed them; give --kubeconfig".to_owned(),
        PolicyUnknown::Forbidden(kinds) => {
            format!("the API server did not list {}; grant list and watch on those", list(kinds))
        }
        PolicyUnknown::Foreign(names) => format!("viptrace does not evaluate {}", list(names)),
        PolicyUnknown::PodLabels(pod) => format!("the labels and ports of {pod} were not read"),
        PolicyUnknown::NamespaceLabels(name) => {
            format!("the labels of namespace {name} were not read")
        }
        PolicyUnknown::NodeLabels(name) => format!("the labels of node {name} were not read"),
        PolicyUnknown::Holder(address) => format!("it is not known which pod has {address}"),
        PolicyUnknown::Address(end) => {
            format!("an address range decides, and {end} has no address yet")
        }
        PolicyUnknown::DomainNames(policy) => format!("{policy} has a rule by domain names"),
        PolicyUnknown::SamePriority([one, other]) => {
            format!("{one} and {other} disagree at one priority, and the CNI chooses")
        }
        PolicyUnknown::Protocol(proto) => format!(
            "a NetworkPolicy isolates the pod, and what that means for {proto} is left to the CNI"
        ),
    }
}

/// One line.
pub(crate) fn verdict(verdict: &PolicyVerdict) -> String {
    match verdict {
        PolicyVerdict::Allowed => "the network policies allow it".to_owned(),
        PolicyVerdict::Denied(denial) => culprit(denial),
        PolicyVerdict::Unknown(why) => {
            format!("the policies' verdict is unknown: {}", unknown(why))
        }
    }
}

/// For a finding whose cause is something else.
pub(super) fn add_remark(wording: &mut Wording, verdict: &PolicyVerdict) {
    let PolicyVerdict::Denied(denial) = verdict else {
        return wording.add(Policy, self::verdict(verdict));
    };
    wording.add(Policy, headline(denial));
    add_denial(wording, denial);
    add_manifest(wording, denial);
}
