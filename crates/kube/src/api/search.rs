//! Lists without a watch: which pod has an address, and which objects have a name.

use std::{net::IpAddr, sync::Arc};

use tracer_model::cluster::{
    ClusterFact, Group, LabelSelector, Members, Nearest, Origin, Pod, Target,
};
use tracer_objects::wire::{ApiPod, ApiService, EndpointSlice, MetadataOnly, Object};

use super::{
    kind::{ENDPOINT_SLICES, PODS, SERVICES},
    reflector::{MAX_BACKOFF, MIN_BACKOFF},
    request::{Api, RequestFailure},
    scope::ListScope,
};
use crate::{shared::SharedState, subscriptions::ObjectKey};

/// Works through the addresses that were asked about and are not known.
pub(super) async fn addresses(shared: &SharedState, api: &Api) {
    let wakeups = Arc::clone(&shared.state().subscriptions.wakeups);
    loop {
        let next = shared.state().subscriptions.next_lookup();
        let Some(address) = next else {
            wakeups.lookup_queued.notified().await;
            continue;
        };
        let mut backoff = MIN_BACKOFF;
        let outcome = loop {
            match find_pod_by_address(shared, api, address).await {
                Err(RequestFailure::Transient) => tokio::time::sleep(backoff).await,
                outcome => break outcome,
            }
            backoff = (2 * backoff).min(MAX_BACKOFF);
        };
        if !is_known(shared, address) {
            let mut state = shared.state();
            state.subscriptions.want_service_index();
            if outcome.is_ok()
                && !api.is_refused(PODS)
                && state.directory.node_at(address).is_none()
            {
                state.apply(ClusterFact::NoPodAt(address));
            }
        }
    }
}

fn is_known(shared: &SharedState, address: IpAddr) -> bool {
    let state = shared.state();
    let anywhere = (address, 0).into();
    state.directory.pod_at(address).is_some()
        || state.directory.service_at(anywhere, 0).is_some()
        || (state.directory.node_at(address).is_some() && state.rules_name_services)
}

async fn find_pod_by_address(
    shared: &SharedState,
    api: &Api,
    address: IpAddr,
) -> Result<(), RequestFailure> {
    let mut scopes = vec![ListScope::by_field(PODS, "status.podIP", &address.to_string())];
    {
        // `status.podIP` is only a pod's first address, and no field selector covers `podIPs`. So also try the pod that
        // an EndpointSlice names for the address, and the pods of the node whose `podCIDRs` hold it.
        let directory = &shared.state().directory;
        if directory.node_at(address).is_some() {
            return Ok(());
        }
        let from_api = directory.services().filter(|it| it.origin == Origin::Api);
        let endpoint = from_api.flat_map(|it| &it.endpoints).find(|it| it.address == address);
        let named = endpoint.and_then(|it| ListScope::object(PODS, it.pod.as_ref()?));
        scopes.splice(..0, named);
        let node =
            directory.nodes().find(|it| it.pod_cidrs.iter().any(|net| net.contains(&address)));
        scopes.extend(node.map(|it| ListScope::by_field(PODS, "spec.nodeName", &it.name)));
    }
    for scope in scopes {
        if is_known(shared, address) {
            break;
        }
        api.search(&scope, &mut |pod: ApiPod| {
            let pod = Pod::from(pod);
            if !pod.host_network && pod.addresses.contains(&address) {
                offer(shared, ObjectKey::Pod(pod.name.clone()), ClusterFact::Pod(pod));
            }
        })
        .await?;
    }
    Ok(())
}

/// Finds the objects that `target` may mean.
pub(super) async fn target(
    shared: &SharedState,
    api: &Api,
    target: &Target,
) -> Result<(), RequestFailure> {
    if let Target::Group(wanted) = target {
        return group(shared, api, wanted).await;
    }
    let Some(query) = target.query() else { return Ok(()) };
    let scope = |kind| ListScope::by_name(kind, &query.name).within(query.namespace.as_deref());
    // The matches are applied together, or an ambiguous name would resolve to the first.
    let (mut services, mut slices, mut pods) = (Vec::new(), Vec::new(), Vec::new());
    // A failure has been reported already, and leaves the target to the node's own sources.
    let mut outcome = Ok(());
    if !matches!(target, Target::Pod(_)) {
        outcome = api.search(&scope(SERVICES), &mut |it: ApiService| services.push(it)).await;
    }
    if !services.is_empty() {
        outcome =
            api.search(&scope(ENDPOINT_SLICES), &mut |it: EndpointSlice| slices.push(it)).await;
    }
    let has_slices = outcome.is_ok();
    if matches!(target, Target::Pod(_) | Target::Either(_)) {
        outcome =
            outcome.and(api.search(&scope(PODS), &mut |it: ApiPod| pods.push(Pod::from(it))).await);
    }
    for service in services {
        let own = slices.iter().filter(|it| it.name().namespace == service.name().namespace);
        let fact = ClusterFact::Service(service.with_slices(has_slices.then(|| own.collect())));
        offer(shared, ObjectKey::Service(service.name()), fact);
    }
    for pod in pods {
        offer(shared, ObjectKey::Pod(pod.name.clone()), ClusterFact::Pod(pod));
    }
    outcome
}

/// A group with no namespace is sought in the whole cluster only if the context's has none of its pods.
async fn group(shared: &SharedState, api: &Api, group: &Group) -> Result<(), RequestFailure> {
    let preferred = shared.state().directory.preferred_namespace().map(str::to_owned);
    let mut members = Vec::new();
    for namespace in [group.namespace.as_deref().or(preferred.as_deref()), None] {
        let mut scope = ListScope::all(PODS).within(namespace);
        if let Members::Labelled(selector) = &group.members {
            scope = scope.labelled(selector);
        }
        api.search(&scope, &mut |pod: ApiPod| {
            members.extend(Some(Pod::from(pod)).filter(|pod| group.has(pod)))
        })
        .await?;
        if !members.is_empty() || group.namespace.is_some() {
            break;
        }
    }
    for pod in members {
        offer(shared, ObjectKey::Pod(pod.name.clone()), ClusterFact::Pod(pod));
    }
    Ok(())
}

/// Passes a namespace's pods to `each`, or those with some labels. A failure has been reported.
pub(crate) async fn pods_of(
    api: &Api,
    namespace: &str,
    labels: Option<&LabelSelector>,
    each: &mut (dyn FnMut(Pod) + Send),
) {
    let scope = ListScope::all(PODS).within(Some(namespace));
    let scope = labels.into_iter().fold(scope, ListScope::labelled);
    let _ = api.search(&scope, &mut |pod: ApiPod| each(pod.into())).await;
}

/// Applies a fact, unless a watch may already have a newer one.
fn offer(shared: &SharedState, key: ObjectKey, fact: ClusterFact) {
    let mut state = shared.state();
    let origin = match &key {
        ObjectKey::Pod(name) => state.directory.pod(name).map(|pod| pod.origin),
        ObjectKey::Service(name) => state.directory.service(name).map(|service| service.origin),
        ObjectKey::Group(_) | ObjectKey::PodsOn(_) => None,
    };
    if origin != Some(Origin::Api) || !state.subscriptions.is_watched(&key) {
        state.apply(fact);
        state.refresh_resolved_targets();
    }
}

/// Shows `nearest` the name of every service and pod, keeping none of them.
pub(crate) async fn suggest(api: &Api, nearest: &mut Nearest<'_>) {
    let (services, pods) = (ListScope::all(SERVICES), ListScope::all(PODS));
    // Suggestions are optional, and a failure has been reported already.
    let _ =
        api.search(&services, &mut |it: MetadataOnly| nearest.consider_service(&it.name())).await;
    let _ = api.search(&pods, &mut |it: MetadataOnly| nearest.consider_pod(&it.name())).await;
}
