//! The `--output` of a command that reads captures. `-` is standard output.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};

use crate::{capture, filter::UsageError};

/// Refuses a path where something would be lost. Not even `--force` overwrites an input.
pub fn check(path: &Path, inputs: &[PathBuf], force: bool) -> Result<()> {
    if path == Path::new("-") {
        return Ok(());
    }
    let own = identity(path);
    if own.is_some() && inputs.iter().any(|input| identity(input) == own) {
        bail!(UsageError(format!(
            "{} is also an input; give --output another name",
            path.display()
        )));
    }
    Ok(capture::check_free(path, force)?)
}

pub fn create(path: &Path, force: bool) -> Result<Box<dyn Write>> {
    Ok(if path == Path::new("-") {
        Box::new(io::stdout())
    } else {
        Box::new(capture::create(path, force)?)
    })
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
