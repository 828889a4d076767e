//! The findings, the gravest first.

use std::{cmp::Reverse, io};

use serde::Serialize;
use tracer_model::{
    finding::{Code, Finding, FlowId, Severity},
    rule::Basis,
};

use super::{
    excerpt::{Excerpt, clip},
    transcript::Transcript,
};
use crate::{
    text::DisplayClock,
    wording::{Wording, counted, describe},
};

const MAX_FINDINGS: usize = 50;

#[derive(Serialize)]
pub(super) struct FindingCard {
    pub code: Code,
    pub severity: Severity,
    inferred: bool,
    when: String,
    #[serde(flatten)]
    wording: Wording,
    /// How many flows it hit, in words.
    pub reach: Option<String>,
    /// Those of them that the document shows.
    pub flows: Vec<FlowId>,
    /// As a terminal shows it.
    #[serde(skip)]
    pub text: String,
}

/// Within a severity, those that hit most flows come first.
pub(super) fn ranked<'a>(findings: &[&'a Finding]) -> Vec<&'a Finding> {
    let mut ranked = findings.to_vec();
    ranked.sort_by_key(|finding| Reverse((finding.severity, finding.flow_count)));
    ranked
}

pub(super) fn cards(findings: &[&Finding]) -> io::Result<Excerpt<FindingCard>> {
    let Excerpt { shown, more } = Excerpt::first(MAX_FINDINGS, ranked(findings));
    Ok(Excerpt { shown: shown.into_iter().map(card).collect::<Result<_, _>>()?, more })
}

fn card(finding: &Finding) -> io::Result<FindingCard> {
    let mut wording = describe(finding);
    let evidence = wording.evidence.iter_mut().map(|(_, text)| text);
    let culprit = wording.culprit.iter_mut().map(|it| &mut it.text);
    for text in evidence.chain(culprit).chain([&mut wording.message, &mut wording.fix]) {
        *text = clip(&text);
    }
    // Part of a command would be another command.
    wording.remedy.take_if(|it| it.commands.iter().any(|command| clip(command) != *command));
    wording.manifest.take_if(|it| it.lines().any(|line| clip(line) != line));
    Ok(FindingCard {
        text: Transcript::of_finding(finding, &wording)?,
        code: finding.code(),
        severity: finding.severity,
        inferred: finding.basis == Basis::Inferred,
        when: DisplayClock::default().span(finding),
        wording,
        reach: (finding.flow_count > 0).then(|| counted(finding.flow_count, "flow")),
        flows: finding.flows.clone(),
    })
}
