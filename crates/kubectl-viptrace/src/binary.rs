//! The Linux builds of viptrace that can be copied to a node.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};

/// Parsed from Kubernetes' name for it, or the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
enum Architecture {
    #[strum(to_string = "amd64", serialize = "x86_64")]
    Amd64,
    #[strum(to_string = "arm64", serialize = "aarch64")]
    Arm64,
}

pub(crate) struct Binary {
    path: PathBuf,
    architecture: Architecture,
    /// It needs a C library in the image.
    pub is_dynamic: bool,
    pub gzipped: Vec<u8>,
}

pub(crate) struct Binaries(Vec<Binary>);

impl Binaries {
    /// Those `given`, or else the one installed.
    pub(crate) fn load(given: &[PathBuf]) -> Result<Self> {
        let paths = if given.is_empty() { vec![installed()?] } else { given.to_vec() };
        paths.iter().map(|path| Binary::load(path)).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn for_architecture(&self, name: &str) -> Result<&Binary> {
        let wanted = name.parse::<Architecture>().ok().with_context(|| {
            format!("its architecture is {name}, and viptrace runs on amd64 and arm64 only")
        })?;
        self.0.iter().find(|binary| binary.architecture == wanted).with_context(|| {
            let held = self.0.iter().map(|it| format!("{} is for {}", it.path.display(), it.architecture));
            format!(
                "its architecture is {wanted}, but {}; give a static {wanted} viptrace with --binary",
                held.collect::<Vec<_>>().join(" and ")
            )
        })
    }
}

const ADVICE: &str = "give a static Linux viptrace, as `cargo xtask dist` builds it, with --binary";

impl Binary {
    fn load(path: &Path) -> Result<Self> {
        let shown = path.display();
        ensure!(path.is_file(), "{shown} is not a file; {ADVICE}");
        let bytes = fs::read(path).with_context(|| format!("cannot read {shown}"))?;
        let (architecture, is_dynamic) = inspect(&bytes).with_context(|| {
            format!("{shown} is not a Linux program for amd64 or arm64; {ADVICE}")
        })?;
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&bytes)?;
        Ok(Self { path: path.to_owned(), architecture, is_dynamic, gzipped: encoder.finish()? })
    }

    /// What to say when it does not run in the image.
    pub(crate) fn failure(&self, output: &str) -> String {
        let path = self.path.display();
        if self.is_dynamic {
            format!(
                "{path} is linked dynamically, and does not run in the image ({output}); {ADVICE}"
            )
        } else {
            format!(
                "cannot install {path} in the pod ({output}); use an --image with sh, head and gzip"
            )
        }
    }
}

fn installed() -> Result<PathBuf> {
    let own = env::current_exe().and_then(fs::canonicalize).ok();
    let beside = own.as_deref().and_then(Path::parent).map(Path::to_owned);
    let path = env::var_os("PATH").unwrap_or_default();
    // A relative entry would send whatever is in the current directory to run as root on the nodes.
    let directories =
        beside.into_iter().chain(env::split_paths(&path).filter(|it| it.is_absolute()));
    let found = directories.map(|directory| directory.join("viptrace")).find(|it| it.is_file());
    found.with_context(|| format!("there is no viptrace beside this program or on PATH; {ADVICE}"))
}

/// A 64-bit little-endian ELF file's machine, and whether it asks for a dynamic loader.
fn inspect(elf: &[u8]) -> Option<(Architecture, bool)> {
    const PT_INTERP: usize = 3;
    let number = |at: usize, size: usize| {
        let bytes = elf.get(at..at.checked_add(size)?)?;
        Some(bytes.iter().rev().fold(0, |high, &byte| high << 8 | usize::from(byte)))
    };
    elf.strip_prefix(b"\x7fELF\x02\x01")?;
    let architecture = match number(18, 2)? {
        62 => Architecture::Amd64,
        183 => Architecture::Arm64,
        _ => return None,
    };
    let (table, entry_size, entries) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    let kinds = (0..entries).map(|index| number(table.checked_add(index * entry_size)?, 4));
    Some((architecture, kinds.collect::<Option<Vec<_>>>()?.contains(&PT_INTERP)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(all(target_os = "linux", target_env = "gnu", not(target_feature = "crt-static")))]
    fn a_real_program_is_recognised_and_a_piece_of_it_is_not() {
        let own = fs::read(env::current_exe().unwrap()).unwrap();
        assert_eq!(inspect(&own), Some((env::consts::ARCH.parse().unwrap(), true)));
        for length in [0, 5, 19, 60, 70] {
            assert_eq!(inspect(&own[..length]), None, "{length}");
        }
    }

    #[test]
    fn a_script_is_no_program() {
        assert_eq!(inspect(&b"#!/bin/sh\n".repeat(20)), None);
    }
}
