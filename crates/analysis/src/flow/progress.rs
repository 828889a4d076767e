//! A flow's protocol state, as far as its packets show it. `exchange` keeps it up to date.

use std::time::Duration;

use tracer_model::{
    finding::{FlowId, ReturnedCall},
    net::Direction,
    request::RequestTracker,
    time::Time,
};

use super::hop::Hop;
use crate::backends::Attempt;

#[derive(Debug, Default)]
pub struct FlowProgress {
    /// The server has answered with something other than a refusal.
    pub answered: bool,
    pub closed: bool,
    /// Conntrack has had the flow as established.
    pub established: bool,
    /// The highest TTL of the client's packets.
    pub highest_ttl: u8,
    /// Whether a packet in each direction has got through.
    pub has_passed: [bool; 2],
    /// When a packet last got through in each direction that shows its sender to be receiving. A SYN or TCP data
    /// does not, since it is retransmitted regardless.
    pub heard: [Option<Time>; 2],
    pub streams: [StreamState; 2],
    pub turns: RequestState,
    /// How many of its exchanges are open.
    pub open_exchanges: u32,
    /// Watch mode has stopped sampling it, so its later packets are not seen.
    pub is_unsampled: bool,
    /// Its handshake has been judged by a drop that was seen.
    pub is_handshake_dropped: bool,
    /// One of its exchanges could not be judged.
    pub unjudged: bool,
    /// Its place in the backend table. Each DNS query and ping has one of its own instead.
    pub attempt: Option<Attempt>,
    /// An earlier node on its path counts it in the backend table.
    pub counted_elsewhere: bool,
    pub(crate) return_path: Option<Box<ReturnPath>>,
}

/// Ties the two flows of a connection that leaves the node and comes back with another tuple.
#[derive(Debug)]
pub(crate) struct ReturnPath {
    pub crossing: Crossing,
    pub other: FlowId,
    pub call: ReturnedCall,
    /// It came back with the source that it left with, which is the node's or a pod's here.
    pub has_own_source: bool,
    pub other_has_syn_ack: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Crossing {
    First,
    Second,
}

/// One direction of a TCP connection.
#[derive(Debug, Default)]
pub struct StreamState {
    /// Just past the highest sequence number seen.
    pub next: Option<u32>,
    pub longest_sent: u32,
    pub longest_acknowledged: u32,
    /// When the receiver answered a smaller packet, while full-size data waits for its acknowledgement or just
    /// before. It is kept here because a late retransmission opens another exchange.
    pub smaller_answered: Option<Time>,
    pub finished: bool,
}

/// Where a TCP connection is in its cycle of request and response.
#[derive(Debug, Default)]
pub struct RequestState {
    pub tracker: RequestTracker,
    /// The sequence number of each direction's next new byte.
    pub expected: [Option<u32>; 2],
    /// An HTTP request has shown which end is the client.
    pub has_asked: bool,
    /// When the latest request's first byte was sent, and for how long no packet at all had passed before that, if
    /// that was long enough to count.
    pub began: Time,
    pub pause: Option<Duration>,
    /// That pause, if a reset then came from someone who no longer knew the connection.
    pub forgotten_after: Option<Duration>,
    pub is_acknowledged: bool,
    /// The client's latest data, until the server sends some.
    pub last_request: Option<Box<Hop>>,
    pub last_packet: Option<Time>,
    /// The TTL of the server's latest packet, and whether that advertised a zero window.
    pub server_ttl: u8,
    pub is_window_closed: bool,
    /// The failure of the whole connection has been counted as that of a request.
    pub has_counted_failure: bool,
}

/// Compares two TCP sequence numbers, which wrap.
pub(crate) fn is_before(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() < 0
}

impl FlowProgress {
    /// The flow that left the node, if this is that connection coming back.
    pub(crate) fn first_crossing(&self) -> Option<FlowId> {
        self.return_path.as_ref().filter(|it| it.crossing == Crossing::Second).map(|it| it.other)
    }

    /// Whether its SYN came back to the node and got no SYN-ACK there. The second crossing then shows why.
    pub(crate) fn fails_on_return(&self) -> bool {
        self.return_path
            .as_ref()
            .is_some_and(|it| it.crossing == Crossing::First && !it.other_has_syn_ack)
    }

    pub(crate) fn has_heard_since(&self, direction: Direction, time: Time) -> bool {
        self.heard[direction as usize] > Some(time)
    }

    pub fn stream(&mut self, direction: Direction) -> &mut StreamState {
        &mut self.streams[direction as usize]
    }
}
