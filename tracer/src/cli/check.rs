//! `viptrace check`.

use std::io::{self, Write};

use super::exit::Exit;
use tracer_check::CheckReport;
use tracer_terminal::results::OutputFormat;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    kernel: super::args::KernelArgs,
    /// The format of the results
    #[arg(short, long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    output: OutputFormat,
}

pub(super) fn run(args: &Args) -> anyhow::Result<Exit> {
    args.kernel.apply()?;
    let report = CheckReport::take()?;
    let mut out = anstream::AutoStream::auto(io::stdout().lock());
    match args.output {
        OutputFormat::Text => report.write_text(&mut out)?,
        OutputFormat::Json => {
            tracer_output::write_json(&mut out, &report).and_then(|()| writeln!(out))?
        }
    }
    out.flush()?;
    Ok(Exit::Finished)
}
