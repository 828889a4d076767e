//! How a flow's conversation is going.

use std::{net::IpAddr, time::Duration};

use tracer_model::{
    net::Proto,
    packet::{IcmpError, IcmpMeaning, Transport},
    record::EntryState,
    rule::Action,
    time::Time,
};

use super::{Direction, Fate, Flow, Packet, Trip, tcp::Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// The answer to a SYN, an INIT, a DNS query or a ping.
    Answer,
    /// The acknowledgement of these TCP sequence numbers.
    Ack { start: u32, end: u32 },
    /// These TCP sequence numbers, which never reached the node though later ones did.
    Hole { start: u32, end: u32 },
}

#[derive(Debug)]
pub struct Wait {
    pub since: Time,
    pub awaited: Awaited,
    /// How often it was sent again.
    pub repeats: u32,
    /// The last time that it was sent.
    pub trip: Trip,
}

/// An ICMP error about the flow.
#[derive(Clone, Copy, Debug)]
pub struct Notice {
    pub from: IpAddr,
    pub error: IcmpError,
    /// It was itself dropped on its way to the sender.
    pub is_lost: bool,
}

/// The packets that did not go as they should.
#[derive(Debug, Default)]
pub struct Trouble {
    /// When the first of them was seen.
    pub since: Time,
    pub loss: Option<Trip>,
    /// A reply that left the node with another tuple than the client expects.
    pub stray: Option<Trip>,
    /// A packet in mid-flow that conntrack took for the start of a new one.
    pub renewed: Option<Trip>,
    pub duplicate: Option<Trip>,
    pub notice: Option<Notice>,
    /// The reset or ICMP error that turned the client away.
    pub refusal: Option<Trip>,
    /// A reset followed one of the above.
    pub reset: bool,
    /// The client had to send its first packet again, and was then answered.
    pub delay: Option<Duration>,
}

#[derive(Debug, Default)]
pub struct Progress {
    pub(super) waits: [Option<Box<Wait>>; 2],
    pub(super) streams: [Stream; 2],
    pub trouble: Option<Box<Trouble>>,
    /// When a packet in each direction last got through.
    heard: [Option<Time>; 2],
    /// From the first request to its answer.
    pub handshake: Option<Duration>,
    /// The server has answered with something other than a refusal.
    pub answered: bool,
    pub(super) closed: bool,
    /// Conntrack has had it as established.
    established: bool,
    /// Its present trouble has been judged.
    pub(super) judged: bool,
}

impl Flow {
    /// Takes in a packet's trip. A packet that was stuck comes a second time.
    pub fn advance(&mut self, packet: &Packet, trip: &Trip) {
        let headers = &packet.first().headers;
        let is_error = headers.error().is_some();
        // A rewrite that conntrack does not know of shows in the packet alone.
        if trip.direction == Direction::Original
            && trip.tracking.entry().is_none()
            && headers.tuple == self.original
            && trip.tuple != self.original
        {
            self.translated = trip.tuple;
        }
        let astray = trip.direction == Direction::Reply
            && !is_error
            && !headers.fragment.is_later()
            && trip.arrived()
            && !matches!(trip.fate, Fate::Local)
            && trip.tuple != self.original.reversed();
        let progress = &mut self.progress;
        // Whoever has no use for a broadcast drops it, and neighbour discovery looks after itself.
        let to_all = headers.tuple.dst.is_multicast()
            || packet.first().at.macs.is_some_and(|macs| macs.dst.is_multicast());
        let is_upkeep = headers.tuple.proto.is_icmp() && trip.transport == Transport::Other;
        let by_rule = trip.loss().is_some_and(|loss| loss.dropped.by_netfilter());
        if (to_all || is_upkeep) && !by_rule {
            return;
        }
        if let Some(error) = headers.error() {
            let is_lost = trip.loss().is_some() && !trip.arrived();
            progress.notice(trip, Notice { from: headers.tuple.src, error: *error, is_lost });
            return;
        }
        progress.note_oddities(trip, astray, packet);
        let asks = match trip.transport {
            Transport::Echo { request, .. } => request,
            Transport::Udp { .. } => packet.dns.as_ref().is_some_and(|dns| dns.is_query()),
            // A client that opens again missed the answer, which is then what waits.
            other if other.tcp_flags().opens() => !progress.answered,
            other => other == Transport::SCTP_INIT,
        };
        let through = trip.arrived() && !astray;
        if asks {
            progress.wait_for(Awaited::Answer, trip, !packet.is_resumed());
        } else if through && trip.direction == Direction::Reply {
            progress.answer(trip);
        }
        if through {
            progress.heard[trip.direction as usize] = Some(trip.time);
        }
        progress.advance_tcp(packet, trip, through);
    }
}

impl Progress {
    pub fn wait(&self, direction: Direction) -> Option<&Wait> {
        self.waits[direction as usize].as_deref()
    }

    pub fn heard(&self, direction: Direction) -> Option<Time> {
        self.heard[direction as usize]
    }

    /// The longest TCP packet in this direction that was acknowledged.
    pub fn longest_acknowledged(&self, direction: Direction) -> u32 {
        self.streams[direction as usize].longest_acknowledged
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Whether it may yet come to harm without another packet.
    pub fn is_pending(&self) -> bool {
        !self.judged && (self.trouble.is_some() || self.waits.iter().any(Option::is_some))
    }

    /// Nothing more is judged until the flow has recovered.
    pub fn settle(&mut self) {
        self.judged = true;
        self.trouble = None;
        self.waits = [None, None];
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.wait(Direction::Original).is_some_and(|wait| wait.awaited == Awaited::Answer)
    }

    pub(super) fn trouble(&mut self, time: Time) -> Option<&mut Trouble> {
        let new = || Box::new(Trouble { since: time, ..Trouble::default() });
        (!self.judged).then(|| &mut **self.trouble.get_or_insert_with(new))
    }

    pub(super) fn wait_for(&mut self, awaited: Awaited, trip: &Trip, is_new_packet: bool) {
        match &mut self.waits[trip.direction as usize] {
            _ if self.judged => {}
            Some(wait) => {
                wait.repeats += u32::from(is_new_packet);
                wait.trip = trip.clone();
            }
            none if is_new_packet => {
                let (since, trip) = (trip.time, trip.clone());
                *none = Some(Box::new(Wait { since, awaited, repeats: 0, trip }));
            }
            _ => {}
        }
    }

    fn answer(&mut self, trip: &Trip) {
        if trip.transport.tcp_flags().rst() || trip.transport == Transport::SCTP_ABORT {
            if self.awaits_answer()
                && let Some(trouble) = self.trouble(trip.time)
            {
                trouble.refusal = Some(trip.clone());
            }
            return;
        }
        (self.answered, self.judged) = (true, false);
        if self.awaits_answer()
            && let Some(wait) = self.waits[Direction::Original as usize].take()
        {
            let took = trip.time.since(wait.since);
            self.handshake.get_or_insert(took);
            if let Some(trouble) = self.trouble.as_mut().filter(|_| wait.repeats > 0) {
                trouble.delay = Some(took);
            }
        }
    }

    fn notice(&mut self, trip: &Trip, notice: Notice) {
        // TCP adapts to a path's MTU, and on an open connection takes other errors as hints. A client
        // that has gone away sends errors of its own about late replies.
        let is_tcp = notice.error.about.is_some_and(|about| about.proto == Proto::TCP);
        let too_big = matches!(notice.error.meaning, IcmpMeaning::TooBig { .. });
        let refuses = trip.direction == Direction::Reply
            && !notice.error.about_tunnel
            && (!is_tcp || (self.awaits_answer() && !too_big));
        if (refuses || self.wait(trip.direction.opposite()).is_some())
            && let Some(trouble) = self.trouble(trip.time)
        {
            trouble.notice = Some(notice);
            if refuses {
                trouble.refusal = Some(trip.clone());
            }
        }
    }

    fn note_oddities(&mut self, trip: &Trip, astray: bool, packet: &Packet) {
        let flags = trip.transport.tcp_flags();
        let state = trip.tracking.entry().map(|entry| entry.state);
        let renewed = state == Some(EntryState::New)
            && match trip.transport {
                Transport::Tcp { .. } => !flags.syn(),
                _ => self.established && trip.direction == Direction::Reply,
            };
        self.established |= state == Some(EntryState::Established);
        let lost = trip.loss().is_some_and(|loss| {
            let dropped = &loss.dropped;
            // What a receiver frees in the ordinary course of things.
            let ordinary = dropped.reason_is(&["QUEUE_PURGE", "SOCKET_CLOSE", "DUP_FRAG"])
                || (dropped.at_socket() && trip.tuple.proto.is_icmp())
                || (dropped.at_socket() && flags.opens() && self.answered)
                || (dropped.at_socket()
                    && trip.direction == Direction::Reply
                    && !dropped.reason_is(&[
                        "SOCKET_RCVBUFF",
                        "PROTO_MEM",
                        "UDP_CSUM",
                        "TCP_CSUM",
                    ]))
                || (dropped.misaddressed() && packet.hops.len() == 1);
            !ordinary
        });
        // Once a connection is ending, conntrack and the two ends drop what they no longer need.
        let ending = (self.closed && self.answered) || (flags.rst() && !astray);
        if ending || !(lost || astray || renewed || trip.copies > 1) {
            return;
        }
        let Some(trouble) = self.trouble(trip.time) else { return };
        // An end has no use for a packet that is only sent again because its own answer was lost.
        let is_echo = |earlier: &Trip| !earlier.arrived() && earlier.direction != trip.direction;
        let lost = lost && !(trip.arrived() && trouble.loss.as_ref().is_some_and(is_echo));
        for (applies, slot) in [
            (lost, &mut trouble.loss),
            (astray, &mut trouble.stray),
            (renewed, &mut trouble.renewed),
            (trip.copies > 1, &mut trouble.duplicate),
        ] {
            if applies {
                *slot = Some(trip.clone());
            }
        }
    }
}

impl Trouble {
    /// Whether something happened that makes an end of the connection reset it.
    pub(super) fn provokes_reset(&self) -> bool {
        let rejected = self.loss.as_ref().and_then(Trip::loss).and_then(|loss| loss.rule.as_ref());
        self.stray.is_some()
            || self.renewed.is_some()
            || rejected.is_some_and(|rule| rule.trail.action == Action::Reject)
    }
}
