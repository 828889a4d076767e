//! Sending and receiving frames on interfaces.

use tracer_model::{
    finding::Failure,
    net::Mac,
    ruleset::NfHook,
    snapshot::{Device, DeviceRef, Interface},
};

use super::{
    hooks::Hook,
    skb::{BROADCAST, PacketType, Skb, SkbState},
    state::{Arrival, Onward, Simulation, Stop},
};
use crate::{
    path::{Fork, Obstacle, Read, StepKind},
    world::{DeviceId, NetnsId},
};

/// `is_skb_forwardable` leaves room for a VLAN tag.
pub(super) const VLAN_ROOM: u32 = 4;

impl Simulation<'_> {
    /// `__dev_queue_xmit`, and the driver's `ndo_start_xmit`
    pub(super) fn transmit(&mut self, at: DeviceId, mut skb: Skb) -> Onward {
        self.nested(at.ns, |this| {
            let interface = this.interface(at)?;
            let is_down = || Stop::Fails(at.ns, Failure::LinkDown { link: interface.name.clone() });
            if !interface.is_up {
                return Err(is_down());
            }
            this.run_hook(Hook::netdev(at, NfHook::Egress), &mut skb)?;
            this.step(at.ns, StepKind::Egress(at.link), &skb);
            if let Some(redirected) = this.classify(at, false, &skb)? {
                return Ok(redirected);
            }
            this.enqueue(at, interface, &skb)?;
            match interface.device {
                _ if !this.world.has_carrier(at) => Err(is_down()),
                Device::Dummy => Err(is_down()),
                Device::Loopback => this.arrive(at, skb),
                Device::Uplink => this.send_outside(at, skb),
                Device::Veth(other) => this.cross(at, at.ns.resolve(other), skb),
                Device::Bridge { .. } => this.bridge_transmit(at, skb),
                Device::Vxlan(vxlan) => this.vxlan_transmit(at, vxlan, skb),
                Device::Ipip { local, remote } => this.ipip_transmit(at, local, remote, skb),
                Device::Macvlan { parent, is_bridge_mode } => {
                    this.macvlan_transmit(at, parent, is_bridge_mode, skb)
                }
                Device::Opaque => {
                    Err(Stop::Unknown(at.ns, Obstacle::Interface(interface.name.clone())))
                }
            }
        })
    }

    /// `__dev_forward_skb`
    pub(super) fn cross(&mut self, from: DeviceId, to: DeviceId, mut skb: Skb) -> Onward {
        let receiver = self.interface(to)?;
        if skb.length > receiver.mtu + VLAN_ROOM {
            self.read(Read::Interface(to));
            return Err(Stop::Fails(
                to.ns,
                Failure::TooBig { link: receiver.name.clone(), mtu: receiver.mtu },
            ));
        }
        skb.state = SkbState {
            mark: if from.ns == to.ns { skb.state.mark } else { 0 },
            ..SkbState::default()
        };
        self.arrive(to, skb)
    }

    /// `macvlan_queue_xmit`. Whatever is not for a sibling goes to the parent's driver, and never to the parent's stack.
    fn macvlan_transmit(
        &mut self,
        at: DeviceId,
        parent: DeviceRef,
        is_bridge_mode: bool,
        mut skb: Skb,
    ) -> Onward {
        let parent = at.ns.resolve(parent);
        self.interface(parent)?;
        if is_bridge_mode && let Some(arrival) = self.pass_to_macvlans(parent, Some(at), &skb) {
            return arrival;
        }
        skb.state = SkbState::default();
        self.transmit(parent, skb)
    }

    /// `macvlan_handle_frame`. `None` if the frame goes on to the parent too.
    fn pass_to_macvlans(
        &mut self,
        parent: DeviceId,
        sender: Option<DeviceId>,
        skb: &Skb,
    ) -> Option<Onward> {
        for (child, interface) in
            self.world.macvlans(parent).filter(|(child, it)| Some(*child) != sender && it.is_up)
        {
            if skb.dst_mac.is_multicast() {
                let arrival = self.cross(parent, child, skb.clone());
                self.note_copy(arrival);
            } else if interface.mac == Some(skb.dst_mac) {
                return Some(self.cross(parent, child, skb.clone()));
            }
        }
        None
    }

    /// `eth_type_trans`, by which a driver says whom a frame is for, and `netif_rx`
    pub(super) fn arrive(&mut self, at: DeviceId, mut skb: Skb) -> Onward {
        let interface = self.interface(at)?;
        let own =
            if interface.device == Device::Loopback { Some(Mac::default()) } else { interface.mac };
        skb.state.packet_type = match own {
            None => PacketType::Host,
            Some(own) if own == skb.dst_mac => PacketType::Host,
            _ if !skb.dst_mac.is_multicast() => PacketType::OtherHost,
            // A neighbour solicitation is simulated with the broadcast address.
            _ if skb.dst_mac == BROADCAST && !skb.is_ipv6() => PacketType::Broadcast,
            _ => PacketType::Multicast,
        };
        self.receive(at, skb)
    }

    /// `__netif_receive_skb_core`
    pub(super) fn receive(&mut self, at: DeviceId, mut skb: Skb) -> Onward {
        self.nested(at.ns, |this| {
            let interface = this.interface(at)?;
            if !interface.is_up {
                return Err(Stop::Fails(at.ns, Failure::LinkDown { link: interface.name.clone() }));
            }
            if interface.device != Device::Loopback {
                this.step(at.ns, StepKind::Ingress(at.link), &skb);
            }
            if let Some(redirected) = this.classify(at, true, &skb)? {
                return Ok(redirected);
            }
            if skb.is_discovery() && this.is_uninvolved(at.ns, &skb) {
                return Ok(Arrival::Consumed);
            }
            this.run_hook(Hook::netdev(at, NfHook::Ingress), &mut skb)?;
            if this.may_have_macvlans(at, interface)
                && let Some(arrival) = this.pass_to_macvlans(at, None, &skb)
            {
                return arrival;
            }
            match (interface.master, this.world.bridge_of(at)) {
                (_, Some(bridge)) => this.bridge_receive(bridge, at, skb),
                (Some(master), None)
                    if this.interface(at.ns.device(master))?.device == Device::Uplink =>
                {
                    this.arrive(at.ns.device(master), skb)
                }
                (Some(master), None) => Err(Stop::Unknown(
                    at.ns,
                    Obstacle::Interface(this.world.name(at.ns.device(master))),
                )),
                (None, None) => this.receive_for_host(at, skb),
            }
        })
    }

    /// Only an uplink is looked at for macvlan interfaces in other namespaces, which takes long among many pods.
    fn may_have_macvlans(&self, at: DeviceId, interface: &Interface) -> bool {
        let is_own_child = |it: &Interface| match it.device {
            Device::Macvlan { parent, .. } => at.ns.resolve(parent) == at,
            _ => false,
        };
        interface.device == Device::Uplink || self.world[at.ns].interfaces.iter().any(is_own_child)
    }

    /// Of a pod that is not involved, nothing is known but that it lacks the address that is asked for.
    pub(super) fn is_uninvolved(&self, ns: NetnsId, solicitation: &Skb) -> bool {
        !self.world[ns].is_detailed() && !self.world[ns].holds(solicitation.tuple.dst)
    }

    /// The protocol handlers, which all drop `PACKET_OTHERHOST`.
    fn receive_for_host(&mut self, at: DeviceId, skb: Skb) -> Onward {
        match skb.state.packet_type {
            PacketType::OtherHost => Err(Stop::Fails(at.ns, Failure::WrongMac(skb.dst_mac))),
            _ if skb.is_discovery() => self.receive_discovery(at, skb),
            PacketType::Host => self.ip_receive(at, skb),
            // `ip_forward` takes only `PACKET_HOST`, and so does TCP.
            _ => Err(Stop::Fails(at.ns, Failure::WrongMac(skb.dst_mac))),
        }
    }

    /// A third-party BPF program may let the packet pass, or do anything else.
    pub(super) fn pass_programs(
        &mut self,
        at: DeviceId,
        interface: &Interface,
    ) -> Result<(), Stop> {
        match interface.has_program && self.forks.guess(Fork::Program(at)) {
            true => Err(Stop::Unknown(at.ns, Obstacle::Program(interface.name.clone()))),
            false => Ok(()),
        }
    }
}
