//! Cuts the flows that the user chooses out of captures.
//!
//! It reads them three times: to diagnose them, to find the records of the chosen flows, and to write those.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Result, bail, ensure};
use jiff::tz::TimeZone;
use tracer_analysis::{DriverOptions, Output, Summary, TracedPacket};
use tracer_capture::{ExcerptFilter, ExcerptPlanner, TraceId, Writer};
use tracer_model::{
    facts::Facts,
    filter::{Filter, UsageError},
    finding::{Finding, FlowId},
    net::Tuple,
    record::{Fact, Observation, Record, Start, View},
    time::Time,
};

use crate::{
    merge::{MergeItem, RecordMerge},
    observer::ReplayObserver,
    run::{Replayed, run},
    source::open,
    time_spec::TimeSpec,
};

/// What to keep of a capture. A flow is kept only if it meets every condition.
pub struct FlowSelection {
    pub filter: Filter,
    pub since: Option<TimeSpec>,
    pub until: Option<TimeSpec>,
    /// By their numbers in a replay with the same filter.
    pub flows: Vec<FlowId>,
    pub only_failed: bool,
    /// How many bytes to keep of each packet of tcpdump's files. Headers and DNS messages are kept in any case.
    pub snaplen: u16,
}

/// Notes each flow's tuples, and the times that the captures cover.
#[derive(Default)]
struct FlowInventory {
    flows: HashMap<FlowId, Vec<Tuple>>,
    start: Option<Time>,
    end: Time,
}

impl Output for FlowInventory {
    fn ready(&mut self, start: &Start, _: &Facts) -> io::Result<()> {
        self.start = Some(self.start.map_or(start.time, |earlier| earlier.min(start.time)));
        Ok(())
    }

    fn packet(&mut self, traced: &TracedPacket, _: &Facts) -> io::Result<()> {
        let known = self.flows.entry(traced.flow_id).or_default();
        for tuple in traced.tuples() {
            if !known.contains(&tuple) {
                known.push(tuple);
            }
        }
        Ok(())
    }

    fn finding(&mut self, _: &Finding) -> io::Result<()> {
        Ok(())
    }

    fn summary(&mut self, summary: &Summary, _: &Facts) -> io::Result<()> {
        self.end = summary.end.time;
        Ok(())
    }
}

/// Writes the selected flows to `out`. `paths` are read three times, so they cannot be pipes.
pub fn cut(
    paths: &[PathBuf],
    selection: &FlowSelection,
    out: impl Write,
    observer: &mut dyn ReplayObserver,
) -> Result<Replayed> {
    let view = View { only_drops: selection.filter.drops, limit: None };
    let options = DriverOptions {
        filter: selection.filter.clone(),
        view,
        as_recorded: false,
        lists_harmed_flows: true,
        slowest: 0,
    };
    let mut inventory = FlowInventory::default();
    let replayed = run(open(paths)?, options, &mut inventory, observer)?;
    let mut wanted = select(selection, inventory, &replayed.harmed_flows)?;
    if replayed.status.nodes > 1 {
        wanted.since = wanted.within.as_ref().map(|times| *times.start());
        wanted.keeps_silence = true;
    }

    let mut plans = BTreeMap::new();
    // Only tcpdump's packets are truncated. viptrace's own captures had their snaplen applied when they were made.
    let mut from_tcpdump = HashSet::new();
    for_each_record(paths, |trace, record| {
        if matches!(record, Record::Fact(_, Fact::PacketsOnly)) {
            from_tcpdump.insert(trace);
        }
        plans.entry(trace).or_insert_with(|| ExcerptPlanner::new(&wanted)).see(record);
        Ok(())
    })?;
    let mut cuts: BTreeMap<_, _> =
        plans.into_iter().filter_map(|(trace, plan)| Some((trace, plan.into_cut()?))).collect();
    ensure!(!cuts.is_empty(), "no packet of the chosen flows lies between those times");

    let (mut writer, mut excerpt) = (Writer::new(out), Vec::new());
    for_each_record(paths, |trace, record| {
        if let Some(cut) = cuts.get_mut(&trace) {
            cut.take(record, &mut excerpt);
        }
        excerpt.drain(..).try_for_each(|mut record| {
            if let Record::Observation(Observation { bytes, headers, .. }) = &mut record
                && from_tcpdump.contains(&trace)
            {
                bytes.truncate(headers.length_without_payload(bytes).max(selection.snaplen.into()));
            }
            writer.write_from(trace, &record)
        })
    })?;
    cuts.iter().try_for_each(|(trace, cut)| writer.write_from(*trace, &cut.end()))?;
    Ok(replayed)
}

fn select(
    selection: &FlowSelection,
    FlowInventory { mut flows, start, end }: FlowInventory,
    harmed: &[FlowId],
) -> Result<ExcerptFilter> {
    if let Some(absent) = selection.flows.iter().find(|flow| !flows.contains_key(flow)) {
        bail!(UsageError(format!(
            "there is no flow {}; `viptrace read -v` gives each flow's number",
            absent.0
        )));
    }
    let harmed: HashSet<_> = harmed.iter().collect();
    flows.retain(|flow, _| {
        (selection.flows.is_empty() || selection.flows.contains(flow))
            && (!selection.only_failed || harmed.contains(flow))
    });
    ensure!(
        !flows.is_empty(),
        "no flow of the capture {}",
        if selection.only_failed { "that is chosen has failed" } else { "is chosen" }
    );

    let (span, zone) = (start.unwrap_or(end)..=end, TimeZone::system());
    let time = |spec: Option<TimeSpec>, otherwise| {
        spec.map_or(Ok(otherwise), |it| it.in_capture(&span, &zone)).map_err(UsageError)
    };
    let within = time(selection.since, Time(0))?..=time(selection.until, Time(u64::MAX))?;
    if within.is_empty() || within.start() > span.end() || within.end() < span.start() {
        let [first, last] = [span.start(), span.end()]
            .map(|it| zone.to_datetime(it.timestamp()).strftime("%F %T%.3f").to_string());
        bail!(UsageError(format!(
            "--since and --until leave nothing of the capture, which runs from {first} to {last}"
        )));
    }
    Ok(ExcerptFilter {
        tuples: flows.into_values().flatten().collect(),
        within: Some(within),
        ..ExcerptFilter::default()
    })
}

/// Gives the records of all nodes in the order of their times. Errors are skipped, as the first pass reported them.
fn for_each_record(
    paths: &[PathBuf],
    mut each: impl FnMut(TraceId, &Record) -> io::Result<()>,
) -> Result<()> {
    let mut merge = RecordMerge::new(open(paths)?);
    let mut consume = |next: MergeItem<'_>, _: &RecordMerge| match next {
        MergeItem::Record(node, record) => each(TraceId(node.0 as u32), record),
        MergeItem::Message(_) => Ok(()),
    };
    while merge.with_next(&mut consume).transpose()?.is_some() {}
    Ok(())
}
