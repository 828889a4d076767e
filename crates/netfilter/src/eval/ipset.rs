//! Membership of an ipset.

use ipnet::IpNet;

use super::Truth;
use crate::PacketInfo;
use crate::model::{Dimension, Ipset, IpsetMember, PacketEnd, proto};

pub(super) fn contains(set: &Ipset, sides: &[PacketEnd], packet: &PacketInfo) -> Truth {
    let Some(dimensions) = &set.dimensions else { return Truth::Maybe };
    if sides.len() < dimensions.len() {
        return Truth::No;
    }
    let ends = dimensions.iter().zip(sides);
    let fits = |member: &&IpsetMember| {
        let mut networks = member.networks.iter().flatten();
        ends.clone().all(|(dimension, side)| {
            let end = if *side == PacketEnd::Source { packet.src } else { packet.dst };
            match dimension {
                Dimension::Address => networks.next().is_some_and(|&(address, prefix)| {
                    IpNet::new(address, prefix).is_ok_and(|network| network.contains(&end.ip()))
                }),
                Dimension::Port => {
                    // bitmap:port has no protocol, and takes TCP and UDP.
                    let tcp_or_udp = matches!(packet.proto, proto::TCP | proto::UDP);
                    member.proto.map_or(tcp_or_udp, |proto| proto == packet.proto)
                        && (member.port == Some(end.port()) || !proto::has_ports(packet.proto))
                }
            }
        })
    };
    let prefixes = |member: &&IpsetMember| member.networks.map(|n| n.map(|(_, prefix)| prefix));
    match set.members.iter().filter(fits).max_by_key(prefixes) {
        // For ICMP, the port is a type and a code, and the code is not known.
        Some(IpsetMember { port: Some(_), .. }) if !proto::has_ports(packet.proto) => Truth::Maybe,
        Some(member) => (!member.nomatch).into(),
        None => Truth::No,
    }
}
