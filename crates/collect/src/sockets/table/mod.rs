//! Reads the sockets of the calling thread's namespace.
//!
//! sock_diag gives the most detail, but a request would load `tcp_diag` and `udp_diag` where they are modules. Unless
//! they are there already, `/proc/net` is read instead. It lacks the queues' limits and `IPV6_V6ONLY`.

mod diag;
mod procfs;
mod socket;

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use rustc_hash::FxHashSet;
use socket::{Socket, SocketState};
use tracer_model::{
    net::{Proto, Tuple},
    record::{Listener, Namespace, Sockets},
};

const MAX_LISTENERS: usize = 256;

pub(super) struct SocketTable {
    pub sockets: Sockets,
    /// The inode of each listener, in the same order.
    pub inodes: Vec<u32>,
}

pub(super) fn are_modules_loaded() -> bool {
    ["tcp_diag", "udp_diag"].iter().all(|name| Path::new("/sys/module").join(name).exists())
}

/// `overdue` has connections that have waited long for an answer, as their clients send them.
pub(super) fn read(
    namespace: Namespace,
    has_diag: bool,
    with_connections: bool,
    overdue: &FxHashSet<Tuple>,
) -> Result<SocketTable> {
    let mut all = match has_diag {
        true => diag::read(with_connections)?,
        false => procfs::read(with_connections),
    };
    // Most of a busy namespace's UDP sockets are clients', on high ports. This order makes those the ones to be cut
    // off.
    all.sort_by_key(|socket| (socket.at.proto, socket.at.port, socket.at.address, socket.inode));
    let (mut listening, connections): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|it| it.state == SocketState::Listening);
    let is_partial = listening.len() > MAX_LISTENERS;
    listening.truncate(MAX_LISTENERS);
    let counters = fs::read_to_string("/proc/thread-self/net/netstat").unwrap_or_default();
    let sockets = Sockets {
        namespace,
        listeners: listening.iter().map(|socket| listener(socket, &connections, overdue)).collect(),
        is_partial,
        accept_overflows: procfs::counter(&counters, "ListenOverflows").unwrap_or(0),
        syn_overflows: procfs::counter(&counters, "TCPReqQFullDrop").unwrap_or(0),
    };
    Ok(SocketTable { sockets, inodes: listening.iter().map(|socket| socket.inode).collect() })
}

/// Every listener, without its process or its connections. It fails if there are more than are kept.
pub(crate) fn listeners(has_diag: bool) -> Result<Vec<Listener>> {
    let has_diag = has_diag || are_modules_loaded();
    let sockets = read(Namespace::Node, has_diag, false, &FxHashSet::default())?.sockets;
    ensure!(!sockets.is_partial, "there are more than {MAX_LISTENERS} listeners");
    Ok(sockets.listeners)
}

/// The TCP connections, each as its client sends it. One whose own port has a listener has been accepted.
pub(super) fn connections(has_diag: bool) -> Result<Vec<Tuple>> {
    let all = if has_diag { diag::read(true)? } else { procfs::read(true) };
    let in_state =
        |state| all.iter().filter(move |it| it.at.proto == Proto::TCP && it.state == state);
    let listening = FxHashSet::from_iter(in_state(SocketState::Listening).map(|it| it.at.port));
    let request = |socket: &Socket| {
        if listening.contains(&socket.at.port) { socket.sends().reversed() } else { socket.sends() }
    };
    Ok(in_state(SocketState::Connected).map(request).collect())
}

fn listener(socket: &Socket, connections: &[Socket], overdue: &FxHashSet<Tuple>) -> Listener {
    let own = |state| {
        let is_own = |it: &&Socket| socket.at.proto == Proto::TCP && it.at.port == socket.at.port;
        connections.iter().filter(is_own).filter(move |it| it.state == state)
    };
    Listener {
        at: socket.at,
        ipv6_only: socket.ipv6_only,
        is_on_one_link: socket.is_on_one_link,
        process: None,
        queued: socket.queued,
        limit: socket.limit,
        half_open: own(SocketState::HalfOpen).count() as u32,
        unread: own(SocketState::Connected).map(|it| u64::from(it.queued)).sum(),
        stalled_ports: own(SocketState::Connected)
            .filter(|it| it.queued > 0 && overdue.contains(&it.sends().reversed()))
            .map(|it| it.peer.port)
            .collect(),
    }
}
