//! Replays the excerpts that could be a finding's capture, and picks the one that comes closest to the finding.

use std::io;

use tracer_analysis::{Driver, DriverOptions, NodeId, OneNode, Output, Summary};
use tracer_capture::Excerpt;
use tracer_model::{
    facts::Facts,
    finding::{Code, Culprit, Finding},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    None,
    SameCode,
    /// The culprit and its remedy too, if the finding has one.
    Same,
}

/// The findings that a replay ends with.
#[derive(Default)]
pub(super) struct Replayed(Vec<(Code, Option<Box<Culprit>>)>);

impl Replayed {
    fn of(excerpt: &Excerpt) -> io::Result<Self> {
        let (mut driver, mut replayed) = (Driver::new(DriverOptions::default()), Self::default());
        for record in excerpt.records() {
            driver.record(NodeId::default(), record, &OneNode::default(), &mut replayed)?;
        }
        driver.finish(&OneNode::default(), &mut replayed)?;
        Ok(replayed)
    }

    pub(super) fn likeness(&self, finding: &Finding) -> Likeness {
        let with_code = self.0.iter().filter(|(code, _)| *code == finding.code());
        let likeness = |(_, found): &(Code, Option<Box<Culprit>>)| match (&finding.culprit, found) {
            (None, _) => Likeness::Same,
            (Some(live), Some(found))
                if (&live.flaw, &live.remedy) == (&found.flaw, &found.remedy) =>
            {
                Likeness::Same
            }
            _ => Likeness::SameCode,
        };
        with_code.map(likeness).max().unwrap_or(Likeness::None)
    }
}

impl Output for Replayed {
    fn finding(&mut self, _: &Finding) -> io::Result<()> {
        Ok(())
    }

    fn summary(&mut self, summary: &Summary, _: &Facts) -> io::Result<()> {
        self.0 = summary.findings.iter().map(|it| (it.code(), it.culprit.clone())).collect();
        Ok(())
    }
}

/// The first of those that come closest. It keeps one snapshot, since that is most of a large node's capture. That is the
/// newest, unless the culprit needs an older one, as when the node has been repaired since.
pub(super) fn best_excerpt(
    excerpts: impl Iterator<Item = Excerpt>,
    finding: &Finding,
) -> io::Result<Option<(Excerpt, Replayed)>> {
    let tried_snapshots = if finding.culprit.is_some() { usize::MAX } else { 1 };
    let mut best: Option<(Excerpt, Replayed)> = None;
    for whole in excerpts {
        for excerpt in whole.with_each_snapshot().take(tried_snapshots) {
            let replayed = Replayed::of(&excerpt)?;
            let likeness = replayed.likeness(finding);
            if likeness == Likeness::Same {
                return Ok(Some((excerpt, replayed)));
            }
            if best.as_ref().is_none_or(|(_, best)| best.likeness(finding) < likeness) {
                best = Some((excerpt, replayed));
            }
        }
    }
    Ok(best)
}
