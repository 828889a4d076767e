//! The findings, the gravest first.

use std::{cmp::Reverse, io};

use serde::Serialize;

use super::{Excerpt, clip, counted, flows::Portrait, transcript::Transcript};
use crate::{
    diagnose::{Basis, Code, Reported, Severity},
    flow::FlowId,
};

const MAX_FINDINGS: usize = 50;

#[derive(Serialize)]
pub struct Verdict {
    pub code: Code,
    pub severity: Severity,
    inferred: bool,
    message: String,
    /// Each with its label.
    evidence: Vec<(String, String)>,
    fix: String,
    /// How many flows it hit, in words. Empty for none.
    pub reach: String,
    /// Those of them that the document shows.
    flows: Vec<FlowId>,
    /// As a terminal shows it.
    #[serde(skip)]
    pub text: String,
}

/// Within a severity, those that hit most flows come first.
pub fn ranked(findings: &[Reported]) -> Vec<&Reported> {
    let mut ranked: Vec<_> = findings.iter().collect();
    ranked.sort_by_key(|it| Reverse((it.finding.severity, it.flows)));
    ranked
}

pub fn verdicts(findings: &[Reported]) -> io::Result<Excerpt<Verdict>> {
    let Excerpt { shown, more } = Excerpt::first(MAX_FINDINGS, ranked(findings));
    Ok(Excerpt { shown: shown.into_iter().map(verdict).collect::<Result<_, _>>()?, more })
}

fn verdict(Reported { finding, flows }: &Reported) -> io::Result<Verdict> {
    let mut finding = finding.clone();
    let evidence = finding.evidence.iter_mut().map(|evidence| &mut evidence.text);
    for text in evidence.chain([&mut finding.message, &mut finding.fix]) {
        *text = clip(&text);
    }
    Ok(Verdict {
        text: Transcript::of_finding(&finding)?,
        code: finding.code,
        severity: finding.severity,
        inferred: finding.basis == Basis::Inferred,
        message: finding.message,
        evidence: finding.evidence.into_iter().map(|it| (it.label.to_string(), it.text)).collect(),
        fix: finding.fix,
        reach: if *flows == 0 { String::new() } else { counted(*flows, "flow") },
        flows: finding.flows,
    })
}

/// Leaves each finding the flows that can be turned to.
pub fn link(verdicts: &mut [Verdict], shown: &[Portrait]) {
    for verdict in verdicts {
        verdict.flows.retain(|id| shown.iter().any(|flow| flow.id == *id));
    }
}
