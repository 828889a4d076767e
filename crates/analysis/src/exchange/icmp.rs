//! Attaches an ICMP error to the exchanges of the flow that it quotes.

use super::matcher::PacketMatcher;
use super::{symptoms::PacketSymptoms, table::Slot};
use crate::flow::{Disposition, Hop};
use tracer_model::{
    finding::IcmpReport,
    net::{Direction, Proto},
    packet::{IcmpError, IcmpMeaning, Transport},
};

/// The exchange of a datagram that is known only from the error that quotes it.
const PLACEHOLDER: Slot = Slot::Single(Direction::Original, None);

impl PacketMatcher<'_> {
    pub(super) fn icmp_error(&mut self, error: IcmpError) {
        let hop = self.hop;
        let report = IcmpReport {
            from: self.packet.first().headers.tuple.src,
            error,
            was_dropped: hop.packet_drop().is_some() && !hop.arrived(),
        };
        let about = hop.direction.opposite();
        let is_tcp = self.flow.ends.original.proto == Proto::TCP;
        // An error that is dropped, about a datagram that was never seen, says nothing of who called whom. It may as
        // well be a client's, about a reply that came after it had closed its socket.
        let is_about_unknown = report.was_dropped && self.flow.last_length == 0;
        if is_refusal(&report, about)
            && !is_tcp
            && !is_about_unknown
            && self.slots_about(about).is_empty()
        {
            self.single(PLACEHOLDER, &self.quoted_datagram());
        }
        self.hold_against_exchanges(report, about);
    }

    pub(super) fn hold_against_exchanges(&mut self, report: IcmpReport, about: Direction) {
        // TCP adapts to the path MTU, and on an established connection takes other ICMP errors as soft errors.
        let is_tcp = self.flow.ends.original.proto == Proto::TCP;
        let is_too_big = matches!(report.error.meaning, IcmpMeaning::TooBig { .. });
        for slot in self.slots_about(about) {
            if let Some(exchange) = self.exchanges.get(self.flow, slot) {
                let symptoms = exchange.symptoms_mut(self.hop.time);
                symptoms.icmp = Some(report);
                symptoms.refused |= is_refusal(&report, about)
                    && (!is_tcp || (slot == Slot::Handshake && !is_too_big));
            }
        }
    }

    /// The kernel sends an ICMP error before it frees the datagram that the error is about. When that drop follows, it
    /// takes the placeholder's place, and the error with it.
    pub(super) fn take_early_error(&mut self, seen: PacketSymptoms) -> Option<IcmpReport> {
        if !seen.drop || self.hop.direction != Direction::Original {
            return None;
        }
        let report = self.exchanges.get(self.flow, PLACEHOLDER)?.symptoms.as_ref()?.icmp?;
        self.abandon(PLACEHOLDER);
        Some(report)
    }

    fn slots_about(&self, direction: Direction) -> Vec<Slot> {
        let mut slots = self.slots_where(|it| it.sent.direction == direction);
        slots.retain(|&slot| slot != Slot::Duplicate);
        slots
    }

    /// A datagram that got through is not kept, so its hop is rebuilt as the mirror image of the ICMP error's.
    fn quoted_datagram(&self) -> Hop {
        let error = self.hop;
        Hop {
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
            disposition: error.in_link.map_or(Disposition::Local, Disposition::Left),
            ..error.clone()
        }
    }
}

/// A client that has gone away sends errors too, about late replies.
fn is_refusal(report: &IcmpReport, about: Direction) -> bool {
    about == Direction::Original && !report.error.about_tunnel
}
