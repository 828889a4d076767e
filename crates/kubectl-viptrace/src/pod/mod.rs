//! The life of the pod that traces one node.
//!
//! The client deletes it. If the client cannot, the pod ends when the heartbeats stop, or at the latest
//! at its deadline, and a later run deletes what is left.

mod manifest;
mod progress;
pub(crate) mod remote;

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams},
};
pub(crate) use manifest::{is_tolerated, manifest};
use progress::StartupPhase;
use remote::PodKeepalive;

use crate::{
    access::{ask, code},
    args::PodArgs,
    binary::Binaries,
};

const POLL: Duration = Duration::from_millis(500);

/// Waits for a pod to run, and copies viptrace into it. `report` is told of each step.
pub(crate) async fn prepare(
    api: &Api<Pod>,
    name: &str,
    args: &PodArgs,
    binaries: &Binaries,
    report: impl Fn(&'static str),
) -> Result<PodKeepalive> {
    let mut step = "";
    let mut enter = |next| {
        if std::mem::replace(&mut step, next) != next {
            report(next);
        }
    };
    let steps = async {
        loop {
            match ask(api.get(name)).await {
                Ok(pod) => match progress::of(&pod, &args.image)? {
                    StartupPhase::Unclaimed => enter("waiting for the kubelet"),
                    StartupPhase::Starting => enter("pulling the image and starting the pod"),
                    StartupPhase::Running => break,
                },
                Err(error) if code(&error) == Some(404) => {
                    bail!("its pod was deleted; check that the node exists, and its taints")
                }
                Err(_) => enter("waiting for the API server"),
            }
            tokio::time::sleep(POLL).await;
        }
        enter("copying viptrace");
        let hold = remote::hold(api, name).await?;
        remote::install(api, name, binaries.for_architecture(&hold.machine)?).await?;
        Ok(hold)
    };
    let limit = args.start_timeout;
    match tokio::time::timeout(limit, steps).await {
        Ok(outcome) => outcome,
        Err(_) => bail!(
            "still {step} after {limit:?}; see `kubectl get events`, or raise --start-timeout"
        ),
    }
}

/// Returns the names of those that could not be deleted.
pub(crate) async fn delete(api: &Api<Pod>, names: &[String]) -> Vec<String> {
    // With a grace period, a pod stays for as long as its kubelet is away.
    let at_once = &DeleteParams::default().grace_period(0);
    let failures = names.iter().map(|name| async move {
        let error = ask(api.delete(name, at_once)).await.err()?;
        (code(&error) != Some(404)).then(|| name.clone())
    });
    join_all(failures).await.into_iter().flatten().collect()
}

/// Deletes the pods that ended by themselves after their client died, as far as the user may.
pub(crate) async fn sweep(api: &Api<Pod>) {
    let (key, value) = manifest::LABEL;
    let ours = ListParams::default().labels(&format!("{key}={value}"));
    let Ok(pods) = ask(api.list(&ours)).await else { return };
    // Any other failure is news that its own client has yet to read.
    let has_ended = |pod: &&Pod| {
        pod.status.as_ref().is_some_and(|status| {
            status.phase.as_deref() == Some("Succeeded")
                || status.reason.as_deref() == Some("DeadlineExceeded")
        })
    };
    delete(api, &Vec::from_iter(pods.iter().filter(has_ended).map(Pod::name_any))).await;
}
