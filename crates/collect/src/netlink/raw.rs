//! Netlink requests whose replies are read where they were received.
//!
//! The kernel sends WireGuard's and IPsec's keys along with everything else, and a crate that parses a whole
//! reply copies them about. Here they stay in one buffer, which is wiped after each datagram.

use std::{io, ops::ControlFlow};

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer,
};
use netlink_sys::{Socket, protocols::NETLINK_GENERIC};
use zeroize::Zeroizing;

use super::attributes::{attribute, field};

/// The kernel puts at most 32 KiB in a datagram of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;
const HEADER_BYTES: usize = 16;
const GENERIC_HEADER_BYTES: usize = 4;

pub(crate) struct RawNetlink(Socket);

impl RawNetlink {
    pub(crate) fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        Ok(Self(socket))
    }

    /// Gives `reply` the payload of each message of the answer.
    pub(crate) fn ask(
        &self,
        kind: u16,
        is_dump: bool,
        payload: &[u8],
        mut reply: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.exchange(kind, is_dump, payload, |message| {
            reply(message);
            ControlFlow::Continue(())
        })
    }

    /// A dump that `reply` can end early. Closing the socket makes the kernel give up the rest.
    pub(crate) fn dump_until(
        self,
        kind: u16,
        payload: &[u8],
        reply: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.exchange(kind, true, payload, reply)
    }

    fn exchange(
        &self,
        kind: u16,
        is_dump: bool,
        payload: &[u8],
        mut reply: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let mut request = [&[0; HEADER_BYTES], payload].concat();
        let mut header = NetlinkBuffer::new(&mut request);
        header.set_length((HEADER_BYTES + payload.len()) as u32);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | if is_dump { NLM_F_DUMP } else { NLM_F_ACK });
        self.0.send(&request, 0)?;
        loop {
            let mut datagram = Zeroizing::new(Vec::with_capacity(DATAGRAM_BYTES));
            match self.0.recv(&mut *datagram, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other?,
            };
            let mut rest = &datagram[..];
            while let Ok(message) = NetlinkBuffer::new_checked(rest) {
                if let NLMSG_DONE | NLMSG_ERROR = message.message_type() {
                    return match field(message.payload(), 0).map(i32::from_ne_bytes) {
                        Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(()),
                    };
                }
                if reply(message.payload()).is_break() {
                    return Ok(());
                }
                rest =
                    rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// A family of generic netlink.
pub(crate) struct Family {
    netlink: RawNetlink,
    id: u16,
    version: u8,
    /// The size of the family's own header, which is all zeros in a request.
    own_header: usize,
}

impl Family {
    /// Asking for a family loads its module, so this is only for those that a link shows to be there.
    pub(crate) fn open(name: &str, version: u8, own_header: usize) -> io::Result<Self> {
        let netlink = RawNetlink::open(NETLINK_GENERIC)?;
        let control = Self { netlink, id: libc::GENL_ID_CTRL as u16, version: 1, own_header: 0 };
        let name = (libc::CTRL_ATTR_FAMILY_NAME as u16, &[name.as_bytes(), b"\0"].concat()[..]);
        let mut id = None;
        control.ask(libc::CTRL_CMD_GETFAMILY as u8, false, Some(name), |reply| {
            id = attribute(reply, libc::CTRL_ATTR_FAMILY_ID as u16).and_then(|id| field(id, 0));
        })?;
        let id = u16::from_ne_bytes(id.ok_or(io::ErrorKind::NotFound)?);
        Ok(Self { id, version, own_header, ..control })
    }

    /// Sends a command with at most one attribute, and gives `reply` the attributes of each answer.
    pub(crate) fn ask(
        &self,
        command: u8,
        is_dump: bool,
        argument: Option<(u16, &[u8])>,
        mut reply: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let argument =
            Vec::from_iter(argument.map(|(kind, value)| DefaultNla::new(kind, value.to_vec())));
        let headers = GENERIC_HEADER_BYTES + self.own_header;
        let mut request = vec![0; headers + argument.as_slice().buffer_len()];
        request[..2].copy_from_slice(&[command, self.version]);
        argument.as_slice().emit(&mut request[headers..]);
        self.netlink.ask(self.id, is_dump, &request, |answer| {
            reply(answer.get(headers..).unwrap_or_default())
        })
    }
}
