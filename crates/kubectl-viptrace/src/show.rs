//! Merges the nodes' captures, as they arrive, into one trace and one file.

use std::{
    io::{self, Read},
    ops::ControlFlow,
    sync::atomic::Ordering,
};

use anyhow::Result;
use tracer_analysis::{DriverOptions, Output, Status};
use tracer_capture::{Reader, TraceId};
use tracer_model::{
    filter::Filter,
    record::{MissingProbe, Record, View},
};
use tracer_replay::{ReplayMessage, ReplayObserver};
use tracer_terminal::{
    console, live_output, status,
    top::{Top, TopMode},
};
use viptrace::cli::{Exit, recorder::Recorder};

use crate::{args::Args, names::FactFeed, shutdown::Shutdown};

pub(crate) struct NodeStream {
    pub node: String,
    pub capture: Box<dyn Read + Send>,
    pub feed: FactFeed,
}

/// Blocks until every source has ended. It asks for that through `shutdown` once it has shown enough.
pub(crate) fn run(
    all: &Args,
    filter: &Filter,
    sources: Vec<NodeStream>,
    absent: &[MissingProbe],
    shutdown: &Shutdown,
) -> Result<Exit> {
    let args = &all.trace;
    let top = if all.is_top { Some(Top::new(TopMode::Live)?) } else { None };
    let view = View { only_drops: filter.drops, limit: args.output.count };
    let sources =
        sources.into_iter().map(|it| completed(it, filter.describe(), view, absent.to_vec()));
    let recorder = Recorder::new(&args.capture)?;
    // A tracer cannot end while its records are held up, so they are read on though the output fails.
    let mut output: Box<dyn Output> = match &top {
        Some(top) => Box::new(top.output()),
        None => live_output::open(args.output.style(), recorder.as_ref().map(Recorder::target)),
    };
    let stop_on_finding = args.stop_on_finding;
    let mut observer = LiveObserver { recorder, recorded: Ok(()), shutdown, stop_on_finding, top };
    // The nodes have done the filtering.
    let options = DriverOptions { view, ..DriverOptions::default() };
    let replayed = tracer_replay::run(sources.collect(), options, output.as_mut(), &mut observer);
    console::clear_status();
    if let (Some(top), Ok(_)) = (&mut observer.top, &replayed) {
        top.wait()?;
    }
    observer.recorded.and(console::drain(true))?;
    Ok(match replayed? {
        replayed if replayed.status.has_error && args.output.fail_on_finding => Exit::Finding,
        replayed if replayed.failed > 0 => Exit::Failed,
        _ => Exit::Finished,
    })
}

/// A node's records, with what only this side knows: names, and what the user asked for.
fn completed(
    source: NodeStream,
    subject: String,
    view: View,
    absent: Vec<MissingProbe>,
) -> tracer_replay::RecordSource {
    let NodeStream { node, capture, mut feed } = source;
    let records =
        Reader::new(capture).filter(|item| !matches!(item, Err(tracer_capture::Error::Empty)));
    let records = records.flat_map(move |mut item| {
        if let Ok(Record::Start(start)) = &mut item {
            start.subject.clone_from(&subject);
            start.view = view;
            start.probes.missing.extend_from_slice(&absent);
        }
        let facts = item.as_ref().map(|record| feed.before(record)).unwrap_or_default();
        facts.into_iter().map(Ok).chain([item])
    });
    tracer_replay::RecordSource::live(node, records)
}

struct LiveObserver<'a> {
    recorder: Option<Recorder<'a>>,
    recorded: io::Result<()>,
    shutdown: &'a Shutdown,
    top: Option<Top>,
    stop_on_finding: bool,
}

impl ReplayObserver for LiveObserver<'_> {
    fn message(&mut self, message: ReplayMessage) {
        // Why a tracer did not start comes from its pod.
        if !matches!(message, ReplayMessage::Empty(_)) {
            console::tell(&message.to_string());
        }
    }

    fn record(&mut self, node: TraceId, record: &Record) -> io::Result<()> {
        if let Record::Start(start) = record {
            let (subject, node, kernel) = (&start.subject, &start.node, &start.kernel);
            console::tell(&format!(
                "Tracing {subject} on {node} (Linux {kernel}). Ctrl-C to stop."
            ));
        }
        // When the capture fails, the output is still brought to its end.
        if let Some(recorder) = self.recorder.as_mut().filter(|_| self.recorded.is_ok()) {
            self.recorded = recorder.write(node, record);
        }
        self.top.iter_mut().try_for_each(|top| top.record(node, record))
    }

    fn wants_summary(&mut self) -> bool {
        match &mut self.top {
            Some(top) => top.wants_summary(),
            None => self.shutdown.wants_summary.swap(false, Ordering::Relaxed),
        }
    }

    fn status(&mut self, status: Status) -> ControlFlow<()> {
        if status.is_satisfied
            || (status.has_error && self.stop_on_finding)
            || self.recorded.is_err()
            || console::failure().is_err()
            || self.top.as_ref().is_some_and(Top::is_closed)
            || console::is_stdout_closed()
        {
            self.shutdown.wanted.cancel();
        }
        status::show_counts(status);
        ControlFlow::Continue(())
    }
}
