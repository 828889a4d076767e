//! What a pod's status means for the trace.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;

use super::manifest::CONTAINER;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum StartupPhase {
    /// No kubelet has reported on it.
    Unclaimed,
    Starting,
    Running,
}

/// Fails for a pod that will not run.
pub(super) fn of(pod: &Pod, image: &str) -> Result<StartupPhase> {
    let status = pod.status.clone().unwrap_or_default();
    let containers = status.container_statuses.unwrap_or_default();
    let own = containers.into_iter().find(|container| container.name == CONTAINER);
    let state = own.and_then(|container| container.state).unwrap_or_default();
    let text = |text: Option<String>| text.unwrap_or_default();
    if let Some(ended) = state.terminated {
        let cause = text(ended.message.or(ended.reason));
        bail!(
            "its container ended at once ({cause}); use an --image with sh for the node's architecture"
        );
    }
    if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        let (reason, message) = (text(status.reason), text(status.message));
        if reason == "TaintToleration" {
            bail!(
                "a NoExecute taint keeps pods off it; to run anyway, add --tolerate with the taint's key"
            );
        }
        bail!("its kubelet refused the pod ({reason}: {message}); see `kubectl describe node`");
    }
    if state.running.is_some() {
        return Ok(StartupPhase::Running);
    }
    let Some(waiting) = state.waiting else { return Ok(StartupPhase::Unclaimed) };
    let (reason, message) = (text(waiting.reason), text(waiting.message));
    if reason.contains("Image") || reason == "RegistryUnavailable" {
        bail!(
            "it cannot pull {image} ({reason}: {message}); give an --image that it can pull, such as \
             busybox from your own registry"
        );
    }
    if reason.ends_with("Error") {
        bail!("its runtime cannot start the container ({reason}: {message}); try another --image");
    }
    Ok(StartupPhase::Starting)
}
