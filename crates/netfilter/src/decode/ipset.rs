//! Decodes the listing of an ipset. Numbers are from `linux/netfilter/ipset/ip_set.h`.

use crate::{
    attrs::Attrs,
    model::{Dimension, Ipset, IpsetMember, Word},
};

const TYPE_NAME: u16 = 3;
const HEADER: u16 = 7;
const MEMBERS: u16 = 8;
const NETMASK: u16 = 20;
const IP: u16 = 1;
const CIDR: u16 = 3;
const PORT: u16 = 4;
const PROTO: u16 = 7;
const FLAGS: u16 = 8;
const IP2: u16 = 20;
const CIDR2: u16 = 21;
const FLAG_NOMATCH: u32 = 4;

/// Gathers a set from the messages of its listing; only the first has the header.
#[derive(Default)]
pub struct IpsetBuilder {
    set: Ipset,
    netmask: Option<u8>,
}

impl IpsetBuilder {
    pub fn add(&mut self, message: Attrs<'_>) {
        if let Some(kind) = message.text(TYPE_NAME) {
            self.set.dimensions = dimensions(&kind);
            self.netmask = message.nested(HEADER).u8(NETMASK);
        }
        for member in message.items(MEMBERS) {
            let network = |ip, prefix: Option<u8>| {
                let address = Word::new(member.items(ip).next()?.0);
                Some((address.as_ip(), prefix.unwrap_or(8 * address.len() as u8)))
            };
            self.set.members.push(IpsetMember {
                networks: [
                    network(IP, member.u8(CIDR).or(self.netmask)),
                    network(IP2, member.u8(CIDR2)),
                ],
                port: member.be16(PORT),
                proto: member.u8(PROTO),
                nomatch: member.be32(FLAGS).unwrap_or(0) & FLAG_NOMATCH != 0,
            });
        }
    }

    pub fn finish(mut self) -> Ipset {
        // The kernel lists in hash order, which changes when it resizes.
        self.set.members.sort_unstable();
        self.set
    }
}

/// The dimensions of a type such as `hash:ip,port,net`.
fn dimensions(kind: &str) -> Option<Vec<Dimension>> {
    let dimension = |name| match name {
        "ip" | "net" => Some(Dimension::Address),
        "port" => Some(Dimension::Port),
        _ => None,
    };
    kind.split_once(':')?.1.split(',').map(dimension).collect()
}
