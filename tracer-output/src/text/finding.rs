//! A finding, and its end.

use std::io::{self, Write};

use anstyle::Style;
use jiff::tz::TimeZone;
use tracer_model::{
    finding::{Finding, Severity},
    rule::Basis,
    time::Time,
};

use super::page::{BOLD, GREEN, PLAIN, Page, RED, YELLOW};
use crate::wording::{Wording, counted};

pub(super) fn style(severity: Severity) -> Style {
    match severity {
        Severity::Error => RED,
        Severity::Warning => YELLOW,
        Severity::Info => BOLD,
    }
}

fn clock(time: Time, zone: &TimeZone) -> String {
    zone.to_datetime(time.timestamp()).strftime("%H:%M:%S%.3f").to_string()
}

/// When a finding's flows failed and, if it has been, when it was resolved.
pub(crate) fn span(finding: &Finding, zone: &TimeZone) -> String {
    let (first, last) = (clock(finding.first_seen, zone), clock(finding.last_seen, zone));
    let span = if first == last { first } else { format!("{first} to {last}") };
    match finding.resolved {
        Some(time) => format!("{span}, resolved at {}", clock(time, zone)),
        None => span,
    }
}

pub(super) fn write(
    page: &mut Page<impl Write>,
    finding: &Finding,
    wording: &Wording,
    zone: &TimeZone,
) -> io::Result<()> {
    let basis = if finding.basis == Basis::Inferred { " (inferred)" } else { "" };
    let title =
        format!("{}[{}]: {}{basis}", finding.severity, finding.cause.code(), wording.message);
    page.gap()?;
    page.line("", &title, style(finding.severity))?;
    page.line("  when: ", &format!("{} (finding {})", span(finding, zone), finding.id), PLAIN)?;
    for (label, text) in &wording.evidence {
        page.line(&format!("{label:>6}: "), text, PLAIN)?;
    }
    page.line("   fix: ", &wording.fix, BOLD)?;
    page.out.flush()
}

pub(super) fn write_resolved(
    page: &mut Page<impl Write>,
    finding: &Finding,
    time: Time,
    zone: &TimeZone,
) -> io::Result<()> {
    let (code, flows) = (finding.cause.code(), counted(finding.flow_count, "flow"));
    let [time, first, last] =
        [time, finding.first_seen, finding.last_seen].map(|it| clock(it, zone));
    page.gap()?;
    page.line("", &format!("resolved[{code}]: finding {} is over at {time}", finding.id), GREEN)?;
    page.line("  when: ", &format!("it hit {flows} from {first} to {last}"), PLAIN)?;
    page.out.flush()
}
