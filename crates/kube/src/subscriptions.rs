//! The addresses and objects that the trace has asked about. The least recently asked is forgotten first.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;
use tracer_intent::dns::ServiceQuery;
use tracer_model::{
    bounded_map::BoundedMap,
    cluster::{Group, ObjectName, Target},
};

const QUEUED_LOOKUPS: usize = 256;
/// How long the API server is believed when it does not know an address.
const NEGATIVE_TTL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum ObjectKey {
    Pod(ObjectName),
    Service(ObjectName),
    /// The pods of a workload, a namespace or a label selector. Only a target is one.
    Group(Group),
    /// The pods of the node with this name.
    PodsOn(String),
}

/// How far a list and its watch have got. The least of several is the state of them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ListState {
    #[default]
    Awaited,
    Refused,
    /// It has been read, and may have changed since.
    Listed,
    Watched,
}

impl ListState {
    pub(crate) fn has_objects(self) -> bool {
        self >= Self::Listed
    }
}

impl ObjectKey {
    /// The object that a qualified target names.
    pub(crate) fn of(target: &Target) -> Option<Self> {
        if let Target::Group(group) = target {
            return Some(Self::Group(group.clone()));
        }
        let name = target.query()?.object_name()?;
        Some(if matches!(target, Target::Pod(_)) { Self::Pod(name) } else { Self::Service(name) })
    }
}

/// Wakes the tasks that talk to the API server.
#[derive(Default)]
pub(super) struct ApiWakeups {
    pub watched_changed: Notify,
    pub lookup_queued: Notify,
    pub service_index_wanted: Notify,
    pub slice_index_wanted: Notify,
    pub policies_wanted: Notify,
}

#[derive(Default)]
pub(super) struct Subscriptions {
    /// Each with the time of its last lookup.
    addresses: BoundedMap<IpAddr, Option<Instant>, 8192>,
    /// Ports that may be NodePorts, with their protocols.
    ports: BoundedMap<(u16, u8), (), 4096>,
    /// Objects whose changes go into the stream.
    reported: BoundedMap<ObjectKey, (), 8192>,
    /// Objects that are kept current from the API server.
    watched: BoundedMap<ObjectKey, ListState, 512>,
    /// Reported and watched, and never evicted.
    targets: HashMap<ObjectKey, ListState>,
    lookups: VecDeque<IpAddr>,
    is_looking_up: bool,
    /// `None` until each is wanted.
    pub service_index: Option<ListState>,
    pub slice_index: Option<ListState>,
    /// The services that DNS names which were not found may have meant.
    pub missed_names: BoundedMap<ServiceQuery, Instant, 256>,
    pub wakeups: Arc<ApiWakeups>,
    /// Whether what is asked about now is also looked up on the API server, and kept current from there.
    pub may_fetch: bool,
}

impl Subscriptions {
    pub(crate) fn note_address(&mut self, address: IpAddr) {
        self.addresses.get_or_insert(address, || None);
    }

    pub(crate) fn note_port(&mut self, port: u16, proto: u8) {
        self.ports.insert((port, proto), ());
    }

    pub(crate) fn has_address(&self, address: &IpAddr) -> bool {
        self.addresses.contains(address)
    }

    pub(crate) fn has_port(&self, port: u16, proto: u8) -> bool {
        self.ports.contains(&(port, proto))
    }

    pub(crate) fn queue_lookup(&mut self, address: IpAddr) {
        let last = self.addresses.get_or_insert_mut(address, || None);
        if last.is_none_or(|at| at.elapsed() > NEGATIVE_TTL) && self.lookups.len() < QUEUED_LOOKUPS
        {
            *last = Some(Instant::now());
            self.lookups.push_back(address);
            self.wakeups.lookup_queued.notify_one();
        }
    }

    /// Lets the address of a deleted pod be looked up again at once, since the next pod may reuse it.
    pub(crate) fn expire_lookup(&mut self, address: &IpAddr) {
        if let Some(last) = self.addresses.peek_mut(address) {
            *last = None;
        }
    }

    pub(crate) fn next_lookup(&mut self) -> Option<IpAddr> {
        self.is_looking_up = !self.lookups.is_empty();
        self.lookups.pop_front()
    }

    pub(crate) fn want_service_index(&mut self) {
        self.service_index.get_or_insert_default();
        self.wakeups.service_index_wanted.notify_one();
    }

    pub(crate) fn want_slice_index(&mut self) {
        self.slice_index.get_or_insert_default();
        self.wakeups.slice_index_wanted.notify_one();
    }

    pub(crate) fn set_state(&mut self, key: &ObjectKey, state: ListState) {
        let all = self.targets.get_mut(key).into_iter().chain(self.watched.peek_mut(key));
        all.for_each(|own| *own = state);
    }

    pub(crate) fn state(&self, key: &ObjectKey) -> Option<ListState> {
        self.targets.get(key).or(self.watched.peek(key)).copied()
    }

    /// Whether something has been asked of the API server, and has not been answered.
    pub(crate) fn awaits_server(&self) -> bool {
        let lists = self.targets.values().chain(self.watched.iter().map(|(_, state)| state));
        let mut lists = lists.chain(&self.service_index).chain(&self.slice_index);
        self.is_looking_up || !self.lookups.is_empty() || lists.any(|it| *it == ListState::Awaited)
    }

    pub(crate) fn follow(&mut self, key: &ObjectKey) {
        if self.reported.get(key).is_none() {
            self.reported.insert(key.clone(), ());
        }
        if self.may_fetch && self.watched.get(key).is_none() {
            self.watched.insert(key.clone(), self.state(key).unwrap_or_default());
            self.wakeups.watched_changed.notify_one();
        }
    }

    pub(crate) fn follow_target(&mut self, key: ObjectKey) {
        if !self.is_target(&key) {
            self.targets.insert(key, ListState::Awaited);
            self.wakeups.watched_changed.notify_one();
        }
    }

    pub(crate) fn forget(&mut self, key: &ObjectKey) {
        self.reported.remove(key);
        if self.watched.remove(key).is_some() {
            self.wakeups.watched_changed.notify_one();
        }
    }

    pub(crate) fn is_target(&self, key: &ObjectKey) -> bool {
        self.targets.contains_key(key)
    }

    pub(crate) fn is_reported(&self, key: &ObjectKey) -> bool {
        self.is_target(key) || self.reported.contains(key)
    }

    pub(crate) fn is_watched(&self, key: &ObjectKey) -> bool {
        self.is_target(key) || self.watched.contains(key)
    }

    /// Targets first, then in the order of asking.
    pub(crate) fn watched(&self) -> impl Iterator<Item = &ObjectKey> {
        self.targets.keys().chain(self.watched.iter().rev().map(|(key, _)| key))
    }
}
