//! `-w`: where a live trace's records go.

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
};

use anyhow::{Result, bail};
use tracer_capture::{Rotating, Rotation, TraceId, Writer};
use tracer_model::{filter::UsageError, record::Record};
use tracer_terminal::{StdStream, live_output::CaptureTarget};

use super::args::CaptureArgs;

pub struct Recorder<'a> {
    path: &'a Path,
    force: bool,
    rotation: Option<Rotation>,
    /// Opened at the first record, so that a trace that cannot start leaves no file and harms none.
    sink: Option<Sink>,
}

enum Sink {
    Whole(Writer<Box<dyn Write>>),
    Rotating(Box<Rotating>),
}

impl<'a> Recorder<'a> {
    /// `None` if no capture is asked for.
    pub fn new(args: &'a CaptureArgs) -> Result<Option<Self>> {
        let Some(path) = args.write.as_deref() else { return Ok(None) };
        let rotation = args.max_size.map(|max_size| Rotation {
            path: path.to_owned(),
            force: args.force,
            max_size,
            max_files: args.max_files,
        });
        let recorder = Self { path, force: args.force, rotation, sink: None };
        match (&recorder.rotation, recorder.takes_stdout()) {
            (Some(_), true) => {
                bail!(UsageError("--max-size needs a file; give -w a name".to_owned()))
            }
            (None, true) if io::stdout().is_terminal() => {
                bail!(UsageError(
                    "-w - would write a capture to the terminal; pipe it, or name a file"
                        .to_owned()
                ))
            }
            (None, true) => {}
            (Some(rotation), false) => rotation.check()?,
            (None, false) => tracer_capture::check_free(path, args.force)?,
        }
        // SAFETY: ignoring a signal runs no code. A write over `ulimit -f` then fails as on a full disk.
        #[cfg(live)]
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN)
        };
        Ok(Some(recorder))
    }

    pub fn target(&self) -> CaptureTarget {
        if self.takes_stdout() { CaptureTarget::Stdout } else { CaptureTarget::File }
    }

    fn takes_stdout(&self) -> bool {
        self.path == Path::new("-") || self.path == Path::new("/dev/stdout")
    }

    fn open(&self) -> io::Result<Sink> {
        Ok(match self.rotation.clone() {
            Some(rotation) => Sink::Rotating(Box::new(Rotating::create(rotation)?)),
            None if self.takes_stdout() => Sink::Whole(Writer::new(Box::new(io::stdout()))),
            None => {
                Sink::Whole(Writer::new(Box::new(tracer_capture::create(self.path, self.force)?)))
            }
        })
    }

    pub fn is_open(&self) -> bool {
        self.sink.is_some()
    }

    /// Writes traces that have ended, and says where the results then go.
    pub fn write_all(recorder: Option<Self>, traces: &[Vec<Record>]) -> io::Result<StdStream> {
        let Some(mut recorder) = recorder else { return Ok(StdStream::Stdout) };
        for (trace, records) in (0..).map(TraceId).zip(traces) {
            records.iter().try_for_each(|record| recorder.write(trace, record))?;
        }
        Ok(recorder.target().stream_for_results())
    }

    /// `trace` tells the nodes apart, where there are several.
    pub fn write(&mut self, trace: TraceId, record: &Record) -> io::Result<()> {
        let sink = match &mut self.sink {
            Some(sink) => sink,
            None => self.sink.insert(self.open()?),
        };
        let written = match sink {
            Sink::Whole(writer) => writer.write_from(trace, record),
            Sink::Rotating(writer) => writer.write(trace, record),
        };
        written.map_err(|error| {
            let text = format!(
                "cannot write {}: {error}. The capture is cut short, and what it holds can be read. \
                 Make room, or limit it with --max-size",
                self.path.display()
            );
            io::Error::new(error.kind(), text)
        })
    }
}
