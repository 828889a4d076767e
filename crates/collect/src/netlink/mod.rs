//! Netlink: typed and raw sockets, and the requests that several sources share.

mod attributes;
mod filters;
mod names;
mod raw;
mod socket;

pub(crate) use attributes::{attribute, attributes, field, ip_address, word};
pub(crate) use filters::{TcSide, filters};
pub(crate) use raw::{Family, RawNetlink};
pub(crate) use socket::Netlink;
