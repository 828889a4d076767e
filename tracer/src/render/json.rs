//! One JSON object a line. `docs/json.md` lists the fields; they may be added to but never changed.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    net::IpAddr,
};

use serde::{Serialize, Serializer};
use serde_json::json;
use tracer_model::{
    facts::Facts,
    net::Tuple,
    packet::{Transport, TunnelKind},
    record::{Ending, LostEvents, Point, Start},
    rule::{Backend, Basis, Explanation, Trail},
    time::Time,
};

use super::{conntrack_state, virtual_service};
use crate::{
    analysis::{Counts, Output, Passage, Summary},
    diagnose::{Finding, explain_drop, rule_path},
    flow::{Step, StepKind},
};

const FORMAT: u32 = 1;

pub struct Json<W> {
    out: W,
    node: String,
}

/// Serialises as its text.
struct Shown<T>(T);

impl<T: std::fmt::Display> Serialize for Shown<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// Writes the fields of one object, leaving out those that have no value.
struct Object<'a, W>(&'a mut W);

impl<'a, W: Write> Object<'a, W> {
    fn begin(out: &'a mut W, kind: &str) -> io::Result<Self> {
        write!(out, "{{\"type\":\"{kind}\"")?;
        Ok(Self(out))
    }

    fn field(&mut self, name: &str, value: impl Serialize) -> io::Result<&mut Self> {
        [",\"", name, "\":"].into_iter().try_for_each(|part| self.0.write_all(part.as_bytes()))?;
        serde_json::to_writer(&mut *self.0, &value)?;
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
struct Ends {
    src: IpAddr,
    sport: Option<u16>,
    dst: IpAddr,
    dport: Option<u16>,
}

impl From<Tuple> for Ends {
    fn from(tuple: Tuple) -> Self {
        let port = |port| (tuple.proto.has_ports() && port != 0).then_some(port);
        Self { src: tuple.src, sport: port(tuple.sport), dst: tuple.dst, dport: port(tuple.dport) }
    }
}

#[derive(Serialize)]
struct Rule<'a> {
    backend: Backend,
    table: &'a str,
    chain: &'a str,
    text: &'a str,
    comment: Option<&'a str>,
    policy: bool,
    path: Vec<&'a str>,
    jumps: Vec<&'a str>,
    basis: Basis,
    candidates: Vec<Rule<'a>>,
}

impl<'a> Rule<'a> {
    fn of_trail(trail: &'a Trail, basis: Basis) -> Self {
        Self {
            backend: trail.backend,
            table: &trail.table,
            chain: &trail.rule.chain,
            text: &trail.rule.text,
            comment: trail.rule.comment.as_deref(),
            policy: trail.policy,
            path: rule_path(trail).collect(),
            jumps: trail.jumps.iter().map(|jump| jump.text.as_str()).collect(),
            basis,
            candidates: Vec::new(),
        }
    }

    fn new(rule: &'a Explanation) -> Self {
        let candidates = rule.candidates.iter().map(|trail| Self::of_trail(trail, rule.basis));
        Self { candidates: candidates.collect(), ..Self::of_trail(&rule.trail, rule.basis) }
    }
}

impl<W: Write> Json<W> {
    pub fn new(out: W) -> Self {
        Self { out, node: String::new() }
    }

    fn line(&mut self, kind: &'static str, fields: impl Serialize) -> io::Result<()> {
        #[derive(Serialize)]
        struct Line<T> {
            r#type: &'static str,
            #[serde(flatten)]
            fields: T,
        }
        serde_json::to_writer(&mut self.out, &Line { r#type: kind, fields })?;
        self.out.write_all(b"\n")?;
        self.out.flush()
    }

    fn event(&mut self, step: &Step, passage: &Passage, facts: &Facts) -> io::Result<()> {
        let hop = &passage.packet.hops[step.hop];
        let (headers, ends) = (&hop.headers, Ends::from(step.tuple));
        let mut event = Object::begin(&mut self.out, "event")?;
        event
            .field("time", Shown(format_args!("{:.9}", step.time.timestamp())))?
            .field("node", passage.node.unwrap_or(&self.node))?
            .field("flow", passage.flow_id)?
            .field("packet", passage.packet_id)?
            .field("step", step.kind.name())?
            .field("interface", step.link.map(|link| facts.link_name(link)))?
            .field("proto", Shown(step.tuple.proto))?
            .field("src", ends.src)?
            .field("sport", ends.sport)?
            .field("dst", ends.dst)?
            .field("dport", ends.dport)?
            .field("direction", passage.trip.direction)?
            .field("length", headers.length)?
            .maybe(
                "flags",
                matches!(headers.transport, Transport::Tcp { .. } | Transport::Sctp { .. })
                    .then(|| headers.transport.label()),
            )?
            .maybe("gso_size", (hop.at.gso_size != 0).then_some(hop.at.gso_size))?
            .maybe("src_name", facts.name(step.tuple.source()).map(Shown))?
            .maybe("dst_name", facts.name(step.tuple.destination()).map(Shown))?
            .maybe("pod", step.link.and_then(|link| facts.pod_behind(link)).map(Shown))?
            .maybe("before", step.before.map(Ends::from))?
            .maybe("rule", step.rule.as_deref().map(Rule::new))?
            .maybe("dns", passage.packet.dns.as_deref())?
            .maybe("spare", (step.spare || step.kind == StepKind::Drop).then_some(step.spare))?;
        if let Some(error) = headers.error() {
            event.field(
                "icmp",
                json!({ "type": error.kind, "code": error.code, "meaning": Shown(error.meaning) }),
            )?;
        }
        if let Some(service) = virtual_service(step, facts) {
            let (address, server) = (Shown(service.address), Shown(step.tuple.destination()));
            event.field("ipvs", json!({ "service": address, "scheduler": service.scheduler, "real_server": server }))?;
        }
        if let Some(tunnel) = step.tunnel {
            let outer = tunnel.outer;
            let vni =
                if let TunnelKind::Vxlan { vni, .. } = tunnel.kind { Some(vni) } else { None };
            let is_inbound = step.kind == StepKind::Decap
                || (step.kind != StepKind::Encap && !facts.is_local(outer.src));
            event
                .field("tunnel", tunnel.kind.name())?
                .field("peer", if is_inbound { outer.src } else { outer.dst })?
                .field("port", vni.map(|_| outer.dport))?
                .field("vni", vni)?
                .field("outer", Ends::from(outer))?;
        }
        match (step.kind, &hop.at.point) {
            (StepKind::Conntrack, _) => {
                let entry = hop.at.tracking.entry();
                event
                    .field("state", conntrack_state(step, passage))?
                    .maybe("original", entry.map(|entry| Ends::from(entry.original)))?
                    .maybe("reply", entry.map(|entry| Ends::from(entry.reply)))?
                    .maybe("reason", passage.trip.objection.as_deref())?
                    .maybe("clash", passage.trip.clashed.then_some(true))?;
            }
            (StepKind::Drop, Point::Drop(dropped)) => {
                event
                    .field("reason", &dropped.reason)?
                    .field("explanation", explain_drop(dropped))?
                    .field("function", &dropped.function)?
                    .field("in_pod", dropped.in_pod)?;
            }
            (StepKind::Egress, _) => {
                event.maybe("flooded", passage.packet.was_flooded().then_some(true))?;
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
        let time = Shown(time.timestamp());
        self.line("ready", json!({ "format": FORMAT, "time": time, "node": node, "kernel": kernel, "probes": probes }))
    }

    fn passage(&mut self, passage: &Passage, facts: &Facts) -> io::Result<()> {
        passage.steps.iter().try_for_each(|step| self.event(step, passage, facts))
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        self.line("finding", finding)
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        self.line("lost", json!({ "time": Shown(lost.time.timestamp()), "count": lost.count, "cause": lost.cause }))
    }

    fn tick(&mut self, _: Time) -> io::Result<()> {
        self.out.flush()
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        #[derive(Serialize)]
        struct Fields<'a> {
            #[serde(flatten)]
            counts: Counts,
            offered: u64,
            delivered: u64,
            backends: Vec<serde_json::Value>,
            patterns: &'a [String],
            findings: Vec<serde_json::Value>,
            probes: &'a BTreeMap<String, u64>,
            ending: Ending,
        }
        let backends = summary.backends.iter().map(|row| {
            json!({
                "service": Shown(row.service),
                "service_name": facts.name(row.service).map(Shown),
                "backend": Shown(row.backend),
                "backend_name": facts.name(row.backend).map(Shown),
                "proto": Shown(row.service.proto),
                "attempts": row.attempts,
                "answered": row.answered,
                "failed": row.failed,
                "handshake_us": row.handshake().map(|took| took.as_micros() as u64),
            })
        });
        let findings = summary.findings.iter().map(|reported| {
            let Finding { code, severity, message, .. } = &reported.finding;
            json!({ "code": code, "severity": severity, "message": message, "flows": reported.flows })
        });
        let fields = Fields {
            counts: summary.counts,
            offered: summary.end.offered,
            delivered: summary.end.delivered,
            backends: backends.collect(),
            patterns: &summary.patterns,
            findings: findings.collect(),
            probes: &summary.end.probes,
            ending: summary.end.ending,
        };
        self.line("summary", fields)
    }
}
