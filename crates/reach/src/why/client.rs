//! Finds FROM on the known nodes.
//!
//! A fault can take a client's address away, or give it to another interface too. So an address stands for whoever ought
//! to have it, going by the routes and subnets around it.

use std::net::IpAddr;

use tracer_datapath::{DeviceId, NetnsId};
use tracer_model::{
    cluster::{Directory, ObjectName, Pod, Query, Target},
    facts::RouteQuery,
    snapshot::{Device, InterfaceAddress},
};

use super::{
    error::QuestionError,
    question::{End, Question},
};
use crate::nodes::KnownNodes;

#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    pub place: ClientPlace,
    /// The one that was given comes first.
    pub addresses: Vec<IpAddr>,
    /// A pod with `hostNetwork` has one, and calls from its node.
    pub name: Option<ObjectName>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClientPlace {
    /// A node's own namespace, or one of its pods'.
    Inside(NetnsId),
    /// A machine outside the cluster.
    Outside,
}

impl Client {
    /// For each family that it has, whether that is IPv6.
    pub fn families(&self) -> Vec<bool> {
        let mut all: Vec<_> = self.addresses.iter().take(1).map(IpAddr::is_ipv6).collect();
        all.extend(self.addresses.iter().map(IpAddr::is_ipv6).find(|it| !all.contains(it)));
        // A pod that has lost its address can still be asked about.
        if all.is_empty() { vec![false, true] } else { all }
    }
}

impl Question {
    /// The node that the client is on, going by the API server alone. A machine outside has none.
    pub fn client_node(&self, directory: &Directory) -> Result<Option<String>, QuestionError> {
        Ok(match &self.from {
            _ if directory.node(&self.from_word).is_some() => Some(self.from_word.clone()),
            End::Node(name @ Some(_), _) => name.clone(),
            End::Target(Target::Address(address, _)) => node_at(directory, *address).cloned(),
            End::Target(name) => {
                pods_of(directory, name)?.into_iter().find_map(|pod| pod.node.clone())
            }
            _ => return Err(QuestionError::WhichNode { known: "several nodes".to_owned() }),
        })
    }
}

/// The pods that a name stands for, the ready ones first. A pod goes before a service of its name.
pub(super) fn pods_of<'a>(
    directory: &'a Directory,
    name: &Target,
) -> Result<Vec<&'a Pod>, QuestionError> {
    let as_pod =
        |query: &Query| directory.qualify(&Target::Pod(Query { port: None, ..query.clone() }));
    let qualified = match name {
        Target::Either(query) if let Ok(pod) = as_pod(query) => pod,
        other => directory.qualify(other)?,
    };
    let mut pods: Vec<_> = match &qualified {
        Target::Pod(query) => Vec::from_iter(query.object_name().and_then(|it| directory.pod(&it))),
        Target::Group(group) => directory.pods().filter(|pod| group.has(pod)).collect(),
        _ => return Err(QuestionError::ServiceAsClient(qualified.to_string())),
    };
    pods.sort_by_key(|pod| (pod.ready == Some(false), &pod.name));
    Ok(pods)
}

/// The node that has the address, or has the pod or the range with it.
fn node_at(directory: &Directory, address: IpAddr) -> Option<&String> {
    let by_range =
        || directory.nodes().find(|node| node.pod_cidrs.iter().any(|it| it.contains(&address)));
    let of_pod = directory.pod_at(address).and_then(|pod| pod.node.as_ref());
    of_pod.or_else(|| Some(&directory.node_at(address).or_else(by_range)?.name))
}

impl KnownNodes {
    pub fn client(&self, question: &Question) -> Result<Client, QuestionError> {
        let by_name =
            self.all.iter().position(|it| it.name.eq_ignore_ascii_case(&question.from_word));
        let target = match (&question.from, by_name) {
            (_, Some(node)) => return Ok(self.inside(NetnsId::of_node(node), None)),
            (End::Target(target), _) => target,
            (End::Node(Some(name), _), _) => return self.named_node(name, question),
            _ if self.all.len() == 1 => return Ok(self.inside(NetnsId::of_node(0), None)),
            _ => return Err(QuestionError::WhichNode { known: self.known() }),
        };
        let directory = self.directory();
        let pods = match target {
            Target::Address(address, _) => return self.at_address(*address, question),
            _ if directory.node(&question.from_word).is_some() => {
                return self.named_node(&question.from_word, question);
            }
            name => pods_of(directory, name)?,
        };
        if let Some((pod, ns)) = pods.iter().find_map(|pod| Some((pod, self.netns_of(pod)?))) {
            return Ok(Client { name: Some(pod.name.clone()), ..self.inside(ns, None) });
        }
        let is_unknown = |node: &&String| self.all.iter().all(|it| it.name != **node);
        match pods.iter().find_map(|pod| pod.node.as_ref().filter(is_unknown)) {
            Some(node) => Err(self.other_node(Some(node), question)),
            None => {
                Err(QuestionError::NoSuchPod { client: target.to_string(), known: self.known() })
            }
        }
    }

    /// The known nodes' names, for a message.
    pub(super) fn known(&self) -> String {
        Vec::from_iter(self.all.iter().map(|it| &*it.name)).join(" or ")
    }

    fn other_node(&self, node: Option<&String>, question: &Question) -> QuestionError {
        let (client, known) = (question.from.to_string(), self.known());
        QuestionError::OtherNode {
            client,
            node: node.cloned(),
            known,
            question: question.to_string(),
        }
    }

    fn inside(&self, ns: NetnsId, given: Option<IpAddr>) -> Client {
        let mut addresses = self.addresses_in(ns);
        if let Some(given) = given {
            addresses.retain(|it| *it != given);
            addresses.insert(0, given);
        }
        Client {
            place: ClientPlace::Inside(ns),
            addresses,
            name: self.place(ns).pod.and_then(|it| it.name),
        }
    }

    /// A kubelet can register a node by another name than its host name, so its addresses count too.
    pub(super) fn position_of(&self, name: &str) -> Option<usize> {
        let addresses = self.directory().node(name).map_or(&[][..], |it| &it.addresses);
        let by_address =
            || self.all.iter().position(|node| addresses.iter().any(|it| node.facts.is_local(*it)));
        self.all.iter().position(|it| it.name.eq_ignore_ascii_case(name)).or_else(by_address)
    }

    fn named_node(&self, name: &String, question: &Question) -> Result<Client, QuestionError> {
        match self.position_of(name) {
            Some(node) => Ok(self.inside(NetnsId::of_node(node), None)),
            None => Err(self.other_node(Some(name), question)),
        }
    }

    fn netns_of(&self, pod: &Pod) -> Option<NetnsId> {
        if pod.host_network {
            return self.position_of(pod.node.as_ref()?).map(NetnsId::of_node);
        }
        let by_interface = self.world.roots().find_map(|root| {
            let link = self.facts(root.node).cluster.pod(&pod.name)?.host_interface.as_ref()?;
            let (outer, _) = self.world.devices(root).find(|(_, it)| it.name == *link)?;
            Some(self.world.peer(outer)?.ns)
        });
        by_interface.or_else(|| {
            pod.addresses.iter().find_map(|it| self.owner_of(*it)).filter(|ns| !ns.is_node())
        })
    }

    fn at_address(&self, address: IpAddr, question: &Question) -> Result<Client, QuestionError> {
        if let Some(ns) = self.owner_of(address) {
            return Ok(self.inside(ns, Some(address)));
        }
        let directory = self.directory();
        if let Some(node) = directory.node_at(address) {
            return self.named_node(&node.name, question);
        }
        let node = node_at(directory, address);
        let is_on_own_bridge =
            self.world.roots().any(|root| self.pods_bridge_for(root, address).is_some());
        let is_pod = self.all.iter().any(|it| it.facts.pod_networks(address).contains(address));
        if is_on_own_bridge || node.is_some_and(|it| self.position_of(it).is_some()) {
            return Err(QuestionError::NoSuchPod {
                client: address.to_string(),
                known: self.known(),
            });
        }
        if is_pod || node.is_some() {
            return Err(self.other_node(node, question));
        }
        Ok(Client { place: ClientPlace::Outside, addresses: vec![address], name: None })
    }

    /// The namespace that has the address, or that has lost it.
    pub(super) fn owner_of(&self, address: IpAddr) -> Option<NetnsId> {
        let world = &self.world;
        let routed_to = |root: NetnsId| {
            let link = self
                .facts(root.node)
                .main_route(address)
                .filter(|it| it.to == address.into())?
                .link?;
            world.peer(root.device(link))
        };
        let routed = world.roots().find_map(routed_to);
        let is_lone = |own: &InterfaceAddress| own.net.prefix_len() == own.net.max_prefix_len();
        let is_first = |at: DeviceId| {
            self.addresses_on(at).find(|it| it.is_ipv6() == address.is_ipv6()) == Some(address)
        };
        let rank = |(at, own): &(DeviceId, &InterfaceAddress)| {
            (Some(*at) != routed, is_lone(own), !is_first(*at), at.ns.is_node())
        };
        let holder = world.holders(address).min_by_key(rank).map(|(at, _)| at);
        let is_bare =
            |at: &DeviceId| self.addresses_on(*at).all(|it| it.is_ipv6() != address.is_ipv6());
        let bare_on_bridge = |root| {
            let mut pods = world
                .ports(self.pods_bridge_for(root, address)?)
                .filter_map(|(port, _)| world.peer(port));
            pods.find(|pod| !pod.ns.is_node() && is_bare(pod))
        };
        holder.or(routed).or_else(|| world.roots().find_map(bare_on_bridge)).map(|at| at.ns)
    }

    /// The bridge of pods whose subnet has the address.
    fn pods_bridge_for(&self, root: NetnsId, address: IpAddr) -> Option<DeviceId> {
        let subnets = self.world[root].addresses.iter().filter(|own| own.net.contains(&address));
        subnets.map(|own| root.device(own.link)).find(|&at| {
            let is_bridge = self
                .world
                .interface(at)
                .is_some_and(|it| matches!(it.device, Device::Bridge { .. }));
            is_bridge && self.uplink_behind(at).is_none()
        })
    }

    /// A node that has no route to an address, since its uplinks have lost their own. That one may have been it.
    pub(super) fn node_without_address(&self, address: IpAddr) -> Option<NetnsId> {
        self.world.roots().find(|&root| {
            let mut uplinks = self
                .world
                .devices(root)
                .filter(|(at, _)| self.uplink_behind(*at).is_some())
                .peekable();
            let has_uplink = uplinks.peek().is_some();
            let is_bare = uplinks
                .all(|(at, _)| self.addresses_on(at).all(|it| it.is_ipv6() != address.is_ipv6()));
            has_uplink
                && is_bare
                && self.facts(root.node).route(RouteQuery::to(address)).link().is_none()
        })
    }
}
