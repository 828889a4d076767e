//! What every backend runs: TCP echo on 8443, UDP echo on 7007, a UDP sink on 5514, and DNS.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;

use anyhow::Result;
use socket2::{SockRef, Socket};

use super::{client, dns};
use crate::lab::{DEADLINE, Host};

type Responder = fn(&[u8]) -> Option<Vec<u8>>;

const DATAGRAM_SERVICES: [(u16, Responder); 3] =
    [(7007, |request| Some(request.to_vec())), (5514, |_| None), (53, dns::response)];

/// Serves until dropped.
pub struct Server {
    sockets: Vec<Socket>,
}

impl Server {
    pub fn start(host: &Host) -> Result<Self> {
        let any = host.family.address("{any}")?;
        host.enter(|| {
            let listener = TcpListener::bind((any, 8443))?;
            let mut server = Self { sockets: vec![SockRef::from(&listener).try_clone()?] };
            thread::spawn(move || {
                while let Ok((stream, _)) = listener.accept() {
                    thread::spawn(move || echo(stream));
                }
            });
            for (port, responder) in DATAGRAM_SERVICES {
                let socket = UdpSocket::bind((any, port))?;
                server.sockets.push(SockRef::from(&socket).try_clone()?);
                thread::spawn(move || respond(&socket, responder));
            }
            Ok(server)
        })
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

fn echo(mut stream: TcpStream) -> io::Result<()> {
    stream.set_read_timeout(Some(DEADLINE * 3))?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        match client::receive(&stream, &mut buffer)? {
            0 => return Ok(()),
            length => stream.write_all(&buffer[..length])?,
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
