//! Kubernetes names and facts for viptrace.
//!
//! [`ClusterFact`]s are plain data that captures store. A [`Directory`] indexes them, to name
//! addresses and to turn a [`Target`] into [`Selector`]s, the same way live and in replay.
//! With the `sources` feature, `Cluster` gathers the facts from the node and the API server.

mod directory;
mod fact;
#[cfg(feature = "sources")]
mod sources;
mod target;

pub use directory::{Directory, Selector, Unresolved};
pub use fact::{
    ClusterFact, Endpoint, EndpointPort, Node, ObjectName, Origin, Pod, PortRef, Service,
    ServicePort,
};
#[cfg(feature = "sources")]
pub use sources::{ClientError, Cluster, Options, Update, client};
pub use target::{Query, Target, TargetError};
