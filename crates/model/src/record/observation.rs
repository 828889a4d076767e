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
    packet::{Headers, Transport},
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

    /// The conntrack entry of its flow. A tunnel's packet has the tunnel's, and an ICMP error has no
    /// tuple of its entry.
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

/// Where a packet was, and what the kernel knew of it there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Context {
    pub time: Time,
    pub point: Point,
    #[serde(rename = "buffer")]
    pub skb: SkbId,
    /// The packet's device; for a packet inside a pod, the node's end of the pod's interface.
    pub link: Option<IfIndex>,
    /// The interface that it last came in by. None if the node sent it.
    pub in_link: Option<IfIndex>,
    /// Where its route leads. Not known at ingress, and at egress only on a node with others' programs.
    pub route_link: Option<IfIndex>,
    pub mark: u32,
    pub macs: Option<Macs>,
    /// The payload of each segment that it will be cut into, or 0.
    pub gso_size: u16,
    /// Its length in whole KiB, for a packet too long for its IP header to say.
    pub length_kib: u16,
    /// Where in the bytes a tunnel's inner IP header starts.
    pub inner_at: Option<u16>,
    pub tracking: Tracking,
    /// What the ruleset says of the flow's NAT. Given when its entry or the ruleset is new.
    pub nat: Option<Arc<NatExplanation>>,
    /// At ingress, IPsec has decrypted the packet. Anywhere else the bytes are those of the ESP packet, and
    /// it holds the packet that was last seen in this buffer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "seal")]
    pub esp: Option<Esp>,
}

impl Context {
    /// Of a packet about which nothing else is known.
    pub fn bare(time: Time, point: Point, skb: SkbId) -> Self {
        let (link, in_link, route_link, mark, macs) = Default::default();
        let (gso_size, length_kib, inner_at, nat, esp) = Default::default();
        let tracking = Tracking::None;
        Self {
            time,
            point,
            skb,
            link,
            in_link,
            route_link,
            mark,
            macs,
            gso_size,
            length_kib,
            inner_at,
            tracking,
            nat,
            esp,
        }
    }
}

/// Tells the kernel's skbs apart. One is reused as soon as it is free, and means nothing on another
/// node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SkbId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Macs {
    pub dst: Mac,
    pub src: Mac,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Point {
    Ingress,
    Egress,
    Drop(Arc<Dropped>),
    /// An nftables rule dropped, rejected or translated it.
    Rule(Arc<Explanation>),
    /// Conntrack objected, in these words. It may accept the packet all the same.
    #[serde(rename = "objection")]
    CtInvalid(Arc<str>),
    /// Its conntrack entry met another with the same tuple.
    Clash,
    /// A bridge did not know its destination, and copied it to every port.
    Flood,
    /// IPVS is about to rewrite it.
    Ipvs,
    /// Open vSwitch's datapath hands it to the daemon, for lack of a flow or because an action says so.
    Upcall {
        is_miss: bool,
    },
    /// Open vSwitch has passed it through conntrack, and looks it up again.
    Recirculation,
    /// An interface's egress programs have rewritten the packet that was last seen leaving by it.
    Rewritten,
    /// It has reached a kernel function that the user asked to see.
    Function(Arc<str>),
    /// No probe reports this. It is what an egress turns out to have been when such a rewrite follows.
    #[serde(skip)]
    BeforePrograms,
    /// No probe sees this. It stands for the packet of a call that was never seen on the node.
    #[serde(skip)]
    Unsent,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dropped {
    /// The kernel's name for the reason, without its prefix. None if it gave none.
    pub reason: Option<String>,
    /// The kernel function that freed the packet.
    pub function: Option<String>,
    pub in_pod: bool,
    /// Conntrack had just found its table full.
    pub table_full: bool,
    /// The rule that dropped it, worked out from the ruleset where no probe saw one.
    pub rule: Option<Explanation>,
    /// How many entries held a source port that the packet's own entry could have used.
    pub ports_taken: Option<u32>,
    /// Where Open vSwitch's daemon says that its flows end the packet's way. The kernel does not report
    /// every such drop, and one that it did not has no reason and no function.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "switch")]
    pub ovs: Option<Arc<OvsVerdict>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipsec: Option<Box<IpsecFault>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<Arc<BpfDrop>>,
    /// The functions that led to it, the innermost first, if the user asked for them.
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

/// What conntrack made of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tracking {
    /// Conntrack has not seen it, or found it invalid.
    None,
    /// A rule exempted it.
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
    /// The entry is in the table. Until then it belongs to this packet alone.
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
