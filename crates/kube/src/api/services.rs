//! Keeps services current: one by its name with its EndpointSlices, or all of them in an index.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::Notify;
use tracer_intent::services::{PodSearch, lacks_endpoints};
use tracer_model::cluster::{ClusterFact, ObjectName, Origin, SelectedPods, Service};
use tracer_objects::wire::{ApiPod, ApiService, EndpointSlice, Object};

use super::{
    kind::{ENDPOINT_SLICES, PODS, SERVICES},
    reflector::{Delta, Priority, reflect},
    request::Api,
    scope::ListScope,
};
use crate::{
    shared::SharedState,
    subscriptions::{ListState, ObjectKey},
    util::lock,
};

/// Between two lists of pods for one service.
const SEARCH_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct ServiceParts {
    service: Option<ApiService>,
    slices: BTreeMap<ObjectName, EndpointSlice>,
    /// Of the service, and of its slices.
    states: [ListState; 2],
    selected: Option<Box<SelectedPods>>,
}

impl ServiceParts {
    /// `None` until both have been listed, or the service would seem to have no endpoints.
    fn fact(&self, name: &ObjectName) -> Option<ClusterFact> {
        if !self.states[0].has_objects() || self.states[1] == ListState::Awaited {
            return None;
        }
        let Some(service) = &self.service else {
            return Some(ClusterFact::ServiceGone(name.clone(), Origin::Api));
        };
        let slices = self.states[1].has_objects().then(|| self.slices.values().collect());
        let mut service = service.with_slices(slices);
        if let (true, Some(detail)) = (lacks_endpoints(&service), &mut service.detail) {
            detail.selected.clone_from(&self.selected);
        }
        Some(ClusterFact::Service(service))
    }
}

pub(super) async fn one(shared: &SharedState, api: &Api, name: ObjectName, priority: Priority) {
    let key = ObjectKey::Service(name.clone());
    let scopes = (ListScope::object(SERVICES, &name), ListScope::object(ENDPOINT_SLICES, &name));
    let (Some(service_scope), Some(slice_scope)) = scopes else {
        return shared.state().subscriptions.set_state(&key, ListState::Refused);
    };
    let (parts, lacks_pods) = (Mutex::new(ServiceParts::default()), Notify::new());
    let publish = |parts: &ServiceParts| {
        let (fact, mut state) = (parts.fact(&name), parts.states[0].min(parts.states[1]));
        if let Some(ClusterFact::Service(service)) = &fact
            && lacks_endpoints(service)
            && PodSearch::new(service).is_some()
            && parts.selected.is_none()
        {
            lacks_pods.notify_one();
            state = ListState::Awaited;
        }
        shared.apply(fact);
        shared.state().subscriptions.set_state(&key, state);
    };
    let advance = |parts: &mut ServiceParts, which: usize, next: Option<ListState>| match next {
        Some(state) => {
            parts.states[which] = state;
            publish(parts);
        }
        // What the selector found was found for the service as it was.
        None => parts.selected = None,
    };
    let mut on_service = |delta: Delta<ApiService>| {
        let mut parts = lock(&parts);
        let next = delta.state_after(parts.states[0]);
        match delta {
            Delta::Applied(service) => parts.service = Some(service),
            Delta::Deleted(_) => parts.service = None,
            _ => {}
        }
        advance(&mut parts, 0, next);
    };
    let mut on_slice = |delta: Delta<EndpointSlice>| {
        let mut parts = lock(&parts);
        let next = delta.state_after(parts.states[1]);
        match delta {
            Delta::Applied(slice) => drop(parts.slices.insert(slice.name(), slice)),
            Delta::Deleted(name) => drop(parts.slices.remove(&name)),
            _ => {}
        }
        advance(&mut parts, 1, next);
    };
    let search = async {
        loop {
            lacks_pods.notified().await;
            let Some(ClusterFact::Service(service)) = lock(&parts).fact(&name) else { continue };
            let selected = search_pods(api, &service).await;
            {
                let mut parts = lock(&parts);
                let is_unchanged = parts.fact(&name) == Some(ClusterFact::Service(service));
                if let (true, Some(selected)) = (is_unchanged, selected) {
                    parts.selected = Some(Box::new(selected));
                    publish(&parts);
                }
                shared.state().subscriptions.set_state(&key, parts.states[0].min(parts.states[1]));
            }
            tokio::time::sleep(SEARCH_PAUSE).await;
        }
    };
    tokio::join!(
        reflect(api, service_scope, priority, &mut on_service),
        reflect(api, slice_scope, priority, &mut on_slice),
        search
    );
}

/// Asks for the pods that match. Only if there are none are the namespace's other pods listed, and then the other namespaces.
async fn search_pods(api: &Api, service: &Service) -> Option<SelectedPods> {
    let (mut search, namespace) = (PodSearch::new(service)?, Some(&*service.name.namespace));
    let matching = ListScope::all(PODS).labelled(search.selector());
    api.search(&matching.clone().within(namespace), &mut |it: ApiPod| search.consider(&it.into()))
        .await
        .ok()?;
    for scope in [ListScope::all(PODS).within(namespace), matching] {
        if !search.has_match() {
            // The nearest pod is optional, and a failure has been reported already.
            let _ = api.search(&scope, &mut |it: ApiPod| search.consider(&it.into())).await;
        }
    }
    Some(search.finish())
}

/// Field selectors do not cover every address that a service has, so the first address that nothing
/// else explains starts a watch on all services.
pub(super) async fn index(shared: &SharedState, api: &Api) {
    let wakeups = Arc::clone(&shared.state().subscriptions.wakeups);
    wakeups.service_index_wanted.notified().await;
    reflect(api, ListScope::all(SERVICES), Priority::High, &mut |delta: Delta<ApiService>| {
        let mut state = shared.state();
        let before = state.subscriptions.service_index.unwrap_or_default();
        state.subscriptions.service_index = Some(delta.state_after(before).unwrap_or(before));
        match delta {
            Delta::Applied(mut service) => {
                service.spec.selector.clear();
                let service = service.with_slices(None);
                if state.was_asked_about(&service) {
                    state.follow(&ObjectKey::Service(service.name.clone()));
                }
                state.service_index.apply(&ClusterFact::Service(service));
            }
            Delta::Deleted(name) => {
                state.service_index.apply(&ClusterFact::ServiceGone(name, Origin::Api))
            }
            Delta::Synced if before == ListState::Awaited => {
                state.follow_services_like_asked_names()
            }
            _ => {}
        }
    })
    .await;
}

/// For those who hold the whole of the node's proxy against the API server.
pub(super) async fn slice_index(shared: &SharedState, api: &Api) {
    let wakeups = Arc::clone(&shared.state().subscriptions.wakeups);
    wakeups.slice_index_wanted.notified().await;
    reflect(api, ListScope::all(ENDPOINT_SLICES), Priority::High, &mut |delta: Delta<
        EndpointSlice,
    >| {
        let mut state = shared.state();
        let before = state.subscriptions.slice_index.unwrap_or_default();
        state.subscriptions.slice_index = Some(delta.state_after(before).unwrap_or(before));
        match delta {
            Delta::Applied(slice) => state.slice_index.insert(&slice),
            Delta::Deleted(name) => state.slice_index.remove(&name),
            _ => {}
        }
    })
    .await;
}
