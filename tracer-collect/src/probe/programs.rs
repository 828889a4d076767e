//! Gets the programs past the verifier.

use std::thread;

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{Program, ProgramError},
};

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
