//! Servers. Every backend runs TCP echo on 8443, UDP echo on 7007, a UDP sink on 5514, and DNS.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use socket2::{Domain, SockRef, Socket, Type};

use super::{client, dns};
use crate::lab::{DEADLINE, Host};

type Handler = fn(TcpStream) -> io::Result<()>;
type Responder = fn(&[u8]) -> Option<Vec<u8>>;

const DATAGRAM_SERVICES: [(u16, Responder); 3] =
    [(7007, |request| Some(request.to_vec())), (5514, |_| None), (53, dns::response)];

/// Serves until dropped.
pub struct Server {
    pub(super) sockets: Vec<Socket>,
}

impl Server {
    pub fn start(host: &Host) -> Result<Self> {
        let mut server = Self::tcp(host, "{any}:8443", Self::echo)?;
        for (port, responder) in DATAGRAM_SERVICES {
            server
                .sockets
                .append(&mut Self::udp(host, &format!("{{any}}:{port}"), responder)?.sockets);
        }
        Ok(server)
    }

    /// Gives each connection to `handler`. An IPv6 address takes no IPv4.
    pub fn tcp(host: &Host, at: &str, handler: Handler) -> Result<Self> {
        let server = Self::stuck(host, at, 128)?;
        let listener = TcpListener::from(server.sockets[0].try_clone()?);
        host.enter(|| {
            thread::spawn(move || {
                while let Ok((stream, _)) = listener.accept() {
                    thread::spawn(move || handler(stream));
                }
            });
            Ok(server)
        })
    }

    /// Listens, and accepts nothing.
    pub fn stuck(host: &Host, at: &str, backlog: i32) -> Result<Self> {
        let at = host.family.socket_address(at)?;
        let socket =
            host.enter(|| Ok(Socket::new(Domain::for_address(at), Type::STREAM, None)?))?;
        if at.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&at.into())?;
        socket.listen(backlog)?;
        Ok(Self { sockets: vec![socket] })
    }

    pub fn udp(host: &Host, at: &str, responder: Responder) -> Result<Self> {
        let at = host.family.socket_address(at)?;
        host.enter(|| {
            let socket = UdpSocket::bind(at)?;
            let server = Self { sockets: vec![SockRef::from(&socket).try_clone()?] };
            thread::spawn(move || respond(&socket, responder));
            Ok(server)
        })
    }

    pub fn echo(stream: TcpStream) -> io::Result<()> {
        echo_after(stream, Duration::ZERO)
    }

    /// Reads a request, and resets the connection.
    pub fn reset(stream: TcpStream) -> io::Result<()> {
        client::receive(&stream, &mut [0; 1024])?;
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))
    }

    /// Reads all that comes and sends nothing, as a collector of logs does.
    pub fn collect(mut stream: TcpStream) -> io::Result<()> {
        io::copy(&mut stream, &mut io::sink()).map(drop)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for socket in &self.sockets {
            // This wakes the socket's thread, even where it reports that nothing is connected.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Takes this long over each answer.
pub fn echo_after(mut stream: TcpStream, delay: Duration) -> io::Result<()> {
    stream.set_read_timeout(Some(DEADLINE * 3))?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        match client::receive(&stream, &mut buffer)? {
            0 => return Ok(()),
            length => {
                thread::sleep(delay);
                stream.write_all(&buffer[..length])?;
            }
        }
    }
}

fn respond(socket: &UdpSocket, responder: Responder) {
    let mut buffer = vec![0; 1 << 16];
    // A socket that was shut down yields an empty datagram from nobody, so peek first.
    while socket.peek(&mut buffer).is_ok_and(|length| length > 0) {
        let Ok((length, sender)) = socket.recv_from(&mut buffer) else { return };
        if let Some(response) = responder(&buffer[..length]) {
            // The client reports a response that cannot be sent as silence.
            let _ = socket.send_to(&response, sender);
        }
    }
}
