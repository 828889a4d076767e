//! A flow's way there and back, with the place where it broke.

use serde::Serialize;
use tracer_model::net::Direction;

use super::{
    element::{Kind, Station},
    ends::{Ends, Party},
    packets::{Outcome, PacketPath},
};

#[derive(Serialize)]
pub(super) struct Path {
    direction: Direction,
    label: &'static str,
    content: String,
    pub stretches: Vec<Stretch>,
}

/// The stops on one node, or between nodes.
#[derive(Serialize)]
pub(super) struct Stretch {
    node: Option<String>,
    pub stops: Vec<Stop>,
}

#[derive(Serialize)]
pub(super) struct Stop {
    #[serde(flatten)]
    pub station: Station,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum State {
    Passed,
    Broken,
    /// The packet is not known to have got here.
    Unreached,
}

/// What became of the packet that a failure is put down to, where none came to harm on a node.
#[derive(Clone, Copy)]
enum Failure<'a> {
    Unanswered,
    RefusedBy(&'a PacketPath),
}

/// In each direction, the packet that tells most: one that came to harm, or else the first.
pub(super) fn paths(packets: &[PacketPath], ends: &Ends, has_failed: bool) -> Vec<Path> {
    let unexplained = has_failed && !packets.iter().any(PacketPath::is_broken);
    let culprit = culprit(packets).filter(|_| unexplained);
    let path = |direction| {
        if let Some((packet_path, failure)) = culprit.filter(|(it, _)| it.direction == direction) {
            return Some(Path::new(packet_path, ends, Some(failure)));
        }
        let mut all = packets.iter().filter(|packet_path| packet_path.direction == direction);
        let broken = all.clone().find(|packet_path| has_failed && packet_path.is_broken());
        Some(Path::new(broken.or(all.next())?, ends, None))
    };
    [Direction::Original, Direction::Reply].into_iter().filter_map(path).collect()
}

fn culprit(packets: &[PacketPath]) -> Option<(&PacketPath, Failure<'_>)> {
    let first = |direction| packets.iter().find(|packet_path| packet_path.direction == direction);
    let repeated = packets.iter().rfind(|packet_path| packet_path.is_repeat);
    match (first(Direction::Original), first(Direction::Reply)) {
        (Some(request), None) => Some((request, Failure::Unanswered)),
        (Some(request), Some(reply)) if reply.refuses => Some((request, Failure::RefusedBy(reply))),
        _ => Some((repeated?, Failure::Unanswered)),
    }
}

/// An end goes by its name, or else by its role.
fn end(role: &str, party: &Party, is_pod: bool) -> Station {
    let title = if party.name.is_empty() { role } else { &party.name };
    Station::new(if is_pod { Kind::Pod } else { Kind::Host }, title, &party.address)
}

impl Path {
    fn new(packet_path: &PacketPath, ends: &Ends, failure: Option<Failure>) -> Self {
        let PacketPath { direction, label, ref content, ref legs, .. } = *packet_path;
        let mut path = Self { direction, label, content: content.clone(), stretches: Vec::new() };
        let (Some(first), Some(last)) = (legs.first(), legs.last()) else { return path };
        let client = end("client", &ends.client, ends.client_is_pod);
        let backend = end(ends.backend_role(), &ends.backend, ends.backend_is_pod);
        let (sender, receiver) = match direction {
            Direction::Original => (client, backend),
            Direction::Reply => (backend, client),
        };
        if let Some(tuple) = first.arriving {
            // An ICMP error can come from any machine on the way.
            let other = Station::new(Kind::Host, "sender", tuple.src);
            let is_other = packet_path.is_notice && !first.from_pod;
            path.outside(if is_other { other } else { sender }, State::Passed);
        }
        for leg in legs {
            let own =
                leg.arriving.is_none().then(|| Station::new(Kind::Host, "sent by the node", ""));
            let stations = own.into_iter().chain(leg.stations.iter().cloned());
            let stops = stations.map(|station| Stop { station, state: State::Passed }).collect();
            path.stretches.push(Stretch { node: Some(leg.node.clone()), stops });
        }
        path.finish(&last.outcome, receiver, failure);
        path
    }

    fn finish(&mut self, outcome: &Outcome, receiver: Station, failure: Option<Failure>) {
        let silence = |title, detail| Station::new(Kind::Silence, title, detail);
        let at_receiver = |what: &str| {
            Station::new(receiver.kind, &receiver.title, format!("{}: {what}", receiver.detail))
        };
        match (outcome, failure) {
            (Outcome::Dropped(drop), _) => {
                self.inside(drop.clone(), State::Broken);
                self.outside(receiver, State::Unreached);
            }
            (Outcome::Astray(from), _) => {
                let stray = Station::new(Kind::Nat, "not translated", format!("still from {from}"));
                self.before_exit(stray);
                self.outside(receiver, State::Passed);
            }
            (Outcome::Stuck, _) => {
                let state = if failure.is_some() { State::Broken } else { State::Unreached };
                self.inside(silence("not seen again", ""), state);
                self.outside(receiver, State::Unreached);
            }
            (Outcome::InPod, _) => {
                self.inside(Station::new(Kind::Pod, "taken inside the pod", ""), State::Passed)
            }
            (Outcome::ToNode, None) => self.inside(receiver, State::Passed),
            (_, None) => self.outside(receiver, State::Passed),
            (Outcome::Discarded(drop), _) => self.outside(at_receiver(&drop.detail), State::Broken),
            (Outcome::Left, Some(failure)) => {
                let end = match failure {
                    Failure::Unanswered => silence("no answer", "left the node"),
                    Failure::RefusedBy(reply) => Station::new(
                        Kind::Drop,
                        "refused",
                        format!("{} {}", reply.label, reply.content),
                    ),
                };
                self.outside(end, State::Broken);
                self.outside(receiver, State::Unreached);
            }
            (_, Some(Failure::Unanswered)) => self.outside(at_receiver("no answer"), State::Broken),
            (_, Some(Failure::RefusedBy(_))) => self.outside(at_receiver("refused"), State::Broken),
        }
    }

    fn outside(&mut self, station: Station, state: State) {
        self.stretches.push(Stretch { node: None, stops: vec![Stop { station, state }] });
    }

    fn inside(&mut self, station: Station, state: State) {
        if let Some(stretch) = self.stretches.last_mut() {
            stretch.stops.push(Stop { station, state });
        }
    }

    fn before_exit(&mut self, station: Station) {
        if let Some(Stretch { stops, .. }) = self.stretches.last_mut() {
            stops.insert(stops.len().saturating_sub(1), Stop { station, state: State::Broken });
        }
    }
}
