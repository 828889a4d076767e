//! `viptrace anonymize`.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tracer_capture::{
    self, Reader, Traced, Writer,
    anonymize::{Anonymizer, Key},
};
use tracer_model::filter::UsageError;

use super::{Exit, console, files};

/// A file that is longer than this was given as a key by mistake.
const MAX_SECRET: u64 = 4096;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Captures, or - for standard input. Those of several nodes become one file, and still join
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Where to write the copy, or - for standard output
    #[arg(short, long, short_alias = 'w', value_name = "FILE")]
    output: PathBuf,
    /// Keep the secret key in this file, so that later copies get the same replacements. It is made if
    /// it does not exist [default: a new key, which is forgotten]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Overwrite the output if it exists
    #[arg(long)]
    force: bool,
}

pub(super) fn run(args: &Args) -> Result<Exit> {
    if args.output == Path::new("-") && io::stdout().is_terminal() {
        bail!(UsageError("a capture is not text; give --output a file, or a pipe".to_owned()));
    }
    files::check_inputs(&args.files)?;
    let mut reader = open(&args.files)?;
    files::check_output(&args.output, &args.files, args.force)?;
    let anonymizer = Anonymizer::new(key(args.key.as_deref())?);
    // By now the key's file exists, and can be told from the output.
    files::check_output(&args.output, args.key.as_slice(), args.force)?;
    let mut writer = Writer::new(files::create(&args.output, args.force)?);
    let cannot_write = || format!("cannot write {}", args.output.display());
    while let Some(next) = reader.next_traced() {
        let Traced { trace, record } = next.with_context(|| {
            let files: Vec<_> = args.files.iter().map(|file| file.display().to_string()).collect();
            format!("only the start was copied: cannot read all of {}", files.join(", "))
        })?;
        let record = anonymizer.record(record).context("a packet of the capture is damaged")?;
        writer.write_from(trace, &record).with_context(cannot_write)?;
    }
    writer.flush().with_context(cannot_write)?;
    console::tell(
        "Addresses and names are replaced. Times, ports, sizes and the shape of the network are not: \
         look the copy over with `viptrace read -v` before you publish it.",
    );
    Ok(Exit::Finished)
}

/// One reader for all the files, with those of a rotation in their order.
fn open(files: &[PathBuf]) -> Result<Reader> {
    let open = |path: &PathBuf| {
        let opened = Reader::open(path).and_then(|mut it| Ok((it.first_frame()?, it)));
        opened.with_context(|| format!("cannot read {}", path.display()))
    };
    let mut readers = files.iter().map(open).collect::<Result<Vec<_>>>()?;
    readers.sort_by_key(|&((_, number), _)| number);
    let joined = readers.into_iter().map(|(_, reader)| reader).reduce(|mut all, next| {
        all.append(next);
        all
    });
    joined.context("no capture was given")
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
