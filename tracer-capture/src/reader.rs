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
    error::Limit,
    file::unpack,
    frames::Frames,
    plain::Importer,
    stamp::Stamp,
};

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
/// [`Self::next_traced`]. A file in which nothing is viptrace's is read as an ordinary packet capture.
pub struct Reader {
    inputs: VecDeque<Input>,
    decoders: BTreeMap<TraceId, Decoder>,
    ready: VecDeque<Traced>,
    /// What to end with, once the records before it have been given.
    failure: Option<Error>,
    /// For the frames of an ordinary capture.
    importer: Importer,
    /// Whether viptrace wrote any of it, and whether it has frames that it did not stamp.
    is_own: bool,
    has_others: bool,
    only_trace: Option<TraceId>,
}

enum Input {
    Unread(Box<dyn Read + Send>),
    /// With its next frame, if that has been looked at.
    Open(Box<Frames>, Option<Box<Stamped>>),
}

#[expect(clippy::large_enum_variant, reason = "nearly all are frames")]
enum Next {
    Stamped(Stamped),
    /// An ordinary frame has been made into records.
    Imported,
    End,
}

impl Reader {
    /// Reads nothing yet.
    pub fn new(input: impl Read + Send + 'static) -> Self {
        Self {
            inputs: [Input::Unread(Box::new(input))].into(),
            decoders: BTreeMap::new(),
            ready: VecDeque::new(),
            failure: None,
            importer: Importer::new("capture".to_owned()),
            is_own: false,
            has_others: false,
            only_trace: None,
        }
    }

    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path == Path::new("-") {
            return Ok(Self::new(io::stdin()));
        }
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let importer =
            Importer::new(name.trim_end_matches(".pcap").trim_end_matches(".pcapng").to_owned());
        Ok(Self { importer, ..Self::new(File::open(path).map_err(Error::Io)?) })
    }

    /// The trace of the first frame, and the frame's number in it. Call it before reading.
    pub fn first_frame(&mut self) -> Result<(TraceId, u64), Error> {
        let frame = match (self.next_frame()?, self.importer.trace()) {
            (Next::Stamped(frame), _) => frame,
            (_, Some(trace)) => return Ok((trace, 0)),
            (_, None) => return Err(self.why_empty()),
        };
        let place = (frame.stamp.trace, frame.stamp.number);
        if let Some(Input::Open(_, next)) = self.inputs.front_mut() {
            *next = Some(Box::new(frame));
        }
        Ok(place)
    }

    /// Whether so many frames, or all that there are, are viptrace's and of one trace. It makes no records of them.
    pub fn begins_with_one_trace(mut self, frames: usize) -> bool {
        let mut first = None;
        for _ in 0..frames {
            match self.next_frame() {
                Ok(Next::Stamped(Stamped { stamp, .. }))
                    if *first.get_or_insert(stamp.trace) == stamp.trace => {}
                Ok(Next::End) => break,
                _ => return false,
            }
        }
        true
    }

    /// Reads another file after this one: the next of a rotation, or a copy, whose frames count once.
    pub fn append(&mut self, other: Self) {
        // An ordinary capture has no numbers on its frames, and a copy of it adds nothing.
        if other.importer.trace().is_none() {
            self.inputs.extend(other.inputs);
        }
    }

    pub fn next_traced(&mut self) -> Option<Result<Traced, Error>> {
        while self.ready.is_empty() && !self.inputs.is_empty() {
            let Err(error) = self.advance() else { continue };
            let error = error.at(self.offset());
            if self.inputs.len() > 1 {
                self.failure = Some(Error::PassedOver(Box::new(error)));
                self.inputs.pop_front();
            } else {
                self.failure = Some(error);
                self.inputs.clear();
            }
        }
        self.ready.pop_front().map(Ok).or_else(|| self.failure.take().map(Err))
    }

    fn offset(&self) -> u64 {
        if let Some(Input::Open(frames, _)) = self.inputs.front() { frames.offset } else { 0 }
    }

    fn why_empty(&self) -> Error {
        match (self.is_own, self.has_others) {
            (true, true) => Error::Unstamped,
            (true, false) => Error::NoStart,
            (false, _) => self.importer.why_empty(),
        }
    }

    fn advance(&mut self) -> Result<(), Error> {
        let frame = match self.next_frame()? {
            Next::Stamped(frame) => frame,
            Next::Imported => return Ok(()),
            Next::End if self.decoders.is_empty() && self.importer.trace().is_none() => {
                return Err(self.why_empty());
            }
            Next::End => {
                self.importer.finish(&mut self.ready);
                // One trace's failure does not cost the others their ends.
                let ends =
                    self.decoders.values_mut().map(|decoder| decoder.finish(&mut self.ready));
                return ends.collect::<Vec<_>>().into_iter().collect();
            }
        };
        let trace = frame.stamp.trace;
        if self.decoders.len() >= Limit::Traces.value() && !self.decoders.contains_key(&trace) {
            return Err(Error::OverLimit(Limit::Traces));
        }
        self.decoders
            .entry(trace)
            .or_insert_with(|| Decoder::new(trace))
            .frame(frame, &mut self.ready)
    }

    /// Passes over other programs' packets in a file that was merged with viptrace's.
    fn next_frame(&mut self) -> Result<Next, Error> {
        loop {
            let (frames, next) = match self.inputs.front_mut() {
                None => return Ok(Next::End),
                Some(Input::Open(frames, next)) => (frames, next),
                Some(Input::Unread(input)) => {
                    let input = unpack(std::mem::replace(input, Box::new(io::empty())))
                        .map_err(Error::Io)?;
                    self.inputs[0] = Input::Open(Box::new(Frames::new(input)), None);
                    continue;
                }
            };
            if let Some(frame) = next.take() {
                return Ok(Next::Stamped(*frame));
            }
            let frame = frames.next().map_err(|error| error.at(frames.offset))?;
            self.is_own |= frames.has_notes;
            let Some(frame) = frame else {
                self.importer.is_cut_short = frames.is_cut_short();
                self.inputs.pop_front();
                continue;
            };
            let stamp = frame.comments().find_map(Stamp::find);
            if let Some(stamp) = stamp.transpose().map_err(|error| error.at(frames.offset))? {
                self.is_own = true;
                return Ok(Next::Stamped(Stamped {
                    stamp,
                    time: frame.time,
                    data: frame.into_data(),
                }));
            }
            self.has_others = true;
            if !self.is_own {
                let interface = frames.interface_of(&frame);
                self.importer.frame(frame, interface, &mut self.ready)?;
                if !self.ready.is_empty() {
                    return Ok(Next::Imported);
                }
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
