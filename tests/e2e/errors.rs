//! When viptrace cannot do its job, it says briefly what to do.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;

use anyhow::Result;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use viptrace_tests::environment::Need;
use viptrace_tests::lab::Lab;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, lab};

const NOBODY: u32 = 65534;
const NONE: Option<&str> = None;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(not_root),
        case!(unknown_interface),
        case!(mistyped_address),
        case!(no_target),
        case!(a_capture_as_a_target),
        case!(a_filter_that_cannot_match),
        case!(no_btf),
        case!(lockdown).needs(&[Need::WholeMachine]),
    ]
}

fn bare_node() -> Result<Lab> {
    lab(|lab| lab.node().ip("link set lo up\nlink add cbr0 type bridge"))
}

fn run(arguments: &str) -> Result<Trace> {
    let lab = bare_node()?;
    Tracer::spawn(&lab, Tracer::command(&lab, arguments)?)?.finish()
}

/// It exits with one of `codes`, and a short message on standard error has all the `words`.
fn explains(trace: &Trace, codes: &[i32], words: &[&str]) -> Result<()> {
    let fits = trace.exit_code.is_some_and(|code| codes.contains(&code));
    trace.check(fits, format_args!("wanted a status in {codes:?}, got {:?}", trace.exit_code))?;
    let message = trace.status_text();
    trace.check(message == trace.screen(), "it wrote to standard output")?;
    trace.check(message.lines().count() <= 12, "the message is long")?;
    words.iter().try_for_each(|word| {
        trace.check(message.contains(word), format_args!("the message lacks `{word}`"))
    })
}

fn not_root() -> Result<()> {
    let lab = bare_node()?;
    // Another user may not be able to reach the binary by its path.
    let binary = File::open(Tracer::binary()?)?;
    let path = format!("/proc/self/fd/{}", binary.as_raw_fd());
    let mut command = Tracer::command_for(path.into(), lab.family, "{shop}");
    command.uid(NOBODY).gid(NOBODY);
    explains(&Tracer::spawn(&lab, command)?.finish()?, &[1], &["sudo"])
}

fn unknown_interface() -> Result<()> {
    explains(&run("{shop} --interface cbr9")?, &[1, 2], &["cbr9", "cbr0"])
}

fn mistyped_address() -> Result<()> {
    explains(&run("172.28.9.300")?, &[2], &["172.28.9.300"])
}

fn no_target() -> Result<()> {
    explains(&run("")?, &[2], &["--all"])
}

fn a_capture_as_a_target() -> Result<()> {
    explains(&run("web.pcapng")?, &[2], &["viptrace read web.pcapng"])
}

fn a_filter_that_cannot_match() -> Result<()> {
    explains(&run("--proto icmp --port 80")?, &[2], &["icmp has no ports"])
}

fn no_btf() -> Result<()> {
    let lab = bare_node()?;
    let mut command = Tracer::command(&lab, "{shop}")?;
    // The mount namespace is this one thread's, and passes to its child.
    let child = lab.node().enter(|| {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        mount(Some("empty"), "/sys/kernel/btf", Some("tmpfs"), MsFlags::empty(), NONE)?;
        Ok(command.spawn()?)
    })?;
    explains(&Tracer::adopt(child, lab.family).finish()?, &[1], &["BTF"])
}

fn lockdown() -> Result<()> {
    fs::write("/sys/kernel/security/lockdown", "confidentiality")?;
    explains(&run("{shop}")?, &[1], &["lockdown"])
}
