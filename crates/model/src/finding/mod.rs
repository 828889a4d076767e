//! What viptrace concludes, as data. The output crate turns it into sentences.
//!
//! A [`Cause`] says what is wrong. A [`Witness`] is the packet that shows it, and an [`Outcome`] is what the
//! caller suffered. A [`Finding`] holds the three together, with when it began and ended and the flows that it
//! hit.

mod cause;
mod change;
mod claim;
mod code;
mod culprit;
mod denial;
mod detail;
mod failure;
mod identity;
mod object;
mod request;
mod simulated;
mod witness;

use std::{fmt, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

pub use cause::{Cause, CauseKind};
pub use change::Change;
pub use claim::NoAnswerClaim;
pub use code::{Code, Severity};
pub use culprit::*;
pub use denial::*;
pub use detail::*;
pub use failure::{Failure, PathInput, Prediction};
pub use identity::Subject;
pub use object::*;
pub use request::*;
use serde::{Deserialize, Serialize};
pub use simulated::{FailureDetail, SimulatedFailure};
pub use witness::{IcmpReport, LastSeen, Outcome, Witness};

use crate::{
    named::{NamedEndpoint, NamedNode},
    net::{Direction, Endpoint},
    packet::{Dns, Headers},
    record::{BpfProgram, MappedService},
    rule::{Basis, Shadowed},
    time::Time,
};

/// Counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct FlowId(pub u64);

impl From<FlowId> for u64 {
    fn from(id: FlowId) -> Self {
        id.0
    }
}

/// Counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct FindingId(pub u64);

impl fmt::Display for FindingId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// One cause, however many flows it hits.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub id: FindingId,
    pub cause: Cause,
    pub severity: Severity,
    pub basis: Basis,
    /// A change to the node has no witness and no outcome.
    pub witness: Option<Witness>,
    pub outcome: Option<Outcome>,
    pub remarks: Vec<Remark>,
    /// What the search of a snapshot has found. Without it, only a place is known.
    pub culprit: Option<Box<Culprit>>,
    /// What Kubernetes' objects show to be behind its cause. It goes before the culprit.
    pub object: Option<Box<ObjectFault>>,
    /// The node that saw its witness.
    pub seen_on: String,
    /// The node that it is on, in the trace of several.
    pub node: Option<String>,
    /// The first of the flows that it has hit.
    pub flows: Vec<FlowId>,
    pub flow_count: u64,
    /// When the first and the latest of its failing packets were sent.
    pub first_seen: Time,
    pub last_seen: Time,
    pub resolved: Option<Time>,
    /// It turned out to be a part of another finding, which now counts its flows.
    pub same_as: Option<FindingId>,
    /// Later packets have disproved what the finding said under this code. Set only in the one update that says
    /// so.
    pub withdraws: Option<Code>,
    pub callee: DestinationRank,
    /// The file that a watch has saved its evidence in.
    pub capture: Option<PathBuf>,
}

/// How much a finding's destination is likely to matter. Where findings or their captures are limited, a lower
/// one never displaces a higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DestinationRank {
    /// Nothing shows that anybody relies on it, as with the ports of a scan.
    Unknown,
    /// One client has called it again and again.
    Retried,
    /// A service's port, or anything else that has been seen to answer.
    Service,
}

impl Finding {
    /// One that has hit no flow yet.
    pub fn new(id: FindingId, cause: Cause, time: Time) -> Self {
        Self {
            id,
            cause,
            severity: Severity::Info,
            basis: Basis::Observed,
            witness: None,
            outcome: None,
            remarks: Vec::new(),
            culprit: None,
            object: None,
            seen_on: String::new(),
            node: None,
            flows: Vec::new(),
            flow_count: 0,
            first_seen: time,
            last_seen: time,
            resolved: None,
            same_as: None,
            withdraws: None,
            callee: DestinationRank::Unknown,
            capture: None,
        }
    }

    pub fn code(&self) -> Code {
        let of_cause = self.cause.code();
        self.object.as_ref().map_or(of_cause, |fault| fault.code(of_cause))
    }

    /// The client, what it called and where DNAT sent that, if the finding is about a call.
    pub fn ends(&self) -> Option<[&NamedEndpoint; 3]> {
        match (&self.cause, &self.witness) {
            (Cause::Simulated(call), _) => Some([&call.client, &call.service, &call.backend]),
            (Cause::Declared(_, ends), _) => ends.as_deref().map(<[_; 3]>::each_ref),
            (_, witness) => witness.as_ref().map(|it| [&it.client, &it.service, &it.backend]),
        }
    }
}

/// A flow that was answered, though a cause inferred from silence says that it could not be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DisprovingFlow {
    pub claim: NoAnswerClaim,
    pub flow: FlowId,
    /// It was answered before the failure, so it casts doubt and proves nothing.
    pub is_earlier: bool,
}

/// A likely port scan: one source has failed to reach many destinations, none of which is known to be a
/// service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortScan {
    pub source: IpAddr,
    /// Distinct pairs of address and port.
    pub destinations: u64,
    pub addresses: u64,
}

/// What other flows or other nodes add to a finding.
#[derive(Clone, Debug, PartialEq)]
pub enum Remark {
    /// The same addresses worked until this change.
    WorkedUntil(Change),
    Pattern(Pattern),
    /// Why the finding does not name the cause that silence suggests.
    DisprovingFlow(DisprovingFlow),
    /// The finding stands for all the calls of a scan, and its cause is that of one.
    PortScan(PortScan),
    /// Too many findings are open, so this one counts every further case of its kind of cause.
    Overflow,
    /// What routed a packet that left, where that is anything but the plain default.
    Route(Box<RouteChoice>),
    /// The reply came out of a tunnel from another address than the request was sent to.
    OtherTunnelEnd {
        sent_to: NamedNode,
        came_from: NamedNode,
    },
    /// Another rule would have translated the call to another address.
    Shadowed(Box<Shadowed>),
    /// What a dataplane's map says of the service that was called. `is_no_pod` is about the flow's backend.
    ServiceMap {
        service: MappedService,
        is_no_pod: bool,
    },
    /// A reply would come in by an interface whose driver runs this XDP program, and has counted these drops.
    Xdp {
        link: String,
        program: BpfProgram,
        drops: Option<u64>,
    },
    /// A like call works, and this is the first step at which its simulated path and the failing one differ.
    Differs(Box<PathDifference>),
    /// What the network policies say of the call, where they are not its cause.
    Policies(PolicyVerdict),
    /// The query went to another nameserver than the cluster's, which is this one.
    ClusterDns(NamedEndpoint),
    /// The kernel skipped a probe while the packet was in the node.
    MissedProbe,
    /// The connection was a DNS client's second try, after this answer had come truncated.
    Truncated(Arc<Dns>),
    /// A packet of the flow got from one traced node to another.
    Arrived {
        headers: Headers,
        direction: Direction,
        from: String,
        to: String,
    },
    /// The node that the packet was sent to was not being traced then.
    ReceiverNotTraced {
        node: String,
    },
    /// The filter of the node that the packet was sent to may not match it.
    ReceiverFiltered {
        node: String,
        subject: String,
        address: IpAddr,
    },
}

/// Some of a service's backends never answer, while others do.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    pub service: NamedEndpoint,
    pub failing: Vec<Endpoint>,
    pub answering: usize,
    /// Where every failing backend is, and no answering one.
    pub place: Option<BackendPlace>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum BackendPlace {
    OutsidePodNetwork,
    BehindTunnelTo(NamedNode),
    BehindTunnels,
    OtherNodes,
    ThisNode,
}

/// The backends that a slow one is compared with.
#[derive(Clone, Debug, PartialEq)]
pub enum BackendPeers {
    OfService(NamedEndpoint),
    /// These are called by their own addresses.
    OfWorkload(crate::cluster::ObjectName),
}

/// One backend of a service or a workload takes much longer to answer than the others. The times are medians.
#[derive(Clone, Debug, PartialEq)]
pub struct SlowBackend {
    pub peers: BackendPeers,
    pub backend: NamedEndpoint,
    pub took: Duration,
    pub others_took: Duration,
    /// Where most of the difference went, if that can be told.
    pub spent_in: Option<DelaySource>,
}

/// Where a slow backend's time went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DelaySource {
    Node,
    Network,
    Application,
}

/// How a failing call's path parts from that of one that was answered.
#[derive(Clone, Debug, PartialEq)]
pub struct PathDifference {
    pub working_client: IpAddr,
    pub working_backend: Endpoint,
    /// A path that has ended has no step.
    pub failing: Option<PathStep>,
    pub working: Option<PathStep>,
}

/// A step of a simulated path, without what differs between any two pods.
#[derive(Clone, Debug, PartialEq)]
pub enum PathStep {
    /// The route, with the ip rule that led to it.
    Route(String),
    Dnat,
    Snat,
    /// Conntrack or IPVS reverses either on a reply.
    UndoNat,
    Encap(IpAddr),
    /// By an uplink.
    Leave,
    Deliver,
}
