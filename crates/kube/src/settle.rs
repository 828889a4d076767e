//! Waits for all that a command with one answer needs of the API server. A trace never waits for it.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracer_intent::services::PodSearch;
use tracer_model::cluster::{ClusterFact, Origin, Pod, Service};

use crate::{
    api::{self, ApiCell},
    shared::SharedState,
    subscriptions::ObjectKey,
};

/// For the node's own sources and the server's first answer.
const SOURCES_LIMIT: Duration = Duration::from_secs(5);
/// For a server that has answered, and has large lists to give.
const OBJECTS_LIMIT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(5);

pub(crate) async fn settle(shared: &SharedState, api: &ApiCell) {
    let read = shared.wait_until(|it| {
        it.pods_read
            && it.targets_asked
            && it.api_searched
            && (it.nodes_listed || api.get().is_none())
    });
    let (Ok(()), Some(api)) = (timeout(SOURCES_LIMIT, read).await, api.get()) else { return };
    let objects = async {
        shared.state().want_policies(None);
        let found: Vec<_> =
            api_services(shared).into_iter().map(|it| ObjectKey::Service(it.name)).collect();
        found.iter().for_each(|key| shared.state().fetching(|state| state.follow(key)));
        until_idle(shared).await;
        // A trace looks a backend up when a packet goes to it. Here any of them may be asked about.
        for service in api_services(shared).iter().filter(|it| has_unread_pods(shared, it)) {
            let Some(search) = PodSearch::new(service) else { continue };
            let mut each = |pod: Pod| shared.state().apply(ClusterFact::Pod(pod));
            api::pods_of(api, &service.name.namespace, Some(search.selector()), &mut each).await;
        }
        until_idle(shared).await;
    };
    // What has not come by then is said to be unknown.
    let _ = timeout(OBJECTS_LIMIT, objects).await;
}

fn api_services(shared: &SharedState) -> Vec<Service> {
    shared.state().directory.services().filter(|it| it.origin == Origin::Api).cloned().collect()
}

fn has_unread_pods(shared: &SharedState, service: &Service) -> bool {
    let directory = &shared.state().directory;
    let mut pods = service.endpoints.iter().filter_map(|it| it.pod.as_ref());
    pods.any(|name| directory.pod(name).is_none_or(|it| it.origin != Origin::Api))
}

/// An answer that asks for more does so before it counts as given, so there is no moment in between that looks idle.
async fn until_idle(shared: &SharedState) {
    while shared.state().awaits_server() {
        sleep(POLL).await;
    }
}
