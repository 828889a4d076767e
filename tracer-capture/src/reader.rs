//! Reads a capture.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io::{self, Read},
    path::Path,
};

use tracer_model::record::Record;

use super::{
    Error, TraceId,
    decode::{Decoder, Stamped},
    error::damaged,
    file::unpack,
    frames::Frames,
    stamp::Stamp,
};

const MAX_TRACES: usize = 256;

/// A record, and which of a capture's traces it is from.
#[derive(Clone, Debug, PartialEq)]
pub struct Traced {
    pub trace: TraceId,
    pub record: Record,
}

/// The records of a capture, gzipped or not. It waits for no more input than the next record needs.
///
/// Each trace has facts, a start, and then anything up to its end, which a capture that was cut short is
/// given. Nothing follows an error. As an iterator it takes a capture of one trace only; see
/// [`Self::next_traced`].
pub struct Reader {
    inputs: VecDeque<Input>,
    decoders: BTreeMap<TraceId, Decoder>,
    ready: VecDeque<Traced>,
    /// What to end with, once the records before it have been given.
    failure: Option<Error>,
    has_packets: bool,
    only_trace: Option<TraceId>,
}

enum Input {
    Unread(Box<dyn Read + Send>),
    /// With its next frame, if that has been looked at.
    Open(Box<Frames>, Option<Box<Stamped>>),
}

impl Reader {
    /// Reads nothing yet.
    pub fn new(input: impl Read + Send + 'static) -> Self {
        Self {
            inputs: [Input::Unread(Box::new(input))].into(),
            decoders: BTreeMap::new(),
            ready: VecDeque::new(),
            failure: None,
            has_packets: false,
            only_trace: None,
        }
    }

    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path == Path::new("-") {
            return Ok(Self::new(io::stdin()));
        }
        File::open(path).map(Self::new).map_err(Error::Io)
    }

    /// The trace of the first frame, and the frame's number in it. Call it before reading.
    pub fn first_frame(&mut self) -> Result<(TraceId, u64), Error> {
        let frame = self.next_frame()?.ok_or_else(|| self.why_empty())?;
        let place = (frame.stamp.trace, frame.stamp.number);
        if let Some(Input::Open(_, next)) = self.inputs.front_mut() {
            *next = Some(Box::new(frame));
        }
        Ok(place)
    }

    /// Reads another file after this one: the next of a rotation, or a copy, whose frames count once.
    pub fn append(&mut self, other: Self) {
        self.inputs.extend(other.inputs);
    }

    pub fn next_traced(&mut self) -> Option<Result<Traced, Error>> {
        while self.ready.is_empty() && !self.inputs.is_empty() {
            if let Err(error) = self.advance() {
                self.failure = Some(error.at(self.offset()));
                self.inputs.clear();
            }
        }
        self.ready.pop_front().map(Ok).or_else(|| self.failure.take().map(Err))
    }

    fn offset(&self) -> u64 {
        if let Some(Input::Open(frames, _)) = self.inputs.front() { frames.offset } else { 0 }
    }

    fn why_empty(&self) -> Error {
        if self.has_packets { Error::Plain } else { Error::NoStart }
    }

    fn advance(&mut self) -> Result<(), Error> {
        let Some(frame) = self.next_frame()? else {
            if self.decoders.is_empty() {
                return Err(self.why_empty());
            }
            // One trace's failure does not cost the others their ends.
            let ends = self.decoders.values_mut().map(|decoder| decoder.finish(&mut self.ready));
            return ends.collect::<Vec<_>>().into_iter().collect();
        };
        let trace = frame.stamp.trace;
        if self.decoders.len() >= MAX_TRACES && !self.decoders.contains_key(&trace) {
            return Err(damaged(format!("it has over {MAX_TRACES} traces")));
        }
        self.decoders
            .entry(trace)
            .or_insert_with(|| Decoder::new(trace))
            .frame(frame, &mut self.ready)
    }

    /// Passes over other programs' packets, which a merged file may have.
    fn next_frame(&mut self) -> Result<Option<Stamped>, Error> {
        loop {
            let (frames, next) = match self.inputs.front_mut() {
                None => return Ok(None),
                Some(Input::Open(frames, next)) => (frames, next),
                Some(Input::Unread(input)) => {
                    let input = unpack(std::mem::replace(input, Box::new(io::empty())))
                        .map_err(Error::Io)?;
                    self.inputs[0] = Input::Open(Box::new(Frames::new(input)), None);
                    continue;
                }
            };
            if let Some(frame) = next.take() {
                return Ok(Some(*frame));
            }
            let Some(frame) = frames.next().map_err(|error| error.at(frames.offset))? else {
                self.inputs.pop_front();
                continue;
            };
            self.has_packets = true;
            let stamp = frame.comments().find_map(Stamp::find);
            if let Some(stamp) = stamp.transpose().map_err(|error| error.at(frames.offset))? {
                return Ok(Some(Stamped { stamp, time: frame.time, data: frame.data }));
            }
        }
    }
}

impl Iterator for Reader {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.next_traced()?.and_then(|Traced { trace, record }| {
            if *self.only_trace.get_or_insert(trace) == trace {
                return Ok(record);
            }
            (self.inputs, self.ready, self.failure) = Default::default();
            Err(Error::SeveralTraces)
        }))
    }
}
