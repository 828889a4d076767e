//! Pods with a macvlan or ipvlan link, which has no end on the node.
//!
//! Each such link is given a made-up index, so that the rest of viptrace takes it for any pod's link. A
//! tracepoint sees what the pod sends. What it gets is seen on the link below, and its address says whose it is.

mod scan;

pub(crate) use scan::Scan;
use tracer_model::{
    facts::Facts,
    record::{Context, Link, LinkKind, Observation, Point, StackedDriver},
};

/// The packet as it goes into a pod, if it has just reached the link below that pod's.
pub(crate) fn delivery(observation: &Observation, facts: &Facts) -> Option<Observation> {
    let Observation { context, headers, .. } = observation;
    let link = facts.link(context.link.filter(|_| context.point == Point::Ingress)?)?;
    let parent = match &link.kind {
        // ipvlan hands a packet from pod to pod, whereas macvlan sends it by way of the link below.
        LinkKind::Stacked(own) if own.driver == StackedDriver::Ipvlan => own.parent,
        _ => link.index,
    };
    let takes = |pod: &&Link| match &pod.kind {
        LinkKind::Stacked(it) if it.driver == StackedDriver::Ipvlan => {
            it.addresses.contains(&headers.wire().dst)
        }
        _ => pod.mac.is_some() && pod.mac == context.macs.map(|macs| macs.dst),
    };
    let pod = facts.stacked_on(parent).filter(|pod| pod.up).find(takes)?;
    let context =
        Context { point: Point::Egress, link: Some(pod.index), esp: None, ..context.clone() };
    Some(Observation { context, ..observation.clone() })
}
