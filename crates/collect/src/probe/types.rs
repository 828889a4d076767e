//! Finds the kernel's BTF: in `/sys/kernel/btf`, or in the file given with `--btf`.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result, bail};
use object::{Object, ObjectSection};

use super::btf::Btf;

const DIRECTORY: &str = "/sys/kernel/btf";

/// The user's file. A process traces one kernel.
static GIVEN: OnceLock<PathBuf> = OnceLock::new();

/// Has the kernel's types read from a file from now on: raw BTF, or a `vmlinux` with a `.BTF` section.
pub fn use_btf(path: &Path) -> Result<()> {
    GIVEN.get_or_init(|| path.to_owned());
    of_kernel().map(drop)
}

/// False with `--btf`, whose file may give the types other ids than the running kernel does.
pub(super) fn are_kernels_own() -> bool {
    GIVEN.get().is_none()
}

pub(super) fn of_kernel() -> Result<Btf<'static>> {
    if let Some(path) = GIVEN.get() {
        return given(path).with_context(|| format!("cannot use {} for --btf", path.display()));
    }
    let path = Path::new(DIRECTORY).join("vmlinux");
    Btf::read(&path, None).with_context(|| {
        format!(
            "this kernel has no usable BTF. In a container, mount the node's /sys. For a kernel that was built \
             without CONFIG_DEBUG_INFO_BTF, give its types with --btf FILE. Cannot read {}",
            path.display()
        )
    })
}

/// `None` for a module that is built in, whose types are among the kernel's.
pub(super) fn of_module<'a>(name: &str, kernel: &'a Btf<'a>) -> Option<Btf<'a>> {
    Btf::read(&Path::new(DIRECTORY).join(name), Some(kernel)).ok()
}

fn given(path: &Path) -> Result<Btf<'static>> {
    if !fs::metadata(path)?.is_file() {
        bail!("it is not a file");
    }
    let mut bytes = fs::read(path)?;
    if let Ok(elf) = object::File::parse(&bytes[..]) {
        let section = elf.section_by_name(".BTF").and_then(|section| section.data().ok());
        bytes = section
            .context("it holds no BTF; make some with `pahole --btf_encode_detached FILE vmlinux`")?
            .to_vec();
    }
    let btf = Btf::index(bytes, None)
        .context("it is neither BTF nor a vmlinux; if it is packed, unpack it first")?;
    if btf.structure("sk_buff").is_none() {
        bail!(
            "it lacks the kernel's own types; give the file for the whole kernel, and not a module's"
        );
    }
    Ok(btf)
}
