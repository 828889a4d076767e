//! Services whose entries on the node have differed from their EndpointSlices for longer than a sync takes.

use serde::{Deserialize, Serialize};

use super::program::Product;
use crate::{cluster::ObjectName, net::Endpoint, time::Time};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StaleServices {
    pub table: ServiceTable,
    /// The oldest few. With none, the node has caught up.
    pub entries: Vec<StaleService>,
    /// How many there are in all.
    pub count: usize,
}

/// Where the node keeps services' backends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServiceTable {
    /// kube-proxy's, in iptables or nftables.
    Rules,
    Ipvs,
    Map(Product),
}

/// One port of one cluster IP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StaleService {
    /// IPVS keeps no name of a service that has been deleted.
    pub service: Option<ObjectName>,
    pub frontend: Endpoint,
    pub difference: ServiceDifference,
    /// By the wall clock, as the objects' own times are.
    pub since: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServiceDifference {
    /// The node has no entry for it.
    Missing,
    /// The node has one, and the API server does not.
    Leftover,
    /// The ready endpoints that the node lacks, and the backends that it should no longer have.
    Backends { missing: Vec<Endpoint>, extra: Vec<Endpoint> },
}
