//! The two ends of a call, and the packets that they exchange.

use std::net::IpAddr;

use tracer_model::{
    finding::Failure,
    net::{Direction, Endpoint, Proto, Tuple},
    snapshot::{Device, SysctlKey},
};

use super::{
    skb::{Payload, Skb, TproxySocket},
    state::{Arrival, ConnectedSocket, Onward, Simulation, Stop, needed},
    tunnel::ip_header,
};
use crate::{
    call::Origin,
    fib::{FlowKey, unspecified},
    path::{Fork, Read, StepKind, Verdict},
    world::{DeviceId, NetnsId},
};

const SYN: u8 = 0x02;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
/// What a short packet has after its IP header.
const SHORT_HANDSHAKE: u32 = 40;
const BARE_ACK: u32 = 32;
const SHORT_DATA: u32 = 64;

enum CallEnd {
    /// With the tuple that it sends, and the key by which it has found its route.
    Socket(NetnsId, Tuple, FlowKey),
    /// A machine that is not known, with a frame such as it sends to this interface.
    Outside(DeviceId, Box<Skb>),
}

impl Simulation<'_> {
    pub(super) fn call(&mut self) -> Result<Verdict, Stop> {
        if let Origin::Solicitation { link, mac } = self.call.origin {
            return self.be_solicited(NetnsId::of_node(self.call.node).device(link), mac);
        }
        let client = self.client()?;
        let mut packets = self.packets().into_iter();
        let Some((payload, length)) = packets.next() else { return Ok(Verdict::Leaves) };
        let server = match self.send(&client, payload, length)? {
            Arrival::Stack(ns, skb) => self.accept(ns, &skb)?,
            Arrival::Outside(at, skb) => {
                self.judge_request_exit(at, &skb)?;
                CallEnd::Outside(at, Box::new(skb.mirrored()))
            }
            Arrival::Consumed => return Ok(Verdict::Leaves),
        };
        for (payload, length) in packets {
            self.direction = self.direction.opposite();
            let (from, to) = if self.direction == Direction::Reply {
                (&server, &client)
            } else {
                (&client, &server)
            };
            if self.has_lost_track && matches!(payload, Payload::Tcp { flags } if flags & SYN == 0)
            {
                self.acknowledge(from);
            }
            let arrival = self.send(from, payload, length)?;
            self.expect(arrival, to)?;
        }
        Ok(if matches!(server, CallEnd::Socket(..)) { Verdict::Works } else { Verdict::Leaves })
    }

    /// The client's and the server's, in turn.
    fn packets(&self) -> Vec<(Payload, u32)> {
        let header = ip_header(self.call.tuple.dst);
        let [request, reply] =
            [Direction::Original, Direction::Reply].map(|direction| match self.call.data {
                Some((own, length)) if own == direction => length,
                _ => header + SHORT_DATA,
            });
        let tcp = |flags, length| (Payload::Tcp { flags }, length);
        match self.call.tuple.proto {
            Proto::TCP => vec![
                tcp(SYN, header + SHORT_HANDSHAKE),
                tcp(SYN | ACK, header + SHORT_HANDSHAKE),
                tcp(PSH | ACK, request),
                tcp(PSH | ACK, reply),
            ],
            Proto::ICMP | Proto::ICMP6 => vec![
                (Payload::Echo { is_request: true }, request),
                (Payload::Echo { is_request: false }, reply),
            ],
            _ => vec![(Payload::Datagram, request), (Payload::Datagram, reply)],
        }
    }

    fn client(&mut self) -> Result<CallEnd, Stop> {
        let node = NetnsId::of_node(self.call.node);
        let (link, mac, tunnel) = match self.call.origin {
            Origin::Link { link, mac, tunnel } => (link, mac, tunnel),
            Origin::Pod(pod) => return self.connect(pod),
            Origin::Node | Origin::Solicitation { .. } => return self.connect(node),
        };
        let (at, source) = (node.device(link), self.call.tuple.src);
        let own_pod = self.world.pod_with(source).map(|it| it.ns).filter(|ns| ns.node == node.node);
        let peer = self.world.peer(at).filter(|peer| !peer.ns.is_node());
        match (peer, self.world.interface(at).map(|it| &it.device), own_pod) {
            (Some(pod), ..) => self.connect(pod.ns),
            // A packet that is first seen once it has been routed has the bridge as its interface. A pod's macvlan
            // interface has no index on the node.
            (None, None | Some(Device::Bridge { .. }), Some(pod)) => self.connect(pod),
            _ => {
                let (at, frame) = self.frame_from_outside(at, mac, tunnel)?;
                Ok(CallEnd::Outside(at, Box::new(frame)))
            }
        }
    }

    /// `ip_route_connect`, or `ip6_dst_lookup_tail`
    fn connect(&mut self, ns: NetnsId) -> Result<CallEnd, Stop> {
        let mut tuple = self.call.tuple;
        // `inet_dgram_connect` takes a port before it looks for a route, and `inet_hash_connect` after.
        let is_tcp = tuple.proto == Proto::TCP;
        if !is_tcp {
            tuple.sport = self.source_port(ns)?;
        }
        let mut kept_key = None;
        if tuple.src.is_unspecified() || !self.world[ns].holds(tuple.src) {
            let sport = if is_tcp { 0 } else { tuple.sport };
            let key = FlowKey::new(Tuple { src: unspecified(tuple.dst), sport, ..tuple }, None, 0);
            let source = match (self.route_output(ns, &key), tuple.dst) {
                // IPv6 keeps the route that it found without a source. If there is none, it tries again with one.
                (Ok(dst), IpAddr::V6(_)) => {
                    kept_key = Some(key);
                    dst.source
                }
                (Err(stop @ Stop::Fails(..)), IpAddr::V6(to)) => {
                    Some(self.fib(ns).source6(None, to).ok_or(stop)?)
                }
                (dst, _) => dst?.source,
            };
            tuple.src = source.ok_or(Stop::Fails(ns, Failure::NoSourceAddress))?;
        }
        if is_tcp && kept_key.is_none() {
            let portless = FlowKey::new(Tuple { sport: 0, ..tuple }, None, 0);
            self.route_output(ns, &portless)?;
            kept_key = tuple.dst.is_ipv6().then_some(portless);
        }
        tuple.sport = self.source_port(ns)?;
        self.sockets.push(ConnectedSocket { ns, tuple, is_transparent: false });
        Ok(CallEnd::Socket(ns, tuple, kept_key.unwrap_or(FlowKey::new(tuple, None, 0))))
    }

    /// The call's own, or else the highest ephemeral port that is not reserved.
    fn source_port(&self, ns: NetnsId) -> Result<u16, Stop> {
        let Tuple { proto, sport, .. } = self.call.tuple;
        if sport != 0 || !proto.has_ports() {
            return Ok(sport);
        }
        let ports = needed(ns, &self.world[ns].ephemeral_ports, "the ephemeral ports")?;
        let is_free =
            |port: &u16| !ports.reserved.iter().any(|(first, last)| (first..=last).contains(&port));
        (ports.range.0..=ports.range.1)
            .rev()
            .find(is_free)
            .ok_or(Stop::Fails(ns, Failure::NoFreePort))
    }

    fn send(&mut self, from: &CallEnd, payload: Payload, length: u32) -> Onward {
        self.forwarded.clear();
        match from {
            &CallEnd::Socket(ns, tuple, key) => {
                let mut skb = Skb::new(tuple, payload, length);
                (skb.state.mark, skb.state.has_socket) = (key.mark, true);
                let dst = self.route_output(ns, &key)?;
                self.send_local(ns, dst, skb, None)
            }
            CallEnd::Outside(at, frame) => self.arrive(*at, frame.carrying(payload, length)),
        }
    }

    /// Each end sends a bare ACK ahead of its data. Its loss does no harm, so only its effect on conntrack is kept.
    fn acknowledge(&mut self, from: &CallEnd) {
        let mut trial = self.clone();
        trial.forks.end_script();
        let _ = trial.send(
            from,
            Payload::Tcp { flags: ACK },
            ip_header(self.call.tuple.dst) + BARE_ACK,
        );
        self.entries = trial.entries;
    }

    /// `__inet_lookup_listener`, `__udp4_lib_lookup` and `icmp_echo`
    fn accept(&mut self, ns: NetnsId, skb: &Skb) -> Result<CallEnd, Stop> {
        let called = skb.tuple.destination();
        let to = match skb.state.tproxy {
            Some(TproxySocket::Listener(port)) => Endpoint { port, ..called },
            _ => called,
        };
        let is_taken = match skb.payload {
            Payload::Echo { .. } => {
                skb.is_ipv6() || self.sysctl(ns, None, SysctlKey::IcmpEchoIgnoreAll) == 0
            }
            _ if skb.state.tproxy.is_some() || !matches!(to.proto, Proto::TCP | Proto::UDP) => true,
            _ => {
                let listeners = needed(ns, &self.world[ns].listeners, "the listening sockets")?;
                let takers = listeners.iter().filter(|it| it.takes(to));
                match takers.min_by_key(|it| it.is_on_one_link) {
                    Some(listener) => {
                        !listener.is_on_one_link || self.forks.guess(Fork::Listener(ns))
                    }
                    None => self.call.intent.assumes_listener && !ns.is_node(),
                }
            }
        };
        if !is_taken {
            return Err(Stop::Fails(ns, Failure::NoListener(to)));
        }
        self.step(ns, StepKind::Deliver, skb);
        // `ip_route_output_key_hash_rcu` gives only a transparent socket a route from an address that is not local.
        let (tuple, is_transparent) = (skb.tuple.reversed(), skb.state.tproxy.is_some());
        let is_foreign = tuple.src.is_ipv4()
            && !self.fib(ns).is_local(tuple.src)
            && !self.world[ns].holds(tuple.src);
        if is_foreign && !is_transparent && !self.forks.guess(Fork::Listener(ns)) {
            return Err(Stop::Fails(ns, Failure::NoSourceAddress));
        }
        if to.proto == Proto::TCP {
            self.sockets.push(ConnectedSocket { ns, tuple, is_transparent });
        }
        let keeps_mark =
            to.proto == Proto::TCP && self.sysctl(ns, None, SysctlKey::TcpFwmarkAccept) != 0;
        let mark = if keeps_mark { skb.state.mark } else { 0 };
        Ok(CallEnd::Socket(ns, tuple, FlowKey::new(tuple, None, mark)))
    }

    /// A packet after the first has to reach the other end, with the tuple that this end knows.
    fn expect(&mut self, arrival: Arrival, to: &CallEnd) -> Result<(), Stop> {
        let wrong_source =
            |ns, skb: &Skb| Stop::Fails(ns, Failure::WrongReply(skb.innermost().tuple.source()));
        match (arrival, to) {
            (Arrival::Stack(ns, skb), _)
                if let Some(TproxySocket::Listener(port)) = skb.state.tproxy =>
            {
                Err(Stop::Fails(
                    ns,
                    Failure::NoListener(Endpoint { port, ..skb.tuple.destination() }),
                ))
            }
            (Arrival::Stack(ns, skb), &CallEnd::Socket(own, tuple, _))
                if ns == own && skb.tuple.destination() == tuple.source() =>
            {
                self.step(ns, StepKind::Deliver, &skb);
                if skb.tuple == tuple.reversed() { Ok(()) } else { Err(wrong_source(ns, &skb)) }
            }
            (Arrival::Stack(ns, skb), _) => {
                Err(Stop::Fails(ns, Failure::NoListener(skb.tuple.destination())))
            }
            (Arrival::Outside(at, skb), CallEnd::Outside(_, frame))
                if skb.innermost().tuple != frame.innermost().tuple.reversed() =>
            {
                Err(wrong_source(at.ns, &skb))
            }
            (Arrival::Outside(at, skb), CallEnd::Outside(own, frame)) => {
                self.judge_reply_exit(at, &skb, *own, frame)
            }
            (Arrival::Outside(at, skb), CallEnd::Socket(..)) => {
                self.read(Read::Exit(at, skb.tuple.dst));
                let to = skb.innermost().tuple.dst;
                // A pod that does its own SNAT gives the call its source before the node sees it. If no namespace has
                // that address, no route could lead to it.
                let is_foreign =
                    to == self.call.tuple.src && self.world.holders(to).next().is_none();
                let failure = match is_foreign {
                    true => Failure::ForeignSource(to),
                    false => Failure::Misrouted { to, link: self.world.name(at) },
                };
                Err(Stop::Fails(at.ns, failure))
            }
            (Arrival::Consumed, _) => Ok(()),
        }
    }
}
