//! The rows of each list, worst first, as text.

use std::{cmp::Reverse, time::Duration};

use tracer_analysis::{ResponseTimes, Responses};
use tracer_model::finding::{Finding, Severity};

use super::board::{Board, BoardClient, BoardRow, SelectedItem};
use super::flows::BoardFlow;
use crate::{
    text::{TEXT_COLUMN, finding_text},
    wording::{client_name, counted, describe, duration},
};

pub(super) const BACKEND_COLUMNS: [&str; 7] =
    ["SERVICE AND BACKEND", "REQS/S", "REQS", "FAILED", "RESETS", "MEDIAN", "P99"];
pub(super) const CLIENT_COLUMNS: [&str; 6] = ["CLIENT", "REQS", "FAILED", "OPEN", "IDLE", "CALLED"];
pub(super) const FLOW_COLUMNS: [&str; 5] = ["BEGAN", "CLIENT", "BACKEND", "PACKETS", "OUTCOME"];

pub(super) struct Item {
    pub selected: SelectedItem,
    pub cells: Vec<String>,
    /// How bad it is, if it is.
    pub severity: Option<Severity>,
}

impl Item {
    pub(super) fn holds(&self, search: &str) -> bool {
        self.cells.iter().any(|cell| cell.to_lowercase().contains(search))
    }
}

/// The sums of some rows.
#[derive(Default)]
struct Totals {
    rate: f64,
    requests: u64,
    recent_failures: u64,
    failed: u64,
    resets: u64,
    times: Option<ResponseTimes>,
}

impl Totals {
    fn of(rows: &[&BoardRow]) -> Self {
        let (mut totals, mut responses) = (Self::default(), Responses::default());
        for BoardRow { counts, rates, .. } in rows {
            totals.rate += rates.requests_per_second();
            totals.requests += counts.requests.total;
            totals.recent_failures += rates.recent_failures();
            totals.failed += counts.requests.failed();
            totals.resets += counts.resets;
            responses.add(&counts.responses);
        }
        Self { times: responses.times(), ..totals }
    }

    /// Response times count by their order of magnitude, so that like rows keep their places.
    fn badness(&self) -> Reverse<(u64, u64, u64, Option<u32>)> {
        let slowness = self.times.and_then(|times| times.p99.as_millis().checked_ilog10());
        Reverse((self.recent_failures, self.failed, self.resets, slowness))
    }

    fn item(&self, selected: SelectedItem, name: String) -> Item {
        let time = |pick: fn(ResponseTimes) -> Duration| {
            self.times.map_or("-".to_owned(), |times| duration(pick(times)).to_string())
        };
        let decimals = if self.rate < 100.0 { 1 } else { 0 };
        let rate = format!("{:.decimals$}", self.rate);
        let [requests, failed, resets] = [self.requests, self.failed, self.resets].map(short_count);
        let severity = match self {
            Self { recent_failures: 1.., .. } => Some(Severity::Error),
            Self { failed: 1.., .. } | Self { resets: 1.., .. } => Some(Severity::Warning),
            _ => None,
        };
        let cells =
            vec![name, rate, requests, failed, resets, time(|it| it.median), time(|it| it.p99)];
        Item { selected, cells, severity }
    }
}

/// In six characters at most.
fn short_count(count: u64) -> String {
    match count {
        0..1_000_000 => count.to_string(),
        1_000_000..100_000_000 => format!("{}k", count / 1000),
        _ => format!("{}M", count / 1_000_000),
    }
}

/// A search for a service keeps its backends, and one for a backend keeps its service.
pub(super) fn backends(board: &Board, search: &str) -> impl Iterator<Item = Item> {
    let rows: Vec<_> = board.rows.values().collect();
    let mut services = Vec::new();
    for rows in rows.chunk_by(|one, other| one.counts.service == other.counts.service) {
        let (service, totals) = (rows[0].counts.service, Totals::of(rows));
        let head = totals.item(SelectedItem::Service(service), rows[0].service.clone());
        let translated = rows.iter().filter(|row| rows.len() > 1 || row.counts.backend != service);
        let mut backends: Vec<_> = translated.map(|row| (Totals::of(&[row]), row)).collect();
        backends.sort_by_key(|(totals, _)| totals.badness());
        let mut items: Vec<_> = backends
            .iter()
            .map(|(totals, row)| {
                let backend = row.counts.backend;
                let name = if backend == service { "no backend" } else { &row.backend };
                totals.item(SelectedItem::Backend { service, backend }, format!("  → {name}"))
            })
            .filter(|item| head.holds(search) || item.holds(search))
            .collect();
        if head.holds(search) || !items.is_empty() {
            items.insert(0, head);
            services.push((totals.badness(), items));
        }
    }
    services.sort_by_key(|(badness, _)| *badness);
    services.into_iter().flat_map(|(_, items)| items)
}

pub(super) fn clients(board: &Board, search: &str) -> Vec<Item> {
    let item = |BoardClient { counts, called }: &BoardClient| {
        let numbers =
            [counts.requests, counts.failed_requests, counts.open, counts.idle].map(short_count);
        Some(Item {
            selected: SelectedItem::Client(*counts.addresses.first()?),
            cells: [client_name(counts)]
                .into_iter()
                .chain(numbers)
                .chain([called.clone()])
                .collect(),
            severity: (counts.failed_requests > 0).then_some(Severity::Warning),
        })
    };
    board.clients.iter().filter_map(item).filter(|item| item.holds(search)).collect()
}

/// While the trace runs only the open ones are listed, and afterwards all.
pub(super) fn findings(board: &Board, search: &str) -> Vec<Item> {
    let mut findings: Vec<_> =
        board.findings.values().filter(|it| board.has_ended || it.resolved.is_none()).collect();
    findings.sort_by_key(|it| (it.resolved.is_some(), Reverse((it.severity, it.id))));
    let item = |finding: &Finding| {
        let state = finding.resolved.map_or(finding.severity.to_string(), |_| "resolved".into());
        let (code, flows) = (finding.code(), counted(finding.flow_count, "flow"));
        Item {
            selected: SelectedItem::Finding(finding.id),
            cells: vec![format!("{state}[{code}] in {flows}: {}", describe(finding).message)],
            severity: Some(finding.severity)
                .filter(|it| *it > Severity::Info && finding.resolved.is_none()),
        }
    };
    findings.into_iter().map(item).filter(|item| item.holds(search)).collect()
}

/// Those with a finding come first, and the newest first among equals.
pub(super) fn flows(board: &Board, of: SelectedItem, search: &str) -> Vec<Item> {
    let item = |(id, flow): (_, &BoardFlow)| {
        let finding = flow.finding.and_then(|id| board.findings.get(&id));
        let outcome = match finding {
            Some(finding) => finding.code().to_string(),
            None if flow.is_answered => "answered".to_owned(),
            None => "no answer seen".to_owned(),
        };
        let (client, backend) = (flow.client.clone(), flow.backend.clone());
        let began = board.clock.show(flow.began);
        Item {
            selected: SelectedItem::Flow(id),
            cells: vec![began, client, backend, short_count(flow.packets), outcome],
            severity: finding.map(|it| it.severity).filter(|it| *it > Severity::Info),
        }
    };
    let mut items: Vec<_> =
        board.flows_of(of).map(item).filter(|item| item.holds(search)).collect();
    items.reverse();
    items.sort_by_key(|item| Reverse(item.severity));
    items
}

pub(super) fn title(board: &Board, selected: SelectedItem) -> String {
    match selected {
        SelectedItem::Service(service) => {
            let row = board.rows.values().find(|row| row.counts.service == service);
            format!("Flows to {}", row.map_or(service.to_string(), |row| row.service.clone()))
        }
        SelectedItem::Backend { service, backend } => match board.rows.get(&(service, backend)) {
            Some(row) => format!("Flows to {} → {}", row.service, row.backend),
            None => format!("Flows to {service} → {backend}"),
        },
        SelectedItem::Client(address) => {
            format!("Flows from {}", board.client(address).map_or(address.to_string(), client_name))
        }
        SelectedItem::Finding(id) => format!("Finding {id}"),
        SelectedItem::Flow(id) => match board.flows.all.get(&id) {
            Some(BoardFlow { ends, client, .. }) => {
                format!("#{} {} {client} → {}", id.0, ends.original.proto, ends.service())
            }
            None => format!("#{}", id.0),
        },
    }
}

/// A flow's path with its finding, or a finding with the path of one of its flows. Each line has the column that
/// it goes on in if it has to be wrapped.
pub(super) fn details(board: &Board, selected: SelectedItem) -> Vec<(String, usize)> {
    const FINDING_INDENT: usize = 8;
    let flow = board.flows_of(selected).next().map(|(_, flow)| flow);
    let finding = match selected {
        SelectedItem::Finding(id) => Some(id),
        _ => flow.and_then(|flow| flow.finding),
    };
    let finding = finding.and_then(|id| board.findings.get(&id));
    let finding = finding.and_then(|it| finding_text(it, &board.clock).ok()).unwrap_or_default();
    let path = flow.map_or("Its packets are no longer kept.".to_owned(), |flow| flow.lines.text());
    let mut parts = [(path, TEXT_COLUMN), (finding, FINDING_INDENT)];
    if let SelectedItem::Finding(_) = selected {
        parts.reverse();
    }
    let mut lines = Vec::new();
    for (text, indent) in parts.iter().filter(|(text, _)| !text.is_empty()) {
        if !lines.is_empty() {
            lines.push((String::new(), 0));
        }
        lines.extend(text.lines().map(|line| (line.to_owned(), *indent)));
    }
    lines
}
