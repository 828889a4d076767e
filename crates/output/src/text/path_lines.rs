//! The lines of packets' ways, before they are laid out.
//!
//! On a busy node most are held back and never shown. So their times are not yet in words, and their words are not
//! yet made safe or wrapped.

use std::{
    fmt::{self, Write as _},
    io::{self, Write},
    time::Duration,
};

use anstyle::Style;
use jiff::tz::TimeZone;
use tracer_analysis::StepKind;
use tracer_model::time::Time;

use super::page::{Page, SPACES, pad};
use crate::wording::duration;

/// The columns at which a line's time ends, its verb starts, and its words start.
const TIME_END: usize = 15;
const VERB: usize = 25;
const WORDS: usize = 30;

fn verb(kind: StepKind) -> &'static str {
    match kind {
        StepKind::Connect => "call",
        StepKind::Ingress => "in",
        StepKind::Egress => "out",
        StepKind::Seen => "on",
        StepKind::Function => "fn",
        StepKind::Dnat => "dnat",
        StepKind::Snat => "snat",
        StepKind::UndoDnat | StepKind::UndoSnat => "undo",
        StepKind::Hairpin => "turn",
        StepKind::Redirect => "jump",
        StepKind::Encap => "wrap",
        StepKind::Decap => "open",
        StepKind::Upcall => "ask",
        StepKind::Rule => "rule",
        StepKind::Conntrack => "ct",
        StepKind::Deliver => "done",
        StepKind::Drop => "drop",
    }
}

/// What comes before a line's words.
#[derive(Clone, Copy)]
pub(super) enum Lead {
    Nothing,
    /// A packet's first line, with its kind. One that is its only line has no step.
    Opening {
        time: Time,
        label: &'static str,
        step: Option<StepKind>,
    },
    /// A further step, and how long after the first it came.
    Step(Duration, StepKind),
    /// More about the step above.
    Below,
    Wait,
}

impl Lead {
    fn write(self, zone: &TimeZone, out: &mut String) -> fmt::Result {
        let verb = match self {
            Self::Nothing => return Ok(()),
            Self::Opening { time, label, step } => {
                write!(out, "{:.6} {label} ", zone.to_datetime(time.timestamp()).time())?;
                step.map(verb)
            }
            Self::Step(offset, step) => {
                write!(out, "+{}", duration(offset))?;
                out.insert_str(0, &SPACES[..TIME_END.saturating_sub(out.chars().count())]);
                Some(verb(step))
            }
            Self::Below => Some(""),
            Self::Wait => Some("wait"),
        };
        pad(out, VERB);
        if let Some(verb) = verb {
            out.extend([verb, &SPACES[VERB + verb.len()..WORDS]]);
        }
        Ok(())
    }
}

struct Line {
    lead: Lead,
    /// Where in the words it ends.
    end: usize,
    style: Style,
}

pub(super) struct WayLines {
    words: String,
    lines: Vec<Line>,
}

/// With room for a handshake.
impl Default for WayLines {
    fn default() -> Self {
        Self { words: String::with_capacity(512), lines: Vec::with_capacity(12) }
    }
}

impl WayLines {
    /// About how many bytes they will take.
    pub(super) fn size(&self) -> usize {
        self.words.len() + self.lines.len() * WORDS
    }

    /// `write` appends the line's words to those of the lines before it.
    pub(super) fn add(
        &mut self,
        lead: Lead,
        style: Style,
        write: impl FnOnce(&mut String) -> fmt::Result,
    ) -> fmt::Result {
        write(&mut self.words)?;
        self.lines.push(Line { lead, end: self.words.len(), style });
        Ok(())
    }

    pub(super) fn show(self, page: &mut Page<impl Write>, zone: &TimeZone) -> io::Result<()> {
        let (mut start, mut lead) = (0, String::new());
        for line in self.lines {
            lead.clear();
            line.lead.write(zone, &mut lead).map_err(io::Error::other)?;
            page.line(&lead, &self.words[start..line.end], line.style)?;
            start = line.end;
        }
        Ok(())
    }
}
