//! Pods and containers' names from the container runtime, through read-only calls of CRI `runtime.v1`.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use prost::Message;
use tracer_model::cluster::{ObjectName, Origin, Pod};

use super::grpc::{Channel, Error};
use tracer_objects::wire::addresses;

const LIST: &str = "/runtime.v1.RuntimeService/ListPodSandbox";
const STATUS: &str = "/runtime.v1.RuntimeService/PodSandboxStatus";
const CONTAINERS: &str = "/runtime.v1.RuntimeService/ListContainers";
const SANDBOX_READY: i32 = 0;
const NAMESPACE_OF_NODE: i32 = 2;

/// The ready sandboxes, by id.
#[derive(Default)]
pub(super) struct Sandboxes(HashMap<String, (i64, Pod)>);

impl Sandboxes {
    /// A sandbox's addresses never change, so only new ones are asked for their status.
    pub(super) async fn refresh(&mut self, socket: &Path) -> Result<(), Error> {
        let channel = Channel::open(socket).await?;
        let filter = SandboxFilter { state: Some(StateValue { state: SANDBOX_READY }) };
        let list: ListResponse = channel.call(LIST, ListRequest { filter: Some(filter) }).await?;
        self.0.retain(|id, _| list.items.iter().any(|item| item.id == *id));
        for Sandbox { id } in list.items {
            if self.0.contains_key(&id) {
                continue;
            }
            match channel.call(STATUS, StatusRequest { id: id.clone() }).await {
                Ok(StatusResponse { status }) => {
                    self.0.extend(status.and_then(pod).map(|it| (id, it)))
                }
                // The sandbox was removed after the list.
                Err(Error::Status(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) fn contains(&self, id: &str) -> bool {
        self.0.contains_key(id)
    }

    /// Each pod once, from its newest sandbox.
    pub(super) fn pods(&self) -> Vec<Pod> {
        let mut all: Vec<_> = self.0.values().collect();
        all.sort_by_key(|(created, pod)| (&pod.name, std::cmp::Reverse(*created)));
        all.dedup_by_key(|(_, pod)| pod.name.clone());
        all.into_iter().map(|(_, pod)| pod.clone()).collect()
    }
}

/// Each container's id and name.
pub(super) async fn containers(socket: &Path) -> Result<HashMap<String, String>, Error> {
    let channel = Channel::open(socket).await?;
    let list: ContainerList = channel.call(CONTAINERS, ListRequest { filter: None }).await?;
    Ok(list.containers.into_iter().filter_map(|it| Some((it.id, it.metadata?.name))).collect())
}

fn pod(status: SandboxStatus) -> Option<(i64, Pod)> {
    let SandboxMetadata { name, namespace } = status.metadata?;
    let NetworkStatus { ip, additional_ips } = status.network.unwrap_or_default();
    let options = status.linux.and_then(|linux| linux.namespaces?.options);
    let pod = Pod {
        addresses: addresses(std::iter::once(ip).chain(additional_ips.into_iter().map(|it| it.ip))),
        host_network: options.is_some_and(|it| it.network == NAMESPACE_OF_NODE),
        labels: Some(status.labels),
        ..Pod::new(ObjectName { namespace, name }, Origin::Cri)
    };
    Some((status.created_at, pod))
}

/// Declares the fields of CRI's messages that are used, by their numbers in `api.proto`.
macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = ($($wire:tt)*)),* })*) => {$(
        #[derive(Message)]
        struct $name {
            $(#[prost($($wire)*)] $field: $type),*
        }
    )*};
}

messages! {
    ListRequest { filter: Option<SandboxFilter> = (message, optional, tag = "1") }
    SandboxFilter { state: Option<StateValue> = (message, optional, tag = "2") }
    StateValue { state: i32 = (int32, tag = "1") }
    ListResponse { items: Vec<Sandbox> = (message, repeated, tag = "1") }
    Sandbox { id: String = (string, tag = "1") }
    ContainerList { containers: Vec<Container> = (message, repeated, tag = "1") }
    Container {
        id: String = (string, tag = "1"),
        metadata: Option<ContainerMetadata> = (message, optional, tag = "3")
    }
    ContainerMetadata { name: String = (string, tag = "1") }
    StatusRequest { id: String = (string, tag = "1") }
    StatusResponse { status: Option<SandboxStatus> = (message, optional, tag = "1") }
    SandboxStatus {
        metadata: Option<SandboxMetadata> = (message, optional, tag = "2"),
        created_at: i64 = (int64, tag = "4"),
        network: Option<NetworkStatus> = (message, optional, tag = "5"),
        linux: Option<LinuxStatus> = (message, optional, tag = "6"),
        labels: BTreeMap<String, String> = (btree_map = "string, string", tag = "7")
    }
    SandboxMetadata { name: String = (string, tag = "1"), namespace: String = (string, tag = "3") }
    NetworkStatus {
        ip: String = (string, tag = "1"),
        additional_ips: Vec<PodIp> = (message, repeated, tag = "2")
    }
    PodIp { ip: String = (string, tag = "1") }
    LinuxStatus { namespaces: Option<LinuxNamespaces> = (message, optional, tag = "1") }
    LinuxNamespaces { options: Option<NamespaceOptions> = (message, optional, tag = "2") }
    NamespaceOptions { network: i32 = (int32, tag = "1") }
}
