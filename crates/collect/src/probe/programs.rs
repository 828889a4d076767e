//! Finds the probes' programs and maps by name, and loads programs on several threads, since verifying them is slow.

use std::{
    collections::HashMap,
    iter,
    sync::{Mutex, PoisonError},
    thread::{self, ScopedJoinHandle},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::Map,
    programs::{Program, ProgramError},
};

/// aya parses all of the kernel's BTF when a loader is made, for CO-RE relocations that the probes do not have. That
/// would be half of viptrace's memory. So the loader is made on a thread that is chrooted where `/sys` is not.
pub(super) fn loader<'a>() -> EbpfLoader<'a> {
    let make = || {
        // SAFETY: the call takes no pointer, and gives this thread alone a root of its own.
        if unsafe { libc::unshare(libc::CLONE_FS) } == 0 {
            // Without the right to this, the loader only takes longer.
            let _ = std::os::unix::fs::chroot("/proc/thread-self/fdinfo");
        }
        EbpfLoader::new()
    };
    thread::scope(|scope| join(scope.spawn(make)))
}

pub(super) fn find<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| lacks(name))
}

pub(super) fn map<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Map> {
    ebpf.map_mut(name).with_context(|| lacks_map(name))
}

pub(super) fn take_map(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| lacks_map(name))
}

fn lacks_map(name: &str) -> String {
    format!("the probes have no map {name}")
}

fn lacks(name: &str) -> String {
    format!("the probes have no program {name}")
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

/// Some of the programs, for one thread to work on while other threads have the rest.
pub(super) struct ProgramSet<'a>(HashMap<&'a str, &'a mut Program>);

impl<'a> ProgramSet<'a> {
    pub(super) fn all(ebpf: &'a mut Ebpf) -> Self {
        Self(ebpf.programs_mut().collect())
    }

    pub(super) fn split_off(&mut self, names: &[&str]) -> Self {
        Self(self.0.extract_if(|name, _| names.contains(name)).collect())
    }

    pub(super) fn find(&mut self, name: &str) -> Result<&mut Program> {
        self.0.get_mut(name).map(|program| &mut **program).with_context(|| lacks(name))
    }

    /// Loads these in order, on two threads. Errors are ignored: whoever needs a program that was refused loads it
    /// again, and reports why.
    pub(super) fn preload(&mut self, names: &[&str]) {
        let mut programs: Vec<_> = (self.0.iter_mut())
            .filter_map(|(name, program)| Some((names.iter().position(|it| it == name)?, program)))
            .collect();
        programs.sort_by_key(|(turn, _)| *turn);
        let queue = Mutex::new(programs.into_iter());
        let work = || {
            let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
            iter::from_fn(next).for_each(|(_, program)| drop(load(program)));
        };
        thread::scope(|scope| {
            scope.spawn(work);
            work();
        });
    }
}

/// Joins a thread, and passes its panic on.
pub(super) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
