//! A blocking netlink socket of any protocol. It frames requests, and passes replies on where they were received.
//!
//! Each request has a new sequence number, which the kernel copies into its replies. So what is left of an earlier
//! request, such as the further errors of a failed batch, is skipped.
//!
//! WireGuard (generic netlink) and xfrm send private keys along with everything else. No reply is copied here, and for
//! those two protocols the receive buffer is wiped after each datagram. The others are spared the cost, which a dump
//! of a large ruleset would feel.

use std::{io, ops::ControlFlow, time::Duration};

use netlink_packet_core::{NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer};
use netlink_sys::{
    Socket,
    protocols::{NETLINK_GENERIC, NETLINK_XFRM},
};
use socket2::SockRef;
use zeroize::Zeroize;

use super::fields::field;

/// The kernel puts at most 32 KiB in a datagram of a dump, unless one message needs more.
const DATAGRAM_BYTES: usize = 256 << 10;
/// `struct nlmsghdr`
const HEADER_BYTES: usize = 16;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct NetlinkRequest {
    /// `nlmsg_type`
    pub kind: u16,
    /// `NLM_F_REQUEST` is added to them.
    pub flags: u16,
    pub payload: Vec<u8>,
}

/// One message, with its header, in the socket's receive buffer.
pub(super) type Received<'a> = NetlinkBuffer<&'a [u8]>;

pub(crate) struct NetlinkSocket {
    socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
    may_receive_keys: bool,
    was_interrupted: bool,
}

impl NetlinkSocket {
    pub(crate) fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        SockRef::from(&socket).set_read_timeout(Some(READ_TIMEOUT))?;
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(DATAGRAM_BYTES),
            sequence: 0,
            may_receive_keys: matches!(protocol, NETLINK_GENERIC | NETLINK_XFRM),
            was_interrupted: false,
        })
    }

    pub(super) fn inner(&self) -> &Socket {
        &self.socket
    }

    /// Whether the kernel set `NLM_F_DUMP_INTR` in the last dump: the table changed meanwhile, and entries that are
    /// still there may have been skipped.
    pub(super) fn was_interrupted(&self) -> bool {
        self.was_interrupted
    }

    /// Passes the payload of each reply to `each`. The request must have `NLM_F_DUMP` or `NLM_F_ACK`, or else nothing
    /// marks the end of the replies.
    pub(crate) fn ask(
        &mut self,
        request: NetlinkRequest,
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.exchange(&[request], |reply| {
            each(reply.payload());
            ControlFlow::Continue(())
        })
    }

    /// Sends the requests in one datagram, and reads replies up to the first `NLMSG_DONE`, acknowledgement or error.
    ///
    /// If `each` ends a dump early, the kernel refuses another on this socket. Closing the socket abandons the dump.
    pub(super) fn exchange(
        &mut self,
        requests: &[NetlinkRequest],
        mut each: impl FnMut(Received<'_>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let (sequence, mut was_interrupted) = (self.sequence, false);
        self.send(requests)?;
        let mut handle = |reply: Received<'_>| {
            if reply.sequence_number() != sequence {
                return ControlFlow::Continue(());
            }
            was_interrupted |= reply.flags() & NLM_F_DUMP_INTR != 0;
            match reply.message_type() {
                NLMSG_DONE | NLMSG_ERROR => ControlFlow::Break(status(reply.payload())),
                _ => each(reply).map_break(Ok),
            }
        };
        let result = loop {
            if let ControlFlow::Break(result) = self.receive(0, &mut handle)? {
                break result;
            }
        };
        self.was_interrupted = was_interrupted;
        result
    }

    fn send(&self, requests: &[NetlinkRequest]) -> io::Result<()> {
        let mut datagram = Vec::new();
        for NetlinkRequest { kind, flags, payload } in requests {
            let mut header = NetlinkBuffer::new([0; HEADER_BYTES]);
            header.set_length((HEADER_BYTES + payload.len()) as u32);
            header.set_message_type(*kind);
            header.set_flags(NLM_F_REQUEST | flags);
            header.set_sequence_number(self.sequence);
            datagram.extend(header.into_inner());
            datagram.extend(payload);
            datagram.resize(datagram.len().next_multiple_of(4), 0);
        }
        self.socket.send(&datagram, 0).map(drop)
    }

    /// Reads one datagram, and passes on its messages until `each` breaks. `flags` are those of `recv`.
    pub(super) fn receive<B>(
        &mut self,
        flags: i32,
        each: impl FnMut(Received<'_>) -> ControlFlow<B>,
    ) -> io::Result<ControlFlow<B>> {
        let result = match self.socket.recv(&mut self.buffer, flags) {
            Ok(_) => for_each_message(&self.buffer, each),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                Ok(ControlFlow::Continue(()))
            }
            Err(error) => Err(error),
        };
        self.clear_buffer();
        result
    }

    fn clear_buffer(&mut self) {
        if self.may_receive_keys {
            self.buffer.as_mut_slice().zeroize();
        }
        self.buffer.clear();
    }
}

impl Drop for NetlinkSocket {
    /// A callback that panics leaves its datagram in the buffer.
    fn drop(&mut self) {
        self.clear_buffer();
    }
}

fn for_each_message<B>(
    mut datagram: &[u8],
    mut each: impl FnMut(Received<'_>) -> ControlFlow<B>,
) -> io::Result<ControlFlow<B>> {
    while let Some(header) = datagram.first_chunk::<HEADER_BYTES>() {
        let length = NetlinkBuffer::new(header).length() as usize;
        let message = datagram.get(..length).filter(|_| length >= HEADER_BYTES);
        let flow = each(NetlinkBuffer::new(message.ok_or(io::ErrorKind::InvalidData)?));
        if flow.is_break() {
            return Ok(flow);
        }
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(ControlFlow::Continue(()))
}

/// `NLMSG_ERROR` and `NLMSG_DONE` both begin with zero or a negative errno.
fn status(payload: &[u8]) -> io::Result<()> {
    match field(payload, 0).map(i32::from_ne_bytes) {
        Some(code @ ..0) => Err(io::Error::from_raw_os_error(code.saturating_neg())),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_a_datagram_and_refuses_a_bad_length() {
        let payloads = |lengths: &[u32]| {
            let message = |length: &u32| [&length.to_ne_bytes()[..], &[7; 16]].concat();
            let (datagram, mut found) = (Vec::from_iter(lengths.iter().flat_map(message)), vec![]);
            let each = |message: Received<'_>| {
                found.push(message.payload().len());
                ControlFlow::<()>::Continue(())
            };
            for_each_message(&datagram, each).ok().map(|_| found)
        };
        assert_eq!(payloads(&[17, 20]), Some(vec![1, 4]));
        assert_eq!(payloads(&[20, 21]), None);
        assert_eq!(payloads(&[0]), None);
    }
}
