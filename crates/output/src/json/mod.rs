//! One JSON object a line. `docs/json.md` lists the fields; they may be added to but never changed.

mod answer;
mod audit;
mod requests;

use std::{
    collections::BTreeMap,
    io::{self, Write},
    net::IpAddr,
};

pub use answer::{write_answer_json, write_object_answer_json};
pub use audit::{AuditFields, write_cluster_audit_json};
pub use requests::outcome_name;
use serde::{Serialize, Serializer};
use serde_json::json;
use tracer_analysis::{
    Counts, Output, Step, StepKind, Summary, TargetChange, TracedNeighbour, TracedPacket,
};
use tracer_model::{
    facts::Facts,
    finding::Finding,
    named::NamedEndpoint,
    net::Tuple,
    packet::{Transport, TunnelKind},
    record::{
        CallState, End, Ending, FlowAuthor, LossCause, LostEvents, OvsEnd, OvsVerdict, Point,
        Start, WatchCounters,
    },
    rule::{Backend, Basis, Explanation, RulePath},
    time::Time,
};

use crate::{
    escape::write_json,
    step::{
        call_error, conntrack_state, ovs_rewrite, ovs_verdict, process, programs, virtual_service,
    },
    wording::{changed, describe, explain_drop, patterns, socket},
};

const FORMAT: u32 = 1;

pub struct Json<W> {
    out: W,
    node: String,
}

/// Serialises as its text.
struct AsString<T>(T);

impl<T: std::fmt::Display> Serialize for AsString<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// Always with nine decimals, so that times sort as text.
fn instant(time: Time) -> impl Serialize {
    AsString(std::fmt::from_fn(move |out| write!(out, "{:.9}", time.timestamp())))
}

/// Writes the fields of one object, leaving out those that have no value.
struct ObjectWriter<'a, W>(&'a mut W);

impl<'a, W: Write> ObjectWriter<'a, W> {
    fn begin(out: &'a mut W, kind: &str) -> io::Result<Self> {
        write!(out, "{{\"type\":\"{kind}\"")?;
        Ok(Self(out))
    }

    fn field(&mut self, name: &str, value: impl Serialize) -> io::Result<&mut Self> {
        [",\"", name, "\":"].into_iter().try_for_each(|part| self.0.write_all(part.as_bytes()))?;
        write_json(&mut *self.0, &value)?;
        Ok(self)
    }

    fn maybe(&mut self, name: &str, value: Option<impl Serialize>) -> io::Result<&mut Self> {
        match value {
            Some(value) => self.field(name, value),
            None => Ok(self),
        }
    }

    fn end(&mut self) -> io::Result<()> {
        self.0.write_all(b"}\n")
    }
}

#[derive(Serialize)]
struct JsonTuple {
    src: IpAddr,
    sport: Option<u16>,
    dst: IpAddr,
    dport: Option<u16>,
}

impl From<Tuple> for JsonTuple {
    fn from(tuple: Tuple) -> Self {
        let port = |port| (tuple.proto.has_ports() && port != 0).then_some(port);
        Self { src: tuple.src, sport: port(tuple.sport), dst: tuple.dst, dport: port(tuple.dport) }
    }
}

#[derive(Serialize)]
struct JsonEnd {
    address: String,
    name: Option<String>,
}

impl JsonEnd {
    /// A client has another port for each call.
    fn of(end: &NamedEndpoint, has_port: bool) -> Self {
        let address = if has_port { end.at.to_string() } else { end.at.address.to_string() };
        Self { address, name: end.name.as_ref().map(ToString::to_string) }
    }
}

#[derive(Serialize)]
struct JsonRule<'a> {
    backend: Backend,
    table: &'a str,
    chain: &'a str,
    text: &'a str,
    comment: Option<&'a str>,
    policy: bool,
    path: Vec<&'a str>,
    jumps: Vec<&'a str>,
    basis: Basis,
    candidates: Vec<JsonRule<'a>>,
}

impl<'a> JsonRule<'a> {
    fn of_rule_path(rule_path: &'a RulePath, basis: Basis) -> Self {
        Self {
            backend: rule_path.backend,
            table: &rule_path.table,
            chain: &rule_path.rule.chain,
            text: &rule_path.rule.text,
            comment: rule_path.rule.comment.as_deref(),
            policy: rule_path.policy,
            path: rule_path.chains().collect(),
            jumps: rule_path.jumps.iter().map(|jump| jump.text.as_str()).collect(),
            basis,
            candidates: Vec::new(),
        }
    }

    fn new(rule: &'a Explanation) -> Self {
        let candidates =
            rule.candidates.iter().map(|rule_path| Self::of_rule_path(rule_path, rule.basis));
        Self { candidates: candidates.collect(), ..Self::of_rule_path(&rule.rule_path, rule.basis) }
    }
}

fn openflow(verdict: &OvsVerdict) -> serde_json::Value {
    let flow = verdict.flow.as_ref();
    let (acl, load_balancer) = match &verdict.author {
        Some(FlowAuthor::Acl(acl)) => {
            (Some(json!({ "name": acl.name, "match": acl.matches })), None)
        }
        Some(FlowAuthor::EmptyLoadBalancer(balancer)) => (None, Some(&balancer.name)),
        None => (None, None),
    };
    json!({
        "bridge": verdict.bridge,
        "table": verdict.table,
        "end": match verdict.end {
            OvsEnd::Drop => "drop",
            OvsEnd::TableMiss => "table-miss",
            OvsEnd::Failed(_) => "failed-action",
            OvsEnd::Controller => "controller",
            OvsEnd::Unresolved => "unresolved",
        },
        "priority": flow.map(|flow| flow.priority),
        "match": flow.map(|flow| &flow.matches),
        "cookie": flow.map(|flow| format!("{:#x}", flow.cookie)),
        "actions": flow.map(|flow| &flow.actions),
        "logical_flow": verdict.logical_flow.as_ref().map(|flow| {
            json!({ "stage": flow.stage, "priority": flow.priority, "match": flow.matches, "actions": flow.actions })
        }),
        "acl": acl,
        "load_balancer": load_balancer,
    })
}

pub fn loss_name(cause: LossCause) -> &'static str {
    match cause {
        LossCause::RingBuffer => "ring-buffer",
        LossCause::ProbeTable => "probe-table",
        LossCause::FlowTable => "flow-table",
        LossCause::MissedProbe => "missed-probe",
        LossCause::Capture => "capture",
        LossCause::Output => "output",
    }
}

impl<W: Write> Json<W> {
    pub fn new(out: W) -> Self {
        Self { out, node: String::new() }
    }

    fn line(&mut self, kind: &'static str, fields: impl Serialize) -> io::Result<()> {
        #[derive(Serialize)]
        struct TypedLine<T> {
            r#type: &'static str,
            #[serde(flatten)]
            fields: T,
        }
        write_json(&mut self.out, &TypedLine { r#type: kind, fields })?;
        self.out.write_all(b"\n")?;
        self.out.flush()
    }

    fn event(&mut self, step: &Step, traced: &TracedPacket, facts: &Facts) -> io::Result<()> {
        let hit = &traced.packet.hits[step.hit];
        let (headers, ends) = (&hit.headers, JsonTuple::from(step.tuple));
        let has_flags = matches!(headers.transport, Transport::Tcp { .. } | Transport::Sctp { .. });
        let programs = programs(step, traced);
        let mut event = ObjectWriter::begin(&mut self.out, "event")?;
        event
            .field("time", instant(step.time))?
            .field("node", traced.node.unwrap_or(&self.node))?
            .field("flow", traced.flow_id)?
            .field("packet", traced.packet_id)?
            .field("step", <&str>::from(step.kind))?
            .field("interface", step.link.map(|link| facts.link_name(link)))?
            .field("proto", AsString(step.tuple.proto))?
            .field("src", ends.src)?
            .field("sport", ends.sport)?
            .field("dst", ends.dst)?
            .field("dport", ends.dport)?
            .field("direction", traced.hop.direction)?
            .field("length", headers.length)?
            .maybe("flags", has_flags.then(|| headers.transport.label()))?
            .maybe("gso_size", (hit.at.gso_size != 0).then_some(hit.at.gso_size))?
            .maybe("src_name", facts.name(step.tuple.source()).map(AsString))?
            .maybe("dst_name", facts.name(step.tuple.destination()).map(AsString))?
            .maybe("pod", step.link.and_then(|link| facts.pod_behind(link)).map(AsString))?
            .maybe("before", step.before.map(JsonTuple::from))?
            .maybe("rule", step.rule().map(JsonRule::new))?
            .maybe("dns", traced.packet.dns.as_deref())?
            .maybe("spare", (step.spare || step.kind == StepKind::Drop).then_some(step.spare))?
            .maybe("process", process(step, traced, facts))?
            .maybe(
                "on_behalf_of",
                traced
                    .flow
                    .proxied
                    .as_deref()
                    .filter(|_| step.kind == StepKind::Connect)
                    .map(requests::proxied_call),
            )?
            .maybe("error", call_error(step, traced).map(<&str>::from))?
            .maybe("in_pod", Some(true).filter(|_| step.in_pod))?
            .maybe("program", programs.first())?
            .maybe("programs", Some(programs).filter(|all| all.len() > 1))?;
        if let Some(CallState::Denied(errno) | CallState::Failed(errno)) = call_error(step, traced)
        {
            event.field("errno", errno)?;
        }
        if let Transport::Tcp { seq, ack, window, .. } = headers.transport
            && hit.at.point != Point::Unsent
        {
            event
                .field("seq", seq)?
                .field("ack", ack)?
                .field("window", window)?
                .field("retransmission", traced.hop.is_retransmission)?;
        }
        if let Some(error) = headers.error() {
            let meaning = AsString(error.meaning);
            event.field(
                "icmp",
                json!({ "type": error.kind, "code": error.code, "meaning": meaning }),
            )?;
        }
        if let Some(service) = virtual_service(step, facts) {
            let (address, server) = (AsString(service.address), AsString(step.tuple.destination()));
            event.field("ipvs", json!({ "service": address, "scheduler": service.scheduler, "real_server": server }))?;
        }
        if let Some(rewrite) = ovs_rewrite(step, traced, facts) {
            let load_balancer = rewrite.load_balancer.map(|balancer| &balancer.name);
            event.field("ovs", json!({ "zone": rewrite.zone, "load_balancer": load_balancer }))?;
        }
        event.maybe("openflow", ovs_verdict(step, traced).map(openflow))?;
        if let Some(tunnel) = step.tunnel {
            let outer = tunnel.outer;
            let spi = if let TunnelKind::Ipsec { spi } = tunnel.kind { Some(spi) } else { None };
            let port = if outer.proto.has_ports() { Some(outer.dport) } else { None };
            let is_inbound = step.kind == StepKind::Decap
                || (step.kind != StepKind::Encap && !facts.is_local(outer.src));
            event
                .field("tunnel", tunnel.kind.name())?
                .field("peer", if is_inbound { outer.src } else { outer.dst })?
                .field("port", port)?
                .field("vni", tunnel.kind.vni())?
                .maybe("spi", spi)?
                .field("outer", JsonTuple::from(outer))?;
        }
        match (step.kind, &hit.at.point) {
            (StepKind::Conntrack, _) => {
                let entry = hit.at.tracking.entry();
                event
                    .field("state", conntrack_state(step, traced))?
                    .maybe("original", entry.map(|entry| JsonTuple::from(entry.original)))?
                    .maybe("reply", entry.map(|entry| JsonTuple::from(entry.reply)))?
                    .maybe("reason", traced.hop.ct_invalid.as_deref())?
                    .maybe("clash", traced.hop.clashed.then_some(true))?;
            }
            (StepKind::Drop, Point::Drop(dropped)) => {
                event
                    .field("reason", &dropped.reason)?
                    .field("explanation", explain_drop(dropped))?
                    .field("function", &dropped.function)?
                    .field("in_pod", dropped.in_pod)?
                    .maybe("stack", Some(&dropped.stack).filter(|stack| !stack.is_empty()))?
                    .maybe("cilium", dropped.program.as_ref().and_then(|drop| drop.cilium))?;
            }
            (StepKind::Function, _) => {
                event.field("function", &step.function)?;
            }
            (StepKind::Upcall, Point::Upcall { is_miss }) => {
                event.field("miss", is_miss)?;
            }
            (StepKind::Egress, _) => {
                event.maybe("flooded", traced.packet.was_flooded().then_some(true))?;
            }
            _ => {}
        }
        event.end()
    }
}

impl<W: Write> Output for Json<W> {
    fn ready(&mut self, start: &Start, _: &Facts) -> io::Result<()> {
        self.node.clone_from(&start.node);
        let Start { node, kernel, probes, time, .. } = start;
        let time = AsString(time.timestamp());
        self.line("ready", json!({ "format": FORMAT, "time": time, "node": node, "kernel": kernel, "probes": probes }))
    }

    fn packet(&mut self, traced: &TracedPacket, facts: &Facts) -> io::Result<()> {
        traced.steps.iter().try_for_each(|step| self.event(step, traced, facts))
    }

    fn neighbour(&mut self, traced: &TracedNeighbour, facts: &Facts) -> io::Result<()> {
        let (packet, message) = (&traced.packet, &traced.packet.message);
        ObjectWriter::begin(&mut self.out, "neighbour")?
            .field("time", instant(packet.time))?
            .field("node", traced.node.unwrap_or(&self.node))?
            .field("step", if packet.is_outgoing { "egress" } else { "ingress" })?
            .field("interface", facts.link_name(packet.link))?
            .field("proto", if message.target.is_ipv6() { "ndp" } else { "arp" })?
            .field("operation", message.operation)?
            .field("sender", message.sender)?
            .field("sender_mac", AsString(message.sender_mac))?
            .field("target", message.target)?
            .end()
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        if let Some(code) = finding.withdraws {
            self.line("withdrawn", json!({ "id": finding.id, "code": code }))?;
        }
        let wording = describe(finding);
        let evidence: Vec<_> = wording.evidence.iter().map(|(_, text)| text).collect();
        ObjectWriter::begin(&mut self.out, "finding")?
            .field("id", finding.id)?
            .field("code", finding.code())?
            .field("severity", finding.severity)?
            .field("basis", finding.basis)?
            .field("message", &wording.message)?
            .field("evidence", evidence)?
            .field("fix", &wording.fix)?
            .field("culprit", &wording.culprit)?
            .maybe("remedy", wording.remedy.as_ref())?
            .maybe("manifest", wording.manifest.as_ref())?
            .field("node", &finding.seen_on)?
            .maybe("client", finding.ends().map(|[client, ..]| JsonEnd::of(client, false)))?
            .maybe("service", finding.ends().map(|[_, service, _]| JsonEnd::of(service, true)))?
            .maybe("backend", finding.ends().map(|[.., backend]| JsonEnd::of(backend, true)))?
            .field("flows", &finding.flows)?
            .field("first_seen", instant(finding.first_seen))?
            .field("last_seen", instant(finding.last_seen))?
            .maybe("same_as", finding.same_as)?
            .maybe("capture", finding.capture.as_ref().map(|path| AsString(path.display())))?
            .end()?;
        self.out.flush()
    }

    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()> {
        let (id, code, count) = (finding.id, finding.code(), finding.flow_count);
        let time = instant(time);
        self.line("resolved", json!({ "id": id, "code": code, "time": time, "count": count }))
    }

    fn change(&mut self, change: &TargetChange) -> io::Result<()> {
        let [before, after] = [&change.before, &change.after]
            .map(|all| Vec::from_iter(all.iter().map(|it| socket(*it))));
        let (time, subject) = (instant(change.time), changed(&change.subject));
        let fields = json!({ "time": time, "subject": subject, "before": before, "after": after });
        self.line("change", fields)
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        let (time, cause) = (AsString(lost.time.timestamp()), loss_name(lost.cause));
        self.line("lost", json!({ "time": time, "count": lost.count, "cause": cause }))
    }

    fn tick(&mut self, _: Time) -> io::Result<()> {
        self.out.flush()
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        #[derive(Serialize)]
        struct SummaryFields<'a> {
            #[serde(flatten)]
            counts: Counts,
            backends: Vec<serde_json::Value>,
            clients: Vec<serde_json::Value>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            slowest: Vec<serde_json::Value>,
            patterns: Vec<String>,
            findings: Vec<serde_json::Value>,
            #[serde(flatten)]
            end: Option<EndFields<'a>>,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            running: bool,
            #[serde(skip_serializing_if = "Option::is_none")]
            counted: Option<WatchCounters>,
        }
        #[derive(Serialize)]
        struct EndFields<'a> {
            offered: u64,
            delivered: u64,
            probes: &'a BTreeMap<String, u64>,
            ending: Ending,
        }
        let backends = summary.backends.iter().map(|row| requests::backend(row, facts));
        let findings = summary.findings.iter().map(|finding| {
            json!({
                "id": finding.id,
                "code": finding.code(),
                "severity": finding.severity,
                "message": describe(finding).message,
                "flows": finding.flow_count,
                "first_seen": instant(finding.first_seen),
                "last_seen": instant(finding.last_seen),
                "resolved": finding.resolved.map(instant),
            })
        });
        let End { offered, delivered, ref probes, ending, .. } = summary.end;
        let fields = SummaryFields {
            counts: summary.counts,
            backends: backends.collect(),
            clients: summary.clients.iter().map(|it| requests::client(it, facts)).collect(),
            slowest: summary.slowest.iter().map(|it| requests::slow_request(it, facts)).collect(),
            patterns: patterns(summary).collect(),
            findings: findings.collect(),
            end: Some(EndFields { offered, delivered, probes, ending })
                .filter(|_| !summary.is_running),
            running: summary.is_running,
            counted: summary.watch_counters,
        };
        self.line("summary", fields)
    }
}
