//! The rule behind a step, and the jumps that led to it.

use std::{
    borrow::Cow,
    fmt::{self, Write},
};

use tracer_analysis::StepKind;
use tracer_model::rule::{Basis, Explanation};

use super::{
    packet::PacketText,
    page::DIM,
    path_lines::{LinePrefix, PathLines},
};

fn basis(rule: &Explanation) -> &'static str {
    if rule.basis == Basis::Inferred { " (inferred)" } else { "" }
}

/// kube-proxy's chains end in a hash, of which the start is enough to find them by.
pub(super) fn short_chain(chain: &str) -> Cow<'_, str> {
    let is_hash = |it: &str| it.len() >= 16 && it.bytes().all(|b| b.is_ascii_alphanumeric());
    match chain.rsplit_once('-').filter(|(_, hash)| is_hash(hash)) {
        Some((stem, hash)) => [stem, "-", &hash[..4], "…"].concat().into(),
        None => chain.into(),
    }
}

impl PacketText<'_> {
    /// Which chain the line of jumps starts at, if there is one. For NAT, the base chain goes without saying.
    fn path_start(&self, rule: &Explanation, kind: StepKind) -> Option<usize> {
        let start = usize::from(!self.verbose && kind != StepKind::Rule);
        (rule.rule_path.jumps.len() > start).then_some(start)
    }

    fn name_chain(&self, chain: &str, text: &mut String) {
        text.push_str(&if self.verbose { chain.into() } else { short_chain(chain) });
    }

    pub(super) fn name_rule(&self, rule: &Explanation, kind: StepKind, text: &mut String) {
        let rule_path = &rule.rule_path;
        text.extend([&rule_path.table, "/"]);
        self.name_chain(&rule_path.rule.chain, text);
        match (rule_path.rule.remark(), rule_path.policy) {
            (_, true) => text.push_str(" policy"),
            (Some(comment), _) => text.extend([" \"", comment, "\""]),
            (None, _) => {}
        }
        // Where there are jumps, their line says it.
        if self.path_start(rule, kind).is_none() {
            text.push_str(basis(rule));
        }
    }

    pub(super) fn write_rule(
        &self,
        lines: &mut PathLines,
        rule: &Explanation,
        kind: StepKind,
    ) -> fmt::Result {
        let rule_path = &rule.rule_path;
        if self.verbose || kind == StepKind::Rule {
            lines.add(LinePrefix::Below, DIM, |text| {
                write!(text, "{}: {}", rule_path.backend, rule_path.rule.text)
            })?;
        }
        let Some(skip) = self.path_start(rule, kind) else { return Ok(()) };
        lines.add(LinePrefix::Below, DIM, |text| {
            for (place, chain) in rule_path.chains().skip(skip).enumerate() {
                text.push_str(if place > 0 { " → " } else { "" });
                self.name_chain(chain, text);
            }
            text.write_str(basis(rule))
        })
    }
}
