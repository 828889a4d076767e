//! What to trace, as people type or paste it.

mod address;
mod error;
mod group;
mod labels;
mod name;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use error::Problem;
pub use error::TargetError;
pub use group::{Group, Members, Workload};
use ipnet::IpNet;
pub use labels::{LabelSelector, Requirement};
pub(crate) use name::dashed_address;
use serde::{Deserialize, Serialize};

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
    /// Parses one or more targets, parted by commas or spaces. `namespace` is that of `-n`, and
    /// applies to the names that do not carry their own.
    pub fn parse_list(text: &str, namespace: Option<&str>) -> Result<Vec<Self>, TargetError> {
        let namespace = namespace.map(Self::namespace).transpose()?;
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

    /// The value of `-n`, checked.
    pub fn namespace(given: &str) -> Result<String, TargetError> {
        name::label(&given.trim().to_ascii_lowercase())
            .map_err(|_| TargetError::new(given, Problem::Namespace))
    }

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

/// Splits a list, and closes stray gaps as in `svc / web`, `svc web` and `web : 80`.
fn words(text: &str) -> Vec<String> {
    let mut all = Vec::new();
    for item in items(text) {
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

/// Splits at the commas that are no part of a URL's path or query.
fn items(text: &str) -> Vec<String> {
    let mut items: Vec<String> = Vec::new();
    for piece in text.split(',') {
        match items.last_mut() {
            Some(last) if goes_on(last, piece) => last.extend([",", piece]),
            _ => items.push(piece.to_owned()),
        }
    }
    items
}

/// Whether a URL that has got beyond its host goes on with what follows a comma.
fn goes_on(before: &str, after: &str) -> bool {
    let word = before.rsplit(char::is_whitespace).next().unwrap_or(before);
    let Some((_, rest)) = word.split_once("://") else { return false };
    let first = after.split(['/', ' ']).next().unwrap_or(after);
    if after.starts_with(char::is_whitespace) || after[first.len()..].starts_with("//") {
        return false;
    }
    let begins_a_target = name::Kind::parse(first).is_some() || first.contains('.');
    rest.contains(['?', '#']) || (rest.contains('/') && !rest.ends_with('/') && !begins_a_target)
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

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.members, self.namespace.as_deref()) {
            (Members::All, namespace) => write!(f, "ns/{}", namespace.unwrap_or_default()),
            (Members::Of(workload, name), Some(namespace)) => {
                write!(f, "{workload}/{namespace}/{name}")
            }
            (Members::Of(workload, name), None) => write!(f, "{workload}/{name}"),
            (Members::Labelled(selector), Some(namespace)) => {
                write!(f, "-l '{selector}' -n {namespace}")
            }
            (Members::Labelled(selector), None) => write!(f, "-l '{selector}'"),
        }?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}
