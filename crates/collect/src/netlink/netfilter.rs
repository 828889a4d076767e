//! nfnetlink, whose messages are a `struct nfgenmsg` and then attributes.

use std::{io, ops::ControlFlow};

use netlink_sys::protocols::NETLINK_NETFILTER;
use tracer_netfilter::attrs::{Attrs, AttrsBuilder};

use super::socket::{NetlinkRequest, NetlinkSocket};

/// `family` is an `NFPROTO_*` number, or 0 for every family.
pub(crate) fn nfnetlink_request(
    subsystem: i32,
    command: i32,
    flags: i32,
    family: u8,
    attrs: AttrsBuilder,
) -> NetlinkRequest {
    let payload = [&nfgenmsg(family, 0)[..], &attrs.0].concat();
    NetlinkRequest { kind: (subsystem << 8 | command) as u16, flags: flags as u16, payload }
}

fn nfgenmsg(family: u8, resource: u16) -> [u8; 4] {
    let [high, low] = resource.to_be_bytes();
    [family, libc::NFNETLINK_V0 as u8, high, low]
}

/// The family and the attributes of a reply.
fn split(payload: &[u8]) -> (u8, Attrs<'_>) {
    let (&[family, ..], attrs) = payload.split_first_chunk::<4>().unwrap_or((&[0; 4], &[]));
    (family, Attrs(attrs))
}

pub(crate) struct Nfnetlink(NetlinkSocket);

impl Nfnetlink {
    pub(crate) fn open() -> io::Result<Self> {
        NetlinkSocket::open(NETLINK_NETFILTER).map(Self)
    }

    /// Passes the family and attributes of each reply to `each`. The request must have `NLM_F_DUMP` or `NLM_F_ACK`.
    pub(crate) fn ask(
        &mut self,
        request: NetlinkRequest,
        mut each: impl FnMut(u8, Attrs<'_>),
    ) -> io::Result<()> {
        self.0.ask(request, |reply| {
            let (family, attrs) = split(reply);
            each(family, attrs)
        })
    }

    /// A dump that `each` can end early. It closes the socket, which makes the kernel abandon the rest.
    pub(crate) fn dump_until(
        mut self,
        request: NetlinkRequest,
        mut each: impl FnMut(Attrs<'_>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        self.0.exchange(&[request], |reply| each(split(reply.payload()).1))
    }

    /// Applies nftables changes as one transaction. The last change, and no other, must have `NLM_F_ACK`.
    pub(crate) fn commit(
        &mut self,
        changes: impl IntoIterator<Item = NetlinkRequest>,
    ) -> io::Result<()> {
        let marker = |kind: i32| NetlinkRequest {
            kind: kind as u16,
            flags: 0,
            payload: nfgenmsg(0, libc::NFNL_SUBSYS_NFTABLES as u16).into(),
        };
        let mut batch = vec![marker(libc::NFNL_MSG_BATCH_BEGIN)];
        batch.extend(changes);
        batch.push(marker(libc::NFNL_MSG_BATCH_END));
        self.0.exchange(&batch, |_| ControlFlow::Continue(()))
    }
}
