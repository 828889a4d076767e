//! `viptrace check`: simulates the calls that must work on any node.
//!
//! `pods` and `peers` find the ends of those calls, `requirements` makes the calls, and `proof` judges them. `addresses`,
//! `node_state`, `links` and `objects` add what no single call shows.

mod addresses;
mod links;
mod node_state;
mod objects;
mod peers;
mod pods;
mod proof;
mod requirements;

use std::cmp::Reverse;

pub(crate) use peers::incoming;
pub(crate) use pods::{LocalPod, local_pods};
pub use proof::{Proof, ProofResult, Untested};
pub use requirements::Requirement;
use tracer_model::{
    cluster::{Query, Target},
    finding::Severity,
};

use crate::{concern::Concern, failures::Failures, nodes::KnownNodes};

pub struct Audit {
    pub proofs: Vec<Proof>,
    /// Warnings first.
    pub concerns: Vec<Concern>,
}

impl Audit {
    /// What the API server is to be asked about, where there is one: the cluster's own services.
    pub fn services() -> Vec<Target> {
        let names = [
            ("default", "kubernetes"),
            ("kube-system", "kube-dns"),
            ("openshift-dns", "dns-default"),
        ];
        let query = |(namespace, name): (&str, &str)| Query {
            namespace: Some(namespace.to_owned()),
            name: name.to_owned(),
            port: None,
        };
        names.into_iter().map(query).map(Target::Service).collect()
    }

    /// Of the first node.
    pub fn of(nodes: &KnownNodes) -> Self {
        let node = &nodes.all[0];
        let (frontends, rules) = (node.frontends(), node.rules());
        let (mut proofs, mut failures, mut concerns) =
            (Vec::new(), Failures::default(), Vec::new());
        let pods = [false, true].map(|ipv6| local_pods(nodes, ipv6));
        let has_pods = pods.iter().any(|it| !it.is_empty());
        let is_bare = (has_pods || node.facts.cluster.nodes().next().is_some())
            && node.translates_no_service();
        for (ipv6, pods) in [false, true].into_iter().zip(&pods) {
            let peers = peers::of(nodes, pods, ipv6);
            let frontends: Vec<_> =
                frontends.iter().filter(|it| it.at.address.is_ipv6() == ipv6).collect();
            // A node that runs nothing is checked in IPv4.
            if pods.is_empty() && peers.is_empty() && frontends.is_empty() && (ipv6 || has_pods) {
                continue;
            }
            let ends = requirements::Ends {
                nodes,
                ipv6,
                pods,
                peers: &peers,
                frontends: &frontends,
                is_bare,
            };
            proofs.extend(proof::prove(&ends, &mut failures));
            concerns.extend(addresses::overlaps(nodes, &peers, &frontends, ipv6));
        }
        concerns.extend(addresses::duplicates(nodes));
        let has_chains = rules.as_ref().is_some_and(|it| it.proxy_mode.is_some());
        concerns.extend(is_bare.then_some(Concern::NoServiceRules { has_chains }));
        concerns.extend(node_state::all(node, rules.as_ref(), &frontends));
        let may_have_proxy =
            rules.is_none_or(|it| it.proxy_mode.is_some()) || !frontends.is_empty();
        concerns.extend(links::all(&node.facts, &proofs, may_have_proxy));

        objects::all(nodes).into_iter().for_each(|it| failures.add_declared(it, None));

        // A failing call has the culprit and the remedy, so the same fault is not told twice.
        let failed: Vec<_> =
            failures.findings.into_iter().map(|it| Concern::Failure(Box::new(it))).collect();
        concerns.retain(|it| {
            matches!(it, Concern::TunnelMtu { .. } | Concern::NoEndpoints(_))
                || failed.iter().all(|known| known.code() != it.code())
        });
        concerns.splice(..0, failed);
        concerns.sort_by_key(|it| Reverse(it.severity()));
        Self { proofs, concerns }
    }

    pub fn has_warning(&self) -> bool {
        self.concerns.iter().any(|it| it.severity() > Severity::Info)
    }
}
