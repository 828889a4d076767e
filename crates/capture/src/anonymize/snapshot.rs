//! Snapshots of the node and its pods.

use std::{net::IpAddr, sync::Arc};

use tracer_model::snapshot::{
    BridgePort, Classifier, Device, DeviceRef, DroppingQdisc, EphemeralPorts, FdbRow, FdbTarget,
    Interface, InterfaceAddress, Netns, Part, Snapshot, Sysctls, TcAction, TcFilter, U32Key,
    VxlanDevice, XfrmPolicy,
};

use super::{
    Anonymizer,
    allowlist::NETNS_FOLDERS,
    ruleset_constant::Constants,
    ruleset_layout::{self, Datatype},
};

/// The offsets from the network header that a `u32` key can be understood at: from the word in which the Ethernet
/// header begins, to the ports after an IPv6 header.
const U32_BEFORE: usize = 16;
const U32_AFTER: usize = 44;

impl Anonymizer {
    pub(super) fn snapshot(&self, Snapshot { calls, is_whole, namespaces }: &Snapshot) -> Snapshot {
        Snapshot {
            is_whole: *is_whole,
            calls: calls.iter().map(|&call| self.tuple(call)).collect(),
            namespaces: namespaces
                .iter()
                .map(|it| Arc::new(self.netns(Netns::clone(it))))
                .collect(),
        }
    }

    fn netns(&self, netns: Netns) -> Netns {
        let Netns {
            path,
            interfaces,
            addresses,
            sysctls,
            ephemeral_ports,
            routes,
            ip_rules,
            neighbours,
            proxied,
            fdb,
            xfrm,
            netfilter,
            ipvs,
            listeners,
        } = netns;
        let constants = Constants::new(self, interfaces.iter().map(|it| &*it.name));
        let own = |InterfaceAddress { link, net, scope, has_no_route }| InterfaceAddress {
            link,
            net: self.host_in(net),
            scope,
            has_no_route,
        };
        Netns {
            path: path.map(|path| self.netns_path(&path)),
            interfaces: interfaces.into_iter().map(|it| self.net_device(it, &constants)).collect(),
            addresses: addresses.into_iter().map(own).collect(),
            sysctls: sysctls.map(|Sysctls(numbers)| Sysctls(numbers)),
            ephemeral_ports: ephemeral_ports
                .map(|EphemeralPorts { range, reserved }| EphemeralPorts { range, reserved }),
            routes: each(routes, |it| self.route(it)),
            ip_rules: each(ip_rules, |it| self.ip_rule(it)),
            neighbours: each(neighbours, |it| self.neighbour(it)),
            proxied: proxied.into_iter().map(|(link, it)| (link, self.address(it))).collect(),
            fdb: each(fdb, |it| self.fdb_row(it)),
            xfrm: each(xfrm, |it| self.xfrm_policy(it)),
            netfilter: netfilter.map(|rules| Arc::new(self.ruleset(&rules, &constants))),
            ipvs: each(ipvs, |it| self.virtual_service(it)),
            listeners: each(listeners, |it| self.listener(it)),
        }
    }

    /// The ids of processes are kept, as they are elsewhere.
    fn netns_path(&self, path: &str) -> String {
        let (mut parts, mut before) = (Vec::new(), "");
        for part in path.split('/') {
            let is_kept = match before {
                "proc" | "task" if part.len() <= 7 && part.parse::<u32>().is_ok() => true,
                "netns" => false,
                _ => NETNS_FOLDERS.has(part),
            };
            parts.push(if is_kept { part.to_owned() } else { self.scramble(part) });
            before = part;
        }
        parts.join("/")
    }

    fn net_device(&self, interface: Interface, constants: &Constants<'_>) -> Interface {
        let Interface {
            index,
            name,
            device,
            is_up,
            has_carrier,
            mtu,
            mac,
            is_noarp,
            is_promiscuous,
            master,
            port:
                port @ BridgePort {
                    is_hairpin: _,
                    is_isolated: _,
                    is_locked: _,
                    is_blocked: _,
                    no_learning: _,
                    no_unicast_flood: _,
                    no_broadcast_flood: _,
                    no_multicast_flood: _,
                    is_proxy_arp: _,
                    proxies_arp: _,
                },
            sysctls,
            has_program,
            filters,
            qdisc: qdisc @ (None | Some(DroppingQdisc { kind: _, passes: _, parent: _ })),
        } = interface;
        Interface {
            index,
            name: self.interface(&name),
            device: self.device(device),
            is_up,
            has_carrier,
            mtu,
            mac: mac.map(|mac| self.mac(mac)),
            is_noarp,
            is_promiscuous,
            master,
            port,
            sysctls,
            has_program,
            filters: filters.into_iter().map(|filter| tc_filter(filter, constants)).collect(),
            qdisc,
        }
    }

    fn device(&self, device: Device) -> Device {
        let end = |end: Option<IpAddr>| end.map(|it| self.address(it));
        match device {
            Device::Vxlan(VxlanDevice { vni, port, local, underlay, learns, ttl }) => {
                Device::Vxlan(VxlanDevice { vni, port, local: end(local), underlay, learns, ttl })
            }
            Device::Ipip { local, remote } => {
                Device::Ipip { local: end(local), remote: end(remote) }
            }
            Device::Loopback
            | Device::Uplink
            | Device::Veth(DeviceRef { netns: _, index: _ })
            | Device::Bridge { calls_iptables: _, calls_ip6tables: _ }
            | Device::Macvlan { parent: _, is_bridge_mode: _ }
            | Device::Dummy
            | Device::Opaque => device,
        }
    }

    fn fdb_row(&self, FdbRow { link, mac, target }: FdbRow) -> FdbRow {
        let target = match target {
            FdbTarget::Remote { address, port, vni } => {
                FdbTarget::Remote { address: self.address(address), port, vni }
            }
            FdbTarget::Port { is_sticky: _ } | FdbTarget::Local => target,
        };
        FdbRow { link, mac: self.mac(mac), target }
    }

    fn xfrm_policy(&self, policy: XfrmPolicy) -> XfrmPolicy {
        XfrmPolicy {
            direction: policy.direction,
            is_default: policy.is_default,
            priority: policy.priority,
            from: self.network(policy.from),
            to: self.network(policy.to),
            proto: policy.proto,
            sport: policy.sport,
            dport: policy.dport,
            mark: policy.mark,
            has_interface: policy.has_interface,
            blocks: policy.blocks,
            template: policy.template.map(|it| self.ipsec_template(it)),
            has_state: policy.has_state,
        }
    }
}

fn each<T>(part: Part<Vec<T>>, replace: impl Fn(T) -> T) -> Part<Vec<T>> {
    part.map(|all| all.into_iter().map(replace).collect())
}

fn tc_filter(filter: TcFilter, constants: &Constants<'_>) -> TcFilter {
    let TcFilter { is_ingress, priority, ether_type, classifier, action } = filter;
    let (TcAction::Pass
    | TcAction::Drop
    | TcAction::Redirect { to: _, is_ingress: _ }
    | TcAction::Unknown) = action;
    let classifier = match classifier {
        Classifier::U32(keys) => {
            u32_keys(&keys, ether_type, constants).map_or(Classifier::Other, Classifier::U32)
        }
        Classifier::Matchall | Classifier::Other => classifier,
    };
    TcFilter { is_ingress, priority, ether_type, classifier, action }
}

/// An IPv6 or MAC address takes several keys, so they are laid into one frame, and read back from it.
fn u32_keys(keys: &[U32Key], ether_type: u16, constants: &Constants<'_>) -> Option<Vec<U32Key>> {
    let place = |offset: i32| {
        let at = U32_BEFORE.checked_add_signed(offset.try_into().ok()?)?;
        (at + 4 <= U32_BEFORE + U32_AFTER).then_some(at..at + 4)
    };
    let (mut frame, mut tested) = ([0; U32_BEFORE + U32_AFTER], [0; U32_BEFORE + U32_AFTER]);
    for &U32Key { offset, value, mask } in keys {
        for (at, (value, mask)) in place(offset)?.zip(value.into_iter().zip(mask)) {
            if (frame[at] ^ value) & tested[at] & mask != 0 {
                return None;
            }
            frame[at] |= value & mask;
            tested[at] |= mask;
        }
    }
    let mut layout = vec![(2, Datatype::Unknown)];
    layout.extend(ruleset_layout::ETHERNET);
    layout.extend(ruleset_layout::network(Some(ether_type)));
    if matches!(ether_type, ruleset_layout::ETH_P_IP | ruleset_layout::ETH_P_IPV6) {
        layout.extend(ruleset_layout::transport(None));
    }
    constants.replace(&layout, 0, &mut frame, &tested)?;
    let key = |&U32Key { offset, value: _, mask }| {
        let bytes = &frame[place(offset)?];
        Some(U32Key { offset, value: std::array::from_fn(|at| bytes[at] & mask[at]), mask })
    };
    keys.iter().map(key).collect()
}

#[cfg(test)]
mod tests {
    use ipnet::IpNet;
    use tracer_model::ruleset::Word;

    use super::*;
    use crate::anonymize::keyed;

    #[test]
    fn a_namespaces_path_keeps_its_shape() {
        let it = keyed(1);
        for path in ["/proc/4711/ns/net", "/proc/4711/task/4712/ns/net"] {
            assert_eq!(it.netns_path(path), path);
        }
        for name in ["cni-acme", "docker", "4711"] {
            let wanted = format!("/run/netns/{}", it.scramble(name));
            assert_eq!(it.netns_path(&format!("/run/netns/{name}")), wanted);
        }
        assert!(!it.netns_path("/srv/acme/ns/net").contains("acme"));
    }

    /// As `tc` writes `match ip dst` and `match ip6 dst`.
    fn keys_for(first: i32, net: IpNet) -> Vec<U32Key> {
        let (value, mask) = (Word::ip(net.addr()), Word::ip(net.netmask()));
        let words = value.bytes().as_chunks().0.iter().zip(mask.bytes().as_chunks().0);
        let keys = words.zip((first..).step_by(4));
        let keys = keys.map(|((&value, &mask), offset)| U32Key { offset, value, mask });
        keys.filter(|key| key.mask != [0; 4]).collect()
    }

    #[test]
    fn u32_keys_select_the_replaced_network() {
        let it = keyed(1);
        let constants = Constants::new(&it, []);
        for (ether_type, offset, ports, net) in
            [(0x800, 16, 20, "10.20.30.0/23"), (0x86dd, 24, 40, "fd00:1:2:3:400::/72")]
        {
            let net = net.parse().unwrap();
            let port = U32Key { offset: ports, value: [0, 0, 0, 80], mask: [0, 0, 255, 255] };
            let keys = |net| [keys_for(offset, net), vec![port]].concat();
            assert_eq!(u32_keys(&keys(net), ether_type, &constants), Some(keys(it.network(net))));
        }
    }

    #[test]
    fn u32_keys_that_could_be_anything_are_dropped() {
        let it = keyed(1);
        let constants = Constants::new(&it, []);
        let key = |offset, mask| [U32Key { offset, value: [10, 20, 30, 40], mask }];
        for (ether_type, offset, mask) in [
            (3, 16, [255; 4]),
            (0x800, 16, [0, 0, 255, 255]),
            (0x800, 28, [255; 4]),
            (0x86dd, 12, [255; 4]),
            (0x800, -8, [255; 4]),
            (0x800, i32::MAX, [255; 4]),
            (0x800, i32::MIN, [255; 4]),
        ] {
            assert_eq!(u32_keys(&key(offset, mask), ether_type, &constants), None, "{offset}");
        }
        let every_packet = U32Key { offset: 0, value: [0; 4], mask: [0; 4] };
        assert_eq!(u32_keys(&[every_packet], 3, &constants), Some(vec![every_packet]));
    }
}
