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
    faults::{self, Arrival},
    xfrm::Tables,
};
use crate::{
    event::RawEvent,
    netlink::field,
    probe::Modules,
    throttle::{Throttle, Urgency},
};

const UDP_HEADER: usize = 8;
/// A packet is dropped within microseconds of its arrival, so few need be remembered.
const ARRIVALS: usize = 64;

pub(super) struct Ipsec {
    modules: Modules,
    tables: Tables,
    reads: Throttle,
    /// What the probe has said of the packet that comes in next in each buffer.
    decrypted: BoundedMap<SkbId, DecryptedSection, ARRIVALS>,
    /// By a hash of the buffer.
    arrivals: Box<[Option<(Fingerprint, Arrival)>; ARRIVALS]>,
}

impl Ipsec {
    pub(super) fn new(modules: Modules) -> Self {
        let (tables, decrypted) = Default::default();
        Self {
            modules,
            tables,
            reads: Throttle::new(50, 20),
            decrypted,
            arrivals: Box::new([None; ARRIVALS]),
        }
    }

    fn refresh(&mut self, urgency: Urgency) {
        self.reads.run_at(urgency, || {
            if self.modules.has("xfrm_user") {
                self.tables = Tables::read().unwrap_or_else(|error| {
                    log::warn!("cannot read IPsec's policies: {error}");
                    Tables::default()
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
                Arrival { tuple: observation.headers.wire(), esp: observation.context.esp };
            self.arrivals[place(event.skb)] = Some((observation.headers.fingerprint(), arrival));
        }
    }

    /// The probe learns the peer's address, and only the state has the node's own.
    fn esp_of_decrypted(&mut self, section: DecryptedSection) -> Option<Esp> {
        let src = match i32::from(section.family) {
            libc::AF_INET => IpAddr::from(field::<4>(&section.remote, 0)?),
            _ => IpAddr::from(section.remote),
        };
        let spi = u32::from_be(section.spi);
        let own_end = |tables: &Tables| {
            tables.states.iter().find(|it| (it.src, it.spi) == (src, spi)).map(|it| it.dst)
        };
        if own_end(&self.tables).is_none() {
            self.refresh(Urgency::Routine);
        }
        // Asking may have to wait, and the packet must not pass for one that came in the clear.
        let dst = own_end(&self.tables).unwrap_or(match src {
            IpAddr::V4(_) => IpAddr::from([0; 4]),
            IpAddr::V6(_) => IpAddr::from([0; 16]),
        });
        Some(Esp { outer: Tuple { proto: Proto::ESP, src, sport: 0, dst, dport: 0 }, spi })
    }

    pub(super) fn explain_drop(&mut self, observation: &mut Observation, facts: &Facts) {
        if !matches!(&observation.context.point, Point::Drop(dropped) if faults::may_be_ipsecs(dropped))
        {
            return;
        }
        self.refresh(Urgency::Drop);
        let fault = match observation.context.esp {
            Some(esp) if facts.is_local(esp.outer.dst) => faults::of_esp(&self.tables, esp),
            Some(_) => None,
            None => {
                let own = observation.headers.fingerprint();
                let arrival =
                    self.arrivals[place(observation.context.skb)].filter(|(seen, _)| *seen == own);
                faults::of_plain(
                    &self.tables,
                    observation,
                    arrival.map(|(_, arrival)| arrival),
                    facts,
                )
            }
        };
        if let Point::Drop(dropped) = &mut observation.context.point {
            Arc::make_mut(dropped).ipsec = fault.map(Box::new);
        }
    }
}

fn place(skb: SkbId) -> usize {
    skb.0 as usize % ARRIVALS
}

/// Of an ESP packet, which may be inside UDP.
pub(super) fn esp_of(observation: &Observation) -> Esp {
    let (outer, bytes) = (observation.headers.tuple, &observation.bytes);
    let udp = if outer.proto == Proto::UDP { UDP_HEADER } else { 0 };
    let spi = Ip::parse(bytes).and_then(|ip| field(bytes, ip.header_length + udp));
    Esp { outer, spi: spi.map_or(0, u32::from_be_bytes) }
}
