//! Reads conntrack's table.
//!
//! Many kernels are built without `/proc/net/nf_conntrack`, and a request to ctnetlink would load its module. So the
//! table is dumped by ctnetlink if that is already loaded, as it is wherever kube-proxy runs, and is otherwise read
//! from `/proc`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::IpAddr,
    ops::ControlFlow,
};

use tracer_model::net::{Proto, Tuple};

use crate::{
    netlink::{Attrs, AttrsBuilder, Nfnetlink, nfnetlink_request},
    probe::Modules,
};

/// From `linux/netfilter/nfnetlink_conntrack.h`.
const IPCTNL_MSG_CT_GET: i32 = 1;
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

/// Its ports are 0 in a protocol that has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CtTableEntry {
    pub original: Tuple,
    pub reply: Tuple,
    pub has_seen_reply: bool,
}

pub(super) fn for_each_entry(
    modules: &Modules,
    mut visit: impl FnMut(CtTableEntry) -> ControlFlow<()>,
) -> io::Result<()> {
    let mut visit = |entry: Option<_>| entry.map_or(ControlFlow::Continue(()), &mut visit);
    if modules.has("nf_conntrack_netlink") {
        let (subsystem, attrs) = (libc::NFNL_SUBSYS_CTNETLINK, AttrsBuilder::default());
        let dump = nfnetlink_request(subsystem, IPCTNL_MSG_CT_GET, libc::NLM_F_DUMP, 0, attrs);
        return Nfnetlink::open()?.dump_until(dump, |message| visit(from_message(message)));
    }
    for line in BufReader::new(File::open("/proc/thread-self/net/nf_conntrack")?).lines() {
        if visit(from_line(&line?)).is_break() {
            break;
        }
    }
    Ok(())
}

/// The source ports that SNAT has given out towards one destination. Such a port is the destination port of an entry's
/// reply tuple, so these are the entries whose reply tuple equals `reply` in all else.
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

fn from_message(message: Attrs<'_>) -> Option<CtTableEntry> {
    let tuple = |kind| {
        let tuple = message.nested(kind);
        let (ip, proto) = (tuple.nested(CTA_TUPLE_IP), tuple.nested(CTA_TUPLE_PROTO));
        let address = |[v4, v6]: [u16; 2]| {
            ip.array::<4>(v4).map(IpAddr::from).or_else(|| ip.array::<16>(v6).map(IpAddr::from))
        };
        Some(Tuple {
            proto: Proto(proto.u8(CTA_PROTO_NUM)?),
            src: address(CTA_IP_SRC)?,
            sport: proto.be16(CTA_PROTO_SRC_PORT).unwrap_or(0),
            dst: address(CTA_IP_DST)?,
            dport: proto.be16(CTA_PROTO_DST_PORT).unwrap_or(0),
        })
    };
    let status = message.be32(CTA_STATUS)?;
    Some(CtTableEntry {
        original: tuple(CTA_TUPLE_ORIG)?,
        reply: tuple(CTA_TUPLE_REPLY)?,
        has_seen_reply: status & IPS_SEEN_REPLY != 0,
    })
}

/// A line of `/proc/net/nf_conntrack`.
fn from_line(line: &str) -> Option<CtTableEntry> {
    let proto = Proto(line.split_whitespace().nth(3)?.parse().ok()?);
    // Each key is there twice, the second time for the reply.
    let tuple = |nth| {
        let value = |key| line.split(' ').filter_map(|word| word.strip_prefix(key)).nth(nth);
        let port = |key| value(key).and_then(|port| port.parse().ok()).unwrap_or(0);
        let (src, dst) = (value("src=")?.parse().ok()?, value("dst=")?.parse().ok()?);
        Some(Tuple { proto, src, sport: port("sport="), dst, dport: port("dport=") })
    };
    let has_seen_reply = !line.contains("[UNREPLIED]");
    Some(CtTableEntry { original: tuple(0)?, reply: tuple(1)?, has_seen_reply })
}
