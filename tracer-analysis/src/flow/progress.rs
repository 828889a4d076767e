//! What a flow's packets so far say about its conversation. The exchanges keep it up to date.

use tracer_model::{net::Direction, time::Time};

use crate::backends::Attempt;

#[derive(Debug, Default)]
pub struct Progress {
    /// The server has answered with something other than a refusal.
    pub answered: bool,
    pub closed: bool,
    /// Conntrack has had the flow as established.
    pub established: bool,
    /// The highest time to live of the client's packets.
    pub highest_ttl: u8,
    /// Whether a packet in each direction has got through.
    pub has_passed: [bool; 2],
    /// When each direction last showed that its sender gets the other's packets.
    pub heard: [Option<Time>; 2],
    pub streams: [Stream; 2],
    /// How many of its exchanges are open.
    pub open_exchanges: u32,
    /// One of its exchanges could not be judged.
    pub unjudged: bool,
    /// Its place in the backend table. Each DNS query and ping has one of its own instead.
    pub attempt: Option<Attempt>,
    /// An earlier node on its way counts it in the backend table.
    pub counted_elsewhere: bool,
}

/// One direction of a TCP connection.
#[derive(Debug, Default)]
pub struct Stream {
    /// Just past the highest sequence number seen.
    pub next: Option<u32>,
    pub longest_sent: u32,
    pub longest_acknowledged: u32,
    pub finished: bool,
}

impl Progress {
    pub(crate) fn has_heard_since(&self, direction: Direction, time: Time) -> bool {
        self.heard[direction as usize] > Some(time)
    }

    pub fn stream(&mut self, direction: Direction) -> &mut Stream {
        &mut self.streams[direction as usize]
    }
}
