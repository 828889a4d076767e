//! libpcap's compiler. Nothing else of the library is used.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_uint, c_void},
    ptr, slice,
};

use super::classic::Classic;

/// Packets that begin with their IP header. It has this number everywhere but on OpenBSD.
const DLT_RAW: c_int = 12;
const SNAPLEN: c_int = 262_144;
const NETMASK_UNKNOWN: c_uint = c_uint::MAX;

#[repr(C)]
struct PcapProgram {
    length: c_uint,
    instructions: *mut Classic,
}

#[link(name = "pcap")]
unsafe extern "C" {
    fn pcap_open_dead(link_type: c_int, snaplen: c_int) -> *mut c_void;
    fn pcap_compile(
        handle: *mut c_void,
        program: *mut PcapProgram,
        text: *const c_char,
        optimize: c_int,
        netmask: c_uint,
    ) -> c_int;
    fn pcap_geterr(handle: *mut c_void) -> *const c_char;
    fn pcap_freecode(program: *mut PcapProgram);
    fn pcap_close(handle: *mut c_void);
}

/// The error is in libpcap's words.
pub(super) fn compile(text: &str) -> Result<Vec<Classic>, String> {
    let text = CString::new(text).map_err(|_| "it holds a NUL")?;
    let mut program = PcapProgram { length: 0, instructions: ptr::null_mut() };
    // SAFETY: the calls are those of pcap_compile(3). The handle is checked, and it and the program are read only
    // before they are freed. A program that compiled has `length` instructions, laid out as `Classic` is.
    unsafe {
        let handle = pcap_open_dead(DLT_RAW, SNAPLEN);
        if handle.is_null() {
            return Err("there is no memory".to_owned());
        }
        let outcome = match pcap_compile(handle, &mut program, text.as_ptr(), 1, NETMASK_UNKNOWN) {
            0 => Ok(slice::from_raw_parts(program.instructions, program.length as usize).to_vec()),
            _ => Err(CStr::from_ptr(pcap_geterr(handle)).to_string_lossy().into_owned()),
        };
        pcap_freecode(&mut program);
        pcap_close(handle);
        outcome
    }
}

/// Debian's libpcap can capture from D-Bus, whose libraries cannot be linked statically. Defining its two entries
/// keeps that part out. Only opening or listing devices would call them.
#[cfg(target_feature = "crt-static")]
mod without_dbus {
    #[unsafe(no_mangle)]
    extern "C" fn dbus_create() {
        std::process::abort()
    }

    #[unsafe(no_mangle)]
    extern "C" fn dbus_findalldevs() {
        std::process::abort()
    }
}
