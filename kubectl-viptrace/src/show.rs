//! Merges the nodes' captures, as they arrive, into one trace and one file.

use std::{
    io::{self, Read},
    ops::ControlFlow,
};

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use tracer_analysis::{Options, Status};
use tracer_capture::{Reader, TraceId};
use tracer_model::{
    filter::Filter,
    record::{MissingProbe, Record, View},
};
use viptrace::{
    cli::{Exit, args::TraceArgs, console, recorder::Recorder, status},
    replay::{self, Listener, Message},
};

use crate::{names::Feed, screen::Screen};

pub(crate) struct Source {
    pub node: String,
    pub capture: Box<dyn Read + Send>,
    pub feed: Feed,
}

/// Blocks until every source has ended. It asks for that through `stop` once it has shown enough.
pub(crate) fn run(
    args: &TraceArgs,
    filter: &Filter,
    sources: Vec<Source>,
    absent: &[MissingProbe],
    stop: &CancellationToken,
) -> Result<Exit> {
    let view = View { only_drops: filter.drops, limit: args.output.count };
    let sources =
        sources.into_iter().map(|it| completed(it, filter.describe(), view, absent.to_vec()));
    let recorder = Recorder::new(&args.capture)?;
    let screen = Screen::default();
    let mut output = if recorder.as_ref().is_some_and(Recorder::takes_stdout) {
        console::output_through(&args.output, io::stderr(), |it| screen.writer(it))
    } else {
        console::output_through(&args.output, io::stdout(), |it| screen.writer(it))
    };
    let stop_on_finding = args.stop_on_finding;
    let mut watcher = Watcher { recorder, recorded: Ok(()), screen, stop, stop_on_finding };
    // The nodes have done the filtering.
    let options = Options { view, ..Options::default() };
    let replayed = replay::run(sources.collect(), options, output.as_mut(), &mut watcher);
    console::clear_status();
    watcher.recorded.and(watcher.screen.outcome())?;
    Ok(match replayed? {
        replayed if replayed.status.has_error && args.output.fail_on_finding => Exit::Finding,
        replayed if replayed.failed > 0 => Exit::Failed,
        _ => Exit::Finished,
    })
}

/// A node's records, with what only this side knows: names, and what the user asked for.
fn completed(
    source: Source,
    subject: String,
    view: View,
    absent: Vec<MissingProbe>,
) -> replay::Source {
    let Source { node, capture, mut feed } = source;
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
    replay::Source::live(node, records)
}

struct Watcher<'a> {
    recorder: Option<Recorder<'a>>,
    recorded: io::Result<()>,
    screen: Screen,
    stop: &'a CancellationToken,
    stop_on_finding: bool,
}

impl Listener for Watcher<'_> {
    fn message(&mut self, message: Message) {
        // Why a tracer did not start comes from its pod.
        if !matches!(message, Message::Empty(_)) {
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
        Ok(())
    }

    fn status(&mut self, status: Status) -> ControlFlow<()> {
        if status.is_satisfied
            || (status.has_error && self.stop_on_finding)
            || self.recorded.is_err()
            || self.screen.has_failed()
            || console::is_stdout_closed()
        {
            self.stop.cancel();
        }
        status::show_counts(status);
        ControlFlow::Continue(())
    }
}
