//! All that the screens can show.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use jiff::tz::TimeZone;
use tracer_analysis::{
    BackendStats, ClientStats, Counts, Output, Summary, TargetChange, TracedPacket,
};
use tracer_model::{
    facts::Facts,
    finding::{Finding, FindingId, FlowId},
    net::{Endpoint, Tuple},
    record::Start,
    time::Time,
};

use super::{
    flows::{BoardFlow, BoardFlows},
    rates::Rates,
};
use crate::{
    text::{DisplayClock, PacketFolds},
    wording::{list, target_change},
};

#[derive(Clone)]
pub(super) struct BoardRow {
    pub counts: BackendStats,
    /// These are as they are shown.
    pub service: String,
    pub backend: String,
    pub rates: Rates,
}

#[derive(Clone)]
pub(super) struct BoardClient {
    pub counts: ClientStats,
    /// What it called, as that is shown.
    pub called: String,
}

/// Something that the user can pick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelectedItem {
    Service(Endpoint),
    Backend {
        service: Endpoint,
        backend: Endpoint,
    },
    /// By the lowest address of its workload.
    Client(IpAddr),
    Finding(FindingId),
    Flow(FlowId),
}

#[derive(Clone, Default)]
pub struct Board {
    pub(super) clock: DisplayClock,
    pub(super) subject: String,
    pub(super) nodes: Vec<String>,
    /// When the trace began, and the time of the latest summary.
    pub(super) began: Time,
    pub(super) now: Time,
    pub(super) has_ended: bool,
    pub(super) counts: Counts,
    /// By the service, and then the backend.
    pub(super) rows: BTreeMap<(Endpoint, Endpoint), BoardRow>,
    pub(super) clients: Vec<BoardClient>,
    pub(super) findings: BTreeMap<FindingId, Finding>,
    pub(super) flows: BoardFlows,
    /// The latest line for the user that is no result.
    pub(super) notice: String,
}

impl Board {
    pub fn new(zone: TimeZone) -> Self {
        Self { clock: DisplayClock::new(zone), ..Self::default() }
    }

    pub fn tell(&mut self, notice: &str) {
        notice.clone_into(&mut self.notice);
    }

    /// The tuples of the flows that make up something picked.
    pub fn tuples(&self, selected: SelectedItem) -> impl Iterator<Item = Tuple> {
        self.flows_of(selected).flat_map(|(_, flow)| flow.tuples.iter().copied())
    }

    pub(super) fn flows_of(
        &self,
        selected: SelectedItem,
    ) -> impl Iterator<Item = (FlowId, &BoardFlow)> {
        let all = self.flows.all.iter().map(|(id, flow)| (*id, flow));
        all.filter(move |(id, BoardFlow { ends, finding, .. })| match selected {
            SelectedItem::Service(service) => ends.service() == service,
            // A flow that was seen only inside its backend's pod is counted with the service's.
            SelectedItem::Backend { service, backend } => {
                ends.backend() == backend && (ends.service() == service || !ends.has_dnat())
            }
            SelectedItem::Client(own) => {
                self.client(own).is_some_and(|it| it.addresses.contains(&ends.original.src))
            }
            SelectedItem::Finding(own) => *finding == Some(own),
            SelectedItem::Flow(own) => *id == own,
        })
    }

    pub(super) fn client(&self, address: IpAddr) -> Option<&ClientStats> {
        self.clients.iter().map(|it| &it.counts).find(|it| it.addresses.contains(&address))
    }

    fn note_finding(&mut self, finding: &Finding) {
        for id in &finding.flows {
            let Some(flow) = self.flows.all.get_mut(id) else { continue };
            let has_worse = matches!(flow.finding.and_then(|it| self.findings.get(&it)), Some(it) if it.severity > finding.severity);
            if !has_worse {
                flow.finding = Some(finding.same_as.unwrap_or(finding.id));
            }
        }
        match finding.same_as {
            Some(_) => self.findings.remove(&finding.id),
            None => {
                self.findings.insert(finding.id, Finding { withdraws: None, ..finding.clone() })
            }
        };
    }

    fn note_summary(&mut self, summary: &Summary, facts: &Facts) {
        let named = |at: Endpoint| {
            facts.last_name(at).map_or(at.to_string(), |name| format!("{name} {at}"))
        };
        let mut earlier = std::mem::take(&mut self.rows);
        for counts in &summary.backends {
            let key = (counts.service, counts.backend);
            // Once a trace has ended, its rates are those of all of it.
            let mut rates = match earlier.remove(&key) {
                _ if !summary.is_running => Rates::since(self.began),
                Some(row) => row.rates,
                None => Rates::since(self.now),
            };
            rates.read(summary.end.time, counts);
            let (service, backend) = (named(counts.service), named(counts.backend));
            self.rows.insert(key, BoardRow { counts: counts.clone(), service, backend, rates });
        }
        let client = |counts: &ClientStats| {
            let name =
                |at: &Endpoint| facts.last_name(*at).map_or(at.to_string(), ToString::to_string);
            BoardClient {
                counts: counts.clone(),
                called: list(BTreeSet::from_iter(counts.called.iter().map(name))),
            }
        };
        self.clients = summary.clients.iter().map(client).collect();
        self.findings.clear();
        summary.findings.iter().for_each(|finding| self.note_finding(finding));
        (self.now, self.counts, self.has_ended) =
            (summary.end.time, summary.counts, !summary.is_running);
    }
}

/// Fills a board that another thread shows. It needs the summary so far now and then.
pub struct BoardUpdater {
    board: Arc<Mutex<Board>>,
    folds: PacketFolds,
}

impl BoardUpdater {
    pub fn new(board: Arc<Mutex<Board>>) -> Self {
        Self { board, folds: PacketFolds::default() }
    }
}

fn lock(board: &Mutex<Board>) -> MutexGuard<'_, Board> {
    board.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Output for BoardUpdater {
    fn ready(&mut self, start: &Start, _: &Facts) -> io::Result<()> {
        let mut board = lock(&self.board);
        if board.nodes.is_empty() {
            (board.subject, board.began, board.now) =
                (start.subject.clone(), start.time, start.time);
        }
        board.nodes.push(start.node.clone());
        Ok(())
    }

    fn packet(&mut self, traced: &TracedPacket, facts: &Facts) -> io::Result<()> {
        let Board { flows, clock, .. } = &mut *lock(&self.board);
        flows.see(traced, facts).lines.add(traced, facts, clock, &mut self.folds)
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        lock(&self.board).note_finding(finding);
        Ok(())
    }

    fn change(&mut self, change: &TargetChange) -> io::Result<()> {
        let mut board = lock(&self.board);
        board.notice = format!("{} {}", board.clock.show(change.time), target_change(change));
        Ok(())
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        lock(&self.board).note_summary(summary, facts);
        Ok(())
    }
}
