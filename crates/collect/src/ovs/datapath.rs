//! The kernel's datapath, from generic netlink. It answers whether or not the daemon runs. The layouts are
//! those of `openvswitch.h`.

use std::io;

use crate::netlink::{Family, attribute, field, word};

const GET: u8 = 3;
/// `struct ovs_header`.
const OWN_HEADER: usize = 4;
const PORT_NUMBER: u16 = 1;
const PORT_NAME: u16 = 3;
const STATISTICS: u16 = 3;

/// The datapath's number for the port with this link, which is not OpenFlow's.
pub(super) fn port_number(link: &str) -> io::Result<u32> {
    let (name, mut number) = ([link.as_bytes(), b"\0"].concat(), None);
    Family::open("ovs_vport", 1, OWN_HEADER)?.ask(
        GET,
        false,
        Some((PORT_NAME, &name)),
        |reply| {
            number = attribute(reply, PORT_NUMBER).and_then(|value| word(value, 0));
        },
    )?;
    number.ok_or(io::ErrorKind::NotFound.into())
}

#[derive(Clone, Copy, Default)]
pub(super) struct Statistics {
    pub lost_upcalls: u64,
    pub cached_flows: u64,
}

/// Of all the node's datapaths together.
pub(super) fn statistics() -> io::Result<Statistics> {
    let mut total = Statistics::default();
    Family::open("ovs_datapath", 2, OWN_HEADER)?.ask(GET, true, None, |reply| {
        let counter = |at| {
            attribute(reply, STATISTICS)
                .and_then(|all| field(all, at))
                .map_or(0, u64::from_ne_bytes)
        };
        total.lost_upcalls += counter(16);
        total.cached_flows += counter(24);
    })?;
    Ok(total)
}
