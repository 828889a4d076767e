//! Reads the XDP drop counters of an interface's driver, as `ethtool -S` does.
//!
//! `SIOCETHTOOL` takes no buffer size. The number of counters comes from an earlier call, and a driver can gain some in
//! between, as when it gains queues. A kernel that does not check the number that it is given then writes them all. So
//! each answer gets spare room, and after that a guard page, at which the kernel's copy fails with `EFAULT`.

use std::{io, os::fd::AsRawFd, ptr, slice};

use socket2::{Domain, Socket, Type};

use crate::event::text;

// From the kernel's user API.
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSTATS: u32 = 0x1d;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETH_SS_STATS: u32 = 1;
/// `ETH_GSTRING_LEN`, in words.
const NAME_WORDS: usize = 8;
const SPARE_COUNTERS: usize = 1 << 14;
/// A multiple of every page size of x86-64 and arm64.
const GUARD_BYTES: usize = 64 << 10;

/// The ethtool commands that are used. None holds a pointer, and each answer directly follows its command.
#[derive(Clone, Copy)]
enum EthtoolQuery {
    Count,
    Names(u32),
    Values(u32),
}

/// `None` if the driver has no such counter.
pub(super) fn xdp_drops(interface: &str) -> Option<u64> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    let count = ethtool(&socket, interface, EthtoolQuery::Count).ok()?[0];
    let names = ethtool(&socket, interface, EthtoolQuery::Names(count)).ok()?;
    let values = ethtool(&socket, interface, EthtoolQuery::Values(count)).ok()?;
    let names = names.chunks(NAME_WORDS).map(|name| text(zerocopy::IntoBytes::as_bytes(name)));
    let values = values.chunks(2).map(|halves| u64::from(halves[1]) << 32 | u64::from(halves[0]));
    total(names.zip(values))
}

/// Some drivers have a counter for each queue, some have one for all, and some have both.
fn total(counters: impl Iterator<Item = (String, u64)>) -> Option<u64> {
    let drops = counters.filter(|(name, _)| name.contains("xdp_drop"));
    let (of_queues, of_all): (Vec<_>, Vec<_>) =
        drops.partition(|(name, _)| name.contains(|it: char| it.is_ascii_digit()));
    let counted = if of_all.is_empty() { of_queues } else { of_all };
    counted.into_iter().map(|(_, count)| count).reduce(u64::saturating_add)
}

/// The words of the answer, for as many counters as were asked for.
fn ethtool(socket: &Socket, interface: &str, query: EthtoolQuery) -> io::Result<Vec<u32>> {
    let (command, items, item_words): (&[u32], _, _) = match query {
        EthtoolQuery::Count => (&[ETHTOOL_GSSET_INFO, 0, 1 << ETH_SS_STATS, 0], 1, 1),
        EthtoolQuery::Names(count) => (&[ETHTOOL_GSTRINGS, ETH_SS_STATS, count], count, NAME_WORDS),
        EthtoolQuery::Values(count) => (&[ETHTOOL_GSTATS, count], count, 2),
    };
    let answer = command.len()..command.len() + items as usize * item_words;
    let mut buffer = GuardedBuffer::new(answer.end + SPARE_COUNTERS * item_words)?;
    buffer.words()[..command.len()].copy_from_slice(command);
    let mut name = [0; libc::IFNAMSIZ];
    for (to, from) in name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }
    let mut request = libc::ifreq {
        ifr_name: name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: buffer.start.cast() },
    };
    // SAFETY: the kernel writes onward from the command, and cannot get past the buffer's guard page.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(buffer.words()[answer].to_vec())
}

/// Zeroed memory that is followed by [`GUARD_BYTES`] which cannot be written.
struct GuardedBuffer {
    start: *mut libc::c_void,
    /// Without the guard.
    bytes: usize,
}

impl GuardedBuffer {
    fn new(words: usize) -> io::Result<Self> {
        let bytes = (words * size_of::<u32>()).next_multiple_of(GUARD_BYTES);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses the address, so no mapping is replaced.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), bytes + GUARD_BYTES, libc::PROT_NONE, flags, -1, 0)
        };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let buffer = Self { start, bytes };
        // SAFETY: the range is the start of the new mapping.
        match unsafe { libc::mprotect(start, bytes, libc::PROT_READ | libc::PROT_WRITE) } {
            0 => Ok(buffer),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn words(&mut self) -> &mut [u32] {
        // SAFETY: these bytes are mapped, aligned, initialised and writable, and belong to `self` alone.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.bytes / size_of::<u32>()) }
    }
}

impl Drop for GuardedBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing borrows it any more.
        unsafe { libc::munmap(self.start, self.bytes + GUARD_BYTES) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_cannot_write_past_a_guarded_buffer() {
        let (buffer, zeros) =
            (GuardedBuffer::new(1).unwrap(), std::fs::File::open("/dev/zero").unwrap());
        // SAFETY: the buffer and its guard are one mapping, which is longer than this read.
        let written = unsafe { libc::read(zeros.as_raw_fd(), buffer.start, buffer.bytes + 4096) };
        assert_eq!(usize::try_from(written), Ok(buffer.bytes));
    }

    #[test]
    fn no_drop_is_counted_twice() {
        let sum = |counters: &[(&str, u64)]| {
            total(counters.iter().map(|(name, count)| (name.to_string(), *count)))
        };
        assert_eq!(
            sum(&[("rx_queue_0_xdp_drops", 2), ("rx_queue_1_xdp_drops", 3), ("rx_drops", 9)]),
            Some(5)
        );
        assert_eq!(sum(&[("rx_xdp_drop", 5), ("rx0_xdp_drop", 2), ("rx1_xdp_drop", 3)]), Some(5));
        assert_eq!(sum(&[("rx_dropped", 9)]), None);
    }
}
