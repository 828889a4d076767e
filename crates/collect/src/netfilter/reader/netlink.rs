//! A blocking `NETLINK_NETFILTER` socket.

use std::io::{self, Read};
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};

use crate::attrs::{Attrs, AttrsBuilder};

/// `struct nlmsghdr`
const HEADER: usize = 16;
/// `struct nfgenmsg`
const FAMILY_HEADER: usize = 4;
/// The kernel fills at most 32 KiB at a time, but a single message may be twice that.
const BUFFER: usize = 128 << 10;

pub(super) struct Request {
    pub subsystem: i32,
    pub command: i32,
    pub flags: i32,
    pub family: u8,
    pub attrs: AttrsBuilder,
}

pub(super) struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
}

impl Netlink {
    pub(super) fn open() -> io::Result<Self> {
        let protocol = Protocol::from(libc::NETLINK_NETFILTER);
        let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(protocol))?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        Ok(Self { socket, buffer: vec![0; BUFFER], sequence: 0 })
    }

    fn frame(&self, request: &Request, resource: u16, out: &mut Vec<u8>) {
        out.extend(((HEADER + FAMILY_HEADER + request.attrs.0.len()) as u32).to_ne_bytes());
        out.extend(((request.subsystem << 8 | request.command) as u16).to_ne_bytes());
        out.extend(((libc::NLM_F_REQUEST | request.flags) as u16).to_ne_bytes());
        out.extend(self.sequence.to_ne_bytes());
        out.extend(0u32.to_ne_bytes());
        out.extend([request.family, libc::NFNETLINK_V0 as u8]);
        out.extend(resource.to_be_bytes());
        out.extend(&request.attrs.0);
    }

    /// Passes the family and attributes of each answer to `each`. The request must ask for a dump
    /// or an acknowledgement, which ends the answers.
    pub(super) fn ask(
        &mut self,
        request: &Request,
        each: impl FnMut(u8, Attrs<'_>),
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut out = Vec::new();
        self.frame(request, 0, &mut out);
        self.socket.send(&out)?;
        self.receive(each)
    }

    /// Applies nftables changes as one transaction. Only the last may ask for an acknowledgement.
    pub(super) fn commit(&mut self, changes: &[Request]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let edge = |command| Request {
            subsystem: 0,
            command,
            flags: 0,
            family: 0,
            attrs: AttrsBuilder::default(),
        };
        let (nftables, mut out) = (libc::NFNL_SUBSYS_NFTABLES as u16, Vec::new());
        self.frame(&edge(libc::NFNL_MSG_BATCH_BEGIN), nftables, &mut out);
        for change in changes {
            self.frame(change, 0, &mut out);
        }
        self.frame(&edge(libc::NFNL_MSG_BATCH_END), nftables, &mut out);
        self.socket.send(&out)?;
        self.receive(|_, _| {})
    }

    fn receive(&mut self, mut each: impl FnMut(u8, Attrs<'_>)) -> io::Result<()> {
        loop {
            let len = match self.socket.read(&mut self.buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            let mut rest = &self.buffer[..len];
            while let Some(&[l0, l1, l2, l3, t0, t1, _, _, s0, s1, s2, s3, ..]) =
                rest.first_chunk::<HEADER>()
            {
                let len = u32::from_ne_bytes([l0, l1, l2, l3]) as usize;
                let body = rest.get(HEADER..len).ok_or(io::ErrorKind::InvalidData)?;
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
                if u32::from_ne_bytes([s0, s1, s2, s3]) != self.sequence {
                    continue;
                }
                let (first, attrs) = body.split_first_chunk::<4>().unwrap_or((&[0; 4], &[]));
                match (u16::from_ne_bytes([t0, t1]).into(), i32::from_ne_bytes(*first)) {
                    (libc::NLMSG_DONE | libc::NLMSG_ERROR, 0..) => return Ok(()),
                    (libc::NLMSG_DONE | libc::NLMSG_ERROR, error) => {
                        return Err(io::Error::from_raw_os_error(error.saturating_neg()));
                    }
                    _ => each(first[0], Attrs(attrs)),
                }
            }
        }
    }
}
