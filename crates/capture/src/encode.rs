//! Turns one trace's records into frames.

use std::{borrow::Cow, collections::HashMap, hash::Hasher, io, sync::Arc};

use rustc_hash::FxHashMap;
use tracer_model::{
    net::IfIndex,
    record::{Fact, Link, Observation, Point, Record, Start},
    rule::NatExplanation,
    text::printable,
    time::Time,
};

use super::{
    TraceId,
    block::{self, ETHERNET_HEADER, InterfaceId, PacketBlock},
    note::{self, JsonNote, MAX_NOTE, MAX_PIECE},
    stamp::{SlotId, SlotRefs, StampBuilder},
    ticks::TickRun,
};

/// The most that a comment quotes of a name or a rule, in characters.
const MAX_QUOTE: usize = 200;
/// The slots are emptied when they hold this many bytes.
const MAX_SLOT_BYTES: usize = 16 << 20;

/// The blocks of a section that are yet to be written.
#[derive(Default)]
pub(crate) struct SectionBuffer {
    pub bytes: Vec<u8>,
    interfaces: u32,
}

impl SectionBuffer {
    fn interface(&mut self, name: &str, description: &str) -> InterfaceId {
        block::interface(&mut self.bytes, name, description);
        self.interfaces += 1;
        InterfaceId(self.interfaces - 1)
    }
}

#[derive(Default)]
pub(crate) struct Encoder {
    trace: TraceId,
    node: String,
    /// The number of the next frame.
    pub number: u64,
    notes: InterfaceId,
    /// For a packet that is on no known interface.
    nowhere: InterfaceId,
    links: FxHashMap<IfIndex, (InterfaceId, String)>,
    /// By the JSON of what they hold.
    slots: HashMap<Vec<u8>, SlotId>,
    slot_bytes: usize,
    stamp: StampBuilder,
    comment: Vec<u8>,
    /// Nobody waits for the ticks of an ordinary capture, so they can be held back until their run ends.
    is_ordinary: bool,
    ticks: Option<TickRun>,
}

impl Encoder {
    /// Writes what a file needs before the trace's first observation. `number` is that of its first frame.
    /// `salt` tells it from another trace with the same node and start.
    pub(crate) fn begin(
        start: &Start,
        facts: &[Record],
        number: u64,
        salt: &[u8],
        out: &mut SectionBuffer,
    ) -> io::Result<Self> {
        let mut hasher = siphasher::sip::SipHasher13::new();
        hasher.write(start.node.as_bytes());
        hasher.write(&start.time.0.to_le_bytes());
        hasher.write(salt);
        let node = quote(&start.node);
        let mut encoder = Self {
            trace: TraceId(hasher.finish() as u32),
            notes: out.interface(note::INTERFACE, &format!("notes on {node}")),
            nowhere: out.interface("-", &format!("inside {node}")),
            node,
            number,
            is_ordinary: facts.iter().any(|it| matches!(it, Record::Fact(_, Fact::PacketsOnly))),
            ..Self::default()
        };
        // mergecap knows only of the interfaces that come before the first packet.
        for record in facts {
            if let Record::Fact(_, Fact::Link(link)) = record {
                encoder.link(link, out);
            }
        }
        encoder.note(facts.first().map_or(start.time, Record::time), &JsonNote::Head {}, out)?;
        facts.iter().try_for_each(|fact| encoder.record(fact, None, out))?;
        encoder.note(start.time, &JsonNote::Start(Cow::Borrowed(start)), out)?;
        Ok(encoder)
    }

    /// `earlier_nat` is the explanation of an observation's flow from an earlier file.
    pub(crate) fn record(
        &mut self,
        record: &Record,
        earlier_nat: Option<&Arc<NatExplanation>>,
        out: &mut SectionBuffer,
    ) -> io::Result<()> {
        if let (Record::Tick(time), Some(run)) = (record, &mut self.ticks)
            && run.extend(*time)
        {
            return Ok(());
        }
        self.end_ticks(out)?;
        match record {
            Record::Tick(time) if self.is_ordinary => {
                self.ticks = Some(TickRun::new(*time));
                return Ok(());
            }
            Record::Observation(observation) => {
                return self.observation(observation, earlier_nat, out);
            }
            Record::Fact(_, Fact::Link(link)) => self.link(link, out),
            Record::Fact(_, Fact::LinkGone(index)) => drop(self.links.remove(index)),
            _ => {}
        }
        JsonNote::of(record).map_or(Ok(()), |note| self.note(record.time(), &note, out))
    }

    /// Writes the ticks that have been held back.
    pub(crate) fn end_ticks(&mut self, out: &mut SectionBuffer) -> io::Result<()> {
        let Some(run) = self.ticks.take() else { return Ok(()) };
        self.note(run.last, &JsonNote::Tick { earlier: run.earlier() }, out)
    }

    fn link(&mut self, link: &Link, out: &mut SectionBuffer) {
        let name = quote(&link.name);
        if self.links.get(&link.index).is_none_or(|(_, known)| *known != name) {
            let interface = out.interface(&name, &format!("{name} on {}", self.node));
            self.links.insert(link.index, (interface, name));
        }
    }

    fn next_frame_id(&mut self) -> (TraceId, u64) {
        self.number += 1;
        (self.trace, self.number - 1)
    }

    fn note(&mut self, time: Time, note: &JsonNote, out: &mut SectionBuffer) -> io::Result<()> {
        let json = serde_json::to_vec(note)?;
        if json.len() > MAX_NOTE {
            return Err(io::Error::other(format!("a record is over {MAX_NOTE} bytes long")));
        }
        let mut ethernet = [0; ETHERNET_HEADER];
        ethernet[12..].copy_from_slice(&note::ETHER_TYPE.to_be_bytes());
        let mut pieces = json.chunks(MAX_PIECE);
        while let Some(payload) = pieces.next() {
            let id = self.next_frame_id();
            self.stamp.note(id, payload.len(), pieces.len() == 0);
            self.comment.clear();
            self.comment.extend(note.as_ref().as_bytes());
            self.stamp.append_to(&mut self.comment);
            let (interface, comment) = (self.notes, &self.comment);
            let frame = PacketBlock { interface, time, ethernet, payload, length: 0, comment };
            block::packet(&mut out.bytes, &frame);
        }
        Ok(())
    }

    /// The slot that holds a value, after a note that fills it if there is none.
    fn slot<'a>(
        &mut self,
        time: Time,
        note: impl Fn(SlotId) -> JsonNote<'a>,
        out: &mut SectionBuffer,
    ) -> io::Result<SlotId> {
        let key = serde_json::to_vec(&note(SlotId::FIRST_FREE))?;
        if let Some(&slot) = self.slots.get(&key) {
            return Ok(slot);
        }
        let slot = SlotId(SlotId::FIRST_FREE.0 + self.slots.len() as u16);
        self.slot_bytes += key.len();
        self.slots.insert(key, slot);
        self.note(time, &note(slot), out)?;
        Ok(slot)
    }

    /// Writes the notes that fill its slots, and then its frame.
    fn observation(
        &mut self,
        observation: &Observation,
        earlier_nat: Option<&Arc<NatExplanation>>,
        out: &mut SectionBuffer,
    ) -> io::Result<()> {
        let Observation { context: at, bytes, .. } = observation;
        // An observation takes up to two slots.
        if self.slots.len() + 2 > usize::from(SlotId::COUNT - SlotId::FIRST_FREE.0)
            || self.slot_bytes > MAX_SLOT_BYTES
        {
            self.slots.clear();
            self.slot_bytes = 0;
        }
        let point = match &at.point {
            Point::Ingress => SlotId::INGRESS,
            Point::Egress => SlotId::EGRESS,
            point => self.slot(
                at.time,
                |slot| JsonNote::Point { slot, value: Cow::Borrowed(point) },
                out,
            )?,
        };
        let nat = at.nat.as_ref().or(earlier_nat);
        let nat = nat
            .map(|nat| self.slot(at.time, |slot| JsonNote::Nat { slot, value: nat.clone() }, out));
        let nat_repeated = nat.is_some() && at.nat.is_none();
        let slot_refs = SlotRefs { point, nat: nat.transpose()?, nat_repeated };
        let id = self.next_frame_id();
        self.stamp.observation(id, bytes.len(), at, slot_refs);

        let link = at.link.and_then(|link| self.links.get(&link));
        self.comment.clear();
        describe(observation, link.map(|(_, name)| name.as_str()), &mut self.comment);
        self.stamp.append_to(&mut self.comment);
        let (ether_type, length) = outer_header(observation);
        let (macs, mut ethernet) = (at.macs.unwrap_or_default(), [0; ETHERNET_HEADER]);
        ethernet[..6].copy_from_slice(&macs.dst.0);
        ethernet[6..12].copy_from_slice(&macs.src.0);
        ethernet[12..].copy_from_slice(&ether_type.to_be_bytes());
        let interface = link.map_or(self.nowhere, |(interface, _)| *interface);
        let (time, comment) = (at.time, &self.comment);
        let frame = PacketBlock { interface, time, ethernet, payload: bytes, length, comment };
        block::packet(&mut out.bytes, &frame);
        Ok(())
    }
}

fn quote(text: &str) -> String {
    printable(text).chars().take(MAX_QUOTE).collect()
}

/// The EtherType and the length of the outermost IP packet.
fn outer_header(observation: &Observation) -> (u16, u32) {
    let word = |high, low| u32::from(u16::from_be_bytes([high, low]));
    let (ether_type, uncounted, counted) = match observation.bytes[..] {
        [0x60..0x70, _, _, _, high, low, ..] => (0x86dd, 40, word(high, low)),
        [_, _, high, low, ..] => (0x0800, 0, word(high, low)),
        _ => (0x0800, 0, 0),
    };
    let too_long = u32::from(observation.context.length_kib) << 10;
    (ether_type, uncounted + if counted == 0 { too_long } else { counted })
}

/// An observation's step in words, such as `egress eth0, after dnat`.
fn describe(observation: &Observation, link: Option<&str>, out: &mut Vec<u8>) {
    let Observation { context: at, headers, .. } = observation;
    let mut put = |words: &[&str]| words.iter().for_each(|word| out.extend(word.as_bytes()));
    let (step, detail) = match &at.point {
        Point::Ingress => ("ingress", None),
        Point::Egress => ("egress", None),
        Point::Drop(dropped) => {
            ("drop", dropped.reason.as_deref().or(dropped.function.as_deref()).map(quote))
        }
        Point::Rule(rule) => ("rule", Some(quote(&rule.rule_path.place()))),
        Point::CtInvalid(words) => ("conntrack", Some(quote(words))),
        Point::Clash => ("conntrack", Some("clash".to_owned())),
        Point::Flood => ("flood", None),
        Point::Ipvs => ("ipvs", None),
        Point::Upcall { .. } => ("upcall", None),
        Point::Recirculation => ("recirculation", None),
        Point::Rewritten | Point::BeforePrograms => ("rewritten", None),
        Point::Function(name) => ("function", Some(quote(name))),
        Point::Unsent => ("connect", None),
    };
    put(&[step]);
    link.into_iter().for_each(|link| put(&[" ", link]));
    detail.into_iter().for_each(|detail| put(&[": ", &detail]));
    if let Some(tunnel) = headers.tunnel {
        put(&[", in ", tunnel.kind.name()]);
    } else if let Some(entry) =
        at.tracking.entry().filter(|_| headers.error().is_none() && !headers.fragment.is_later())
    {
        let (before, [source, destination]) = match entry.is_reply {
            false => (entry.original, ["snat", "dnat"]),
            true => (entry.reply, ["undo-dnat", "undo-snat"]),
        };
        if before.destination() != headers.tuple.destination() {
            put(&[", after ", destination]);
        }
        if before.source() != headers.tuple.source() {
            put(&[", after ", source]);
        }
    }
}
