//! What the captures of one watch have in common.

use std::net::IpAddr;

use tracer_model::record::{Record, Start};

use super::facts;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WatchId {
    node: String,
    /// Two nodes can have one name.
    address: Option<IpAddr>,
    subject: String,
}

impl WatchId {
    /// `None` for a trace that is no watch's. `opening` is what comes before its start.
    pub(crate) fn of(start: &Start, opening: &[Record]) -> Option<Self> {
        if !start.is_watch {
            return None;
        }
        let facts = facts::of(opening);
        // The addresses on an uplink outlast those of pods' interfaces, and its IPv4 address any temporary one of IPv6.
        let own = facts.addresses().filter(|own| !own.net.addr().is_loopback());
        let own = own.filter(|own| !facts.is_pod_link(own.link));
        let first = own.min_by_key(|own| (!facts.is_exit(own.link), own.link, own.net.addr()));
        let address = first.map(|own| own.net.addr());
        Some(Self { node: start.node.clone(), address, subject: start.subject.clone() })
    }
}
