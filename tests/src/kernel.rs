//! Finds out what the running kernel allows, without asking the viptrace under test.

use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::LazyLock;

use nix::libc;

/// The start of `struct perf_event_attr`, as far as a kprobe needs it.
#[repr(C)]
#[derive(Default)]
struct PerfEventAttr {
    kind: u32,
    size: u32,
    config: u64,
    sampling: [u64; 3],
    flags: u64,
    wakeup: u64,
    function: u64,
    offset: u64,
}

/// Whether the kernel lets a kprobe be made. The one that is tried is never enabled.
pub(crate) fn has_kprobes() -> bool {
    static HAS_KPROBES: LazyLock<bool> = LazyLock::new(|| try_kprobe().is_some());
    *HAS_KPROBES
}

fn try_kprobe() -> Option<OwnedFd> {
    const DISABLED: u64 = 1;
    let kind = fs::read_to_string("/sys/bus/event_source/devices/kprobe/type").ok()?;
    let attributes = PerfEventAttr {
        kind: kind.trim().parse().ok()?,
        size: size_of::<PerfEventAttr>() as u32,
        flags: DISABLED,
        function: c"consume_skb".as_ptr() as u64,
        ..PerfEventAttr::default()
    };
    // SAFETY: the attributes give their own size, and they and the name outlive the call.
    let descriptor =
        unsafe { libc::syscall(libc::SYS_perf_event_open, &raw const attributes, -1, 0, -1, 0) };
    // SAFETY: the call has just opened this descriptor, and nothing else owns it.
    (descriptor >= 0).then(|| unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

/// Whether the kernel describes nftables' types, as a module or as a part of itself.
pub(crate) fn has_module_btf() -> bool {
    let is_module = Path::new("/sys/module/nf_tables/initstate").exists();
    !is_module || Path::new("/sys/kernel/btf/nf_tables").exists()
}
