//! A call that fails in the model, and that nobody has made.

use super::{Code, Prediction};
use crate::{
    cluster::{ObjectName, ServiceEndpoint, ServicePort},
    named::NamedEndpoint,
    record::{Listener, TrafficPolicy},
};

#[derive(Clone, Debug, PartialEq)]
pub struct SimulatedFailure {
    pub code: Code,
    pub client: NamedEndpoint,
    /// What is called, and where DNAT sends that.
    pub service: NamedEndpoint,
    pub backend: NamedEndpoint,
    pub prediction: Prediction,
    pub detail: Option<FailureDetail>,
    /// The handshake works, and packets of this length do not.
    pub length: Option<u32>,
    /// The destinations of further calls that fail for the same cause.
    pub others: Vec<NamedEndpoint>,
}

/// What the cluster's objects and the listening sockets add to a failure.
#[derive(Clone, Debug, PartialEq)]
pub enum FailureDetail {
    NoEndpoints {
        service: Option<ObjectName>,
        endpoints: Vec<ServiceEndpoint>,
        /// The policy for the address that is called, if it is `Local`.
        local_policy: Option<TrafficPolicy>,
    },
    NoSuchPort {
        service: ObjectName,
        ports: Vec<ServicePort>,
    },
    /// The request reaches the address that it is for, where only these sockets listen.
    Listeners(Vec<Listener>),
}
