//! Netlink. `socket` has the one socket type, and each kind of message is a thin layer on it.
//!
//! - `typed`: rtnetlink and sock_diag, whose messages the netlink-packet crates parse.
//! - `generic`: generic netlink, for WireGuard, IPVS and the Open vSwitch datapath.
//! - `netfilter`: nfnetlink, for nftables, ipsets and conntrack.
//!
//! The last two, and xfrm on the bare socket, read attributes in place with [`Attrs`].

mod fields;
mod filters;
mod generic;
mod names;
mod netfilter;
mod socket;
mod typed;

pub(crate) use fields::{field, ip_address, word};
pub(crate) use filters::{TcSide, filters};
pub(crate) use generic::GenlFamily;
pub(crate) use netfilter::{Nfnetlink, nfnetlink_request};
pub(crate) use socket::{NetlinkRequest, NetlinkSocket};
pub(crate) use tracer_netfilter::attrs::{Attrs, AttrsBuilder};
pub(crate) use typed::Netlink;
