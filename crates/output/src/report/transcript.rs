//! One flow as a terminal would show it, with the middle of a long one left out.

use std::{collections::VecDeque, io};

use jiff::tz::TimeZone;
use tracer_analysis::{Output, TracedPacket};
use tracer_model::{facts::Facts, finding::Finding, time::Time};

use super::excerpt::clip;
use crate::{
    text::Text,
    wording::{Wording, counted},
};

/// How many lines are kept of its start, and of its end.
const HEAD: usize = 40;
const TAIL: usize = 30;

pub(super) struct Transcript {
    text: Text<Vec<u8>>,
    lines: VecDeque<String>,
    left_out: u64,
}

impl Transcript {
    pub(super) fn new() -> Self {
        let text = Text::new(Vec::new(), false, false, TimeZone::UTC);
        Self { text, lines: VecDeque::new(), left_out: 0 }
    }

    pub(crate) fn of_finding(finding: &Finding, wording: &Wording) -> io::Result<String> {
        let mut transcript = Self::new();
        transcript.text.write_finding(finding, wording)?;
        transcript.finish()
    }

    pub(super) fn see(&mut self, traced: &TracedPacket, facts: &Facts) -> io::Result<()> {
        self.text.packet(traced, facts)?;
        self.collect();
        Ok(())
    }

    fn collect(&mut self) {
        for line in String::from_utf8_lossy(&std::mem::take(self.text.out())).lines() {
            self.lines.push_back(clip(line));
            if self.lines.len() > HEAD + TAIL {
                self.lines.remove(HEAD);
                self.left_out += 1;
            }
        }
    }

    pub(super) fn finish(mut self) -> io::Result<String> {
        // By the end of time, every count of folded packets is due.
        self.text.tick(Time(u64::MAX))?;
        self.collect();
        if self.left_out > 0 {
            self.lines.insert(HEAD, format!("… {} left out", counted(self.left_out, "line")));
        }
        Ok(Vec::from(self.lines).join("\n"))
    }
}
