//! `kubectl viptrace check`: holds the nodes' snapshots against each other.
//!
//! A whole snapshot can take tens of megabytes, so each is audited as it comes, and only its `outline` is kept. `pairs`
//! compares each node's way to each other with that one's own end, `oddities` finds the node that differs from its peers,
//! and `echoes` judges the packets of `--call`.

mod echoes;
mod oddities;
mod outline;
mod pairs;

use std::cmp::Reverse;

pub use echoes::{EchoTargets, NodePair, PairEchoes, partners};
pub use outline::NodeOutline;
use tracer_model::finding::{Cause, Finding, Severity};

use crate::{audit::Audit, concern::Concern};

pub struct ClusterAudit {
    /// Each node's name and its own audit.
    pub nodes: Vec<(String, Audit)>,
    /// What only shows between nodes. Warnings come first.
    pub concerns: Vec<Concern>,
    /// How many nodes' ways to others were compared, and for how many of those the model cannot tell.
    pub pairs: usize,
    pub unknown_pairs: usize,
    /// How many pairs were called, and how many of those answered every packet.
    pub called: usize,
    pub answered: usize,
}

impl ClusterAudit {
    pub fn of(mut outlines: Vec<NodeOutline>, echoes: &[PairEchoes]) -> Self {
        outlines.sort_by(|one, other| one.name().cmp(other.name()));
        let compared = pairs::compare(&outlines);
        let mut concerns = pairs::overlaps(&outlines);
        concerns.extend(echoes::judge(echoes, &outlines, &compared.failing));
        concerns.extend(oddities::of(&outlines));
        // With both ends' snapshots, the same failure has the right value in its remedy.
        let is_retold = |concern: &Concern| matches!(concern, Concern::Failure(own) if compared.findings.iter().any(|it| is_same_fault(it, own)));
        let mut nodes: Vec<_> =
            outlines.into_iter().map(|it| (it.name().to_owned(), it.audit)).collect();
        nodes.iter_mut().for_each(|(_, audit)| audit.concerns.retain(|it| !is_retold(it)));
        concerns
            .splice(..0, compared.findings.into_iter().map(|it| Concern::Failure(Box::new(it))));
        concerns.sort_by_key(|it| Reverse(it.severity()));
        let answered = echoes.iter().filter(|it| it.is_answered()).count();
        Self {
            nodes,
            concerns,
            pairs: compared.pairs,
            unknown_pairs: compared.unknown,
            called: echoes.len(),
            answered,
        }
    }

    pub fn has_warning(&self) -> bool {
        self.concerns.iter().any(|it| it.severity() > Severity::Info)
            || self.nodes.iter().any(|(_, it)| it.has_warning())
    }
}

fn is_same_fault(one: &Finding, other: &Finding) -> bool {
    let flaw = |it: &Finding| {
        it.culprit.as_deref().map(|it| (it.place.node.clone(), std::mem::discriminant(&it.flaw)))
    };
    let failure = |it: &Finding| match &it.cause {
        Cause::Simulated(call) => Some((it.seen_on.clone(), call.prediction.failure.clone())),
        _ => None,
    };
    let has_one_call =
        |it: &Finding| matches!(&it.cause, Cause::Simulated(call) if call.others.is_empty());
    failure(one) == failure(other)
        || (flaw(one).is_some() && flaw(one) == flaw(other) && has_one_call(other))
}
