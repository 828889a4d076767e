//! A packet, as one probe saw it.

use std::{net::IpAddr, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    encryption::{Esp, IpsecFault},
    ovs::OvsVerdict,
    program::BpfDrop,
};
use crate::{
    net::{Endpoint, IfIndex, Mac, Tuple},
    packet::{Headers, MessageStart, Transport},
    rule::{Explanation, NatExplanation},
    time::Time,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Observation {
    pub context: Context,
    /// The packet from its IP header on, cut after its headers unless more was asked for.
    pub bytes: Bytes,
    /// Parsed from `bytes`.
    pub headers: Headers,
}

impl Observation {
    /// `None` if the bytes are no IP packet.
    pub fn new(context: Context, bytes: Bytes) -> Option<Self> {
        let headers = Headers::parse(&bytes, context.inner_at, context.length_kib)?;
        Some(Self { context, bytes, headers })
    }

    /// The conntrack entry of its flow. `None` for a tunnel packet, whose entry is the tunnel's, and for an
    /// ICMP error, whose own tuple is in no entry.
    pub fn flow_entry(&self) -> Option<&CtEntry> {
        let is_other = self.headers.tunnel.is_some() || self.headers.error().is_some();
        if is_other { None } else { self.context.tracking.entry() }
    }

    /// Its tuple as its sender had it, if it can be the first packet of a call.
    pub fn as_first_packet(&self) -> Option<Tuple> {
        let transport = self.headers.transport;
        if !transport.tcp_flags().opens() && !matches!(transport, Transport::Udp { .. }) {
            return None;
        }
        // What the node itself sends is first seen after NAT.
        Some(match self.flow_entry() {
            Some(entry) if !entry.is_reply => entry.original,
            _ => self.headers.tuple,
        })
    }

    /// The two ends of its flow, before and after any NAT.
    pub fn endpoints(&self) -> impl Iterator<Item = Endpoint> + use<> {
        let tuples = match self.flow_entry() {
            Some(entry) => [Some(entry.original), Some(entry.reply)],
            None => [Some(self.headers.flow()), None],
        };
        tuples.into_iter().flatten().flat_map(|tuple| [tuple.source(), tuple.destination()])
    }
}

/// Where a packet was seen, and what its skb held there beside the bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Context {
    pub time: Time,
    pub point: Point,
    #[serde(rename = "buffer")]
    pub skb: SkbId,
    /// `skb->dev`. For a packet inside a pod, the node's end of the pod's veth.
    pub link: Option<IfIndex>,
    /// `skb_iif`: the interface that it last came in by. None if the node sent it.
    pub in_link: Option<IfIndex>,
    /// The interface of its route. Not known at ingress, and at egress only on a node with third-party BPF
    /// programs.
    pub route_link: Option<IfIndex>,
    pub mark: u32,
    pub macs: Option<Macs>,
    /// The payload of each segment that GSO will cut it into, or 0.
    pub gso_size: u16,
    /// Its length in whole KiB, for a packet too long for its IP header to say.
    pub length_kib: u16,
    /// Where in the bytes a tunnel's inner IP header starts.
    pub inner_at: Option<u16>,
    pub tracking: Tracking,
    /// What a TCP segment's payload starts with.
    #[serde(skip)]
    pub message: MessageStart,
    /// The rules behind the flow's NAT, inferred from the ruleset. Given when its conntrack entry or the
    /// ruleset is new.
    pub nat: Option<Arc<NatExplanation>>,
    /// At ingress, the ESP packet that IPsec has decrypted this one from. Anywhere else the bytes are those of
    /// the ESP packet, which holds the packet that was last seen in this skb.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "seal")]
    pub esp: Option<Esp>,
}

impl Context {
    /// Of a packet about which nothing else is known.
    pub fn bare(time: Time, point: Point, skb: SkbId) -> Self {
        Self { time, point, skb, ..Self::default() }
    }
}

/// A keyed hash of the skb's address. The kernel reuses an address as soon as it is free, and the id means
/// nothing on another node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SkbId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Macs {
    pub dst: Mac,
    pub src: Mac,
}

/// Where in the kernel a packet was seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Point {
    /// It came in by an interface.
    #[default]
    Ingress,
    /// It is about to leave by one.
    Egress,
    /// The `kfree_skb` tracepoint.
    Drop(Arc<Dropped>),
    /// `__nft_trace_packet`: an nftables rule dropped, rejected or translated it.
    Rule(Arc<Explanation>),
    /// `nf_l4proto_log_invalid` or `nf_ct_l4proto_log_invalid`, with conntrack's reason. The packet may be
    /// accepted all the same.
    #[serde(rename = "objection")]
    CtInvalid(Arc<str>),
    /// `nf_ct_resolve_clash`: its new conntrack entry met another with the same tuple.
    Clash,
    /// `br_flood`: a bridge did not know its destination, and copied it to every port.
    Flood,
    /// `ip_vs_nat_xmit`: IPVS is about to rewrite it.
    Ipvs,
    /// `ovs_dp_upcall`: Open vSwitch's datapath hands it to `ovs-vswitchd`, for lack of a flow or because an
    /// action says so.
    Upcall { is_miss: bool },
    /// Open vSwitch has passed it through conntrack, and looks it up again.
    Recirculation,
    /// Third-party BPF programs at an interface's egress have rewritten the packet that was last seen leaving
    /// by it.
    Rewritten,
    /// It has reached a kernel function that the user asked to see.
    Function(Arc<str>),
    /// No probe reports this. The analysis turns an egress into it when [`Self::Rewritten`] follows.
    #[serde(skip)]
    BeforePrograms,
    /// No probe reports this. The analysis makes it up for a call whose packet was never seen on the node.
    #[serde(skip)]
    Unsent,
}

/// What the kernel said of a drop, and what the collectors added to explain it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dropped {
    /// The name in `enum skb_drop_reason`, without its prefix. None if the kernel gave none.
    pub reason: Option<String>,
    /// The kernel function that freed the packet.
    pub function: Option<String>,
    /// It was dropped in a pod's network namespace.
    pub in_pod: bool,
    /// Conntrack had just called `early_drop` on this CPU, as it does when its table is full.
    pub table_full: bool,
    /// The rule that dropped it, worked out from the ruleset where no probe saw one.
    pub rule: Option<Explanation>,
    /// How many conntrack entries held a source port that SNAT could have given this packet.
    pub ports_taken: Option<u32>,
    /// The OpenFlow flow that drops it, according to `ovs-vswitchd`. The kernel does not report every such
    /// drop, and one that it did not has no reason and no function.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "switch")]
    pub ovs: Option<Arc<OvsVerdict>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipsec: Option<Box<IpsecFault>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<Arc<BpfDrop>>,
    /// The kernel's call stack, the innermost function first, if the user asked for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<String>,
}

/// The node dropped one of an encrypted tunnel's own packets, which belong to no traced flow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TunnelDrop {
    pub time: Time,
    pub outer: Tuple,
    pub is_inbound: bool,
    pub dropped: Arc<Dropped>,
}

impl TunnelDrop {
    pub fn peer(&self) -> IpAddr {
        if self.is_inbound { self.outer.src } else { self.outer.dst }
    }
}

/// The skb's conntrack state, from `skb->_nfct`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tracking {
    /// Conntrack has not seen it, or found it invalid.
    #[default]
    None,
    /// A NOTRACK rule exempted it.
    Untracked,
    Entry(CtEntry),
    /// It is inside Open vSwitch, and has an entry that translates it. No netfilter rule need be behind that.
    #[serde(rename = "switch")]
    Ovs {
        zone: u16,
        entry: CtEntry,
    },
}

impl Tracking {
    /// The entry, if it is netfilter's.
    pub fn entry(&self) -> Option<&CtEntry> {
        match self {
            Self::Entry(entry) => Some(entry),
            Self::None | Self::Untracked | Self::Ovs { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CtEntry {
    pub state: CtEntryState,
    /// The packet travels in the entry's reply direction.
    pub is_reply: bool,
    /// The entry has been inserted into the table. Until then it belongs to this packet alone.
    pub confirmed: bool,
    pub original: Tuple,
    pub reply: Tuple,
}

impl CtEntry {
    pub fn translates(&self) -> bool {
        self.original != self.reply.reversed()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CtEntryState {
    New,
    Established,
    Related,
}
