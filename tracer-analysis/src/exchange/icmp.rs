//! Holds an ICMP error against the exchanges of the flow that it quotes.

use super::intake::Intake;
use super::table::Slot;
use crate::flow::{Fate, Transit};
use tracer_model::{
    finding::IcmpReport,
    net::{Direction, Proto},
    packet::{IcmpError, IcmpMeaning, Transport},
};

impl Intake<'_> {
    pub(super) fn icmp_error(&mut self, error: IcmpError) {
        let transit = self.transit;
        let report = IcmpReport {
            from: self.packet.first().headers.tuple.src,
            error,
            was_dropped: transit.packet_drop().is_some() && !transit.arrived(),
        };
        // TCP adapts to a path's MTU, and on an open connection takes other errors as hints. A client
        // that has gone away sends errors of its own about late replies.
        let is_tcp = self.flow.ends.original.proto == Proto::TCP;
        let is_too_big = matches!(error.meaning, IcmpMeaning::TooBig { .. });
        let is_refusal = transit.direction == Direction::Reply && !error.about_tunnel;
        let about = transit.direction.opposite();
        let mut slots = self.slots_where(|it| it.sent.direction == about);
        slots.retain(|&slot| slot != Slot::Duplicate);
        if slots.is_empty() && is_refusal && !is_tcp {
            let slot = Slot::Single(about, None);
            self.single(slot, &self.quoted_datagram());
            slots.push(slot);
        }
        for slot in slots {
            if let Some(exchange) = self.exchanges.get(self.flow, slot) {
                let signs = exchange.signs_mut(transit.time);
                signs.icmp = Some(report);
                signs.refused |=
                    is_refusal && (!is_tcp || (slot == Slot::Handshake && !is_too_big));
            }
        }
    }

    /// A datagram that got through is not kept. What an ICMP error says of it stands in for it.
    fn quoted_datagram(&self) -> Transit {
        let error = self.transit;
        Transit {
            direction: Direction::Original,
            transport: Transport::Udp { length: 0 },
            length: self.flow.last_length,
            ttl: self.flow.progress.highest_ttl,
            tuple: self.flow.ends.translated,
            in_link: error.out_link,
            out_link: error.in_link,
            out_mac: None,
            addressed: None,
            tunnel: None,
            came_in: None,
            fate: error.in_link.map_or(Fate::Local, Fate::Left),
            ..error.clone()
        }
    }
}
