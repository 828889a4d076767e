//! A WireGuard device's peers, from generic netlink. The layout is that of `linux/wireguard.h`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use netlink_packet_core::NLM_F_DUMP;
use tracer_model::{
    net::IfIndex,
    record::{WireGuardPeer, WireGuardRoute},
    time::Time,
};

use crate::netlink::{Attrs, AttrsBuilder, GenlFamily, field};

const GET_DEVICE: u8 = 0;
const DEVICE_IFINDEX: u16 = 1;
const DEVICE_LISTEN_PORT: u16 = 6;
const DEVICE_PEERS: u16 = 8;
const PEER_ENDPOINT: u16 = 4;
const PEER_LAST_HANDSHAKE: u16 = 6;
const PEER_ALLOWED_IPS: u16 = 9;
const ALLOWED_ADDRESS: u16 = 2;
const ALLOWED_LENGTH: u16 = 3;
/// When no peer allows an address, the finding lists this many of the allowed IPs that there are.
const MAX_OTHERS: usize = 16;

#[derive(Default)]
pub(super) struct WireGuardDevice {
    pub port: u16,
    pub peers: Vec<(WireGuardPeer, Vec<IpNet>)>,
}

impl WireGuardDevice {
    pub(super) fn read(link: IfIndex) -> io::Result<Self> {
        let mut device = Self::default();
        let index = AttrsBuilder::default().bytes(DEVICE_IFINDEX, &link.get().to_ne_bytes());
        GenlFamily::open("wireguard", 1, 0)?.ask(GET_DEVICE, NLM_F_DUMP, &index, |reply| {
            device.port = reply.ne16(DEVICE_LISTEN_PORT).unwrap_or(device.port);
            reply.items(DEVICE_PEERS).for_each(|peer| device.add(peer));
        })?;
        Ok(device)
    }

    /// A peer whose allowed IPs do not fit one message is continued in the next, without its handshake time or
    /// endpoint. So only an entry with a handshake attribute starts a new peer.
    fn add(&mut self, peer: Attrs<'_>) {
        if let Some(handshake) = peer.get(PEER_LAST_HANDSHAKE) {
            let endpoint = peer.get(PEER_ENDPOINT).and_then(socket_address);
            self.peers
                .push((WireGuardPeer { endpoint, last_handshake: time(handshake) }, Vec::new()));
        }
        if let Some((_, nets)) = self.peers.last_mut() {
            nets.extend(peer.items(PEER_ALLOWED_IPS).filter_map(network));
        }
    }

    /// WireGuard picks the peer by the longest prefix among all allowed IPs.
    pub(super) fn route(&self, link: IfIndex, address: IpAddr) -> WireGuardRoute {
        let all =
            self.peers.iter().flat_map(|(peer, nets)| nets.iter().map(move |net| (*peer, *net)));
        let longest = all
            .clone()
            .filter(|(_, net)| net.contains(&address))
            .max_by_key(|(_, net)| net.prefix_len());
        let others = if longest.is_none() { MAX_OTHERS } else { 0 };
        let others_allow = all.map(|(_, net)| net).take(others).collect();
        let peer = longest.map(|(peer, _)| peer);
        WireGuardRoute { link, address, port: self.port, peer, others_allow }
    }
}

/// From a `timespec`, which is zero for never.
fn time(bytes: &[u8]) -> Option<Time> {
    let seconds = u64::from_ne_bytes(field(bytes, 0)?);
    Some(Time(seconds.checked_mul(1_000_000_000)?)).filter(|_| seconds != 0)
}

/// From a `sockaddr_in` or a `sockaddr_in6`.
fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let address = match i32::from(u16::from_ne_bytes(field(bytes, 0)?)) {
        libc::AF_INET => IpAddr::from(field::<4>(bytes, 4)?),
        _ => IpAddr::from(field::<16>(bytes, 8)?),
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(field(bytes, 2)?)))
}

fn network(allowed: Attrs<'_>) -> Option<IpNet> {
    let ipv6 = allowed.array::<16>(ALLOWED_ADDRESS).map(IpAddr::from);
    let address = ipv6.or(allowed.array::<4>(ALLOWED_ADDRESS).map(IpAddr::from))?;
    IpNet::new(address, allowed.u8(ALLOWED_LENGTH)?).ok()
}
