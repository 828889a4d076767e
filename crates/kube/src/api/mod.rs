//! The API server as a source, read-only.
//!
//! Only nodes are watched whole from the start. A pod or a service is found by a search when its
//! address or name first comes up, and is then watched by name, so the cost follows what is traced
//! and not the size of the cluster. Policies, and the indexes of all services and all EndpointSlices, each
//! start when they are first needed.

mod config;
mod connection;
mod credential;
mod kind;
mod policies;
mod reflector;
mod request;
mod scope;
mod search;
mod services;
mod throttle;
mod tls;
mod watches;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

pub use config::{ClientError, client};
pub(super) use config::{connect as connect_with, load, root_cause};
use futures_util::future::join_all;
use request::{Api, RequestFailure};
pub(super) use search::{pods_of, suggest};
use throttle::RequestLimiter;
pub(super) use throttle::RequestRate;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use crate::{options::ClusterOptions, shared::SharedState, state::Update};

/// A lookup uses the nodes' addresses and pod CIDRs if it has them, but does not depend on them.
const WAIT_FOR_NODES: Duration = Duration::from_secs(2);

/// Empty until the client is built, and for good if there is no API server.
pub(super) type ApiCell = Arc<OnceLock<Arc<Api>>>;

pub(super) async fn run(shared: Arc<SharedState>, cell: ApiCell, options: ClusterOptions) {
    match connect(&shared, &options).await {
        Ok(api) => serve(&shared, cell.get_or_init(|| Arc::new(api))).await,
        Err(ClientError::NotConfigured) => {}
        Err(error) => {
            shared.state().send(Update::Notice(format!("names come from this node only: {error}")));
        }
    }
    shared.progress.send_modify(|progress| {
        progress.kubeconfig_read = true;
        progress.logged_in.get_or_insert_with(Instant::now);
        progress.api_searched = true;
    });
}

async fn connect(shared: &SharedState, options: &ClusterOptions) -> Result<Api, ClientError> {
    if options.node_only {
        return Err(ClientError::NotConfigured);
    }
    let config = config::load(options.kubeconfig.as_deref(), options.context.as_deref()).await?;
    shared.state().directory.prefer_namespace(&config.default_namespace);
    shared.progress.send_modify(|progress| progress.kubeconfig_read = true);
    let url = &config.cluster_url;
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    let server = format!("{}{port}", url.host().unwrap_or_default());
    let namespace = config.default_namespace.clone();
    let client = config::connect(config).await?;
    shared.progress.send_modify(|progress| progress.logged_in = Some(Instant::now()));
    let throttle = RequestLimiter::new(client, server, shared.state().outbox.clone());
    Ok(Api::new(throttle, namespace))
}

async fn serve(shared: &Arc<SharedState>, api: &Arc<Api>) {
    let nodes_listed = Notify::new();
    let targets = async {
        let outcomes =
            join_all(shared.targets.iter().map(|target| search::target(shared, api, target))).await;
        shared.progress.send_modify(|progress| {
            progress.api_searched = true;
            progress.api_failed = outcomes.contains(&Err(RequestFailure::Transient));
        });
    };
    let addresses = async {
        let _ = timeout(WAIT_FOR_NODES, nodes_listed.notified()).await;
        search::addresses(shared, api).await;
    };
    tokio::join!(
        targets,
        addresses,
        watches::nodes(shared, api, &nodes_listed),
        watches::subscribed(shared, api),
        services::index(shared, api),
        services::slice_index(shared, api),
        policies::run(shared, api),
    );
}
