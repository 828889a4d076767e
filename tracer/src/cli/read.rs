//! `viptrace read`.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use tracer_analysis::DriverOptions;
use tracer_capture::TraceId;
use tracer_model::record::{Record, View};
use tracer_replay::{ReplayMessage, ReplayObserver};
use tracer_terminal::{StdStream, console, results};

use super::{
    args::{OutputArgs, TraceArgs, snaplen},
    exit::Exit,
    files,
    selection::{PartArgs, SelectionArgs},
};

#[derive(Debug, clap::Args)]
#[command(override_usage = "viptrace read [OPTIONS] <FILE>... [TARGET]...")]
pub(super) struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// Show every packet, even if the live trace had --drops or --count
    #[arg(long, help_heading = "Output")]
    all: bool,
    /// List the slowest requests in the summary: N of them, or ten
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "10", value_parser = clap::value_parser!(u16).range(1..=10_000), help_heading = "Output")]
    slowest: Option<u16>,
    #[command(flatten)]
    output: OutputArgs,
    /// Also write what is chosen as a capture; with -, to standard output, and the results to standard error
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    write: Option<PathBuf>,
    /// Overwrite that file if it exists
    #[arg(long, requires = "write", help_heading = "Output")]
    force: bool,
    /// Write this many bytes of each packet of tcpdump's files, up to 4096 [default: its headers, and DNS]
    #[arg(short, long, value_name = "BYTES", requires = "write", value_parser = snaplen, help_heading = "Output")]
    snaplen: Option<u16>,
}

impl Args {
    /// For `viptrace -r FILE`. There is at least one file.
    pub(super) fn of_trace(mut files: Vec<PathBuf>, trace: TraceArgs) -> Self {
        let (file, mut filter) = (files.remove(0), trace.filter);
        filter.targets.splice(..0, files.iter().map(|file| file.display().to_string()));
        let selection = SelectionArgs { file, filter, part: PartArgs::default() };
        Self {
            selection,
            all: trace.all,
            slowest: None,
            output: trace.output,
            write: trace.capture.write,
            force: trace.capture.force,
            snaplen: trace.capture.snaplen,
        }
    }
}

pub(super) fn run(args: &Args) -> Result<Exit> {
    let mut inputs = args.selection.inputs()?;
    if let Some(path) = &args.write {
        files::check_not_terminal(path)?;
        files::check_output(path, &inputs.paths, args.force)?;
        inputs = args.selection.cut(inputs, args.snaplen)?;
        files::publish(&inputs.paths[0], path, args.force)?;
    } else if args.selection.needs_cut() {
        inputs = args.selection.cut(inputs, None)?;
    }
    let sources = tracer_replay::open(&inputs.paths)?;
    let view = View { only_drops: inputs.filter.drops, limit: args.output.count };
    let options = DriverOptions {
        filter: inputs.filter.clone(),
        view,
        as_recorded: !args.all,
        slowest: args.slowest.map_or(0, usize::from),
        ..DriverOptions::default()
    };
    let stream = if args.write.as_deref() == Some(Path::new("-")) {
        StdStream::Stderr
    } else {
        StdStream::Stdout
    };
    let replayed = tracer_replay::run(
        sources,
        options,
        results::open(args.output.style(), stream).as_mut(),
        &mut ConsoleObserver,
    )?;
    Ok(match replayed {
        _ if replayed.failed > 0 || inputs.has_failed => Exit::Failed,
        _ if replayed.status.has_error && args.output.fail_on_finding => Exit::Finding,
        _ => Exit::Finished,
    })
}

struct ConsoleObserver;

impl ReplayObserver for ConsoleObserver {
    fn message(&mut self, message: ReplayMessage) {
        console::tell(&message.to_string());
    }

    fn record(&mut self, _: TraceId, record: &Record) -> io::Result<()> {
        // An ordinary capture names no kernel, and has a notice of its own.
        if let Record::Start(start) = record
            && !start.kernel.is_empty()
        {
            let (subject, node, kernel, time) =
                (&start.subject, &start.node, &start.kernel, start.time.timestamp());
            console::tell(&format!(
                "Trace of {subject} on {node} (Linux {kernel}), begun {time:.0}."
            ));
        }
        Ok(())
    }
}
