//! Markdown for a GitHub issue.
//!
//! Text from a capture stands only in code blocks and code spans. Backslashes would keep it from being
//! markup, but not from being a link, a mention of a person or a reference to an issue.

use super::{
    Document, backends::BackendRow, ends::NamedAddress, environment::Environment, excerpt::Excerpt,
};

/// An issue holds 65,536 characters. This leaves some for the reporter's own words.
const LIMIT: usize = 60_000;
/// The most that each section may take. The trace has the rest.
const NOTES: usize = 4_000;
const FINDINGS: usize = 20_000;
const ENVIRONMENT: usize = 12_000;
const BACKENDS: usize = 6_000;
/// For the lines around a section's items.
const FRAME: usize = 300;

/// Bytes, which no way of counting characters exceeds, with the return that a form adds to each line.
fn size(text: &str) -> usize {
    text.len() + text.matches('\n').count()
}

/// What would end a span or a table's cell is spelt out, as control characters are.
fn span(text: &str) -> String {
    match text.trim() {
        "" => String::new(),
        text => format!("`{}`", text.replace('`', "\\u{60}").replace('|', "\\u{7c}")),
    }
}

fn block(text: &str) -> String {
    format!("```text\n{}\n```\n", text.replace("```", "``\\u{60}"))
}

/// Each item that fits the room, and then a line on how many do not.
fn fit<T>(items: &Excerpt<T>, room: usize, what: &str, show: impl Fn(&T) -> String) -> String {
    let (mut text, mut room, mut more) = (String::new(), room.saturating_sub(FRAME), items.more);
    for item in items.shown.iter().map(show) {
        match room.checked_sub(size(&item)) {
            Some(left) => (room, text) = (left, text + &item),
            None => more += 1,
        }
    }
    if more > 0 {
        text += &format!("\n{what} left out: {more}. `viptrace read` shows the whole capture.\n");
    }
    text
}

impl Document {
    /// It fits an issue, whatever the capture holds.
    pub fn markdown(&self) -> String {
        let version = env!("CARGO_PKG_VERSION");
        let mut text = format!("## viptrace report: {}\n\n", span(&self.subject));
        text += &format!("{}. Written by viptrace {version}.\n", self.totals);
        let notes = Excerpt::first(usize::MAX, &self.notes);
        text += &fit(&notes, NOTES, "Notes", |note| format!("\n> {}\n", span(note)));

        text += "\n### Findings\n";
        if self.findings.shown.is_empty() {
            text += "\nNone.\n";
        }
        text += &fit(&self.findings, FINDINGS, "Findings", |it| {
            let reach = it.reach.as_ref().map_or(String::new(), |reach| format!(" in {reach}"));
            format!("\n**{}** `{}`{reach}\n\n{}", it.severity, it.code, block(&it.text))
        });

        text += "\n### Environment\n";
        let each = (ENVIRONMENT - FRAME) / self.nodes.shown.len().clamp(1, 4);
        text += &fit(&self.nodes, ENVIRONMENT, "Nodes", |node| environment(node, each));

        if !self.backends.shown.is_empty() {
            text += "\n### Backends\n\n\
                     | called | backend | path | attempts | requests | answered | failed | resets | resent | handshake | first byte: median / p99 / max | outcomes |\n\
                     |---|---|---|--:|--:|--:|--:|--:|--:|--:|--:|---|\n";
            text += &fit(&self.backends, BACKENDS, "Backends", row);
            text += &fit(&self.patterns, NOTES, "Patterns", |it| format!("\n{}\n", span(it)));
        }

        text += "\n### Trace\n";
        if self.flows.shown.is_empty() {
            text += "\nNo packet matched.\n";
        }
        let room = LIMIT.saturating_sub(size(&text));
        text + &fit(&self.flows, room, "Flows", |flow| format!("\n{}", block(&flow.text)))
    }
}

/// Its lists share the room, and each passes on what it does not use.
fn environment(node: &Environment, room: usize) -> String {
    let [name, kernel, subject] = [&node.name, &node.kernel, &node.subject].map(|it| span(it));
    let mut text = format!("\nNode {name}, Linux {kernel}, tracing {subject}\n");
    for (done, (title, lines)) in node.lists.iter().enumerate() {
        let share = room.saturating_sub(size(&text)) / (node.lists.len() - done);
        let mut used = FRAME / 2;
        let fits = |line: &&String| {
            used += size(&block(line)) - size(&block("")) + 2;
            used <= share
        };
        let mut shown: Vec<_> = lines.shown.iter().take_while(fits).cloned().collect();
        let more = lines.more + (lines.shown.len() - shown.len()) as u64;
        shown.extend((more > 0).then(|| format!("… and {more} more")));
        let lines = block(&shown.join("\n"));
        text += &format!("\n<details><summary>{title}</summary>\n\n{lines}\n</details>\n");
    }
    text
}

fn row(row: &BackendRow) -> String {
    let named = |named: &NamedAddress| span(&format!("{} {}", named.address, named.name));
    let BackendRow { attempts, requests, answered, failed, resets, retransmissions, .. } = row;
    let BackendRow { service, backend, path, handshake, response, outcomes, .. } = row;
    let (service, backend) = (named(service), backend.as_ref().map(named).unwrap_or_default());
    let failed = if *failed > 0 { format!("**{failed}**") } else { failed.to_string() };
    let path = span(path);
    format!(
        "| {service} | {backend} | {path} | {attempts} | {requests} | {answered} | {failed} | {resets} | {retransmissions} | \
         {handshake} | {response} | {outcomes} |\n"
    )
}
