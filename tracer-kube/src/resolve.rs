//! When enough sources have spoken to say what the name targets mean.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};
use tracer_model::cluster::{Directory, Nearest, Selector, Target, Unresolved};

use super::Shared;

/// How long the API server gets to show a better match than the one that the node knows.
const API_GRACE: Duration = Duration::from_millis(400);
/// How long it gets when the node has no answer.
const API_LIMIT: Duration = Duration::from_secs(6);
/// How long the node's own sources get.
const NODE_LIMIT: Duration = Duration::from_secs(15);
const SUGGESTION_LIMIT: Duration = Duration::from_secs(3);

/// Which sources have had their say, whether or not they had anything to tell.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    pub rules_offered: bool,
    pub pods_read: bool,
    pub kubeconfig_read: bool,
    pub api_searched: bool,
}

pub(super) async fn resolve(shared: &Shared) -> Result<Vec<Selector>, Unresolved> {
    let start = Instant::now();
    let mut changes = shared.progress.subscribe();
    loop {
        let progress = *changes.borrow_and_update();
        let waited = start.elapsed();
        let failure = {
            let mut state = shared.state();
            let verdicts =
                shared.targets.iter().map(|it| judge(&state.directory, it, progress, waited));
            match verdicts.collect::<Option<Result<Vec<_>, _>>>() {
                Some(Ok(targets)) => return Ok(state.pin(targets)),
                Some(Err(failure)) => Some(failure),
                None => None,
            }
        };
        if let Some(failure) = failure {
            return Err(with_suggestions(shared, failure, progress).await);
        }
        let next = [API_GRACE, API_LIMIT].into_iter().find(|limit| *limit > waited);
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(start + next.unwrap_or(NODE_LIMIT)) => {}
        }
    }
}

/// The qualified target or why there is none; `None` while another source may yet change that.
fn judge(
    directory: &Directory,
    target: &Target,
    progress: Progress,
    waited: Duration,
) -> Option<Result<Target, Unresolved>> {
    let needs_rules = !matches!(target, Target::Pod(_));
    let needs_pods = matches!(target, Target::Pod(_) | Target::Either(_));
    let node_done = progress.kubeconfig_read
        && (progress.rules_offered || !needs_rules)
        && (progress.pods_read || !needs_pods);
    let verdict = directory.qualify(target).and_then(|it| directory.select(&it).map(|_| it));
    let patience = match &verdict {
        Ok(found) if is_beyond_doubt(directory, target, found) => return Some(verdict),
        Ok(_) => API_GRACE,
        Err(_) => API_LIMIT,
    };
    let api_done = progress.api_searched || waited >= patience;
    ((node_done && api_done) || waited >= NODE_LIMIT).then_some(verdict)
}

/// Whether no object that is still unknown could be a better match.
fn is_beyond_doubt(directory: &Directory, target: &Target, found: &Target) -> bool {
    fn namespace(target: &Target) -> Option<&str> {
        target.query()?.namespace.as_deref()
    }
    let service_may_exist = matches!((target, found), (Target::Either(_), Target::Pod(_)));
    !service_may_exist && namespace(found) == namespace(target).or(directory.preferred_namespace())
}

/// Adds the names that only the API server knows to those suggested for an unknown target.
async fn with_suggestions(shared: &Shared, failure: Unresolved, progress: Progress) -> Unresolved {
    let Unresolved::Unknown { target: text, .. } = &failure else { return failure };
    let is_unknown =
        |it: &&Target| it.to_string() == *text && shared.state().directory.qualify(it).is_err();
    let (Some(target), Some(api), true) =
        (shared.targets.iter().find(is_unknown), shared.api.get(), progress.api_searched)
    else {
        return failure;
    };
    let mut nearest = Nearest::to(target);
    nearest.consider_all(&shared.state().directory);
    // What was seen before the limit still makes suggestions.
    let _ = timeout(SUGGESTION_LIMIT, super::api::suggest(api, &mut nearest)).await;
    Unresolved::unknown(target, nearest.finish())
}
