//! Decides when a network namespace is inspected, and how much of it is read.
//!
//! The analysis cannot request facts, so they have to be in the stream before it declares a
//! failure. This module therefore tracks requests and answers itself, with short time-outs:
//!
//! - The first packet to a port has the listeners read, and the pod's NAT rules checked for a
//!   redirect. That is all that healthy traffic costs, once in a while.
//! - A reset, an ICMP error, a drop, or a request or call that stays unanswered has the connections
//!   read too, and in most cases the pod's routes and rules.
//! - TCP data that is still unanswered after 2 s has the connections read once more, to tell a
//!   server that has stopped reading from a long poll.

use std::{collections::BTreeMap, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{
    bounded_map::BoundedMap,
    decision::Engine,
    facts::Facts,
    net::{Endpoint, IfIndex, Proto, Tuple},
    packet::Transport,
    record::{Call, CallState, Namespace, Observation, PodSide, Point, TRACEROUTE_TTL},
    request::LONG_WAIT,
    time::Time,
};

use self::InspectionLevel::{Connections, Listeners, PodNetns};

/// How long a SYN or a call may stay unanswered before its namespace is inspected.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(40);
/// The same for TCP data and DNS queries.
const DATA_TIMEOUT: Duration = Duration::from_millis(600);
/// The least time between two inspections of a namespace, unless there is a new [`RedirectQuery`].
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const CHECK_LISTENERS_EVERY: Duration = Duration::from_secs(30);
const MAX_PENDING: usize = 4096;
const MAX_REDIRECT_QUERIES: usize = 32;

/// A flow to evaluate against a pod's NAT rules, to find a redirect such as a sidecar's.
pub(super) type RedirectQuery = (PodSide, Tuple);

pub(super) struct Inspection {
    pub namespace: Namespace,
    /// Whether to read connected sockets as well as listeners.
    pub with_connections: bool,
    /// The connections whose last data has had no answer for [`LONG_WAIT`].
    pub overdue: FxHashSet<Tuple>,
    /// If this is `Some`, even of an empty list, the pod's routes and rules are read too.
    pub redirect_queries: Option<Vec<RedirectQuery>>,
}

/// Each level includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum InspectionLevel {
    Listeners,
    Connections,
    PodNetns,
}

#[derive(Default)]
struct NamespaceSchedule {
    wanted: Option<InspectionLevel>,
    has_new_query: bool,
    not_before: Time,
    overdue: FxHashSet<Tuple>,
    /// The latest queries, newest first. Each read of the pod's rules evaluates all of them again.
    redirect_queries: Vec<RedirectQuery>,
}

struct PendingRequest {
    due: Time,
    namespace: Namespace,
    side: PodSide,
    level: InspectionLevel,
    /// When TCP data last arrived, if that is what waits for an answer.
    last_data: Option<Time>,
}

#[derive(Default)]
pub(super) struct InspectionScheduler {
    schedules: BTreeMap<Namespace, NamespaceSchedule>,
    /// Requests that a namespace has yet to answer, and calls whose first packet has yet to leave
    /// their pod. A call's key has source port 0. When the map is full, new entries are refused, so
    /// that the older ones still reach their time-out.
    pending: FxHashMap<Tuple, PendingRequest>,
    listeners_checked: BoundedMap<(Namespace, Endpoint), Time, 4096>,
}

impl InspectionScheduler {
    pub(super) fn packet(&mut self, observation: &Observation, facts: &Facts) {
        let Observation { context, headers, .. } = observation;
        let pod = context.link.filter(|&link| facts.is_pod_link(link));
        // The probes sit on the host's end of a pod's interface, so egress there is into the pod.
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
            // Without conntrack, the lower port is taken for the server's.
            None => tuple.sport < tuple.dport && !headers.transport.tcp_flags().opens(),
        };
        let (timeout, level) = match headers.transport {
            _ if is_reply => return,
            Transport::Tcp { flags, .. } if flags.opens() => (HANDSHAKE_TIMEOUT, PodNetns),
            Transport::Tcp { .. } if headers.payload > 0 => (DATA_TIMEOUT, Connections),
            Transport::Udp { .. } if headers.is_dns() => (DATA_TIMEOUT, PodNetns),
            // Other datagrams may expect no answer, and a ping needs no listener, so neither is
            // timed.
            Transport::Udp { .. } | Transport::Echo { request: true, .. } => {
                return self.check_listeners(namespace, tuple, time);
            }
            _ => return,
        };
        self.check_listeners(namespace, tuple, time);
        let (due, side) = (time + timeout, PodSide::Inbound);
        let last_data = (level == Connections).then_some(time);
        self.await_answer(tuple, PendingRequest { due, namespace, side, level, last_data });
    }

    fn departure(&mut self, namespace: Namespace, observation: &Observation) {
        let headers = &observation.headers;
        let flags = headers.transport.tcp_flags();
        // Its default TTL tells a pod that cannot call anyone from one that runs traceroute.
        if (1..=TRACEROUTE_TTL).contains(&headers.ttl)
            && namespace != Namespace::Node
            && !headers.tuple.dst.is_multicast()
            && (flags.opens() || headers.is_dns())
        {
            self.schedule(namespace, PodNetns, None);
        }
        // The kernel sends a pure ACK by itself, so it is not the application's answer.
        let is_bare = flags.ack() && headers.payload == 0 && !flags.syn() && !flags.rst();
        let is_pure_ack = is_bare && !flags.fin();
        if self.pending.is_empty() || is_pure_ack {
            return;
        }
        let request = headers.flow().reversed();
        match self.pending.remove(&request) {
            Some(pending) if flags.rst() || headers.error().is_some() => {
                self.schedule(namespace, pending.level, Some((PodSide::Inbound, request)));
            }
            // A FIN in place of an answer may be from a server that has exited.
            Some(_) if is_bare => self.schedule(namespace, Listeners, None),
            _ => {}
        }
        // The first packet of a call has left the pod.
        if flags.opens() || headers.tuple.proto == Proto::UDP {
            self.pending.remove(&Tuple { sport: 0, ..headers.tuple });
        }
    }

    fn drop(&mut self, pod: Option<IfIndex>, observation: &Observation) {
        let Point::Drop(dropped) = &observation.context.point else { return };
        let (headers, engine) = (&observation.headers, dropped.engine());
        // TCP drops many segments of healthy connections, such as duplicates. Only a SYN counts.
        let is_routine = engine == Engine::Socket
            && headers.tuple.proto == Proto::TCP
            && !headers.transport.tcp_flags().opens();
        match pod {
            _ if is_routine => {}
            // A bridge floods frames to every pod, and those that they are not addressed to drop
            // them.
            Some(_) if dropped.in_pod && dropped.is_misaddressed() => {}
            Some(pod) if dropped.in_pod => self.schedule(Namespace::Pod(pod), PodNetns, None),
            _ if engine == Engine::Socket => self.schedule(Namespace::Node, Connections, None),
            Some(pod) if engine != Engine::Netfilter => {
                self.schedule(Namespace::Pod(pod), PodNetns, None)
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
                let (due, side) = (call.time + HANDSHAKE_TIMEOUT, PodSide::Outbound);
                let pending =
                    PendingRequest { due, namespace, side, level: PodNetns, last_data: None };
                self.await_answer(tuple, pending);
            }
            // With a sidecar, every call is established without a packet leaving the pod. The rules
            // are read once for each destination, and not for each call.
            CallState::Established if self.has_query(namespace, (PodSide::Outbound, tuple)) => {
                self.pending.remove(&tuple);
            }
            _ => {
                self.pending.remove(&tuple);
                self.schedule(namespace, PodNetns, Some((PodSide::Outbound, tuple)));
            }
        }
    }

    pub(super) fn tick(&mut self, now: Time, facts: &Facts) {
        let overdue: Vec<_> = self.pending.extract_if(|_, pending| pending.due <= now).collect();
        for (tuple, pending) in overdue {
            self.schedule(pending.namespace, pending.level, Some((pending.side, tuple)));
            match pending.last_data.map(|time| time + LONG_WAIT) {
                Some(due) if due <= now => {
                    let overdue = &mut self.schedules.entry(pending.namespace).or_default().overdue;
                    overdue.extend((overdue.len() < MAX_PENDING).then_some(tuple));
                }
                // Long polls must leave room for new requests.
                Some(due) if self.pending.len() < MAX_PENDING / 2 => {
                    self.pending.insert(tuple, PendingRequest { due, ..pending });
                }
                _ => {}
            }
        }
        self.schedules.retain(
            |namespace, _| !matches!(namespace.pod(), Some(it) if facts.link(it).is_none()),
        );
    }

    pub(super) fn next_due(&mut self, now: Time) -> Option<Inspection> {
        let due =
            self.schedules.iter_mut().filter(|(_, it)| it.wanted.is_some() && it.not_before <= now);
        let (&namespace, schedule) = due.min_by_key(|(_, schedule)| schedule.not_before)?;
        let level = schedule.wanted.take()?;
        schedule.not_before = now + MIN_INTERVAL;
        let reads_pod_netns = std::mem::take(&mut schedule.has_new_query) || level == PodNetns;
        let redirect_queries = reads_pod_netns.then(|| schedule.redirect_queries.clone());
        let overdue = std::mem::take(&mut schedule.overdue);
        Some(Inspection {
            namespace,
            with_connections: level > Listeners,
            overdue,
            redirect_queries,
        })
    }

    fn await_answer(&mut self, tuple: Tuple, pending: PendingRequest) {
        if self.pending.len() < MAX_PENDING {
            let last_data = pending.last_data;
            self.pending.entry(tuple).or_insert(pending).last_data = last_data;
        }
    }

    fn check_listeners(&mut self, namespace: Namespace, tuple: Tuple, time: Time) {
        let key = (namespace, tuple.destination());
        let checked = self.listeners_checked.get(&key);
        if checked.is_some_and(|then| time.since(*then) < CHECK_LISTENERS_EVERY) {
            return;
        }
        self.listeners_checked.insert(key, time);
        self.schedule(namespace, Listeners, Some((PodSide::Inbound, tuple)));
    }

    fn has_query(&self, namespace: Namespace, (side, tuple): RedirectQuery) -> bool {
        let Some(schedule) = self.schedules.get(&namespace) else { return false };
        let mut queries = schedule.redirect_queries.iter();
        queries.any(|(asked, of)| *asked == side && of.destination() == tuple.destination())
    }

    fn schedule(
        &mut self,
        namespace: Namespace,
        level: InspectionLevel,
        query: Option<RedirectQuery>,
    ) {
        let query = query.filter(|it| level != Connections && !self.has_query(namespace, *it));
        let schedule = self.schedules.entry(namespace).or_default();
        schedule.wanted = schedule.wanted.max(Some(level));
        if let Some(query) = query {
            schedule.redirect_queries.truncate(MAX_REDIRECT_QUERIES - 1);
            schedule.redirect_queries.insert(0, query);
            schedule.has_new_query = true;
            schedule.not_before = Time::default();
        }
    }
}
