//! Polls a file for the addresses of named targets, such as a Service's. The kubectl plugin keeps
//! the file up to date, since its pods have no credentials for the API server.

use std::{fs, path::PathBuf, thread, time::Duration};

use anyhow::{Context, Result};
use tracer_model::cluster::{ResolvedTargets, Selector, Target};

use super::shared_tracer::SharedTracer;
use crate::collector::Notify;

const POLL: Duration = Duration::from_millis(100);

/// Loads the file into the probes' filter, and starts a thread that reloads it when it changes.
pub(super) fn follow(path: PathBuf, attached: SharedTracer, notify: Notify) -> Result<()> {
    let mut known = Vec::new();
    // Returns false once the trace has ended.
    let mut update = move || -> Result<bool> {
        let text = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut attached = attached.lock();
        let Some(tracer) = attached.as_mut() else { return Ok(false) };
        if text != known {
            let pairs: Vec<(Target, Vec<Selector>)> = serde_json::from_slice(&text)?;
            tracer.conditions.set_resolved_targets(ResolvedTargets(pairs.into_iter().collect()))?;
            known = text;
        }
        Ok(true)
    };
    update()?;
    thread::spawn(move || {
        loop {
            thread::sleep(POLL);
            match update() {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => {
                    return notify(format!("The filter no longer follows its targets: {error:#}"));
                }
            }
        }
    });
    Ok(())
}
