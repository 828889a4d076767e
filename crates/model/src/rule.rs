//! The answer to "which rule did this?", as captures store it.

use std::{net::SocketAddr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize};

/// The tool that manages a table, and in whose syntax its rules are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Backend {
    IptablesNft,
    IptablesLegacy,
    Nftables,
}

/// The kind of traffic that a table sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    Ip,
    Ip6,
    Inet,
    Bridge,
    Netdev,
    Arp,
}

impl Family {
    /// The family for one of the kernel's `NFPROTO_*` numbers.
    pub fn from_nfproto(nfproto: u8) -> Option<Self> {
        [Self::Ip, Self::Ip6, Self::Inet, Self::Bridge, Self::Netdev, Self::Arp]
            .into_iter()
            .find(|family| family.nfproto() == nfproto)
    }

    /// The kernel's `NFPROTO_*` number.
    pub fn nfproto(self) -> u8 {
        match self {
            Self::Inet => 1,
            Self::Ip => 2,
            Self::Arp => 3,
            Self::Netdev => 5,
            Self::Bridge => 7,
            Self::Ip6 => 10,
        }
    }
}

/// Counts the versions of the ruleset that one trace has read, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Generation(pub u64);

/// A rule, or a chain's policy, in print.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rule {
    pub chain: String,
    /// `-A CHAIN …` or nft's syntax; for a policy, `-P FORWARD DROP` or `policy drop`.
    pub text: String,
    pub comment: Option<String>,
}

impl Rule {
    /// Its comment, without the hash by which Calico knows its own rules. In nftables the words follow that.
    pub fn remark(&self) -> Option<&str> {
        let comment = self.comment.as_deref()?;
        if comment.starts_with("cali:") { Some(comment.split_once("; ")?.1) } else { Some(comment) }
    }
}

/// What a rule does to a packet that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Accept,
    Drop,
    Reject,
    /// Includes REDIRECT.
    Dnat,
    /// Includes MASQUERADE.
    Snat,
    Notrack,
    Queue,
    Other,
}

/// kube-proxy's reason to refuse or drop a packet.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NoEndpoints {
    /// `namespace/name:port`, or `namespace/name` if the port has no name.
    pub service: String,
    /// The service has endpoints, but its traffic policy is Local and none is on this node.
    pub local_only: bool,
}

/// A deciding rule and the jumps that led to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RulePath {
    pub backend: Backend,
    pub family: Family,
    pub table: String,
    /// The jump and goto rules that led there, base chain first.
    pub jumps: Vec<Rule>,
    pub rule: Rule,
    /// No rule decided: `rule` is the base chain's policy.
    pub policy: bool,
    pub action: Action,
    /// The rule, or a jump to it, matches conntrack state INVALID and not NEW.
    pub on_invalid: bool,
    /// The source ports that an SNAT rule is limited to.
    pub snat_ports: Option<(u16, u16)>,
    pub random_fully: bool,
    pub no_endpoints: Option<NoEndpoints>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "named_purpose")]
    pub purpose: Option<Purpose>,
}

/// Captures of 0.1.0 hold the dash of "kube-router netpol - HASH" as a policy's name.
fn named_purpose<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Purpose>, D::Error> {
    Ok(match Option::deserialize(from)? {
        Some(Purpose::Policies(mut names)) => {
            names.retain(|name| is_policy_name(name));
            if names.is_empty() { None } else { Some(Purpose::Policies(names)) }
        }
        other => other,
    })
}

/// The name of a Kubernetes object starts with a letter or a digit.
pub fn is_policy_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
}

/// What a rule is for, going by the names and comments that its author is known to write.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    /// It enforces these network policies. Each is `namespace/name` or a bare name.
    Policies(Vec<String>),
    /// Calico's agent has no rules for the pod that the packet comes from, or for the one that it goes to.
    UnknownSender,
    UnknownReceiver,
    HostPort,
}

/// A translation that a flow would have had, but for the rule that came first.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shadowed {
    #[serde(rename = "trail")]
    pub rule_path: RulePath,
    pub to: SocketAddr,
}

impl RulePath {
    /// Where the rule is, such as `nat/KUBE-SERVICES`.
    pub fn place(&self) -> String {
        format!("{}/{}", self.table, self.rule.chain)
    }

    /// The chains from the base chain to the rule's.
    pub fn chains(&self) -> impl Iterator<Item = &str> {
        self.jumps.iter().chain([&self.rule]).map(|rule| rule.chain.as_str())
    }
}

/// How a rule came to be named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// The kernel reported the rule.
    Observed,
    /// It was worked out from the ruleset and its counters.
    Inferred,
}

/// The rule behind one verdict.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Explanation {
    pub basis: Basis,
    pub generation: Generation,
    #[serde(rename = "trail")]
    pub rule_path: RulePath,
    /// The likeliest other possibilities, when the evidence does not settle it.
    pub candidates: Vec<RulePath>,
}

/// The rules behind a flow's address translation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NatExplanation {
    pub dnat: Option<Arc<Explanation>>,
    pub snat: Option<Arc<Explanation>>,
    /// Every destination that today's rules could send the flow to, its original one included if
    /// it may pass with no DNAT. `None` if that cannot be determined.
    pub offered: Option<Vec<SocketAddr>>,
    /// When there was no SNAT: the RETURN or ACCEPT rule that exempted the flow by its addresses.
    pub snat_skipped: Option<RulePath>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shadowed: Option<Shadowed>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stored_dash_names_no_policy() {
        let read = |names: &[&str]| named_purpose(json!({ "policies": names })).unwrap();
        assert_eq!(read(&["-"]), None);
        assert_eq!(read(&["-", "shop/web"]), Some(Purpose::Policies(vec!["shop/web".to_owned()])));
    }

    #[test]
    fn calicos_hash_is_no_remark() {
        for (comment, remark) in [
            ("cali:r3Tq", None),
            ("cali:r3Tq;", None),
            ("cali:r3Tq; Unknown interface", Some("Unknown interface")),
            ("one; two", Some("one; two")),
        ] {
            let (chain, text) = Default::default();
            assert_eq!(Rule { chain, text, comment: Some(comment.to_owned()) }.remark(), remark);
        }
    }
}
