//! The values of `--since` and `--until`: a time in a capture, as people type it.

use std::{ops::RangeInclusive, str::FromStr, time::Duration};

use jiff::{SignedDuration, Timestamp, civil, tz::TimeZone};
use tracer_model::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeSpec {
    Instant(Timestamp),
    /// This and `OfDay` are in the time zone that the text output uses.
    Local(civil::DateTime),
    OfDay(civil::Time),
    AfterStart(Duration),
    BeforeEnd(Duration),
}

impl FromStr for TimeSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_matches(['"', '\'']);
        let length = |text: &str| {
            // A bare number could be seconds, an hour or a Unix time.
            let length = text
                .trim()
                .to_lowercase()
                .parse::<SignedDuration>()
                .ok()
                .filter(|_| !text.contains(':'))?;
            Duration::try_from(length).ok()
        };
        let of_day = if text.find(':') == Some(1) { format!("0{text}") } else { text.to_owned() };
        let spec = if let Some(rest) = text.strip_prefix('+') {
            length(rest).map(Self::AfterStart)
        } else if let Some(length) = length(text.trim_start_matches('-')) {
            Some(Self::BeforeEnd(length))
        } else if of_day.find(':') == Some(2) {
            of_day.parse().ok().filter(|_| !text.contains(['+', '-'])).map(Self::OfDay)
        } else {
            text.parse().map(Self::Instant).or(text.parse().map(Self::Local)).ok()
        };
        spec.ok_or_else(|| {
            "not a time such as 14:03:20 or 2026-03-01T14:03:20Z, +30s after the capture's start, or 5m before its end".to_owned()
        })
    }
}

impl TimeSpec {
    /// The time that it means in a capture that covers `span`. Where that crosses midnight, a time of day is taken on
    /// the day that puts it nearest to the capture.
    pub fn in_capture(self, span: &RangeInclusive<Time>, zone: &TimeZone) -> Result<Time, String> {
        let time =
            |instant: Timestamp| Time(instant.as_nanosecond().clamp(0, u64::MAX.into()) as u64);
        let local = |spec: civil::DateTime| {
            zone.to_timestamp(spec).map(time).map_err(|error| error.to_string())
        };
        match self {
            Self::Instant(instant) => Ok(time(instant)),
            Self::Local(spec) => local(spec),
            Self::AfterStart(length) => Ok(*span.start() + length),
            Self::BeforeEnd(length) => Ok(*span.end() - length),
            Self::OfDay(_) if span.end().since(*span.start()) > Duration::from_hours(24) => {
                Err("the capture is over a day long, so give a date with the time".to_owned())
            }
            Self::OfDay(clock) => {
                let on_day_of =
                    |end: &Time| local(zone.to_datetime(end.timestamp()).date().to_datetime(clock));
                let [first, last] = [on_day_of(span.start())?, on_day_of(span.end())?];
                let distance = |time: Time| span.start().since(time) + time.since(*span.end());
                Ok(if distance(first) <= distance(last) { first } else { last })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        let at = |text: &str| Time(text.parse::<Timestamp>().unwrap().as_nanosecond() as u64);
        let span = at("2026-03-01T23:50:00+02")..=at("2026-03-02T00:20:00+02");
        for (text, meant) in [
            ("23:55", "2026-03-01T23:55:00+02"),
            (" 0:05:07.250", "2026-03-02T00:05:07.25+02"),
            ("23:00", "2026-03-01T23:00:00+02"),
            ("2026-03-02 00:01:02", "2026-03-02T00:01:02+02"),
            ("2026-03-01T21:59:00.000000001Z", "2026-03-01T23:59:00.000000001+02"),
            ("+90s", "2026-03-01T23:51:30+02"),
            ("5m", "2026-03-02T00:15:00+02"),
            ("-5 min", "2026-03-02T00:15:00+02"),
        ] {
            assert_eq!(
                text.parse::<TimeSpec>().and_then(|it| it.in_capture(&span, &zone)),
                Ok(at(meant)),
                "{text}"
            );
        }
        for text in ["", "30", "25:00", "yesterday", "01/02/2026", "14:00+02"] {
            assert!(text.parse::<TimeSpec>().is_err(), "{text}");
        }
        let days = *span.start()..=at("2026-03-04T00:00:00Z");
        assert!(TimeSpec::OfDay(civil::Time::midnight()).in_capture(&days, &zone).is_err());
    }
}
