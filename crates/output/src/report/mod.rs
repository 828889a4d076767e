//! A trace as a document: Markdown for an issue, or HTML for a browser. Pure.
//!
//! [`Report`] is an [`Output`] that keeps a bounded part of any trace, and turns it into a [`Document`].
//! All that a document holds is untrusted text, which each format escapes as it writes.

mod backends;
mod element;
mod ends;
mod environment;
mod excerpt;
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
use excerpt::{Excerpt, clip};
use findings::FindingCard;
use flows::{FlowCard, ReportFlows};
use serde::Serialize;
use tracer_analysis::{Output, Summary, TracedPacket};
use tracer_model::{facts::Facts, finding::Finding, record::Start, time::Time};

use crate::wording::{counted, duration, patterns};

const MAX_NODES: usize = 32;
const MAX_NOTES: usize = 32;

#[derive(Default)]
pub struct Report {
    document: Document,
    flows: ReportFlows,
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
    backends: Excerpt<backends::BackendRow>,
    patterns: Excerpt<String>,
    flows: Excerpt<FlowCard>,
    #[serde(skip)]
    began: Option<Time>,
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
        // A finding refers only to the flows that the document shows.
        for card in &mut document.findings.shown {
            card.flows.retain(|id| document.flows.shown.iter().any(|flow| flow.id == *id));
        }
        Ok(())
    }
}
