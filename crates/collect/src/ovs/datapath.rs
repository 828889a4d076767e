//! Open vSwitch's kernel datapath, from generic netlink. It answers whether or not ovs-vswitchd runs. The layouts are
//! those of `linux/openvswitch.h`.

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};

use crate::netlink::{AttrsBuilder, GenlFamily, field};

/// `OVS_VPORT_CMD_GET` and `OVS_DP_CMD_GET`
const CMD_GET: u8 = 3;
/// `struct ovs_header`
const OWN_HEADER: usize = 4;
const VPORT_ATTR_PORT_NO: u16 = 1;
const VPORT_ATTR_NAME: u16 = 3;
const DP_ATTR_STATS: u16 = 3;
/// The offsets of `n_lost` and `n_flows` in `struct ovs_dp_stats`.
const N_LOST: usize = 16;
const N_FLOWS: usize = 24;

/// The datapath's number for the port with this interface, which is not its OpenFlow port number.
pub(super) fn port_number(interface: &str) -> io::Result<u32> {
    let (name, mut number) = (AttrsBuilder::default().text(VPORT_ATTR_NAME, interface), None);
    let mut family = GenlFamily::open("ovs_vport", 1, OWN_HEADER)?;
    family.ask(CMD_GET, NLM_F_ACK, &name, |reply| number = reply.ne32(VPORT_ATTR_PORT_NO))?;
    number.ok_or(io::ErrorKind::NotFound.into())
}

#[derive(Clone, Copy, Default)]
pub(super) struct Statistics {
    pub lost_upcalls: u64,
    pub cached_flows: u64,
}

/// The sum over all of the node's datapaths.
pub(super) fn statistics() -> io::Result<Statistics> {
    let mut total = Statistics::default();
    let mut family = GenlFamily::open("ovs_datapath", 2, OWN_HEADER)?;
    family.ask(CMD_GET, NLM_F_DUMP, &AttrsBuilder::default(), |reply| {
        let stats = reply.get(DP_ATTR_STATS).unwrap_or_default();
        let counter = |at| field(stats, at).map_or(0, u64::from_ne_bytes);
        total.lost_upcalls += counter(N_LOST);
        total.cached_flows += counter(N_FLOWS);
    })?;
    Ok(total)
}
