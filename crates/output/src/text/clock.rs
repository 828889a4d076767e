//! Times as a reader sees them.

use jiff::tz::TimeZone;
use tracer_model::{finding::Finding, time::Time};

#[derive(Clone)]
pub(crate) struct DisplayClock {
    pub zone: TimeZone,
    /// A watch runs for weeks, so its times have their days.
    pub has_dates: bool,
}

impl Default for DisplayClock {
    fn default() -> Self {
        Self::new(TimeZone::UTC)
    }
}

impl DisplayClock {
    pub(crate) fn new(zone: TimeZone) -> Self {
        Self { zone, has_dates: false }
    }

    pub(crate) fn show(&self, time: Time) -> String {
        let format = if self.has_dates { "%F %H:%M:%S%.3f" } else { "%H:%M:%S%.3f" };
        self.zone.to_datetime(time.timestamp()).strftime(format).to_string()
    }

    /// When a finding's flows failed and, if it has been, when it was resolved.
    pub(crate) fn span(&self, finding: &Finding) -> String {
        let (first, last) = (self.show(finding.first_seen), self.show(finding.last_seen));
        let span = if first == last { first } else { format!("{first} to {last}") };
        match finding.resolved {
            Some(time) => format!("{span}, resolved at {}", self.show(time)),
            None => span,
        }
    }
}
