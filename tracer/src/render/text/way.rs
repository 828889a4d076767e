//! One packet's way, a step on each line.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use anstyle::Style;
use jiff::tz::TimeZone;

use super::{CYAN, DIM, PLAIN, Page, RED, YELLOW};
use crate::{
    analysis::Passage,
    diagnose::explain_drop,
    facts::Facts,
    flow::{Direction, Fate, Flow, FlowId, Step, StepKind},
    packet::Fragment,
    record::{Endpoint, LinkKind, Time},
    render::{conntrack_state, virtual_service},
};

pub fn heading(id: FlowId, flow: &Flow, facts: &Facts) -> String {
    let (client, service) = (flow.original.source(), flow.service());
    let named = |at: Endpoint| match (facts.name(at), at.port) {
        (Some(name), 0) => name.to_string(),
        (Some(name), port) => format!("{name}:{port}"),
        (None, _) => at.to_string(),
    };
    format!("#{} {} {} → {}", id.0, flow.original.proto, named(client), named(service))
}

pub fn label(passage: &Passage) -> &'static str {
    let headers = &passage.packet.first().headers;
    match (headers.transport.label(), &passage.packet.dns) {
        _ if matches!(headers.fragment, Fragment::Later(_)) => "fragment",
        (_, Some(dns)) if dns.is_query() => "query",
        (_, Some(_)) => "answer",
        ("ACK", _) if headers.payload > 0 => "data",
        (label, _) => label,
    }
}

pub fn duration(took: Duration) -> String {
    match took.as_micros() {
        micros @ ..1_000 => format!("{micros}µs"),
        micros @ ..1_000_000 => format!("{:.1}ms", micros as f32 / 1e3),
        _ => format!("{:.1}s", took.as_secs_f32()),
    }
}

/// Whether its receiver freed it only because it ends the connection, or comes after the end.
pub fn is_tidied_away(Passage { trip, flow, .. }: &Passage) -> bool {
    let (flags, progress) = (trip.transport.tcp_flags(), &flow.progress);
    trip.arrived() && (flags.rst() || flags.fin() || (progress.is_closed() && progress.answered))
}

pub struct Way<'a> {
    pub passage: &'a Passage<'a>,
    pub facts: &'a Facts,
    pub verbose: bool,
    pub zone: &'a TimeZone,
}

impl Way<'_> {
    fn opening(&self, time: Time) -> String {
        let clock = self.zone.to_datetime(time.timestamp()).time();
        let (hour, minute, second) = (clock.hour(), clock.minute(), clock.second());
        format!(
            "{hour:02}:{minute:02}:{second:02}.{:06} {:<8} ",
            clock.subsec_nanosecond() / 1000,
            label(self.passage)
        )
    }

    /// What the packet says, if it is DNS or an ICMP error.
    fn content(&self) -> Option<String> {
        let packet = self.passage.packet;
        let error = packet.first().headers.error().map(|error| {
            let about = if error.about_tunnel { ", about the tunnel's packet" } else { "" };
            format!("{}{about}", error.meaning)
        });
        packet.dns.as_ref().map(ToString::to_string).or(error)
    }

    /// One line, for a packet that took a way already shown.
    pub fn write_brief(&self, page: &mut Page<impl Write>) -> io::Result<()> {
        let from = match self.passage.trip.direction {
            Direction::Original => "from the client, the same way",
            Direction::Reply => "to the client, the same way",
        };
        let text = self.content().map_or(from.to_owned(), |content| format!("{content}  ({from})"));
        page.line(&self.opening(self.passage.trip.time), &text, PLAIN)
    }

    pub fn write(&self, page: &mut Page<impl Write>) -> io::Result<()> {
        let Passage { trip, steps, resumed, .. } = self.passage;
        let mut is_first = true;
        for step in steps.iter().filter(|step| self.verbose || self.is_notable(step)) {
            let mut lead = match is_first {
                true => self.opening(step.time),
                false => {
                    format!("{:>15}{:10}", format!("+{}", duration(step.time.since(trip.time))), "")
                }
            };
            let (verb, mut text, style) = self.describe(step, is_first);
            if is_first && *resumed {
                let _ = write!(text, ", after waiting {}", duration(step.time.since(trip.time)));
            }
            let _ = write!(lead, "{verb:<4} ");
            page.line(&lead, &text, if step.spare { DIM } else { style })?;
            let below = " ".repeat(30);
            if let Some(rule) = step.rule.as_ref().filter(|_| step.kind != StepKind::Drop) {
                self.write_rule(page, &below, rule, step.kind)?;
            }
            if let Some(content) = self.content().filter(|_| is_first && !resumed) {
                page.line(&below, &content, PLAIN)?;
            }
            is_first = false;
        }
        if matches!(trip.fate, Fate::Inside) {
            page.line(&format!("{:25}wait ", ""), "not yet seen to leave the node", YELLOW)?;
        }
        Ok(())
    }

    /// What the way cannot do without. The rest is told by the steps around it.
    fn is_notable(&self, step: &Step) -> bool {
        let Passage { steps, trip, packet, .. } = self.passage;
        let is_last = steps.last().is_some_and(|last| std::ptr::eq(last, step));
        let is_inner = |kind: &LinkKind| {
            kind.is_bridge() || matches!(kind, LinkKind::Vxlan { .. } | LinkKind::Ipip)
        };
        let leads_in = step.hop == 0 && packet.first().is_ingress();
        !step.spare
            && match step.kind {
                StepKind::Ingress | StepKind::Egress => {
                    leads_in || is_last || !self.facts.link_is(step.link, is_inner)
                }
                StepKind::Conntrack => trip.tracking.entry().is_none() || trip.clashed,
                StepKind::Deliver => step.link.is_none(),
                StepKind::Hairpin => false,
                StepKind::Drop => step.hop == 0 || !is_tidied_away(self.passage),
                _ => true,
            }
    }

    fn describe(&self, step: &Step, is_first: bool) -> (&'static str, String, Style) {
        let (facts, passage) = (self.facts, self.passage);
        let link = step.link.map_or("".into(), |link| facts.link_name(link));
        let tuple = if is_first { format!("{}", step.tuple) } else { String::new() };
        let named =
            |at: Endpoint| facts.name(at).map_or(at.to_string(), |name| format!("{at} {name}"));
        let rewrite = |to: Endpoint| {
            let from = step
                .before
                .filter(|_| is_first)
                .map_or(String::new(), |before| format!("{before} "));
            let mut text = format!("{from}→ {}", named(to));
            if let Some(rule) = &step.rule {
                let _ = write!(text, "  {}", self.rule_name(rule, step.kind));
            } else if let Some(service) = virtual_service(step, facts) {
                let _ = write!(text, "  IPVS {} ({})", service.address, service.scheduler);
            }
            text
        };
        let tunnel = |toward: &str, peer: fn(crate::record::Tuple) -> std::net::IpAddr| {
            step.tunnel.map_or(String::new(), |tunnel| {
                let port =
                    tunnel.outer.proto.has_ports().then(|| format!(" port {}", tunnel.outer.dport));
                let peer = facts.named_node(peer(tunnel.outer));
                format!("{link} {} {toward} {peer}{}", tunnel.kind.name(), port.unwrap_or_default())
            })
        };
        let pad = |rest: &str| format!("{link:<12} {rest}").trim_end().to_owned();
        match step.kind {
            StepKind::Ingress => ("in", pad(&format!("{tuple}{}", self.details(step))), PLAIN),
            StepKind::Egress => ("out", pad(&self.leaving(step, tuple)), PLAIN),
            StepKind::Dnat => ("dnat", rewrite(step.tuple.destination()), CYAN),
            StepKind::Snat => ("snat", rewrite(step.tuple.source()), CYAN),
            StepKind::UndoDnat => {
                ("undo", format!("dnat: from {}", named(step.tuple.source())), CYAN)
            }
            StepKind::UndoSnat => {
                ("undo", format!("snat: to {}", named(step.tuple.destination())), CYAN)
            }
            StepKind::Hairpin => ("turn", format!("hairpin: back out of {link}"), CYAN),
            StepKind::Encap => ("wrap", tunnel("to", |outer| outer.dst), CYAN),
            StepKind::Decap => ("open", tunnel("from", |outer| outer.src), CYAN),
            StepKind::Rule => (
                "rule",
                step.rule.as_ref().map_or(tuple, |rule| self.rule_name(rule, step.kind)),
                YELLOW,
            ),
            StepKind::Conntrack => {
                let mut text = conntrack_state(step, passage).to_owned();
                match (&passage.trip.objection, passage.packet.hops[step.hop].at.tracking.entry()) {
                    (Some(words), _) => text += &format!(": {words}"),
                    (_, Some(entry)) if self.verbose => {
                        text += &format!(" {}, reply {}", entry.original, entry.reply);
                    }
                    _ => {}
                }
                if passage.trip.clashed {
                    text.push_str("; its entry clashed with another");
                }
                ("ct", text, if passage.trip.objection.is_some() { YELLOW } else { DIM })
            }
            StepKind::Deliver => (
                "done",
                if step.link.is_some() { "delivered to the pod" } else { "delivered to the node" }
                    .to_owned(),
                PLAIN,
            ),
            StepKind::Drop => {
                let Some(dropped) = passage.packet.hops[step.hop].dropped() else {
                    return ("drop", tuple, RED);
                };
                let mut text = format!("{tuple}{}", if is_first { "  " } else { "" });
                text += if dropped.in_pod { "in the pod: " } else { "" };
                let is_reply = passage.trip.direction == Direction::Reply;
                text += &match step.rule {
                    Some(_) => "by that rule".to_owned(),
                    None if is_reply && dropped.reason_is(&["NO_SOCKET"]) => {
                        "no socket expects it".to_owned()
                    }
                    None => explain_drop(dropped),
                };
                let technical =
                    [&dropped.reason, &dropped.function].into_iter().flatten().map(String::as_str);
                if self.verbose {
                    let _ = write!(text, " ({})", technical.collect::<Vec<_>>().join(" in "));
                }
                ("drop", text, if passage.trip.arrived() { DIM } else { RED })
            }
        }
    }

    fn details(&self, step: &Step) -> String {
        let hop = &self.passage.packet.hops[step.hop];
        match self.verbose {
            true => format!(" len {} ttl {}", hop.headers.length, hop.headers.ttl),
            false => String::new(),
        }
    }

    fn leaving(&self, step: &Step, tuple: String) -> String {
        let Passage { flow, trip, packet, steps, .. } = self.passage;
        let exits = step.link.is_some_and(|link| self.facts.is_exit(link));
        let is_reply =
            trip.direction == Direction::Reply && packet.first().headers.error().is_none();
        let untranslated = exits && is_reply && step.tuple.src != flow.original.dst;
        let turned =
            steps.iter().any(|other| other.kind == StepKind::Hairpin && other.hop == step.hop);
        let notes = [
            (!tuple.is_empty()).then_some(tuple),
            untranslated.then(|| format!("still from {}", step.tuple.source())),
            turned.then(|| "hairpin".to_owned()),
            step.link
                .and_then(|link| self.facts.pod_behind(link))
                .map(|pod| format!("to pod {pod}")),
            step.link.and_then(|link| self.facts.bridge_of(link)).map(|bridge| {
                let how = if packet.was_flooded() {
                    "flooded"
                } else if trip.switched {
                    "switched"
                } else {
                    "routed"
                };
                format!("{how} {} {}", if how == "routed" { "to" } else { "by" }, bridge.name)
            }),
        ];
        notes.into_iter().flatten().collect::<Vec<_>>().join(", ") + &self.details(step)
    }
}
