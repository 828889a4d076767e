//! The diagrams of a flow's request and reply paths, with the element at which it broke.

use serde::Serialize;
use tracer_model::net::Direction;

use self::ElementState::{Broken, Passed, Unreached};
use super::{
    element::{Icon, PathElement},
    ends::{NamedAddress, NamedEnds},
    packets::{HopEnd, PacketPath},
};

#[derive(Serialize)]
pub(super) struct PathDiagram {
    direction: Direction,
    label: &'static str,
    content: String,
    pub segments: Vec<PathSegment>,
}

/// The elements on one node, or between nodes.
#[derive(Serialize)]
pub(super) struct PathSegment {
    node: Option<String>,
    pub elements: Vec<DrawnElement>,
}

#[derive(Serialize)]
pub(super) struct DrawnElement {
    #[serde(flatten)]
    pub element: PathElement,
    pub state: ElementState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum ElementState {
    Passed,
    Broken,
    /// The packet is not known to have got here.
    Unreached,
}

/// What became of the packet that a failure is put down to, where none came to harm on a node.
#[derive(Clone, Copy)]
enum PathFailure<'a> {
    Unanswered,
    RefusedBy(&'a PacketPath),
}

/// In each direction, the packet that tells most: one that came to harm, or else the first.
pub(super) fn paths(
    packets: &[PacketPath],
    ends: &NamedEnds,
    has_failed: bool,
) -> Vec<PathDiagram> {
    let unexplained = has_failed && !packets.iter().any(PacketPath::is_broken);
    let culprit = culprit(packets).filter(|_| unexplained);
    let path = |direction| {
        if let Some((packet, failure)) = culprit.filter(|(it, _)| it.direction == direction) {
            return Some(PathDiagram::new(packet, ends, Some(failure)));
        }
        let mut all = packets.iter().filter(|packet| packet.direction == direction);
        let broken = all.clone().find(|packet| has_failed && packet.is_broken());
        Some(PathDiagram::new(broken.or(all.next())?, ends, None))
    };
    [Direction::Original, Direction::Reply].into_iter().filter_map(path).collect()
}

fn culprit(packets: &[PacketPath]) -> Option<(&PacketPath, PathFailure<'_>)> {
    let first = |direction| packets.iter().find(|packet| packet.direction == direction);
    let repeated = packets.iter().rfind(|packet| packet.is_repeat);
    match (first(Direction::Original), first(Direction::Reply)) {
        (Some(request), None) => Some((request, PathFailure::Unanswered)),
        (Some(request), Some(reply)) if reply.refuses => {
            Some((request, PathFailure::RefusedBy(reply)))
        }
        _ => Some((repeated?, PathFailure::Unanswered)),
    }
}

/// An end goes by its name, or else by its role.
fn end(role: &str, named: &NamedAddress) -> PathElement {
    let title = if named.name.is_empty() { role } else { &named.name };
    PathElement::new(if named.is_pod { Icon::Pod } else { Icon::Host }, title, &named.address)
}

impl PathDiagram {
    fn new(packet: &PacketPath, ends: &NamedEnds, failure: Option<PathFailure>) -> Self {
        let PacketPath { direction, label, ref content, ref hops, .. } = *packet;
        let mut path = Self { direction, label, content: content.clone(), segments: Vec::new() };
        let (Some(first), Some(last)) = (hops.first(), hops.last()) else { return path };
        let client = end("client", &ends.client);
        let backend = end(ends.backend_role(), &ends.backend);
        let (sender, receiver) = match direction {
            Direction::Original => (client, backend),
            Direction::Reply => (backend, client),
        };
        if let Some(tuple) = first.arriving {
            // An ICMP error can come from any machine on the path.
            let other = PathElement::new(Icon::Host, "sender", tuple.src);
            let is_other = packet.is_icmp_error && !first.from_pod;
            path.outside(if is_other { other } else { sender }, Passed);
        }
        for hop in hops {
            let own = || PathElement::new(Icon::Host, "sent by the node", "");
            let elements =
                hop.arriving.is_none().then(own).into_iter().chain(hop.elements.iter().cloned());
            let elements =
                elements.map(|element| DrawnElement { element, state: Passed }).collect();
            path.segments.push(PathSegment { node: Some(hop.node.clone()), elements });
        }
        path.finish(&last.outcome, receiver, failure);
        path
    }

    fn finish(&mut self, outcome: &HopEnd, receiver: PathElement, failure: Option<PathFailure>) {
        let silence = |title, detail| PathElement::new(Icon::Silence, title, detail);
        let at_receiver = |what: &str| {
            PathElement::new(receiver.icon, &receiver.title, format!("{}: {what}", receiver.detail))
        };
        match (outcome, failure) {
            (HopEnd::Dropped(drop), _) => {
                self.inside(drop.clone(), Broken);
                self.outside(receiver, Unreached);
            }
            (HopEnd::Untranslated(from), _) => {
                let untranslated =
                    PathElement::new(Icon::Nat, "not translated", format!("still from {from}"));
                self.before_exit(untranslated);
                self.outside(receiver, Passed);
            }
            (HopEnd::Stuck, _) => {
                let state = if failure.is_some() { Broken } else { Unreached };
                self.inside(silence("not seen again", ""), state);
                self.outside(receiver, Unreached);
            }
            (HopEnd::InPod, _) => {
                self.inside(PathElement::new(Icon::Pod, "taken inside the pod", ""), Passed)
            }
            (HopEnd::ToNode, None) => self.inside(receiver, Passed),
            (_, None) => self.outside(receiver, Passed),
            (HopEnd::Discarded(drop), _) => self.outside(at_receiver(&drop.detail), Broken),
            (HopEnd::Left, Some(failure)) => {
                let end = match failure {
                    PathFailure::Unanswered => silence("no answer", "left the node"),
                    PathFailure::RefusedBy(PacketPath { label, content, .. }) => {
                        PathElement::new(Icon::Drop, "refused", format!("{label} {content}"))
                    }
                };
                self.outside(end, Broken);
                self.outside(receiver, Unreached);
            }
            (_, Some(PathFailure::Unanswered)) => self.outside(at_receiver("no answer"), Broken),
            (_, Some(PathFailure::RefusedBy(_))) => self.outside(at_receiver("refused"), Broken),
        }
    }

    fn outside(&mut self, element: PathElement, state: ElementState) {
        self.segments.push(PathSegment { node: None, elements: Vec::new() });
        self.inside(element, state);
    }

    fn inside(&mut self, element: PathElement, state: ElementState) {
        if let Some(segment) = self.segments.last_mut() {
            segment.elements.push(DrawnElement { element, state });
        }
    }

    fn before_exit(&mut self, element: PathElement) {
        if let Some(PathSegment { elements, .. }) = self.segments.last_mut() {
            let exit = elements.len().saturating_sub(1);
            elements.insert(exit, DrawnElement { element, state: Broken });
        }
    }
}
