//! The thread that follows the node's links and routes, and moves the probes with them.

use std::{sync::mpsc::SyncSender, time::Duration};

use anyhow::Result;
use tracer_kube::Cluster;
use tracer_model::{facts::changes_layout, record::Fact, time::Time};

use super::{Attached, Notify};
use crate::{clock::Clock, links::Watch};

/// How long it waits for a change: while a link is waiting to be attached to, and otherwise.
const SHORT_WAIT: Duration = Duration::from_millis(50);
const LONG_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Watcher {
    pub watch: Watch,
    pub attached: Attached,
    pub clock: Clock,
    pub notify: Notify,
    pub cluster: Cluster,
    pub facts: SyncSender<(Time, Fact)>,
}

impl Watcher {
    pub(super) fn run(mut self) {
        if let Err(error) = self.follow() {
            (self.notify)(format!("New pods and routes are no longer followed: {error:#}"));
        }
    }

    fn follow(&mut self) -> Result<()> {
        let mut waiting = false;
        loop {
            let changes = self.watch.changes(if waiting { SHORT_WAIT } else { LONG_WAIT })?;
            let moved = changes.iter().any(changes_layout);
            if changes.iter().any(|fact| matches!(fact, Fact::Link(_) | Fact::LinkGone(_))) {
                self.cluster.links_changed();
            }
            // The facts go first, so that no event names a link that is not known.
            let now = self.clock.now();
            if changes.into_iter().any(|fact| self.facts.send((now, fact)).is_err()) {
                return Ok(());
            }
            let mut attached = self.attached.lock();
            let Some(tracer) = attached.as_mut() else { return Ok(()) };
            if moved || waiting {
                for missing in tracer.follow(&self.watch.facts)? {
                    (self.notify)(format!("Cannot see {}: {}", missing.hides, missing.reason));
                }
            }
            waiting = tracer.has_waiting_links();
        }
    }
}
