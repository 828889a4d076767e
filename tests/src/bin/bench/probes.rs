//! The kernel's own figure for the time in each probe, which a noisy machine disturbs less than a rate.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::libc;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Load;

use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, node};

/// From `enum bpf_cmd` and `struct bpf_prog_info` in `linux/bpf.h`.
const PROG_GET_FD_BY_ID: libc::c_int = 13;
const OBJ_GET_INFO_BY_FD: libc::c_int = 15;
const ENABLE_STATS: libc::c_int = 32;
const NAME_IN_INFO: std::ops::Range<usize> = 64..80;

pub(crate) fn run(options: &Options) -> Result<Table> {
    let columns = [("runs for each", 2), ("ns a run", 0)];
    if !Environment::current().offers(Need::WholeMachine) {
        let why = "Timing probes slows every eBPF program on the machine, so it takes --guest.";
        return Ok(Table::new(why, "", &columns));
    }
    let caption =
        "Time in each probe, with the kernel's clock readings but not the cost of entering it.";
    let mut table = Table::new(caption, "traffic and probe", &columns);
    let lab = node(Proxy::IptablesNft)?;
    let load = Load::new(&lab)?;
    // Statistics stay on for as long as this descriptor is open.
    let _statistics = open(ENABLE_STATS, 0).context("cannot turn on eBPF statistics")?;
    let kinds =
        [("packet", Load::packet_rate as fn(_, _) -> _), ("connection", Load::connection_rate)];
    for tool in [Tool::idle(), Tool::busy()].iter().filter(|tool| options.wants(&tool.name)) {
        let running = tool.start(&lab)?;
        for (unit, traffic) in kinds.iter().cycle().take(kinds.len() * options.rounds as usize) {
            let before = running.process().program_runs()?;
            let units = traffic(&load, options.time())? * options.time().as_secs_f64();
            for (id, (runs, time)) in running.process().program_runs()? {
                let (earlier_runs, earlier_time) = before.get(&id).copied().unwrap_or_default();
                let (runs, time) = ((runs - earlier_runs) as f64, time - earlier_time);
                if runs > units / 100.0 {
                    let row = format!("{}: {unit}, `{}`", tool.name, program_name(id)?);
                    table.add(&row, [runs / units, time.as_nanos() as f64 / runs]);
                }
            }
        }
    }
    Ok(table)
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

fn program_name(id: u64) -> Result<String> {
    #[repr(C)]
    struct Request(libc::c_int, u32, u64);
    let program = open(PROG_GET_FD_BY_ID, id.try_into()?)?;
    let mut info = [0u8; NAME_IN_INFO.end];
    let mut request = Request(program.as_raw_fd(), info.len() as u32, info.as_mut_ptr() as u64);
    // SAFETY: the request points at `info` with its true size, and the pointers in that are null.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut request) }?;
    Ok(CStr::from_bytes_until_nul(&info[NAME_IN_INFO])?.to_string_lossy().into_owned())
}
