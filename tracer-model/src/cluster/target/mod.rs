//! What to trace, as people type or paste it.

mod address;
mod error;
mod name;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use error::Problem;
pub use error::TargetError;
use ipnet::IpNet;
pub(crate) use name::dashed_address;
use serde::{Deserialize, Serialize};

use crate::cluster::{ObjectName, PortRef};

/// One TARGET of the command line. It displays in a form that parses back to itself.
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
    /// Parses one or more targets, parted by commas or spaces. `namespace` is that of `-n`, and
    /// applies to the names that do not carry their own.
    pub fn parse_list(text: &str, namespace: Option<&str>) -> Result<Vec<Self>, TargetError> {
        let namespace = namespace.map(|given| {
            name::label(&given.trim().to_ascii_lowercase())
                .map_err(|_| TargetError::new(given, Problem::Namespace))
        });
        let namespace = namespace.transpose()?;
        let mut targets = Vec::new();
        for word in words(text) {
            let target = parse(&word.to_ascii_lowercase(), namespace.as_deref())
                .map_err(|problem| TargetError::new(&word, problem))?;
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        if targets.is_empty() { Err(TargetError::new(text, Problem::Empty)) } else { Ok(targets) }
    }

    /// Whether it takes a [`Directory`](crate::cluster::Directory) that knows the name to select it.
    pub fn is_name(&self) -> bool {
        self.query().is_some()
    }

    pub fn query(&self) -> Option<&Query> {
        match self {
            Self::Address(..) | Self::Network(_) => None,
            Self::Pod(query) | Self::Service(query) | Self::Either(query) => Some(query),
            Self::Member(_, query) => Some(query),
        }
    }
}

/// Splits a list, and closes stray gaps as in `svc / web`, `svc web` and `web : 80`.
fn words(text: &str) -> Vec<String> {
    let mut all = Vec::new();
    for item in text.split(',') {
        let mut words: Vec<String> = Vec::new();
        let parts = item.split_whitespace().map(|part| part.trim_matches(['"', '\'', '`']));
        for part in parts.filter(|part| !part.is_empty()) {
            let continues = part.starts_with(['/', ':']) && !part.starts_with("::");
            match words.last_mut() {
                Some(last) if continues || (last.ends_with(['/', ':']) && is_open(last)) => {
                    last.push_str(part);
                }
                Some(last) if name::Kind::parse(&last.to_ascii_lowercase()).is_some() => {
                    last.push('/');
                    last.push_str(part);
                }
                _ => words.push(part.to_owned()),
            }
        }
        all.append(&mut words);
    }
    all
}

/// A URL may end in a slash, and an IPv6 address in colons.
fn is_open(word: &str) -> bool {
    !word.contains("://") && !word.ends_with("::")
}

fn parse(word: &str, namespace: Option<&str>) -> Result<Target, Problem> {
    let word = match word.split_once("://") {
        Some((_scheme, rest)) => {
            let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
            authority.rsplit('@').next().unwrap_or(authority)
        }
        None => word,
    };
    if address::is_meant(word) { address::parse(word) } else { name::parse(word, namespace) }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, query) = match self {
            Self::Address(address, None) => return address.fmt(f),
            Self::Address(address, Some(port)) => return SocketAddr::new(*address, *port).fmt(f),
            Self::Network(net) => return net.fmt(f),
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
