//! The answer of `why`: its predicted `event`s, its `finding`s and its `verdict`.

use std::io::{self, Write};

use serde_json::json;
use tracer_analysis::Output;
use tracer_model::finding::PolicyVerdict;
use tracer_reach::{Answer, AnswerBasis, CallCounts, ObjectAnswer, PredictedPath, PredictedStep};

use super::{AsString, Json, JsonEnd, JsonTuple, ObjectWriter, instant};
use crate::wording::{policies, verdicts};

/// After `--call`, the trace's own events come before, and the predicted ones are left out.
pub fn write_answer_json(out: impl Write, answer: &Answer) -> io::Result<()> {
    let mut json = Json::new(out);
    let mut packets = 0;
    for path in answer.paths.iter().filter(|_| answer.calls.is_empty()) {
        path.steps.iter().try_for_each(|step| event(&mut json.out, answer, path, step, packets))?;
        packets += path.steps.last().map_or(0, |it| it.packet);
    }
    answer.findings.iter().try_for_each(|it| json.finding(it))?;
    let paths = answer.paths.iter().map(|path| {
        json!({
            "service": JsonEnd::of(&path.called, true),
            "backend": JsonEnd::of(&path.backend, true),
            "verdict": path.verdict,
            "message": verdicts::path_end(path, answer.has_several_nodes),
        })
    });
    let tally = |it: &CallCounts| json!({"answered": it.answered, "failed": it.failed});
    let calls = answer.calls.iter().map(|row| {
        json!({
            "service": JsonEnd::of(&row.called, true),
            "backend": JsonEnd::of(&row.backend, true),
            "verdict": row.observed(),
            "differs": row.differs(),
            "calls": tally(&row.to_destination),
            "direct_calls": tally(&row.direct),
        })
    });
    ObjectWriter::begin(&mut json.out, "verdict")?
        .field("verdict", answer.verdict)?
        .field("basis", answer.basis)?
        .field("policy", policy(answer.policy.as_ref()))?
        .maybe("policy_message", answer.policy.as_ref().map(policies::verdict))?
        .field("message", verdicts::verdict(answer))?
        .field("client", JsonEnd::of(&answer.client, false))?
        .field("predicted", Vec::from_iter(paths))?
        .maybe("observed", Some(Vec::from_iter(calls)).filter(|it| !it.is_empty()))?
        .maybe("unresolved", answer.unresolved.as_ref())?
        .end()?;
    json.out.flush()
}

pub fn write_object_answer_json(out: impl Write, answer: &ObjectAnswer) -> io::Result<()> {
    let mut json = Json::new(out);
    answer.findings.iter().try_for_each(|it| json.finding(it))?;
    let calls = answer.calls.iter().map(|(call, verdict)| {
        json!({
            "server": policies::end(&call.server),
            "proto": AsString(call.proto),
            "port": call.port,
            "policy": policy(Some(verdict)),
            "message": policies::verdict(verdict),
        })
    });
    ObjectWriter::begin(&mut json.out, "verdict")?
        .field("verdict", answer.verdict)?
        .field("basis", AnswerBasis::Predicted)?
        .field("policy", policy(answer.policy.as_ref()))?
        .maybe("policy_message", answer.policy.as_ref().map(policies::verdict))?
        .field("message", verdicts::object_verdict(answer))?
        .field("declared", Vec::from_iter(calls))?
        .end()?;
    json.out.flush()
}

fn policy(verdict: Option<&PolicyVerdict>) -> &'static str {
    match verdict {
        Some(PolicyVerdict::Allowed) => "allowed",
        Some(PolicyVerdict::Denied(_)) => "denied",
        Some(PolicyVerdict::Unknown(_)) | None => "unknown",
    }
}

/// `earlier` is how many packets the paths before this one have.
fn event(
    out: &mut impl Write,
    answer: &Answer,
    path: &PredictedPath,
    step: &PredictedStep,
    earlier: u32,
) -> io::Result<()> {
    let ends = JsonTuple::from(step.tuple);
    let rule = step.rule.as_ref().map(|it| {
        json!({"backend": it.backend, "table": it.table, "chain": it.chain, "text": it.text, "basis": "inferred"})
    });
    ObjectWriter::begin(out, "event")?
        .field("predicted", true)?
        .field("time", instant(answer.time))?
        .field("node", &step.place.node)?
        .field("flow", path.flow)?
        .field("packet", earlier + step.packet)?
        .field("step", <&str>::from(step.kind))?
        .field("interface", &step.link)?
        .field("proto", AsString(step.tuple.proto))?
        .field("src", ends.src)?
        .field("sport", ends.sport)?
        .field("dst", ends.dst)?
        .field("dport", ends.dport)?
        .field("direction", step.direction)?
        .maybe("src_name", step.source.name.as_ref().map(AsString))?
        .maybe("dst_name", step.destination.name.as_ref().map(AsString))?
        .maybe("pod", step.place.pod.as_ref().and_then(|it| it.name.as_ref()).map(AsString))?
        .maybe("in_pod", step.place.pod.as_ref().map(|_| true))?
        .maybe("before", step.before.map(JsonTuple::from))?
        .maybe("rule", rule)?
        .maybe("peer", step.peer.as_ref().map(|it| it.address))?
        .end()
}
