//! Cuts the rules of whole snapshots down to those that some calls can meet.
//!
//! The search simulates a call hundreds of times, and notes each NAT rule that nearly matches. With thousands of services
//! that is only quick on an excerpt, such as a trace's snapshot holds from the start.

use std::{collections::BTreeSet, sync::Arc};

use tracer_model::{
    net::Tuple,
    ruleset::PacketScope,
    snapshot::{Device, FdbTarget, Part},
};

use crate::world::World;

impl World {
    /// Any other call may then end as unknown. Rules that are an excerpt already are left alone.
    pub fn cut_rules_to(&mut self, calls: &[Tuple]) {
        let mut scope = self.scope_of(calls);
        // One node's DNAT adds a backend to the scope, and the other nodes' rules for that backend have to stay.
        let whole = self.clone();
        for _ in 0..self.roots().count().min(2) {
            let before = scope.clone();
            for ns in whole.roots() {
                let Some(rules) = whole[ns].netfilter.get().filter(|it| it.scope.is_none()) else {
                    continue;
                };
                let cut = tracer_netfilter::excerpt(
                    rules.tables.iter(),
                    &rules.ipsets,
                    &mut scope,
                    &BTreeSet::new(),
                );
                self.edit(ns).netfilter = Part::Read(Arc::new(cut));
            }
            if scope == before {
                break;
            }
        }
    }

    /// The calls' own ends, and those that routing, SNAT, IPVS or a tunnel may give their packets.
    fn scope_of(&self, calls: &[Tuple]) -> PacketScope {
        let mut scope = PacketScope::default();
        calls.iter().for_each(|&call| scope.add(call));
        for ns in self.roots() {
            let netns = &self[ns];
            let called = netns
                .ipvs
                .known()
                .iter()
                .filter(|it| calls.iter().any(|call| call.destination() == it.address));
            for server in called.flat_map(|service| &service.servers) {
                scope.addresses.insert(server.address.address);
                scope.ports.insert(server.address.port);
            }
            // In IPVS mode a dummy interface has the address of every service.
            let is_dummy =
                |link| netns.interface(link).is_some_and(|it| it.device == Device::Dummy);
            let own = netns.addresses.iter().filter(|own| !is_dummy(own.link));
            scope.addresses.extend(own.map(|own| own.net.addr()));
            scope.addresses.extend(
                netns.routes.known().iter().flat_map(|it| it.hops()).filter_map(|hop| hop.gateway),
            );
            for row in netns.fdb.known() {
                if let FdbTarget::Remote { address, port, .. } = row.target {
                    scope.addresses.insert(address);
                    scope.ports.extend(port);
                }
            }
            for interface in &netns.interfaces {
                match interface.device {
                    Device::Vxlan(vxlan) => _ = scope.ports.insert(vxlan.port),
                    Device::Ipip { remote, .. } => scope.addresses.extend(remote),
                    _ => {}
                }
            }
        }
        scope
    }
}
