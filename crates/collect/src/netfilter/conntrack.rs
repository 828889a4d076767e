//! Reads conntrack's table.
//!
//! Many kernels are built without `/proc/net/nf_conntrack`, and a request to ctnetlink would load its module. So it is
//! read by ctnetlink where that is there already, as it is beside kube-proxy, and otherwise from `/proc`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::IpAddr,
    ops::ControlFlow,
};

use netlink_sys::protocols::NETLINK_NETFILTER;
use tracer_model::net::{Proto, Tuple};

use crate::{
    netlink::{RawNetlink, attribute, field},
    probe::Modules,
};

/// From `linux/netfilter/nfnetlink_conntrack.h`.
const CT_GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_SRC: [u16; 2] = [1, 3];
const CTA_IP_DST: [u16; 2] = [2, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const IPS_SEEN_REPLY: u32 = 1 << 1;
/// A `struct nfgenmsg` that asks for every address family.
const EVERY_FAMILY: [u8; 4] = [0; 4];

/// Its ports are 0 in a protocol that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TableEntry {
    pub original: Tuple,
    pub reply: Tuple,
    pub has_seen_reply: bool,
}

pub(super) fn for_each_entry(
    modules: &Modules,
    mut visit: impl FnMut(TableEntry) -> ControlFlow<()>,
) -> io::Result<()> {
    let mut visit = |entry: Option<_>| entry.map_or(ControlFlow::Continue(()), &mut visit);
    if modules.has("nf_conntrack_netlink") {
        let netlink = RawNetlink::open(NETLINK_NETFILTER)?;
        return netlink.dump_until(CT_GET, &EVERY_FAMILY, |message| visit(from_message(message)));
    }
    for line in BufReader::new(File::open("/proc/thread-self/net/nf_conntrack")?).lines() {
        if visit(from_line(&line?)).is_break() {
            break;
        }
    }
    Ok(())
}

/// The destination ports of the entries that have this reply tuple but for that port, which is the one
/// that SNAT chooses.
pub(super) fn ports_taken(modules: &Modules, reply: Tuple) -> Option<Vec<u16>> {
    let mut ports = Vec::new();
    let read = for_each_entry(modules, |entry| {
        if reply.proto.has_ports() && entry.reply == (Tuple { dport: entry.reply.dport, ..reply }) {
            ports.push(entry.reply.dport);
        }
        ControlFlow::Continue(())
    });
    read.ok().map(|()| ports)
}

fn from_message(message: &[u8]) -> Option<TableEntry> {
    let attributes = message.get(EVERY_FAMILY.len()..)?;
    let tuple = |kind| {
        let tuple = attribute(attributes, kind)?;
        let (ip, proto) = (attribute(tuple, CTA_TUPLE_IP)?, attribute(tuple, CTA_TUPLE_PROTO)?);
        let address = |[v4, v6]: [u16; 2]| match attribute(ip, v4) {
            Some(bytes) => field::<4>(bytes, 0).map(IpAddr::from),
            None => field::<16>(attribute(ip, v6)?, 0).map(IpAddr::from),
        };
        let port =
            |kind| attribute(proto, kind).and_then(|it| field(it, 0)).map_or(0, u16::from_be_bytes);
        Some(Tuple {
            proto: Proto(*attribute(proto, CTA_PROTO_NUM)?.first()?),
            src: address(CTA_IP_SRC)?,
            sport: port(CTA_PROTO_SRC_PORT),
            dst: address(CTA_IP_DST)?,
            dport: port(CTA_PROTO_DST_PORT),
        })
    };
    let status = u32::from_be_bytes(field(attribute(attributes, CTA_STATUS)?, 0)?);
    Some(TableEntry {
        original: tuple(CTA_TUPLE_ORIG)?,
        reply: tuple(CTA_TUPLE_REPLY)?,
        has_seen_reply: status & IPS_SEEN_REPLY != 0,
    })
}

fn from_line(line: &str) -> Option<TableEntry> {
    let proto = Proto(line.split_whitespace().nth(3)?.parse().ok()?);
    // Each key is there twice, the second time for the reply.
    let tuple = |nth| {
        let value = |key| line.split(' ').filter_map(|word| word.strip_prefix(key)).nth(nth);
        let port = |key| value(key).and_then(|port| port.parse().ok()).unwrap_or(0);
        let (src, dst) = (value("src=")?.parse().ok()?, value("dst=")?.parse().ok()?);
        Some(Tuple { proto, src, sport: port("sport="), dst, dport: port("dport=") })
    };
    let has_seen_reply = !line.contains("[UNREPLIED]");
    Some(TableEntry { original: tuple(0)?, reply: tuple(1)?, has_seen_reply })
}
