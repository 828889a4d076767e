//! Open vSwitch's ports, and whether a packet is inside it.

use super::Facts;
use crate::{
    decision::Engine,
    net::{Endpoint, IfIndex},
    record::{Context, LinkKind, LoadBalancer, OvsState, Point},
};

impl Facts {
    pub fn ovs(&self) -> Option<OvsState> {
        self.ovs
    }

    pub fn load_balancer(&self, address: Endpoint) -> Option<&LoadBalancer> {
        self.load_balancers.peek(&address)
    }

    /// Whether the node has had an Open vSwitch interface.
    pub fn has_ovs(&self) -> bool {
        self.has_ovs
    }

    /// Whether an interface is enslaved to Open vSwitch's datapath, which then takes what comes in by it. With
    /// an internal port it is the other way round: the datapath takes what the node sends on it.
    pub fn is_ovs_port(&self, link: Option<IfIndex>) -> bool {
        self.has_ovs && self.is_internal_port(link.and_then(|link| self.link(link)?.master))
    }

    fn is_internal_port(&self, link: Option<IfIndex>) -> bool {
        self.has_ovs && self.link_is(link, |kind| *kind == LinkKind::Ovs)
    }

    /// Whether Open vSwitch has the packet after this point.
    pub fn enters_ovs(&self, at: &Context) -> bool {
        match at.point {
            Point::Ingress => self.is_ovs_port(at.link),
            Point::Egress => self.is_internal_port(at.link),
            Point::Upcall { .. } | Point::Recirculation => true,
            _ => false,
        }
    }

    /// Whether Open vSwitch had the packet before this point.
    pub fn comes_from_ovs(&self, at: &Context) -> bool {
        match &at.point {
            Point::Ingress => self.is_internal_port(at.link),
            Point::Egress => self.is_ovs_port(at.link),
            Point::Upcall { .. } | Point::Recirculation => true,
            Point::Drop(dropped) => dropped.engine() == Engine::Ovs,
            _ => false,
        }
    }
}
