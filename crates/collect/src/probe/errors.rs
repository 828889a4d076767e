//! Checks privileges and resource limits, and turns the kernel's errors into advice on what to do.

use std::{error::Error, fs, io, path::Path};

use anyhow::{Result, anyhow, ensure};

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;
/// Each interface takes two descriptors, and a node can have hundreds.
const ENOUGH_FILES: libc::rlim_t = 16_384;

/// Fails unless this process may load and attach the probes. A trace checks this too, but a caller may want to know
/// before it sets anything up.
pub fn require_privileges() -> Result<()> {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    if let Some(held) = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()) {
        let has = |capability: u32| held >> capability & 1 == 1;
        ensure!(
            has(CAP_NET_ADMIN) && (has(CAP_SYS_ADMIN) || (has(CAP_BPF) && has(CAP_PERFMON))),
            "tracing needs root: run it with sudo, or in a privileged pod on the host's network"
        );
    }
    let lockdown = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
    ensure!(!lockdown.contains("[confidentiality]"), LOCKDOWN);
    Ok(())
}

const LOCKDOWN: &str = "kernel lockdown is set to confidentiality, which forbids eBPF to read kernel \
                        memory; boot with lockdown=integrity, or trace on another node";

pub(super) fn kprobe_support() -> Result<()> {
    ensure!(
        Path::new("/sys/bus/event_source/devices/kprobe").exists(),
        "this kernel has no kprobes"
    );
    Ok(())
}

/// Lifts the limits on open files and on locked memory, which before 5.11 maps count against.
pub(crate) fn lift_limits() {
    let limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to a live `rlimit`. If this fails, creating the maps says why.
    unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) };
    // Only root outside a container may be able to raise the hard limit.
    let hard = file_limits().rlim_max;
    for most in [hard, hard.max(ENOUGH_FILES)] {
        // SAFETY: as above.
        unsafe {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: most, rlim_max: most })
        };
    }
}

pub(super) fn file_limits() -> libc::rlimit {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit`, and the resource exists.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits) };
    limits
}

fn system_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a io::Error> {
    std::iter::successors(Some(error), |&error| error.source())
        .find_map(|error| error.downcast_ref())
}

/// The cause in a few words. The verifier's log goes to the debug log only.
pub(super) fn brief(error: &(dyn Error + 'static)) -> String {
    log::debug!("{error}");
    match system_error(error) {
        Some(system) if system.kind() == io::ErrorKind::NotFound => {
            "the kernel has no such function or device".to_owned()
        }
        Some(system) => system.to_string(),
        None => error.to_string().lines().next().unwrap_or_default().to_owned(),
    }
}

pub(super) fn refused(what: &str, error: &(dyn Error + 'static)) -> anyhow::Error {
    let next = match system_error(error).and_then(io::Error::raw_os_error) {
        Some(libc::EPERM) => {
            "check that no seccomp profile, security module or user namespace forbids eBPF"
        }
        Some(libc::EMFILE) => "raise the limit on open files (ulimit -n)",
        Some(libc::ENOMEM) => "free some memory, or raise the container's limit",
        // Lockdown shows only as helpers that the verifier does not know.
        _ => {
            "it needs Linux 5.10 or later, without lockdown=confidentiality. If that is so, run with \
             RUST_LOG=debug for the verifier's log, and report it"
        }
    };
    anyhow!("the kernel refused {what}: {}; {next}", brief(error))
}
