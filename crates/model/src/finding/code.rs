//! The names that programs know findings by. They never change.

use serde::Serialize;
use strum::{Display, EnumIter};

/// `docs/findings.md` explains each.
#[derive(
    Clone, Copy, Debug, Display, EnumIter, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Code {
    ReplyNotTranslated,
    HairpinBlocked,
    HairpinNotMasqueraded,
    DuplicateDelivery,
    NoEndpoints,
    RuleDrop,
    ConntrackInvalid,
    ConntrackFull,
    ConntrackInsertFailed,
    ConntrackStale,
    EndpointOutsidePodNetwork,
    NotMasqueraded,
    TunnelNoReply,
    NeighbourFailed,
    NoRoute,
    ForwardingDisabled,
    ReversePathFilter,
    MtuExceeded,
    PortClosed,
    KernelDrop,
    NoReply,
    NodeAddressChanged,
    ConnectionReset,
    RequestUnanswered,
    IdleTimeout,
    PacketLoss,
    RateLimited,
    AcceptQueueFull,
    PodRedirect,
    NoFreePort,
    DnsError,
    DnsSearchPath,
    ProgramDrop,
    DuplicateAddress,
    AddressNotAnnounced,
    ListenerShadowed,
    PolicyMismatch,
    StaleProxyRules,
    StaleNodeRoutes,
    NameNotFound,
    EndpointLifecycle,
    ConnectionClosed,
    TlsError,
    HttpError,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Severity {
    Info,
    Warning,
    Error,
}
