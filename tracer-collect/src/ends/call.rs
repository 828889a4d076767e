//! The tracepoints that see programs' calls, and their events.

use tracer_common::{CallSection, CallStep, Source};
use tracer_kube::Cluster;
use tracer_model::{
    net::IfIndex,
    record::{Call, CallState, Namespace, Process, SocketId},
};
use zerocopy::TryFromBytes;

use super::process::container;
use crate::{
    event::{RawEvent, text, tuple},
    probe::Tracepoint,
};

pub(crate) const TRACEPOINTS: &[Tracepoint] = &[
    Tracepoint {
        name: "inet_sock_set_state",
        program: "viptrace_socket",
        module: None,
        is_described: |kernel| kernel.calls.is_some(),
        hides: "the process that makes a TCP call, and calls that never leave their pod",
        source: Source::SocketState,
    },
    Tracepoint {
        name: "fib_table_lookup",
        program: "viptrace_route4",
        module: None,
        is_described: |kernel| kernel.calls.is_some(),
        hides: "IPv4 calls that find no route",
        source: Source::Route4,
    },
    Tracepoint {
        name: "fib6_table_lookup",
        program: "viptrace_route6",
        module: None,
        is_described: |kernel| kernel.calls.is_some(),
        hides: "IPv6 calls that find no route",
        source: Source::Route6,
    },
];

/// `None` for a pod's call to its own loopback, which is no business of the node's.
pub(super) fn decode(event: &RawEvent, cluster: &Cluster) -> Option<Call> {
    let section: CallSection = event.section()?;
    let namespace = IfIndex::new(event.header.ifindex).map_or(Namespace::Node, Namespace::Pod);
    let tuple = tuple(section.tuple);
    if namespace != Namespace::Node && tuple.dst.is_loopback() {
        return None;
    }
    let state = match CallStep::try_read_from_bytes(&section.step.to_ne_bytes()).ok()? {
        CallStep::Begun => CallState::Begun,
        CallStep::Established => CallState::Established,
        CallStep::NoRoute => CallState::NoRoute,
        CallStep::NoFreePort => CallState::NoFreePort,
        CallStep::Refused => CallState::Refused,
        CallStep::Unanswered => CallState::Unanswered,
    };
    let process = match section.pid {
        0 => None,
        pid => Some(Process {
            pid,
            name: text(&section.name),
            container: container(&text(&section.cgroup), cluster),
        }),
    };
    Some(Call {
        time: event.time,
        namespace,
        socket: SocketId(event.buffer.0),
        tuple,
        process,
        state,
    })
}
