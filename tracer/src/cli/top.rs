//! `viptrace top`.

use std::{io, ops::ControlFlow, path::PathBuf, time::Duration};

use anyhow::Result;
use tracer_analysis::{DriverOptions, Status};
use tracer_capture::TraceId;
use tracer_model::{
    filter::Filter,
    record::{Record, View},
};
use tracer_replay::{ReplayMessage, ReplayObserver};
use tracer_terminal::{
    console,
    top::{Top, TopMode},
};

use super::{
    args::{ClusterArgs, FilterArgs, KernelArgs, duration},
    exit::Exit,
    files,
};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    /// Show a capture, in place of this node's traffic
    #[arg(short, long, value_name = "FILE", help_heading = "Source")]
    read: Vec<PathBuf>,
    /// Stop tracing after this long, and keep the screen
    #[arg(long, value_parser = duration, conflicts_with = "read", help_heading = "Source")]
    duration: Option<Duration>,
    /// Leave out the costliest probes, those that name rules; rules are then inferred
    #[arg(long, conflicts_with = "read", help_heading = "Source")]
    no_rules: bool,
    #[command(flatten)]
    kernel: KernelArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(super) fn run(args: &Args) -> Result<Exit> {
    let filter = args.filter.filter()?;
    let mut top = Top::new(if args.read.is_empty() { TopMode::Live } else { TopMode::Captures })?;
    let exit = if args.read.is_empty() {
        trace(args, filter, &mut top)?
    } else {
        read(args, filter, &mut top)?
    };
    top.wait()?;
    Ok(exit)
}

fn view(filter: &Filter) -> View {
    View { only_drops: filter.drops, limit: None }
}

fn read(args: &Args, filter: Filter, top: &mut Top) -> Result<Exit> {
    files::check_inputs(&args.read)?;
    let sources = tracer_replay::open(&args.read)?;
    let options = DriverOptions { view: view(&filter), filter, ..DriverOptions::default() };
    let replayed = tracer_replay::run(sources, options, &mut top.output(), &mut TopObserver(top))?;
    Ok(if replayed.failed > 0 { Exit::Failed } else { Exit::Finished })
}

struct TopObserver<'a>(&'a mut Top);

impl ReplayObserver for TopObserver<'_> {
    fn message(&mut self, message: ReplayMessage) {
        console::tell(&message.to_string());
    }

    fn record(&mut self, node: TraceId, record: &Record) -> io::Result<()> {
        self.0.record(node, record)
    }

    fn wants_summary(&mut self) -> bool {
        self.0.wants_summary()
    }

    fn status(&mut self, _: Status) -> ControlFlow<()> {
        if self.0.is_closed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

#[cfg(live)]
fn trace(args: &Args, filter: Filter, top: &mut Top) -> Result<Exit> {
    use tracer_analysis::{Driver, NodeId, OneNode};
    use tracer_collect::live::{self, ListConnections, TraceRequest};

    args.kernel.apply()?;
    let mut driver = Driver::new(DriverOptions { view: view(&filter), ..DriverOptions::default() });
    // With nothing to narrow it down, the kernel counts the requests and only samples flows, as for a watch.
    let is_watch = !filter.selects_flows() && !filter.drops;
    let request = TraceRequest {
        filter,
        probes: tracer_collect::ProbeOptions {
            no_rules: args.no_rules,
            is_watch,
            ..Default::default()
        },
        lists_connections: if is_watch {
            ListConnections::Repeatedly
        } else {
            ListConnections::AtStart
        },
        duration: args.duration,
        kubeconfig: args.cluster.kubeconfig.clone(),
        context: args.cluster.context.clone(),
        ..TraceRequest::default()
    };
    let (mut output, timeline) = (top.output(), OneNode::default());
    live::trace(&request, std::sync::Arc::new(|line| console::tell(&line)), |mut record| {
        if let Record::Start(start) = &mut record {
            start.filter = Some(request.filter.clone());
        }
        top.record(TraceId::default(), &record)?;
        let is_tick = matches!(record, Record::Tick(_));
        driver.record(NodeId::default(), &record, &timeline, &mut output)?;
        if is_tick {
            for counted in request.handle.take_counted_requests() {
                driver.add_counted_requests(&counted);
            }
        }
        if is_tick && top.wants_summary() {
            driver.summary_so_far(&mut output)?;
        }
        Ok(if is_tick && top.is_closed() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    })?;
    driver.finish(&timeline, &mut output)?;
    Ok(Exit::Finished)
}

#[cfg(not(live))]
fn trace(_: &Args, _: Filter, _: &mut Top) -> Result<Exit> {
    anyhow::bail!(
        "this build of viptrace cannot trace; give a capture with -r, or run it on a Linux node"
    )
}
