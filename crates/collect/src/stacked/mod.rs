//! Pods with a macvlan or ipvlan interface. Unlike a veth, it has no peer in the node's namespace.
//!
//! Each such interface is given a synthetic ifindex, so that the rest of viptrace can treat it like a pod's veth. The
//! `net_dev_queue` tracepoint sees what the pod sends. What the pod receives is seen on the parent interface, and the
//! destination tells which pod it is for: the MAC address for macvlan, and the IP address for ipvlan.

mod scan;

pub(crate) use scan::StackedScanner;
use tracer_model::{
    facts::Facts,
    record::{Context, Link, LinkKind, Observation, Point, StackedDriver},
};

/// An observation of the packet going into a pod, if it has just reached the parent of that pod's interface.
pub(crate) fn delivery(observation: &Observation, facts: &Facts) -> Option<Observation> {
    let Observation { context, headers, .. } = observation;
    let link = facts.link(context.link.filter(|_| context.point == Point::Ingress)?)?;
    let parent = match &link.kind {
        // ipvlan hands a packet from pod to pod, whereas macvlan sends it through the parent interface.
        LinkKind::Stacked(own) if own.driver == StackedDriver::Ipvlan => own.parent,
        _ => link.index,
    };
    let is_receiver = |pod: &&Link| match &pod.kind {
        LinkKind::Stacked(it) if it.driver == StackedDriver::Ipvlan => {
            it.addresses.contains(&headers.wire().dst)
        }
        _ => pod.mac.is_some() && pod.mac == context.macs.map(|macs| macs.dst),
    };
    let pod = facts.stacked_on(parent).filter(|pod| pod.up).find(is_receiver)?;
    let context =
        Context { point: Point::Egress, link: Some(pod.index), esp: None, ..context.clone() };
    Some(Observation { context, ..observation.clone() })
}
