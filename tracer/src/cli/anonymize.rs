//! `viptrace anonymize`.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;
use tracer_capture::{
    self, Writer,
    anonymize::{Anonymizer, Key},
};
use tracer_replay::{RecordSource, ReplayMessage};
use tracer_terminal::console;

use super::{exit::Exit, files, selection::SelectionArgs};

/// A file that is longer than this was given as a key by mistake.
const MAX_SECRET: u64 = 4096;
const NO_ROOM: &str = "cannot write a temporary file; set TMPDIR";

#[derive(Debug, clap::Args)]
#[command(override_usage = "viptrace anonymize [OPTIONS] --output <FILE> <FILE>... [TARGET]...")]
pub(super) struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// Where to write the copy, or - for standard output
    #[arg(short, long, short_alias = 'w', value_name = "FILE", help_heading = "Output")]
    output: PathBuf,
    /// Keep the secret key in this file, so that later copies get the same replacements. It is made if
    /// it does not exist [default: a new key, which is forgotten]
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    key: Option<PathBuf>,
    /// Overwrite the output if it exists
    #[arg(long, help_heading = "Output")]
    force: bool,
}

pub(super) fn run(args: &Args) -> Result<Exit> {
    files::check_not_terminal(&args.output)?;
    let mut inputs = args.selection.inputs()?;
    files::check_output(&args.output, &inputs.paths, args.force)?;
    if args.selection.narrows(&inputs) {
        inputs = args.selection.cut(inputs, None)?;
    }
    let sources = tracer_replay::open(&inputs.paths)?;
    let anonymizer = Anonymizer::new(key(args.key.as_deref())?);
    // By now the key's file exists, and can be told from the output.
    files::check_output(&args.output, args.key.as_slice(), args.force)?;
    let copy = NamedTempFile::new().context("cannot make a temporary file; set TMPDIR")?;
    let mut writer = Writer::new(copy.as_file());
    for source in sources {
        write_copy(source, &anonymizer, &mut writer)?;
    }
    writer.flush().context(NO_ROOM)?;
    files::publish(copy.path(), &args.output, args.force)?;
    console::tell(
        "Addresses and names are replaced. Times, ports, sizes and the shape of the network are not: \
         look the copy over with `viptrace read -v` before you publish it.",
    );
    Ok(if inputs.has_failed { Exit::Failed } else { Exit::Finished })
}

fn write_copy(
    RecordSource { name, records, .. }: RecordSource,
    anonymizer: &Anonymizer,
    writer: &mut Writer<&File>,
) -> Result<()> {
    for item in records {
        match item {
            Ok((trace, record)) => {
                let record =
                    anonymizer.record(record).context("a packet of the capture is damaged")?;
                writer.write_from(trace.unwrap_or_default(), &record).context(NO_ROOM)?;
            }
            Err(error) => match ReplayMessage::about(&name, error) {
                message if !message.is_failure() => console::tell(&message.to_string()),
                ReplayMessage::Unreadable(name, error) => bail!(
                    "cannot read {name}: {error}. Nothing was written; `viptrace read -w` saves what can be read"
                ),
                message => bail!("{message}"),
            },
        }
    }
    Ok(())
}

fn key(path: Option<&Path>) -> Result<Key> {
    let mut secret = Key::new_secret().context("cannot make a key")?.into_bytes();
    if let Some(path) = path {
        let kept = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                tracer_capture::create(path, false).and_then(|mut file| file.write_all(&secret))
            }
            opened => {
                secret.clear();
                opened.and_then(|file| file.take(MAX_SECRET + 1).read_to_end(&mut secret)).map(drop)
            }
        };
        kept.with_context(|| format!("cannot use {} as the key", path.display()))?;
    }
    Key::from_secret(&secret).filter(|_| secret.len() as u64 <= MAX_SECRET).with_context(|| {
        format!(
            "a key has {} to {MAX_SECRET} bytes; give --key a file that does not exist to have one made",
            Key::MIN_SECRET
        )
    })
}
