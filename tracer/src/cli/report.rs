//! `viptrace report`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracer_analysis::DriverOptions;
use tracer_output::Report;
use tracer_replay::ReplayMessage;
use tracer_terminal::console;

use super::{exit::Exit, files, selection::SelectionArgs};

#[derive(Debug, clap::Args)]
#[command(override_usage = "viptrace report [OPTIONS] <FILE>... [TARGET]...")]
#[command(mut_arg("expression", |arg| arg.short(None)))]
pub(super) struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// The report's format [default: html if the output ends in .html, or else markdown]
    #[arg(short, long, ignore_case = true, help_heading = "Output")]
    format: Option<ReportFormat>,
    /// Where to write it
    #[arg(short, long, value_name = "FILE", default_value = "-", help_heading = "Output")]
    output: PathBuf,
    /// Overwrite the output if it exists
    #[arg(long, help_heading = "Output")]
    force: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum ReportFormat {
    /// For a GitHub issue, and within its size limit
    #[value(alias = "md")]
    Markdown,
    /// One offline page, with each flow drawn
    Html,
}

impl ReportFormat {
    fn of(path: &Path) -> Self {
        match path.extension().map(|it| it.to_ascii_lowercase()) {
            Some(extension) if extension == "html" || extension == "htm" => Self::Html,
            _ => Self::Markdown,
        }
    }
}

pub(super) fn run(args: &Args) -> Result<Exit> {
    let mut inputs = args.selection.inputs()?;
    files::check_output(&args.output, &inputs.paths, args.force)?;
    if args.selection.narrows(&inputs) {
        inputs = args.selection.cut(inputs, None)?;
    }
    let sources = tracer_replay::open(&inputs.paths)?;
    let (mut report, mut notices) = (Report::default(), Vec::new());
    let options = DriverOptions { as_recorded: true, ..DriverOptions::default() };
    let replayed =
        tracer_replay::run(sources, options, &mut report, &mut |message: ReplayMessage| {
            let line = message.to_string();
            console::tell(&line);
            notices.push(line);
        })?;
    if replayed.status.nodes == 0 {
        return Ok(Exit::Failed);
    }
    notices.iter().for_each(|notice| report.note(notice));
    let document = report.finish();
    let text = match args.format.unwrap_or(ReportFormat::of(&args.output)) {
        ReportFormat::Markdown => document.markdown(),
        ReportFormat::Html => document.html().context("cannot draw the report")?,
    };
    let mut out = files::create(&args.output, args.force)?;
    (out.write_all(text.as_bytes()).and_then(|()| out.flush()))
        .with_context(|| format!("cannot write {}", args.output.display()))?;
    Ok(if replayed.failed > 0 || inputs.has_failed { Exit::Failed } else { Exit::Finished })
}
