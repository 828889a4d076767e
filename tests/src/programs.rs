//! The kernel's eBPF programs, by their ids, and those of an object by their names.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::programs::{Program, ProgramError};
use nix::libc;

use crate::lab::DEADLINE;
use crate::usage::Process;

/// From `enum bpf_cmd` and `struct bpf_prog_info` in `linux/bpf.h`.
const PROG_GET_FD_BY_ID: libc::c_int = 13;
const OBJ_GET_INFO_BY_FD: libc::c_int = 15;
const ENABLE_STATS: libc::c_int = 32;
const NAME_IN_INFO: std::ops::Range<usize> = 64..80;

pub struct Programs(Vec<u64>);

impl Programs {
    pub fn of(process: Process) -> Result<Self> {
        let ids: Vec<_> = process.program_runs()?.into_keys().collect();
        ensure!(!ids.is_empty(), "the process holds no program");
        Ok(Self(ids))
    }

    /// The kernel frees a program once no process holds it and it is attached nowhere.
    pub fn wait_until_gone(&self) -> Result<()> {
        let start = Instant::now();
        while self.0.iter().any(|&id| name(id).is_ok()) {
            ensure!(start.elapsed() < DEADLINE, "a program stays in the kernel");
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

/// The kernel times every program for as long as the result is kept.
pub fn keep_statistics() -> io::Result<OwnedFd> {
    open(ENABLE_STATS, 0)
}

/// # Safety
/// `attributes` has to be a valid start of `union bpf_attr` for `command`.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<libc::c_int> {
    // SAFETY: the pointer and the size describe one live value, whose content the caller answers for.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as libc::c_int),
    }
}

/// For the commands that take one number and give a descriptor.
fn open(command: libc::c_int, mut argument: u32) -> io::Result<OwnedFd> {
    // SAFETY: the number is no pointer, and the descriptor is new, so nothing else owns it.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, &mut argument)?)) }
}

pub fn name(id: u64) -> Result<String> {
    #[repr(C)]
    struct Request(libc::c_int, u32, u64);
    let program = open(PROG_GET_FD_BY_ID, id.try_into()?)?;
    let mut info = [0u8; NAME_IN_INFO.end];
    let mut request = Request(program.as_raw_fd(), info.len() as u32, info.as_mut_ptr() as u64);
    // SAFETY: the request points at `info` with its true size, and the pointers in that are null.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut request) }?;
    Ok(CStr::from_bytes_until_nul(&info[NAME_IN_INFO])?.to_string_lossy().into_owned())
}

/// One of an object's programs, as the kind that it is.
pub fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    Ok(ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}
