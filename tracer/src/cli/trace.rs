//! `viptrace TARGET`: a live trace.

use std::{io, ops::ControlFlow, path::Path, sync::Arc};

use anyhow::{Result, bail};
use tracer_analysis::{Driver, DriverOptions, NodeId, OneNode, Output};
use tracer_capture::TraceId;
use tracer_collect::live::{self, TraceRequest};
use tracer_model::{
    filter::{Filter, UsageError},
    record::{Record, View},
};
use tracer_terminal::{console, live_output, status::StatusLine};

use super::{args::TraceArgs, exit::Exit, recorder::Recorder, tcpdump};
use crate::expression;

pub(super) fn run(args: &TraceArgs) -> Result<Exit> {
    let is_capture = |word: &&String| {
        word.ends_with(".pcapng")
            || word.ends_with(".gz")
            || (word.contains('.') && tracer_capture::is_capture(Path::new(word)))
    };
    if let Some(file) = args.filter.targets.iter().find(is_capture) {
        bail!(UsageError(format!("{file} is a capture; replay it with `viptrace read {file}`")));
    }
    let filter = args.filter.filter()?;
    if !(filter.selects_flows() || filter.drops || args.all || args.filter.takes_any_interface()) {
        bail!(UsageError(
            "say what to trace: a target such as 10.96.0.10, svc/web or pod/db-0, a filter such as \
             --port 53, or --all. `viptrace --help` lists them."
                .to_owned()
        ));
    }
    args.kernel.apply()?;
    // A word such as `icmp` is a pod or a service if there is one of that name.
    match (trace(args, filter.clone()), tcpdump::as_protocol(&filter.targets)) {
        (Err(error), Some(protocol)) if error.is::<UsageError>() && filter.expression.is_none() => {
            let expression = Some(expression::compile(protocol)?);
            trace(args, Filter { targets: Vec::new(), expression, ..filter.clone() })
        }
        (outcome, _) => outcome,
    }
}

fn trace(args: &TraceArgs, filter: Filter) -> Result<Exit> {
    let mut recorder = Recorder::new(&args.capture)?;
    let view = View { only_drops: filter.drops, limit: args.output.count };
    let mut driver = Driver::new(DriverOptions { view, ..DriverOptions::default() });
    let request = TraceRequest {
        filter,
        probes: tracer_collect::ProbeOptions {
            no_rules: args.no_rules,
            has_stacks: args.stack,
            snaplen: args.capture.snaplen.unwrap_or(0),
            is_watch: false,
        },
        functions: args.probe.clone(),
        resolved_targets_file: args.resolved_targets.clone(),
        is_captured: args.capture.write.is_some(),
        lists_connections: live::ListConnections::AtStart,
        duration: args.duration,
        kubeconfig: args.cluster.kubeconfig.clone(),
        context: args.cluster.context.clone(),
        output_read_within: Some(console::is_reader_active),
        ..TraceRequest::default()
    };
    live_output::prepare(args.output.output);
    let mut output = None;
    let mut status = StatusLine::default();
    // When the capture or the output fails, the trace stops, and the other is still brought to its end.
    let (mut recorded, mut shown) = (Ok(()), Ok(()));
    let mut is_done = false;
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
            let output = output.get_or_insert_with(|| {
                live_output::open(args.output.style(), recorder.as_ref().map(Recorder::target))
            });
            let is_tick = matches!(record, Record::Tick(_));
            shown = show(&record, &mut driver, &mut status, output.as_mut());
            if is_tick && shown.is_ok() && request.handle.take_summary_request() {
                shown = driver.summary_so_far(output.as_mut());
            }
            if is_tick {
                shown = std::mem::replace(&mut shown, Ok(())).and(console::failure());
                let status = driver.status();
                is_done |= status.is_satisfied || (args.stop_on_finding && status.has_error);
            }
        }
        is_done |= recorded.is_err() || shown.is_err();
        Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    console::clear_status();
    // A trace that ended by itself waits for a pager.
    let drained = console::drain(is_done);
    traced?;
    recorded.and(shown).and(drained)?;
    Ok(if args.output.fail_on_finding && driver.status().has_error {
        Exit::Finding
    } else {
        Exit::Finished
    })
}

fn show(
    record: &Record,
    driver: &mut Driver,
    status: &mut StatusLine,
    output: &mut dyn Output,
) -> io::Result<()> {
    let (node, timeline) = (NodeId::default(), OneNode::default());
    let (mut tick, mut is_end) = (None, false);
    match (record, driver.facts(node)) {
        (Record::Start(start), Some(facts)) => status.start(start, facts),
        (Record::Observation(_) | Record::Call(_), _) => status.matched(),
        (Record::Tick(_), _) if console::is_stdout_closed() => {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        (Record::Tick(now), _) => tick = Some(*now),
        (Record::End(_), _) => is_end = true,
        _ => {}
    }
    driver.record(node, record, &timeline, output)?;
    if let (Some(now), Some(facts)) = (tick, driver.facts(node)) {
        status.tick(now, driver.status(), facts);
    }
    if is_end { driver.finish(&timeline, output) } else { Ok(()) }
}
