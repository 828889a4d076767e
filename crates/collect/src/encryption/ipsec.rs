//! IPsec: which packets it encrypts and decrypts, and why it drops others.

use std::{net::IpAddr, sync::Arc};

use tracer_common::{DecryptedSection, EventHeader};
use tracer_model::{
    bounded_map::BoundedMap,
    facts::Facts,
    net::{Proto, Tuple},
    packet::{Fingerprint, Ip},
    record::{Esp, Observation, Point, SkbId},
};

use super::{
    faults::{self, InboundPacket},
    xfrm::XfrmTables,
};
use crate::{
    event::RawEvent,
    netlink::field,
    probe::Modules,
    throttle::{ReadPriority, Throttle},
};

const UDP_HEADER: usize = 8;
/// A packet is dropped within microseconds of its arrival, so few need be remembered.
const ARRIVALS: usize = 64;

pub(super) struct Ipsec {
    modules: Modules,
    tables: XfrmTables,
    reads: Throttle<50, 20>,
    /// The SPI and peer of each skb that has just been decrypted, kept until that skb is next seen at ingress.
    decrypted: BoundedMap<SkbId, DecryptedSection, ARRIVALS>,
    /// The latest packets at ingress, each in the slot that its skb address selects. Every such packet writes here, so
    /// it is a plain array and not a map.
    arrivals: Box<[Option<(Fingerprint, InboundPacket)>; ARRIVALS]>,
}

impl Ipsec {
    pub(super) fn new(modules: Modules) -> Self {
        let (tables, reads, decrypted) = Default::default();
        Self { modules, tables, reads, decrypted, arrivals: Box::new([None; ARRIVALS]) }
    }

    fn refresh(&mut self, priority: ReadPriority) {
        self.reads.run_at(priority, || {
            if self.modules.has("xfrm_user") {
                self.tables = XfrmTables::read().unwrap_or_else(|error| {
                    log::warn!("cannot read IPsec's policies: {error}");
                    XfrmTables::default()
                });
            }
        });
    }

    pub(super) fn note_decrypted(&mut self, event: &RawEvent) {
        if let Some(section) = event.section() {
            self.decrypted.insert(event.skb, section);
        }
    }

    pub(super) fn amend(&mut self, event: &RawEvent, observation: &mut Observation) {
        if event.has(EventHeader::ENCRYPTED) {
            observation.context.esp = Some(esp_of(observation));
        } else if observation.context.point == Point::Ingress {
            if let Some(section) = self.decrypted.peek(&event.skb).copied() {
                self.decrypted.remove(&event.skb);
                observation.context.esp = self.esp_of_decrypted(section);
            }
            let arrival =
                InboundPacket { tuple: observation.headers.wire(), esp: observation.context.esp };
            self.arrivals[slot(event.skb)] = Some((observation.headers.fingerprint(), arrival));
        }
    }

    /// The probe reports the peer's address and the SPI. The node's own address comes from the xfrm state.
    fn esp_of_decrypted(&mut self, section: DecryptedSection) -> Option<Esp> {
        let src = match i32::from(section.family) {
            libc::AF_INET => IpAddr::from(field::<4>(&section.remote, 0)?),
            _ => IpAddr::from(section.remote),
        };
        let spi = u32::from_be(section.spi);
        let own_end = |tables: &XfrmTables| {
            tables.states.iter().find(|it| (it.src, it.spi) == (src, spi)).map(|it| it.dst)
        };
        if own_end(&self.tables).is_none() {
            self.refresh(ReadPriority::Routine);
        }
        // The throttle may have put off the read. The packet was encrypted all the same, so the address is unspecified.
        let dst = own_end(&self.tables).unwrap_or(match src {
            IpAddr::V4(_) => IpAddr::from([0; 4]),
            IpAddr::V6(_) => IpAddr::from([0; 16]),
        });
        Some(Esp { outer: Tuple { proto: Proto::ESP, src, sport: 0, dst, dport: 0 }, spi })
    }

    pub(super) fn explain_drop(&mut self, observation: &mut Observation, facts: &Facts) {
        if !matches!(&observation.context.point, Point::Drop(dropped) if faults::may_be_ipsec(dropped))
        {
            return;
        }
        self.refresh(ReadPriority::Drop);
        let fault = match observation.context.esp {
            Some(esp) if facts.is_local(esp.outer.dst) => faults::of_esp(&self.tables, esp),
            Some(_) => None,
            None => {
                let own = observation.headers.fingerprint();
                let arrival =
                    self.arrivals[slot(observation.context.skb)].filter(|(seen, _)| *seen == own);
                faults::of_plain(&self.tables, observation, arrival.map(|(_, it)| it), facts)
            }
        };
        if let Point::Drop(dropped) = &mut observation.context.point {
            Arc::make_mut(dropped).ipsec = fault.map(Box::new);
        }
    }
}

fn slot(skb: SkbId) -> usize {
    skb.0 as usize % ARRIVALS
}

/// The outer tuple and the SPI of an ESP packet, which NAT traversal puts inside UDP.
pub(super) fn esp_of(observation: &Observation) -> Esp {
    let (outer, bytes) = (observation.headers.tuple, &observation.bytes);
    let udp = if outer.proto == Proto::UDP { UDP_HEADER } else { 0 };
    let spi = Ip::parse(bytes).and_then(|ip| field(bytes, ip.header_length + udp));
    Esp { outer, spi: spi.map_or(0, u32::from_be_bytes) }
}
