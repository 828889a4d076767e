//! Heavy traffic from the client through the shop's address to `{api}`, in an IPv4 lab.
//!
//! One thread plays both ends, and a veth delivers on the sender's processor. So a rate is the inverse
//! of what one packet or connection costs the kernel, with any probe that sees it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use anyhow::{Result, ensure};
use etherparse::PacketBuilder;
use nix::libc;
use socket2::{Protocol, SockRef, Type};

use crate::lab::{DEADLINE, Lab, Role};

/// The shop's port for this traffic, and the backend's.
const SERVICE: &str = "{shop}:9";
const PORT: u16 = 9009;
const FIRST_NEIGHBOUR: u8 = 128;
const BATCH: usize = 32;
const DATAGRAM_BYTES: usize = 64;

pub struct Load<'a> {
    lab: &'a Lab,
    listener: TcpListener,
    sink: UdpSocket,
    /// One for each flow of datagrams.
    sources: Vec<UdpSocket>,
}

/// Calls `step` for `time`, and returns how much it did a second.
pub fn rate(time: Duration, mut step: impl FnMut() -> Result<usize>) -> Result<f64> {
    let (start, mut done) = (Instant::now(), 0);
    while start.elapsed() < time {
        done += step()?;
    }
    ensure!(done > 0, "no traffic got through");
    Ok(done as f64 / start.elapsed().as_secs_f64())
}

/// Calls `step` with each batch of `count` when it is due, and returns the rate that was kept up.
fn pace(
    count: usize,
    per_second: f64,
    mut step: impl FnMut(Range<usize>) -> Result<()>,
) -> Result<f64> {
    let start = Instant::now();
    for first in (0..count).step_by(BATCH) {
        let due = Duration::from_secs_f64(first as f64 / per_second);
        thread::sleep(due.saturating_sub(start.elapsed()));
        step(first..count.min(first + BATCH))?;
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

/// Sends or receives up to `count` small datagrams in one system call, without waiting.
fn batch(socket: &UdpSocket, count: usize, sends: bool) -> io::Result<usize> {
    let mut data = [0u8; DATAGRAM_BYTES];
    let mut part = libc::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: data.len() };
    // SAFETY: zero is a value for the header, which is plain integers and pointers.
    let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
    (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (&raw mut part, 1);
    let mut headers = [header; BATCH];
    let (fd, all, count) = (socket.as_raw_fd(), headers.as_mut_ptr(), count.min(BATCH) as _);
    // SAFETY: there are at least `count` headers, and what they point at outlives the call.
    let done = unsafe {
        match sends {
            true => libc::sendmmsg(fd, all, count, 0),
            false => libc::recvmmsg(fd, all, count, libc::MSG_DONTWAIT as _, ptr::null_mut()),
        }
    };
    or_none(usize::try_from(done).map_err(|_| io::Error::last_os_error()))
}

fn or_none(outcome: io::Result<usize>) -> io::Result<usize> {
    outcome.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

impl<'a> Load<'a> {
    /// iptables translates.
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let rule = |proto| {
            format!("-I KUBE-SERVICES -d {{shop}} -p {proto} --dport 9 -j DNAT --to {{api}}:{PORT}")
        };
        lab.iptables("nat", &["tcp", "udp"].map(rule).join("\n"))?;
        Self::open(lab)
    }

    pub fn through_switch(lab: &'a Lab) -> Result<Self> {
        lab.add_switch_service(9, &format!("{{api}}:{PORT}"))?;
        Self::open(lab)
    }

    pub fn through_programs(lab: &'a Lab) -> Result<Self> {
        let backend = SocketAddr::new(lab.family.address("{api}")?, PORT);
        lab.dataplane().add_service(lab.family.socket_address(SERVICE)?, backend)?;
        Self::open(lab)
    }

    fn open(lab: &'a Lab) -> Result<Self> {
        let here = (Ipv4Addr::UNSPECIFIED, PORT);
        let (listener, sink) =
            lab.host(Role::Api).enter(|| Ok((TcpListener::bind(here)?, UdpSocket::bind(here)?)))?;
        sink.set_read_timeout(Some(DEADLINE))?;
        let mut load = Self { lab, listener, sink, sources: Vec::new() };
        load.spread(1)?;
        Ok(load)
    }

    /// Has [`Self::packet_rate`] take turns among this many flows.
    pub fn spread(&mut self, flows: usize) -> Result<()> {
        while self.sources.len() < flows {
            // One answer makes it an established flow to conntrack.
            let source = self.lab.patient_client().datagrams(SERVICE)?;
            source.send(b"?")?;
            super::client::receive(&self.sink, &mut [0])?;
            self.sink.send_to(b"!", source.local_addr()?)?;
            super::client::receive(&source, &mut [0])?;
            self.sources.push(source);
        }
        Ok(())
    }

    /// Small datagrams that arrive in a second.
    pub fn packet_rate(&self, time: Duration) -> Result<f64> {
        let mut turn = 0;
        rate(time, || {
            turn = (turn + 1) % self.sources.len();
            batch(&self.sources[turn], BATCH, true)?;
            Ok(self.drain()?)
        })
    }

    /// Sends `count` of those datagrams, at no more than this rate. Returns the rate that it kept up.
    pub fn packets(&self, count: usize, per_second: f64) -> Result<f64> {
        pace(count, per_second, |these| {
            ensure!(
                batch(&self.sources[0], these.len(), true)? == these.len(),
                "a send fell short"
            );
            // A busy kernel may put delivery off, and what is sent meanwhile would overflow the sink.
            for _ in self.drain()?..these.len() {
                super::client::receive(&self.sink, &mut [0])?;
            }
            Ok(())
        })
    }

    /// TCP connections a second, each a handshake and a reset.
    pub fn connection_rate(&self, time: Duration) -> Result<f64> {
        let (service, listener) = (self.lab.family.socket_address(SERVICE)?, &self.listener);
        self.lab.host(Role::Client).enter(|| {
            rate(time, || {
                let client = TcpStream::connect_timeout(&service, DEADLINE)?;
                let _server = listener.accept()?;
                SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
                drop(client);
                Ok(1)
            })
        })
    }

    /// Bytes a second over one TCP connection.
    pub fn throughput(&self, time: Duration) -> Result<f64> {
        let service = self.lab.family.socket_address(SERVICE)?;
        let connect = || Ok(TcpStream::connect_timeout(&service, DEADLINE)?);
        let client = self.lab.host(Role::Client).enter(connect)?;
        let (server, _) = self.listener.accept()?;
        [&client, &server].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
        SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
        let mut buffer = vec![0; 256 << 10];
        let bytes = rate(time, || {
            or_none((&client).write(&buffer))?;
            Ok(or_none((&server).read(&mut buffer))?)
        });
        drop(client);
        bytes
    }

    /// Where the first 60,000 of [`Self::flows`] come from, each from a port of its own from 1024 on.
    pub fn first_neighbour(&self) -> Result<Ipv4Addr> {
        let [a, b, c, _] = self.address("{client}")?.octets();
        Ok(Ipv4Addr::new(a, b, c, FIRST_NEIGHBOUR))
    }

    /// One datagram each of `count` flows, from made-up neighbours of the client.
    pub fn flows(&self, count: usize, per_second: f64) -> Result<f64> {
        const PORTS: usize = 60_000;
        const SOURCE_ADDRESS_END: usize = 15;
        // Conntrack's hash table is the whole machine's, so keep few of these entries in it.
        self.lab.node().sysctl("netfilter/nf_conntrack_udp_timeout=1")?;
        ensure!(count <= 100 * PORTS, "the subnet has no addresses for so many flows");
        let (from, to) = (self.address("{client}")?, self.address("{shop}")?);
        let mut packet = Vec::new();
        PacketBuilder::ipv4(from.octets(), to.octets(), 64)
            .udp(0, 9)
            .write(&mut packet, b"flow")?;
        // The kernel fills in the IP checksum, and UDP may do without its own.
        packet[26..28].fill(0);
        self.send_raw(count, per_second, |index| {
            packet[SOURCE_ADDRESS_END] = FIRST_NEIGHBOUR + (index / PORTS) as u8;
            packet[20..22].copy_from_slice(&(1024 + (index % PORTS) as u16).to_be_bytes());
            Ok(packet.clone())
        })
    }

    /// One DNS query each of `count` flows, from the client and its made-up neighbours to the resolver.
    pub fn queries(&self, count: usize, per_second: f64) -> Result<f64> {
        const PORTS: usize = 50_000;
        self.lab.node().sysctl("netfilter/nf_conntrack_udp_timeout=1")?;
        let (from, to) = (self.address("{client}")?, self.address("{resolver}")?);
        self.send_raw(count, per_second, |index| {
            let (mut from, mut packet) = (from.octets(), Vec::new());
            from[3] += (index / PORTS) as u8;
            PacketBuilder::ipv4(from, to.octets(), 64)
                .udp(1024 + (index % PORTS) as u16, 53)
                .write(&mut packet, &super::dns::query(index as u16))?;
            Ok(packet)
        })
    }

    /// The client sends a SYN from each of these ports, with `source` as its address.
    pub fn syn_flood(&self, source: &str, ports: Range<u16>) -> Result<()> {
        let (from, to) = (self.address(source)?, self.address("{shop}")?);
        let syn = |index| {
            let mut packet = Vec::new();
            let ip = PacketBuilder::ipv4(from.octets(), to.octets(), 64);
            ip.tcp(ports.start + index as u16, 9, 1000, 4096).syn().write(&mut packet, &[])?;
            Ok(packet)
        };
        self.send_raw(ports.len(), f64::INFINITY, syn).map(drop)
    }

    fn send_raw(
        &self,
        count: usize,
        per_second: f64,
        mut packet: impl FnMut(usize) -> Result<Vec<u8>>,
    ) -> Result<f64> {
        let socket =
            self.lab.client().socket(Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
        let to = SocketAddr::from((self.address("{shop}")?, 0)).into();
        pace(count, per_second, |these| {
            for index in these {
                socket.send_to(&packet(index)?, &to)?;
            }
            Ok(self.drain().map(drop)?)
        })
    }

    fn drain(&self) -> io::Result<usize> {
        batch(&self.sink, BATCH, false)
    }

    fn address(&self, name: &str) -> Result<Ipv4Addr> {
        Ok(self.lab.family.expand(name).parse()?)
    }
}
