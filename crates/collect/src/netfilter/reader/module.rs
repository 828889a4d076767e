//! Tells whether nf_tables is present without asking it, because asking would load it.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::sync::LazyLock;

fn has_line(path: &str, wanted: impl Fn(&str) -> bool) -> io::Result<bool> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    let mut line = String::new();
    while file.read_line(&mut line)? > 0 {
        if wanted(&line) {
            return Ok(true);
        }
        line.clear();
    }
    Ok(false)
}

/// Built in, it has no entry in `/sys/module`. A module's symbol is followed by the module's name.
static BUILT_IN: LazyLock<bool> = LazyLock::new(|| {
    has_line("/proc/kallsyms", |line| line.ends_with(" nft_do_chain\n")).unwrap_or(false)
});

/// Whether a request to nf_tables is sure not to load it.
pub(super) fn nftables_safe_to_ask() -> bool {
    match has_line("/proc/modules", |line| line.starts_with("nf_tables ") && line.contains(" Live"))
    {
        Ok(loaded) => loaded || *BUILT_IN,
        // This kernel has no modules at all.
        Err(error) => {
            error.kind() == io::ErrorKind::NotFound && File::open("/proc/version").is_ok()
        }
    }
}
