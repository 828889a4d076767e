//! Open vSwitch's ports, and whether a packet is inside it.

use super::Facts;
use crate::{
    decision::Engine,
    net::{Endpoint, IfIndex},
    record::{Context, LinkKind, LoadBalancer, Point, SwitchState},
};

impl Facts {
    pub fn switch(&self) -> Option<SwitchState> {
        self.switch
    }

    pub fn load_balancer(&self, address: Endpoint) -> Option<&LoadBalancer> {
        self.load_balancers.get(&address)
    }

    /// Whether the node has had a link of Open vSwitch's.
    pub fn has_switch(&self) -> bool {
        self.has_switch
    }

    /// Whether Open vSwitch takes what comes in by a link. Its internal ports work the other way round.
    pub fn is_switch_port(&self, link: Option<IfIndex>) -> bool {
        self.has_switch && self.is_internal_port(link.and_then(|link| self.link(link)?.master))
    }

    fn is_internal_port(&self, link: Option<IfIndex>) -> bool {
        self.has_switch && self.link_is(link, |kind| *kind == LinkKind::Switch)
    }

    /// Whether Open vSwitch has the packet after this point.
    pub fn enters_switch(&self, at: &Context) -> bool {
        match at.point {
            Point::Ingress => self.is_switch_port(at.link),
            Point::Egress => self.is_internal_port(at.link),
            Point::Upcall { .. } | Point::Recirculation => true,
            _ => false,
        }
    }

    /// Whether Open vSwitch had the packet before this point.
    pub fn comes_from_switch(&self, at: &Context) -> bool {
        match &at.point {
            Point::Ingress => self.is_internal_port(at.link),
            Point::Egress => self.is_switch_port(at.link),
            Point::Upcall { .. } | Point::Recirculation => true,
            Point::Drop(dropped) => dropped.engine() == Engine::Switch,
            _ => false,
        }
    }
}
