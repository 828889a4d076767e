//! What is kept current from the API server: the nodes, and each pod and service of interest.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::Notify,
    task::{AbortHandle, JoinSet},
};
use tracer_model::cluster::{ClusterFact, Group, ObjectName, Origin};

use super::{
    convert,
    reflector::{Delta, Priority, reflect},
    request::Api,
    scope::Scope,
    wire::{ApiService, ENDPOINT_SLICES, EndpointSlice, NODES, Object, PODS, SERVICES},
};
use crate::{interest::Subject, shared::Shared, util::lock};

/// Lets a burst of questions be dealt with in one pass.
const SETTLE: Duration = Duration::from_millis(20);

/// Runs one task for each tracked subject.
pub(super) async fn subjects(shared: &Arc<Shared>, api: &Arc<Api>) {
    let signals = Arc::clone(&shared.state().interest.signals);
    let mut tasks = JoinSet::new();
    let mut running: HashMap<Subject, (Priority, AbortHandle)> = HashMap::new();
    loop {
        signals.tracked_changed.notified().await;
        while tasks.try_join_next().is_some() {}
        {
            let interest = &shared.state().interest;
            let priority =
                |it: &Subject| if interest.is_target(it) { Priority::High } else { Priority::Low };
            running.retain(|subject, (old, task)| {
                let keep = interest.is_tracked(subject) && *old == priority(subject);
                if !keep {
                    task.abort();
                }
                keep
            });
            for subject in interest.tracked() {
                if !running.contains_key(subject) {
                    let priority = priority(subject);
                    let task =
                        track(Arc::clone(shared), Arc::clone(api), subject.clone(), priority);
                    running.insert(subject.clone(), (priority, tasks.spawn(task)));
                }
            }
        }
        tokio::time::sleep(SETTLE).await;
    }
}

async fn track(shared: Arc<Shared>, api: Arc<Api>, subject: Subject, priority: Priority) {
    match subject {
        Subject::Pod(name) => Box::pin(pod(&shared, &api, name, priority)).await,
        Subject::Service(name) => Box::pin(service(&shared, &api, name, priority)).await,
        Subject::Group(wanted) => Box::pin(group(&shared, &api, wanted)).await,
    }
}

/// It watches the whole namespace, since a watch by labels would take a pod that loses one for deleted.
async fn group(shared: &Shared, api: &Api, group: Group) {
    let mut unconfirmed: HashSet<_> =
        shared.state().directory.members(&group).map(|pod| pod.name.clone()).collect();
    let is_member = |name: &ObjectName| matches!(shared.state().directory.pod(name), Some(pod) if group.has(pod));
    let gone = |name| ClusterFact::PodGone(name, Origin::Api);
    let scope = Scope::all(PODS).within(group.namespace.as_deref());
    reflect(api, scope, Priority::High, &mut |delta| match delta {
        Delta::Applied(pod) => {
            let pod = convert::pod(pod);
            unconfirmed.remove(&pod.name);
            if group.has(&pod) || is_member(&pod.name) {
                shared.state().apply(ClusterFact::Pod(pod));
            }
        }
        Delta::Deleted(name) => shared.state().apply(gone(name)),
        Delta::Synced => shared.apply(unconfirmed.drain().map(gone)),
        Delta::ListRefused => {}
    })
    .await;
}

async fn pod(shared: &Shared, api: &Api, name: ObjectName, priority: Priority) {
    let Some(scope) = Scope::object(PODS, &name) else { return };
    let gone = ClusterFact::PodGone(name, Origin::Api);
    let mut latest = gone.clone();
    reflect(api, scope, priority, &mut |delta| match delta {
        Delta::Applied(pod) => latest = ClusterFact::Pod(convert::pod(pod)),
        Delta::Deleted(_) => latest = gone.clone(),
        Delta::Synced => shared.apply([latest.clone()]),
        Delta::ListRefused => {}
    })
    .await;
}

/// A service is told only once its slices are in, or it would seem to have no endpoints.
#[derive(Default)]
struct Parts {
    service: Option<ApiService>,
    service_read: bool,
    slices: BTreeMap<ObjectName, EndpointSlice>,
    slices_read: bool,
}

async fn service(shared: &Shared, api: &Api, name: ObjectName, priority: Priority) {
    let scopes = (Scope::object(SERVICES, &name), Scope::object(ENDPOINT_SLICES, &name));
    let (Some(service_scope), Some(slice_scope)) = scopes else { return };
    let parts = Mutex::new(Parts::default());
    let tell = |parts: &Parts| {
        if parts.service_read && parts.slices_read {
            shared.apply([match &parts.service {
                Some(it) => ClusterFact::Service(convert::service(it, parts.slices.values())),
                None => ClusterFact::ServiceGone(name.clone(), Origin::Api),
            }]);
        }
    };
    let mut on_service = |delta| {
        let mut parts = lock(&parts);
        match delta {
            Delta::Applied(service) => parts.service = Some(service),
            Delta::Deleted(_) => parts.service = None,
            Delta::Synced => {
                parts.service_read = true;
                tell(&parts);
            }
            Delta::ListRefused => {}
        }
    };
    let mut on_slice = |delta: Delta<EndpointSlice>| {
        let mut parts = lock(&parts);
        match delta {
            Delta::Applied(slice) => drop(parts.slices.insert(slice.name(), slice)),
            Delta::Deleted(name) => drop(parts.slices.remove(&name)),
            Delta::Synced | Delta::ListRefused => {
                parts.slices_read = true;
                tell(&parts);
            }
        }
    };
    tokio::join!(
        reflect(api, service_scope, priority, &mut on_service),
        reflect(api, slice_scope, priority, &mut on_slice)
    );
}

/// `listed` is signalled once the nodes are in, or refused.
pub(super) async fn nodes(shared: &Shared, api: &Api, listed: &Notify) {
    reflect(api, Scope::all(NODES), Priority::High, &mut |delta| match delta {
        Delta::Applied(node) => shared.state().apply(ClusterFact::Node(convert::node(&node))),
        Delta::Deleted(name) => shared.state().apply(ClusterFact::NodeGone(name.name)),
        Delta::Synced | Delta::ListRefused => {
            shared.apply([]);
            listed.notify_one();
        }
    })
    .await;
}

/// The server cannot select services by every kind of address, so the first address that nothing
/// else explains starts an index of them all.
pub(super) async fn catalog(shared: &Shared, api: &Api) {
    let signals = Arc::clone(&shared.state().interest.signals);
    signals.catalog_wanted.notified().await;
    reflect(api, Scope::all(SERVICES), Priority::High, &mut |delta| match delta {
        Delta::Applied(service) => {
            let service = convert::service(&service, []);
            let mut state = shared.state();
            if state.was_asked_about(&service) {
                state.follow(&Subject::Service(service.name.clone()));
            }
            state.catalog.apply(&ClusterFact::Service(service));
        }
        Delta::Deleted(name) => {
            shared.state().catalog.apply(&ClusterFact::ServiceGone(name, Origin::Api))
        }
        Delta::Synced | Delta::ListRefused => {}
    })
    .await;
}
