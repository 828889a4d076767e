//! The records that are no packets, as a capture stores them.

use std::{borrow::Cow, sync::Arc};

use serde::{Deserialize, Serialize};
use tracer_model::{
    record::{
        Call, End, Fact, FailedRequest, LostEvents, NatChoice, NeighbourPacket, Point, Record,
        SamplingEnd, Start,
    },
    rule::NatExplanation,
    snapshot::Snapshot,
};

use super::{error::Limit, stamp::SlotId, ticks::EarlierTicks};

/// IEEE 802's first EtherType for local use.
pub(crate) const ETHER_TYPE: u16 = 0x88b5;
/// The name of the interface that a file has for notes.
pub(crate) const INTERFACE: &str = "viptrace";
/// A longer note goes into several frames.
pub(crate) const MAX_PIECE: usize = 60_000;
pub(crate) const MAX_NOTE: usize = Limit::NoteBytes.value();

/// As a string it is the start of its frame's comment.
#[derive(Serialize, Deserialize, strum::AsRefStr)]
#[strum(prefix = "note: ", serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
#[expect(clippy::large_enum_variant, reason = "only one note exists at a time")]
pub(crate) enum JsonNote<'a> {
    /// A trace's first note in each file.
    Head {},
    Start(Cow<'a, Start>),
    Fact(Cow<'a, Fact>),
    Snapshot(Arc<Snapshot>),
    NatChoice(Cow<'a, NatChoice>),
    Call(Cow<'a, Call>),
    Neighbour(NeighbourPacket),
    #[serde(rename = "release")]
    #[strum(serialize = "release")]
    SamplingEnd(SamplingEnd),
    FailedRequest(FailedRequest),
    Lost(LostEvents),
    Tick {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        earlier: Option<EarlierTicks>,
    },
    End(Cow<'a, End>),
    /// What many observations share is stored once, and they give its slot.
    Point {
        slot: SlotId,
        value: Cow<'a, Point>,
    },
    Nat {
        slot: SlotId,
        value: Arc<NatExplanation>,
    },
}

impl<'a> JsonNote<'a> {
    /// `None` for an observation.
    pub(crate) fn of(record: &'a Record) -> Option<Self> {
        Some(match record {
            Record::Start(start) => Self::Start(Cow::Borrowed(start)),
            Record::Observation(_) => return None,
            Record::NatChoice(choice) => Self::NatChoice(Cow::Borrowed(choice)),
            Record::Call(call) => Self::Call(Cow::Borrowed(call)),
            Record::Neighbour(packet) => Self::Neighbour(*packet),
            Record::Fact(_, fact) => Self::Fact(Cow::Borrowed(fact)),
            Record::Snapshot(_, snapshot) => Self::Snapshot(snapshot.clone()),
            Record::SamplingEnd(end) => Self::SamplingEnd(*end),
            Record::FailedRequest(failure) => Self::FailedRequest(*failure),
            Record::Lost(lost) => Self::Lost(*lost),
            Record::Tick(_) => Self::Tick { earlier: None },
            Record::End(end) => Self::End(Cow::Borrowed(end)),
        })
    }
}
