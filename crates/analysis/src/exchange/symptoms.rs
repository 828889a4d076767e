//! The symptoms that packets show, and the drops that are routine and so are none.

use tracer_model::{
    decision::{Engine, Verdict},
    facts::Facts,
    finding::IcmpReport,
    net::{Direction, Proto},
    packet::Transport,
    record::CtEntryState,
    time::Time,
};

use super::abort::Abort;
use crate::flow::{Disposition, Flow, Hop, Packet, PacketDrop};

/// The packets of one exchange that did not go as they should.
#[derive(Debug, Default)]
pub(crate) struct Symptoms {
    /// When the first of them was seen.
    pub since: Time,
    pub drop: Option<Hop>,
    /// A reply that left the node with another tuple than the client expects, as when NAT was not undone.
    pub stray: Option<Hop>,
    /// A packet in mid-flow that conntrack gave the state NEW, as after its entry has expired.
    pub renewed: Option<Hop>,
    pub icmp: Option<IcmpReport>,
    /// A reset or the ICMP error turned the client away.
    pub refused: bool,
    /// An end reset the connection because of one of the above.
    pub reset: bool,
    pub abort: Option<Abort>,
}

/// The symptoms that one packet shows.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct PacketSymptoms {
    pub drop: bool,
    pub stray: bool,
    pub renewed: bool,
}

impl Symptoms {
    pub(super) fn add(&mut self, seen: PacketSymptoms, hop: &Hop) {
        // When an answer is dropped, the request is retransmitted and its receiver discards the duplicate. The
        // first drop is the one that matters.
        let is_consequence = hop.arrived()
            && matches!(&self.drop, Some(it) if !it.arrived() && it.direction != hop.direction);
        if seen.drop && !is_consequence {
            self.drop = Some(hop.clone());
        }
        if seen.stray {
            self.stray = Some(hop.clone());
        }
        if seen.renewed {
            self.renewed = Some(hop.clone());
        }
    }

    /// Whether something happened that makes an end of a connection reset it.
    pub(super) fn provoke_reset(&self) -> bool {
        let drop = self.drop.as_ref().and_then(Hop::packet_drop);
        self.stray.is_some()
            || self.renewed.is_some()
            || matches!(drop, Some(drop) if drop.decision.verdict == Verdict::Reject)
    }
}

impl PacketSymptoms {
    pub(super) fn by(packet: &Packet, hop: &Hop, flow: &Flow, facts: &Facts) -> Self {
        let is_new = matches!(hop.tracking.entry(), Some(it) if it.state == CtEntryState::New);
        let is_mid_flow = match hop.transport {
            Transport::Tcp { flags, .. } => !flags.syn(),
            _ => flow.progress.established && hop.direction == Direction::Reply,
        };
        // A client whose socket is not connected takes a reply from any address. A resolver checks it.
        let source = packet.first().headers.tuple.src;
        let may_be_accepted = hop.tuple.proto == Proto::UDP
            && ![flow.ends.translated.dst, flow.ends.original.dst].contains(&source)
            && packet.dns.is_none()
            && hop.packet_drop().is_none();
        let keeps_backends_address =
            packet.dns.is_some() && matches!(&flow.hook, Some(hook) if !hook.is_undone);
        // A plain capture cannot tell a transparent proxy's two sides apart. What the proxy sends its client has
        // the tuple of its own call's replies, until a program translates that.
        let may_be_from_proxy = facts.is_packets_only()
            && packet.first().is_egress()
            && packet.first().headers.tuple == flow.ends.original.reversed();
        let is_forwarded_reply = hop.direction == Direction::Reply
            && hop.arrived()
            && !matches!(hop.disposition, Disposition::Local);
        let has_wrong_tuple = !packet.first().headers.fragment.is_later()
            && (hop.tuple != flow.ends.original.reversed() || keeps_backends_address);
        Self {
            drop: matches!(hop.packet_drop(), Some(drop) if !is_routine(drop, hop, flow)),
            stray: is_forwarded_reply && has_wrong_tuple && !may_be_accepted && !may_be_from_proxy,
            renewed: is_new && is_mid_flow,
        }
    }

    pub(super) fn any(self) -> bool {
        self != Self::default()
    }
}

/// Whether a receiver freed the packet in the ordinary course of things.
fn is_routine(drop: &PacketDrop, hop: &Hop, flow: &Flow) -> bool {
    const UNREAD: &[&str] = &["SOCKET_RCVBUFF", "PROTO_MEM", "UDP_CSUM", "TCP_CSUM"];
    let dropped = &drop.dropped;
    if dropped.reason_is(&["QUEUE_PURGE", "SOCKET_CLOSE", "DUP_FRAG"]) {
        return true;
    }
    if !drop.at_receiver {
        return false;
    }
    match hop.tuple.proto {
        Proto::TCP if dropped.is_for_lack_of_window() => true,
        _ if dropped.reason_is(UNREAD) => false,
        _ if hop.direction == Direction::Reply => true,
        Proto::ICMP | Proto::ICMP6 => true,
        // SCTP frees what it has reassembled and delivered as if it dropped it, and gives no reason.
        Proto::SCTP => dropped.reason.is_none(),
        // For a SYN that it has had before, `tcp_check_req` sends the SYN-ACK again and frees the SYN with no reason.
        Proto::TCP if hop.transport.tcp_flags().opens() => {
            let is_repeat = flow.has_syn_ack || hop.is_retransmission;
            flow.progress.answered || (is_repeat && dropped.reason.is_none())
        }
        // The receiver has these bytes already, so it is its acknowledgement that went missing.
        Proto::TCP => {
            hop.is_retransmission && dropped.reason_is(&["TCP_OLD_DATA", "TCP_OLD_SEQUENCE"])
        }
        // With the function hidden too, nothing says that the receiver had no use for it.
        _ => drop.decision.engine == Engine::Unknown,
    }
}

/// Whether a packet is multicast, broadcast or neighbour discovery. No single receiver owes it an answer.
pub(super) fn is_multicast_or_ndp(packet: &Packet, facts: &Facts) -> bool {
    let first = packet.first();
    let headers = &first.headers;
    // Nobody broadcasts these, and in an anonymized capture any address may look like its subnet's last.
    let may_be_broadcast = headers.tuple.proto != Proto::TCP && !headers.is_dns();
    headers.tuple.dst.is_multicast()
        || (may_be_broadcast && facts.is_group_address(headers.tuple.dst))
        || matches!(first.at.macs, Some(macs) if macs.dst.is_multicast())
        || (headers.tuple.proto.is_icmp() && headers.transport == Transport::Other)
}

/// Whether all that was seen of a packet may be the clones that `br_flood` sent to the wrong pods. That happens
/// when one of those drops is what makes the probes follow the flow: the clone that was delivered is gone by then.
pub(super) fn may_be_flooded_clone(packet: &Packet, hop: &Hop) -> bool {
    let Some(drop) = hop.packet_drop() else { return false };
    let dropped = &drop.dropped;
    let is_wrong_receiver = dropped.is_misaddressed() || (dropped.is_anonymous() && dropped.in_pod);
    let is_first_seen_dropped = packet.first().dropped().is_some();
    is_wrong_receiver && is_first_seen_dropped && drop.decision.rule.is_none()
}
