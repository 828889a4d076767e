//! Writes lines that are safe to show, and fit.

use std::{
    fmt,
    io::{self, Write},
};

use anstyle::{AnsiColor, Style};
use tracer_model::text::printable;

pub(super) const PLAIN: Style = Style::new();
pub(super) const BOLD: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dimmed();
pub(super) const RED: Style = AnsiColor::Red.on_default().bold();
pub(super) const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub(super) const GREEN: Style = AnsiColor::Green.on_default().bold();
pub(super) const CYAN: Style = AnsiColor::Cyan.on_default();

const WIDTH: usize = 100;
/// The least that a wrapped line is indented by: as much as a finding's evidence.
const HANGING: usize = 8;
pub(super) const SPACES: &str = "                                                  ";

/// Adds spaces up to a column.
pub(super) fn pad(text: &mut String, column: usize) {
    text.push_str(&SPACES[..column.saturating_sub(text.chars().count())]);
}

pub(super) struct Page<W> {
    pub out: W,
    colour: bool,
    width: usize,
    /// Something has been written since the last blank line.
    in_block: bool,
    /// A lead and a text, kept so that a line needs no allocation.
    buffers: [String; 2],
    /// Takes the lines in place of `out`, while it is there.
    held: Option<HeldLines>,
}

/// Lines that are held back. Most are never shown, so they are not yet made safe or wrapped.
#[derive(Default)]
pub(super) struct HeldLines {
    /// Each line's lead, and then its text.
    words: String,
    /// The lengths of those, and the line's style.
    lines: Vec<(usize, usize, Style)>,
}

impl HeldLines {
    /// With room for a handshake.
    pub(super) fn new() -> Self {
        Self { words: String::with_capacity(768), lines: Vec::with_capacity(12) }
    }

    pub(super) fn size(&self) -> usize {
        self.words.len()
    }
}

impl<W: Write> Page<W> {
    pub(super) fn new(out: W, colour: bool) -> Self {
        Self { out, colour, width: WIDTH, in_block: false, buffers: Default::default(), held: None }
    }

    /// For plain lines that are wrapped later, when the width is known.
    pub(super) fn unwrapped(out: W) -> Self {
        Self { width: usize::MAX, ..Self::new(out, false) }
    }

    /// Has the lines that `write` gives added to `held`, and not shown.
    pub(super) fn hold(
        &mut self,
        held: &mut HeldLines,
        write: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        self.held = Some(std::mem::take(held));
        let written = write(self);
        *held = self.held.take().unwrap_or_default();
        written
    }

    pub(super) fn show(&mut self, held: &HeldLines) -> io::Result<()> {
        let mut rest = held.words.as_str();
        for &(lead_length, text_length, style) in &held.lines {
            let line;
            (line, rest) = rest.split_at(lead_length + text_length);
            let (lead, text) = line.split_at(lead_length);
            self.line(lead, text, style)?;
        }
        Ok(())
    }

    /// Writes `lead` and then `text`, whose further lines start below its first.
    pub(super) fn line(&mut self, lead: &str, text: &str, style: Style) -> io::Result<()> {
        if let Some(held) = &mut self.held {
            held.words.extend([lead, text]);
            held.lines.push((lead.len(), text.len(), style));
            return Ok(());
        }
        let (lead, text) = (printable(lead), printable(text));
        self.in_block = true;
        let indent = || lead.chars().count();
        if lead.len() + text.len() <= self.width || indent() + text.chars().count() <= self.width {
            let lead = if text.is_empty() { lead.trim_end() } else { &lead };
            return self.put(lead, &text, style);
        }
        let options = textwrap::Options::new(self.width)
            .initial_indent(&lead)
            .subsequent_indent(&SPACES[..indent().clamp(HANGING, SPACES.len())])
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::wrap(&text, options).iter().try_for_each(|line| self.put("", line, style))
    }

    /// The same, with a lead and a text that `fill` writes.
    pub(crate) fn compose(
        &mut self,
        style: Style,
        fill: impl FnOnce(&mut String, &mut String) -> fmt::Result,
    ) -> io::Result<()> {
        let [mut lead, mut text] = std::mem::take(&mut self.buffers);
        lead.clear();
        text.clear();
        fill(&mut lead, &mut text).map_err(io::Error::other)?;
        self.line(&lead, &text, style)?;
        self.buffers = [lead, text];
        Ok(())
    }

    fn put(&mut self, lead: &str, text: &str, style: Style) -> io::Result<()> {
        if self.colour {
            return writeln!(self.out, "{style}{lead}{text}{style:#}");
        }
        [lead, text, "\n"].into_iter().try_for_each(|part| self.out.write_all(part.as_bytes()))
    }

    pub(super) fn gap(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.in_block) { writeln!(self.out) } else { Ok(()) }
    }
}
