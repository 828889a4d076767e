//! The thread that follows the node's links and routes, and moves the probes with them.

use std::{sync::mpsc::SyncSender, time::Duration};

use anyhow::Result;
use tracer_kube::Cluster;
use tracer_model::{facts::changes_layout, record::Fact, time::Time};

use super::{Attached, Notify};
use crate::{
    clock::Clock,
    links::Watch,
    stacked::{self, Scan},
};

/// How long it waits for a change: while a link is waiting to be attached to, and otherwise.
const SHORT_WAIT: Duration = Duration::from_millis(50);
const LONG_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Watcher {
    pub watch: Watch,
    pub stacked: Scan,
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
            let mut changes = self.watch.changes(if waiting { SHORT_WAIT } else { LONG_WAIT })?;
            let moved = changes.iter().any(changes_layout);
            let in_pods = self.stacked.changes();
            let has_stacked_moved = !in_pods.is_empty();
            changes.extend(in_pods);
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
            let mut missing =
                if moved || waiting { tracer.follow(&self.watch.facts)? } else { Vec::new() };
            if has_stacked_moved {
                missing.extend(tracer.follow_stacked(&self.stacked.links(), &stacked::TRACEPOINT)?);
            }
            for missing in missing {
                (self.notify)(format!("Cannot see {}: {}", missing.hides, missing.reason));
            }
            tracer.follow_modules()?.into_iter().for_each(&*self.notify);
            waiting = tracer.has_waiting_links();
        }
    }
}
