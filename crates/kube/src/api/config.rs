//! Finding the API server, by kubectl's conventions, but without its fallback to localhost:8080.

use std::path::{Path, PathBuf};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::connection;
use crate::util::detached;

/// Why there is no client.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("there is no kubeconfig and this is not a pod; give --kubeconfig or set KUBECONFIG")]
    NotConfigured,
    #[error("cannot use the kubeconfig: {0}; check it, and --context, with `kubectl config view`")]
    Kubeconfig(String),
    #[error("cannot use the pod's service account: {0}; mount its token, or give --kubeconfig")]
    InCluster(String),
    #[error("cannot set up the connection: {0}; check that kubectl works with this kubeconfig")]
    Setup(String),
}

/// A client for `kubeconfig`, else `KUBECONFIG`, else `~/.kube/config`, else the pod's account.
/// It makes no connection yet.
pub async fn client(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<Client, ClientError> {
    connect(load(kubeconfig, context).await?).await
}

pub(crate) async fn load(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<Config, ClientError> {
    let invalid = |error| ClientError::Kubeconfig(root_cause(&error));
    let files = kubeconfig.map_or_else(usual_files, |path| vec![path.to_owned()]);
    if files.is_empty() {
        return match (context, std::env::var_os("KUBERNETES_SERVICE_HOST")) {
            (Some(context), _) => {
                Err(ClientError::Kubeconfig(format!("there is none to hold context {context:?}")))
            }
            (None, Some(_)) => {
                Config::incluster().map_err(|it| ClientError::InCluster(root_cause(&it)))
            }
            (None, None) => Err(ClientError::NotConfigured),
        };
    }
    let mut merged = Kubeconfig::default();
    for file in files {
        let unreadable =
            |it| ClientError::Kubeconfig(format!("{}: {}", file.display(), root_cause(&it)));
        merged =
            merged.merge(Kubeconfig::read_from(&file).map_err(unreadable)?).map_err(invalid)?;
    }
    add_schemes(&mut merged);
    let options = KubeConfigOptions { context: context.map(str::to_owned), ..Default::default() };
    Config::from_custom_kubeconfig(merged, &options).await.map_err(invalid)
}

/// To kubectl, a server with no scheme speaks plain HTTP, as `kubectl proxy` does.
fn add_schemes(kubeconfig: &mut Kubeconfig) {
    let clusters = kubeconfig.clusters.iter_mut().filter_map(|it| it.cluster.as_mut());
    for server in clusters.filter_map(|it| it.server.as_mut()).filter(|it| !it.contains("://")) {
        server.insert_str(0, "http://");
    }
}

/// Like kubectl, this skips the files that do not exist.
fn usual_files() -> Vec<PathBuf> {
    let files: Vec<_> = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => std::env::split_paths(&list).collect(),
        None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    files.into_iter().filter(|file| file.is_file()).collect()
}

/// Building a client blocks while it runs the kubeconfig's credential plugin.
pub(crate) async fn connect(config: Config) -> Result<Client, ClientError> {
    let built =
        detached(move || connection::build(config).map_err(|error| root_cause(&*error))).await;
    built
        .unwrap_or_else(|| Err("no thread could be started".to_owned()))
        .map_err(ClientError::Setup)
}

/// The first line of the innermost error. The lines after it may quote a file with credentials.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    root.to_string().lines().next().unwrap_or_default().chars().take(200).collect()
}
