//! Keeps the nodes' tracers told of what the filter's names stand for.

use std::{collections::HashSet, time::Duration};

use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tracer_model::{
    cluster::{Directory, Target},
    filter::Filter,
};
use tracer_terminal::console;

use super::{TracePlan, scope::TargetScope};
use crate::names::ClusterNames;

/// Lets a burst of changes be sent as one.
const SETTLE: Duration = Duration::from_millis(100);

impl TracePlan {
    /// Gives lines of JSON for `--meanings`, for as long as the task is kept.
    pub(crate) fn follow(
        &self,
        sources: &ClusterNames,
    ) -> (watch::Receiver<String>, AbortOnDropHandle<()>) {
        let (names, sources) = (self.names.clone(), sources.clone());
        let mut known_nodes: HashSet<_> =
            self.nodes.iter().map(|node| &node.name).chain(&self.target_nodes).cloned().collect();
        let (sender, receiver) =
            watch::channel(resolved_targets(&names, &sources.cluster.directory()).0);
        let task = tokio::spawn(async move {
            loop {
                sources.changed.notified().await;
                let (line, nodes) = resolved_targets(&names, &sources.cluster.directory());
                sender.send_if_modified(|sent| std::mem::replace(sent, line.clone()) != line);
                for node in nodes.into_iter().filter(|node| known_nodes.insert(node.clone())) {
                    console::tell(&format!(
                        "A target now has a pod on {node}, which is not traced. To trace there too, start again, or give --all-nodes."
                    ));
                }
                sleep(SETTLE).await;
            }
        });
        (receiver, AbortOnDropHandle::new(task))
    }
}

/// With the nodes that the names' pods are on. A name that is gone stands for nothing.
fn resolved_targets(names: &[(Target, Target)], directory: &Directory) -> (String, Vec<String>) {
    let (mut pairs, mut nodes) = (Vec::new(), Vec::new());
    for (given, qualified) in names {
        let filter = Filter { targets: vec![qualified.clone()], ..Filter::default() };
        let scope = TargetScope::of(&filter, directory).unwrap_or_default();
        nodes.extend(scope.nodes());
        pairs.push((given, scope.selectors));
    }
    (serde_json::json!(pairs).to_string(), nodes)
}
