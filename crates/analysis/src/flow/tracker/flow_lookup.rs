//! Finds the flow of a probe hit, and keeps the flow table's keys up to date as NAT shows new tuples.

use tracer_model::{
    facts::Facts,
    finding::FlowId,
    net::{Direction, Proto},
    packet::{Fragment, Transport},
    record::{NatChoice, NatSide, Point},
};

use super::{HOLD, Tracker};
use crate::flow::{
    packet::{PacketId, ProbeHit},
    table::FlowTable,
};

impl Tracker {
    /// Notes the address or the ports that a NAT rule chose. A probe reports them even if the packet is never seen
    /// after NAT.
    pub(crate) fn nat_choice(&mut self, choice: &NatChoice) {
        let Some((id, _)) = self.flows.find(choice.original) else { return };
        let Some(flow) = self.flows.get(id).filter(|flow| flow.ends.original == choice.original)
        else {
            return;
        };
        match choice.side {
            NatSide::Source => flow.snat_ports = choice.ports,
            NatSide::Destination => {
                flow.ends.translated.dst = choice.address;
                flow.ends.translated.dport =
                    choice.ports.map_or(flow.ends.original.dport, |ports| ports.0);
            }
        }
    }

    /// The hit's flow, and whether the hit travels forward in it. The conntrack entry goes first, since its
    /// original tuple is the same before and after NAT.
    pub(super) fn flow_of(&mut self, hit: &ProbeHit, facts: &Facts) -> (FlowId, bool) {
        let tuple = hit.headers.flow();
        let by_entry = || {
            let entry = hit.ct_entry().or(hit.ovs_ct_entry())?;
            if let Some((id, forward)) = self.flows.find(entry.original) {
                return Some((id, forward != entry.is_reply));
            }
            // A flow that has been seen only after its translation is known by that tuple alone.
            let (id, forward) = self.flows.find(entry.reply).filter(|_| entry.confirmed)?;
            let is_untracked = !self.flows.peek(id)?.has_known_ends;
            if is_untracked { Some((id, forward == entry.is_reply)) } else { None }
        };
        let by_fragment = || {
            let key = (tuple.src, tuple.dst, hit.headers.id);
            self.fragments.peek(&key).copied().filter(|_| hit.headers.fragment.is_later())
        };
        let found = by_entry().or_else(by_fragment).or_else(|| self.flows.find(tuple));
        found
            .map(|found| self.flows.side_of_proxy(found, hit, facts))
            .filter(|(id, _)| self.flows.get(*id).is_some_and(|flow| !flow.is_superseded_by(hit)))
            .unwrap_or_else(|| self.flow_of_unknown_tuple(hit, facts))
    }

    /// A packet with an unknown tuple starts a flow, unless it is a reply from an address that the client did not
    /// call.
    fn flow_of_unknown_tuple(&mut self, hit: &ProbeHit, facts: &Facts) -> (FlowId, bool) {
        if hit.at.esp.is_some()
            && let Some(&id) = self.esp_clients.peek(&hit.headers.tuple.destination())
            && let Some(flow) = self.flows.get(id)
            && flow.adopt_decrypted(hit)
        {
            return (id, false);
        }
        let Transport::Udp { .. } = hit.headers.transport else {
            return (self.flows.create(hit), true);
        };
        if let Some(&id) = self.udp_clients.peek(&hit.headers.tuple.destination())
            && let Some(flow) = self.flows.get(id).filter(|flow| !flow.progress.is_unsampled)
            && hit.at.time.since(flow.last_seen) < HOLD
            && flow.adopt_reply(hit, facts)
        {
            return (id, false);
        }
        let id = self.flows.create(hit);
        self.udp_clients.insert(hit.headers.tuple.source(), id);
        (id, true)
    }

    /// Updates the flow from a hit, and adds the tuples of the hit and of its conntrack entry as keys.
    pub(super) fn learn(&mut self, hit: &ProbeHit, id: FlowId, forward: bool, facts: &Facts) {
        let tuple = hit.headers.flow();
        let Some(flow) = self.flows.get(id) else { return };
        flow.last_seen = hit.at.time;
        if forward && tuple.proto == Proto::UDP && hit.exits(facts) {
            flow.exit = hit.at.link;
        }
        flow.was_seen_on_node |= !hit.in_pod();
        flow.learn_from_handshake(hit);
        if hit.at.nat.is_some() {
            flow.nat.clone_from(&hit.at.nat);
        }
        let entry = hit.ct_entry();
        let before = flow.ends.translated;
        if let Some(entry) = entry {
            flow.learn_from_conntrack(entry, forward);
        }
        if let Some(entry) = hit.ovs_ct_entry() {
            flow.learn_from_ovs(entry, forward);
        }
        let has_new_nat = flow.ends.translated != before || hit.at.nat.is_some();
        // Until conntrack has confirmed an entry, it may have the very tuple that another flow holds. If it then
        // clashes or is dropped, it must not have taken that flow's key.
        let tentative = entry.is_some_and(|entry| !entry.confirmed || hit.dropped().is_some())
            || matches!(hit.at.point, Point::Clash);
        let is_free = |flows: &FlowTable, tuple| !tentative || flows.find(tuple).is_none();
        if is_free(&self.flows, tuple) {
            self.flows.add_key(id, tuple, forward);
        }
        if let Some(entry) = entry.filter(|_| has_new_nat) {
            self.flows.add_key(id, entry.original, forward != entry.is_reply);
            if entry.confirmed && is_free(&self.flows, entry.reply) {
                self.flows.add_key(id, entry.reply, forward == entry.is_reply);
            }
        }
        if hit.headers.fragment == Fragment::First {
            self.fragments.insert((tuple.src, tuple.dst, hit.headers.id), (id, forward));
        }
    }

    /// When a BPF program translates a request and passes it to the local stack, no probe sees the translated
    /// tuple. The reply then starts a flow of its own, until a program translates it back. At that hit, this moves
    /// the packet to the flow that it answers.
    pub(super) fn move_translated_reply(
        &mut self,
        id: PacketId,
        hit: &ProbeHit,
        facts: &Facts,
    ) -> Option<(FlowId, bool)> {
        let is_by_program = matches!(&hit.work, Some(effect) if effect.has_rewritten());
        if !is_by_program && !facts.is_packets_only() {
            return None;
        }
        let packet = self.packets.get_mut(id).filter(|packet| !packet.is_resumed())?;
        // A plain capture names no programs, but nothing else rewrites what the node has sent between two interfaces.
        let first = packet.hits.first()?;
        let is_rewritten_after_egress =
            first.is_egress() && hit.is_egress() && first.headers.tuple != hit.headers.tuple;
        if !is_by_program && !is_rewritten_after_egress {
            return None;
        }
        let Some((to, forward)) = self.flows.find(hit.headers.tuple) else {
            if facts.is_packets_only() && packet.forward {
                self.flows.get(packet.flow)?.learn_service_from_reply(hit.headers.tuple);
            }
            return None;
        };
        let flow = self.flows.get(to).filter(|flow| flow.id != packet.flow)?;
        if flow.ends.original != hit.headers.tuple.reversed() {
            return None;
        }
        let untranslated = packet.first().headers.tuple;
        flow.learn_backend_from_reply(untranslated);
        flow.add_packet(id, forward);
        let from = std::mem::replace(&mut packet.flow, to);
        packet.forward = forward;

        let is_only_packet = self.flows.peek(from)?.recent[..2] == [id, PacketId::default()];
        if is_only_packet && let Some(removed) = self.flows.remove_new(from) {
            self.flows.add_key(to, untranslated, forward);
            match removed.other_side {
                Some(upstream) => self.flows.pair(to, Direction::Reply, upstream),
                None => {
                    self.flows.get(to)?.sent_by_node =
                        removed.sent_by_node.and(Some(Direction::Reply))
                }
            }
        }
        Some((to, forward))
    }
}
