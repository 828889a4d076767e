//! Answers a question from traces, and writes the answer.

use std::io;

use anyhow::{Context, Result};
use tracer_analysis::{DriverOptions, Output, TracedPacket};
use tracer_model::{
    cluster::Unresolved,
    facts::Facts,
    finding::{Finding, FlowId},
    record::{Fact, LostEvents, OwnCall, Record, Start},
    time::Time,
};
use tracer_reach::{Answer, KnownNode, KnownNodes, Question, QuestionError, TraceDigest, Verdict};
use tracer_replay::{RecordSource, ReplayMessage};
use tracer_terminal::{
    StdStream, console,
    results::{self, OutputFormat, OutputStyle},
};

use super::usage;
use crate::cli::exit::Exit;

/// Without `-v`, this many of the calls are shown step by step.
const SHOWN_FLOWS: usize = 2;

#[derive(Default)]
pub struct Evidence {
    /// One for each node, with its whole snapshot.
    pub traces: Vec<Vec<Record>>,
    /// The traces hold the calls of `--call`.
    pub has_calls: bool,
    pub preferred_namespace: Option<String>,
    /// Why the API server did not find a name. It has better suggestions than the traces do.
    pub unresolved: Option<Unresolved>,
}

impl Evidence {
    /// Of two snapshots of one node, the later counts.
    pub fn nodes(&self) -> Result<KnownNodes> {
        let mut nodes = Vec::<KnownNode>::new();
        for node in self.traces.iter().filter_map(KnownNode::read) {
            let Some(known) = nodes.iter_mut().find(|it| it.is_same_machine(&node)) else {
                nodes.push(node);
                continue;
            };
            console::tell(&format!("There are two snapshots of {}; the later is used.", node.name));
            if node.time > known.time {
                *known = node;
            }
        }
        KnownNodes::new(nodes, self.preferred_namespace.as_deref())
            .context("no node's snapshot could be taken")
    }

    pub fn explain(&self, error: QuestionError) -> anyhow::Error {
        match (error, &self.unresolved) {
            (
                QuestionError::Unresolved(Unresolved::Unknown { .. } | Unresolved::NoPods { .. }),
                Some(better),
            ) => usage(better.clone().into()),
            (error, _) => usage(error),
        }
    }
}

/// One trace of a node's reading and its packets: the reading's facts go first, its snapshot after the start, and the
/// calls before the end.
pub fn join(reading: Vec<Record>, traced: Vec<Record>, calls: &[OwnCall]) -> Vec<Record> {
    let (mut all, mut snapshot) = (Vec::new(), None);
    for record in reading {
        match record {
            Record::Fact(..) => all.push(record),
            Record::Snapshot(_, whole) => snapshot = Some(whole),
            _ => {}
        }
    }
    for record in traced {
        let time = record.time();
        let whole = snapshot.take_if(|_| matches!(record, Record::Start(_)));
        if matches!(record, Record::End(_)) {
            all.extend(calls.iter().map(|&call| Record::Fact(time, Fact::OwnCall(call))));
        }
        all.push(record);
        all.extend(whole.map(|it| Record::Snapshot(time, it)));
    }
    all
}

pub fn show(
    question: &Question,
    evidence: Evidence,
    style: OutputStyle,
    stream: StdStream,
) -> Result<Exit> {
    let nodes = evidence.nodes()?;
    let predicted = nodes.client(question).and_then(|client| {
        let destinations = if evidence.has_calls {
            nodes.called_destinations()
        } else {
            nodes.destinations(question, &client)?
        };
        nodes.predict(question, &client, &destinations)
    });
    let mut answer = predicted.map_err(|error| evidence.explain(error))?;
    if evidence.has_calls {
        answer = observe(question, &nodes, answer, &evidence.traces, style, stream)?;
    }
    let out = results::writer(stream);
    let written = match style.format {
        OutputFormat::Text => {
            tracer_output::write_answer(out, &answer, results::has_colour(stream), style.verbose)
        }
        OutputFormat::Json => tracer_output::write_answer_json(out, &answer),
    };
    // The exit status is the answer too, also for a reader that has gone.
    written.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )?;
    // Freeing a large node's rules takes a tenth of a second, and the program is about to end.
    std::mem::forget((nodes, evidence));
    Ok(match answer.verdict {
        Verdict::Reachable | Verdict::Leaves => Exit::Finished,
        Verdict::Blocked | Verdict::Partial => Exit::Finding,
        Verdict::Unknown => Exit::Unknown,
    })
}

/// Replays the traces twice: to learn which flows tell the most, and to show those.
fn observe(
    question: &Question,
    nodes: &KnownNodes,
    predicted: Answer,
    traces: &[Vec<Record>],
    style: OutputStyle,
    stream: StdStream,
) -> Result<Answer> {
    let replay = |out: &mut dyn Output, is_first: bool| {
        let sources =
            traces.iter().map(|records| RecordSource::in_memory("the trace", records.clone()));
        let mut tell = |message: ReplayMessage| {
            if is_first {
                console::tell(&message.to_string());
            }
        };
        tracer_replay::run(sources.collect(), DriverOptions::default(), out, &mut tell)
    };
    let mut digest = TraceDigest::default();
    replay(&mut digest, true)?;
    let flows = match style.verbose || style.format == OutputFormat::Json {
        true => digest.flows_of(nodes.own_calls()),
        false => digest.telling_flows(nodes.own_calls()).into_iter().take(SHOWN_FLOWS).collect(),
    };
    match replay(&mut ChosenFlows { flows, inner: results::open(style, stream) }, false) {
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_none_or(|it| it.kind() != io::ErrorKind::BrokenPipe) =>
        {
            return Err(error);
        }
        _ => {}
    }
    Ok(nodes.observe(predicted, &digest, question.host.as_ref().map(|it| &*it.name)))
}

/// Passes on the packets of some flows. The findings are written once, with the answer.
struct ChosenFlows {
    flows: Vec<FlowId>,
    inner: Box<dyn Output>,
}

impl Output for ChosenFlows {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()> {
        self.inner.ready(start, facts)
    }

    fn packet(&mut self, packet: &TracedPacket, facts: &Facts) -> io::Result<()> {
        if self.flows.contains(&packet.flow_id) { self.inner.packet(packet, facts) } else { Ok(()) }
    }

    fn finding(&mut self, _: &Finding) -> io::Result<()> {
        Ok(())
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        self.inner.lost(lost)
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        self.inner.tick(now)
    }
}
