//! The `flock` on the directory that keeps two watches out of one folder.

use std::{
    fs::{self, File},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::Path,
};

use anyhow::{Context, Result, bail};

/// Opens the directory and locks it, after making it and its parents if need be.
pub(super) fn lock(path: &Path) -> Result<File> {
    let shown = path.display();
    let opened = fs::DirBuilder::new()
        .mode(0o700)
        .recursive(true)
        .create(path)
        .and_then(|()| File::open(path));
    let lock =
        opened.with_context(|| format!("cannot use the folder {shown}; give --dir another"))?;
    if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another watch is using {shown}; stop that one, or give --dir another folder");
    }
    Ok(lock)
}

/// Whether `path` still names the open file. Its inode number cannot be reused while it is open.
pub(super) fn is_at(file: &File, path: &Path) -> bool {
    match (file.metadata(), fs::metadata(path)) {
        (Ok(own), Ok(found)) => (own.dev(), own.ino()) == (found.dev(), found.ino()),
        _ => false,
    }
}
