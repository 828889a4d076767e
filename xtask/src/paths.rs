//! Where things are: the workspace, its build directory and the cache that clones share.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

pub(crate) fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub(crate) fn target() -> PathBuf {
    workspace().join(variable("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The cache directory, created if need be.
pub(crate) fn cache() -> Result<PathBuf> {
    let home = || Some(env::home_dir()?.join(".cache"));
    let cache_home = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
    let cache = variable("VIPTRACE_CACHE")
        .map(PathBuf::from)
        .or_else(|| Some(cache_home()?.join("viptrace")))
        .context("no home directory: set VIPTRACE_CACHE to a directory for downloads")?;
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(path::absolute(cache)?)
}

/// `PATH`, plus the administrator's directories, which Debian leaves out for ordinary users.
pub(crate) fn with_sbin() -> OsString {
    let mut path = variable("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/local/sbin:/usr/sbin:/sbin");
    path
}

pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    which::which_in(name, Some(with_sbin()), workspace()).ok()
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
