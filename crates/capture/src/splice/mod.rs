//! Makes one trace of the captures that a watch has saved on one node.
//!
//! Each is a trace of its own, with the flows of one finding. They are cut from the same records, so they can overlap
//! in time and in content, and they leave gaps.

mod facts;
mod trace;
mod watch_id;

use std::collections::BTreeMap;

pub(crate) use trace::FileId;
use trace::{CaptureId, ResultQueue, SplicedTrace};
use tracer_model::record::{Record, Start};
pub(crate) use watch_id::WatchId;

use crate::{Error, Reader, TraceRecord};

pub type Records = Box<dyn Iterator<Item = Result<TraceRecord, Error>> + Send>;

/// A file's records, with one trace for each watch, however many of its captures were merged into the file.
pub fn splice(mut reader: Reader) -> Records {
    let records = std::iter::from_fn(move || reader.next_traced());
    Box::new(Splice::new(records.map(|item| item.map(|traced| (FileId::default(), traced)))))
}

/// Its input is in the order of time.
pub(crate) struct Splice<I> {
    input: std::iter::Fuse<I>,
    captures: BTreeMap<CaptureId, CaptureState>,
    nodes: Vec<SplicedTrace>,
    ready: ResultQueue,
}

enum CaptureState {
    /// Its facts, which wait for the start to say what it is.
    Opening(Vec<Record>),
    /// A watch's capture, with the index of the trace that it goes into.
    Watch(usize),
    /// A trace that is no watch's passes unchanged, from the first file that has it.
    Other,
    Copy,
}

impl<I: Iterator> Splice<I> {
    pub(crate) fn new(input: I) -> Self {
        let (captures, nodes, ready) = Default::default();
        Self { input: input.fuse(), captures, nodes, ready }
    }

    fn start(&mut self, id: CaptureId, opening: Vec<Record>, start: Start) -> CaptureState {
        let (_, trace) = id;
        let Some(watch) = WatchId::of(&start, &opening) else {
            let mut others =
                self.captures.iter().filter(|(_, it)| matches!(it, CaptureState::Other));
            if others.any(|((_, known), _)| *known == trace) {
                return CaptureState::Copy;
            }
            let records = opening.into_iter().chain([Record::Start(start)]);
            self.ready.extend(records.map(|record| Ok(TraceRecord { trace, record })));
            return CaptureState::Other;
        };
        let index = self.nodes.iter().position(|node| node.watch == watch).unwrap_or_else(|| {
            self.nodes.push(SplicedTrace::new(watch, trace));
            self.nodes.len() - 1
        });
        self.nodes[index].begin(id, opening, start, &mut self.ready);
        CaptureState::Watch(index)
    }

    /// Until now, another capture could have followed.
    fn end_nodes(&mut self) {
        self.nodes.drain(..).for_each(|node| node.finish(&mut self.ready));
        self.captures.clear();
    }
}

impl<I: Iterator<Item = Result<(FileId, TraceRecord), Error>>> Iterator for Splice<I> {
    type Item = Result<TraceRecord, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            let (file, traced) = match self.input.next() {
                Some(Ok(next)) => next,
                Some(Err(error)) if !error.is_final() => return Some(Err(error)),
                last => {
                    self.end_nodes();
                    self.ready.extend(last.and_then(Result::err).map(Err));
                    break;
                }
            };
            let id = (file, traced.trace);
            match self.captures.entry(id).or_insert(CaptureState::Opening(Vec::new())) {
                CaptureState::Other => return Some(Ok(traced)),
                CaptureState::Copy => {}
                CaptureState::Watch(index) => {
                    self.nodes[*index].take(id, traced.record, &mut self.ready)
                }
                CaptureState::Opening(opening) => match traced.record {
                    Record::Start(start) => {
                        let opening = std::mem::take(opening);
                        let state = self.start(id, opening, start);
                        self.captures.insert(id, state);
                    }
                    fact => opening.push(fact),
                },
            }
        }
        self.ready.pop_front()
    }
}
