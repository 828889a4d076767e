//! Decides when a namespace is looked into.
//!
//! The analysis cannot ask for facts, so they have to be in the stream before it needs them. A first packet
//! for a port brings a glance at the listeners and at any redirect. A refusal, a drop, or a request or call that stays
//! unanswered for a moment brings a thorough look. Healthy traffic costs a glance now and then.

use std::{collections::BTreeMap, time::Duration};

use rustc_hash::FxHashMap;
use tracer_model::{
    decision::Engine,
    facts::Facts,
    net::{Endpoint, IfIndex, Proto, Tuple},
    packet::Transport,
    record::{Call, CallState, Namespace, Observation, PodSide, Point},
    time::Time,
};

/// How long a SYN or a call waits before a look, and how long data or a query does.
const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(40);
const DATA_PATIENCE: Duration = Duration::from_millis(600);
/// The least time between two looks at one namespace, unless there is a new question.
const PAUSE: Duration = Duration::from_millis(100);
const GLANCE_EVERY: Duration = Duration::from_secs(30);
const MAX_WAITING: usize = 4096;
const MAX_QUESTIONS: usize = 32;

/// Asks what a pod's rules do to a call.
pub(super) type Question = (PodSide, Tuple);

pub(super) struct Look {
    pub namespace: Namespace,
    /// The connections are read too, and not only the listeners.
    pub is_thorough: bool,
    /// If there are any, even none, the pod's rules and routes are read too.
    pub questions: Option<Vec<Question>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Depth {
    Listeners,
    Connections,
    PodNetns,
}

#[derive(Default)]
struct Place {
    wanted: Option<Depth>,
    has_new_question: bool,
    not_before: Time,
    /// The latest ones, which each look at the interior answers again.
    questions: Vec<Question>,
}

struct Waiting {
    due: Time,
    namespace: Namespace,
    side: PodSide,
    depth: Depth,
}

#[derive(Default)]
pub(super) struct Agenda {
    places: BTreeMap<Namespace, Place>,
    /// Requests that have reached a namespace, and calls that have yet to leave one.
    waiting: FxHashMap<Tuple, Waiting>,
    glanced: FxHashMap<(Namespace, Endpoint), Time>,
}

impl Agenda {
    pub(super) fn packet(&mut self, observation: &Observation, facts: &Facts) {
        let Observation { context, headers, .. } = observation;
        let pod = context.link.filter(|&link| facts.is_pod_link(link));
        match (&context.point, pod) {
            (Point::Egress, Some(pod)) => self.arrival(Namespace::Pod(pod), observation),
            (Point::Ingress, Some(pod)) => self.departure(Namespace::Pod(pod), observation),
            (Point::Egress, None) if context.in_link.is_none() => {
                self.departure(Namespace::Node, observation)
            }
            (Point::Drop(_), _) => self.drop(pod, observation),
            _ => {}
        }
        if context.point == Point::Ingress && facts.is_local(headers.tuple.dst) {
            self.arrival(Namespace::Node, observation);
        }
    }

    fn arrival(&mut self, namespace: Namespace, observation: &Observation) {
        let Observation { context, headers, .. } = observation;
        let (tuple, time) = (headers.tuple, context.time);
        let is_reply = match context.tracking.entry() {
            Some(entry) => entry.is_reply,
            None => tuple.sport < tuple.dport && !headers.transport.tcp_flags().opens(),
        };
        let (patience, depth) = match headers.transport {
            _ if is_reply => return,
            Transport::Tcp { flags, .. } if flags.opens() => (HANDSHAKE_PATIENCE, Depth::PodNetns),
            Transport::Tcp { .. } if headers.payload > 0 => (DATA_PATIENCE, Depth::Connections),
            Transport::Udp { .. } if headers.is_dns() => (DATA_PATIENCE, Depth::PodNetns),
            // Nothing says that any other datagram expects an answer, and a ping needs no listener.
            Transport::Udp { .. } | Transport::Echo { request: true, .. } => {
                return self.glance(namespace, tuple, time);
            }
            _ => return,
        };
        self.glance(namespace, tuple, time);
        self.wait(
            tuple,
            Waiting { due: time + patience, namespace, side: PodSide::Inbound, depth },
        );
    }

    fn departure(&mut self, namespace: Namespace, observation: &Observation) {
        let headers = &observation.headers;
        let flags = headers.transport.tcp_flags();
        // A bare acknowledgement answers no request.
        if self.waiting.is_empty()
            || (flags.ack() && headers.payload == 0 && !flags.syn() && !flags.rst())
        {
            return;
        }
        let request = headers.flow().reversed();
        if let Some(waiting) = self.waiting.remove(&request)
            && (flags.rst() || headers.error().is_some())
        {
            self.ask(namespace, waiting.depth, Some((PodSide::Inbound, request)));
        }
        if flags.opens() || headers.tuple.proto == Proto::UDP {
            self.waiting.remove(&Tuple { sport: 0, ..headers.tuple });
        }
    }

    fn drop(&mut self, pod: Option<IfIndex>, observation: &Observation) {
        let Point::Drop(dropped) = &observation.context.point else { return };
        let (headers, engine) = (&observation.headers, dropped.engine());
        // TCP frees many segments in the ordinary course of things.
        let is_routine = engine == Engine::Socket
            && headers.tuple.proto == Proto::TCP
            && !headers.transport.tcp_flags().opens();
        match pod {
            _ if is_routine => {}
            // A bridge floods frames to pods that they are not for.
            Some(_) if dropped.in_pod && dropped.is_misaddressed() => {}
            Some(pod) if dropped.in_pod => self.ask(Namespace::Pod(pod), Depth::PodNetns, None),
            _ if engine == Engine::Socket => self.ask(Namespace::Node, Depth::Connections, None),
            Some(pod) if engine != Engine::Netfilter => {
                self.ask(Namespace::Pod(pod), Depth::PodNetns, None)
            }
            _ => {}
        }
    }

    pub(super) fn call(&mut self, call: &Call) {
        let (namespace, tuple) = (call.namespace, Tuple { sport: 0, ..call.tuple });
        match call.state {
            _ if namespace == Namespace::Node => {}
            CallState::Denied(_) => {}
            CallState::Begun => {
                let due = call.time + HANDSHAKE_PATIENCE;
                self.wait(
                    tuple,
                    Waiting { due, namespace, side: PodSide::Outbound, depth: Depth::PodNetns },
                );
            }
            // Behind a sidecar every call ends so, and the rules are not read again for each.
            CallState::Established if self.has_asked(namespace, (PodSide::Outbound, tuple)) => {
                self.waiting.remove(&tuple);
            }
            _ => {
                self.waiting.remove(&tuple);
                self.ask(namespace, Depth::PodNetns, Some((PodSide::Outbound, tuple)));
            }
        }
    }

    pub(super) fn tick(&mut self, now: Time, facts: &Facts) {
        let overdue: Vec<_> = self.waiting.extract_if(|_, waiting| waiting.due <= now).collect();
        for (tuple, Waiting { namespace, side, depth, .. }) in overdue {
            self.ask(namespace, depth, Some((side, tuple)));
        }
        self.places.retain(
            |namespace, _| !matches!(namespace.pod(), Some(it) if facts.link(it).is_none()),
        );
    }

    pub(super) fn next_due(&mut self, now: Time) -> Option<Look> {
        let due =
            self.places.iter_mut().filter(|(_, it)| it.wanted.is_some() && it.not_before <= now);
        let (&namespace, place) = due.min_by_key(|(_, place)| place.not_before)?;
        let depth = place.wanted.take()?;
        place.not_before = now + PAUSE;
        let reads_interior =
            std::mem::take(&mut place.has_new_question) || depth == Depth::PodNetns;
        let questions = if reads_interior { Some(place.questions.clone()) } else { None };
        Some(Look { namespace, is_thorough: depth > Depth::Listeners, questions })
    }

    fn wait(&mut self, tuple: Tuple, waiting: Waiting) {
        if self.waiting.len() < MAX_WAITING {
            self.waiting.entry(tuple).or_insert(waiting);
        }
    }

    fn glance(&mut self, namespace: Namespace, tuple: Tuple, time: Time) {
        let at = tuple.destination();
        if matches!(self.glanced.get(&(namespace, at)), Some(then) if time.since(*then) < GLANCE_EVERY)
        {
            return;
        }
        if self.glanced.len() >= MAX_WAITING {
            self.glanced.clear();
        }
        self.glanced.insert((namespace, at), time);
        self.ask(namespace, Depth::Listeners, Some((PodSide::Inbound, tuple)));
    }

    fn has_asked(&self, namespace: Namespace, (side, tuple): Question) -> bool {
        let Some(place) = self.places.get(&namespace) else { return false };
        place
            .questions
            .iter()
            .any(|(asked, of)| *asked == side && of.destination() == tuple.destination())
    }

    fn ask(&mut self, namespace: Namespace, depth: Depth, question: Option<Question>) {
        let question =
            question.filter(|it| depth != Depth::Connections && !self.has_asked(namespace, *it));
        let place = self.places.entry(namespace).or_default();
        place.wanted = place.wanted.max(Some(depth));
        if let Some(question) = question {
            place.questions.truncate(MAX_QUESTIONS - 1);
            place.questions.insert(0, question);
            place.has_new_question = true;
            place.not_before = Time::default();
        }
    }
}
