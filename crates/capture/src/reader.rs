//! Reads a capture.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use tracer_model::record::Record;

use super::{
    Error, TraceId, TraceRecord,
    decode::{Decoder, StampedFrame},
    error::Limit,
    file::unpack,
    frames::FrameReader,
    import::Importer,
    skipped::SkipReason,
    stamp::FrameStamp,
};

/// The records of a capture, gzipped or not. It waits for no more input than the next record needs.
///
/// Each trace has facts, a start, and then anything up to its end, which a capture that was cut short is
/// given. Nothing follows an error that [is final](Error::is_final). As an iterator it takes a capture of one
/// trace only; see [`Self::next_traced`]. A file in which nothing is viptrace's is read as an ordinary packet
/// capture.
#[derive(Default)]
pub struct Reader {
    input: ReaderInput,
    /// The path of the input, if it is one of several, and those that are yet to be opened.
    file: Option<PathBuf>,
    later_files: VecDeque<PathBuf>,
    decoders: BTreeMap<TraceId, Decoder>,
    ready: VecDeque<TraceRecord>,
    /// They follow the records that are ready.
    errors: VecDeque<Error>,
    /// For the frames of an ordinary capture.
    importer: Importer,
    /// Whether viptrace wrote any of it, and whether it has frames that it did not stamp.
    is_own: bool,
    has_others: bool,
    only_trace: Option<TraceId>,
}

#[derive(Default)]
enum ReaderInput {
    Unread(Box<dyn Read + Send>),
    Open(Box<FrameReader>),
    /// Another file may follow.
    #[default]
    Closed,
    Done,
}

/// What a file begins with.
pub(crate) enum FirstFrame {
    /// A frame of viptrace's, with its trace and its number in that.
    Stamped(TraceId, u64),
    Ordinary(TraceId),
}

#[expect(clippy::large_enum_variant, reason = "nearly all are frames")]
enum NextFrame {
    Stamped(StampedFrame),
    /// An ordinary frame has been made into records.
    Imported,
    End,
}

impl Reader {
    /// Reads nothing yet.
    pub fn new(input: impl Read + Send + 'static) -> Self {
        let input = ReaderInput::Unread(Box::new(input));
        Self { input, importer: Importer::new("capture".to_owned()), ..Self::default() }
    }

    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path == Path::new("-") {
            return Ok(Self::new(io::stdin()));
        }
        Ok(Self { importer: importer(path), ..Self::new(File::open(path).map_err(Error::Io)?) })
    }

    /// Reads files in turn, with one open at a time: those of a rotation, or copies of viptrace's, whose frames
    /// count once. An ordinary capture is named after the first.
    pub fn rotation(paths: Vec<PathBuf>) -> Self {
        let importer = importer(paths.first().map_or(Path::new(""), PathBuf::as_path));
        Self { later_files: paths.into(), importer, ..Self::default() }
    }

    pub(crate) fn first_frame(mut self) -> Result<FirstFrame, Error> {
        match (self.next_frame()?, self.importer.trace()) {
            (NextFrame::Stamped(StampedFrame { stamp, .. }), _) => {
                Ok(FirstFrame::Stamped(stamp.trace, stamp.number))
            }
            (_, Some(trace)) => Ok(FirstFrame::Ordinary(trace)),
            (_, None) => Err(self.why_empty()),
        }
    }

    /// Whether so many frames, or all that there are, are viptrace's and of one trace. It makes no records of them.
    pub fn begins_with_one_trace(mut self, frames: usize) -> bool {
        let mut first = None;
        for _ in 0..frames {
            match self.next_frame() {
                Ok(NextFrame::Stamped(StampedFrame { stamp, .. }))
                    if *first.get_or_insert(stamp.trace) == stamp.trace => {}
                Ok(NextFrame::End) => break,
                _ => return false,
            }
        }
        true
    }

    pub fn next_traced(&mut self) -> Option<Result<TraceRecord, Error>> {
        while self.ready.is_empty()
            && self.errors.is_empty()
            && !matches!(self.input, ReaderInput::Done)
        {
            if let Err(error) = self.advance() {
                self.give_up_input(error);
            }
        }
        self.ready.pop_front().map(Ok).or_else(|| self.errors.pop_front().map(Err))
    }

    fn give_up_input(&mut self, error: Error) {
        let offset = if let ReaderInput::Open(frames) = &self.input { frames.offset } else { 0 };
        let error = error.at(offset);
        let Some(path) = self.file.take() else {
            self.input = ReaderInput::Done;
            return self.errors.push_back(error);
        };
        // viptrace's frames have numbers, so any that no later file makes up for are counted as lost.
        let is_counted = self.is_own && !self.later_files.is_empty();
        let is_harmless = is_counted || matches!(error, Error::NoPackets);
        let error = if is_harmless { Error::PassedOver(Box::new(error)) } else { error };
        (self.input, self.importer.is_cut_short) = (ReaderInput::Closed, true);
        self.errors.push_back(error.in_file(path));
    }

    fn close_input(&mut self, is_cut_short: bool) {
        (self.input, self.importer.is_cut_short) = (ReaderInput::Closed, is_cut_short);
        if let Some(path) = self.file.take()
            && is_cut_short
            && !self.is_own
            && !self.later_files.is_empty()
        {
            self.errors.push_back(Error::PassedOver(Box::new(Error::CutShort)).in_file(path));
        }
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
            NextFrame::Stamped(frame) => frame,
            NextFrame::Imported => return Ok(()),
            NextFrame::End if self.decoders.is_empty() && self.importer.trace().is_none() => {
                return Err(self.why_empty());
            }
            NextFrame::End => {
                self.input = ReaderInput::Done;
                self.importer.finish(&mut self.ready);
                let skipped = std::mem::take(&mut self.importer.skipped);
                self.errors.extend((!skipped.is_empty()).then_some(Error::Skipped(skipped)));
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
        let decoder = self.decoders.entry(trace).or_insert_with(|| Decoder::new(trace));
        decoder.frame(frame, &mut self.ready)
    }

    /// Passes over other programs' packets in a file that was merged with viptrace's.
    fn next_frame(&mut self) -> Result<NextFrame, Error> {
        loop {
            let frames = match &mut self.input {
                ReaderInput::Done => return Ok(NextFrame::End),
                ReaderInput::Open(frames) => frames,
                ReaderInput::Unread(input) => {
                    let input = unpack(std::mem::replace(input, Box::new(io::empty())))
                        .map_err(Error::Io)?;
                    self.input = ReaderInput::Open(Box::new(FrameReader::new(input)));
                    continue;
                }
                ReaderInput::Closed => {
                    self.file = self.later_files.pop_front();
                    let Some(path) = &self.file else { return Ok(NextFrame::End) };
                    self.input =
                        ReaderInput::Unread(Box::new(File::open(path).map_err(Error::Io)?));
                    continue;
                }
            };
            let frame = frames.next().map_err(|error| error.at(frames.offset))?;
            self.is_own |= frames.has_notes;
            let Some(frame) = frame else {
                let is_cut_short = frames.is_cut_short();
                self.close_input(is_cut_short);
                continue;
            };
            let stamp = frame.comments().find_map(FrameStamp::find);
            if let Some(stamp) = stamp.transpose().map_err(|error| error.at(frames.offset))? {
                self.is_own = true;
                let frame = StampedFrame { stamp, time: frame.time, data: frame.into_data() };
                return Ok(NextFrame::Stamped(frame));
            }
            self.has_others = true;
            if self.is_own {
                self.importer.skipped.count(SkipReason::Unstamped);
            } else {
                let interface = frames.interface_of(&frame);
                self.importer.frame(frame, interface, &mut self.ready)?;
                if !self.ready.is_empty() {
                    return Ok(NextFrame::Imported);
                }
            }
        }
    }
}

fn importer(path: &Path) -> Importer {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = Path::new(name.trim_end_matches(".gz")).file_stem().unwrap_or_default();
    Importer::new(stem.to_string_lossy().into_owned())
}

impl Iterator for Reader {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut items = std::iter::from_fn(|| self.next_traced());
        let item = items.find(|item| !matches!(item, Err(Error::Skipped(_))))?;
        Some(item.and_then(|TraceRecord { trace, record }| {
            if *self.only_trace.get_or_insert(trace) == trace {
                return Ok(record);
            }
            (self.input, self.ready, self.errors) =
                (ReaderInput::Done, VecDeque::new(), VecDeque::new());
            Err(Error::SeveralTraces)
        }))
    }
}
