//! Sockets: the calls that processes make, and what listens.

use std::{fmt, net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{netns::Namespace, program::SocketHook};
use crate::{
    net::{Endpoint, Tuple},
    time::Time,
};

/// The sysctl that gives a namespace's ephemeral ports.
pub const PORT_RANGE: &str = "net.ipv4.ip_local_port_range";
pub const DEFAULT_TTL: &str = "net.ipv4.ip_default_ttl";
/// The most hops that traceroute tries. Ordinary traffic starts with a TTL of 64 or more.
pub const TRACEROUTE_TTL: u8 = 30;

/// The errors for an xfrm policy with `action block`, and for the lack of a route. The numbers are Linux's, since a
/// capture may be read on another system.
pub const EPERM: i32 = 1;
pub const ENETUNREACH: i32 = 101;

/// Both names are untrusted text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    /// The container's name or, where the runtime has not given that, the start of its id.
    pub container: Option<String>,
}

impl fmt::Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.container {
            Some(container) => {
                write!(out, "{} (pid {}, container {container})", self.name, self.pid)
            }
            None => write!(out, "{} (pid {})", self.name, self.pid),
        }
    }
}

/// A process's `connect()`, or its first datagram to an address, as the socket saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub time: Time,
    pub namespace: Namespace,
    pub socket: SocketId,
    /// A source address or port that the kernel has yet to choose is zero.
    pub tuple: Tuple,
    pub process: Option<Process>,
    pub state: CallState,
    /// Given if a BPF program at a socket hook refused the call, or changed its destination to the tuple's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hook: Option<Box<SocketHook>>,
}

/// Tells the sockets that are open at one moment apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SocketId(pub u64);

/// A TCP call is recorded at the `inet_sock_set_state` tracepoint as it begins, and again as it ends if none of
/// its packets was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CallState {
    Begun,
    Established,
    NoRoute,
    NoFreePort,
    Refused,
    /// It timed out, met an ICMP error, or was given up.
    Unanswered,
    /// A socket hook refused it, with this `errno`.
    Denied(i32),
    /// The system call returned this `errno` before there was a packet, as it does for an ip rule or an xfrm policy.
    Failed(i32),
}

impl CallState {
    pub fn has_failed(self) -> bool {
        !matches!(self, Self::Begun | Self::Established)
    }
}

impl Call {
    /// The tuple as the process asked for it, before any socket hook changed it.
    pub fn asked(&self) -> Tuple {
        match &self.hook {
            Some(hook) => Tuple { dst: hook.called.address, dport: hook.called.port, ..self.tuple },
            None => self.tuple,
        }
    }

    /// Whether a packet with this tuple can be the call's first.
    pub fn has_sent(&self, packet: Tuple) -> bool {
        let own = self.tuple;
        own.destination() == packet.destination()
            && (own.src.is_unspecified() || own.src == packet.src)
            && (own.sport == 0 || own.sport == packet.sport)
    }
}

/// The listening sockets of a namespace, when it was last read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sockets {
    pub namespace: Namespace,
    pub listeners: Vec<Listener>,
    /// There were more listeners than are kept, so the lack of one proves nothing.
    pub is_partial: bool,
    /// The namespace's counters `ListenOverflows` and `TCPReqQFullDrop`.
    pub accept_overflows: u64,
    pub syn_overflows: u64,
}

/// The CFS bandwidth controller has held back the cgroup of a process that listens in a namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuThrottling {
    pub namespace: Namespace,
    pub process: Process,
    /// How much `nr_throttled` and `nr_periods` in its `cpu.stat` rose, in the `span` up to `until`.
    pub throttled_periods: u64,
    pub periods: u64,
    pub span: Duration,
    pub until: Time,
}

/// A listening TCP socket, or a UDP socket that takes datagrams from anyone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    pub at: Endpoint,
    /// `IPV6_V6ONLY`, if that is known.
    pub ipv6_only: Option<bool>,
    /// It is bound to an interface, and takes only what comes in by that.
    pub is_on_one_link: bool,
    pub process: Option<Process>,
    /// For TCP, the connections that wait to be accepted. For UDP, the memory that unread datagrams take.
    pub queued: u32,
    /// The most that `queued` may be.
    pub limit: Option<u32>,
    /// For TCP, the handshakes that are under way, and the bytes that its connections have left unread.
    pub half_open: u32,
    pub unread: u64,
    /// The client ports of some connections whose last data came 2 s ago or more, and is still unread.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stalled_ports: Vec<u16>,
}

impl Listener {
    /// Whether it would take a packet for this address.
    pub fn takes(&self, to: Endpoint) -> bool {
        let has_address = match self.at.address {
            own if !own.is_unspecified() => own == to.address,
            IpAddr::V4(_) => to.address.is_ipv4(),
            IpAddr::V6(_) => to.address.is_ipv6() || self.ipv6_only != Some(true),
        };
        has_address && (self.at.proto, self.at.port) == (to.proto, to.port)
    }
}

impl Sockets {
    /// The socket that a packet for this address goes to. Of several that share a port, the fullest.
    pub fn listener(&self, to: Endpoint) -> Option<&Listener> {
        let takers = self.listeners.iter().filter(|listener| listener.takes(to));
        takers.max_by_key(|it| (!it.at.address.is_unspecified(), it.queued))
    }
}
