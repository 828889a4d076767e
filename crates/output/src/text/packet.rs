//! What the writers of paths, steps and rules all need to know of a packet.

use std::fmt::{self, Display};

use tracer_analysis::{Disposition, TracedPacket};
use tracer_model::{
    facts::Facts,
    net::Endpoint,
    packet::{Fragment, Transport},
};

/// How much to print of a packet, given what its flow has shown already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PacketDetail {
    /// It takes a new path, so each step is printed.
    Path,
    /// A new kind of packet, on a path that has been shown.
    OneLine,
    /// Nothing is new, so it is only counted.
    Folded,
}

/// A packet to print, with the facts that name what it meets.
pub(super) struct PacketText<'a> {
    pub traced: &'a TracedPacket<'a>,
    pub facts: &'a Facts,
    pub verbose: bool,
}

pub(crate) fn named(at: Endpoint, facts: &Facts) -> impl Display {
    fmt::from_fn(move |out| match (facts.name(at), at.port) {
        (Some(name), 0) => name.fmt(out),
        (Some(name), port) => write!(out, "{name}:{port}"),
        (None, _) => at.fmt(out),
    })
}

pub(crate) fn label(traced: &TracedPacket) -> &'static str {
    let headers = &traced.packet.first().headers;
    match (headers.transport.label(), &traced.packet.dns) {
        _ if matches!(headers.fragment, Fragment::Later(_)) => "fragment",
        _ if matches!(traced.hop.disposition, Disposition::Unsent(_)) => "connect",
        (_, Some(dns)) if dns.is_query() => "query",
        (_, Some(_)) => "answer",
        ("ACK", _) if traced.hop.is_retransmission => "resent",
        ("ACK", _) if headers.payload > 0 => "data",
        ("ACK", _) if matches!(headers.transport, Transport::Tcp { window: 0, .. }) => "window 0",
        (label, _) => label,
    }
}

/// Whether the receiver's stack freed the skb only because it ends the connection, or comes after the end.
pub(super) fn is_teardown_drop(TracedPacket { hop, flow, .. }: &TracedPacket) -> bool {
    let (flags, progress) = (hop.transport.tcp_flags(), &flow.progress);
    hop.arrived() && (flags.rst() || flags.fin() || (progress.closed && progress.answered))
}
