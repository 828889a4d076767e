//! What the user wants traced.

mod conflict;
mod expression;
mod values;

pub use expression::{Expression, Instruction, Operand, Operation, Operator, Test};
use serde::{Deserialize, Serialize};
pub use values::{Host, Ports};

use crate::{cluster::Target, net::Proto};

/// Targets are alternatives, as are the values of each filter. A packet has to meet every list that is
/// not empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    pub targets: Vec<Target>,
    #[serde(flatten)]
    pub only: Lists,
    /// A flow whose first packet has any of these values is left out.
    #[serde(default, skip_serializing_if = "Lists::is_empty")]
    pub except: Lists,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expression: Option<Expression>,
    pub drops: bool,
}

/// The values of the options that narrow a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lists {
    pub src: Vec<Host>,
    pub dst: Vec<Host>,
    pub ports: Vec<Ports>,
    pub protos: Vec<Proto>,
    pub interfaces: Vec<String>,
}

impl Lists {
    pub fn is_empty(&self) -> bool {
        let Self { src, dst, ports, protos, interfaces } = self;
        src.len() + dst.len() + ports.len() + protos.len() + interfaces.len() == 0
    }

    fn describe(&self, prefix: &str) -> impl Iterator<Item = String> {
        let parts = [
            listed("over ", &self.protos),
            listed("from ", &self.src),
            listed("to ", &self.dst),
            listed("with port ", &self.ports),
            listed("through ", &self.interfaces),
        ];
        parts.into_iter().flatten().map(move |part| format!("{prefix}{part}"))
    }
}

fn listed(word: &str, values: &[impl ToString]) -> Option<String> {
    let values: Vec<_> = values.iter().map(ToString::to_string).collect();
    if values.is_empty() { None } else { Some(format!("{word}{}", values.join(", "))) }
}

impl Filter {
    /// Whether it picks flows by anything other than their drops.
    pub fn selects_flows(&self) -> bool {
        !(self.targets.is_empty()
            && self.only.is_empty()
            && self.except.is_empty()
            && self.expression.is_none())
    }

    /// The targets, and the names that other options were given.
    pub fn subjects(&self) -> Vec<Target> {
        let hosts =
            [&self.only, &self.except].into_iter().flat_map(|it| it.src.iter().chain(&it.dst));
        let mut all = self.targets.clone();
        for name in hosts.filter_map(Host::name) {
            if !all.contains(name) {
                all.push(name.clone());
            }
        }
        all
    }

    /// Whether anything has to be looked up.
    pub fn has_names(&self) -> bool {
        self.subjects().iter().any(Target::is_name)
    }

    /// The interfaces that it mentions, whether to take them or to leave them out.
    pub fn interfaces(&self) -> impl Iterator<Item = &String> {
        self.only.interfaces.iter().chain(&self.except.interfaces)
    }

    /// Whether packets count on an interface that goes by these names: its own, and its bridge's.
    pub fn takes_link(&self, names: [&str; 2]) -> bool {
        let is_among = |list: &[String]| list.iter().any(|it| names.contains(&it.as_str()));
        (self.only.interfaces.is_empty() || is_among(&self.only.interfaces))
            && !is_among(&self.except.interfaces)
    }

    /// In words, such as `10.96.0.1 with port 53`.
    pub fn describe(&self) -> String {
        let subject = if self.drops { "drops" } else { "all traffic" };
        let targets = listed(if self.drops { "drops of " } else { "" }, &self.targets);
        let mut parts = vec![targets.unwrap_or(subject.to_owned())];
        parts.extend(self.only.describe(""));
        parts.extend(self.except.describe("not "));
        parts.extend(self.expression.iter().map(|it| format!("that matches '{}'", it.text)));
        parts.join(" ")
    }
}

/// A mistake in what was asked for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);
