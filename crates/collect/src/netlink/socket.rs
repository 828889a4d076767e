//! A blocking netlink socket, for routing unless it says otherwise.

use std::{io, marker::PhantomData};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::names;

/// The kernel puts at most 32 KiB in a datagram, unless one message needs more.
const DATAGRAM_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = 16;

pub(crate) struct Netlink<Message = RouteNetlinkMessage> {
    socket: Socket,
    buffer: Vec<u8>,
    was_interrupted: bool,
    messages: PhantomData<Message>,
}

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Self::for_protocol(NETLINK_ROUTE)
    }
}

impl<Message: NetlinkSerializable + NetlinkDeserializable> Netlink<Message> {
    pub(crate) fn for_protocol(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        let buffer = Vec::with_capacity(DATAGRAM_BYTES);
        Ok(Self { socket, buffer, was_interrupted: false, messages: PhantomData })
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Whether a change came while the last dump was read, which may then lack entries.
    pub(crate) fn was_interrupted(&self) -> bool {
        self.was_interrupted
    }

    pub(crate) fn dump(&mut self, request: Message) -> io::Result<Vec<Message>> {
        let mut replies = Vec::new();
        self.ask(request, NLM_F_DUMP, |reply| replies.push(reply))?;
        Ok(replies)
    }

    pub(crate) fn change(&mut self, request: Message, flags: u16) -> io::Result<()> {
        self.ask(request, NLM_F_ACK | flags, |_| ())
    }

    pub(crate) fn ask(
        &mut self,
        request: Message,
        flags: u16,
        mut reply: impl FnMut(Message),
    ) -> io::Result<()> {
        let mut message =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.was_interrupted = false;
        self.socket.send(&bytes, 0)?;
        while !self.receive(0, &mut reply)? {}
        Ok(())
    }

    /// Reads one datagram, and says whether it ends a reply.
    pub(crate) fn receive(
        &mut self,
        flags: i32,
        mut each: impl FnMut(Message),
    ) -> io::Result<bool> {
        self.buffer.clear();
        match self.socket.recv(&mut self.buffer, flags) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(false),
            other => other?,
        };
        let mut rest = &self.buffer[..];
        while let Some(&length) = rest.first_chunk() {
            let length = (u32::from_ne_bytes(length) as usize).max(HEADER_BYTES);
            let message = NetlinkMessage::<Message>::deserialize(rest).or_else(|error| match rest
                .get(..length)
                .and_then(names::made_text)
            {
                Some(copy) => NetlinkMessage::deserialize(&copy),
                None => Err(error),
            });
            self.was_interrupted |=
                matches!(&message, Ok(it) if it.header.flags & NLM_F_DUMP_INTR != 0);
            match message.map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(message)) => each(message),
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    return Err(error.to_io());
                }
                Ok(NetlinkPayload::Done(done)) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(-done.code));
                }
                Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(true),
                Ok(_) => {}
                Err(error) => log::warn!("cannot read a netlink message: {error}"),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(false)
    }
}
