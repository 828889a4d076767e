//! What is kept current from the API server: the nodes, and each pod and service that is subscribed to.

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
    scope::ListScope,
    wire::{ApiObject, ApiService, ENDPOINT_SLICES, EndpointSlice, NODES, PODS, SERVICES},
};
use crate::{shared::SharedState, subscriptions::ObjectKey, util::lock};

/// Lets a burst of new subscriptions be handled in one pass.
const DEBOUNCE: Duration = Duration::from_millis(20);

/// Runs one task for each watched key, and restarts it if its priority changes.
pub(super) async fn subscribed(shared: &Arc<SharedState>, api: &Arc<Api>) {
    let wakeups = Arc::clone(&shared.state().subscriptions.wakeups);
    let mut tasks = JoinSet::new();
    let mut running: HashMap<ObjectKey, (Priority, AbortHandle)> = HashMap::new();
    loop {
        wakeups.watched_changed.notified().await;
        while tasks.try_join_next().is_some() {}
        {
            let subscriptions = &shared.state().subscriptions;
            let priority = |it: &ObjectKey| {
                if subscriptions.is_target(it) { Priority::High } else { Priority::Low }
            };
            running.retain(|key, (old, task)| {
                let keep = subscriptions.is_watched(key) && *old == priority(key);
                if !keep {
                    task.abort();
                }
                keep
            });
            for key in subscriptions.watched() {
                if !running.contains_key(key) {
                    let priority = priority(key);
                    let task = watch(Arc::clone(shared), Arc::clone(api), key.clone(), priority);
                    running.insert(key.clone(), (priority, tasks.spawn(task)));
                }
            }
        }
        tokio::time::sleep(DEBOUNCE).await;
    }
}

async fn watch(shared: Arc<SharedState>, api: Arc<Api>, key: ObjectKey, priority: Priority) {
    match key {
        ObjectKey::Pod(name) => Box::pin(pod(&shared, &api, name, priority)).await,
        ObjectKey::Service(name) => Box::pin(service(&shared, &api, name, priority)).await,
        ObjectKey::Group(wanted) => Box::pin(group(&shared, &api, wanted)).await,
    }
}

/// Watches the whole namespace, since a watch with a label selector reports a pod that loses the label as deleted.
async fn group(shared: &SharedState, api: &Api, group: Group) {
    let mut unconfirmed: HashSet<_> =
        shared.state().directory.members(&group).map(|pod| pod.name.clone()).collect();
    let is_member = |name: &ObjectName| matches!(shared.state().directory.pod(name), Some(pod) if group.has(pod));
    let gone = |name| ClusterFact::PodGone(name, Origin::Api);
    let scope = ListScope::all(PODS).within(group.namespace.as_deref());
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

async fn pod(shared: &SharedState, api: &Api, name: ObjectName, priority: Priority) {
    let Some(scope) = ListScope::object(PODS, &name) else { return };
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

/// A service is applied only once its EndpointSlices are listed, or it would seem to have no endpoints.
#[derive(Default)]
struct ServiceWithSlices {
    service: Option<ApiService>,
    service_read: bool,
    slices: BTreeMap<ObjectName, EndpointSlice>,
    slices_read: bool,
}

async fn service(shared: &SharedState, api: &Api, name: ObjectName, priority: Priority) {
    let scopes = (ListScope::object(SERVICES, &name), ListScope::object(ENDPOINT_SLICES, &name));
    let (Some(service_scope), Some(slice_scope)) = scopes else { return };
    let parts = Mutex::new(ServiceWithSlices::default());
    let publish = |parts: &ServiceWithSlices| {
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
                publish(&parts);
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
                publish(&parts);
            }
        }
    };
    tokio::join!(
        reflect(api, service_scope, priority, &mut on_service),
        reflect(api, slice_scope, priority, &mut on_slice)
    );
}

/// `listed` is signalled once the nodes are listed, or the list is refused.
pub(super) async fn nodes(shared: &SharedState, api: &Api, listed: &Notify) {
    reflect(api, ListScope::all(NODES), Priority::High, &mut |delta| match delta {
        Delta::Applied(node) => shared.state().apply(ClusterFact::Node(convert::node(&node))),
        Delta::Deleted(name) => shared.state().apply(ClusterFact::NodeGone(name.name)),
        Delta::Synced | Delta::ListRefused => {
            shared.apply([]);
            shared.progress.send_modify(|progress| progress.nodes_listed = true);
            listed.notify_one();
        }
    })
    .await;
}

/// Field selectors do not cover every address that a service has, so the first address that nothing
/// else explains starts a watch on all services.
pub(super) async fn service_index(shared: &SharedState, api: &Api) {
    let wakeups = Arc::clone(&shared.state().subscriptions.wakeups);
    wakeups.service_index_wanted.notified().await;
    reflect(api, ListScope::all(SERVICES), Priority::High, &mut |delta| match delta {
        Delta::Applied(service) => {
            let service = convert::service(&service, []);
            let mut state = shared.state();
            if state.was_asked_about(&service) {
                state.follow(&ObjectKey::Service(service.name.clone()));
            }
            state.service_index.apply(&ClusterFact::Service(service));
        }
        Delta::Deleted(name) => {
            shared.state().service_index.apply(&ClusterFact::ServiceGone(name, Origin::Api))
        }
        Delta::Synced | Delta::ListRefused => {}
    })
    .await;
}
