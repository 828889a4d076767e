//! `viptrace check`.

use std::{io::Write, sync::Arc};

use tracer_check::CheckReport;
use tracer_collect::{NodeReading, ReadRequest};
use tracer_reach::Audit;
use tracer_terminal::{
    console,
    results::{self, OutputFormat},
};

use super::{
    args::{ClusterArgs, KernelArgs, SnapshotArgs},
    exit::Exit,
    recorder::Recorder,
};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The format of the results
    #[arg(short, long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    output: OutputFormat,
    /// Exit with status 3 if there is a warning
    #[arg(long)]
    fail_on_finding: bool,
    #[command(flatten)]
    snapshot: SnapshotArgs,
    /// Only write the capture, for the kubectl plugin
    #[arg(long, requires = "write", hide = true)]
    snapshot_only: bool,
    #[command(flatten)]
    kernel: KernelArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(super) fn run(args: &Args) -> anyhow::Result<Exit> {
    args.kernel.apply()?;
    let capture = args.snapshot.capture();
    let recorder = Recorder::new(&capture)?;
    if recorder.is_some() {
        // Without root, a snapshot would lack the rules and the pods.
        tracer_collect::live::require_privileges()?;
    }
    let (kubeconfig, context) = (args.cluster.kubeconfig.clone(), args.cluster.context.clone());
    let request = ReadRequest {
        kubeconfig,
        context,
        targets: Audit::services(),
        is_whole_node: true,
        ..ReadRequest::default()
    };
    let reading = NodeReading::take(&request, Arc::new(|line| console::tell(&line)))?;
    let traces = Vec::from_iter(recorder.iter().map(|_| reading.records().collect()));
    let stream = Recorder::write_all(recorder, &traces)?;
    if args.snapshot_only {
        return Ok(Exit::Finished);
    }
    let (report, mut out) = (CheckReport::of(&reading)?, results::writer(stream));
    match args.output {
        OutputFormat::Text => report.write_text(&mut out, results::has_colour(stream))?,
        OutputFormat::Json => {
            tracer_output::write_json(&mut out, &report).and_then(|()| writeln!(out))?
        }
    }
    out.flush()?;
    Ok(if args.fail_on_finding && report.has_warning() { Exit::Finding } else { Exit::Finished })
}
