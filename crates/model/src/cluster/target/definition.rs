//! The forms that a target takes once it is parsed.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Group;
use crate::cluster::{ObjectName, PortRef};

/// One TARGET of the command line, or a `-l`. It displays as it can be typed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    Address(IpAddr, Option<u16>),
    Network(IpNet),
    Pod(Query),
    Service(Query),
    /// `name` or `namespace/name`: a service, or else a pod.
    Either(Query),
    /// One endpoint of a service, by its hostname: `db-0.db.data.svc`.
    Member(String, Query),
    Group(Group),
}

/// The name in a target.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Query {
    pub namespace: Option<String>,
    pub name: String,
    pub port: Option<PortRef>,
}

impl Query {
    /// The object meant, if the namespace is given.
    pub fn object_name(&self) -> Option<ObjectName> {
        Some(ObjectName::new(self.namespace.as_ref()?, &self.name))
    }

    pub fn matches(&self, name: &ObjectName) -> bool {
        self.name == name.name && self.namespace.as_ref().is_none_or(|own| *own == name.namespace)
    }
}

impl Target {
    /// Whether it takes a [`Directory`](crate::cluster::Directory) that knows the name to select it.
    pub fn is_name(&self) -> bool {
        !matches!(self, Self::Address(..) | Self::Network(_))
    }

    pub fn has_port(&self) -> bool {
        match self {
            Self::Address(_, port) => port.is_some(),
            Self::Group(group) => group.port.is_some(),
            _ => matches!(self.query(), Some(query) if query.port.is_some()),
        }
    }

    /// The name in a target that is one pod or one service.
    pub fn query(&self) -> Option<&Query> {
        match self {
            Self::Address(..) | Self::Network(_) | Self::Group(_) => None,
            Self::Pod(query) | Self::Service(query) | Self::Either(query) => Some(query),
            Self::Member(_, query) => Some(query),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, query) = match self {
            Self::Address(address, None) => return address.fmt(f),
            Self::Address(address, Some(port)) => return SocketAddr::new(*address, *port).fmt(f),
            Self::Network(net) => return net.fmt(f),
            Self::Group(group) => return group.fmt(f),
            Self::Pod(query) => ("pod/", query),
            Self::Service(query) => ("svc/", query),
            Self::Either(query) | Self::Member(_, query) => ("", query),
        };
        let name = &query.name;
        match (self, &query.namespace) {
            (Self::Member(host, _), Some(namespace)) => write!(f, "{host}.{name}.{namespace}.svc")?,
            (Self::Member(host, _), None) => write!(f, "{host}.{name}")?,
            (_, Some(namespace)) => write!(f, "{kind}{namespace}/{name}")?,
            (_, None) => write!(f, "{kind}{name}")?,
        }
        query.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}
