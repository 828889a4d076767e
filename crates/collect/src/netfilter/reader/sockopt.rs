//! Netfilter's older interface: `getsockopt` on any IP socket, with a request in the buffer.

use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};
use tracer_model::net::IfIndex;
use tracer_netfilter::decode::IndexNames;

use crate::{event::text, netns};

pub(super) fn query(ipv6: bool, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let (domain, level) =
        if ipv6 { (Domain::IPV6, libc::SOL_IPV6) } else { (Domain::IPV4, libc::SOL_IP) };
    let socket = Socket::new(domain, Type::DGRAM, None)?;
    let mut len = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
    // SAFETY: the socket is open, and the kernel reads and writes at most `len` bytes of `buffer`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &mut len)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(super) struct KernelIndexNames;

impl IndexNames for KernelIndexNames {
    /// Only a rule that uses a set leads here, so ip_set is loaded.
    fn ipset(&mut self, index: u16) -> Option<String> {
        const SO_IP_SET: i32 = 83;
        const GET_BY_INDEX: u32 = 7;
        // struct ip_set_req_get_set
        let mut request = [0; 40];
        request[..4].copy_from_slice(&GET_BY_INDEX.to_ne_bytes());
        request[4..8].copy_from_slice(&u32::from(super::ipset::PROTOCOL).to_ne_bytes());
        request[8..10].copy_from_slice(&index.to_ne_bytes());
        query(false, SO_IP_SET, &mut request).ok()?;
        Some(text(&request[8..])).filter(|name| !name.is_empty())
    }

    fn interface(&mut self, index: u32) -> Option<String> {
        netns::link_name(IfIndex::new(index)?).ok()
    }
}
