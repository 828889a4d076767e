//! Objects by name, each merged from what several origins say, and indexed by the keys they claim.

use std::{net::IpAddr, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::cluster::{ObjectName, Origin, Pod, Service};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum IndexKey {
    Address(IpAddr),
    Interface(Box<str>),
    NodePort {
        port: u16,
        proto: u8,
    },
    /// The address of an endpoint whose pod is named.
    ServiceEndpoint(IpAddr),
}

pub(super) trait IndexedObject: Clone {
    fn name(&self) -> &ObjectName;
    fn origin(&self) -> Origin;
    fn keys(&self) -> Vec<IndexKey>;
    /// Adds what only an origin of less authority knows.
    fn fill_from(&mut self, lesser: &Self);
}

#[derive(Clone, Debug)]
struct ObjectVersions<T> {
    /// One for each origin, the greatest authority first.
    versions: Vec<T>,
    /// Present only where there are several versions.
    merged: Option<Box<T>>,
}

impl<T: IndexedObject> ObjectVersions<T> {
    fn view(&self) -> Option<&T> {
        self.merged.as_deref().or(self.versions.first())
    }

    fn keys(&self) -> Vec<IndexKey> {
        self.view().map(T::keys).unwrap_or_default()
    }

    fn replace(&mut self, origin: Origin, version: Option<&T>) {
        self.versions.retain(|old| old.origin() != origin);
        self.versions.reserve_exact(1);
        self.versions.extend(version.cloned());
        self.versions.sort_by_key(|version| std::cmp::Reverse(version.origin()));
        self.merged = match self.versions.as_slice() {
            [] | [_] => None,
            [best, rest @ ..] => {
                let mut merged = Box::new(best.clone());
                rest.iter().for_each(|lesser| merged.fill_from(lesser));
                Some(merged)
            }
        };
    }
}

#[derive(Clone, Debug)]
pub(super) struct ObjectIndex<T> {
    entries: FxHashMap<Arc<ObjectName>, ObjectVersions<T>>,
    /// Claimants, oldest claim first.
    claims: FxHashMap<IndexKey, Vec<Arc<ObjectName>>>,
}

impl<T> Default for ObjectIndex<T> {
    fn default() -> Self {
        Self { entries: FxHashMap::default(), claims: FxHashMap::default() }
    }
}

impl<T: IndexedObject> ObjectIndex<T> {
    /// Sets or withdraws what `origin` says of `name`.
    pub(super) fn set(&mut self, name: &ObjectName, origin: Origin, version: Option<&T>) {
        let (name, mut entry) = self.entries.remove_entry(name).unwrap_or_else(|| {
            (Arc::new(name.clone()), ObjectVersions { versions: Vec::new(), merged: None })
        });
        let before = entry.keys();
        entry.replace(origin, version);
        let after: FxHashSet<_> = entry.keys().into_iter().collect();
        for key in before.iter().filter(|key| !after.contains(key)) {
            if let Some(claimants) = self.claims.get_mut(key) {
                claimants.retain(|claimant| *claimant != name);
                if claimants.is_empty() {
                    self.claims.remove(key);
                }
            }
        }
        for key in after {
            let claimants = self.claims.entry(key).or_insert_with(|| Vec::with_capacity(1));
            if !claimants.contains(&name) {
                claimants.push(Arc::clone(&name));
            }
        }
        if !entry.versions.is_empty() {
            self.entries.insert(name, entry);
        }
    }

    pub(super) fn get(&self, name: &ObjectName) -> Option<&T> {
        self.entries.get(name)?.view()
    }

    /// What each origin says of `name`, unmerged.
    pub(super) fn versions(&self, name: &ObjectName) -> &[T] {
        self.entries.get(name).map_or(&[], |entry| &entry.versions)
    }

    /// The objects that claim `key`, newest claim first.
    pub(super) fn claiming(&self, key: &IndexKey) -> impl Iterator<Item = &T> + use<'_, T> {
        self.claims.get(key).into_iter().flatten().rev().filter_map(|name| self.get(name))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.values().filter_map(ObjectVersions::view)
    }
}

fn add_missing(own: &mut Vec<IpAddr>, others: &[IpAddr]) {
    for address in others {
        if !own.contains(address) {
            own.push(*address);
        }
    }
}

impl IndexedObject for Pod {
    fn name(&self) -> &ObjectName {
        &self.name
    }

    fn origin(&self) -> Origin {
        self.origin
    }

    fn keys(&self) -> Vec<IndexKey> {
        if self.host_network {
            return Vec::new();
        }
        let interface =
            self.host_interface.iter().map(|name| IndexKey::Interface(name.as_str().into()));
        self.addresses.iter().copied().map(IndexKey::Address).chain(interface).collect()
    }

    fn fill_from(&mut self, lesser: &Self) {
        // The node sees a new address before the API server does, and secondary networks too.
        add_missing(&mut self.addresses, &lesser.addresses);
        self.node = self.node.take().or_else(|| lesser.node.clone());
        self.labels = self.labels.take().or_else(|| lesser.labels.clone());
        self.host_interface = self.host_interface.take().or_else(|| lesser.host_interface.clone());
    }
}

impl IndexedObject for Service {
    fn name(&self) -> &ObjectName {
        &self.name
    }

    fn origin(&self) -> Origin {
        self.origin
    }

    fn keys(&self) -> Vec<IndexKey> {
        let node_ports = self.ports.iter().filter_map(|port| {
            Some(IndexKey::NodePort { port: port.node_port?, proto: port.proto })
        });
        let named = self.endpoints.iter().filter(|endpoint| endpoint.pod.is_some());
        let endpoints = named.map(|endpoint| IndexKey::ServiceEndpoint(endpoint.address));
        let addresses = self.addresses.iter().copied().map(IndexKey::Address);
        addresses.chain(node_ports).chain(endpoints).collect()
    }

    fn fill_from(&mut self, lesser: &Self) {
        // EndpointSlices may be off limits where Services are not.
        if self.endpoints.is_empty() && self.detail.as_ref().is_none_or(|it| !it.has_slices) {
            self.endpoints.clone_from(&lesser.endpoints);
        }
        // Rules that lag behind the API server still translate their addresses.
        add_missing(&mut self.addresses, &lesser.addresses);
    }
}
