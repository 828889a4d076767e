//! Makes calls as a pod would, for `--call`. No other code of viptrace's sends a packet of its own.
//!
//! `identity` finds the pod's process. `child` has a short-lived process open and connect the sockets with that one's
//! namespace, cgroup and user. `exchange` waits for the answers, and `resolver` looks a name up by the pod's own files.
//!
//! All that a call leaves in the kernel hangs on a file descriptor, so it goes when the process does, however that ends.

mod child;
mod exchange;
mod identity;
mod resolver;

use std::{cell::Cell, path::Path};

use anyhow::Result;
use exchange::Request;
use identity::Identity;
pub use identity::PodProcess;
pub use resolver::{Lookup, LookupSource};
use tracer_model::{
    net::{Endpoint, Proto},
    record::{CallPurpose, OwnCall},
};

/// The most sockets that one batch opens.
pub const MAX_CALLS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct PlannedCall {
    /// TCP gets a handshake, UDP a DNS query, and ICMP an echo request.
    pub to: Endpoint,
    pub purpose: CallPurpose,
    /// The echo request fills its route's MTU, and may not be fragmented.
    pub is_full_size: bool,
}

/// What of the pod's process a call could not take on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IdentityMismatch {
    pub cgroup: bool,
    pub user: bool,
}

pub struct Caller {
    identity: Identity,
    mismatch: Cell<IdentityMismatch>,
}

impl Caller {
    /// It calls from viptrace's own namespace and cgroup, as root.
    pub fn node() -> Self {
        Self { identity: Identity::node(), mismatch: Cell::default() }
    }

    /// `netns` is the path of the pod's network namespace.
    pub fn pod(netns: &Path) -> Result<Self> {
        Ok(Self { identity: Identity::pod(netns)?, mismatch: Cell::default() })
    }

    /// There is none for the node, or for a namespace in which nothing runs.
    pub fn process(&self) -> Option<&PodProcess> {
        self.identity.process.as_ref()
    }

    /// Of all the calls so far.
    pub fn mismatch(&self) -> IdentityMismatch {
        self.mismatch.get()
    }

    /// Makes them all at once, and returns when each has its answer or has been given up.
    pub fn call(&self, planned: &[PlannedCall]) -> Result<Vec<OwnCall>> {
        let name = self.api_server_name();
        let request = |call: &PlannedCall| match call.to.proto {
            Proto::TCP => Ok(Request::Handshake),
            Proto::UDP => Request::query(&name, call.to.address.is_ipv6()),
            _ => Ok(Request::Echo { is_full_size: call.is_full_size }),
        };
        let calls =
            planned.iter().map(|call| Ok((*call, request(call)?))).collect::<Result<Vec<_>>>()?;
        Ok(self.exchange(&calls)?.into_iter().map(|(call, _)| call).collect())
    }

    fn exchange(&self, calls: &[(PlannedCall, Request)]) -> Result<Vec<exchange::Done>> {
        let destinations: Vec<_> = calls.iter().map(|(call, _)| call.to).collect();
        let (sockets, IdentityMismatch { cgroup, user }) =
            child::connect_all(&self.identity, &destinations)?;
        let before = self.mismatch.get();
        self.mismatch
            .set(IdentityMismatch { cgroup: cgroup || before.cgroup, user: user || before.user });
        exchange::run(calls, sockets)
    }
}
