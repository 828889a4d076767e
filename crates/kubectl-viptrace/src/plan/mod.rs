//! From the arguments to the nodes to trace on, and what to trace there.

mod command;
mod follow;
mod nodes;
mod scope;

use std::{net::IpAddr, time::Duration};

use anyhow::{Result, anyhow};
use kube::Client;
pub(crate) use nodes::{PlannedNode, find as find_node, linux_nodes};
pub(crate) use scope::TargetScope;
use tokio::time::{Instant, sleep};
use tracer_kube::Cluster;
use tracer_model::{
    cluster::{Directory, Target},
    filter::Filter,
};

use crate::args::Args;

/// How long the API server gets to say whose an address is. Many are nobody's.
const LOOKUP_LIMIT: Duration = Duration::from_secs(3);

pub(crate) struct TracePlan {
    pub nodes: Vec<PlannedNode>,
    /// Nodes that should be traced and cannot be, and why.
    pub left_out: Vec<(String, anyhow::Error)>,
    /// viptrace's arguments, the same on every node.
    pub arguments: Vec<String>,
    /// The filter's names, as given and qualified.
    names: Vec<(Target, Target)>,
    /// The nodes that the targets' pods were on, traced or not.
    target_nodes: Vec<String>,
}

pub(crate) async fn make(
    args: &Args,
    filter: &Filter,
    client: &Client,
    cluster: &Cluster,
) -> Result<TracePlan> {
    cluster.resolve().await.map_err(|error| anyhow!("{error}"))?;
    let directory = look_up(filter, cluster).await;
    let scope = TargetScope::of(filter, &directory)?;
    let (nodes, left_out) = nodes::pick(args, &scope, client).await?;
    let addresses: Vec<_> = nodes.iter().flat_map(|node| node.addresses.iter().copied()).collect();
    let literal = filter.targets.iter().filter(|target| !target.is_name()).cloned().collect();
    let literal = TargetScope::of(&Filter { targets: literal, ..Filter::default() }, &directory)?;
    let arguments = command::arguments(args, filter, &literal.targets(&addresses));
    let names = filter.subjects().into_iter().filter(Target::is_name);
    let names = names
        .map(|given| Ok((given.clone(), directory.qualify(&given)?)))
        .collect::<Result<_>>()?;
    Ok(TracePlan { nodes, left_out, arguments, names, target_nodes: scope.nodes() })
}

/// Waits until the filter's addresses have owners.
async fn look_up(filter: &Filter, cluster: &Cluster) -> Directory {
    let targets = filter.targets.iter().filter_map(|target| match target {
        Target::Address(address, port) => Some((*address, port.unwrap_or(0))),
        _ => None,
    });
    let wanted: Vec<(IpAddr, u16)> =
        targets.chain(scope::hosts(filter).map(|it| (it, 0))).collect();
    let deadline = Instant::now() + LOOKUP_LIMIT;
    loop {
        for &socket in &wanted {
            for proto in scope::PROTOCOLS {
                cluster.facts_about(socket.into(), proto.0);
            }
        }
        let directory = cluster.directory();
        let is_owned = |&(address, port): &(IpAddr, u16)| {
            directory.pod_at(address).is_some()
                || (port == 0 && directory.node_at(address).is_some())
                || scope::service_at(&directory, address, port).is_some()
        };
        if wanted.iter().all(is_owned) || Instant::now() >= deadline {
            return directory;
        }
        sleep(Duration::from_millis(100)).await;
    }
}
