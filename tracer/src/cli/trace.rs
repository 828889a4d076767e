//! `viptrace TARGET`: a live trace.

use std::{io, ops::ControlFlow, sync::Arc};

use anyhow::{Result, bail};
use tracer_capture::TraceId;
use tracer_collect::{
    live::{self, Request},
    probe,
};
use tracer_model::{filter::UsageError, record::Record};

use super::{Exit, args::TraceArgs, console, recorder::Recorder, status::Status};
use crate::analysis::{Analysis, Output, View};

pub fn run(args: &TraceArgs) -> Result<Exit> {
    let filter = args.filter.filter()?;
    if !(filter.selects_flows() || filter.drops || args.all) {
        bail!(UsageError(
            "say what to trace: a target such as 10.96.0.10, svc/web or pod/db-0, a filter such as \
             --port 53, or --all. `viptrace --help` lists them."
                .to_owned()
        ));
    }
    let mut recorder = Recorder::new(&args.capture)?;
    let view = View { only_drops: filter.drops, limit: args.output.count };
    let mut analysis = Analysis::new(view);
    let request = Request {
        filter,
        probes: probe::Options {
            no_rules: args.no_rules,
            snaplen: args.capture.snaplen.unwrap_or(0),
        },
        duration: args.duration,
        kubeconfig: args.cluster.kubeconfig.clone(),
        context: args.cluster.context.clone(),
    };
    let mut output = if recorder.as_ref().is_some_and(Recorder::takes_stdout) {
        console::output(&args.output, io::stderr())
    } else {
        console::output(&args.output, io::stdout())
    };
    let mut status = Status::default();
    // When the capture or the output fails, the trace stops, and the other is still brought to its end.
    let (mut recorded, mut shown) = (Ok(()), Ok(()));
    let mut has_found = false;
    let traced = live::trace(&request, Arc::new(|line| console::tell(&line)), |mut record| {
        if let Record::Start(start) = &mut record {
            (start.view, start.filter) = (view, Some(request.filter.clone()));
        }
        if let Some(recorder) = recorder.as_mut().filter(|_| recorded.is_ok()) {
            recorded = recorder.write(TraceId::default(), &record);
            if !recorder.is_open() {
                std::mem::replace(&mut recorded, Ok(()))?;
            }
        }
        if shown.is_ok() {
            let is_tick = matches!(record, Record::Tick(_));
            shown = show(record, &mut analysis, &mut status, output.as_mut());
            has_found |= is_tick && args.stop_on_finding && analysis.has_error();
        }
        let is_done = analysis.is_satisfied() || has_found || recorded.is_err() || shown.is_err();
        Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    console::clear_status();
    traced?;
    recorded.and(shown)?;
    Ok(if args.output.fail_on_finding && analysis.has_error() {
        Exit::Finding
    } else {
        Exit::Finished
    })
}

fn show(
    record: Record,
    analysis: &mut Analysis,
    status: &mut Status,
    output: &mut dyn Output,
) -> io::Result<()> {
    let mut tick = None;
    match &record {
        Record::Start(start) => status.start(start, analysis.facts()),
        Record::Observation(_) => status.matched(),
        Record::Tick(_) if console::is_stdout_closed() => {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        Record::Tick(now) => tick = Some(*now),
        _ => {}
    }
    analysis.record(record, output)?;
    if let Some(now) = tick {
        status.tick(now, analysis);
    }
    Ok(())
}
