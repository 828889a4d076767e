//! Transparent proxies, which take calls for another's address on an `IP_TRANSPARENT` socket.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::{Server, client};
use crate::lab::{DEADLINE, Host};

/// Where a proxy calls the real server from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upstream {
    /// The client's own address and port, so that both connections have one tuple.
    AsClient,
    AsNode,
}

impl Server {
    /// Asks the server each query again, under a new id.
    pub fn dns_proxy(host: &Host, server: &str, upstream: Upstream) -> Result<Self> {
        let server = host.family.socket_address(server)?;
        host.enter(|| {
            let socket = transparent(Type::DGRAM, server)?;
            let listener = UdpSocket::from(socket.try_clone()?);
            thread::spawn(move || relay_queries(&listener, server, upstream));
            Ok(Self { sockets: vec![socket] })
        })
    }

    pub fn tcp_proxy(host: &Host, server: &str, upstream: Upstream) -> Result<Self> {
        let server = host.family.socket_address(server)?;
        host.enter(|| {
            let socket = transparent(Type::STREAM, server)?;
            socket.listen(16)?;
            let listener = TcpListener::from(socket.try_clone()?);
            thread::spawn(move || {
                while let Ok((stream, client)) = listener.accept() {
                    thread::spawn(move || {
                        relay_stream(&stream, &call(Type::STREAM, client, server, upstream)?.into())
                    });
                }
            });
            Ok(Self { sockets: vec![socket] })
        })
    }
}

fn transparent(kind: Type, at: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(at), kind, None)?;
    match at {
        SocketAddr::V4(_) => socket.set_ip_transparent_v4(true)?,
        SocketAddr::V6(_) => socket.set_ip_transparent_v6(true)?,
    }
    socket.set_reuse_address(true)?;
    socket.bind(&at.into())?;
    Ok(socket)
}

fn call(
    kind: Type,
    client: SocketAddr,
    server: SocketAddr,
    upstream: Upstream,
) -> io::Result<Socket> {
    let socket = match upstream {
        Upstream::AsClient => transparent(kind, client)?,
        Upstream::AsNode => Socket::new(Domain::for_address(server), kind, None)?,
    };
    socket.set_read_timeout(Some(DEADLINE))?;
    socket.connect(&server.into())?;
    Ok(socket)
}

fn relay_queries(listener: &UdpSocket, server: SocketAddr, upstream: Upstream) -> io::Result<()> {
    let flip_id = |message: &mut [u8]| message[0] ^= 0xff;
    let mut message = [0; 512];
    // A socket that was shut down yields an empty datagram from nobody, so peek first.
    while listener.peek(&mut message)? > 0 {
        let (length, client) = listener.recv_from(&mut message)?;
        let socket = call(Type::DGRAM, client, server, upstream)?;
        flip_id(&mut message);
        socket.send(&message[..length])?;
        let length = client::receive(&socket, &mut message)?;
        flip_id(&mut message);
        listener.send_to(&message[..length], client)?;
    }
    Ok(())
}

fn relay_stream(client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        io::copy(&mut from, &mut to)?;
        to.shutdown(Shutdown::Write)
    };
    thread::scope(|scope| {
        scope.spawn(|| copy(client, server));
        copy(server, client)
    })
}
