//! A flow that came to harm, as the detectors see it.

use std::net::IpAddr;

use tracer_model::{
    facts::{Facts, RouteLookup, RouteQuery},
    net::{IfIndex, Proto, Tuple},
    packet::IcmpMeaning,
    time::Time,
};

use crate::flow::{Direction, Fate, Flow, Harm, Loss, Notice, Trip, Trouble, Wait};

pub struct Case<'a> {
    pub flow: &'a Flow,
    pub harm: Harm,
    pub facts: &'a Facts,
    /// The packet that tells most: the one that was dropped, or else the one that went unanswered.
    pub trip: &'a Trip,
    pub wait: Option<&'a Wait>,
    /// When the harm began.
    pub since: Time,
    pub now: Time,
    pub pods_routable: bool,
}

impl<'a> Case<'a> {
    pub fn new(
        flow: &'a Flow,
        harm: Harm,
        facts: &'a Facts,
        now: Time,
        pods_routable: bool,
    ) -> Option<Self> {
        let direction =
            if let Harm::Stalled(direction) = harm { direction } else { Direction::Original };
        let wait = flow.progress.wait(direction);
        let trouble = flow.progress.trouble.as_deref();
        // A drop does not explain a packet that was sent again, got through and still had no answer.
        let loss = trouble.and_then(|trouble| trouble.loss.as_ref()).filter(|loss| {
            let stalled = wait.filter(|_| matches!(harm, Harm::Stalled(_)));
            stalled.is_none_or(|wait| {
                let got_through = matches!(wait.trip.fate, Fate::Left(_) | Fate::Local);
                loss.time >= wait.since && !(got_through && loss.direction == direction)
            })
        });
        let other = || {
            let Trouble { stray, renewed, duplicate, refusal, .. } = trouble?;
            [stray, renewed, duplicate, refusal].into_iter().flatten().next()
        };
        let trip = loss.or(wait.map(|wait| &wait.trip)).or_else(other)?;
        let since = wait.map_or(trip.time, |wait| wait.since.min(trip.time));
        Some(Self { flow, harm, facts, trip, wait, since, now, pods_routable })
    }

    pub fn trouble<T>(&self, part: impl FnOnce(&'a Trouble) -> &'a Option<T>) -> Option<&'a T> {
        part(self.flow.progress.trouble.as_deref()?).as_ref()
    }

    pub fn loss(&self) -> Option<&'a Loss> {
        self.trip.loss()
    }

    /// A drop by the node itself, on the way through.
    pub fn node_loss(&self) -> Option<&'a Loss> {
        self.loss().filter(|loss| !loss.dropped.in_pod && !loss.dropped.at_socket())
    }

    pub fn notice(&self) -> Option<&'a Notice> {
        self.trouble(|trouble| &trouble.notice)
    }

    /// An ICMP error from another machine.
    pub fn remote_notice(&self) -> Option<(IpAddr, IcmpMeaning)> {
        let notice = self.notice().filter(|notice| !self.facts.is_local(notice.from))?;
        self.node_loss().is_none().then_some((notice.from, notice.error.meaning))
    }

    /// Whether the packet was in a tunnel where it failed. An ICMP error says so by what it quotes.
    pub fn failed_in_tunnel(&self) -> bool {
        let is_beyond = |notice: &Notice| self.node_loss().is_none() && !notice.error.about_tunnel;
        self.trip.tunnel.is_some() && !self.notice().is_some_and(is_beyond)
    }

    /// The address that it did not get to.
    pub fn unreached(&self) -> IpAddr {
        if self.failed_in_tunnel() { self.wire().dst } else { self.trip.tuple.dst }
    }

    /// Whether the case stands even if some of the flow's events were lost.
    pub fn is_proven(&self) -> bool {
        let dropped = self.node_loss().is_some_and(|loss| !loss.dropped.misaddressed());
        self.harm == Harm::Refused
            || (dropped && (!self.flow.progress.answered || self.flow.original.proto != Proto::TCP))
    }

    /// The link that the packet left by, if nothing more is known of it.
    pub fn left_by(&self) -> Option<IfIndex> {
        match (&self.trip.fate, self.harm) {
            (Fate::Left(link), Harm::Stalled(_)) => Some(*link),
            _ => None,
        }
    }

    /// The packet's outermost tuple, which is the one that routes and rules see.
    pub fn wire(&self) -> Tuple {
        self.trip.tunnel.map_or(self.trip.tuple, |tunnel| tunnel.outer)
    }

    /// How the node routes the packet.
    pub fn route(&self) -> RouteLookup<'a> {
        self.route_to(self.wire().dst)
    }

    /// How it would, were this the packet's destination.
    pub fn route_to(&self, to: IpAddr) -> RouteLookup<'a> {
        let src = self.wire().src;
        let in_link = self.trip.entry.filter(|_| !self.facts.is_local(src));
        let in_link = in_link.map(|link| self.facts.routed_link(link));
        self.facts.route(RouteQuery { to, from: Some(src), in_link, mark: self.trip.mark })
    }

    /// A link's name, with that of the pod behind it.
    pub fn link(&self, link: impl Into<Option<IfIndex>>) -> String {
        let Some(link) = link.into() else { return "the node".to_owned() };
        let name = self.facts.link_name(link);
        self.facts.pod_behind(link).map_or(name.to_string(), |pod| format!("{name} (pod {pod})"))
    }

    /// The packet, as the subject of a sentence.
    pub fn packet(&self) -> String {
        format!("the {} {}", self.trip.noun(), self.trip.tuple)
    }

    pub fn backend(&self) -> String {
        self.facts.named(self.flow.backend())
    }

    /// What DNAT did, if anything.
    pub fn translation(&self) -> Option<String> {
        let service = self.facts.named(self.flow.service());
        self.flow.has_dnat().then(|| format!("{service} was translated to {}", self.backend()))
    }

    /// A sysctl and its value.
    pub fn setting(&self, name: &str) -> Option<String> {
        self.facts.setting(name).map(|value| format!("{name} = {value}"))
    }

    /// What it meant for the connection.
    pub fn outcome(&self) -> Option<String> {
        Some(match self.harm {
            Harm::Refused => match self.notice() {
                Some(Notice { from, error, is_lost: true }) => {
                    format!("ICMP {} from {from} was dropped short of the client", error.meaning)
                }
                Some(Notice { from, error, .. }) => {
                    format!("the client was refused: ICMP {} from {from}", error.meaning)
                }
                None => "the client was refused with a reset".to_owned(),
            },
            Harm::Stalled(_) => {
                let waited = self.now.since(self.since).as_secs_f32();
                match self.wait.map_or(0, |wait| wait.repeats) {
                    0 => format!("nothing answered it in {waited:.1} s"),
                    repeats => {
                        format!("it was sent {} times in {waited:.1} s with no answer", repeats + 1)
                    }
                }
            }
            Harm::Broken => "the connection was then reset".to_owned(),
            Harm::Delayed => {
                let delay = self.trouble(|trouble| &trouble.delay)?.as_secs_f32();
                format!("a retransmission got through, so connecting took {delay:.1} s")
            }
            Harm::Lost | Harm::Duplicated => return None,
        })
    }
}
