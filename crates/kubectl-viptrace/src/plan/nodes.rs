//! Which nodes to trace on, and whether a pod can run there.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1;
use kube::{Api, Client, ResourceExt, api::ListParams};
use tracer_model::filter::UsageError;
use tracer_terminal::console;

use super::scope::TargetScope;
use crate::{
    access::{ask, cause, code},
    args::Args,
    pod::is_tolerated,
};

/// Only the name is known to a user who may not read nodes.
#[derive(Debug, Default)]
pub(crate) struct PlannedNode {
    pub name: String,
    pub architecture: Option<String>,
    pub addresses: Vec<IpAddr>,
}

type LeftOut = Vec<(String, anyhow::Error)>;

pub(super) async fn pick(
    args: &Args,
    scope: &TargetScope,
    client: &Client,
) -> Result<(Vec<PlannedNode>, LeftOut)> {
    let names = if args.nodes.node.is_empty() {
        choose(args, scope, client).await?
    } else {
        Vec::from_iter(BTreeSet::from_iter(args.nodes.node.iter().cloned()))
    };
    let found = join_all(names.iter().map(|name| find(client, name, &args.pods.tolerate))).await;
    let (mut nodes, mut left_out) = (Vec::new(), Vec::new());
    for (name, node) in names.into_iter().zip(found) {
        match node {
            Ok(node) => nodes.push(node),
            Err(error) => left_out.push((name, error)),
        }
    }
    Ok((nodes, left_out))
}

/// Fails for a node on which no pod can run.
pub(crate) async fn find(client: &Client, name: &str, tolerated: &[String]) -> Result<PlannedNode> {
    match ask(Api::<v1::Node>::all(client.clone()).get(name)).await {
        Ok(object) => examine(&object, tolerated),
        Err(error) if code(&error) == Some(404) => {
            Err(anyhow!("there is no such node; `kubectl get nodes` lists them"))
        }
        // The user may not read nodes. Any problem then shows when the pod is created.
        Err(_) => Ok(PlannedNode { name: name.to_owned(), ..PlannedNode::default() }),
    }
}

pub(crate) async fn linux_nodes(client: &Client) -> Result<Vec<String>> {
    let linux = ListParams::default().labels("kubernetes.io/os!=windows");
    let all = ask(Api::<v1::Node>::all(client.clone()).list_metadata(&linux)).await;
    let all = all.map_err(|error| {
        anyhow!("cannot list the nodes: {}; name them with --node", cause(&error))
    })?;
    Ok(all.iter().map(ResourceExt::name_any).collect())
}

async fn choose(args: &Args, scope: &TargetScope, client: &Client) -> Result<Vec<String>> {
    let mut names = scope.nodes();
    if args.nodes.all_nodes {
        let others = linux_nodes(client).await?.into_iter().filter(|name| !names.contains(name));
        names.append(&mut others.collect());
    } else if scope.lacks_clients() {
        console::tell(
            "A service's address is translated on the client's node. To trace there too, add the \
             client as a target (pod/NAME), or give --all-nodes.",
        );
    }
    if names.is_empty() {
        bail!(UsageError(
            "no pod of a target says which node to trace on; add the client as a target (pod/NAME), or \
             give --node NAME or --all-nodes"
                .to_owned()
        ));
    }
    let (found, cap) = (names.len(), usize::from(args.nodes.max_nodes));
    if found > cap {
        names.truncate(cap);
        console::tell(&format!(
            "Tracing on {cap} of {found} nodes; raise --max-nodes, or choose with --node."
        ));
    }
    Ok(names)
}

fn examine(node: &v1::Node, tolerated: &[String]) -> Result<PlannedNode> {
    let status = node.status.clone().unwrap_or_default();
    let info = status.node_info.unwrap_or_default();
    let system = info.operating_system;
    ensure!(matches!(&*system, "linux" | ""), "it runs {system}, and viptrace needs Linux");
    ensure!(
        !status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "Unknown"),
        "its kubelet has stopped reporting, so no pod can start; log in to it and run viptrace there"
    );
    // The pod is bound to its node, so the scheduler's taints do not concern it.
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let barring = taints.filter(|it| it.effect == "NoExecute" && !is_tolerated(&it.key, tolerated));
    let keys = barring.map(|taint| taint.key.as_str()).collect::<Vec<_>>().join(",");
    ensure!(
        keys.is_empty(),
        "a NoExecute taint keeps pods off it; to run anyway, add --tolerate {keys}"
    );
    let architecture = Some(info.architecture).filter(|it| !it.is_empty());
    let addresses = status.addresses.iter().flatten().filter_map(|it| it.address.parse().ok());
    Ok(PlannedNode { name: node.name_any(), architecture, addresses: addresses.collect() })
}
