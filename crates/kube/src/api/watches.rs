//! What is kept current from the API server: the nodes, and each pod and service that is subscribed to.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::Notify,
    task::{AbortHandle, JoinSet},
};
use tracer_model::cluster::{ClusterFact, Group, Node, ObjectName, Origin, Pod};
use tracer_objects::wire::{ApiNode, ApiPod};

use super::{
    kind::{NODES, PODS},
    reflector::{Delta, Priority, reflect},
    request::Api,
    scope::ListScope,
    services,
};
use crate::{
    shared::SharedState,
    subscriptions::{ListState, ObjectKey},
};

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
    match &key {
        ObjectKey::Pod(name) => Box::pin(pod(&shared, &api, name, priority)).await,
        ObjectKey::Service(name) => {
            Box::pin(services::one(&shared, &api, name.clone(), priority)).await
        }
        ObjectKey::Group(wanted) => Box::pin(group(&shared, &api, wanted)).await,
        ObjectKey::PodsOn(node) => Box::pin(pods_on(&shared, &api, node)).await,
    }
}

/// Passes the pods in a scope to `each`, and notes when `key` has been read.
async fn reflect_pods(
    shared: &SharedState,
    api: &Api,
    (key, scope, priority): (ObjectKey, ListScope, Priority),
    each: &mut (dyn FnMut(Delta<ApiPod>) + Send),
) {
    let mut state = ListState::Awaited;
    reflect(api, scope, priority, &mut |delta| {
        let next = delta.state_after(state);
        each(delta);
        if let Some(next) = next {
            state = next;
            shared.state().subscriptions.set_state(&key, state);
        }
    })
    .await;
}

/// Watches the whole namespace, since a watch with a label selector reports a pod that loses the label as deleted.
async fn group(shared: &SharedState, api: &Api, group: &Group) {
    let mut unconfirmed: HashSet<_> =
        shared.state().directory.members(group).map(|pod| pod.name.clone()).collect();
    let is_member = |name: &ObjectName| matches!(shared.state().directory.pod(name), Some(pod) if group.has(pod));
    let gone = |name| ClusterFact::PodGone(name, Origin::Api);
    let scope = ListScope::all(PODS).within(group.namespace.as_deref());
    reflect_pods(
        shared,
        api,
        (ObjectKey::Group(group.clone()), scope, Priority::High),
        &mut |delta| match delta {
            Delta::Applied(pod) => {
                let pod = Pod::from(pod);
                unconfirmed.remove(&pod.name);
                if group.has(&pod) || is_member(&pod.name) {
                    shared.state().apply(ClusterFact::Pod(pod));
                }
            }
            Delta::Deleted(name) => shared.state().apply(gone(name)),
            Delta::Synced => shared.apply(unconfirmed.drain().map(gone)),
            Delta::ListRefused | Delta::Unwatched => {}
        },
    )
    .await;
}

async fn pod(shared: &SharedState, api: &Api, name: &ObjectName, priority: Priority) {
    let key = ObjectKey::Pod(name.clone());
    let Some(scope) = ListScope::object(PODS, name) else {
        return shared.state().subscriptions.set_state(&key, ListState::Refused);
    };
    let gone = ClusterFact::PodGone(name.clone(), Origin::Api);
    let mut latest = gone.clone();
    reflect_pods(shared, api, (key, scope, priority), &mut |delta| match delta {
        Delta::Applied(pod) => latest = ClusterFact::Pod(pod.into()),
        Delta::Deleted(_) => latest = gone.clone(),
        Delta::Synced => shared.apply([latest.clone()]),
        Delta::ListRefused | Delta::Unwatched => {}
    })
    .await;
}

/// The API server indexes pods by `spec.nodeName`, for the kubelets' own watches. Of those pods only the agents' are reported
/// unasked.
async fn pods_on(shared: &SharedState, api: &Api, node: &str) {
    let scope = ListScope::by_field(PODS, "spec.nodeName", node);
    reflect_pods(
        shared,
        api,
        (ObjectKey::PodsOn(node.to_owned()), scope, Priority::High),
        &mut |delta| match delta {
            Delta::Applied(pod) => {
                let (pod, mut state) = (Pod::from(pod), shared.state());
                let agent = tracer_intent::is_agent(&pod).then(|| ObjectKey::Pod(pod.name.clone()));
                state.apply(ClusterFact::Pod(pod));
                agent.iter().for_each(|key| state.follow(key));
            }
            Delta::Deleted(name) => shared.state().apply(ClusterFact::PodGone(name, Origin::Api)),
            Delta::Synced => shared.apply([]),
            Delta::ListRefused | Delta::Unwatched => {}
        },
    )
    .await;
}

/// `listed` is signalled once the nodes are listed, or the list is refused.
pub(super) async fn nodes(shared: &SharedState, api: &Api, listed: &Notify) {
    reflect(api, ListScope::all(NODES), Priority::High, &mut |delta: Delta<ApiNode>| match delta {
        Delta::Applied(node) => {
            let (node, mut state) = (Node::from(&node), shared.state());
            // A kubelet's heartbeat writes the Node too, and is no news.
            let is_same = |old: &Node| *old == Node { changed: old.changed, ..node.clone() };
            if !state.directory.node(&node.name).is_some_and(is_same) {
                state.apply(ClusterFact::Node(node));
            }
        }
        Delta::Unwatched => {}
        Delta::Deleted(name) => shared.state().apply(ClusterFact::NodeGone(name.name)),
        Delta::Synced | Delta::ListRefused => {
            shared.apply([]);
            shared.progress.send_modify(|progress| progress.nodes_listed = true);
            listed.notify_one();
        }
    })
    .await;
}
