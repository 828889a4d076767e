//! Keeps the network policies and the namespaces' labels current, from when the first pod is looked up.
//!
//! A cluster has far fewer policies than pods, so each kind has one watch for all namespaces.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Notify, task::JoinSet, time::sleep};
use tracer_model::cluster::{ObjectName, Policy, PolicyKind, PolicyName};
use tracer_objects::wire::{
    ApiAdminPolicy, ApiNetworkPolicy, MetadataOnly, Object, POLICY_APIS, PolicyApi,
};

use super::{
    kind::{NAMESPACES, NODES},
    reflector::{Delta, MAX_BACKOFF, MIN_BACKOFF, Priority, reflect},
    request::Api,
    scope::ListScope,
};
use crate::{policy_store::PolicyStore, shared::SharedState, util::wall_clock};

/// How often the server is asked which kinds it has, and the nodes' labels are read again.
const REDISCOVERY: Duration = Duration::from_secs(300);

pub(super) async fn run(shared: &Arc<SharedState>, api: &Arc<Api>) {
    let wakeups = Arc::clone(&shared.state().subscriptions.wakeups);
    wakeups.policies_wanted.notified().await;
    let (mut tasks, mut watched) = (JoinSet::new(), BTreeSet::new());
    let admin_changed = Arc::new(Notify::new());
    tasks.spawn(node_labels(Arc::clone(shared), Arc::clone(api), Arc::clone(&admin_changed)));
    loop {
        let mut served = served_kinds(api).await;
        served.retain(|it| watched.insert(it.kind));
        let is_first = shared.state().policies.awaited.is_none();
        *shared.state().policies.awaited.get_or_insert(1) += served.len();
        if is_first {
            tasks.spawn(namespaces(Arc::clone(shared), Arc::clone(api)));
        }
        for kind in served {
            tasks.spawn(policies(
                Arc::clone(shared),
                Arc::clone(api),
                kind,
                Arc::clone(&admin_changed),
            ));
        }
        sleep(REDISCOVERY).await;
    }
}

/// RBAC refuses a kind whether or not the server has it. Discovery is open to every user, and tells the two apart.
async fn served_kinds(api: &Api) -> Vec<PolicyApi> {
    let mut backoff = MIN_BACKOFF;
    loop {
        if let Some(versions) = api.group_versions().await {
            let is_served =
                |it: &PolicyApi| versions.contains(&format!("{}/{}", it.group, it.version));
            return POLICY_APIS.into_iter().filter(is_served).collect();
        }
        sleep(backoff).await;
        backoff = (2 * backoff).min(MAX_BACKOFF);
    }
}

/// Changes the store, and reports what that has made due. `is_awaited` is cleared once the list that it stands for has come.
fn finish(shared: &SharedState, is_awaited: &mut bool, change: impl FnOnce(&mut PolicyStore)) {
    let mut state = shared.state();
    change(&mut state.policies);
    if let (true, Some(awaited)) = (std::mem::take(is_awaited), &mut state.policies.awaited) {
        *awaited -= 1;
    }
    state.report_policies();
}

async fn namespaces(shared: Arc<SharedState>, api: Arc<Api>) {
    let mut is_awaited = true;
    reflect(&api, ListScope::all(NAMESPACES), Priority::High, &mut |delta| match delta {
        Delta::Applied(MetadataOnly { metadata }) => {
            shared.state().policies.set_labels(metadata.name, metadata.labels)
        }
        Delta::Deleted(name) => shared.state().policies.remove_namespace(name.name),
        Delta::Synced | Delta::ListRefused => finish(&shared, &mut is_awaited, |_| ()),
        Delta::Unwatched => {}
    })
    .await;
}

async fn policies(
    shared: Arc<SharedState>,
    api: Arc<Api>,
    served: PolicyApi,
    admin_changed: Arc<Notify>,
) {
    use PolicyKind::*;
    match served.kind {
        NetworkPolicy => {
            watch(&shared, &api, served, &|it: ApiNetworkPolicy| Some(it.into())).await
        }
        AdminNetworkPolicy | BaselineAdminNetworkPolicy | ClusterNetworkPolicy => {
            let convert = |it: ApiAdminPolicy| {
                admin_changed.notify_one();
                it.into_policy(served.kind)
            };
            watch(&shared, &api, served, &convert).await
        }
        _ => watch(&shared, &api, served, &|_: MetadataOnly| None).await,
    }
}

/// Where the whole cluster is refused, it watches the context's namespace too.
async fn watch<K: Object>(
    shared: &SharedState,
    api: &Api,
    served: PolicyApi,
    convert: &(dyn Fn(K) -> Option<Policy> + Sync),
) {
    let kind = served.kind;
    let name = |ObjectName { namespace, name }| PolicyName {
        kind,
        namespace: kind.is_namespaced().then_some(namespace),
        name,
    };
    let store = |delta| match delta {
        Delta::<K>::Applied(object) => {
            let (name, changed) = (name(object.name()), object.metadata().changed());
            shared.state().policies.insert(name, convert(object), changed);
        }
        Delta::Deleted(deleted) => shared.state().policies.remove(&name(deleted), wall_clock()),
        Delta::Synced | Delta::ListRefused | Delta::Unwatched => {}
    };
    let (refused, mut is_awaited, mut was_refused) = (Notify::new(), true, false);
    let mut in_cluster = |delta| match delta {
        Delta::Synced => finish(shared, &mut is_awaited, |it| it.set_read(kind)),
        Delta::ListRefused if std::mem::replace(&mut was_refused, true) => {}
        // The watch of the context's namespace takes over the list that is awaited.
        Delta::ListRefused if kind.is_namespaced() && std::mem::take(&mut is_awaited) => {
            refused.notify_one()
        }
        Delta::ListRefused => finish(shared, &mut is_awaited, |it| it.set_unread(kind, None)),
        other => store(other),
    };
    let in_context = async {
        refused.notified().await;
        let (own, mut is_awaited) = (api.default_namespace(), true);
        let scope = ListScope::all(served.into()).within(Some(own));
        reflect(api, scope, Priority::High, &mut |delta| match delta {
            Delta::Synced => {
                finish(shared, &mut is_awaited, |it| it.set_unread(kind, Some(own.to_owned())))
            }
            Delta::ListRefused => finish(shared, &mut is_awaited, |it| it.set_unread(kind, None)),
            other => store(other),
        })
        .await;
    };
    tokio::join!(
        reflect(api, ListScope::all(served.into()), Priority::High, &mut in_cluster),
        in_context
    );
}

/// Few policies select nodes, and a node has dozens of labels. So only those that are tested are kept.
async fn node_labels(shared: Arc<SharedState>, api: Arc<Api>, admin_changed: Arc<Notify>) {
    loop {
        let _ = tokio::time::timeout(REDISCOVERY, admin_changed.notified()).await;
        let keys =
            BTreeSet::from_iter(shared.state().policies.cluster().node_label_keys().cloned());
        if keys.is_empty() {
            continue;
        }
        *shared.state().policies.awaited.get_or_insert(0) += 1;
        let mut labels = BTreeMap::new();
        // A failure has been reported, and leaves the verdicts that need a node's labels unknown.
        let _ = api
            .search(&ListScope::all(NODES), &mut |MetadataOnly { mut metadata }| {
                metadata.labels.retain(|key, _| keys.contains(key));
                labels.insert(metadata.name, metadata.labels);
            })
            .await;
        finish(&shared, &mut true, |it| it.set_node_labels(labels));
    }
}
