//! A live trace's results, and what happens when their reader falls behind.

use std::io::{self, Write};

use tracer_analysis::{Output, Summary, TargetChange, TracedPacket};
use tracer_model::{
    facts::Facts,
    finding::Finding,
    record::{LossCause, LostEvents, Start},
    time::Time,
};

use crate::{
    console,
    outlet::{Outlet, Stream},
    results::{self, Format, OutputStyle},
};

/// With no capture, the trace waits for a reader who is this far behind, and the probes count what they lose.
const WAIT_AT: usize = 256 << 10;
/// With one, the trace goes on, and the reader gets no steps while this far behind.
const SHED_AT: usize = 16 << 20;

/// Where a trace writes its capture.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureTarget {
    File,
    Stdout,
}

impl CaptureTarget {
    pub fn stream_for_results(self) -> Stream {
        if self == Self::Stdout { Stream::Error } else { Stream::Output }
    }
}

/// Lets a caller get on with other things before [`open`]. Finding the time zone walks the whole of its database.
pub fn prepare(format: Format) {
    console::outlet(Stream::Output);
    if format == Format::Text {
        std::thread::spawn(jiff::tz::TimeZone::system);
    }
}

/// Writing to it never fails. [`console::failure`] tells if the stream has.
pub fn open(style: OutputStyle, capture: Option<CaptureTarget>) -> Box<dyn Output> {
    let stream = capture.map_or(Stream::Output, CaptureTarget::stream_for_results);
    let outlet = console::outlet(stream).clone();
    let limit = if capture.is_some() { usize::MAX } else { WAIT_AT };
    let inner = results::open_with(style, stream, Queued { outlet: outlet.clone(), stream, limit });
    if capture.is_some() && !style.quiet {
        Box::new(Shedding { inner, outlet, shed: 0 })
    } else {
        inner
    }
}

struct Queued {
    outlet: Outlet,
    stream: Stream,
    limit: usize,
}

impl Write for Queued {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.outlet.wait(self.limit, |_| false);
        self.outlet.send(self.stream, bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Shedding {
    inner: Box<dyn Output>,
    outlet: Outlet,
    /// The steps that have been left out, and not yet told of.
    shed: u64,
}

impl Shedding {
    fn tell(&mut self, time: Time) -> io::Result<()> {
        match std::mem::take(&mut self.shed) {
            0 => Ok(()),
            count => {
                self.inner.lost(&LostEvents { time, within: None, count, cause: LossCause::Output })
            }
        }
    }
}

impl Output for Shedding {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()> {
        self.inner.ready(start, facts)
    }

    fn packet(&mut self, packet: &TracedPacket, facts: &Facts) -> io::Result<()> {
        if self.shed > 0 || self.outlet.backlog() > SHED_AT {
            self.shed += packet.steps.len() as u64;
            return Ok(());
        }
        self.inner.packet(packet, facts)
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        self.inner.finding(finding)
    }

    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()> {
        self.inner.resolved(finding, time)
    }

    fn change(&mut self, change: &TargetChange) -> io::Result<()> {
        self.inner.change(change)
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        self.inner.lost(lost)
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        if self.outlet.backlog() <= SHED_AT / 2 {
            self.tell(now)?;
        }
        self.inner.tick(now)
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        self.tell(summary.end.time)?;
        self.inner.summary(summary, facts)
    }
}
