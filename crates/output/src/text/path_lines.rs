//! The lines of packets' paths, before they are laid out.
//!
//! On a busy node most are held back and never shown. So their times are not yet formatted, and their text is not
//! yet escaped or wrapped.

use std::{
    fmt::{self, Write as _},
    io::{self, Write},
    time::Duration,
};

use anstyle::Style;
use jiff::tz::TimeZone;
use tracer_analysis::StepKind;
use tracer_model::time::Time;

use super::page::{SPACES, TextPage, pad};
use crate::wording::duration;

/// The columns at which a line's time ends, and at which its text starts: with no verb before it, and with one.
/// Verbs are right-aligned, so that long ones use the room of the packet's label and a tuple fits in 80 columns.
const TIME_END: usize = 15;
const BRIEF_TEXT: usize = 25;
pub(crate) const TEXT_COLUMN: usize = 30;

pub(super) fn verb(kind: StepKind) -> &'static str {
    match kind {
        StepKind::Connect => "call",
        StepKind::Ingress => "in",
        StepKind::Egress => "out",
        StepKind::Seen => "on",
        StepKind::Function => "fn",
        StepKind::Dnat => "dnat",
        StepKind::Snat => "snat",
        StepKind::UndoDnat | StepKind::UndoSnat => "undo",
        StepKind::Hairpin => "hairpin",
        StepKind::Redirect => "redirect",
        StepKind::Encap => "encap",
        StepKind::Decap => "decap",
        StepKind::Upcall => "upcall",
        StepKind::Rule => "rule",
        StepKind::Conntrack => "ct",
        StepKind::Deliver => "deliver",
        StepKind::Drop => "drop",
    }
}

/// What comes before a line's text.
#[derive(Clone, Copy)]
pub(super) enum LinePrefix {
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

impl LinePrefix {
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
        match verb {
            Some(verb) => {
                pad(out, TEXT_COLUMN - 1 - verb.len());
                out.extend([verb, " "]);
            }
            None => pad(out, BRIEF_TEXT),
        }
        Ok(())
    }
}

struct PathLine {
    prefix: LinePrefix,
    /// Where in the text it ends.
    end: usize,
    style: Style,
}

pub(super) struct PathLines {
    text: String,
    lines: Vec<PathLine>,
}

/// With room for a handshake.
impl Default for PathLines {
    fn default() -> Self {
        Self { text: String::with_capacity(512), lines: Vec::with_capacity(12) }
    }
}

impl PathLines {
    /// About how many bytes they will take.
    pub(super) fn size(&self) -> usize {
        self.text.len() + self.lines.len() * TEXT_COLUMN
    }

    /// `write` appends the line's text to that of the lines before it.
    pub(super) fn add(
        &mut self,
        prefix: LinePrefix,
        style: Style,
        write: impl FnOnce(&mut String) -> fmt::Result,
    ) -> fmt::Result {
        write(&mut self.text)?;
        self.lines.push(PathLine { prefix, end: self.text.len(), style });
        Ok(())
    }

    pub(super) fn show(self, page: &mut TextPage<impl Write>, zone: &TimeZone) -> io::Result<()> {
        let (mut start, mut prefix) = (0, String::new());
        for line in self.lines {
            prefix.clear();
            line.prefix.write(zone, &mut prefix).map_err(io::Error::other)?;
            page.line(&prefix, &self.text[start..line.end], line.style)?;
            start = line.end;
        }
        Ok(())
    }
}
