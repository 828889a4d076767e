//! A mount namespace for one test, which the programs that it starts inherit.

use std::env;
use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use super::Lab;
use crate::kernel::has_kprobes;

const NONE: Option<&str> = None;

/// Takes its thread back to where it was, since the thread goes on to run other tests.
struct Return {
    namespace: File,
    folder: PathBuf,
}

impl Drop for Return {
    fn drop(&mut self) {
        unshare(CloneFlags::CLONE_FS).expect("a thread can always have its own root");
        setns(&self.namespace, CloneFlags::CLONE_NEWNS).expect("it has been there before");
        env::set_current_dir(&self.folder).expect("it has been there before");
    }
}

impl Lab {
    /// Covers a folder with an empty file system, for this thread and its children alone.
    pub fn cover(&self, folder: &str, kind: &str) -> Result<()> {
        if !self.kept.borrow().iter().any(|kept| kept.is::<Return>()) {
            let back = Return {
                namespace: File::open("/proc/thread-self/ns/mnt")?,
                folder: env::current_dir()?,
            };
            unshare(CloneFlags::CLONE_NEWNS)?;
            self.keep(back);
            mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        }
        Ok(mount(Some("none"), folder, Some(kind), MsFlags::empty(), NONE)?)
    }

    /// Makes the kernel look as if it had no kprobes, to the viptrace that this thread starts.
    pub fn hide_kprobes(&self) -> Result<()> {
        // The tests' own answer is kept for good, so it has to be the true one.
        has_kprobes();
        self.cover("/sys/bus/event_source/devices", "tmpfs")
    }
}
