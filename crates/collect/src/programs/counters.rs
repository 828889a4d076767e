//! The drops that a link's driver has counted for its XDP program.

use std::{io, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

use crate::event::text;

// From the kernel's user API.
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSTATS: u32 = 0x1d;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETH_SS_STATS: u32 = 1;
const NAME_WORDS: usize = 8;
/// The kernel writes as many counters as the driver has by then, so there is room for a card that gains queues.
const SPARE_COUNTERS: usize = 1 << 14;

/// `None` if the driver has no such counter.
pub(super) fn xdp_drops(link: &str) -> Option<u64> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    let count = ask(&socket, link, &[ETHTOOL_GSSET_INFO, 0, 1 << ETH_SS_STATS, 0], 1).ok()?[0];
    let room = count as usize + SPARE_COUNTERS;
    let names =
        ask(&socket, link, &[ETHTOOL_GSTRINGS, ETH_SS_STATS, count], room * NAME_WORDS).ok()?;
    let values = ask(&socket, link, &[ETHTOOL_GSTATS, count], room * 2).ok()?;
    let names = names.chunks(NAME_WORDS).map(|name| text(zerocopy::IntoBytes::as_bytes(name)));
    let values = values.chunks(2).map(|halves| u64::from(halves[1]) << 32 | u64::from(halves[0]));
    total(names.zip(values).take(count as usize))
}

/// Some drivers have a counter for each queue, some have one for all, and some have both.
fn total(counters: impl Iterator<Item = (String, u64)>) -> Option<u64> {
    let drops = counters.filter(|(name, _)| name.contains("xdp_drop"));
    let (of_queues, of_all): (Vec<_>, Vec<_>) =
        drops.partition(|(name, _)| name.contains(|it: char| it.is_ascii_digit()));
    let counted = if of_all.is_empty() { of_queues } else { of_all };
    counted.into_iter().map(|(_, count)| count).reduce(u64::saturating_add)
}

/// Sends a command's words, and returns the `room` words that the kernel may write after them.
fn ask(socket: &Socket, link: &str, command: &[u32], room: usize) -> io::Result<Vec<u32>> {
    let mut words = vec![0; command.len() + room];
    words[..command.len()].copy_from_slice(command);
    let mut name = [0; libc::IFNAMSIZ];
    for (to, from) in name[..libc::IFNAMSIZ - 1].iter_mut().zip(link.bytes()) {
        *to = from as libc::c_char;
    }
    let mut request = libc::ifreq {
        ifr_name: name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() },
    };
    // SAFETY: the request points at the command, which is followed by more room than its answer takes.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    words.drain(..command.len());
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::total;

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
