//! Sends each connected socket's request, and waits for the answers.

use std::{
    io::{self, Read},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::sockopt,
};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE};
use socket2::Socket;
use tracer_model::{
    net::Tuple,
    packet::Dns,
    record::{CallResult, OwnCall},
};

use super::{PlannedCall, child::Connecting};

/// Long enough for a trace to be sure of silence, and for ARP's three tries to fail.
const PATIENCE: Duration = Duration::from_secs(4);
/// When a datagram is sent. The kernel sends a SYN again by itself.
const SENDINGS: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(2)];
const POLL_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const ECHO_HEADER: usize = 8;

pub(super) enum Request {
    Handshake,
    Query(Vec<u8>),
    Echo { is_full_size: bool },
}

impl Request {
    /// For the name's A record, or its AAAA record.
    pub(super) fn query(name: &str, ipv6: bool) -> Result<Self> {
        let mut packet = Packet::new_query(random_id()?);
        packet.set_flags(PacketFlag::RECURSION_DESIRED);
        let kind = if ipv6 { TYPE::AAAA } else { TYPE::A };
        let name = Name::new(name).with_context(|| format!("{name:?} cannot be a name in DNS"))?;
        packet.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
        Ok(Self::Query(packet.build_bytes_vec()?))
    }
}

/// A call, with the answer to it if it was a query.
pub(super) type Done = (OwnCall, Option<Dns>);

struct Exchange {
    /// Dropping it ends the call.
    socket: Option<Socket>,
    /// Empty for a handshake.
    datagram: Vec<u8>,
    sendings: usize,
    call: OwnCall,
    answer: Option<Dns>,
}

pub(super) fn run(calls: &[(PlannedCall, Request)], sockets: Vec<Connecting>) -> Result<Vec<Done>> {
    let began = Instant::now();
    let begin = |((call, request), socket): (&(PlannedCall, Request), _)| {
        Exchange::begin(call, request, socket)
    };
    let mut all = calls.iter().zip(sockets).map(begin).collect::<Result<Vec<_>>>()?;
    while began.elapsed() < PATIENCE && all.iter().any(|it| it.socket.is_some()) {
        for exchange in &mut all {
            match exchange.advance(began.elapsed()) {
                Ok(false) => {}
                Ok(true) => exchange.end(CallResult::Answered),
                Err(error) if error.raw_os_error() == Some(libc::EMSGSIZE) && exchange.shrink() => {
                }
                Err(error) => {
                    exchange.end(CallResult::Failed(error.raw_os_error().unwrap_or(libc::EIO)))
                }
            }
        }
        let mut open: Vec<_> = all.iter().filter_map(Exchange::awaited).collect();
        if !open.is_empty() {
            rustix::io::retry_on_intr(|| poll(&mut open, Some(&POLL_EVERY)))?;
        }
    }
    Ok(all.into_iter().map(|it| (it.call, it.answer)).collect())
}

impl Exchange {
    fn begin(
        planned: &PlannedCall,
        request: &Request,
        Connecting { socket, error }: Connecting,
    ) -> Result<Self> {
        let to = planned.to;
        let unspecified = if to.address.is_ipv6() {
            IpAddr::from(Ipv6Addr::UNSPECIFIED)
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        let own = socket.local_addr()?.as_socket();
        let (src, sport) = own.map_or((unspecified, 0), |it| (it.ip(), it.port()));
        let mut tuple = Tuple { proto: to.proto, src, sport, dst: to.address, dport: to.port };
        let (mut datagram, mut full_size) = (Vec::new(), None);
        match request {
            Request::Handshake => {}
            Request::Query(query) => datagram.clone_from(query),
            &Request::Echo { is_full_size } => {
                full_size = (is_full_size && error.is_none())
                    .then(|| route_mtu(&socket, to.address))
                    .transpose()?;
                // A tuple has an echo's identifier in both ports.
                tuple.sport = random_id()?;
                tuple.dport = tuple.sport;
                datagram = echo_request(tuple, full_size);
            }
        }
        let call =
            OwnCall { purpose: planned.purpose, tuple, result: CallResult::Unanswered, full_size };
        let mut exchange = Self { socket: Some(socket), datagram, sendings: 0, call, answer: None };
        if let Some(error) = error {
            exchange.end(CallResult::Failed(error));
        }
        Ok(exchange)
    }

    fn end(&mut self, result: CallResult) {
        (self.call.result, self.socket) = (result, None);
    }

    /// Makes a full-size echo request fit the path MTU that an ICMP error has just set. Returns whether that is lower.
    fn shrink(&mut self) -> bool {
        let mtu = self.socket.as_ref().and_then(|it| route_mtu(it, self.call.tuple.dst).ok());
        let is_lower = mtu.is_some() && mtu < self.call.full_size;
        if is_lower {
            (self.call.full_size, self.datagram) = (mtu, echo_request(self.call.tuple, mtu));
        }
        is_lower
    }

    fn awaited(&self) -> Option<PollFd<'_>> {
        let event = if self.datagram.is_empty() { PollFlags::OUT } else { PollFlags::IN };
        Some(PollFd::new(self.socket.as_ref()?, event))
    }

    /// Whether the answer has just come.
    fn advance(&mut self, elapsed: Duration) -> io::Result<bool> {
        let Some(mut socket) = self.socket.as_ref() else { return Ok(false) };
        if self.datagram.is_empty() {
            return match socket.take_error()? {
                // A server may close as soon as it has accepted. A reset of the SYN gives `ECONNREFUSED`.
                Some(error)
                    if matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE)) =>
                {
                    Ok(true)
                }
                Some(error) => Err(error),
                None => Ok(socket.peer_addr().is_ok()),
            };
        }
        if SENDINGS.get(self.sendings).is_some_and(|due| elapsed >= *due) {
            self.sendings += 1;
            socket.send(&self.datagram)?;
        }
        let mut buffer = [0; 4096];
        let message = match socket.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            length => &buffer[..length?],
        };
        if self.call.tuple.proto.is_icmp() {
            return Ok(is_echo_reply(message, self.call.tuple));
        }
        // A message begins with its id.
        self.answer =
            Dns::parse(message).filter(|it| !it.is_query() && message[..2] == self.datagram[..2]);
        Ok(self.answer.is_some())
    }
}

fn random_id() -> io::Result<u16> {
    let mut bytes = [0; 2];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u16::from_ne_bytes(bytes))
}

fn route_mtu(socket: &Socket, to: IpAddr) -> io::Result<u32> {
    Ok(if to.is_ipv6() { sockopt::ipv6_mtu(socket)? } else { sockopt::ip_mtu(socket)? })
}

/// RFC 792 and RFC 4443. Linux sets DF on what fits its route. It fills in ICMPv6's checksum, and not ICMP's.
fn echo_request(tuple: Tuple, length: Option<u32>) -> Vec<u8> {
    let (kind, ip_header) = if tuple.dst.is_ipv6() { (128, 40) } else { (8, 20) };
    let length = length.map_or(0, |it| it.min(u16::MAX.into()).saturating_sub(ip_header)) as usize;
    let mut message = vec![0; length.max(ECHO_HEADER)];
    // The type and the identifier are its only words that are not zero.
    let (sum, carry) = u16::from_be_bytes([kind, 0]).overflowing_add(tuple.sport);
    message[0] = kind;
    message[2..4].copy_from_slice(&(!(sum + u16::from(carry))).to_be_bytes());
    message[4..6].copy_from_slice(&tuple.sport.to_be_bytes());
    message
}

/// A raw socket gets all of its peer's ICMP, and in IPv4 with the IP header.
fn is_echo_reply(packet: &[u8], tuple: Tuple) -> bool {
    let ip_header = packet.first().map_or(0, |first| 4 * usize::from(first & 0xf));
    let (start, kind) = if tuple.dst.is_ipv6() { (0, 129) } else { (ip_header, 0) };
    let header = packet.get(start..start + ECHO_HEADER);
    header.is_some_and(|it| it[0] == kind && it[4..6] == tuple.sport.to_be_bytes())
}
