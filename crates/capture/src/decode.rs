//! Turns one trace's frames into records. It puts them in the order of their numbers, drops duplicates, and
//! reports those that are missing as lost.

use std::{collections::BTreeMap, sync::Arc};

use bytes::{Buf, Bytes};
use rustc_hash::FxHashMap;
use tracer_model::{
    net::Mac,
    record::{
        Call, Context, End, Ending, FailedRequest, LossCause, LostEvents, MissingProbe, NatChoice,
        NeighbourPacket, Observation, Point, ProbeScope, Record, SamplingEnd, Start,
    },
    rule::NatExplanation,
    time::Time,
};

use super::{
    Error, TraceId, TraceRecord,
    block::ETHERNET_HEADER,
    error::{Limit, damaged},
    note::{JsonNote, MAX_NOTE},
    stamp::{FrameKind, FrameStamp, SlotId, SlotRefs},
    trace::RecordQueue,
};

/// A missing frame is given up on when this many later ones wait for it, or this many bytes of them.
const MAX_EARLY: usize = 16_384;
const MAX_EARLY_BYTES: usize = 4 << 20;

pub(crate) struct StampedFrame {
    pub stamp: FrameStamp,
    pub time: Time,
    pub data: Bytes,
}

#[derive(Default)]
pub(crate) struct Decoder {
    trace: TraceId,
    /// The number of the frame that is due, once a head has been read.
    due: Option<u64>,
    early: BTreeMap<u64, StampedFrame>,
    early_bytes: usize,
    /// Frames that are gone, and have not been announced.
    missing: u64,
    pieces: Vec<u8>,
    points: FxHashMap<SlotId, Point>,
    nats: FxHashMap<SlotId, Arc<NatExplanation>>,
    state: DecoderState,
    /// Every frame since the trace began has been read, so what a file repeats is known.
    unbroken: bool,
    now: Time,
    /// The end of a file, which is the trace's unless the next file follows.
    end_of_file: Option<End>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum DecoderState {
    /// Before the start.
    #[default]
    Opening,
    Running,
    /// Between the head and the start of a later file.
    Repeating,
    Ended,
}

impl Decoder {
    pub(crate) fn new(trace: TraceId) -> Self {
        Self { trace, ..Self::default() }
    }

    pub(crate) fn frame(
        &mut self,
        mut frame: StampedFrame,
        out: &mut RecordQueue,
    ) -> Result<(), Error> {
        let number = frame.stamp.number;
        if self.due.is_none() && is_head(&frame) {
            (self.due, self.unbroken) = (Some(number), number == 0);
            self.early.retain(|&early, _| early > number);
            self.early_bytes = self.early.values().map(|frame| frame.data.len()).sum();
        }
        match self.due {
            Some(due) if number < due => return Ok(()),
            Some(due) if number == due => self.take(frame, out)?,
            _ => {
                // A copy lets go of the buffer that the frame was read into.
                frame.data = Bytes::copy_from_slice(&frame.data);
                self.early_bytes += frame.data.len();
                self.early_bytes -=
                    self.early.insert(number, frame).map_or(0, |twin| twin.data.len());
            }
        }
        self.catch_up(false, out)
    }

    /// There are no more frames.
    pub(crate) fn finish(&mut self, out: &mut RecordQueue) -> Result<(), Error> {
        self.catch_up(true, out)?;
        match self.state {
            DecoderState::Opening => return Err(Error::NoStart),
            DecoderState::Ended => {}
            DecoderState::Running | DecoderState::Repeating => {
                let end = self.end_of_file.take().unwrap_or(End::early(self.now, Ending::CutShort));
                self.emit(Record::End(end), out);
            }
        }
        Ok(())
    }

    fn catch_up(&mut self, is_last: bool, out: &mut RecordQueue) -> Result<(), Error> {
        loop {
            let is_full = self.early.len() > MAX_EARLY || self.early_bytes > MAX_EARLY_BYTES;
            let Some(first) = self.early.first_entry() else { return Ok(()) };
            if Some(*first.key()) != self.due && !is_last && !is_full {
                return Ok(());
            }
            let (number, frame) = first.remove_entry();
            self.early_bytes -= frame.data.len();
            let gone = number.saturating_sub(self.due.ok_or(Error::Headless)?);
            if gone > 0 {
                self.missing = self.missing.saturating_add(gone);
                self.unbroken = false;
                self.pieces.clear();
            }
            self.take(frame, out)?;
        }
    }

    fn take(&mut self, frame: StampedFrame, out: &mut RecordQueue) -> Result<(), Error> {
        let StampedFrame { stamp, time, mut data } = frame;
        self.due = Some(stamp.number.saturating_add(1));
        let Some((&ethernet, payload)) = data.split_first_chunk::<ETHERNET_HEADER>() else {
            return Err(Error::Shortened);
        };
        if payload.len() < stamp.length as usize {
            return Err(Error::Shortened);
        }
        data.advance(ETHERNET_HEADER);
        data.truncate(stamp.length as usize);
        match stamp.kind {
            FrameKind::Observation(mut context, slot_refs) => {
                context.time = time;
                if let Some(macs) = &mut context.macs {
                    macs.dst = Mac::from_slice(&ethernet[..6]).unwrap_or_default();
                    macs.src = Mac::from_slice(&ethernet[6..12]).unwrap_or_default();
                }
                self.observation(context, slot_refs, data, out)?;
            }
            FrameKind::Note | FrameKind::Piece if self.pieces.len() + data.len() > MAX_NOTE => {
                return Err(Error::OverLimit(Limit::NoteBytes));
            }
            FrameKind::Piece => self.pieces.extend_from_slice(&data),
            FrameKind::Note => {
                let mut json = std::mem::take(&mut self.pieces);
                json.extend_from_slice(&data);
                match serde_json::from_slice(&json) {
                    Ok(note) => return self.note(note, time, out),
                    // JSON that is whole and does not fit is from a later release. A note whose first
                    // pieces are gone is no JSON.
                    Err(error) if self.missing > 0 || error.is_data() => self.miss(),
                    Err(error) => {
                        let what: String = error.to_string().chars().take(100).collect();
                        return Err(damaged(format!("a note cannot be read ({what})")));
                    }
                }
            }
            FrameKind::Unknown => self.miss(),
        }
        Ok(())
    }

    fn miss(&mut self) {
        self.missing = self.missing.saturating_add(1);
    }

    fn observation(
        &mut self,
        mut context: Context,
        slot_refs: SlotRefs,
        bytes: Bytes,
        out: &mut RecordQueue,
    ) -> Result<(), Error> {
        if self.state == DecoderState::Opening {
            return Err(Error::Headless);
        }
        context.point = match (slot_refs.point, self.points.get(&slot_refs.point)) {
            (SlotId::INGRESS, _) => Point::Ingress,
            (SlotId::EGRESS, _) => Point::Egress,
            (_, Some(point)) => point.clone(),
            (_, None) => {
                self.miss();
                return Ok(());
            }
        };
        let nat = slot_refs.nat.filter(|_| !(slot_refs.nat_repeated && self.unbroken));
        context.nat = nat.and_then(|slot| self.nats.get(&slot)).cloned();
        let observation =
            Observation::new(context, bytes).ok_or_else(|| damaged("a packet has no IP header"))?;
        self.emit(Record::Observation(observation), out);
        Ok(())
    }

    /// The time is the frame's, so that a capture whose times were shifted stays in step.
    fn note(&mut self, note: JsonNote, time: Time, out: &mut RecordQueue) -> Result<(), Error> {
        let record = match (note, self.state) {
            (JsonNote::Point { slot, .. } | JsonNote::Nat { slot, .. }, _)
                if slot.0 >= SlotId::COUNT =>
            {
                return Err(damaged(format!("a note has slot {}, which the format lacks", slot.0)));
            }
            (JsonNote::Point { slot, value }, _) => {
                self.points.insert(slot, value.into_owned());
                return Ok(());
            }
            (JsonNote::Nat { slot, value }, _) => {
                self.nats.insert(slot, value);
                return Ok(());
            }
            (JsonNote::Head {}, DecoderState::Running) => {
                (self.state, self.end_of_file) = (DecoderState::Repeating, None);
                self.points.clear();
                self.nats.clear();
                return Ok(());
            }
            (JsonNote::Start(_), DecoderState::Repeating) => {
                self.state = DecoderState::Running;
                return Ok(());
            }
            (JsonNote::Start(start), DecoderState::Opening) => {
                let mut start = start.into_owned();
                start.probes.missing.iter_mut().for_each(add_site);
                Record::Start(Start { time, ..start })
            }
            (JsonNote::Head {} | JsonNote::Start(_), _) => return Ok(()),
            (JsonNote::Fact(_), DecoderState::Repeating) if self.missing == 0 => return Ok(()),
            (JsonNote::Fact(fact), _) => Record::Fact(time, fact.into_owned()),
            (_, DecoderState::Opening) => return Err(Error::Headless),
            (JsonNote::NatChoice(choice), _) => {
                Record::NatChoice(NatChoice { time, ..choice.into_owned() })
            }
            (JsonNote::Snapshot(snapshot), _) => Record::Snapshot(time, snapshot),
            (JsonNote::Call(call), _) => Record::Call(Call { time, ..call.into_owned() }),
            (JsonNote::Neighbour(packet), _) => {
                Record::Neighbour(NeighbourPacket { time, ..packet })
            }
            (JsonNote::SamplingEnd(end), _) => Record::SamplingEnd(SamplingEnd { time, ..end }),
            (JsonNote::FailedRequest(failure), _) => {
                Record::FailedRequest(FailedRequest { time, ..failure })
            }
            (JsonNote::Lost(lost), _) => Record::Lost(LostEvents { time, ..lost }),
            (JsonNote::Tick { earlier }, _) => {
                for tick in earlier.unwrap_or_default().before(time) {
                    self.emit(Record::Tick(tick), out);
                }
                Record::Tick(time)
            }
            (JsonNote::End(end), _) if end.ending == Ending::Continued => {
                self.end_of_file = Some(End { time, ..end.into_owned() });
                return Ok(());
            }
            (JsonNote::End(end), _) => Record::End(End { time, ..end.into_owned() }),
        };
        self.emit(record, out);
        Ok(())
    }

    /// Announces any missing frames first.
    fn emit(&mut self, record: Record, out: &mut RecordQueue) {
        let (trace, time) = (self.trace, record.time());
        match (&record, self.state) {
            (_, DecoderState::Ended) => return,
            (Record::Start(_), _) => self.state = DecoderState::Running,
            (Record::Fact(..), DecoderState::Opening | DecoderState::Repeating) => {}
            _ if self.missing > 0 => {
                let count = std::mem::take(&mut self.missing);
                let lost = LostEvents { time, within: None, count, cause: LossCause::Capture };
                out.push_back(TraceRecord { trace, record: Record::Lost(lost) });
            }
            _ => {}
        }
        match record {
            Record::End(_) => self.state = DecoderState::Ended,
            // A loss has the time that it was noticed at, which the observations may be far behind.
            Record::Lost(_) => {}
            _ => self.now = self.now.max(time),
        }
        out.push_back(TraceRecord { trace, record });
    }
}

/// The first release stored no site. It gave such probes the names `tc on LINK` and `tracer on NODE`.
fn add_site(missing: &mut MissingProbe) {
    match missing.probe.split_once(" on ") {
        _ if missing.site.is_some() => {}
        Some(("tracer", node)) => missing.site = Some(ProbeScope::Node(node.to_owned())),
        Some((_, link)) => missing.site = Some(ProbeScope::Link(link.to_owned())),
        None => {}
    }
}

fn is_head(frame: &StampedFrame) -> bool {
    let json = frame.data.get(ETHERNET_HEADER..).unwrap_or_default();
    matches!(frame.stamp.kind, FrameKind::Note) && json.starts_with(b"{\"head\":")
}
