//! Ordinary traffic. A failure is the `io::Error` that an application would get.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use super::dns;
use crate::lab::Host;

#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub(super) host: &'a Host,
    patience: Duration,
    port: u16,
}

impl<'a> Client<'a> {
    pub fn new(host: &'a Host, patience: Duration) -> Self {
        Self { host, patience, port: 0 }
    }

    /// Sends from a fixed port.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    pub fn connect(self, to: &str) -> Result<Connection> {
        let socket = self.bound(Type::STREAM)?;
        let to = self.host.family.socket_address(to)?.into();
        self.host.enter(|| Ok(socket.connect_timeout(&to, self.patience)?))?;
        socket.set_linger(Some(Duration::ZERO))?;
        Ok(Connection(socket.into()))
    }

    /// A whole short connection.
    pub fn fetch(self, to: &str) -> Result<()> {
        self.transfer(to, 100)
    }

    pub fn transfer(self, to: &str, bytes: usize) -> Result<()> {
        let mut connection = self.connect(to)?;
        connection.exchange(bytes)?;
        connection.close()
    }

    pub fn datagrams(self, to: &str) -> Result<UdpSocket> {
        let socket = self.bound(Type::DGRAM)?;
        let to = self.host.family.socket_address(to)?.into();
        self.host.enter(|| Ok(socket.connect(&to)?))?;
        Ok(socket.into())
    }

    /// One datagram to an echo service, and back.
    pub fn echo(self, to: &str, bytes: usize) -> Result<()> {
        echo_on(&self.datagrams(to)?, bytes)
    }

    /// Sends `queries` DNS queries at once from one socket, and expects an answer to each.
    pub fn resolve(self, to: &str, queries: u16) -> Result<()> {
        let socket = self.datagrams(to)?;
        for id in 0..queries {
            socket.send(&dns::query(0x5100 + id))?;
        }
        for _ in 0..queries {
            receive(&socket, &mut [0; 512])?;
        }
        Ok(())
    }

    /// Asks all the questions at once from one socket, as a resolver library does, and returns the
    /// response codes. It asks again over TCP for an answer that comes truncated.
    pub fn look_up(self, to: &str, questions: &[(&str, u16)]) -> Result<Vec<u8>> {
        let socket = self.datagrams(to)?;
        let queries: Vec<_> = (0x5200..)
            .zip(questions)
            .map(|(id, (name, kind))| dns::query_for(id, name, *kind))
            .collect();
        for query in &queries {
            socket.send(query)?;
        }
        let mut codes = Vec::new();
        for query in &queries {
            let mut answer = [0; 512];
            receive(&socket, &mut answer)?;
            codes.push(if dns::is_truncated(&answer) {
                self.ask_over_tcp(to, query)?
            } else {
                dns::code(&answer)
            });
        }
        Ok(codes)
    }

    /// Fails with `InvalidData` unless the lab's one name resolves.
    pub fn resolve_well(self, to: &str) -> Result<()> {
        expect_success(self.look_up(to, &[(dns::QUESTION, dns::A)])?[0])
    }

    /// One query from a socket that is not connected. Fails with `InvalidData` if another address answers.
    pub fn resolve_unconnected(self, to: &str) -> Result<()> {
        let (socket, to) =
            (UdpSocket::from(self.bound(Type::DGRAM)?), self.host.family.socket_address(to)?);
        self.host.enter(|| Ok(socket.send_to(&dns::query(0x5400), to)?))?;
        let (_, from) = socket.recv_from(&mut [0; 512])?;
        if from == to { Ok(()) } else { Err(io::Error::from(ErrorKind::InvalidData).into()) }
    }

    pub fn resolve_over_tcp(self, to: &str) -> Result<()> {
        expect_success(self.ask_over_tcp(to, &dns::query(0x5300))?)
    }

    fn ask_over_tcp(self, to: &str, query: &[u8]) -> Result<u8> {
        let mut connection = self.connect(to)?;
        dns::write_message(&mut connection.0, query)?;
        let answer = dns::read_message(&mut connection.0)?;
        connection.close()?;
        Ok(dns::code(&answer))
    }

    /// Like [`Self::echo`], and then fails with `AlreadyExists` if a second copy comes.
    pub fn echo_once(self, to: &str) -> Result<()> {
        let socket = self.datagrams(to)?;
        echo_on(&socket, 20)?;
        // The server answers in order, so any copy of the first comes before this one's answer.
        socket.send(&[0; 30])?;
        match receive(&socket, &mut [0; 64])? {
            30 => Ok(()),
            _ => {
                // Take the rest too, lest it find the port closed.
                while receive(&socket, &mut [0; 64])? != 30 {}
                receive(&socket, &mut [0; 64])?;
                Err(io::Error::from(ErrorKind::AlreadyExists).into())
            }
        }
    }

    pub fn ping(self, to: &str) -> Result<()> {
        self.long_ping(to, 0)
    }

    pub fn long_ping(self, to: &str, payload: usize) -> Result<()> {
        let family = self.host.family;
        self.host.enter(|| Ok(fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0")?))?;
        let socket =
            self.socket(Type::DGRAM, Some(family.pick(Protocol::ICMPV4, Protocol::ICMPV6)))?;
        socket.connect(&SocketAddr::new(family.address(to)?, 0).into())?;
        socket
            .send(&[&[family.pick(8, 128), 0, 0, 0, 0, 0, 0, 1], &vec![0; payload][..]].concat())?;
        receive(&socket, &mut [0; 64])?;
        Ok(())
    }

    /// As `ping` does where it may not have a ping socket.
    pub fn raw_ping(self, to: &str) -> Result<()> {
        let family = self.host.family;
        let socket =
            self.socket(Type::RAW, Some(family.pick(Protocol::ICMPV4, Protocol::ICMPV6)))?;
        socket.connect(&SocketAddr::new(family.address(to)?, 0).into())?;
        // The kernel fills in only ICMPv6's checksum, and gives only an IPv4 socket the IP header.
        socket.send(&[family.pick(8, 128), 0, 0xf7, 0xfd, 0, 1, 0, 1])?;
        let (mut message, (type_at, reply)) = ([0xff; 64], family.pick((20, 0), (0, 129)));
        while message[type_at] != reply {
            receive(&socket, &mut message)?;
        }
        Ok(())
    }

    pub(super) fn socket(self, kind: Type, protocol: Option<Protocol>) -> Result<Socket> {
        let domain = self.host.family.pick(Domain::IPV4, Domain::IPV6);
        let socket = self.host.enter(|| Ok(Socket::new(domain, kind, protocol)?))?;
        socket.set_read_timeout(Some(self.patience))?;
        socket.set_write_timeout(Some(self.patience))?;
        Ok(socket)
    }

    fn bound(self, kind: Type) -> Result<Socket> {
        let socket = self.socket(kind, None)?;
        if self.port != 0 {
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::new(self.host.family.address("{any}")?, self.port).into())?;
        }
        Ok(socket)
    }
}

fn expect_success(code: u8) -> Result<()> {
    if code == dns::NOERROR { Ok(()) } else { Err(io::Error::from(ErrorKind::InvalidData).into()) }
}

/// A read with a time limit is not restarted when another test's child process ends.
pub(super) fn receive(socket: &impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match (&*SockRef::from(socket)).read(buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

pub(super) fn echo_on(socket: &UdpSocket, bytes: usize) -> Result<()> {
    socket.send(&vec![b'u'; bytes])?;
    let echoed = receive(socket, &mut vec![0; bytes + 1])?;
    ensure!(echoed == bytes, "sent {bytes} bytes and got {echoed} back");
    Ok(())
}

/// A TCP connection to an echo service. Dropping it resets it, so that nothing outlives a poke.
pub struct Connection(TcpStream);

impl Connection {
    pub fn exchange(&mut self, bytes: usize) -> Result<()> {
        self.send(bytes)?;
        self.receive(bytes)
    }

    /// Waits for the echo of what [`Self::send`] sent.
    pub fn receive(&mut self, bytes: usize) -> Result<()> {
        let mut echoed = vec![0; bytes];
        self.0.read_exact(&mut echoed)?;
        ensure!(echoed == vec![b't'; bytes], "the echo differs from what was sent");
        Ok(())
    }

    /// Sends these bytes, and returns the first that come back. They are none if the server closes.
    pub fn ask(&mut self, request: &[u8]) -> Result<Vec<u8>> {
        self.0.write_all(request)?;
        let mut answer = vec![0; 4096];
        let length = receive(&self.0, &mut answer)?;
        answer.truncate(length);
        Ok(answer)
    }

    /// Sends without waiting for anything back.
    pub fn send(&mut self, bytes: usize) -> Result<()> {
        Ok(self.0.write_all(&vec![b't'; bytes])?)
    }

    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        Ok(self.0.set_read_timeout(Some(patience))?)
    }

    /// Ends it in good order, with a FIN each way.
    pub fn close(mut self) -> Result<()> {
        self.0.shutdown(Shutdown::Write)?;
        self.0.read_to_end(&mut Vec::new())?;
        Ok(SockRef::from(&self.0).set_linger(None)?)
    }
}
