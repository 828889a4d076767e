//! What identifies a node, an exchange, and a class of exchanges.

use std::net::IpAddr;

use tracer_model::net::{Direction, Endpoint};

use crate::flow::FlowEnds;

/// Counts the traces in the order that they are first read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// Counts one node's exchanges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ExchangeId(pub u64);

/// Exchanges of one class have the same client, service and kind. One that works shows that the others can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ExchangeClass {
    pub client: IpAddr,
    pub service: Endpoint,
    pub kind: ExchangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ExchangeKind {
    /// A handshake, a query or a ping.
    Call,
    /// Data that only has to arrive.
    Transfer(Direction),
    Response,
    /// A request on a connection that has been idle.
    AfterPause,
}

impl ExchangeClass {
    pub(crate) fn new(ends: &FlowEnds, kind: ExchangeKind) -> Self {
        Self { client: ends.original.src, service: ends.service(), kind }
    }
}
