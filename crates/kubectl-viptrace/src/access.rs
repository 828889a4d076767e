//! Requests to the API server, and what to do when it refuses them.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures_util::future::join_all;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::{Api, Client, api::PostParams};
use serde_json::json;
use viptrace::cli::args::ClusterArgs;

const REQUEST_LIMIT: Duration = Duration::from_secs(30);

/// A WebSocket to `exec` is a `get`, and newer servers ask for `create` as well.
const NEEDED: [(&str, &str); 5] =
    [("create", ""), ("get", ""), ("delete", ""), ("create", "exec"), ("get", "exec")];

/// Gives up on a server that does not answer.
pub(crate) async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let silence = || kube::Error::Service(format!("no answer in {REQUEST_LIMIT:?}").into());
    tokio::time::timeout(REQUEST_LIMIT, request).await.map_err(|_| silence())?
}

/// The HTTP status of a refusal.
pub(crate) fn code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// The server's own words, or else the innermost cause.
pub(crate) fn cause(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

pub(crate) async fn connect(args: &ClusterArgs) -> Result<Client> {
    let client = tracer_kube::client(args.kubeconfig.as_deref(), args.context.as_deref()).await?;
    match ask(client.apiserver_version()).await {
        Err(error) if code(&error) == Some(401) => Err(anyhow!(
            "the API server does not accept your credentials; log in again, or choose another --context"
        )),
        Err(error) if code(&error).is_none() => Err(anyhow!(
            "cannot reach the API server: {}; check that `kubectl version` works",
            cause(&error)
        )),
        _ => Ok(client),
    }
}

/// Fails before a pod exists that could not be used or removed.
pub(crate) async fn check_permissions(client: &Client, namespace: &str) -> Result<()> {
    let reviews = &Api::<SelfSubjectAccessReview>::all(client.clone());
    let refused = NEEDED.map(|(verb, subresource)| async move {
        let review = serde_json::from_value(json!({"spec": {"resourceAttributes": {
            "namespace": namespace, "verb": verb, "resource": "pods", "subresource": subresource,
        }}}));
        // Where the server will not say, the requests themselves tell.
        let answer = ask(reviews.create(&PostParams::default(), &review.ok()?)).await.ok()?;
        let resource = format!("pods/{subresource}");
        (!answer.status?.allowed).then(|| format!("{verb} {}", resource.trim_end_matches('/')))
    });
    let refused: Vec<_> = join_all(refused).await.into_iter().flatten().collect();
    ensure!(
        refused.is_empty(),
        "RBAC does not let you do this in namespace {namespace}: {}.\n\
         Choose another with --pod-namespace, or ask an administrator to run:\n  \
         kubectl create role viptrace -n {namespace} --verb=create,get,list,delete --resource=pods,pods/exec\n  \
         kubectl create rolebinding viptrace -n {namespace} --role=viptrace --user=YOU",
        refused.join(", ")
    );
    Ok(())
}

/// Why a pod was not created.
pub(crate) fn explain_creation(error: &kube::Error, namespace: &str) -> anyhow::Error {
    let cause = cause(error);
    match code(error) {
        Some(403) if cause.contains("violates PodSecurity") => anyhow!(
            "Pod Security forbids privileged pods in namespace {namespace}.\n\
             Choose one that allows them with --pod-namespace (kube-system often does), or make one:\n  \
             kubectl create namespace viptrace\n  \
             kubectl label namespace viptrace pod-security.kubernetes.io/enforce=privileged"
        ),
        Some(404) => {
            anyhow!("there is no namespace {namespace}; check -n, or give --pod-namespace")
        }
        Some(400..500) => anyhow!(
            "the API server refused the pod: {cause}\n\
             Choose a namespace that allows it with --pod-namespace; --dry-run prints the pod."
        ),
        _ => anyhow!("cannot create the pod: {cause}; check the API server, and try again"),
    }
}
