//! Makes records of an ordinary packet capture, as tcpdump or Wireshark writes it.
//!
//! `tcpdump -i any` sees a packet on each interface that it crosses, much as viptrace's tc programs do. So its frames
//! become observations, and the analysis finds NAT and tunnels between them as it always does.

mod encapsulation;
mod link;
mod packet;
mod paths;

use std::{hash::Hasher, time::Duration};

pub(crate) use link::FrameDirection;
use link::LinkHeader;
pub(crate) use packet::ImportedPacket;
use paths::{CapturePoint, PathMatcher};
use rustc_hash::FxHashSet;
use tracer_model::{
    net::{IfIndex, Mac},
    record::{
        Context, End, Ending, Fact, Link, LinkKind, Macs, MissingProbe, Observation, Point, Probes,
        Record, Start,
    },
    time::Time,
};

use crate::{
    Error, TraceId, TraceRecord,
    frames::{CaptureInterface, CapturedFrame},
    skipped::{SkipReason, Skipped},
    trace::RecordQueue,
};

const TICK: Duration = Duration::from_millis(100);
/// Nothing waits for longer than this after a packet, so a longer silence needs no ticks.
const TICKS_FOR: Duration = Duration::from_secs(12);
const MAX_LINKS: usize = 1 << 16;
/// The indexes of a file's own interfaces are made up, and lie above any of the kernel's.
const MADE_UP: u32 = 1 << 31;

#[derive(Default)]
pub(crate) struct Importer {
    /// It stands for the node's.
    name: String,
    trace: Option<TraceId>,
    links: FxHashSet<IfIndex>,
    paths: PathMatcher,
    now: Time,
    ticked: Time,
    pub skipped: Skipped,
    pub is_cut_short: bool,
}

impl Importer {
    pub(crate) fn new(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    /// `None` until it has had an IP packet.
    pub(crate) fn trace(&self) -> Option<TraceId> {
        self.trace
    }

    /// Why it has no trace.
    pub(crate) fn why_empty(&self) -> Error {
        match self.skipped.unknown_link_type() {
            Some(number) => Error::LinkType(number),
            None if self.skipped.may_hide_packets() => Error::AllSkipped(self.skipped.clone()),
            None => Error::NoPackets,
        }
    }

    pub(crate) fn frame(
        &mut self,
        frame: CapturedFrame,
        interface: &CaptureInterface,
        out: &mut RecordQueue,
    ) -> Result<(), Error> {
        if link::is_head_note(interface.link_type, frame.data()) {
            return Err(Error::Unstamped);
        }
        let CapturedFrame { time, interface: interface_id, .. } = frame;
        let ImportedPacket { link: header, bytes, headers, inner_at, length_kib } =
            match ImportedPacket::of(frame, interface.link_type) {
                Ok(packet) => packet,
                Err(reason) => {
                    self.skipped.count(reason);
                    return Ok(());
                }
            };
        let Some(link) = header.index.or(IfIndex::new(MADE_UP | interface_id)) else {
            return Ok(());
        };
        if self.trace.is_none() {
            self.begin(time, &bytes, out);
        }
        self.advance(time, out);
        if self.links.len() < MAX_LINKS && self.links.insert(link) {
            let fact = Fact::Link(describe_link(link, &header, interface));
            self.emit(Record::Fact(self.now, fact), out);
        }
        let LinkHeader { direction, is_for_other, .. } = header;
        let is_any = direction != FrameDirection::Unknown && header.index.is_none();
        let seen_at = CapturePoint { link, direction, is_any, is_for_other };
        let Some((skb, in_link)) = self.paths.identify(self.now, seen_at, &headers, &bytes) else {
            self.skipped.count(SkipReason::Repeated);
            return Ok(());
        };
        let point = if direction == FrameDirection::In { Point::Ingress } else { Point::Egress };
        let macs =
            Some(Macs { dst: Mac([0xff; 6]), ..Macs::default() }).filter(|_| header.is_for_group);
        let context = Context {
            link: Some(link),
            in_link,
            macs,
            length_kib,
            inner_at,
            message: headers.message_start(&bytes),
            ..Context::bare(self.now, point, skb)
        };
        self.emit(Record::Observation(Observation { context, bytes, headers }), out);
        Ok(())
    }

    pub(crate) fn finish(&mut self, out: &mut RecordQueue) {
        let ending = if self.is_cut_short { Ending::CutShort } else { Ending::Finished };
        self.emit(Record::End(End::early(self.now, ending)), out);
    }

    fn begin(&mut self, time: Time, packet: &[u8], out: &mut RecordQueue) {
        let mut hasher = siphasher::sip::SipHasher13::new();
        hasher.write(&time.0.to_le_bytes());
        hasher.write(packet);
        (self.trace, self.now, self.ticked) = (Some(TraceId(hasher.finish() as u32)), time, time);
        let missing = MissingProbe {
            probe: "viptrace".to_owned(),
            reason: "it is an ordinary packet capture".to_owned(),
            hides: "drops, rules, conntrack, routes, sockets and names".to_owned(),
            unused: false,
            site: None,
        };
        let start = Start {
            time,
            node: self.name.clone(),
            subject: "packets".to_owned(),
            probes: Probes { attached: Vec::new(), missing: vec![missing] },
            ..Start::default()
        };
        self.emit(Record::Fact(time, Fact::PacketsOnly), out);
        self.emit(Record::Start(start), out);
    }

    /// Time never goes back, though frames from different processors may seem to.
    fn advance(&mut self, time: Time, out: &mut RecordQueue) {
        let last = time.min(self.now + TICKS_FOR);
        while last.since(self.ticked) > TICK {
            self.ticked = self.ticked + TICK;
            self.emit(Record::Tick(self.ticked), out);
        }
        if time > last {
            self.ticked = time;
        }
        self.now = self.now.max(time);
    }

    fn emit(&self, record: Record, out: &mut RecordQueue) {
        out.extend(self.trace.map(|trace| TraceRecord { trace, record }));
    }
}

/// A cooked capture has an interface's index and not its name.
fn describe_link(index: IfIndex, header: &LinkHeader, interface: &CaptureInterface) -> Link {
    let name = match (header.index, &interface.name, header.direction) {
        (Some(index), ..) => format!("if{}", index.get()),
        (None, Some(name), _) => name.to_string(),
        (None, None, FrameDirection::Unknown) => "the link".to_owned(),
        (None, None, _) => "any".to_owned(),
    };
    let is_directed = header.direction != FrameDirection::Unknown;
    Link {
        index,
        name,
        kind: if is_directed { LinkKind::Other } else { LinkKind::Undirected },
        ethernet: true,
        up: true,
        mtu: 0,
        mac: None,
        promiscuous: false,
        master: None,
        hairpin: None,
        is_netkit: false,
    }
}
