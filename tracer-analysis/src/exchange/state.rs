//! One exchange, while it is open.

use std::net::IpAddr;

use tracer_model::{
    net::{Direction, Endpoint},
    time::Time,
};

use super::signs::Signs;
use crate::{
    backends::Attempt,
    candidate::Diagnosis,
    flow::{Ends, Fate, Transit},
};

/// Counts one node's exchanges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ExchangeId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// A SYN or an SCTP INIT.
    Handshake,
    /// A DNS query over UDP.
    Query,
    Ping,
    /// These TCP sequence numbers wait for their acknowledgement.
    Data {
        start: u32,
        end: u32,
    },
    /// These TCP sequence numbers never reached the node, though later ones did.
    Gap {
        start: u32,
        end: u32,
    },
    /// A packet that expects no answer. It is an exchange only because it showed a sign of trouble.
    Single,
}

impl Request {
    pub(crate) fn expects_answer(self) -> bool {
        matches!(self, Self::Handshake | Self::Query | Self::Ping)
    }
}

/// Exchanges on one path are of the same kind: one that works shows that the others can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub client: IpAddr,
    pub service: Endpoint,
    /// The direction of the data. Requests that expect an answer have none.
    pub transfer: Option<Direction>,
}

impl Path {
    pub(crate) fn new(ends: &Ends, transfer: Option<Direction>) -> Self {
        Self { client: ends.original.src, service: ends.service(), transfer }
    }
}

#[derive(Debug)]
pub(crate) struct Exchange {
    pub id: ExchangeId,
    pub request: Request,
    /// The flow's ends as its last sending had them. A retry can be given another backend.
    pub ends: Ends,
    pub opened: Time,
    /// How often the request was sent again, and the last time that it was sent.
    pub repeats: u32,
    pub sent: Transit,
    pub signs: Option<Box<Signs>>,
    /// The place of a query or a ping in the backend table.
    pub attempt: Option<Attempt>,
    /// The diagnosis that a warning about it gave.
    pub warning: Option<Box<Diagnosis>>,
    /// Its diagnosis against the node as it was before a change.
    pub before_change: Option<Box<Diagnosis>>,
}

impl Exchange {
    pub(crate) fn path(&self) -> Path {
        let transfer = if self.request.expects_answer() { None } else { Some(self.sent.direction) };
        Path::new(&self.ends, transfer)
    }

    /// Whatever the new sign is, it is about the node as it is now.
    pub(crate) fn signs_mut(&mut self, time: Time) -> &mut Signs {
        self.before_change = None;
        self.signs.get_or_insert_with(|| Box::new(Signs::new(time)))
    }

    /// The dropped packet that accounts for the exchange's state. A drop does not account for a request
    /// that was sent again, got through and still had no answer.
    pub(crate) fn deciding_drop(&self) -> Option<&Transit> {
        let drop = self.signs.as_ref()?.drop.as_ref()?;
        let got_through = matches!(self.sent.fate, Fate::Left(_) | Fate::Local);
        let is_overtaken = got_through && drop.direction == self.sent.direction;
        if is_overtaken && self.request != Request::Single { None } else { Some(drop) }
    }

    /// The packet that tells most: the one that was dropped, or else the request.
    pub(crate) fn witness(&self) -> &Transit {
        self.deciding_drop().unwrap_or(&self.sent)
    }
}
