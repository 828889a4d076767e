//! Answers a question from traces, and writes the answer.

use std::io;

use anyhow::{Context, Result};
use tracer_analysis::{DriverOptions, Output, TracedPacket};
use tracer_model::{
    cluster::Unresolved,
    facts::Facts,
    finding::{Code, Finding, FlowId, Remark},
    record::{Fact, LostEvents, OwnCall, Record, Start},
    time::Time,
};
use tracer_objects::Manifests;
use tracer_reach::{Answer, KnownNode, KnownNodes, Question, QuestionError, TraceDigest, Verdict};
use tracer_replay::{RecordSource, ReplayMessage};
use tracer_terminal::{
    StdStream, console,
    results::{self, OutputFormat, OutputStyle},
};

use super::{objects, usage};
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
    let mut answer =
        predict(question, &nodes, evidence.has_calls).map_err(|error| evidence.explain(error))?;
    if evidence.has_calls {
        answer = observe(question, &nodes, answer, &evidence.traces, style, stream)?;
    }
    // Freeing a large node's rules takes a tenth of a second, and the program is about to end.
    std::mem::forget((nodes, evidence));
    write(&answer, style, stream)
}

/// The nodes' answer is given only where the objects allow the call, and nothing that they would change stops it on a node.
pub(super) fn show_with_objects(
    question: &Question,
    evidence: &Evidence,
    manifests: &Manifests,
    style: OutputStyle,
    stream: StdStream,
) -> Result<Exit> {
    let nodes = evidence.nodes()?;
    let declared = objects::answer(question, manifests, nodes.directory().clone())?;
    let may_be_changed = |finding: &Finding| {
        finding.object.is_some()
            || finding.code() == Code::NoEndpoints
            || finding.remarks.iter().any(|it| matches!(it, Remark::Policies(_)))
    };
    match predict(question, &nodes, false) {
        Ok(answer)
            if declared.verdict.is_good()
                && declared.findings.is_empty()
                && !answer.findings.iter().any(may_be_changed) =>
        {
            write(&Answer { policy: declared.policy, ..answer }, style, stream)
        }
        _ => objects::show(&declared, style, stream),
    }
}

fn predict(
    question: &Question,
    nodes: &KnownNodes,
    has_calls: bool,
) -> Result<Answer, QuestionError> {
    let client = nodes.client(question)?;
    let destinations = if has_calls {
        nodes.called_destinations()
    } else {
        nodes.destinations(question, &client)?
    };
    nodes.predict(question, &client, &destinations)
}

fn write(answer: &Answer, style: OutputStyle, stream: StdStream) -> Result<Exit> {
    let out = results::writer(stream);
    let written = match style.format {
        OutputFormat::Text => {
            tracer_output::write_answer(out, answer, results::has_colour(stream), style.verbose)
        }
        OutputFormat::Json => tracer_output::write_answer_json(out, answer),
    };
    conclude(written, answer.verdict)
}

/// The exit status is the answer too, also for a reader that has gone.
pub(super) fn conclude(written: io::Result<()>, verdict: Verdict) -> Result<Exit> {
    written.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )?;
    Ok(match verdict {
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
