//! Sockets and their counters, from `/proc/net`.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::IpAddr,
};

use tracer_model::net::{Endpoint, Proto};

use super::socket::{MAX_SOCKETS, Socket, SocketState};
use crate::netlink::ip_of_length;

pub(super) fn read(with_connections: bool) -> Vec<Socket> {
    let mut sockets = Vec::new();
    for (name, proto) in
        [("tcp", Proto::TCP), ("tcp6", Proto::TCP), ("udp", Proto::UDP), ("udp6", Proto::UDP)]
    {
        // A kernel without IPv6 lacks its files.
        let Ok(file) = File::open(format!("/proc/thread-self/net/{name}")) else { continue };
        let lines = BufReader::new(file).lines().map_while(Result::ok).take(MAX_SOCKETS);
        // `/proc/net/tcp` lists the listeners first, so the read can stop at the first connection.
        let is_wanted =
            |socket: &Socket| with_connections || socket.state == SocketState::Listening;
        sockets.extend(lines.filter_map(|line| parse(proto, &line)).take_while(is_wanted));
    }
    sockets
}

fn parse(proto: Proto, line: &str) -> Option<Socket> {
    let [_, local, remote, state, queues, _, _, _, _, inode, ..] =
        line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let end = |text: &str| {
        let (address, port) = text.split_once(':')?;
        Some(Endpoint::new(parse_address(address)?, u16::from_str_radix(port, 16).ok()?, proto))
    };
    Some(Socket {
        at: end(local)?,
        peer: end(remote)?,
        state: SocketState::of(proto, u8::from_str_radix(state, 16).ok()?)?,
        inode: inode.parse().ok()?,
        queued: u32::from_str_radix(queues.split_once(':')?.1, 16).ok()?,
        limit: None,
        ipv6_only: None,
        is_on_one_link: false,
    })
}

/// The kernel prints each four bytes of an address as a number in its own byte order.
fn parse_address(text: &str) -> Option<IpAddr> {
    let mut bytes = Vec::new();
    for start in (0..text.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(text.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    Some(ip_of_length(&bytes)?.to_canonical())
}

/// One of TCP's counters in `netstat`, which has a line of names and then a line of values.
pub(super) fn counter(netstat: &str, name: &str) -> Option<u64> {
    let mut lines = netstat.lines().filter(|line| line.starts_with("TcpExt:"));
    let place = lines.next()?.split(' ').position(|word| word == name)?;
    lines.next()?.split(' ').nth(place)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_listener_in_each_family() {
        for (local, wanted) in [
            ("0100007F:1F90", "127.0.0.1:8080"),
            ("B80D0120000000000000000001000000:0035", "[2001:db8::1]:53"),
            ("0000000000000000FFFF0000010200C0:0050", "192.0.2.1:80"),
        ] {
            let line = format!(
                "   0: {local} 00000000:0000 0A 00000000:00000005 00:00000000 00000000     0        0 4711 1"
            );
            let socket = parse(Proto::TCP, &line).unwrap();
            assert_eq!(
                (&*socket.at.to_string(), socket.state, socket.queued, socket.inode),
                (wanted, SocketState::Listening, 5, 4711)
            );
        }
    }
}
