//! Changes to the node that can affect traced flows.

use std::net::IpAddr;

use crate::{named::NamedRoute, net::Mac};

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    AddressAdded {
        address: IpAddr,
        link: String,
    },
    AddressRemoved {
        address: IpAddr,
        link: String,
    },
    /// At least one of the two is there.
    Route {
        before: Option<Box<NamedRoute>>,
        after: Option<Box<NamedRoute>>,
    },
    FdbEntry {
        link: String,
        mac: Mac,
        before: IpAddr,
        after: Option<IpAddr>,
    },
    /// The packets for `address` now leave in a tunnel to another remote end.
    TunnelRemote {
        address: IpAddr,
        before: IpAddr,
        after: IpAddr,
    },
    TunnelSource {
        link: String,
        before: IpAddr,
        after: IpAddr,
    },
    Neighbour {
        link: String,
        address: IpAddr,
        before: Mac,
        after: Mac,
    },
    InternalIp {
        node: String,
        before: Vec<IpAddr>,
        after: Vec<IpAddr>,
    },
}
