//! `viptrace read`.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use tracer_analysis::Options;
use tracer_capture::TraceId;
use tracer_model::{
    cluster::Target,
    record::{Record, View},
};

use super::{
    Exit,
    args::{FilterArgs, OutputArgs},
    console, files,
};
use crate::replay::{self, Listener, Message};

#[derive(Debug, clap::Args)]
#[command(override_usage = "viptrace read [OPTIONS] <FILE>... [TARGET]...")]
pub struct Args {
    /// Captures, gzipped or not; - is standard input
    #[arg(value_name = "FILE")]
    file: PathBuf,
    #[command(flatten)]
    filter: FilterArgs,
    /// Show every packet, even if the live trace had --drops or --count
    #[arg(long, help_heading = "Filters")]
    all: bool,
    #[command(flatten)]
    output: OutputArgs,
}

pub(super) fn run(args: &Args) -> Result<Exit> {
    let mut filter = args.filter.clone();
    let words = std::mem::take(&mut filter.targets);
    let mut paths = Vec::new();
    for word in std::iter::once(args.file.clone()).chain(words.into_iter().map(PathBuf::from)) {
        if is_file(&word) {
            paths.push(word)
        } else {
            filter.targets.push(word.display().to_string())
        }
    }
    if paths.is_empty() {
        // Opening it says what is wrong with it.
        paths.push(args.file.clone());
        filter.targets.remove(0);
    }
    files::check_inputs(&paths)?;
    let sources = replay::open(&paths)?;
    let filter = filter.filter()?;
    let view = View { only_drops: filter.drops, limit: args.output.count };
    let options = Options { filter, view, as_recorded: !args.all };
    let mut output = console::output(&args.output, io::stdout());
    let replayed = replay::run(sources, options, output.as_mut(), &mut Console)?;
    Ok(match replayed {
        _ if replayed.failed > 0 => Exit::Failed,
        _ if replayed.status.has_error && args.output.fail_on_finding => Exit::Finding,
        _ => Exit::Finished,
    })
}

/// A word that can be a target is one, unless a capture has that name or it looks like a capture's.
fn is_file(word: &Path) -> bool {
    let Some(text) = word.to_str() else { return true };
    let is_target = Target::parse_list(text, None).is_ok();
    let endings = [".pcapng", ".pcap", ".cap", ".gz"];
    text == "-"
        || text.starts_with(['/', '.', '~'])
        || endings.iter().any(|ending| text.to_lowercase().ends_with(ending))
        || if is_target { tracer_capture::is_capture(word) } else { word.exists() }
}

struct Console;

impl Listener for Console {
    fn message(&mut self, message: Message) {
        console::tell(&message.to_string());
    }

    fn record(&mut self, _: TraceId, record: &Record) -> io::Result<()> {
        if let Record::Start(start) = record {
            let (subject, node, kernel, time) =
                (&start.subject, &start.node, &start.kernel, start.time.timestamp());
            console::tell(&format!(
                "Trace of {subject} on {node} (Linux {kernel}), begun {time:.0}."
            ));
        }
        Ok(())
    }
}
