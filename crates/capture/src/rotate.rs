//! Writes a trace to files of a limited size, each whole in itself.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use tracer_model::record::{End, Ending, Point, Record};

use super::{TraceId, Writer, check_free, create, note::JsonNote, trace_state::TraceState};

/// Room for a record's framing and comment, and for a trace's end.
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
    /// The traces that have not ended.
    traces: Vec<(TraceId, TraceState)>,
}

impl Rotating {
    pub fn create(rotation: Rotation) -> io::Result<Self> {
        let writer = Writer::new(create(&rotation.path, rotation.force)?);
        Ok(Self { rotation, writer, closed: 0, opening: 0, traces: Vec::new() })
    }

    pub fn write(&mut self, trace: TraceId, record: &Record) -> io::Result<()> {
        let index =
            self.traces.iter().position(|(known, _)| *known == trace).unwrap_or_else(|| {
                self.traces.push((trace, TraceState::default()));
                self.traces.len() - 1
            });
        if matches!(record, Record::End(_)) {
            self.traces.remove(index);
            return self.writer.write_from(trace, record);
        }
        let (size, max_size) = (self.writer.size(), self.rotation.max_size);
        // On a node whose facts alone fill a file, the file has to grow.
        if size - self.opening >= max_size / 4 && size + self.room_for(index, record) > max_size {
            self.rotate()?;
        }
        let earlier_nat = self.traces[index].1.update(record, self.closed);
        let before = self.writer.size();
        self.writer.write_with(trace, record, earlier_nat.as_ref())?;
        if matches!(record, Record::Start(_)) {
            self.opening += self.writer.size() - before;
        }
        Ok(())
    }

    fn room_for(&self, index: usize, record: &Record) -> u64 {
        fn json(value: impl serde::Serialize) -> usize {
            serde_json::to_vec(&value).map_or(0, |json| json.len())
        }
        let length = match record {
            Record::Observation(observation) => {
                let at = &observation.context;
                let is_routine = matches!(at.point, Point::Ingress | Point::Egress);
                let nat = at.nat.as_ref().or(self.traces[index].1.unwritten_nat(at, self.closed));
                observation.bytes.len()
                    + nat.map_or(0, json)
                    + if is_routine { 0 } else { json(&at.point) }
            }
            other => json(JsonNote::of(other)),
        };
        length as u64 + MARGIN * self.traces.len() as u64
    }

    fn rotate(&mut self) -> io::Result<()> {
        for (trace, state) in &self.traces {
            self.writer
                .write_from(*trace, &Record::End(End::early(state.now, Ending::Continued)))?;
        }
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
        self.writer = Writer::from_frames(create(path, false)?, self.writer.next_frames());
        let opened = self.traces.iter_mut().try_for_each(|(trace, state)| {
            state.opening().try_for_each(|record| self.writer.write_from(*trace, &record))
        });
        // On a full disk it holds nothing that can be read.
        opened.inspect_err(|_| drop(fs::remove_file(path)))?;
        self.opening = self.writer.size();
        Ok(())
    }
}
