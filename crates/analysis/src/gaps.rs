//! The spans of time in which a node lost events. Silence during one of them proves nothing.

use std::collections::VecDeque;

use tracer_model::time::Time;

/// Beyond this many, the two oldest become one, which only ever adds doubt.
const MAX_GAPS: usize = 256;

#[derive(Default)]
pub(crate) struct Gaps(VecDeque<(Time, Time)>);

impl Gaps {
    pub(crate) fn add(&mut self, from: Time, to: Time) {
        match self.0.back_mut() {
            Some(last) if from <= last.1 => *last = (last.0.min(from), last.1.max(to)),
            _ => self.0.push_back((from, to)),
        }
        if self.0.len() > MAX_GAPS
            && let Some((start, _)) = self.0.pop_front()
        {
            self.0[0].0 = start;
        }
    }

    pub(crate) fn touch(&self, from: Time, to: Time) -> bool {
        let mut recent = self.0.iter().rev().take_while(|(_, end)| *end >= from);
        recent.any(|(start, _)| *start <= to)
    }
}
