//! The text of one step.

use std::{
    fmt::{self, Display, Write},
    net::IpAddr,
};

use anstyle::Style;
use tracer_analysis::{Disposition, ProxiedCall, Step, StepKind, TracedPacket};
use tracer_model::{
    net::{Direction, Endpoint, Tuple},
    record::Point,
};

use super::{
    packet::PacketText,
    page::{CYAN, DIM, PLAIN, RED, SPACES, YELLOW},
};
use crate::{
    step::{
        call_error, conntrack_state, explain_call, ovs_rewrite, process, programs, virtual_service,
    },
    wording::{explain_drop, names_at_hook},
};

const LINK_WIDTH: usize = 12;

/// A step as a packet's line tells it. The first line also gives the packet's tuple.
pub(super) struct StepText<'a> {
    pub packet: &'a PacketText<'a>,
    pub step: &'a Step,
    pub is_first: bool,
}

impl StepText<'_> {
    pub(super) fn style(&self) -> Style {
        let hop = self.packet.traced.hop;
        match self.step.kind {
            _ if self.step.spare => DIM,
            StepKind::Connect if call_error(self.step, self.packet.traced).is_some() => RED,
            StepKind::Connect
            | StepKind::Ingress
            | StepKind::Egress
            | StepKind::Seen
            | StepKind::Deliver => PLAIN,
            StepKind::Rule => YELLOW,
            StepKind::Conntrack if hop.ct_invalid.is_some() => YELLOW,
            StepKind::Drop if !hop.arrived() => RED,
            StepKind::Conntrack | StepKind::Upcall | StepKind::Function | StepKind::Drop => DIM,
            _ => CYAN,
        }
    }

    pub(super) fn write(&self, text: &mut String) -> fmt::Result {
        let step = self.step;
        match step.kind {
            StepKind::Connect => self.call(text),
            StepKind::Ingress | StepKind::Egress | StepKind::Seen => self.crossing(text),
            StepKind::Function => text.write_str(step.function.as_deref().unwrap_or_default()),
            StepKind::Dnat => self.rewrite(step.tuple.destination(), text),
            StepKind::Snat => self.rewrite(step.tuple.source(), text),
            StepKind::UndoDnat => write!(text, "dnat: from {}", self.named(step.tuple.source())),
            StepKind::UndoSnat => write!(text, "snat: to {}", self.named(step.tuple.destination())),
            StepKind::Hairpin => write!(text, "back out of {}", self.link()),
            StepKind::Redirect => write!(text, "to {}", self.link()),
            StepKind::Encap => self.tunnel("to", |outer| outer.dst, text),
            StepKind::Decap => self.tunnel("from", |outer| outer.src, text),
            StepKind::Rule => {
                if let Some(rule) = step.rule() {
                    self.packet.name_rule(rule, step.kind, text);
                }
                Ok(())
            }
            StepKind::Conntrack => self.conntrack(text),
            StepKind::Upcall => self.upcall(text),
            StepKind::Deliver => {
                let place = if step.link.is_some() { "the pod" } else { "the node" };
                match process(step, self.packet.traced, self.packet.facts) {
                    Some(process) => write!(text, "to {process} in {place}"),
                    None => write!(text, "to {place}"),
                }
            }
            StepKind::Drop => return self.drop(text),
        }?;

        match programs(self.step, self.packet.traced) {
            [] => Ok(()),
            programs => write!(text, "  {}", names_at_hook(programs)),
        }
    }

    fn link(&self) -> std::borrow::Cow<'_, str> {
        self.step.link.map_or("".into(), |link| self.packet.facts.link_name(link))
    }

    fn named(&self, at: Endpoint) -> impl Display {
        let name = self.packet.facts.name(at);
        fmt::from_fn(move |out| {
            at.fmt(out)?;
            name.map_or(Ok(()), |name| write!(out, " {name}"))
        })
    }

    fn call(&self, text: &mut String) -> fmt::Result {
        let (step, traced) = (self.step, self.packet.traced);
        match process(step, traced, self.packet.facts) {
            Some(process) => write!(text, "{process}")?,
            None => text.push_str("a program"),
        }
        if let Some(ProxiedCall { process, after, .. }) = traced.flow.proxied.as_deref() {
            let caller = process.as_ref().map_or("a program".to_owned(), ToString::to_string);
            write!(text, ", for {caller} and {} after its call", crate::wording::duration(*after))?;
        }
        let is_translated =
            traced.steps.iter().any(|step| step.is_of_call) || traced.flow.proxied.is_some();
        if is_translated || matches!(traced.hop.disposition, Disposition::Unsent(_)) {
            write!(text, " → {}", step.tuple.destination())?;
        }
        match call_error(step, traced) {
            Some(state) => write!(text, ": {}", explain_call(state)),
            None => Ok(()),
        }
    }

    fn crossing(&self, text: &mut String) -> fmt::Result {
        let link = self.link();
        text.push_str(&link);
        let link_end = text.len();
        text.push_str(&SPACES[..=LINK_WIDTH.saturating_sub(link.chars().count())]);
        let start = text.len();
        if self.is_first {
            write!(text, "{}", self.step.tuple)?;
        }
        if self.step.kind == StepKind::Egress {
            self.leaving(&mut |note| {
                text.push_str(if text.len() > start { ", " } else { "" });
                text.write_fmt(note)
            })?;
        }
        if self.packet.verbose {
            let headers = &self.packet.traced.packet.hits[self.step.hit].headers;
            write!(text, " len {} ttl {}", headers.length, headers.ttl)?;
        }
        if text.len() == start {
            text.truncate(link_end);
        }
        Ok(())
    }

    fn leaving(&self, note: &mut dyn FnMut(fmt::Arguments) -> fmt::Result) -> fmt::Result {
        let (TracedPacket { flow, hop, packet, steps, .. }, facts) =
            (self.packet.traced, self.packet.facts);
        let Step { link, tuple, hit, .. } = *self.step;
        let is_reply =
            hop.direction == Direction::Reply && packet.first().headers.error().is_none();
        if is_reply
            && ![tuple.src, hop.tuple.src].contains(&flow.ends.original.dst)
            && link.is_some_and(|it| facts.is_exit(it))
        {
            note(format_args!("still from {}", tuple.source()))?;
        }
        if steps.iter().any(|other| other.kind == StepKind::Hairpin && other.hit == hit) {
            note(format_args!("hairpin"))?;
        }
        if let Some(pod) = link.and_then(|link| facts.pod_behind(link)) {
            note(format_args!("to pod {pod}"))?;
        }
        let Some(bridge) = link.and_then(|link| facts.bridge_of(link)) else { return Ok(()) };
        let how = match hop.is_bridged {
            _ if packet.was_flooded() => "flooded by",
            true => "switched by",
            false => "routed to",
        };
        note(format_args!("{how} {}", bridge.name))
    }

    fn rewrite(&self, to: Endpoint, text: &mut String) -> fmt::Result {
        let step = self.step;
        if let Some(before) = step.before.filter(|_| self.is_first) {
            write!(text, "{before} ")?;
        }
        write!(text, "→ {}{}", self.named(to), if step.in_pod { ", in the pod" } else { "" })?;
        if let Some(rule) = step.rule() {
            text.push_str("  ");
            self.packet.name_rule(rule, step.kind, text);
        } else if let Some(service) = virtual_service(step, self.packet.facts) {
            write!(text, "  IPVS {} ({})", service.address, service.scheduler)?;
        } else if let Some(rewrite) = ovs_rewrite(step, self.packet.traced, self.packet.facts) {
            text.push_str("  Open vSwitch");
            rewrite.zone.map_or(Ok(()), |zone| write!(text, ", zone {zone}"))?;
            rewrite
                .load_balancer
                .map_or(Ok(()), |it| write!(text, ", load balancer {}", it.name))?;
        }
        Ok(())
    }

    fn tunnel(&self, toward: &str, peer: fn(Tuple) -> IpAddr, text: &mut String) -> fmt::Result {
        let Some(tunnel) = self.step.tunnel else { return Ok(()) };
        let peer = self.packet.facts.named_node(peer(tunnel.outer));
        if self.step.link.is_some() {
            write!(text, "{} ", self.link())?;
        }
        write!(text, "{} {toward} {peer}", tunnel.kind.name())?;
        if tunnel.outer.proto.has_ports() {
            write!(text, " port {}", tunnel.outer.dport)?;
        }
        Ok(())
    }

    fn upcall(&self, text: &mut String) -> fmt::Result {
        if self.is_first {
            write!(text, "{}  ", self.step.tuple)?;
        }
        text.write_str(match self.packet.traced.packet.hits[self.step.hit].at.point {
            Point::Upcall { is_miss: false } => "ovs-vswitchd, as an action says",
            _ => "ovs-vswitchd, as no flow is cached for it",
        })
    }

    fn conntrack(&self, text: &mut String) -> fmt::Result {
        let traced = self.packet.traced;
        text.push_str(conntrack_state(self.step, traced));
        match (&traced.hop.ct_invalid, traced.packet.hits[self.step.hit].at.tracking.entry()) {
            (Some(words), _) => write!(text, ": {words}")?,
            (_, Some(entry)) if self.packet.verbose => {
                write!(text, " {}, reply {}", entry.original, entry.reply)?;
            }
            _ => {}
        }
        text.write_str(if traced.hop.clashed { "; its entry clashed with another" } else { "" })
    }

    fn drop(&self, text: &mut String) -> fmt::Result {
        let (traced, step) = (self.packet.traced, self.step);
        if self.is_first {
            write!(text, "{}  ", step.tuple)?;
        }
        let Some(dropped) = traced.packet.hits[step.hit].dropped() else { return Ok(()) };
        text.push_str(if dropped.in_pod { "in the pod: " } else { "" });
        let is_reply = traced.hop.direction == Direction::Reply;
        let is_repeated_syn = traced.hop.transport.tcp_flags().opens()
            && traced.flow.has_syn_ack
            && dropped.reason.is_none()
            && dropped.freed_in(&["tcp_"]);
        match step.rule() {
            Some(_) => text.push_str("by that rule"),
            None if is_reply && dropped.reason_is(&["NO_SOCKET"]) => {
                text.push_str("no socket expects it");
            }
            None if is_repeated_syn => text.push_str("a repeat, which the listener answered again"),
            None => text.push_str(&explain_drop(dropped)),
        }
        if self.packet.verbose {
            let technical = [&dropped.reason, &dropped.function].into_iter().flatten();
            write!(text, " ({})", technical.map(String::as_str).collect::<Vec<_>>().join(" in "))?;
        }
        Ok(())
    }
}
