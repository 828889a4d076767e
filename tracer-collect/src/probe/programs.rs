//! Gets the programs past the verifier.

use std::thread;

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    programs::{Program, ProgramError},
};

/// aya parses all of the kernel's BTF when a loader is made, for relocations that the probes do not have. That
/// would be half of viptrace's memory. So the loader is made on a thread whose own root has no such file.
pub(super) fn loader<'a>() -> EbpfLoader<'a> {
    let make = || {
        // SAFETY: the call takes no pointer, and gives this thread alone a root of its own.
        if unsafe { libc::unshare(libc::CLONE_FS) } == 0 {
            // Without the right to this, the loader only takes longer.
            let _ = std::os::unix::fs::chroot("/proc/thread-self/fdinfo");
        }
        EbpfLoader::new()
    };
    thread::scope(|scope| {
        scope.spawn(make).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

pub(super) fn find<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("the probes have no program {name}"))
}

/// Loads a program, unless it is loaded.
pub(super) fn load(program: &mut Program) -> Result<(), ProgramError> {
    match program {
        _ if program.fd().is_ok() => Ok(()),
        Program::KProbe(program) => program.load(),
        Program::RawTracePoint(program) => program.load(),
        Program::SchedClassifier(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

/// Loads the large programs side by side, since verifying them is most of the start-up. One that is
/// refused is left for whoever needs it to load again, and to say why.
pub(super) fn preload(ebpf: &mut Ebpf, names: &[&str]) {
    thread::scope(|scope| {
        for (_, program) in ebpf.programs_mut().filter(|(name, _)| names.contains(name)) {
            scope.spawn(|| load(program).is_ok());
        }
    });
}
