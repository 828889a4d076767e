//! Writes a trace to files of a limited size, each whole in itself.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustc_hash::FxHashMap;
use tracer_rules::NatExplanation;

use super::{TraceId, Writer, check_free, create, note::Note};
use crate::{
    facts::Facts,
    record::{End, Ending, Fact, Point, Record, Start, Time, Tuple},
};

/// Between this many flows and twice as many have their NAT explanations kept.
const MAX_FLOWS: usize = 16_384;
/// Room for a record's framing and comment, and for the file's end.
const MARGIN: u64 = 2048;

#[derive(Clone, Debug)]
pub struct Rotation {
    /// The newest file. `trace.pcapng` becomes `trace.1.pcapng`, the next one `trace.2.pcapng`.
    pub path: PathBuf,
    pub force: bool,
    pub max_size: u64,
    /// How many files are kept, the newest included.
    pub max_files: u64,
}

impl Rotation {
    fn older(&self, number: u64) -> PathBuf {
        let mut name = self.path.file_stem().unwrap_or_default().to_owned();
        name.push(format!(".{number}"));
        if let Some(extension) = self.path.extension() {
            name.push(".");
            name.push(extension);
        }
        self.path.with_file_name(name)
    }

    /// Refuses now what would be overwritten hours later.
    pub fn check(&self) -> io::Result<()> {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| !found.is_file()) {
            let path = self.path.display();
            return Err(io::Error::other(format!(
                "--max-size needs a regular file, and {path} is none"
            )));
        }
        let folder = self.path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            for number in name.to_string_lossy().split('.').filter_map(|part| part.parse().ok()) {
                check_free(&self.older(number), self.force)?;
            }
        }
        check_free(&self.path, self.force)
    }
}

pub struct Rotating {
    rotation: Rotation,
    writer: Writer<File>,
    /// How many files have been closed.
    closed: u64,
    /// The length of this file's opening notes.
    opening: u64,
    start: Option<Start>,
    now: Time,
    facts: Facts,
    /// The facts in their order, some of them outdated, and how many there were when none was.
    log: Vec<Fact>,
    current: usize,
    /// By a flow's original tuple: its explanation, and the last file that has it. The newer map is first.
    nats: [FxHashMap<Tuple, (Arc<NatExplanation>, u64)>; 2],
}

impl Rotating {
    pub fn create(rotation: Rotation) -> io::Result<Self> {
        let writer = Writer::new(create(&rotation.path, rotation.force)?);
        let (closed, opening, start, now, facts, log, current, nats) = Default::default();
        Ok(Self { rotation, writer, closed, opening, start, now, facts, log, current, nats })
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        let (size, max_size) = (self.writer.size(), self.rotation.max_size);
        // On a node whose facts alone fill a file, the file has to grow.
        let has_news = size - self.opening >= max_size / 4;
        if has_news && !matches!(record, Record::End(_)) && size + self.room_for(record) > max_size
        {
            self.rotate()?;
        }
        let earlier_nat = self.earlier_nat(record);
        self.writer.write_with(TraceId::default(), record, earlier_nat.as_ref())?;
        match record {
            Record::Start(start) => {
                (self.start, self.opening, self.now) =
                    (Some(start.clone()), self.writer.size(), start.time);
            }
            Record::Fact(_, fact) => self.learn(fact),
            Record::Sighting(_) | Record::Tick(_) => self.now = self.now.max(record.time()),
            _ => {}
        }
        Ok(())
    }

    fn room_for(&self, record: &Record) -> u64 {
        fn json(value: impl serde::Serialize) -> usize {
            serde_json::to_vec(&value).map_or(0, |json| json.len())
        }
        let length = match record {
            Record::Sighting(sighting) => {
                let at = &sighting.context;
                let is_routine = matches!(at.point, Point::Ingress | Point::Egress);
                let unsaid = at.tracking.entry().and_then(|entry| {
                    let (nat, file) =
                        self.nats.iter().find_map(|nats| nats.get(&entry.original))?;
                    (*file != self.closed).then_some(nat)
                });
                let nat = at.nat.as_ref().or(unsaid).map_or(0, json);
                sighting.bytes.len() + nat + if is_routine { 0 } else { json(&at.point) }
            }
            other => json(Note::of(other)),
        };
        length as u64 + MARGIN
    }

    /// The explanation of a sighting's flow, if only an earlier file has it.
    fn earlier_nat(&mut self, record: &Record) -> Option<Arc<NatExplanation>> {
        let Record::Sighting(sighting) = record else { return None };
        let (at, [newer, older]) = (&sighting.context, &mut self.nats);
        let flow = at.tracking.entry()?.original;
        if newer.len() >= MAX_FLOWS {
            *older = std::mem::take(newer);
        }
        let own = at.nat.clone().map(|nat| (nat, self.closed));
        if let Some(known) = older.remove(&flow).into_iter().chain(own).last() {
            newer.insert(flow, known);
        }
        let (nat, file) = newer.get_mut(&flow)?;
        (std::mem::replace(file, self.closed) != self.closed).then(|| nat.clone())
    }

    fn learn(&mut self, fact: &Fact) {
        self.facts.apply(fact);
        self.log.push(fact.clone());
        if self.log.len() > 2 * self.current + 1024 {
            self.forget_outdated();
        }
    }

    fn forget_outdated(&mut self) {
        let mut seen = HashSet::new();
        self.log.reverse();
        self.log.retain(|fact| {
            !fact.is_removal()
                && self.facts.knows(fact)
                && seen.insert(serde_json::to_vec(fact).ok())
        });
        self.log.reverse();
        self.current = self.log.len();
    }

    fn rotate(&mut self) -> io::Result<()> {
        let Some(start) = self.start.clone() else { return Ok(()) };
        self.writer.write(&Record::End(End::early(self.now, Ending::Continued)))?;
        self.closed += 1;
        let Rotation { path, force, max_files, .. } = &self.rotation;
        let older = self.rotation.older(self.closed);
        check_free(&older, *force)?;
        fs::rename(path, older)?;
        if let Some(oldest) = (self.closed + 1).checked_sub(*max_files).filter(|&number| number > 0)
        {
            // The user may have taken it away.
            let _ = fs::remove_file(self.rotation.older(oldest));
        }
        self.writer = Writer::from_frame(create(path, false)?, self.writer.next_frame());
        self.forget_outdated();
        for fact in &self.log {
            self.writer.write(&Record::Fact(self.now, fact.clone()))?;
        }
        self.writer.write(&Record::Start(start))?;
        self.opening = self.writer.size();
        Ok(())
    }
}
