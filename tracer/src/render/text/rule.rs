//! The rule behind a step, and the jumps that led to it.

use std::io::{self, Write};

use tracer_rules::{Basis, Explanation};

use super::{DIM, Page, way::Way};
use crate::{
    diagnose::{rule_path, rule_place},
    flow::StepKind,
};

/// kube-proxy's chains end in a hash, of which the start is enough to find them by.
fn shorten(chain: &str) -> String {
    match chain.rsplit_once('-') {
        Some((stem, hash))
            if hash.len() >= 16 && hash.bytes().all(|b| b.is_ascii_alphanumeric()) =>
        {
            format!("{stem}-{}…", &hash[..4])
        }
        _ => chain.to_owned(),
    }
}

fn basis(rule: &Explanation) -> &'static str {
    if rule.basis == Basis::Inferred { " (inferred)" } else { "" }
}

impl Way<'_> {
    /// Which chain the line of jumps starts at, if there is one. For NAT, the base chain goes without saying.
    fn path_start(&self, rule: &Explanation, kind: StepKind) -> Option<usize> {
        let start = usize::from(!self.verbose && kind != StepKind::Rule);
        (rule.trail.jumps.len() > start).then_some(start)
    }

    pub(super) fn rule_name(&self, rule: &Explanation, kind: StepKind) -> String {
        let trail = &rule.trail;
        let place = if self.verbose { rule_place(trail) } else { shorten(&rule_place(trail)) };
        // Where there are jumps, their line says it.
        let basis = if self.path_start(rule, kind).is_none() { basis(rule) } else { "" };
        match (&trail.rule.comment, trail.policy) {
            (_, true) => format!("{place} policy{basis}"),
            (Some(comment), _) => format!("{place} \"{comment}\"{basis}"),
            (None, _) => place + basis,
        }
    }

    pub(super) fn write_rule(
        &self,
        page: &mut Page<impl Write>,
        lead: &str,
        rule: &Explanation,
        kind: StepKind,
    ) -> io::Result<()> {
        let trail = &rule.trail;
        if self.verbose || kind == StepKind::Rule {
            page.line(lead, &format!("{}: {}", trail.backend, trail.rule.text), DIM)?;
        }
        let Some(skip) = self.path_start(rule, kind) else { return Ok(()) };
        let path: Vec<_> = rule_path(trail)
            .skip(skip)
            .map(|chain| if self.verbose { chain.to_owned() } else { shorten(chain) })
            .collect();
        page.line(lead, &format!("{}{}", path.join(" → "), basis(rule)), DIM)
    }
}
