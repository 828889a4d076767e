//! `viptrace TARGET`: a live trace.

use std::{io, ops::ControlFlow, sync::Arc};

use anyhow::{Result, bail};

use super::{Exit, args::TraceArgs, console, status::Status};
use crate::{
    analysis::{Analysis, View},
    filter::UsageError,
    live::{self, Request},
    probe,
    record::Record,
};

pub fn run(args: &TraceArgs) -> Result<Exit> {
    let filter = args.filter.filter()?;
    if !(filter.selects_flows() || filter.drops || args.all) {
        bail!(UsageError(
            "say what to trace: a target such as 10.96.0.10, svc/web or pod/db-0, a filter such as \
             --port 53, or --all. `viptrace --help` lists them."
                .to_owned()
        ));
    }
    let mut analysis = Analysis::new(View { only_drops: filter.drops, limit: args.output.count });
    let request = Request {
        filter,
        probes: probe::Options { no_rules: args.no_rules, snaplen: 0 },
        duration: args.duration,
        kubeconfig: args.cluster.kubeconfig.clone(),
        context: args.cluster.context.clone(),
    };
    let mut output = console::output(&args.output, io::stdout());
    let mut status = Status::default();
    let traced = live::trace(&request, Arc::new(|line| console::tell(&line)), |record| {
        let mut tick = None;
        match &record {
            Record::Start(start) => status.start(start, analysis.facts()),
            Record::Sighting(_) => status.matched(),
            Record::Tick(_) if console::is_stdout_closed() => {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            Record::Tick(now) => tick = Some(*now),
            _ => {}
        }
        analysis.record(record, output.as_mut())?;
        if let Some(now) = tick {
            status.tick(now, &analysis);
        }
        Ok(if analysis.is_satisfied() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    console::clear_status();
    traced?;
    Ok(if args.output.fail_on_finding && analysis.has_error() {
        Exit::Finding
    } else {
        Exit::Finished
    })
}
