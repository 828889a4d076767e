//! A WireGuard device's peers, from generic netlink. The layout is that of `wireguard.h`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use tracer_model::{
    net::IfIndex,
    record::{WireGuardPeer, WireGuardRoute},
    time::Time,
};

use crate::netlink::{Family, attribute, attributes, field};

const GET_DEVICE: u8 = 0;
const DEVICE_IFINDEX: u16 = 1;
const DEVICE_LISTEN_PORT: u16 = 6;
const DEVICE_PEERS: u16 = 8;
const PEER_ENDPOINT: u16 = 4;
const PEER_LAST_HANDSHAKE: u16 = 6;
const PEER_ALLOWED_IPS: u16 = 9;
const ALLOWED_ADDRESS: u16 = 2;
const ALLOWED_LENGTH: u16 = 3;
/// A finding lists no more of the allowed IPs that do not have an address.
const MAX_OTHERS: usize = 16;

#[derive(Default)]
pub(super) struct Device {
    pub port: u16,
    pub peers: Vec<(WireGuardPeer, Vec<IpNet>)>,
}

impl Device {
    pub(super) fn read(link: IfIndex) -> io::Result<Self> {
        let mut device = Self::default();
        let index = (DEVICE_IFINDEX, &link.get().to_ne_bytes()[..]);
        Family::open("wireguard", 1, 0)?.ask(GET_DEVICE, true, Some(index), |reply| {
            if let Some(port) = attribute(reply, DEVICE_LISTEN_PORT).and_then(|port| field(port, 0))
            {
                device.port = u16::from_ne_bytes(port);
            }
            for (_, peer) in attributes(attribute(reply, DEVICE_PEERS).unwrap_or_default()) {
                device.add(peer);
            }
        })?;
        Ok(device)
    }

    /// A peer whose allowed IPs do not fit one message goes on in the next, with nothing else.
    fn add(&mut self, peer: &[u8]) {
        if let Some(handshake) = attribute(peer, PEER_LAST_HANDSHAKE) {
            let endpoint = attribute(peer, PEER_ENDPOINT).and_then(socket_address);
            self.peers
                .push((WireGuardPeer { endpoint, last_handshake: time(handshake) }, Vec::new()));
        }
        if let Some((_, nets)) = self.peers.last_mut() {
            let allowed = attributes(attribute(peer, PEER_ALLOWED_IPS).unwrap_or_default());
            nets.extend(allowed.filter_map(|(_, net)| network(net)));
        }
    }

    pub(super) fn way(&self, link: IfIndex, address: IpAddr) -> WireGuardRoute {
        let all =
            self.peers.iter().flat_map(|(peer, nets)| nets.iter().map(move |net| (*peer, *net)));
        let longest = all
            .clone()
            .filter(|(_, net)| net.contains(&address))
            .max_by_key(|(_, net)| net.prefix_len());
        let others = if longest.is_none() { MAX_OTHERS } else { 0 };
        let others_allow = all.map(|(_, net)| net).take(others).collect();
        WireGuardRoute {
            link,
            address,
            port: self.port,
            peer: longest.map(|(peer, _)| peer),
            others_allow,
        }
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

fn network(bytes: &[u8]) -> Option<IpNet> {
    let address = attribute(bytes, ALLOWED_ADDRESS)?;
    let address =
        field::<16>(address, 0).map(IpAddr::from).or(field::<4>(address, 0).map(IpAddr::from))?;
    IpNet::new(address, *attribute(bytes, ALLOWED_LENGTH)?.first()?).ok()
}
