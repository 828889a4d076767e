//! Links, addresses and neighbours, from rtnetlink's messages.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily,
    address::{AddressAttribute, AddressMessage},
    link::{
        InfoBridge, InfoBridgePort, InfoData, InfoKind, InfoPortData, InfoVxlan, LinkAttribute,
        LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
    },
    neighbour::{self, NeighbourAddress, NeighbourAttribute, NeighbourMessage},
};
use tracer_model::{
    net::{IfIndex, Mac},
    record::{Address, Fact, Link, LinkKind, Neighbour, NeighbourState, TunnelPeer},
};

/// The first attribute that fits a pattern.
macro_rules! attribute {
    ($list:expr, $pattern:pat => $value:expr) => {
        $list
            .iter()
            .find_map(|attribute| if let $pattern = attribute { Some($value) } else { None })
    };
}
pub(super) use attribute;

pub(super) fn link(message: &LinkMessage) -> Option<Link> {
    let all = &message.attributes;
    let info = attribute!(all, LinkAttribute::LinkInfo(info) => &info[..]).unwrap_or_default();
    let port = attribute!(info, LinkInfo::PortData(InfoPortData::BridgePort(port)) => port);
    let layer = message.header.link_layer_type;
    Some(Link {
        index: IfIndex::new(message.header.index)?,
        name: attribute!(all, LinkAttribute::IfName(name) => name.clone())?,
        kind: kind(message, info),
        ethernet: matches!(layer, LinkLayerType::Ether | LinkLayerType::Loopback),
        up: message.header.flags.contains(LinkFlags::Up),
        mtu: attribute!(all, LinkAttribute::Mtu(mtu) => *mtu).unwrap_or(0),
        mac: attribute!(all, LinkAttribute::Address(mac) => Mac::from_slice(mac)).flatten(),
        promiscuous: attribute!(all, LinkAttribute::Promiscuity(1..) => ()).is_some(),
        master: attribute!(all, LinkAttribute::Controller(index) => IfIndex::new(*index)).flatten(),
        hairpin: port.and_then(|port| attribute!(port, InfoBridgePort::HairpinMode(on) => *on)),
    })
}

fn kind(message: &LinkMessage, info: &[LinkInfo]) -> LinkKind {
    let elsewhere = attribute!(message.attributes, LinkAttribute::LinkNetNsId(_) => ()).is_some();
    match (
        attribute!(info, LinkInfo::Kind(kind) => kind),
        attribute!(info, LinkInfo::Data(data) => data),
    ) {
        _ if message.header.flags.contains(LinkFlags::Loopback) => LinkKind::Loopback,
        (_, Some(InfoData::Bridge(all))) => LinkKind::Bridge {
            calls_iptables: all.contains(&InfoBridge::NfCallIpTables(true)),
            calls_ip6tables: all.contains(&InfoBridge::NfCallIp6Tables(true)),
        },
        (_, Some(InfoData::Vxlan(all))) => LinkKind::Vxlan {
            vni: attribute!(all, InfoVxlan::Id(vni) => *vni).unwrap_or(0),
            port: attribute!(all, InfoVxlan::Port(port) => *port).unwrap_or(0),
            local: attribute!(all, InfoVxlan::Local(local) => IpAddr::from(*local))
                .or(attribute!(all, InfoVxlan::Local6(local) => IpAddr::from(*local))),
            remote: attribute!(all, InfoVxlan::Group(remote) => IpAddr::from(*remote))
                .or(attribute!(all, InfoVxlan::Group6(remote) => IpAddr::from(*remote))),
        },
        (Some(InfoKind::Veth | InfoKind::Netkit), _) if elsewhere => LinkKind::Pair,
        (Some(InfoKind::IpIp | InfoKind::Ip6Tnl | InfoKind::SitTun), _) => LinkKind::Ipip,
        (Some(InfoKind::Wireguard | InfoKind::Geneve | InfoKind::Xfrm), _)
        | (Some(InfoKind::GreTun | InfoKind::GreTap | InfoKind::GreTun6 | InfoKind::GreTap6), _) => {
            LinkKind::OpaqueTunnel
        }
        (Some(InfoKind::Dummy | InfoKind::Ifb), _) => LinkKind::Dummy,
        _ => LinkKind::Other,
    }
}

pub(super) fn address(message: &AddressMessage) -> Option<Address> {
    // On a point-to-point link, `Address` is the other end's.
    let own = attribute!(message.attributes, AddressAttribute::Local(own) => *own)
        .or(attribute!(message.attributes, AddressAttribute::Address(own) => *own))?;
    Some(Address {
        link: IfIndex::new(message.header.index)?,
        net: IpNet::new(own, message.header.prefix_len).ok()?,
    })
}

/// A neighbour, or a VXLAN device's forwarding entry.
pub(super) fn neighbour(message: &NeighbourMessage, gone: bool) -> Option<Fact> {
    let link = IfIndex::new(message.header.ifindex)?;
    let address = match attribute!(message.attributes, NeighbourAttribute::Destination(to) => to)? {
        NeighbourAddress::Inet(address) => IpAddr::from(*address),
        NeighbourAddress::Inet6(address) => IpAddr::from(*address),
        NeighbourAddress::Other(bytes) => <[u8; 4]>::try_from(&bytes[..])
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from))
            .ok()?,
        _ => return None,
    };
    let mac = attribute!(message.attributes, NeighbourAttribute::LinkLayerAddress(mac) => Mac::from_slice(mac)).flatten();
    if message.header.family == AddressFamily::Bridge {
        let peer = TunnelPeer { link, mac: mac?, remote: address };
        return Some(if gone { Fact::TunnelPeerGone(peer) } else { Fact::TunnelPeer(peer) });
    }
    let state = match (message.header.state, mac) {
        _ if gone => NeighbourState::Gone,
        (neighbour::NeighbourState::Noarp, _) => return None,
        (neighbour::NeighbourState::Failed, _) => NeighbourState::Failed,
        (_, Some(mac)) => NeighbourState::Resolved(mac),
        (_, None) => NeighbourState::Resolving,
    };
    let is_permanent = !gone && message.header.state == neighbour::NeighbourState::Permanent;
    Some(Fact::Neighbour(Neighbour { link, address, state, is_permanent }))
}
