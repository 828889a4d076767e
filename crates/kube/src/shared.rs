//! What the sources' tasks share with each other and with the `Cluster` handle.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard},
};

use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tracer_model::cluster::{ClusterFact, Target};

use crate::{state::ClusterState, util::lock};

/// Which sources have finished their first read, whether or not it found anything.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SourceProgress {
    pub rules_offered: bool,
    pub pods_read: bool,
    pub kubeconfig_read: bool,
    /// The targets that are addresses have been asked about.
    pub targets_asked: bool,
    /// When the API client had its credentials, or turned out to have none.
    pub logged_in: Option<Instant>,
    /// The first list of the nodes has come, or has been refused.
    pub nodes_listed: bool,
    /// The search for the targets has ended, or there is no API server.
    pub api_searched: bool,
    /// The server could not be reached, or did not answer.
    pub api_failed: bool,
}

pub(crate) struct SharedState {
    /// The targets that are names, and not addresses.
    pub targets: Vec<Target>,
    pub state: Mutex<ClusterState>,
    pub progress: watch::Sender<SourceProgress>,
    pub links_changed: Notify,
    /// The names of the containers that the runtime listed last, by id.
    pub containers: Mutex<HashMap<String, String>>,
}

impl SharedState {
    pub(crate) fn state(&self) -> MutexGuard<'_, ClusterState> {
        lock(&self.state)
    }

    pub(crate) async fn wait_until(&self, reached: impl FnMut(&SourceProgress) -> bool) {
        // The sender is `self`'s own, so the channel cannot close.
        let _ = self.progress.subscribe().wait_for(reached).await;
    }

    /// Takes the lock for one fact at a time, so that a large batch holds nobody up.
    pub(crate) fn apply(&self, facts: impl IntoIterator<Item = ClusterFact>) {
        for fact in facts {
            self.state().apply(fact);
        }
        self.state().refresh_resolved_targets();
        self.progress.send_modify(|_| ());
    }
}
