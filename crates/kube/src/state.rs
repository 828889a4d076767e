//! All that the sources know, and the choice of what goes into the record stream.
//!
//! A cluster has far more objects than a trace meets. So a pod or a service is reported only once it is a target, or
//! its address has been asked about. Nodes are always reported, and so are local pods, whose veths need names.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use tokio::sync::mpsc::UnboundedSender;
use tracer_intent::dns::ServiceQuery;
use tracer_model::cluster::{
    ClusterFact, Directory, Origin, Pod, ResolvedTargets, Service, Target,
};

use crate::{
    policy_store::PolicyStore,
    slice_index::SliceIndex,
    subscriptions::{ObjectKey, Subscriptions},
};

/// How many of a service's pods are fetched ahead of any packet to them. The service's own fact
/// names them all, with their nodes and readiness.
const PREFETCHED_PODS: usize = 16;
/// All services are searched again for a DNS name after this long.
const NAME_SEARCH_TTL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    Fact(ClusterFact),
    /// What all name targets now stand for, after `Cluster::resolve` has given the first.
    /// One that has no address stands for nothing.
    ResolvedTargets(ResolvedTargets),
    /// One line for the user, at most once for each source.
    Notice(String),
}

pub(super) struct ClusterState {
    pub directory: Directory,
    /// The API server's services without their endpoints, to find names for addresses.
    pub service_index: Directory,
    pub slice_index: SliceIndex,
    pub policies: PolicyStore,
    pub subscriptions: Subscriptions,
    /// Whether kube-proxy's rules name any service. In IPVS mode they name none.
    pub rules_name_services: bool,
    /// The container runtime's labels of pods are kept only for a target that needs them.
    pub keeps_labels: bool,
    /// The name targets, as given and qualified; empty until they are resolved.
    targets: Vec<(Target, Target)>,
    resolved_targets: ResolvedTargets,
    pub outbox: UnboundedSender<Update>,
}

impl ClusterState {
    pub(crate) fn new(outbox: UnboundedSender<Update>) -> Self {
        Self {
            directory: Directory::default(),
            service_index: Directory::default(),
            slice_index: SliceIndex::default(),
            policies: PolicyStore::default(),
            subscriptions: Subscriptions::default(),
            rules_name_services: false,
            targets: Vec::new(),
            keeps_labels: false,
            resolved_targets: ResolvedTargets::default(),
            outbox,
        }
    }

    pub(crate) fn send(&self, update: Update) {
        // The receiver goes only when the sources stop.
        let _ = self.outbox.send(update);
    }

    pub(crate) fn send_facts(&self, facts: Vec<ClusterFact>) {
        facts.into_iter().for_each(|fact| self.send(Update::Fact(fact)));
    }

    pub(crate) fn apply(&mut self, mut fact: ClusterFact) {
        if let (ClusterFact::Pod(pod), false) = (&mut fact, self.keeps_labels) {
            pod.labels.take_if(|_| pod.origin != Origin::Api);
        }
        // An object from the API server was fetched on purpose, so the pods behind it may be fetched too.
        match &fact {
            ClusterFact::Pod(Pod { name, origin: Origin::Api, .. })
            | ClusterFact::Service(Service { name, origin: Origin::Api, .. }) => {
                self.want_policies(Some(&name.namespace));
                self.fetching(|state| state.learn(fact))
            }
            _ => self.learn(fact),
        }
    }

    pub(crate) fn want_policies(&mut self, namespace: Option<&str>) {
        self.policies.want(namespace);
        self.subscriptions.wakeups.policies_wanted.notify_one();
        self.report_policies();
    }

    pub(crate) fn report_policies(&mut self) {
        self.policies.take_due().into_iter().for_each(|fact| self.learn(fact));
    }

    pub(crate) fn awaits_server(&self) -> bool {
        self.subscriptions.awaits_server() || self.policies.is_pending()
    }

    /// Runs `question` with lookups and watches on the API server allowed, whatever the options say.
    pub(crate) fn fetching<T>(&mut self, question: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.subscriptions.may_fetch, true);
        let answer = question(self);
        self.subscriptions.may_fetch = before;
        answer
    }

    fn learn(&mut self, fact: ClusterFact) {
        if !self.directory.is_news(&fact) {
            return;
        }
        let key = match &fact {
            ClusterFact::Pod(pod) => ObjectKey::Pod(pod.name.clone()),
            ClusterFact::PodGone(name, _) => ObjectKey::Pod(name.clone()),
            ClusterFact::Service(service) => ObjectKey::Service(service.name.clone()),
            ClusterFact::ServiceGone(name, _) => ObjectKey::Service(name.clone()),
            ClusterFact::Node(_)
            | ClusterFact::NodeGone(_)
            | ClusterFact::NamespacePolicies(_)
            | ClusterFact::ClusterPolicies(_)
            | ClusterFact::NoPodAt(_) => {
                self.directory.apply(&fact);
                return self.send(Update::Fact(fact));
            }
        };
        let (had_veth, was_member) = (self.has_veth(&key), self.is_member(&key));
        if let ClusterFact::PodGone(name, _) = &fact {
            let addresses = self.directory.pod(name).into_iter().flat_map(|pod| &pod.addresses);
            addresses.for_each(|address| self.subscriptions.expire_lookup(address));
        }
        self.directory.apply(&fact);
        let names_a_veth = is_from_cni(&fact) && (had_veth || self.has_veth(&key));
        if self.subscriptions.is_reported(&key) {
            self.send(Update::Fact(fact));
            self.follow_pods_of(&key);
            if self.versions(&key).is_empty() {
                self.subscriptions.forget(&key);
            }
        } else if self.is_subscribed_by_address(&fact) {
            self.follow(&key);
        } else if was_member || names_a_veth {
            self.send(Update::Fact(fact));
        } else if self.is_member(&key) {
            self.send_facts(self.versions(&key));
        }
    }

    /// Whether it is a pod of a target that is a group.
    fn is_member(&self, key: &ObjectKey) -> bool {
        let ObjectKey::Pod(name) = key else { return false };
        let Some(pod) = self.directory.pod(name) else { return false };
        self.targets
            .iter()
            .any(|(_, target)| matches!(target, Target::Group(group) if group.has(pod)))
    }

    fn has_veth(&self, key: &ObjectKey) -> bool {
        matches!(key, ObjectKey::Pod(name)
            if self.directory.pod(name).is_some_and(|pod| pod.host_interface.is_some()))
    }

    fn is_subscribed_by_address(&self, fact: &ClusterFact) -> bool {
        match fact {
            ClusterFact::Pod(pod) => {
                !pod.host_network
                    && pod.addresses.iter().any(|it| self.subscriptions.has_address(it))
            }
            ClusterFact::Service(service) => self.was_asked_about(service),
            _ => false,
        }
    }

    pub(crate) fn was_asked_about(&self, service: &Service) -> bool {
        let mut node_ports = service.ports.iter().filter_map(|it| Some((it.node_port?, it.proto)));
        service.addresses.iter().any(|address| self.subscriptions.has_address(address))
            || node_ports.any(|(port, proto)| self.subscriptions.has_port(port, proto))
    }

    /// What each source says of it.
    fn versions(&self, key: &ObjectKey) -> Vec<ClusterFact> {
        match key {
            ObjectKey::Pod(name) => {
                self.directory.pod_versions(name).iter().cloned().map(ClusterFact::Pod).collect()
            }
            ObjectKey::Service(name) => {
                let versions = self.directory.service_versions(name).iter();
                versions.cloned().map(ClusterFact::Service).collect()
            }
            ObjectKey::Group(group) => self
                .directory
                .members(group)
                .flat_map(|pod| self.versions(&ObjectKey::Pod(pod.name.clone())))
                .collect(),
            ObjectKey::PodsOn(_) => Vec::new(),
        }
    }

    /// Follows the service that a DNS name which was not found may have meant.
    pub(crate) fn ask_name(&mut self, query: ServiceQuery) {
        let asked = self.subscriptions.missed_names.get(&query);
        if asked.is_none_or(|then| then.elapsed() > NAME_SEARCH_TTL) {
            // The rules name no headless service, and in IPVS mode none at all.
            self.subscriptions.want_service_index();
            self.follow_service_like(&query);
            self.subscriptions.missed_names.insert(query, Instant::now());
        }
    }

    pub(crate) fn follow_services_like_asked_names(&mut self) {
        let asked: Vec<_> =
            self.subscriptions.missed_names.iter().map(|(it, _)| it.clone()).collect();
        asked.iter().for_each(|query| self.follow_service_like(query));
    }

    fn follow_service_like(&mut self, query: &ServiceQuery) {
        if let Some(nearest) =
            query.nearest(self.directory.services().chain(self.service_index.services()))
        {
            let is_only_indexed = self.directory.service(&nearest.name).is_none();
            let key = ObjectKey::Service(nearest.name);
            if is_only_indexed {
                self.fetching(|state| state.follow(&key))
            } else {
                self.follow(&key)
            }
        }
    }

    /// Sends what is known of `key`, unless that has been done, and from now on its changes.
    pub(crate) fn follow(&mut self, key: &ObjectKey) {
        if !self.subscriptions.is_reported(key) {
            self.send_facts(self.versions(key));
        }
        self.subscriptions.follow(key);
        self.follow_pods_of(key);
    }

    fn follow_pods_of(&mut self, key: &ObjectKey) {
        self.pods_of(key).iter().for_each(|pod| self.follow(pod));
    }

    /// The pods behind a service that are known here, and the first few of the others.
    fn pods_of(&self, key: &ObjectKey) -> Vec<ObjectKey> {
        let ObjectKey::Service(name) = key else { return Vec::new() };
        let endpoints = self.directory.service(name).into_iter().flat_map(|it| &it.endpoints);
        let names = endpoints.enumerate().filter_map(|(index, endpoint)| {
            let known = self.directory.pod_at(endpoint.address).map(|pod| &pod.name);
            known.or(endpoint.pod.as_ref().filter(|_| index < PREFETCHED_PODS))
        });
        let mut names: Vec<_> = names.collect();
        names.sort();
        names.dedup();
        names.into_iter().cloned().map(ObjectKey::Pod).collect()
    }

    /// Returns what is known of an address, and subscribes to it. An unknown one is queued for a lookup.
    pub(crate) fn ask(&mut self, address: SocketAddr, proto: u8) -> Vec<ClusterFact> {
        let ip = address.ip().to_canonical();
        self.subscriptions.note_address(ip);
        let pod = self.directory.pod_at(ip);
        let service = self.directory.service_at(address, proto);
        let service = service.or_else(|| self.service_index.service_at(address, proto));
        let holder = self.directory.node_at(ip);
        let mut keys: Vec<_> =
            pod.map(|pod| ObjectKey::Pod(pod.name.clone())).into_iter().collect();
        keys.extend(service.map(|service| ObjectKey::Service(service.name.clone())));
        if keys.is_empty() {
            // This node's addresses are not known here, so any other address may be one, with a NodePort.
            let port = address.port();
            self.subscriptions.note_port(port, proto);
            let service = self.directory.service_on_node_port(port, proto);
            let service = service.or_else(|| self.service_index.service_on_node_port(port, proto));
            keys.extend(service.map(|service| ObjectKey::Service(service.name.clone())));
            if !self.subscriptions.may_fetch {
                // The node alone answers.
            } else if holder.is_none() && may_be_in_cluster(ip) {
                self.subscriptions.queue_lookup(ip);
            } else if holder.is_some() && !self.rules_name_services {
                self.subscriptions.want_service_index();
            }
        }
        let node = holder.or_else(|| self.directory.node(pod?.node.as_ref()?));
        let mut facts: Vec<_> = node.cloned().map(ClusterFact::Node).into_iter().collect();
        let behind: Vec<_> = keys.iter().flat_map(|key| self.pods_of(key)).collect();
        for key in keys.iter().chain(&behind) {
            facts.append(&mut self.versions(key));
            self.subscriptions.follow(key);
        }
        facts
    }

    /// Binds each name target to its qualified name for the rest of the trace, and returns what they select.
    pub(crate) fn bind_targets(&mut self, targets: Vec<(Target, Target)>) -> ResolvedTargets {
        for key in targets.iter().filter_map(|(_, qualified)| ObjectKey::of(qualified)) {
            self.follow(&key);
            self.subscriptions.follow_target(key);
        }
        self.targets = targets;
        self.resolved_targets = self.select();
        self.resolved_targets.clone()
    }

    pub(crate) fn refresh_resolved_targets(&mut self) {
        let resolved_targets = self.select();
        if resolved_targets != self.resolved_targets {
            self.send(Update::ResolvedTargets(resolved_targets.clone()));
            self.resolved_targets = resolved_targets;
        }
    }

    fn select(&self) -> ResolvedTargets {
        // Asking for an absent name would search the whole directory for suggestions.
        let is_present = |target: &Target| match ObjectKey::of(target) {
            Some(ObjectKey::Pod(name)) => self.directory.pod(&name).is_some(),
            Some(ObjectKey::Service(name)) => self.directory.service(&name).is_some(),
            Some(ObjectKey::Group(_) | ObjectKey::PodsOn(_)) => true,
            None => false,
        };
        let present = self.targets.iter().filter(|(_, qualified)| is_present(qualified));
        ResolvedTargets(
            present
                .filter_map(|(given, qualified)| {
                    Some((given.clone(), self.directory.select_traffic(qualified).ok()?))
                })
                .collect(),
        )
    }
}

fn is_from_cni(fact: &ClusterFact) -> bool {
    match fact {
        ClusterFact::Pod(pod) => pod.origin == Origin::Cni,
        ClusterFact::PodGone(_, origin) => *origin == Origin::Cni,
        _ => false,
    }
}

fn may_be_in_cluster(address: IpAddr) -> bool {
    let on_link = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(on_link || address.is_loopback() || address.is_multicast() || address.is_unspecified())
}
