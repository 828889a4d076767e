//! Packets that are too big for a link.

use tracer_model::{net::Proto, packet::IcmpMeaning};

use super::{Code, Finding, case::Case};
use crate::flow::Awaited;

/// No IPv6 link, and hardly any other, has a smaller MTU.
const SMALLEST_MTU: u32 = 1280;
const FIX: &str = "set the pods' MTU to the smallest on the path, less any tunnel's overhead";

fn sizes(case: &Case) -> (u32, String) {
    let inner = case.trip.length;
    match case.trip.tunnel {
        Some(tunnel) => {
            let outer = inner + u32::from(tunnel.overhead);
            (outer, format!("{inner} bytes ({outer} in {})", tunnel.kind.name()))
        }
        None => (inner, format!("{inner} bytes")),
    }
}

pub fn exceeded(case: &Case) -> Option<Finding> {
    let (length, size) = sizes(case);
    let notice = case.notice().and_then(|notice| match notice.error.meaning {
        IcmpMeaning::TooBig { mtu } => Some((notice.from, mtu)),
        _ => None,
    });
    let named = case.loss().is_some_and(|loss| {
        loss.dropped.reason_is(&["PKT_TOO_BIG"])
            || loss.dropped.freed_in(&["ip_fragment", "ip6_fragment"])
    });
    let unexplained = case.node_loss().filter(|loss| loss.dropped.reason.is_none() || named);
    // The links that it was on its way out of: the routed one, or any port of that bridge.
    let narrow = unexplained.and_then(|loss| {
        let routed = loss.route_link.or(case.route().link());
        let port = case
            .trip
            .entry
            .filter(|&entry| case.facts.bridge_of(entry).is_some())
            .map(|entry| case.facts.routed_link(entry));
        let links = [
            loss.link.filter(|_| loss.link != loss.in_link),
            routed,
            port.filter(|_| routed.is_none()),
        ];
        links
            .into_iter()
            .flatten()
            .filter_map(|link| case.facts.link(link))
            .find(|link| link.mtu < length)
    });
    // A veth refuses what is too big for its other end, whose MTU is not known here.
    let far_end = unexplained.filter(|loss| {
        length >= SMALLEST_MTU
            && loss.dropped.freed_in(&[
                "dev_forward_skb",
                "veth_",
                "br_dev_queue_push",
                "br_forward",
            ])
    });
    let place = match (narrow, notice, far_end) {
        (Some(link), ..) => format!("{}, whose MTU is {}", link.name, link.mtu),
        (_, Some((from, mtu)), _) if !case.facts.is_local(from) => {
            format!("a link of {from}, whose MTU is {mtu}")
        }
        (_, Some((_, mtu)), _) => format!("the path, whose MTU is {mtu}"),
        (.., Some(loss)) => format!("the link beyond {}", case.link(loss.link)),
        _ if named => "its outgoing link".to_owned(),
        _ => return None,
    };
    let told = match notice {
        Some((from, _)) if case.notice().is_some_and(|notice| notice.is_lost) => {
            format!("{from} sent ICMP \"too big\", which was dropped short of the sender")
        }
        Some((from, mtu)) if case.trip.tuple.proto == Proto::TCP => {
            format!("{from} sent ICMP \"too big\" with MTU {mtu}, but the sender did not adapt")
        }
        Some((from, _)) => format!("{from} sent ICMP \"too big\"; the datagram is lost"),
        None => "no ICMP error reached the sender".to_owned(),
    };
    let finding = Finding::new(
        Code::MtuExceeded,
        &place,
        format!("a packet of {size} is too big for {place}"),
    )
    .inferred_if(!named && notice.is_none() && narrow.is_none())
    .seen(format!("{} did not get through", case.packet()))
    .seen(told)
    .fix(format!("{FIX}, and let ICMP \"too big\" errors through"));
    Some(finding)
}

/// Small packets get through and full-size ones do not, with no word of why.
pub fn black_hole(case: &Case) -> Option<Finding> {
    let (wait, link) = (case.wait?, case.left_by()?);
    let progress = &case.flow.progress;
    let direction = case.trip.direction;
    let passed = progress.longest_acknowledged(direction);
    let (length, size) = sizes(case);
    let far_link = match wait.awaited {
        Awaited::Hole { .. } => case.trip.entry?,
        _ => link,
    };
    let finding =
        |message| Finding::new(Code::MtuExceeded, format!("beyond {}", far_link.get()), message);
    let finding = match wait.awaited {
        Awaited::Ack { .. }
            if length >= SMALLEST_MTU && case.trip.length > passed && progress.answered =>
        {
            let alive =
                progress.heard(direction.opposite()).is_some_and(|heard| heard > wait.since);
            finding(format!(
                "packets of {size} vanish beyond {}, while smaller ones get through",
                case.link(link)
            ))
            .seen(format!(
                "{} was sent {} times and never acknowledged",
                case.packet(),
                wait.repeats + 1
            ))
            .seen(alive.then(|| "the other end still answers smaller packets".to_owned()))
        }
        Awaited::Hole { start, end } if passed < SMALLEST_MTU => finding(format!(
            "full-size packets from {} vanish before they reach this node",
            case.trip.tuple.src
        ))
        .seen(format!(
            "{} bytes of the stream never came, though the small segment after them did",
            end.wrapping_sub(start)
        )),
        _ => return None,
    };
    let finding = finding
        .inferred()
        .seen("no ICMP \"too big\" error came back".to_owned())
        .node(case.facts.link(far_link).map(|link| format!("{} has MTU {}", link.name, link.mtu)))
        .fix(format!("find the path's MTU (tracepath, or ping -M do -s SIZE), and {FIX}"));
    Some(finding)
}
