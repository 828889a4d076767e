//! A trace as a document: Markdown for an issue, or HTML for a browser. Pure.
//!
//! [`Report`] is an [`Output`] that keeps a bounded part of any trace, and turns it into a [`Document`].
//! All that a document holds is untrusted text, which each format escapes as it writes.

mod backends;
mod element;
mod ends;
mod environment;
mod findings;
mod flows;
mod html;
mod markdown;
mod packets;
mod path;
mod sequence;
#[cfg(test)]
mod tests;
mod transcript;

use std::io;

use environment::Environment;
use findings::FindingCard;
use flows::{FlowCard, Flows};
use serde::Serialize;
use tracer_analysis::{Output, Summary, TracedPacket};
use tracer_model::{facts::Facts, finding::Finding, record::Start, text::printable, time::Time};

use crate::wording::{counted, duration, patterns};

const MAX_NODES: usize = 32;
const MAX_NOTES: usize = 32;
/// No name or sentence of an honest capture is longer, in characters.
const MAX_TEXT: usize = 600;

#[derive(Default)]
pub struct Report {
    document: Document,
    flows: Flows,
}

#[derive(Default, Serialize)]
pub struct Document {
    subject: String,
    /// When it began, how long it took and what it saw, in a sentence.
    totals: String,
    /// What the reader has to know of the capture itself.
    notes: Vec<String>,
    findings: Excerpt<FindingCard>,
    nodes: Excerpt<Environment>,
    backends: Excerpt<backends::Row>,
    patterns: Excerpt<String>,
    flows: Excerpt<FlowCard>,
    #[serde(skip)]
    began: Option<Time>,
}

/// The first of a list, and how many are left out.
#[derive(Serialize)]
struct Excerpt<T> {
    shown: Vec<T>,
    more: u64,
}

impl<T> Default for Excerpt<T> {
    fn default() -> Self {
        Self { shown: Vec::new(), more: 0 }
    }
}

impl<T> Excerpt<T> {
    fn first(limit: usize, items: impl IntoIterator<Item = T>) -> Self {
        Self::map_first(limit, items, |item| item)
    }

    fn map_first<I>(
        limit: usize,
        items: impl IntoIterator<Item = I>,
        map: impl Fn(I) -> T,
    ) -> Self {
        let mut items = items.into_iter();
        Self { shown: items.by_ref().take(limit).map(map).collect(), more: items.count() as u64 }
    }
}

/// Text from a capture, printable and of a bounded length.
fn clip(text: impl ToString) -> String {
    let text = text.to_string();
    let text = printable(&text);
    match text.char_indices().nth(MAX_TEXT) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into_owned(),
    }
}

impl Report {
    /// Adds a remark about the input, such as that it was cut short.
    pub fn note(&mut self, note: &str) {
        if self.document.notes.len() < MAX_NOTES {
            self.document.notes.push(clip(note));
        }
    }

    /// Call it after the summary.
    pub fn finish(self) -> Document {
        self.document
    }

    fn note_losses(&mut self, summary: &Summary) {
        let counts = summary.counts;
        for (count, what) in [
            (counts.lost, "Events lost"),
            (counts.evicted_flows, "Flows forgotten to make room"),
            (counts.unjudged_flows, "Flows that could not be judged"),
            (counts.missed_probes, "Probe runs missed, of any packet on the machine"),
        ] {
            if count > 0 {
                self.note(&format!("{what}: {count}."));
            }
        }
    }
}

impl Output for Report {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()> {
        let Document { subject, nodes, began, .. } = &mut self.document;
        if began.is_none() {
            (*subject, *began) = (clip(&start.subject), Some(start.time));
        }
        if nodes.shown.len() < MAX_NODES {
            nodes.shown.push(Environment::new(start, facts));
        } else {
            nodes.more += 1;
        }
        Ok(())
    }

    fn packet(&mut self, traced: &TracedPacket, facts: &Facts) -> io::Result<()> {
        let only = self.document.nodes.shown.first().map_or("", |node| &node.name);
        self.flows.see(traced, traced.node.unwrap_or(only), facts)
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        self.flows.pin(finding);
        Ok(())
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        self.note_losses(summary);
        let document = &mut self.document;
        let began = document.began.unwrap_or(summary.end.time);
        document.totals = format!(
            "{} in {}, over {} from {}",
            counted(summary.counts.packets, "packet"),
            counted(summary.counts.flows, "flow"),
            duration(summary.end.time.since(began)),
            began.timestamp().strftime("%F %T UTC"),
        );
        document.findings = findings::cards(&summary.findings)?;
        document.backends = backends::rows(&summary.backends, facts);
        document.patterns = Excerpt::first(MAX_NOTES, patterns(summary).map(clip));
        document.flows = std::mem::take(&mut self.flows).cards(summary)?;
        findings::link(&mut document.findings.shown, &document.flows.shown);
        Ok(())
    }
}
