//! Netlink messages that a netlink-packet crate parses: rtnetlink's, unless the type says otherwise.

use std::{io, marker::PhantomData, ops::ControlFlow};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NetlinkDeserializable, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::{
    names,
    socket::{NetlinkRequest, NetlinkSocket, Received},
};

/// The first attribute that fits a pattern.
macro_rules! attribute {
    ($list:expr, $pattern:pat => $value:expr) => {
        $list
            .iter()
            .find_map(|attribute| if let $pattern = attribute { Some($value) } else { None })
    };
}
pub(crate) use attribute;

pub(crate) struct Netlink<Message = RouteNetlinkMessage>(NetlinkSocket, PhantomData<Message>);

impl Netlink {
    pub(crate) fn open() -> io::Result<Self> {
        Self::for_protocol(NETLINK_ROUTE)
    }
}

impl<Message: NetlinkSerializable + NetlinkDeserializable> Netlink<Message> {
    pub(crate) fn for_protocol(protocol: isize) -> io::Result<Self> {
        Ok(Self(NetlinkSocket::open(protocol)?, PhantomData))
    }

    pub(crate) fn socket(&self) -> &Socket {
        self.0.inner()
    }

    /// Whether the last dump had `NLM_F_DUMP_INTR`, and so may lack entries.
    pub(crate) fn was_interrupted(&self) -> bool {
        self.0.was_interrupted()
    }

    pub(crate) fn dump(&mut self, request: Message) -> io::Result<Vec<Message>> {
        let mut replies = Vec::new();
        self.ask(request, NLM_F_DUMP, |reply| replies.push(reply))?;
        Ok(replies)
    }

    pub(crate) fn change(&mut self, request: Message, flags: u16) -> io::Result<()> {
        self.ask(request, NLM_F_ACK | flags, |_| ())
    }

    /// `flags` must have `NLM_F_DUMP` or `NLM_F_ACK`.
    pub(crate) fn ask(
        &mut self,
        request: Message,
        flags: u16,
        mut each: impl FnMut(Message),
    ) -> io::Result<()> {
        let mut payload = vec![0; request.buffer_len()];
        request.serialize(&mut payload);
        let request = NetlinkRequest { kind: request.message_type(), flags, payload };
        self.0.exchange(&[request], |reply| Self::parse(reply, &mut each))
    }

    /// Reads one datagram of multicast notifications. Fails with `WouldBlock` if none is queued.
    pub(crate) fn notifications(&mut self, mut each: impl FnMut(Message)) -> io::Result<()> {
        self.0.receive(libc::MSG_DONTWAIT, |message| Self::parse(message, &mut each)).map(drop)
    }

    /// A message that the crate cannot parse is skipped, so that it does not hide the others.
    fn parse(message: Received<'_>, each: impl FnOnce(Message)) -> ControlFlow<()> {
        let bytes = message.into_inner();
        let parsed = NetlinkMessage::<Message>::deserialize(bytes).or_else(|error| {
            NetlinkMessage::deserialize(&names::with_utf8_names(bytes).ok_or(error)?)
        });
        match parsed.map(|message| message.payload) {
            Ok(NetlinkPayload::InnerMessage(message)) => each(message),
            Ok(_) => {}
            Err(error) => log::warn!("cannot read a netlink message: {error}"),
        }
        ControlFlow::Continue(())
    }
}
