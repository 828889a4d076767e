//! One packet's probe hits, and the tests of whether a further hit is of the same packet, a clone, or a later
//! packet in a reused skb.

use std::sync::Arc;

use serde::Serialize;
use tracer_model::{
    facts::Facts,
    finding::FlowId,
    net::{IfIndex, Proto, Tuple},
    packet::{Dns, Headers, MessageClass, MessageStart, Transport, Tunnel},
    record::{BpfProgram, Call, Context, CtEntry, Dropped, Hook, Link, LinkKind, Point, Tracking},
    time::Time,
};

/// No skb's path through a node is this long. The limit keeps a loop from growing one packet without end.
const MAX_HITS: usize = 64;
/// `br_flood` sends a clone to each port of a bridge, and each pod drops its own.
const MAX_HITS_WITH_CLONES: usize = 1024;
pub(super) const MAX_FUNCTIONS: usize = 1024;

/// Counts from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct PacketId(pub u64);

impl From<PacketId> for u64 {
    fn from(id: PacketId) -> Self {
        id.0
    }
}

#[derive(Clone, Debug)]
pub struct ProbeHit {
    pub at: Context,
    pub headers: Headers,
    /// What third-party BPF programs did to the packet since the previous hit in this skb.
    pub work: Option<Arc<BpfEffect>>,
}

/// A hit of a kprobe on a kernel function that the user asked to see.
#[derive(Clone, Debug)]
pub(super) struct FunctionCall {
    pub name: Arc<str>,
    pub time: Time,
    pub link: Option<IfIndex>,
    pub tuple: Tuple,
    /// How many of the packet's other hits came before it.
    pub hits: usize,
}

/// What third-party BPF programs did to a packet between two hits.
#[derive(Debug)]
pub struct BpfEffect {
    /// Never empty.
    pub programs: Vec<BpfProgram>,
    pub has_rewritten_source: bool,
    pub has_rewritten_destination: bool,
    pub is_redirected: bool,
}

impl BpfEffect {
    pub(super) fn has_rewritten(&self) -> bool {
        self.has_rewritten_source || self.has_rewritten_destination
    }
}

impl ProbeHit {
    pub(super) fn new(at: Context, headers: Headers) -> Self {
        Self { at, headers, work: None }
    }

    pub fn dropped(&self) -> Option<&Dropped> {
        match &self.at.point {
            Point::Drop(dropped) => Some(dropped),
            _ => None,
        }
    }

    pub fn is_ingress(&self) -> bool {
        matches!(self.at.point, Point::Ingress)
    }

    pub(crate) fn is_egress(&self) -> bool {
        matches!(self.at.point, Point::Egress)
    }

    pub(super) fn is_redirected(&self) -> bool {
        self.work.as_ref().is_some_and(|effect| effect.is_redirected)
    }

    /// Whether it shows that the node's own stack sent the packet.
    pub(super) fn is_from_stack(&self, facts: &Facts) -> bool {
        let lacks_skb_iif =
            self.at.in_link.is_none() && !matches!(self.at.point, Point::Ingress | Point::Unsent);
        // Tunnels and Open vSwitch clear the `skb_iif` of what they forward, and a plain capture has none.
        let may_be_forwarded = || {
            let is_encapsulated = self.headers.tunnel.is_some() || self.at.esp.is_some();
            is_encapsulated || facts.is_packets_only() || facts.comes_from_ovs(&self.at)
        };
        lacks_skb_iif && !self.in_pod() && !may_be_forwarded()
    }

    pub fn in_pod(&self) -> bool {
        matches!(self.dropped(), Some(dropped) if dropped.in_pod)
    }

    /// Whether it is an egress after which the node sees the packet no more, unlike that on a bridge or a VXLAN
    /// device.
    pub fn exits(&self, facts: &Facts) -> bool {
        self.is_egress() && matches!(self.at.link, Some(link) if facts.is_exit(link))
    }

    /// The conntrack entry of the packet's flow. That of a tunnel packet is the tunnel's.
    pub fn ct_entry(&self) -> Option<&CtEntry> {
        if self.headers.is_of_tunnel() { None } else { self.at.tracking.entry() }
    }

    /// The entry by which Open vSwitch translates the packet's flow.
    pub(super) fn ovs_ct_entry(&self) -> Option<&CtEntry> {
        match &self.at.tracking {
            Tracking::Ovs { entry, .. } if !self.headers.is_of_tunnel() => Some(entry),
            _ => None,
        }
    }

    /// Whether it is the ESP packet that xfrm made of the last packet in this skb.
    pub(crate) fn is_encrypted(&self) -> bool {
        self.at.esp.is_some() && !self.is_ingress()
    }

    /// Whether this can be the packet of an earlier hit in the same skb after NAT, given that their tuples differ.
    ///
    /// No probe fires when the local stack consumes a packet and frees its skb, which the next packet then gets.
    /// IPv4's ID or TCP's sequence numbers tell the two apart, and the fingerprint has compared those. A packet
    /// that has neither, such as UDP over IPv6, needs a conntrack entry that holds the earlier tuple, or else a
    /// place where no new packet starts.
    fn may_be_rewritten(&self, earlier: &Self, facts: &Facts) -> bool {
        if self.headers.id != 0 || self.headers.tuple.proto == Proto::TCP {
            return true;
        }
        if let Some(entry) = self.ct_entry().or(self.ovs_ct_entry())
            && [entry.original, entry.reply].contains(&earlier.headers.tuple)
        {
            return true;
        }
        let has_just_come_in =
            self.is_ingress() && matches!(self.at.link, Some(it) if facts.is_exit(it));
        let is_from_node =
            self.at.in_link.is_none() && self.headers.tunnel.is_none() && !self.in_pod();
        let is_new_packet = has_just_come_in || (is_from_node && earlier.is_ingress());
        self.headers.transport != Transport::Other && !is_new_packet
    }
}

/// A packet's tuple before NAT: its entry's tuple for the packet's direction.
pub(super) fn tuple_before_nat(entry: &CtEntry) -> Tuple {
    if entry.is_reply { entry.reply } else { entry.original }
}

/// How much of a packet has been turned into steps, so that a packet that is emitted again repeats none.
#[derive(Debug, Default)]
pub(super) struct StepCursor {
    pub hits: usize,
    pub functions: usize,
    /// The packet as it came in, and as the steps so far leave it.
    pub tuples: Option<(Tuple, Tuple)>,
    pub tunnel: Option<Tunnel>,
    pub conntrack_shown: bool,
}

#[derive(Debug)]
pub struct Packet {
    pub id: PacketId,
    pub flow: FlowId,
    /// It travels in the same direction as the first packet that was seen of its flow.
    pub(super) forward: bool,
    /// Never empty.
    pub hits: Vec<ProbeHit>,
    pub(super) functions: Vec<FunctionCall>,
    pub dns: Option<Arc<Dns>>,
    /// The `connect()` or first send that it is the first packet of, or the placeholder for.
    pub call: Option<Box<Call>>,
    /// The SYN that left the node, and has come back as this one.
    pub continues: Option<PacketId>,
    /// It has been shown to the user.
    pub shown: bool,
    /// How much of it has been emitted.
    pub(super) cursor: StepCursor,
    /// It was emitted while still inside the node, and is kept in case it moves on.
    pub(super) held: bool,
    /// It was last seen inside Open vSwitch.
    pub(super) is_in_ovs: bool,
    /// It has been through the node before, and a routing loop has brought it back.
    pub(super) is_looped: bool,
}

impl Packet {
    pub fn first(&self) -> &ProbeHit {
        &self.hits[0]
    }

    /// What its payload starts with. A tracepoint cannot read that in every skb, so any hit may be the one that has it.
    pub(crate) fn message(&self) -> MessageStart {
        let mut read = self.hits.iter().map(|hit| hit.at.message);
        read.find(|it| it.class != MessageClass::Unread).unwrap_or_default()
    }

    pub fn last_seen(&self) -> Time {
        self.hits.last().map_or_else(Time::default, |hit| hit.at.time)
    }

    pub(super) fn add_function(&mut self, call: FunctionCall) {
        if self.functions.len() < MAX_FUNCTIONS {
            self.functions.push(FunctionCall { hits: self.hits.len(), ..call });
        }
    }

    /// Whether a bridge copied it to every port.
    pub fn was_flooded(&self) -> bool {
        self.hits.iter().any(|hit| matches!(hit.at.point, Point::Flood))
    }

    /// The reason that conntrack gave for finding it invalid, as passed to `nf_l4proto_log_invalid` and its like.
    pub(super) fn ct_invalid(&self) -> Option<Arc<str>> {
        self.hits.iter().find_map(|hit| match &hit.at.point {
            Point::CtInvalid(words) => Some(words.clone()),
            _ => None,
        })
    }

    /// Whether it has been emitted before.
    pub(crate) fn is_resumed(&self) -> bool {
        self.cursor.hits > 0
    }

    /// Whether this is a transmission by its sender, as opposed to a packet that is emitted again or has looped
    /// back.
    pub(crate) fn is_new_sending(&self) -> bool {
        !self.is_resumed() && !self.is_looped
    }

    /// Whether the packet has already been at this hit's interface and tc hook, and was as much encapsulated then.
    pub(super) fn has_passed(&self, hit: &ProbeHit) -> bool {
        self.hits.iter().any(|seen| {
            let is_same_hook =
                (seen.is_ingress() && hit.is_ingress()) || (seen.is_egress() && hit.is_egress());
            let is_same_layer = seen.headers.tunnel.is_some() == hit.headers.tunnel.is_some();
            seen.at.link == hit.at.link && is_same_hook && is_same_layer
        })
    }

    /// Whether the hit's skb surely still holds this packet, and has not been reused for one with the same
    /// fingerprint.
    pub(super) fn still_owns_skb(&self, hit: &ProbeHit, facts: &Facts) -> bool {
        let last = self.hits.iter().rfind(|seen| seen.at.skb == hit.at.skb);
        if let Some(last) = last
            && last.headers.tuple != hit.headers.tuple
        {
            // What has left may yet be dropped under any tuple, since a pod can have NAT of its own.
            let has_left =
                last.exits(facts) && !facts.has_programs_at(last.at.link, Hook::AFTER_EGRESS);
            let is_gone = last.dropped().is_some() || (has_left && hit.dropped().is_none());
            if is_gone || !hit.may_be_rewritten(last, facts) {
                return false;
            }
        }
        !self.has_passed(hit)
    }

    fn is_full(&self, next: &ProbeHit) -> bool {
        let in_same_skb = || self.hits.iter().filter(|hit| hit.at.skb == next.at.skb).count();
        self.hits.len() >= MAX_HITS_WITH_CLONES
            || (self.hits.len() >= MAX_HITS && in_same_skb() >= MAX_HITS)
    }

    /// Whether the local stack consumed this packet, and `hit` is another that it sends in the reused skb. A UDP
    /// proxy's datagrams have the same length, and so the same fingerprint, as those that it relays.
    ///
    /// `skb_iif` tells them apart: a forwarded skb keeps the one that it got at ingress. That fails for netkit and
    /// stacked devices, whose tracepoints fire before it is set.
    fn has_ended_in_stack(&self, hit: &ProbeHit, facts: &Facts) -> bool {
        let Some(last) = self.hits.last().filter(|last| last.is_ingress()) else { return false };
        let is_seen_early =
            |link: &Link| link.is_netkit || matches!(link.kind, LinkKind::Stacked(_));
        let had_skb_iif =
            || !last.at.link.and_then(|link| facts.link(link)).is_none_or(is_seen_early);
        hit.is_egress() && hit.headers.id == 0 && hit.is_from_stack(facts) && had_skb_iif()
    }

    /// Whether a hit can be of this packet or a clone of it, rather than of a later packet with the same
    /// fingerprint. Without IPv4's ID, many packets share one.
    pub(super) fn continues_with(&self, hit: &ProbeHit, facts: &Facts) -> bool {
        let first = self.first();
        if first.headers.fingerprint() != hit.headers.fingerprint()
            || first.at.point == Point::Unsent
            || self.is_full(hit)
        {
            return false;
        }
        let skb_was_freed =
            || self.hits.iter().any(|seen| seen.at.skb == hit.at.skb && seen.dropped().is_some());
        if hit.is_ingress() {
            let is_from_pod = || matches!(hit.at.link, Some(link) if facts.is_pod_link(link));
            // A bridge or Open vSwitch can pass a clone up to the stack after another clone has left.
            let is_passed_up =
                facts.link_is(hit.at.link, |kind| kind.is_bridge() || *kind == LinkKind::Ovs);
            let is_gone = || !is_passed_up && self.hits.iter().any(|seen| seen.exits(facts));
            return !(self.has_passed(hit) || is_from_pod() || is_gone() || skb_was_freed());
        }
        if self.has_ended_in_stack(hit, facts) {
            return false;
        }
        // A clone can get the skb of a clone that was freed. A locally sent packet has no ingress hit that would
        // mark the start of the next one, so there only IPv4's ID tells a clone from a new packet.
        let sent_again = skb_was_freed() || self.has_passed(hit);
        !sent_again || first.is_ingress() || first.headers.id != 0
    }
}
