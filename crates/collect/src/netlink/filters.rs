//! An interface's tc filters.

use std::io;

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcHandle, TcMessage},
};
use tracer_model::net::IfIndex;

use super::typed::Netlink;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TcSide {
    Ingress,
    Egress,
}

impl TcSide {
    /// `TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_INGRESS)`, or the same with `TC_H_MIN_EGRESS`.
    pub(crate) fn parent(self) -> TcHandle {
        TcHandle { major: 0xffff, minor: if self == Self::Ingress { 0xfff2 } else { 0xfff3 } }
    }
}

/// In the order that they run. An `ingress` qdisc lists its filters for both sides.
pub(crate) fn filters(
    netlink: &mut Netlink,
    link: IfIndex,
    side: TcSide,
) -> io::Result<Vec<TcMessage>> {
    let mut request = TcMessage::with_index(link.get() as i32);
    request.header.parent = side.parent();
    let mut filters = Vec::new();
    for reply in netlink.dump(Message::GetTrafficFilter(request))? {
        // The dump has a message with no handle ahead of the filters of each priority. It is no filter.
        if let Message::NewTrafficFilter(mut filter) = reply
            && filter.header.handle != TcHandle::UNSPEC
        {
            filter.header.parent = side.parent();
            filters.push(filter);
        }
    }
    Ok(filters)
}
