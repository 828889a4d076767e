//! The few files that take a guest from its kernel to this machine's root.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::kernel::Kernel;
use crate::paths;
use crate::process::Run;

/// What mounting the root takes.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

/// Writes an initramfs that runs the shell command `job` into `scratch`, and returns its path.
pub(super) fn pack(kernel: &Kernel, job: &str, scratch: &Path) -> Result<PathBuf> {
    let tree = scratch.join("tree");
    fs::create_dir_all(tree.join("modules"))?;
    fs::copy(paths::find_program("busybox").context("busybox is missing")?, tree.join("busybox"))?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    fs::write(tree.join("job"), job)?;
    fs::write(tree.join("modules-path"), kernel.modules().as_os_str().as_encoded_bytes())?;
    for (position, module) in kernel.load_order(&BOOT_MODULES)?.iter().enumerate() {
        let unpacked = File::create(tree.join(format!("modules/{position:02}.ko")))?;
        Command::new("xz").arg("-dcf").arg(module).stdout(unpacked).run()?;
    }

    let archive = scratch.join("initramfs");
    Command::new("sh")
        .args(["-c", "find . | cpio --quiet --create --format=newc"])
        .current_dir(tree)
        .stdout(File::create(&archive)?)
        .run()?;
    Ok(archive)
}
