//! The statements and targets that change a packet: TPROXY, assignments and NAT.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpAddrRange, Ipv4AddrRange, Ipv6AddrRange};
use tracer_model::{
    finding::{Failure, RuleEffect},
    net::{Mac, Tuple},
    rule::Backend,
    ruleset::{Ct, CtDirection, Expr, Layer, Meta, Nat, NatFlags, NatKind, PacketEnd, PacketField},
    snapshot::AddressScope,
};

use super::{
    chain::{ChainEnd, Next, Site, Traversal},
    conntrack::Zone,
    nat::RANDOM_PORT,
    skb::{CtLink, PacketType, Skb, TproxySocket},
    state::{Simulation, Stop, needed},
};
use crate::path::{Obstacle, Read, RuleRef};

/// The most addresses of a NAT range that are each followed.
const MAX_NAT_RANGE: usize = 32;

impl Simulation<'_> {
    /// `nf_tproxy_get_sock_v4`, which looks for the packet's own connection first, and then for a listener.
    pub(super) fn run_tproxy(
        &mut self,
        traversal: &mut Traversal,
        rule: RuleRef,
        port: u16,
    ) -> Result<Next, Stop> {
        let (ns, tuple) = (traversal.hook.ns, traversal.skb.tuple);
        let listeners = needed(ns, &self.world[ns].listeners, "the listening sockets")?;
        let port = if port == 0 { tuple.dport } else { port };
        self.read(Read::Fired(rule, RuleEffect::Dnat { hides_listener: false }));
        let socket =
            match self.sockets.iter().find(|it| (it.ns, it.tuple) == (ns, tuple.reversed())) {
                Some(connected) => connected.is_transparent.then_some(TproxySocket::Connected),
                None => {
                    let listens =
                        listeners.iter().any(|it| (it.at.proto, it.at.port) == (tuple.proto, port));
                    listens.then_some(TproxySocket::Listener(port))
                }
            };
        match socket {
            Some(_) => traversal.skb.state.tproxy = socket,
            // With no socket, nft's statement fails and iptables' target drops.
            None if self.world.table(rule.chain).backend == Backend::Nftables => {
                return Ok(Next::Rule);
            }
            None => return Err(self.drop_by(traversal, rule)),
        }
        Ok(Next::Statement)
    }

    pub(super) fn assign(
        &mut self,
        traversal: &mut Traversal,
        rule: RuleRef,
        field: PacketField,
        value: &Expr,
    ) -> Result<Next, Stop> {
        let ipv6 = traversal.skb.is_ipv6();
        let Some(value) =
            self.evaluate(traversal, rule, |evaluator, mark| evaluator.value(value, mark))
        else {
            return Ok(Next::Rule);
        };
        let word = value.word(field.width(ipv6)).ok_or_else(|| self.cannot_follow(rule));
        let skb = &mut *traversal.skb;
        let alterable = |skb: &Skb| (skb.tuple, skb.ttl, skb.src_mac, skb.dst_mac, skb.state);
        let before = alterable(skb);
        match field {
            PacketField::MARK => skb.state.mark = word?.as_host(),
            PacketField::Ct(Ct::ZONE, direction) if takes_template(skb) => {
                let id = u16::from_ne_bytes(word?.as_port().to_be_bytes());
                let id_for = |own| if direction.is_none_or(|it| it == own) { id } else { 0 };
                let (original, reply) = (id_for(CtDirection::Original), id_for(CtDirection::Reply));
                skb.state.zone = Some(Zone { original, reply });
            }
            PacketField::CT_MARK if let CtLink::Entry { index, .. } = skb.state.ct => {
                self.entries[index].mark = word?.as_host()
            }
            // nft rewrites the TTL together with the protocol after it.
            PacketField::Payload { layer, offset, .. }
                if PacketField::Payload { layer, offset, len: 1 } == PacketField::ttl(ipv6) =>
            {
                skb.ttl = word?.as_byte()
            }
            _ if field == PacketField::address(PacketEnd::Source, ipv6) => {
                skb.tuple.src = word?.as_ip()
            }
            _ if field == PacketField::address(PacketEnd::Destination, ipv6) => {
                skb.tuple.dst = word?.as_ip()
            }
            _ if field == PacketField::port(PacketEnd::Source) => skb.tuple.sport = word?.as_port(),
            _ if field == PacketField::port(PacketEnd::Destination) => {
                skb.tuple.dport = word?.as_port()
            }
            PacketField::Payload { layer: Layer::Link, offset: offset @ (0 | 6), len: 6 } => {
                let mac = if offset == 0 { &mut skb.dst_mac } else { &mut skb.src_mac };
                *mac = Mac::from_slice(word?.bytes()).unwrap_or_default();
            }
            PacketField::Meta(Meta::PKTTYPE) => {
                skb.state.packet_type = PacketType::from_number(word?.as_byte())
            }
            PacketField::Payload { layer: Layer::Link, .. } => {
                return Err(self.cannot_follow(rule));
            }
            _ => {}
        }
        if before != alterable(skb) {
            self.read(Read::Fired(rule, RuleEffect::Alters));
            traversal.packet = self.describe(traversal.hook, traversal.skb);
        }
        Ok(Next::Statement)
    }

    /// `find_best_ips_proto` picks from a range by a hash.
    fn pick_address(
        &mut self,
        site: Site,
        (first, last): (IpAddr, IpAddr),
    ) -> Result<IpAddr, Stop> {
        let all = match (first, last) {
            (IpAddr::V4(first), IpAddr::V4(last)) => {
                IpAddrRange::from(Ipv4AddrRange::new(first, last))
            }
            (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6AddrRange::new(first, last).into(),
            _ => return Ok(first),
        };
        let all: Vec<_> = all.take(MAX_NAT_RANGE + 1).collect();
        if all.len() > MAX_NAT_RANGE {
            return Err(Stop::Unknown(site.rule.chain.ns, Obstacle::TooComplex));
        }
        Ok(all.get(self.forks.chance(site.fork, all.len())).copied().unwrap_or(first))
    }

    /// The NAT statements and targets. A port is taken to be kept where it may, and else to be the first of its range.
    pub(super) fn run_nat(
        &mut self,
        traversal: &mut Traversal,
        site: Site,
        nat: &Nat,
    ) -> Result<Next, Stop> {
        let (hook, tuple) = (traversal.hook, traversal.skb.tuple);
        let (fib, is_source) = (self.fib(hook.ns), nat.kind.side() == PacketEnd::Source);
        if matches!(nat.kind, NatKind::Dnat | NatKind::Snat) && nat.ipv6 != tuple.dst.is_ipv6() {
            return Ok(Next::Rule);
        }
        let old = if is_source { tuple.source() } else { tuple.destination() };
        let mut port = nat
            .ports
            .filter(|(first, last)| tuple.proto.has_ports() && !(first..=last).contains(&&old.port))
            .map(|(first, _)| first);
        let is_random = nat.flags.has(NatFlags::RANDOM | NatFlags::RANDOM_FULLY);
        if is_source && is_random && nat.ports.is_none() && tuple.proto.has_ports() {
            port = Some(RANDOM_PORT);
        }
        let address = match (&nat.computed, nat.kind) {
            (Some(Expr::Mapped(lookup)), _) if nat.addresses.is_none() => {
                let Some(element) = self.search(traversal, site, lookup)? else {
                    return Ok(Next::Rule);
                };
                let to = self.world.table(site.rule.chain)[lookup.set].elements[element]
                    .endpoint(nat.ipv6, 0);
                port = to.map(|it| it.port()).filter(|it| *it != 0).or(port);
                to.map(|it| it.ip())
            }
            (Some(_), _) => return Err(self.cannot_follow(site.rule)),
            (None, NatKind::Dnat | NatKind::Snat) => Some(match nat.addresses {
                Some(range) => self.pick_address(site, range)?,
                None => old.address,
            }),
            (None, NatKind::Masquerade) => {
                if let CtLink::Entry { index, .. } = traversal.skb.state.ct {
                    self.entries[index].masqueraded_on = hook.out_link;
                }
                let near =
                    traversal.skb.next_hop.filter(|_| tuple.dst.is_ipv4()).unwrap_or(tuple.dst);
                hook.out_link.and_then(|link| fib.source(link, near, AddressScope::Global))
            }
            (None, NatKind::Redirect) => match hook.in_link {
                Some(link) => {
                    let mut own = self.world[hook.ns].addresses_on(link).map(|own| own.net.addr());
                    own.find(|own| own.is_ipv6() == tuple.dst.is_ipv6())
                }
                None if tuple.dst.is_ipv6() => Some(IpAddr::from(Ipv6Addr::LOCALHOST)),
                None => Some(Ipv4Addr::LOCALHOST.into()),
            },
        };
        let hides_listener = fib.is_local(tuple.dst)
            && self.world[hook.ns].listeners.known().iter().any(|it| it.takes(old));
        self.read(Read::Fired(
            site.rule,
            if is_source { RuleEffect::Snat } else { RuleEffect::Dnat { hides_listener } },
        ));
        if !is_source && !site.is_its_own {
            self.read(Read::BlanketDnat(site.rule));
        }
        // MASQUERADE and REDIRECT drop a packet for which the interface has no address.
        let address = address.filter(|it| it.is_ipv6() == old.address.is_ipv6());
        let Some(address) = address else { return Err(Stop::Fails(hook.ns, Failure::RuleDrop)) };
        Ok(Next::End(ChainEnd::Translate(match is_source {
            true => Tuple { src: address, sport: port.unwrap_or(tuple.sport), ..tuple },
            false => Tuple { dst: address, dport: port.unwrap_or(tuple.dport), ..tuple },
        })))
    }
}

/// NOTRACK and zones act only on a packet that has neither a conntrack entry nor a template yet.
pub(super) fn takes_template(skb: &Skb) -> bool {
    skb.state.ct == CtLink::Unseen && skb.state.zone.is_none()
}
