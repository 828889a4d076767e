//! A finding's sentences, and the phrases about its witness that many causes share.

use std::{
    fmt::{self, Display},
    time::Duration,
};

use serde::Serialize;
use tracer_model::{
    finding::{Finding, LastSeen, Outcome, Witness},
    named::{NamedLink, NamedRoute, Sysctl},
    net::{Direction, Proto, Tuple},
    packet::Transport,
    record::Dropped,
    rule::{Explanation, RulePath},
};

/// Where a piece of evidence comes from. Evidence is shown in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum EvidenceLabel {
    /// The call that was simulated.
    Call,
    /// What packets did.
    Seen,
    /// A sysctl, route or interface of the node, or a service's endpoints.
    Node,
    Rule,
    /// A field of one of Kubernetes' objects.
    Object,
    /// What the network policies say.
    Policy,
    /// What else is worth knowing, or could explain it.
    Also,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Wording {
    pub message: String,
    pub evidence: Vec<(EvidenceLabel, String)>,
    pub fix: String,
    pub culprit: Option<CulpritText>,
    pub remedy: Option<RemedyText>,
    /// YAML for `kubectl apply`: the narrowest policies that would allow the call.
    pub manifest: Option<String>,
    /// The message and the evidence say all that the culprit does.
    pub is_culprit_told: bool,
    /// The witness was seen to be dropped, or the cause was read from the node.
    pub(super) is_seen: bool,
}

#[derive(Debug, Serialize)]
pub struct CulpritText {
    pub kind: CulpritKind,
    pub node: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CulpritKind {
    Sysctl,
    Route,
    IpRule,
    Rule,
    Interface,
    Address,
    Neighbour,
    Fdb,
    Xfrm,
    Qdisc,
    Program,
    Flow,
    Socket,
    Conntrack,
    Object,
}

/// Each command is one line for a shell, with every word quoted that needs it.
#[derive(Debug, Serialize)]
pub struct RemedyText {
    pub node: String,
    pub commands: Vec<String>,
}

impl Wording {
    pub(super) fn add(&mut self, label: EvidenceLabel, text: String) {
        self.evidence.push((label, text));
    }
}

/// A finding's wording as it is built. The module of each subject adds the methods that word its causes.
pub(super) struct Draft<'a> {
    pub witness: &'a Witness,
    pub wording: Wording,
    pub outcome: Option<Outcome>,
    /// The node's name, in the trace of several.
    node: Option<&'a str>,
    /// Another sentence says where the packet left.
    is_egress_told: bool,
    is_question_told: bool,
}

impl<'a> Draft<'a> {
    pub(super) fn new(finding: &'a Finding, witness: &'a Witness) -> Self {
        let is_seen = matches!(witness.last_seen, LastSeen::Dropped { .. });
        Self {
            witness,
            wording: Wording { is_seen, ..Wording::default() },
            outcome: finding.outcome,
            node: finding.node.as_deref(),
            is_egress_told: false,
            is_question_told: false,
        }
    }

    pub(super) fn node_name(&self) -> Option<&'a str> {
        self.node
    }

    pub(crate) fn told_elsewhere(self) -> Self {
        Self { is_egress_told: true, ..self }
    }

    /// Adds what the caller suffered, which follows all else that was seen.
    pub(super) fn finish(self) -> Wording {
        let outcome = self.outcome.and_then(|outcome| describe_outcome(outcome, self.witness));
        let Witness { question, caller, .. } = self.witness;
        let asked =
            question.as_ref().map(|dns| format!("the query was for {} {}", dns.kind, dns.name));
        let call = match (asked.filter(|_| !self.is_question_told), caller) {
            (Some(asked), Some(caller)) => Some(format!("{asked}, from {caller}")),
            (None, Some(caller)) => Some(format!("the caller is {caller}")),
            (asked, None) => asked,
        };
        self.seen(outcome).seen(call).wording
    }

    /// For a cause that is no guess, though no drop was seen.
    pub(super) fn certain(mut self) -> Self {
        self.wording.is_seen = true;
        self
    }

    /// For a cause whose own sentences name the DNS question.
    pub(super) fn question_told(self) -> Self {
        Self { is_question_told: true, ..self }
    }

    /// For a cause whose own sentences say what the caller suffered.
    pub(super) fn outcome_told(self) -> Self {
        Self { outcome: None, ..self }
    }

    pub(super) fn message(mut self, message: impl Display) -> Self {
        self.wording.message = on_node(self.node, message);
        self
    }

    /// A message whose subject is the node, such as "does not forward packets".
    pub(crate) fn node_message(mut self, predicate: impl Display) -> Self {
        self.wording.message = format!("{} {predicate}", self.node.unwrap_or("the node"));
        self
    }

    pub(super) fn fix(mut self, fix: impl Into<String>) -> Self {
        self.wording.fix = fix.into();
        self
    }

    fn with(mut self, label: EvidenceLabel, text: Option<String>) -> Self {
        self.wording.evidence.extend(text.map(|text| (label, text)));
        self
    }

    pub(super) fn seen(self, text: impl Into<Option<String>>) -> Self {
        self.with(EvidenceLabel::Seen, text.into())
    }

    pub(super) fn node(self, text: impl Into<Option<String>>) -> Self {
        self.with(EvidenceLabel::Node, text.into())
    }

    pub(super) fn also(self, text: impl Into<Option<String>>) -> Self {
        self.with(EvidenceLabel::Also, text.into())
    }

    /// Adds evidence that does not vary, if it holds.
    pub(crate) fn add_if(self, holds: bool, label: EvidenceLabel, text: &str) -> Self {
        if holds { self.with(label, Some(text.to_owned())) } else { self }
    }

    /// Says what happened to the witness, as in "the SYN A → B was dropped at routing".
    pub(super) fn packet(self, predicate: impl Display) -> Self {
        let Witness { transport, direction, tuple, .. } = *self.witness;
        if self.witness.last_seen == LastSeen::Unsent {
            let called = &self.witness.service;
            return self.seen(format!("the call to {called} {predicate}"));
        }
        self.seen(format!("the {} {tuple} {predicate}", noun(transport, direction)))
    }

    /// Says which interface the witness left by, with `manner` after that.
    pub(super) fn left(self, manner: impl Display) -> Self {
        let link = link_or_node(&self.witness.out_link);
        if self.is_egress_told { self } else { self.packet(format!("left by {link}{manner}")) }
    }

    /// Says what DNAT did, if anything.
    pub(super) fn translation(self) -> Self {
        let Witness { service, backend, translators, .. } = self.witness;
        let by = match &translators[..] {
            [] => String::new(),
            [first, ..] => format!(" by {} at {}", list(translators), first.hook),
        };
        let has_dnat = self.witness.has_dnat();
        self.seen(has_dnat.then(|| format!("{service} was translated to {backend}{by}")))
    }

    pub(super) fn sysctl(self, sysctl: &Sysctl) -> Self {
        // The kernel puts tabs between the numbers of a sysctl that has several.
        let value = sysctl.value.as_ref().map(|value| value.replace('\t', " "));
        self.node(value.map(|value| format!("{} = {value}", sysctl.name)))
    }

    pub(super) fn route(self, route: &NamedRoute) -> Self {
        self.node(format!("route: {route}"))
    }

    pub(super) fn rule(self, text: impl Into<Option<String>>) -> Self {
        self.with(EvidenceLabel::Rule, text.into())
    }

    pub(crate) fn rule_of(self, rule_path: &Option<RulePath>) -> Self {
        self.rule(rule_path.as_ref().map(rule_line))
    }

    /// Adds the rule, the jumps to it, and the others that it could have been.
    pub(crate) fn cite(self, rule: &Explanation) -> Self {
        let chains: Vec<_> = rule.rule_path.chains().collect();
        let jumps = (!rule.rule_path.jumps.is_empty())
            .then(|| format!("reached by {}", chains.join(" → ")));
        let others = rule.candidates.iter().take(3).map(|it| format!("or else {}", rule_line(it)));
        others.fold(self.rule(rule_line(&rule.rule_path)).rule(jumps), Self::also)
    }

    /// The interface that the witness came in by.
    pub(super) fn source(&self) -> String {
        link_or_node(&self.witness.in_link)
    }

    /// The drop of the witness, and the pod's interface if that was inside a pod.
    pub(super) fn dropped(&self) -> Option<(&'a Dropped, &'a Option<NamedLink>)> {
        match &self.witness.last_seen {
            LastSeen::Dropped { dropped, link } => Some((dropped, link)),
            _ => None,
        }
    }
}

fn describe_outcome(outcome: Outcome, witness: &Witness) -> Option<String> {
    let seconds = |took: Duration| format!("{:.1} s", took.as_secs_f32());
    Some(match outcome {
        Outcome::Slowed(took) => format!("it got through after {}", duration(took)),
        Outcome::GivenUp(waited) => format!("the client gave up after {}", seconds(waited)),
        Outcome::Failed { has_recovered: true } => "the client's next try was answered".to_owned(),
        Outcome::Waiting(waited) => format!("there was no answer after {}", seconds(waited)),
        Outcome::Unanswered { waited, sendings } => match sendings {
            1 => format!("nothing answered it in {}", seconds(waited)),
            _ => format!("it was sent {sendings} times in {} with no answer", seconds(waited)),
        },
        Outcome::Delayed(took) => format!("it was answered in the end, after {}", seconds(took)),
        Outcome::Refused if witness.last_seen == LastSeen::Unsent => return None,
        Outcome::Refused => {
            match witness.icmp.map(|it| (it.from, it.error.meaning, it.was_dropped)) {
                Some((from, error, true)) => {
                    format!("{from} sent ICMP {error}, which was dropped short of the client")
                }
                Some((from, error, false)) => {
                    format!("the client was refused: ICMP {error} from {from}")
                }
                None => "the client was refused with a reset".to_owned(),
            }
        }
        Outcome::Reset => "the connection was then reset".to_owned(),
        Outcome::Failed { .. } | Outcome::Undelivered | Outcome::Duplicated => return None,
    })
}

pub(super) fn on_node(node: Option<&str>, message: impl Display) -> String {
    match node {
        Some(node) => format!("on {node}, {message}"),
        None => message.to_string(),
    }
}

/// A word for a packet in a sentence.
pub(super) fn noun(transport: Transport, direction: Direction) -> &'static str {
    match (transport, direction) {
        (Transport::Tcp { flags, .. }, _) if flags.syn() || flags.rst() => transport.label(),
        (Transport::Tcp { .. }, _) => "segment",
        (_, Direction::Reply) => "reply",
        (Transport::Udp { .. }, _) => "datagram",
        (Transport::Echo { .. }, _) => "ping",
        _ => "packet",
    }
}

pub(super) fn link_or_node(link: &Option<NamedLink>) -> String {
    link.as_ref().map_or("the node".to_owned(), ToString::to_string)
}

/// What a firewall has to allow for a tunnel.
pub(super) fn tunnel_traffic(outer: Tuple) -> String {
    match outer.proto {
        Proto::UDP => format!("UDP port {}", outer.dport),
        other => format!("IP protocol {}", other.0),
    }
}

pub(super) fn rule_line(rule_path: &RulePath) -> String {
    format!("{}, table {}: {}", rule_path.backend, rule_path.table, rule_path.rule.text)
}

/// The first few items, and how many more there are.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn duration(took: Duration) -> impl Display {
    fmt::from_fn(move |out| match took.as_micros() {
        micros @ ..1_000 => write!(out, "{}µs", micros as u32),
        micros @ ..1_000_000 => write!(out, "{:.1}ms", micros as f32 / 1e3),
        _ => write!(out, "{:.1}s", took.as_secs_f32()),
    })
}
