//! The closing summary.

use std::io::{self, Write};

use tracer_analysis::{BackendStats, Summary};
use tracer_model::{
    facts::Facts,
    finding::Severity,
    net::{Endpoint, Proto},
    record::WatchCounters,
    request::RequestOutcome,
};

use super::{
    clients,
    clock::DisplayClock,
    finding::style,
    page::{BOLD, DIM, PLAIN, RED, TextPage, YELLOW},
};
use crate::wording::{
    counted, describe, duration, patterns, response_codes, response_times, unanswered,
};

/// With more backends than this, those that failed most are shown.
const MAX_ROWS: usize = 40;

pub(super) fn write(
    page: &mut TextPage<impl Write>,
    summary: &Summary,
    facts: &Facts,
    clock: &DisplayClock,
) -> io::Result<()> {
    let counts = summary.counts;
    let (packets, flows) = (counted(counts.packets, "packet"), counted(counts.flows, "flow"));
    let mut totals = format!("{packets} in {flows}, {} lost", counted(counts.lost, "event"));
    for more in nonzero([
        (counts.evicted_flows, "evicted flow"),
        (counts.missed_probes, "missed probe run"),
    ]) {
        totals += &format!(", {more}");
    }
    let prefix = if summary.is_running { "So far: " } else { "" };
    match summary.watch_counters {
        Some(WatchCounters { packets, calls, passed_over, uncounted }) => {
            let (packets, calls) = (counted(packets, "packet"), counted(calls, "call"));
            page.line(prefix, &format!("{packets} and {calls} counted; followed {totals}"), BOLD)?;
            if uncounted > 0 {
                let text = format!(
                    "{} could not be counted: the tables were full, or the server's packets bypass the node",
                    counted(uncounted, "call")
                );
                page.line("", &text, YELLOW)?;
            }
            if passed_over > 0 {
                let symptoms = counted(passed_over, "symptom");
                page.line("", &format!("{symptoms} came too fast to be sampled"), YELLOW)?;
            }
        }
        None => page.line(prefix, &totals, BOLD)?,
    }
    if counts.unjudged_flows > 0 {
        let flows = counted(counts.unjudged_flows, "flow");
        let text = format!("{flows} could not be judged, for lost events or for lack of room");
        page.line("", &text, YELLOW)?;
    }
    table(page, summary, facts)?;
    clients::clients(page, &summary.clients)?;
    clients::slowest(page, &summary.slowest, facts, clock)?;
    for pattern in patterns(summary) {
        page.line("", &pattern, YELLOW)?;
    }
    // A single finding about a single flow has just been shown.
    if !summary.is_running && counts.flows <= 1 && summary.findings.len() <= 1 {
        return Ok(());
    }
    for finding in summary.findings.iter().filter(|finding| finding.severity > Severity::Info) {
        let (code, flows) = (finding.code(), counted(finding.flow_count, "flow"));
        let (span, message) = (clock.span(finding), describe(finding).message);
        let text = format!("{}[{code}] in {flows}, {span}: {message}", finding.severity);
        page.line("", &text, style(finding.severity))?;
    }
    Ok(())
}

fn table(page: &mut TextPage<impl Write>, summary: &Summary, facts: &Facts) -> io::Result<()> {
    let mut rows: Vec<&BackendStats> = summary.backends.iter().collect();
    let left_out = rows.len().saturating_sub(MAX_ROWS);
    rows.sort_by_key(|row| {
        std::cmp::Reverse((row.requests.failed(), row.requests.total, row.attempts()))
    });
    rows.truncate(MAX_ROWS);
    rows.sort_by_key(|row| (row.service, row.backend));
    let named =
        |at: Endpoint| facts.last_name(at).map_or(at.to_string(), |name| format!("{at} {name}"));
    let mut lines = Vec::new();
    let mut service = None;
    for row in rows {
        let translated = row.service != row.backend;
        if translated && service.replace(row.service) != Some(row.service) {
            lines.push((named(row.service), String::new(), Default::default(), PLAIN));
        }
        let (requests, failed) = (row.requests.total, row.requests.failed());
        let answered = row.requests.of(RequestOutcome::Answered);
        let numbers = format!("{requests:>10}{answered:>10}{failed:>8}{:>10}", row.attempts());
        let name = format!("{}{}", if translated { "  → " } else { "" }, named(row.backend));
        lines.push((
            name,
            numbers,
            details(row),
            if failed > 0 || row.failed > 0 { RED } else { PLAIN },
        ));
    }
    let Some(width) = lines.iter().map(|(name, ..)| name.chars().count()).max() else {
        return Ok(());
    };
    let width = width.clamp("backend".len(), 60);
    page.line(&format!("{:<width$}  requests  answered  failed  attempts", "backend"), "", PLAIN)?;
    for (name, numbers, details, style) in lines {
        if name.chars().count() > width {
            page.line("", &name, style)?;
            page.line(&format!("{:width$}{numbers}", ""), "", style)?;
        } else {
            page.line(&format!("{name:<width$}{numbers}"), "", style)?;
        }
        for details in details.iter().filter(|it| !it.is_empty()) {
            page.line("      ", details, DIM)?;
        }
    }
    if left_out > 0 {
        page.line("", &format!("… and {left_out} more; -o json lists them all"), PLAIN)?;
    }
    Ok(())
}

/// What a row has beyond its columns, for which a terminal is too narrow.
fn details(row: &BackendStats) -> [String; 2] {
    let segments = nonzero([(row.resets, "RST"), (row.retransmissions, "retransmission")]);
    let groups = [
        Vec::from_iter(unanswered(&row.requests)).join(", "),
        response_codes(&row.requests),
        Vec::from_iter(segments).join(", "),
    ];
    let outcomes = groups.into_iter().filter(|it| !it.is_empty());
    let handshake = row.handshake().filter(|_| row.service.proto == Proto::TCP);
    let handshake = handshake.map(|took| format!("handshake {}", duration(took)));
    let answer =
        response_times(row).map(|times| format!("first byte {times} (median / p99 / max)"));
    [
        Vec::from_iter(outcomes).join("; "),
        Vec::from_iter(answer.into_iter().chain(handshake)).join(", "),
    ]
}

fn nonzero(counts: [(u64, &str); 2]) -> impl Iterator<Item = String> {
    counts.into_iter().filter(|(count, _)| *count > 0).map(|(count, noun)| counted(count, noun))
}
