//! The answer of `why`: the predicted paths in a trace's form, or what `--call` saw; the findings; and the verdict.

use std::io::{self, Write};

use anstyle::Style;
use tracer_analysis::StepKind;
use tracer_model::{
    finding::{Finding, Place, PolicyUnknown, PolicyVerdict, QuotedRule, Remark},
    named::NamedEndpoint,
    net::Proto,
};
use tracer_reach::{
    Answer, AnswerBasis, BackendCalls, ObjectAnswer, PredictedPath, PredictedStep, Verdict,
};

use super::{
    finding,
    page::{BOLD, CYAN, DIM, GREEN, PLAIN, RED, TextPage, YELLOW},
    path_lines::{TEXT_COLUMN, verb},
    rule::short_chain,
};
use crate::wording::{counted, describe, list, policies, verdicts};

/// Without `-v`, this many paths are shown step by step, and this many more get a line each.
const FULL_PATHS: usize = 2;
const BRIEF_PATHS: usize = 6;
/// Where a packet's label begins: after the time that a trace would have.
const LABEL_COLUMN: usize = 16;

fn style(verdict: Verdict) -> Style {
    match verdict {
        Verdict::Reachable | Verdict::Leaves => GREEN,
        Verdict::Unknown => YELLOW,
        Verdict::Partial | Verdict::Blocked => RED,
    }
}

pub fn write_answer(
    out: impl Write,
    answer: &Answer,
    colour: bool,
    verbose: bool,
) -> io::Result<()> {
    let mut page = TextPage::new(out, colour);
    if answer.calls.is_empty() {
        write_paths(&mut page, answer, answer.paths.iter().collect(), verbose)?;
    } else {
        // The trace's own lines come before.
        writeln!(page.out)?;
        write_calls(&mut page, answer, verbose)?;
    }
    write_findings(&mut page, &answer.findings)?;
    // With no API server there is nothing to add, and a denial has its finding.
    if let Some(policy) = &answer.policy
        && !matches!(
            policy,
            PolicyVerdict::Denied(_) | PolicyVerdict::Unknown(PolicyUnknown::NotRead)
        )
        && answer.findings.iter().all(|it| !it.remarks.contains(&Remark::Policies(policy.clone())))
    {
        page.line("policy: ", &policies::verdict(policy), PLAIN)?;
    }
    let prefix = format!("{} ({}): ", answer.verdict, answer.basis);
    page.line("", &(prefix + &verdicts::verdict(answer)), style(answer.verdict))?;
    page.out.flush()
}

pub fn write_object_answer(
    out: impl Write,
    answer: &ObjectAnswer,
    colour: bool,
    verbose: bool,
) -> io::Result<()> {
    let mut page = TextPage::new(out, colour);
    let shown = if verbose { answer.calls.len() } else { BRIEF_PATHS };
    for (call, verdict) in answer.calls.iter().take(shown) {
        let word = match verdict {
            PolicyVerdict::Allowed => "allowed",
            PolicyVerdict::Denied(_) => "denied",
            PolicyVerdict::Unknown(_) => "unknown",
        };
        page.line("policy: ", &format!("{}: {word}", policies::call(call)), PLAIN)?;
    }
    if let more @ 1.. = answer.calls.len().saturating_sub(shown) {
        page.line("", &format!("and {}; -v shows all", counted(more as u64, "more backend")), DIM)?;
    }
    write_findings(&mut page, &answer.findings)?;
    let prefix = format!("{} ({}): ", answer.verdict, AnswerBasis::Predicted);
    page.line("", &(prefix + &verdicts::object_verdict(answer)), style(answer.verdict))?;
    page.out.flush()
}

fn write_findings(page: &mut TextPage<impl Write>, findings: &[Finding]) -> io::Result<()> {
    for finding in findings {
        finding::write_timeless(
            page,
            finding.severity,
            finding.code(),
            &describe(finding),
            Some(finding),
        )?;
    }
    page.gap()
}

fn write_paths(
    page: &mut TextPage<impl Write>,
    answer: &Answer,
    mut paths: Vec<&PredictedPath>,
    verbose: bool,
) -> io::Result<()> {
    paths.sort_by_key(|path| (!path.verdict.is_failure(), path.verdict.is_good()));
    let shape =
        |path: &PredictedPath| (path.verdict, Vec::from_iter(path.steps.iter().map(|it| it.kind)));
    let (mut full, mut brief) = (Vec::<&PredictedPath>::new(), Vec::new());
    for path in paths {
        let is_new = full.len() < FULL_PATHS && full.iter().all(|it| shape(it) != shape(path));
        if verbose || is_new { full.push(path) } else { brief.push(path) }
    }
    for path in full {
        page.gap()?;
        let heading = format!(
            "#{} {} {} → {} (predicted)",
            path.flow.0,
            path.called.at.proto,
            short(&answer.client),
            short(&path.called)
        );
        page.line("", &heading, BOLD)?;
        write_steps(page, path, answer.has_several_nodes, verbose)?;
        let end = verdicts::path_end(path, answer.has_several_nodes);
        page.line(
            &format!("{:>1$} ", path.verdict.to_string(), TEXT_COLUMN - 1),
            &end,
            style(path.verdict),
        )?;
    }
    page.gap()?;
    for path in brief.iter().take(BRIEF_PATHS) {
        let text =
            format!("{}: {}", path.backend, verdicts::path_end(path, answer.has_several_nodes));
        page.line(&format!("#{:<3} {:<9} ", path.flow.0, path.verdict.to_string()), &text, PLAIN)?;
    }
    let rest = brief.get(BRIEF_PATHS..).unwrap_or_default();
    let counts = rest
        .chunk_by(|one, next| one.verdict == next.verdict)
        .map(|same| format!("{} {}", same.len(), same[0].verdict));
    match rest.len() {
        0 => Ok(()),
        more => page.line(
            "",
            &format!(
                "and {}: {}; -v shows all",
                counted(more as u64, "more backend"),
                list(counts)
            ),
            DIM,
        ),
    }
}

fn write_steps(
    page: &mut TextPage<impl Write>,
    path: &PredictedPath,
    has_several_nodes: bool,
    verbose: bool,
) -> io::Result<()> {
    let (mut node, mut packet) = ("", 0);
    for step in &path.steps {
        if has_several_nodes && std::mem::replace(&mut node, &step.place.node) != step.place.node {
            page.line("", &format!("on {node}"), CYAN)?;
        }
        let is_first = std::mem::replace(&mut packet, step.packet) != step.packet;
        let label = if is_first { label(step) } else { "" };
        let prefix = format!(
            "{:LABEL_COLUMN$}{label}{:>2$} ",
            "",
            verb(step.kind),
            TEXT_COLUMN - 1 - LABEL_COLUMN - label.len()
        );
        let style = match step.kind {
            StepKind::Drop => RED,
            StepKind::Connect | StepKind::Ingress | StepKind::Egress | StepKind::Deliver => PLAIN,
            _ => CYAN,
        };
        page.line(&prefix, &step_text(step, is_first, verbose), style)?;
        if let Some(rule) = step.rule.as_ref().filter(|_| verbose || step.kind == StepKind::Drop) {
            page.line(&" ".repeat(TEXT_COLUMN), &format!("{}: {}", rule.backend, rule.text), DIM)?;
        }
    }
    Ok(())
}

fn label(step: &PredictedStep) -> &'static str {
    match (step.tuple.proto, step.packet) {
        (Proto::TCP, 1) => "SYN",
        (Proto::TCP, 2) => "SYN-ACK",
        (Proto::TCP, _) => "data",
        (_, 1) => "request",
        _ => "reply",
    }
}

fn step_text(step: &PredictedStep, is_first: bool, verbose: bool) -> String {
    let link = step.link.as_deref().unwrap_or_default();
    let in_pod = if step.place.pod.is_some() { ", in the pod" } else { "" };
    let place = |QuotedRule { table, chain, .. }: &QuotedRule| {
        format!("{table}/{}", if verbose { chain.into() } else { short_chain(chain) })
    };
    let rule = step.rule.as_ref().map(|it| format!("  {}", place(it))).unwrap_or_default();
    let with_name = |end: &NamedEndpoint| {
        end.name.as_ref().map_or(end.at.to_string(), |name| format!("{} {name}", end.at))
    };
    match step.kind {
        StepKind::Connect => format!("from {} → {}", holder(&step.place), step.tuple.destination()),
        StepKind::Ingress | StepKind::Egress if is_first => format!("{link:<12} {}", step.tuple),
        StepKind::Dnat => format!("→ {}{in_pod}{rule}", with_name(&step.destination)),
        StepKind::Snat => format!("→ {}{in_pod}{rule}", step.tuple.src),
        StepKind::UndoDnat => format!("dnat: from {}", with_name(&step.source)),
        StepKind::UndoSnat => format!("snat: to {}", step.tuple.dst),
        StepKind::Encap => step.peer.as_ref().map(|peer| format!("to {peer}")).unwrap_or_default(),
        StepKind::Deliver => format!("to {}", holder(&step.place)),
        StepKind::Drop => format!("in {}{rule}", holder(&step.place)),
        _ => link.to_owned(),
    }
}

fn holder(place: &Place) -> String {
    match &place.pod {
        Some(pod) => pod
            .name
            .as_ref()
            .map_or(format!("the pod behind {}", pod.link), |name| format!("pod {name}")),
        None => "the node".to_owned(),
    }
}

/// As in a flow's heading.
fn short(end: &NamedEndpoint) -> String {
    match (&end.name, end.at.port) {
        (Some(name), 0) => name.to_string(),
        (Some(name), port) => format!("{name}:{port}"),
        (None, _) => end.at.to_string(),
    }
}

fn write_calls(page: &mut TextPage<impl Write>, answer: &Answer, verbose: bool) -> io::Result<()> {
    let mut rows: Vec<_> = answer.calls.iter().collect();
    rows.sort_by_key(|row| (!row.differs(), row.observed().is_some_and(Verdict::is_good)));
    let shown = if verbose { rows.len() } else { rows.len().min(BRIEF_PATHS) };
    for row in &rows[..shown] {
        let observed = row.observed().unwrap_or(Verdict::Unknown);
        page.line(
            &format!("{:<9} ", observed.to_string()),
            &call_text(row),
            if row.differs() { YELLOW } else { PLAIN },
        )?;
    }
    if shown < rows.len() {
        page.line(
            "",
            &format!("and {}; -v shows all", counted((rows.len() - shown) as u64, "more backend")),
            DIM,
        )?;
    }
    let differs = |path: &&PredictedPath| {
        rows.iter().any(|row| {
            row.differs()
                && row.called == path.called
                && [&path.backend, &path.called].contains(&&row.backend)
        })
    };
    let paths: Vec<_> = answer.paths.iter().filter(differs).collect();
    if !paths.is_empty() {
        page.gap()?;
        page.line("", "The model predicted otherwise, and what was observed stands. This is what it expected:", YELLOW)?;
        write_paths(page, answer, paths, verbose)?;
    }
    Ok(())
}

fn call_text(row: &BackendCalls) -> String {
    let by = if row.backend == row.called { "" } else { " through the service" };
    let to_destination = verdicts::tally(&row.to_destination).map(|it| format!("{it}{by}"));
    let direct = verdicts::tally(&row.direct).map(|it| format!("{it} directly"));
    let predicted = row.predicted.filter(|_| row.differs()).map(|it| format!("predicted: {it}"));
    let parts: Vec<_> = [to_destination, direct, predicted].into_iter().flatten().collect();
    format!("{}: {}", row.backend, parts.join("; "))
}
