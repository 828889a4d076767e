//! Kubernetes' objects and names.
//!
//! [`ClusterFact`]s are plain data that captures store. A [`Directory`] indexes them, to name addresses
//! and to turn a [`Target`] into [`Selector`]s, the same way live and in replay.

mod detail;
mod directory;
mod fact;
mod policy;
mod target;

pub use detail::*;
pub use directory::{Directory, ResolvedTargets, Selector, Unresolved, nearest::Nearest};
pub use fact::{
    ClusterFact, EndpointPort, Node, ObjectName, Origin, Pod, PortRef, Service, ServiceEndpoint,
    ServicePort,
};
pub use policy::*;
pub use target::{
    Group, LabelSelector, Members, Query, Requirement, Target, TargetError, Workload,
};
