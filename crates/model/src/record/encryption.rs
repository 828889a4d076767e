//! WireGuard and IPsec. No record has a place for a key, whether private, shared or public.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    net::{IfIndex, Tuple},
    packet::{Tunnel, TunnelKind},
    time::Time,
};

/// The ESP packet that a packet was taken out of, or has been put into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Esp {
    pub outer: Tuple,
    pub spi: u32,
}

impl Esp {
    pub fn tunnel(self) -> Tunnel {
        Tunnel { outer: self.outer, kind: TunnelKind::Ipsec { spi: self.spi }, overhead: 0 }
    }
}

/// What a WireGuard device does with the packets to and from one address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WireGuardRoute {
    pub link: IfIndex,
    pub address: IpAddr,
    /// The device's listening port.
    pub port: u16,
    /// The peer whose allowed IPs have the address.
    pub peer: Option<WireGuardPeer>,
    /// If there is no such peer, the first few of the other peers' allowed IPs.
    pub others_allow: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WireGuardPeer {
    pub endpoint: Option<SocketAddr>,
    pub last_handshake: Option<Time>,
}

/// Why IPsec dropped a packet, inferred from the node's xfrm policies and states.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IpsecFault {
    /// The policy asks for a state that is not there. `is_negotiating` says that a key daemon has been asked
    /// for it.
    NoState {
        policy: IpsecPolicy,
        is_negotiating: bool,
    },
    Blocked(IpsecPolicy),
    /// It came in the clear, and the policy asks for ESP.
    Unencrypted(IpsecPolicy),
    /// It was decrypted, and no policy takes such a packet from that state.
    NoPolicy {
        peer: IpAddr,
    },
    /// An ESP packet came for a state that is not there. `known` are the states from the same peer.
    UnknownSpi {
        spi: u32,
        known: Vec<u32>,
    },
    /// Its state is there, and has counted failures of the integrity check.
    WrongKey {
        spi: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpsecPolicy {
    pub from: IpNet,
    pub to: IpNet,
    pub template: Option<IpsecTemplate>,
}

/// The state that a policy asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpsecTemplate {
    pub src: IpAddr,
    pub dst: IpAddr,
    pub reqid: u32,
}

/// Much as `ip xfrm policy` prints one.
impl fmt::Display for IpsecPolicy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "src {} dst {}", self.from, self.to)?;
        let Some(IpsecTemplate { src, dst, reqid }) = self.template else { return Ok(()) };
        write!(out, " tmpl src {src} dst {dst} reqid {reqid}")
    }
}
