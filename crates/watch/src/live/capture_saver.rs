//! `--dir`: a small capture of each finding.
//!
//! Captures are cut from a history of the latest records. One is written when its finding is announced, and once more
//! when the flows in it have had time to end.
//!
//! Each is replayed before it is kept, to check that it reproduces the finding and its culprit.
//! If the failing flows alone do not, as with a rate of loss, the other flows to the same server are added. If that
//! fails too, the smaller capture is kept, but it never replaces one that came closer.

use std::{cmp::Reverse, collections::BTreeMap, io, path::PathBuf, time::Duration};

use tracer_analysis::{Driver, TracedPacket};
use tracer_capture::{ExcerptFilter, History, TraceId};
use tracer_model::{
    bounded_map::BoundedMap,
    finding::{DestinationRank, Finding, FindingId, FlowId, Remark},
    net::Tuple,
    record::{Fact, Record},
    time::{ClockOffset, Time},
};
use tracer_output::{CulpritText, RemedyText};

use super::{
    folder::Folder,
    replay::{Likeness, Replayed, best_excerpt},
};
use crate::index::{self, FindingState, IndexEntry};

/// The length of the history.
const KEPT_RECORDS: usize = 12_000;
/// The most flows of one finding that go into its capture.
const SAVED_FLOWS: usize = 8;
/// NAT and tunnels give one flow several tuples, and its records are found by them.
const MAX_TUPLES: usize = 8;
/// A capture is written again this long after its finding's latest announcement.
const COMPLETE_AFTER: Duration = Duration::from_secs(5);
/// Cutting and replaying a capture takes milliseconds, so this limits what a flood of findings costs.
const CAPTURES_PER_ROUND: usize = 16;
/// A large node's captures take longer, so each counts once more for every this many bytes.
const BYTES_PER_CAPTURE: usize = 128 << 10;
/// Findings about anything but a service leave this many of a round's captures unused.
const RESERVED_FOR_SERVICES: usize = 4;
const INDEX_EVERY: Duration = Duration::from_secs(2);

struct CaptureProgress {
    /// The file's name.
    name: String,
    /// When it is to be written once more, if it is.
    rewrite_at: Option<Time>,
    /// What the replay of the saved file finds.
    replayed: Replayed,
    /// It has been neither saved nor counted as a failure.
    is_pending: bool,
}

pub struct CaptureSaver {
    folder: Folder,
    /// Takes a line for the user.
    notify: fn(&str),
    history: History,
    node: String,
    now: Time,
    clock_offset: ClockOffset,
    tuples: BoundedMap<FlowId, Vec<Tuple>, 2048>,
    saved: BTreeMap<FindingId, CaptureProgress>,
    /// In this round.
    captures_left: usize,
    index_written: Time,
    /// The findings that got no capture.
    failures: u64,
    /// The user has been told of a failure, and no capture has been saved since.
    is_failing: bool,
}

impl CaptureSaver {
    pub fn new(folder: Folder, notify: fn(&str)) -> Self {
        Self {
            folder,
            notify,
            history: History::new(KEPT_RECORDS),
            node: String::new(),
            now: Time::default(),
            clock_offset: ClockOffset::default(),
            tuples: BoundedMap::default(),
            saved: BTreeMap::new(),
            captures_left: CAPTURES_PER_ROUND,
            index_written: Time::default(),
            failures: 0,
            is_failing: false,
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.folder.size()
    }

    pub(super) fn failures(&self) -> u64 {
        self.failures
    }

    fn date(&self, time: Time) -> jiff::Timestamp {
        self.clock_offset.to_wall(time).timestamp()
    }

    pub(super) fn record(&mut self, record: &Record) {
        match record {
            Record::Start(start) => self.node.clone_from(&start.node),
            Record::Fact(_, Fact::ClockOffset(offset)) => self.clock_offset = *offset,
            _ => {}
        }
        self.now = self.now.max(record.time());
        self.history.push(TraceId::default(), record);
    }

    pub(super) fn packet(&mut self, traced: &TracedPacket) {
        let known = self.tuples.get_or_insert_mut(traced.flow_id, Vec::new);
        for tuple in traced.tuples() {
            if known.len() < MAX_TUPLES && !known.contains(&tuple) {
                known.push(tuple);
            }
        }
    }

    /// Saves a capture of a finding that is announced, and returns its path. A finding that has turned out to be part
    /// of another loses its own capture, and gets the other's path.
    pub(super) fn finding(&mut self, finding: &Finding) -> Option<PathBuf> {
        if let Some(other) = finding.same_as {
            if let Some(own) = self.saved.remove(&finding.id)
                && let Err(error) = self.folder.remove(&own.name)
            {
                self.report_error(&error);
            }
            return self.folder.path_of(&self.saved.get(&other)?.name);
        }
        let name = index::capture_name(self.date(self.now), finding.id.0);
        let new = CaptureProgress {
            name,
            rewrite_at: None,
            replayed: Replayed::default(),
            is_pending: true,
        };
        let saved = self.saved.entry(finding.id).or_insert(new);
        saved.rewrite_at = Some(self.now + COMPLETE_AFTER);
        self.save(finding);
        self.update_entry(finding, FindingState::Open);
        self.folder.path_of(&self.saved.get(&finding.id)?.name)
    }

    pub(super) fn resolved(&mut self, finding: &Finding) {
        self.update_entry(finding, FindingState::Resolved);
        self.count_if_pending(finding.id);
        self.saved.remove(&finding.id);
    }

    /// Writes the captures that are due, and the index. `open` is sorted by id.
    pub(super) fn round(&mut self, now: Time, open: &[&Finding]) {
        self.captures_left = CAPTURES_PER_ROUND;
        if self.folder.take_restored() {
            self.save_again(now);
        }
        let mut by_priority = open.to_vec();
        by_priority.sort_by_key(|finding| Reverse(finding.callee));
        for finding in by_priority {
            let Some(saved) = self.saved.get_mut(&finding.id) else { continue };
            let Some(rewrite_at) = saved.rewrite_at else { continue };
            let is_last_try = rewrite_at <= now;
            // It has no file yet, since its round had no captures left, or one that does not reproduce the finding.
            let is_worth_retrying =
                saved.replayed.likeness(finding) < Likeness::Same && !self.is_failing;
            // Half of a round's captures are left for the findings that are announced during it.
            if (is_last_try || is_worth_retrying) && self.captures_left > CAPTURES_PER_ROUND / 2 {
                saved.rewrite_at.take_if(|_| is_last_try);
                self.save(finding);
                if is_last_try {
                    self.count_if_pending(finding.id);
                }
            }
        }
        if now.since(self.index_written) >= INDEX_EVERY {
            self.index_written = now;
            open.iter().for_each(|finding| self.update_entry(finding, FindingState::Open));
            let is_open = |id: &FindingId| open.binary_search_by_key(id, |it| it.id).is_ok();
            for (_, ended) in self.saved.extract_if(.., |id, _| !is_open(id)) {
                self.folder.end(&ended.name);
                self.failures += u64::from(ended.is_pending);
            }
            self.write_index();
        }
    }

    pub(super) fn finish(&mut self, driver: &Driver) {
        let mut by_priority: Vec<_> = driver.open_findings().collect();
        by_priority.sort_by_key(|finding| (Reverse(finding.callee), finding.id));
        for finding in by_priority {
            if matches!(self.saved.get(&finding.id), Some(saved) if saved.rewrite_at.is_some()) {
                self.save(finding);
            }
            self.update_entry(finding, FindingState::Ended);
        }
        self.folder.end_all();
        self.write_index();
    }

    fn save(&mut self, finding: &Finding) {
        let reserved =
            if finding.callee == DestinationRank::Service { 0 } else { RESERVED_FOR_SERVICES };
        if self.captures_left <= reserved {
            return;
        }
        self.captures_left -= 1;
        match self.cut_and_save(finding) {
            Ok(true) => {
                self.saved.entry(finding.id).and_modify(|saved| saved.is_pending = false);
                if std::mem::take(&mut self.is_failing) {
                    (self.notify)("Captures are being saved again.");
                }
            }
            Ok(false) => {}
            Err(error) => {
                self.count_if_pending(finding.id);
                self.report_error(&error);
            }
        }
    }

    /// Counts a finding as a failure if it has no capture. Each is counted only once.
    fn count_if_pending(&mut self, id: FindingId) {
        if let Some(saved) = self.saved.get_mut(&id) {
            self.failures += u64::from(std::mem::take(&mut saved.is_pending));
        }
    }

    /// After the folder was deleted or emptied, makes the lost captures due again, from what the history still holds.
    fn save_again(&mut self, now: Time) {
        for saved in self.saved.values_mut().filter(|it| self.folder.path_of(&it.name).is_none()) {
            (saved.rewrite_at, saved.replayed) = (Some(now), Replayed::default());
        }
    }

    /// False if nothing was written: the new capture is no better than the saved one, or the folder has no room.
    fn cut_and_save(&mut self, finding: &Finding) -> io::Result<bool> {
        // Saving a capture that the folder has evicted would only evict another.
        let was_evicted = |it: &CaptureProgress| {
            it.replayed.likeness(finding) >= Likeness::SameCode
                && self.folder.path_of(&it.name).is_none()
        };
        if self.saved.get(&finding.id).is_some_and(was_evicted) {
            return Ok(false);
        }
        let flows =
            finding.flows.iter().filter_map(|flow| self.tuples.peek(flow)).take(SAVED_FLOWS);
        // An answered flow may have disproved a cause. Without that flow, the replay would name that cause again.
        let answered = finding.remarks.iter().filter_map(|remark| match remark {
            Remark::DisprovingFlow(against) => self.tuples.peek(&against.flow),
            _ => None,
        });
        let flows = flows.chain(answered);
        let since = Some(finding.first_seen).filter(|_| finding.witness.is_none());
        let own = ExcerptFilter {
            tuples: flows.flatten().copied().collect(),
            since,
            ..ExcerptFilter::default()
        };
        let servers = finding
            .witness
            .iter()
            .flat_map(|it| [it.service.at.address, it.backend.at.address])
            .collect();
        let wider = ExcerptFilter { servers, ..own.clone() };
        let Some(saved) = self.saved.get_mut(&finding.id) else { return Ok(false) };
        let excerpts = [own, wider].into_iter().filter_map(|wanted| self.history.cut(&wanted));
        let Some((excerpt, replayed)) = best_excerpt(excerpts, finding)? else { return Ok(false) };
        if replayed.likeness(finding) < saved.replayed.likeness(finding) {
            return Ok(false);
        }
        let capture = excerpt.to_capture()?;
        self.captures_left = self.captures_left.saturating_sub(capture.len() / BYTES_PER_CAPTURE);
        let outcome = self.folder.save(&saved.name, &capture, finding.callee);
        saved.replayed = if outcome.is_ok() { replayed } else { Replayed::default() };
        outcome
    }

    fn update_entry(&mut self, finding: &Finding, state: FindingState) {
        let Some(saved) = self.saved.get(&finding.id) else { return };
        let mut addresses: Vec<_> = finding
            .witness
            .iter()
            .flat_map(|it| [it.service.at, it.backend.at])
            .map(|it| it.to_string())
            .collect();
        addresses.dedup();
        let (culprit, remedy) = tracer_output::culprit_and_remedy(finding);
        self.folder.update_entry(IndexEntry {
            node: self.node.clone(),
            id: finding.id.0,
            code: finding.code().to_string(),
            severity: finding.severity.to_string(),
            state,
            message: tracer_output::message_and_fix(finding).0,
            culprit: culprit.map(|CulpritText { kind, node, pod, text }| index::Culprit {
                kind: kind.to_string(),
                node,
                pod,
                text,
            }),
            remedy: remedy.map(|RemedyText { node, commands }| index::Remedy { node, commands }),
            addresses,
            flows: finding.flow_count,
            first_seen: self.date(finding.first_seen),
            last_seen: self.date(finding.last_seen),
            capture: saved.name.clone(),
            callee: finding.callee,
        });
    }

    fn write_index(&mut self) {
        if let Err(error) = self.folder.write_index() {
            self.report_error(&error);
        }
    }

    fn report_error(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.is_failing, true) {
            (self.notify)(&format!(
                "Cannot save captures: {error}. Findings go on without them; make room, or give --dir another folder."
            ));
        }
    }
}
