//! What the user wants traced.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{cluster::Target, net::Proto};

/// Targets are alternatives, as are the values of each filter. A packet has to meet every list that is
/// not empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub targets: Vec<Target>,
    pub src: Vec<IpNet>,
    pub dst: Vec<IpNet>,
    pub ports: Vec<u16>,
    pub protos: Vec<Proto>,
    pub interfaces: Vec<String>,
    pub drops: bool,
}

impl Filter {
    /// Whether it picks flows by anything other than their drops.
    pub fn selects_flows(&self) -> bool {
        !(self.targets.is_empty()
            && self.src.is_empty()
            && self.dst.is_empty()
            && self.ports.is_empty()
            && self.protos.is_empty()
            && self.interfaces.is_empty())
    }

    /// Whether a target has to be looked up.
    pub fn has_names(&self) -> bool {
        self.targets.iter().any(Target::is_name)
    }

    /// In words, such as `10.96.0.1 on port 53`.
    pub fn describe(&self) -> String {
        fn part(word: &str, values: &[impl ToString]) -> Option<String> {
            let values: Vec<_> = values.iter().map(ToString::to_string).collect();
            (!values.is_empty()).then(|| format!("{word}{}", values.join(", ")))
        }
        let nets = |nets: &[IpNet]| -> Vec<String> {
            let is_host = |net: &IpNet| net.prefix_len() == net.max_prefix_len();
            nets.iter()
                .map(|net| if is_host(net) { net.addr().to_string() } else { net.to_string() })
                .collect()
        };
        let subject = if self.drops { "drops" } else { "all traffic" };
        let parts = [
            part(if self.drops { "drops of " } else { "" }, &self.targets)
                .or(Some(subject.to_owned())),
            part("over ", &self.protos),
            part("from ", &nets(&self.src)),
            part("to ", &nets(&self.dst)),
            part("with port ", &self.ports),
            part("through ", &self.interfaces),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}

/// A mistake in what was asked for.
#[derive(Debug)]
pub struct UsageError(pub String);

impl std::fmt::Display for UsageError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for UsageError {}
