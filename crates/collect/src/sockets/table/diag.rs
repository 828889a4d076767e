//! Sockets, from sock_diag.

use std::io;

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use tracer_model::net::{Endpoint, Proto};

use super::socket::{MAX_SOCKETS, Socket, SocketState};
use crate::netlink::Netlink;

pub(super) fn read(with_connections: bool) -> io::Result<Vec<Socket>> {
    let mut netlink = Netlink::for_protocol(NETLINK_SOCK_DIAG)?;
    let mut tcp_states = StateFlags::LISTEN;
    if with_connections {
        tcp_states |= StateFlags::SYN_RECV | StateFlags::ESTABLISHED | StateFlags::CLOSE_WAIT;
    }
    let mut sockets = Vec::new();
    for (proto, states) in [(Proto::TCP, tcp_states), (Proto::UDP, StateFlags::CLOSE)] {
        for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
            let extensions = ExtensionFlags::SKMEMINFO;
            let (protocol, states) = (proto.0, StateFlags::from_bits_retain(states.bits()));
            let request = InetRequest { family, protocol, extensions, states, socket_id };
            netlink.ask(SockDiagMessage::InetRequest(request), NLM_F_DUMP, |reply| {
                if let SockDiagMessage::InetResponse(response) = reply
                    && let Some(socket) = socket(proto, &response)
                    && (socket.state == SocketState::Listening || sockets.len() < MAX_SOCKETS)
                {
                    sockets.push(socket);
                }
            })?;
        }
    }
    Ok(sockets)
}

fn socket(proto: Proto, response: &InetResponse) -> Option<Socket> {
    let (header, id) = (&response.header, &response.header.socket_id);
    let mut socket = Socket {
        at: Endpoint::new(id.source_address.to_canonical(), id.source_port, proto),
        peer: Endpoint::new(id.destination_address.to_canonical(), id.destination_port, proto),
        state: SocketState::of(proto, header.state)?,
        inode: header.inode,
        queued: header.recv_queue,
        // For a TCP listener, `idiag_wqueue` holds the backlog that it passed to `listen()`.
        limit: Some(header.send_queue),
        ipv6_only: None,
        is_on_one_link: id.interface_id != 0,
    };
    for attribute in &response.nlas {
        match attribute {
            Nla::SkV6Only(only) => socket.ipv6_only = Some(*only),
            Nla::MemInfo(memory) if proto == Proto::UDP => {
                socket.limit = Some(memory.receive_queue_max)
            }
            _ => {}
        }
    }
    Some(socket)
}
