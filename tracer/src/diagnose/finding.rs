//! What viptrace concludes.

use std::fmt::{self, Display};

use serde::{Serialize, Serializer};
pub use tracer_model::rule::Basis;

use tracer_model::net::Endpoint;

use crate::flow::FlowId;

macro_rules! codes {
    ($($variant:ident = $name:literal,)+) => {
        /// `docs/findings.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Code {
            $($variant,)+
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

codes! {
    ReplyNotTranslated = "reply-not-translated",
    HairpinBlocked = "hairpin-blocked",
    HairpinNotMasqueraded = "hairpin-not-masqueraded",
    DuplicateDelivery = "duplicate-delivery",
    NoEndpoints = "no-endpoints",
    RuleDrop = "rule-drop",
    ConntrackInvalid = "conntrack-invalid",
    ConntrackFull = "conntrack-full",
    ConntrackInsertFailed = "conntrack-insert-failed",
    ConntrackStale = "conntrack-stale",
    EndpointOutsidePodNetwork = "endpoint-outside-pod-network",
    NotMasqueraded = "not-masqueraded",
    TunnelNoReply = "tunnel-no-reply",
    NeighbourFailed = "neighbour-failed",
    NoRoute = "no-route",
    ForwardingDisabled = "forwarding-disabled",
    ReversePathFilter = "reverse-path-filter",
    MtuExceeded = "mtu-exceeded",
    PortClosed = "port-closed",
    KernelDrop = "kernel-drop",
    NoReply = "no-reply",
    NodeAddressChanged = "node-address-changed",
}

impl Serialize for Code {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Info,
    Warning,
    Error,
}

impl Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

/// Where a piece of evidence comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Label {
    /// What packets did.
    Seen,
    /// A setting, route or link of the node, or an object of the cluster.
    Node,
    Rule,
    /// What else is worth knowing, or could explain it.
    Also,
}

impl Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Seen => "seen",
            Self::Node => "node",
            Self::Rule => "rule",
            Self::Also => "also",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evidence {
    pub label: Label,
    pub text: String,
}

impl Serialize for Evidence {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub basis: Basis,
    pub message: String,
    pub evidence: Vec<Evidence>,
    pub fix: String,
    pub flows: Vec<FlowId>,
    /// Findings with the same code and cause are one finding.
    #[serde(skip)]
    pub(super) cause: String,
    /// What its first flow called.
    #[serde(skip)]
    pub(super) service: Option<Endpoint>,
}

impl Finding {
    /// An observed error.
    pub(super) fn new(code: Code, cause: impl Display, message: impl Into<String>) -> Self {
        Self {
            code,
            severity: Severity::Error,
            basis: Basis::Observed,
            message: message.into(),
            evidence: Vec::new(),
            fix: String::new(),
            flows: Vec::new(),
            cause: cause.to_string(),
            service: None,
        }
    }

    pub(super) fn inferred_if(mut self, inferred: bool) -> Self {
        if inferred {
            self.basis = Basis::Inferred;
        }
        self
    }

    pub(super) fn inferred(self) -> Self {
        self.inferred_if(true)
    }

    fn with(mut self, label: Label, text: Option<String>) -> Self {
        self.evidence.extend(text.map(|text| Evidence { label, text }));
        self
    }

    pub(super) fn seen(self, text: impl Into<Option<String>>) -> Self {
        self.with(Label::Seen, text.into())
    }

    pub(super) fn node(self, text: impl Into<Option<String>>) -> Self {
        self.with(Label::Node, text.into())
    }

    pub(super) fn rule(self, text: impl Into<Option<String>>) -> Self {
        self.with(Label::Rule, text.into())
    }

    pub(super) fn also(self, text: impl Into<Option<String>>) -> Self {
        self.with(Label::Also, text.into())
    }

    pub(super) fn fix(mut self, text: impl Into<String>) -> Self {
        self.fix = text.into();
        self
    }
}

/// The first few items, and how many more there are.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
