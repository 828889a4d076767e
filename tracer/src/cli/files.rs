//! The files of a command that turns captures into something else. `-` is a standard stream.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tracer_model::filter::UsageError;

/// Refuses a path where something would be lost. Not even `--force` overwrites an input.
pub(super) fn check_output(path: &Path, inputs: &[PathBuf], force: bool) -> Result<()> {
    if path == Path::new("-") {
        return Ok(());
    }
    let own = identity(path);
    if own.is_some() && inputs.iter().any(|input| identity(input) == own) {
        bail!(UsageError(format!(
            "{} is also an input; give the output another name",
            path.display()
        )));
    }
    Ok(tracer_capture::check_free(path, force)?)
}

/// Refuses to write a capture to the terminal.
pub(super) fn check_not_terminal(path: &Path) -> Result<()> {
    if path == Path::new("-") && io::stdout().is_terminal() {
        bail!(UsageError("a capture is not text; write it to a file, or a pipe".to_owned()));
    }
    Ok(())
}

/// Refuses to wait for a capture to be typed.
pub(super) fn check_inputs(inputs: &[PathBuf]) -> Result<()> {
    if inputs.iter().any(|path| path == Path::new("-")) && io::stdin().is_terminal() {
        let advice = "standard input is the terminal; pipe a capture in, or name a file";
        bail!(UsageError(advice.to_owned()));
    }
    Ok(())
}

pub(super) fn create(path: &Path, force: bool) -> Result<Box<dyn Write>> {
    Ok(if path == Path::new("-") {
        Box::new(io::stdout())
    } else {
        Box::new(tracer_capture::create(path, force)?)
    })
}

/// Writes a file that is whole already, so that a command which fails leaves nothing and harms nothing.
pub(super) fn publish(whole: &Path, path: &Path, force: bool) -> Result<()> {
    let mut out = create(path, force)?;
    let copied = io::copy(&mut File::open(whole)?, &mut out).and_then(|_| out.flush());
    copied.with_context(|| format!("cannot write {}", path.display()))
}

/// The same for every name of one regular file.
#[cfg(unix)]
fn identity(path: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
}

#[cfg(not(unix))]
fn identity(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok()
}
