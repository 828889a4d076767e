//! Gives findings their culprits, as soon as there is a snapshot to search.
//!
//! A search takes milliseconds, so it is made for a finding and not for each of its exchanges: when the finding has a new
//! witness, and again with each new snapshot for as long as it has no culprit.

use std::iter;

use tracer_model::{
    finding::{Cause, Code, Culprit, Failure, Finding, FindingId, Flaw, Prediction, Remark},
    rule::Basis,
};

use super::{
    table::FindingTable,
    tracked::{FindingKey, TrackedFinding},
};
use crate::{
    culprit::{CulpritSearch, is_searchable},
    multi_node::TracedNodes,
};

/// The newest findings go first, and the others wait for the next tick.
const SEARCHES_AT_ONCE: usize = 8;

impl FindingTable {
    /// A node's first snapshot lets calls be followed further, so it can also change a culprit that has been found.
    pub(crate) fn note_snapshot(&mut self, is_nodes_first: bool) {
        let open = self.by_key.values().filter_map(|id| self.all.get(id)).map(|it| &it.finding);
        self.unsearched
            .extend(open.filter(|it| is_nodes_first || it.culprit.is_none()).map(|it| it.id));
    }

    pub(crate) fn search_culprits(&mut self, traced: TracedNodes) {
        let newest = iter::from_fn(|| self.unsearched.pop_last()).take(SEARCHES_AT_ONCE);
        for id in Vec::from_iter(newest).into_iter().rev() {
            let Some(tracked) =
                self.all.get_mut(&id).filter(|it| matches!(it.key, Some(FindingKey::Cause(..))))
            else {
                continue;
            };
            let TrackedFinding {
                finding, node, call: Some((failed, times)), earlier_culprit, ..
            } = tracked
            else {
                continue;
            };
            let Some(search) = CulpritSearch::new(traced, *node, failed, *times)
                .filter(|_| is_searchable(&finding.cause))
            else {
                continue;
            };
            // Answers have shown that the network outside does carry such packets.
            let is_disproved =
                finding.remarks.iter().any(|it| matches!(it, Remark::DisprovingFlow(_)));
            // A reset from the server shows that the call got there, and that its answer got back.
            let has_arrived = matches!(finding.cause, Cause::PortClosed { .. });
            let is_sound = |it: &Culprit| match &it.prediction {
                Some(prediction) => !is_disproved || !prediction.failure.is_beyond_the_nodes(),
                None => !is_disproved && !has_arrived,
            };
            let difference = search.difference().map(|it| Remark::Differs(Box::new(it)));
            if let Some(difference) = difference
                .filter(|_| !finding.remarks.iter().any(|it| matches!(it, Remark::Differs(_))))
            {
                finding.remarks.push(difference);
            }
            let earlier = earlier_culprit.take().map(|it| *it);
            if let Some(culprit) = search.culprit().or(earlier).filter(is_sound) {
                self.set_culprit(id, culprit);
                self.explain_again(id, traced);
            }
        }
    }

    fn set_culprit(&mut self, id: FindingId, culprit: Culprit) {
        let Some(TrackedFinding { finding, support, key: Some(key), .. }) = self.all.get_mut(&id)
        else {
            return;
        };
        if let Some(code) = predicted_code(&culprit, &finding.cause, support.is_seen()) {
            finding.cause = Cause::OfCulprit(code, culprit.prediction.clone().map(Box::new));
            finding.basis = Basis::Inferred;
        }
        let (code, key) = (finding.cause.code(), key.clone());
        let subject = |it: &Finding| it.object.as_ref().and_then(|fault| fault.subject());
        let own_subject = subject(finding);
        if finding.culprit.as_deref() != Some(&culprit) {
            self.unannounced.insert(id);
        }
        let is_same = |it: &Culprit| (&it.place, &it.flaw) == (&culprit.place, &culprit.flaw);
        finding.culprit = Some(Box::new(culprit.clone()));
        // One cause is one finding, however many services and pods it hits.
        let open = self.by_key.values().filter_map(|id| self.all.get(id)).map(|it| &it.finding);
        let twin = open
            .filter(|it| {
                it.id != id
                    && it.cause.code() == code
                    && subject(it) == own_subject
                    && it.culprit.as_deref().is_some_and(is_same)
            })
            .map(|it| it.id)
            .min();
        if let Some(twin) = twin {
            self.aliases.insert(key, twin);
            self.merge(id, twin);
        }
    }

    /// The finding that has taken over this key's flows, for having the same culprit.
    pub(super) fn alias(&self, key: &FindingKey) -> Option<FindingId> {
        self.aliases
            .peek(key)
            .copied()
            .filter(|id| self.all.get(id).is_some_and(|it| it.key.is_some()))
    }
}

/// The code by which the model replaces a detector's cause. What a probe saw stands, unless the culprit shows it to be a
/// consequence of another kind of fault.
fn predicted_code(culprit: &Culprit, cause: &Cause, is_seen: bool) -> Option<Code> {
    let failure = culprit.prediction.as_ref().map(|it| &it.failure);
    let code = match &culprit.flaw {
        _ if culprit.own_code().is_some() => return culprit.own_code(),
        _ if names_other_neighbour(cause, culprit) => return Some(Code::NeighbourFailed),
        // The snapshot shows more than the facts did.
        _ if matches!(cause, Cause::Predicted(_))
            && failure.map(Failure::code) == Some(cause.code()) =>
        {
            return Some(cause.code());
        }
        // What becomes of a packet on the wrong route is only a consequence.
        Flaw::Route { .. } | Flaw::IpRule { .. } if cause.code() == Code::NoRoute => return None,
        _ if is_seen => return None,
        _ => failure.map_or(Code::NoReply, Failure::code),
    };
    // Two nodes' traces show more than the model does, and so does a detector that has come to the same code.
    let says_more = cause.code() == code && !matches!(cause, Cause::NoReply { .. });
    (!says_more).then_some(code)
}

/// Facts know less than a snapshot of which next hop the node takes.
fn names_other_neighbour(cause: &Cause, culprit: &Culprit) -> bool {
    let (Cause::NeighbourSilent { address, .. }, Some(Prediction { pod: None, failure, .. })) =
        (cause, &culprit.prediction)
    else {
        return false;
    };
    matches!(failure, Failure::Unresolved { address: predicted, .. } if predicted != address)
}
