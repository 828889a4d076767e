//! Resolves the targets that are names, at the start of a trace.
//!
//! The node answers at once, but the API server may know a better match, or be down. So a name waits for the server
//! only as long as its answer could matter.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};
use tracer_model::cluster::{Directory, Nearest, ResolvedTargets, Target, Unresolved};

use crate::{
    api::{self, ApiCell},
    shared::{SharedState, SourceProgress},
};

/// How long the API server gets to show a better match than the one that the node knows.
const API_GRACE: Duration = Duration::from_millis(400);
/// How long it gets when the node has no answer, from the moment that there are credentials.
const API_LIMIT: Duration = Duration::from_secs(10);
/// How long a credential plugin gets. It may wait for the user to log in.
const LOGIN_LIMIT: Duration = Duration::from_secs(120);
/// How long the node's own sources get.
const NODE_LIMIT: Duration = Duration::from_secs(15);
const SUGGESTION_LIMIT: Duration = Duration::from_secs(3);

/// Until when a target that the node does not know waits for the API server.
fn api_deadline(progress: SourceProgress, start: Instant) -> Instant {
    progress.logged_in.map_or(start + LOGIN_LIMIT, |time| time.max(start) + API_LIMIT)
}

pub(super) async fn resolve(
    shared: &SharedState,
    api: &ApiCell,
) -> Result<ResolvedTargets, Unresolved> {
    let start = Instant::now();
    let mut changes = shared.progress.subscribe();
    loop {
        let progress = *changes.borrow_and_update();
        let now = Instant::now();
        let failure = {
            let mut state = shared.state();
            let verdicts = shared.targets.iter().map(|given| {
                let verdict = try_qualify(&state.directory, given, progress, start, now)?;
                Some(verdict.map(|qualified| (given.clone(), qualified)))
            });
            match verdicts.collect::<Option<Result<Vec<_>, _>>>() {
                Some(Ok(targets)) => return Ok(state.bind_targets(targets)),
                Some(Err(failure)) => Some(failure),
                None => None,
            }
        };
        if let Some(failure) = failure {
            return Err(explain(shared, api, failure, progress).await);
        }
        let limits = [start + API_GRACE, start + NODE_LIMIT, api_deadline(progress, start)];
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(limits.into_iter().filter(|limit| *limit > now).min().unwrap_or(now)) => {}
        }
    }
}

/// The qualified target or why there is none; `None` while another source may yet change that.
fn try_qualify(
    directory: &Directory,
    target: &Target,
    progress: SourceProgress,
    start: Instant,
    now: Instant,
) -> Option<Result<Target, Unresolved>> {
    let needs_rules = !matches!(target, Target::Pod(_) | Target::Group(_));
    let needs_pods = matches!(target, Target::Pod(_) | Target::Either(_) | Target::Group(_));
    let node_done = progress.kubeconfig_read
        && (progress.rules_offered || !needs_rules)
        && (progress.pods_read || !needs_pods);
    let verdict = directory.qualify(target).and_then(|it| directory.select(&it).map(|_| it));
    let deadline = match &verdict {
        Ok(found) if is_best_possible_match(directory, target, found) => return Some(verdict),
        Ok(_) => start + API_GRACE,
        Err(_) => api_deadline(progress, start),
    };
    let api_done = progress.api_searched || now >= deadline;
    if api_done && (node_done || now >= start + NODE_LIMIT) { Some(verdict) } else { None }
}

/// A name is called unknown only if the API server, where there is one, has answered.
async fn explain(
    shared: &SharedState,
    api: &ApiCell,
    failure: Unresolved,
    progress: SourceProgress,
) -> Unresolved {
    let (Unresolved::Unknown { target, .. } | Unresolved::NoPods { target }) = &failure else {
        return failure;
    };
    let silent = match progress.logged_in {
        _ if progress.api_searched && !progress.api_failed => {
            return with_suggestions(shared, api, failure).await;
        }
        Some(_) => "the API server",
        None => "the kubeconfig's credential plugin",
    };
    let cause = format!(
        "{silent} did not answer, and nothing on this machine has the name; check that kubectl works, or give an address"
    );
    Unresolved::Unanswered { target: target.clone(), cause }
}

/// Whether no object that is still unknown could be a better match.
fn is_best_possible_match(directory: &Directory, target: &Target, found: &Target) -> bool {
    fn namespace(target: &Target) -> Option<&str> {
        target.query()?.namespace.as_deref()
    }
    let service_may_exist = matches!((target, found), (Target::Either(_), Target::Pod(_)));
    let may_have_more = matches!(target, Target::Group(_));
    !service_may_exist
        && !may_have_more
        && namespace(found) == namespace(target).or(directory.preferred_namespace())
}

/// Adds the names that only the API server knows to those suggested for an unknown target.
async fn with_suggestions(shared: &SharedState, api: &ApiCell, failure: Unresolved) -> Unresolved {
    let Unresolved::Unknown { target: text, .. } = &failure else { return failure };
    let is_unknown =
        |it: &&Target| it.to_string() == *text && shared.state().directory.qualify(it).is_err();
    let (Some(target), Some(api)) = (shared.targets.iter().find(is_unknown), api.get()) else {
        return failure;
    };
    let mut nearest = Nearest::to(target);
    nearest.consider_all(&shared.state().directory);
    // What was seen before the limit still makes suggestions.
    let _ = timeout(SUGGESTION_LIMIT, api::suggest(api, &mut nearest)).await;
    Unresolved::unknown(target, nearest.finish())
}
