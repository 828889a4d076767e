//! Finds the node's pods, decides which of them some packets involve, and has each namespace read.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    net::IpAddr,
    sync::Arc,
};

use anyhow::Result;
use ipnet::IpNet;
use tracer_model::{
    facts::{Facts, RouteQuery},
    net::{IfIndex, Tuple, is_link_local},
    record::{Link, LinkKind, RouteTable},
    ruleset::{PacketScope, RulesetExcerpt},
    snapshot::{Device, FdbTarget, Netns, Part, Snapshot},
};
use tracer_netfilter::Ruleset;

use super::{
    interfaces::{self, Peer},
    netns::{read_details, read_outline},
    triggers::Suspect,
};
use crate::{
    ipvs::{virtual_services, virtual_services_in},
    netfilter::LiveRuleset,
    probe::Modules,
    sockets::{NetnsResolver, OpenNetns},
};

/// A node with no more pods than this has all of them read in detail. On a larger one, that many are read beside those
/// that are involved, to show what a pod there normally has.
const ALL_PODS: usize = 8;
const SAMPLE_PODS: usize = 2;
const MAX_DETAILED: usize = 24;
/// A longer table keeps only the routes and entries that the packets can meet.
const WHOLE_TABLE: usize = 256;

#[derive(Clone, Default)]
pub(super) struct KernelFeatures {
    pub modules: Modules,
    pub has_sock_diag: bool,
}

/// All that the reading thread needs from the collectors.
pub(super) struct SnapshotRequest {
    calls: Vec<Tuple>,
    /// `None` for a whole snapshot.
    scope: Option<PacketScope>,
    /// The node's interfaces that the packets crossed.
    links: BTreeSet<IfIndex>,
    pod_links: Vec<Link>,
    with_programs: BTreeSet<IfIndex>,
    rules: Part<Arc<RulesetExcerpt>>,
    features: KernelFeatures,
}

struct Pod {
    open: OpenNetns,
    netns: Netns,
    peers: Vec<Peer>,
    /// The node's interfaces that lead to it.
    links: Vec<IfIndex>,
}

impl SnapshotRequest {
    pub(super) fn new(
        suspects: &[Suspect],
        ruleset: Option<&Ruleset>,
        facts: &Facts,
        features: KernelFeatures,
    ) -> Self {
        let mut calls: Vec<_> = suspects
            .iter()
            .flat_map(|it| it.others.into_iter().flatten().chain([it.tuple]))
            .collect();
        calls.dedup();
        let mut scope = PacketScope::default();
        calls.iter().for_each(|&tuple| scope.add(tuple));
        add_own_ends(&mut scope, facts);
        let mut links: BTreeSet<_> = suspects.iter().flat_map(|it| it.links).flatten().collect();
        links.extend(unrouted_pods(facts));
        let mut excerpt = |ruleset: &Ruleset| {
            // The first pass finds the backends. The second keeps the rules for their pods and their tunnels.
            let mut excerpt = RulesetExcerpt::default();
            for _ in 0..2 {
                for address in scope.addresses.clone() {
                    let lookup = facts.route(RouteQuery::to(address));
                    links.extend(lookup.link());
                    scope.addresses.extend(
                        lookup
                            .link()
                            .and_then(|link| facts.remote_for(link, lookup.next_hop(address))),
                    );
                }
                // A cure may bring a packet to a route that it does not get to now.
                let routes = facts.routes().filter(|it| has_address_in(&scope, it.to));
                links.extend(routes.filter_map(|it| it.link));
                let others = facts
                    .pod_links()
                    .iter()
                    .filter(|link| !links.contains(link) && facts.bridge_of(**link).is_none());
                excerpt = ruleset.excerpt(
                    &mut scope,
                    &others.map(|&link| facts.link_name(link).into_owned()).collect(),
                );
                if excerpt.scope.is_none() {
                    break;
                }
            }
            Arc::new(excerpt)
        };
        let rules = ruleset.map(&mut excerpt).ok_or(()).into();
        Self { calls, scope: Some(scope), links, ..Self::whole(rules, facts, features) }
    }

    pub(super) fn whole(
        rules: Part<Arc<RulesetExcerpt>>,
        facts: &Facts,
        features: KernelFeatures,
    ) -> Self {
        let all = facts.links();
        let with_programs =
            all.iter().map(|it| it.index).filter(|&it| !facts.programs(it).is_empty()).collect();
        let pod_links =
            all.into_iter().filter(|link| facts.is_pod_link(link.index)).cloned().collect();
        let (calls, scope, links) = Default::default();
        Self { calls, scope, links, pod_links, with_programs, rules, features }
    }

    pub(super) fn read(mut self, resolver: &mut NetnsResolver) -> Result<Snapshot> {
        let (mut node, node_peers) = read_outline(None)?;
        let ipvs = self.scope.as_ref().map_or_else(virtual_services, virtual_services_in);
        if let Some(scope) = &mut self.scope {
            let servers = ipvs.iter().flat_map(|service| &service.servers);
            scope.addresses.extend(servers.map(|server| server.address.address));
        }
        (node.ipvs, node.netfilter) = (Part::Read(ipvs), self.rules.clone());
        let (mut pods, switches) = self.find_pods(resolver)?;
        self.read_involved(&mut pods);

        let pod_behind = |link| pods.iter().position(|pod| pod.links.contains(&link));
        let is_outlined = |link| pod_behind(link).is_some_and(|at| !pods[at].netns.is_detailed());
        let links: Vec<_> =
            node.interfaces.iter().map(|it| it.index).filter(|&it| !is_outlined(it)).collect();
        read_details(&mut node, &links, &self.features);
        // Of the programs on the node, the collectors know which are viptrace's own.
        for interface in &mut node.interfaces {
            interface.has_program = self.with_programs.contains(&interface.index);
        }
        interfaces::connect(&mut node, 0, &node_peers, |peer| match pod_behind(peer.link) {
            Some(at) => Ok(at + 1),
            None if self.pod_links.iter().any(|it| it.index == peer.link)
                && !switches.contains(&peer.link) =>
            {
                Err(Device::Opaque)
            }
            None => Err(Device::Uplink),
        });
        self.shorten(&mut node);

        let mut namespaces = vec![Arc::new(node)];
        for Pod { mut netns, peers, .. } in pods {
            interfaces::connect(&mut netns, namespaces.len(), &peers, |peer| {
                if peer.is_on_node { Ok(0) } else { Err(Device::Opaque) }
            });
            namespaces.push(Arc::new(netns));
        }
        Ok(Snapshot { calls: self.calls, is_whole: self.scope.is_none(), namespaces })
    }

    /// The pods, and the interfaces that look like a pod's and lead to a switch, as a kind node's `eth0` does.
    fn find_pods(&self, resolver: &mut NetnsResolver) -> Result<(Vec<Pod>, Vec<IfIndex>)> {
        let node = File::open(crate::netns::OWN)?;
        let (mut pods, mut by_inode, mut switches) =
            (Vec::<Pod>::new(), BTreeMap::<u64, usize>::new(), Vec::new());
        // A pod that has just gone, or that cannot be entered, leaves an interface that leads nobody knows where.
        for (link, mut open) in resolver.open_all(&self.pod_links)? {
            if let Some(&at) = by_inode.get(&open.inode) {
                pods[at].links.push(link);
                continue;
            }
            let Ok((mut netns, peers)) = open.run(|| read_outline(Some(&node))) else { continue };
            let master = |link: IfIndex| netns.interface(link)?.master;
            let own_master = open.own_link.and_then(master);
            if own_master.is_some()
                && peers
                    .iter()
                    .any(|it| !it.is_on_node && it.nsid.is_some() && master(it.link) == own_master)
            {
                switches.push(link);
                continue;
            }
            netns.path = open.path.take().and_then(|path| path.into_os_string().into_string().ok());
            by_inode.insert(open.inode, pods.len());
            pods.push(Pod { open, netns, peers, links: vec![link] });
        }
        Ok((pods, switches))
    }

    fn read_involved(&self, pods: &mut [Pod]) {
        let Some(scope) = &self.scope else {
            return pods.iter_mut().for_each(|pod| self.read_pod(pod));
        };
        let is_involved = |pod: &Pod| {
            let mut own = pod
                .netns
                .addresses
                .iter()
                .map(|own| own.net.addr())
                .filter(|own| !own.is_loopback());
            pod.links.iter().any(|link| self.links.contains(link))
                || own.any(|own| scope.addresses.contains(&own))
        };
        let others = if pods.len() <= ALL_PODS { ALL_PODS } else { SAMPLE_PODS };
        let (involved, rest): (Vec<_>, Vec<_>) = pods.iter_mut().partition(|pod| is_involved(pod));
        let chosen = involved.into_iter().take(MAX_DETAILED).chain(rest.into_iter().take(others));
        chosen.for_each(|pod| self.read_pod(pod));
    }

    fn read_pod(&self, Pod { open, netns, .. }: &mut Pod) {
        let mut scope = self.scope.clone();
        if let Some(scope) = &mut scope {
            scope.addresses.extend(netns.addresses.iter().map(|own| own.net.addr()));
        }
        let read = open.run(|| {
            let links: Vec<_> = netns.interfaces.iter().map(|it| it.index).collect();
            read_details(netns, &links, &self.features);
            netns.ipvs =
                Part::Read(scope.as_ref().map_or_else(virtual_services, virtual_services_in));
            let rules = LiveRuleset::read().map(|all| match &mut scope {
                Some(scope) => all.excerpt(scope, &BTreeSet::new()),
                None => Ruleset::from(all).into_whole(),
            });
            netns.netfilter = rules.map(Arc::new).into();
            Ok(())
        });
        read.unwrap_or_else(|error| log::warn!("cannot read a pod for a snapshot: {error:#}"));
        self.shorten(netns);
    }

    /// A node has a route, a neighbour and an FDB entry for each other node, and in IPVS mode an address for each service.
    fn shorten(&self, netns: &mut Netns) {
        let Some(scope) = &self.scope else { return };
        let is_wanted = |net| has_address_in(scope, net);
        let is_dummy = |link| matches!(netns.interfaces.binary_search_by_key(&link, |it| it.index), Ok(at) if netns.interfaces[at].device == Device::Dummy);
        if netns.addresses.len() > WHOLE_TABLE {
            netns.addresses.retain(|own| is_wanted(own.net) || !is_dummy(own.link));
        }
        let Some(routes) = netns.routes.get_mut() else { return };
        if routes.len() > WHOLE_TABLE {
            let is_own = |table, to: IpNet| {
                table == RouteTable::LOCAL
                    && netns
                        .addresses
                        .iter()
                        .any(|own| own.net.addr() == to.addr() && !is_link_local(to.addr()))
            };
            routes.retain(|route| {
                route.to.prefix_len() == 0 || is_wanted(route.to) || is_own(route.table, route.to)
            });
        }
        let gateways: BTreeSet<IpAddr> =
            routes.iter().flat_map(|route| route.hops()).filter_map(|hop| hop.gateway).collect();
        if let Some(neighbours) = netns.neighbours.get_mut().filter(|all| all.len() > WHOLE_TABLE) {
            // A tunnel's entry for a network whose route is lost has an address in that network.
            let is_near = |address| {
                IpNet::new(address, 24).is_ok_and(|net| address.is_ipv4() && is_wanted(net.trunc()))
            };
            neighbours.retain(|it| {
                gateways.contains(&it.address)
                    || is_wanted(it.address.into())
                    || (it.is_permanent && is_near(it.address))
            });
        }
        let macs: BTreeSet<_> =
            netns.neighbours.known().iter().filter_map(|it| it.state.mac()).collect();
        if let Some(fdb) = netns.fdb.get_mut().filter(|all| all.len() > WHOLE_TABLE) {
            fdb.retain(|row| {
                !matches!(row.target, FdbTarget::Remote { .. })
                    || row.mac == Default::default()
                    || macs.contains(&row.mac)
            });
        }
    }
}

fn has_address_in(scope: &PacketScope, net: IpNet) -> bool {
    scope.addresses.range(net.network()..).next().is_some_and(|first| net.contains(first))
}

/// The interfaces of pods that no route and no bridge leads to, one of which may be the call's. If there are many, that
/// is how the CNI works.
fn unrouted_pods(facts: &Facts) -> Vec<IfIndex> {
    let routed: BTreeSet<_> =
        facts.routes().filter(|it| !is_link_local(it.to.addr())).filter_map(|it| it.link).collect();
    let is_unrouted = |link: &IfIndex| !routed.contains(link) && facts.bridge_of(*link).is_none();
    let unrouted: Vec<_> = facts.pod_links().iter().copied().filter(is_unrouted).collect();
    if unrouted.len() <= ALL_PODS { unrouted } else { Vec::new() }
}

/// The addresses that SNAT and tunnels may give a packet, and the tunnels' ports.
fn add_own_ends(scope: &mut PacketScope, facts: &Facts) {
    let is_own_end = |link| {
        !facts.is_pod_link(link) && !facts.link_is(Some(link), |kind| *kind == LinkKind::Dummy)
    };
    scope
        .addresses
        .extend(facts.addresses().filter(|own| is_own_end(own.link)).map(|own| own.net.addr()));
    for link in facts.links() {
        if let LinkKind::Vxlan { port, .. } = link.kind {
            scope.ports.insert(port);
        }
    }
}
