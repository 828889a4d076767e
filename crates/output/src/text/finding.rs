//! A finding, and its end.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anstyle::Style;
use tracer_model::{
    finding::{Code, Culprit, Finding, FindingId, Severity},
    rule::Basis,
    time::Time,
};

use super::{
    clock::DisplayClock,
    page::{BOLD, GREEN, PLAIN, RED, TextPage, YELLOW},
};
use crate::wording::{Wording, counted};

pub(super) fn style(severity: Severity) -> Style {
    match severity {
        Severity::Error => RED,
        Severity::Warning => YELLOW,
        Severity::Info => BOLD,
    }
}

/// The finding that was printed last. If it gets its culprit or becomes an error straight after, only what is new
/// is printed.
pub(super) struct ShownFinding {
    id: FindingId,
    code: Code,
    culprit: Option<Box<Culprit>>,
    fix: String,
    evidence: Vec<String>,
}

impl ShownFinding {
    pub(super) fn of(finding: &Finding, wording: &Wording) -> Self {
        Self {
            id: finding.id,
            code: finding.code(),
            culprit: finding.culprit.clone(),
            fix: wording.fix.clone(),
            evidence: wording.evidence.iter().map(|(_, text)| text.clone()).collect(),
        }
    }

    /// Whether what was printed still stands. A culprit that has been replaced does not.
    fn holds_for(&self, finding: &Finding) -> bool {
        (self.id, self.code) == (finding.id, finding.code())
            && finding.withdraws.is_none()
            && (self.culprit.is_none() || self.culprit == finding.culprit)
    }
}

pub(super) fn write(
    page: &mut TextPage<impl Write>,
    finding: &Finding,
    wording: &Wording,
    clock: &DisplayClock,
    above: Option<ShownFinding>,
) -> io::Result<()> {
    let above = above.filter(|it| it.holds_for(finding));
    let title = title(finding.severity, finding.code(), wording, Some(finding));
    page.gap()?;
    if let Some(code) = finding.withdraws {
        let text = format!(
            "withdrawn[{code}]: later packets disprove finding {}; this is what is still known",
            finding.id
        );
        page.line("", &text, GREEN)?;
    }
    page.line("", &title, style(finding.severity))?;
    let rest = if above.is_some() { "; the rest is as above" } else { "" };
    page.line(
        "  when: ",
        &format!("{} (finding {}{rest})", clock.span(finding), finding.id),
        PLAIN,
    )?;
    let shown = above.as_ref().map_or(&[][..], |it| &it.evidence);
    for (label, text) in wording.evidence.iter().filter(|(_, text)| !shown.contains(text)) {
        page.line(&format!("{label:>6}: "), text, PLAIN)?;
    }
    if above.is_none_or(|it| it.culprit != finding.culprit || it.fix != wording.fix) {
        write_advice(page, wording, finding.culprit.is_some())?;
    }
    if let Some(path) = &finding.capture {
        page.line("  file: ", &path.display().to_string(), PLAIN)?;
    }
    page.out.flush()
}

fn title(
    severity: Severity,
    code: impl Display,
    wording: &Wording,
    finding: Option<&Finding>,
) -> String {
    let is_inferred = finding.is_some_and(|it| it.basis == Basis::Inferred);
    format!(
        "{severity}[{code}]: {}{}",
        wording.message,
        if is_inferred { " (inferred)" } else { "" }
    )
}

/// A finding of `why`, or a concern of `check`. Either is of one moment, and is told once.
pub(super) fn write_timeless(
    page: &mut TextPage<impl Write>,
    severity: Severity,
    code: impl Display,
    wording: &Wording,
    finding: Option<&Finding>,
) -> io::Result<()> {
    page.gap()?;
    page.line("", &title(severity, code, wording, finding), style(severity))?;
    wording
        .evidence
        .iter()
        .try_for_each(|(label, text)| page.line(&format!("{label:>6}: "), text, PLAIN))?;
    write_advice(page, wording, finding.is_some_and(|it| it.culprit.is_some()))
}

/// A culprit that no search has found only repeats the message.
fn write_advice(
    page: &mut TextPage<impl Write>,
    wording: &Wording,
    is_searched: bool,
) -> io::Result<()> {
    if let Some(culprit) =
        wording.culprit.as_ref().filter(|_| is_searched && !wording.is_culprit_told)
    {
        page.line(" cause: ", &culprit.text, BOLD)?;
    }
    page.line("   fix: ", &wording.fix, BOLD)?;
    if let Some(remedy) = &wording.remedy {
        page.line("   run: ", &format!("as root on {}", remedy.node), PLAIN)?;
        remedy.commands.iter().try_for_each(|command| page.command(command))?;
    }
    if let Some(manifest) = &wording.manifest {
        page.line(" apply: ", "with kubectl apply -f", PLAIN)?;
        manifest.lines().try_for_each(|line| page.command(line))?;
    }
    Ok(())
}

pub(super) fn write_resolved(
    page: &mut TextPage<impl Write>,
    finding: &Finding,
    time: Time,
    clock: &DisplayClock,
) -> io::Result<()> {
    let (code, flows) = (finding.code(), counted(finding.flow_count, "flow"));
    let [time, first, last] =
        [time, finding.first_seen, finding.last_seen].map(|it| clock.show(it));
    page.gap()?;
    page.line("", &format!("resolved[{code}]: finding {} is over at {time}", finding.id), GREEN)?;
    // A finding that ARP or NDP shows has no flows.
    let what = if finding.flow_count == 0 { "lasted".to_owned() } else { format!("hit {flows}") };
    page.line("  when: ", &format!("it {what} from {first} to {last}"), PLAIN)?;
    page.out.flush()
}
