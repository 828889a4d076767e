//! What has been asked about, within fixed bounds: the least recently asked is forgotten first.

use std::{
    collections::{HashSet, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;
use tracer_model::{
    bounded_map::BoundedMap,
    cluster::{Group, ObjectName, Target},
};

const QUEUED_LOOKUPS: usize = 256;
/// How long the API server is believed when it does not know an address.
const NEGATIVE_TTL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Pod(ObjectName),
    Service(ObjectName),
    /// Only a target is one.
    Group(Group),
}

impl Subject {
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
pub(super) struct Signals {
    pub tracked_changed: Notify,
    pub lookup_queued: Notify,
    pub catalog_wanted: Notify,
}

#[derive(Default)]
pub(super) struct Interest {
    /// Each with the time of its last lookup.
    addresses: BoundedMap<IpAddr, Option<Instant>, 8192>,
    /// Ports that may be NodePorts, with their protocols.
    ports: BoundedMap<(u16, u8), (), 4096>,
    /// Objects whose changes go into the stream.
    reported: BoundedMap<Subject, (), 8192>,
    /// Objects that are kept current from the API server.
    tracked: BoundedMap<Subject, (), 512>,
    /// Reported and tracked for good.
    targets: HashSet<Subject>,
    lookups: VecDeque<IpAddr>,
    pub signals: Arc<Signals>,
    /// Whether what is asked about now is also looked up on the API server, and kept current from there.
    pub may_fetch: bool,
}

impl Interest {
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
            self.signals.lookup_queued.notify_one();
        }
    }

    /// Lets an address that has lost its holder be looked up again at once.
    pub(crate) fn expire_lookup(&mut self, address: &IpAddr) {
        if let Some(last) = self.addresses.peek_mut(address) {
            *last = None;
        }
    }

    pub(crate) fn next_lookup(&mut self) -> Option<IpAddr> {
        self.lookups.pop_front()
    }

    pub(crate) fn follow(&mut self, subject: &Subject) {
        if self.reported.get(subject).is_none() {
            self.reported.insert(subject.clone(), ());
        }
        if self.may_fetch && self.tracked.get(subject).is_none() {
            self.tracked.insert(subject.clone(), ());
            self.signals.tracked_changed.notify_one();
        }
    }

    pub(crate) fn follow_target(&mut self, subject: Subject) {
        self.targets.insert(subject);
        self.signals.tracked_changed.notify_one();
    }

    pub(crate) fn forget(&mut self, subject: &Subject) {
        self.reported.remove(subject);
        if self.tracked.remove(subject).is_some() {
            self.signals.tracked_changed.notify_one();
        }
    }

    pub(crate) fn is_target(&self, subject: &Subject) -> bool {
        self.targets.contains(subject)
    }

    pub(crate) fn is_reported(&self, subject: &Subject) -> bool {
        self.is_target(subject) || self.reported.contains(subject)
    }

    pub(crate) fn is_tracked(&self, subject: &Subject) -> bool {
        self.is_target(subject) || self.tracked.contains(subject)
    }

    /// Targets first, then in the order of asking.
    pub(crate) fn tracked(&self) -> impl Iterator<Item = &Subject> {
        self.targets.iter().chain(self.tracked.iter().rev().map(|(subject, ())| subject))
    }
}
