//! Finds the macvlan and ipvlan interfaces whose parent is in the node's namespace.
//!
//! A CNI plugin creates such an interface directly in the pod's namespace, so no rtnetlink notification reaches the
//! node's. Instead the machine's namespaces are polled, and each is entered to dump its interfaces.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage},
};
use tracer_model::{
    net::IfIndex,
    record::{Fact, Link, LinkKind, StackedDriver, StackedLink},
};

use crate::{
    links::messages,
    netlink::{Netlink, attribute},
    netns,
    probe::Modules,
    throttle::Throttle,
};

/// A namespace that is younger than this may still be being set up, and is read at every scan. An older one is read
/// this often.
const SETTLING: Duration = Duration::from_secs(15);
/// The kernel's ifindexes are positive `int`s, so synthetic ones from here up cannot clash with them.
const FIRST_INDEX: u32 = 1 << 31;

struct ScannedNetns {
    /// `None` for one that was there at the first scan.
    appeared: Option<Instant>,
    last_read: Instant,
    links: Vec<Link>,
}

#[derive(Default)]
pub(crate) struct StackedScanner {
    modules: Modules,
    scans: Throttle<900, 100>,
    /// By the inodes of their namespaces.
    pods: BTreeMap<u32, ScannedNetns>,
    has_scanned: bool,
    indexes_given: u32,
}

impl StackedScanner {
    pub(crate) fn new(modules: Modules) -> Self {
        Self { modules, ..Self::default() }
    }

    pub(crate) fn links(&self) -> Vec<Link> {
        self.pods.values().flat_map(|pod| pod.links.iter().cloned()).collect()
    }

    /// Scans, as often as the throttle allows, and returns what has changed.
    pub(crate) fn changes(&mut self) -> Vec<Fact> {
        let Some(start) = self.scans.begin() else { return Vec::new() };
        let before = self.links();
        self.scan();
        self.scans.end(start);
        let after = self.links();
        let gone = before.iter().filter(|old| after.iter().all(|new| new.index != old.index));
        let new = after.iter().filter(|new| !before.contains(new)).cloned();
        gone.map(|link| Fact::LinkGone(link.index)).chain(new.map(Fact::Link)).collect()
    }

    fn scan(&mut self) {
        let is_first = !std::mem::replace(&mut self.has_scanned, true);
        if !self.modules.has("macvlan") && !self.modules.has("ipvlan") {
            return;
        }
        let inode = |path: &Path| Some(fs::metadata(path).ok()?.ino() as u32);
        // Neither the node nor the machine that it runs on is a pod.
        let not_pods = [netns::OWN, "/proc/1/ns/net"].map(|path| inode(path.as_ref()));
        let mut present = BTreeMap::new();
        for path in netns::paths() {
            if let Some(inode) = inode(&path).filter(|it| !not_pods.contains(&Some(*it))) {
                present.entry(inode).or_insert(path);
            }
        }
        self.pods.retain(|inode, _| present.contains_key(inode));
        for (inode, path) in present {
            let now = Instant::now();
            let known = self.pods.get(&inode);
            let appeared = known.map_or(Some(now).filter(|_| !is_first), |pod| pod.appeared);
            let is_new = matches!(appeared, Some(then) if then.elapsed() < SETTLING);
            if !is_new && matches!(known, Some(pod) if pod.last_read.elapsed() < SETTLING) {
                continue;
            }
            // A namespace that cannot be entered, or has just gone, has no interface that can be traced.
            let links = read_netns(&path, inode).unwrap_or_default();
            let links = links
                .into_iter()
                .filter_map(|link| self.with_synthetic_index(link, inode))
                .collect();
            self.pods.insert(inode, ScannedNetns { appeared, last_read: now, links });
        }
    }

    /// An interface keeps its synthetic index from scan to scan.
    fn with_synthetic_index(&mut self, link: Link, inode: u32) -> Option<Link> {
        let is_same = |known: &&Link| matches!(&known.kind, LinkKind::Stacked(it) if it.own_index == link.index);
        let index = match self.pods.get(&inode).and_then(|pod| pod.links.iter().find(is_same)) {
            Some(known) => known.index,
            None => {
                self.indexes_given += 1;
                IfIndex::new(FIRST_INDEX | self.indexes_given)?
            }
        };
        Some(Link { index, ..link })
    }
}

/// The stacked interfaces of a namespace, still with that namespace's ifindexes.
fn read_netns(namespace: &Path, inode: u32) -> Result<Vec<Link>> {
    let node = File::open(netns::OWN)?;
    netns::run_inside(&File::open(namespace)?, || {
        let mut netlink = Netlink::open()?;
        let all = netlink.dump(Message::GetLink(Default::default()))?;
        // The kernel assigns an id to the parent's namespace when it dumps such an interface, so the dump comes first.
        let Some(node) = netns::id_of(&mut netlink, &node) else { return Ok(Vec::new()) };
        let mut links: Vec<_> =
            all.iter().filter_map(|reply| stacked(reply, node, inode)).collect();
        if links.is_empty() {
            return Ok(links);
        }
        for reply in netlink.dump(Message::GetAddress(Default::default()))? {
            if let Message::NewAddress(message) = reply
                && let Some(own) = messages::address(&message)
                && let Some(link) = links.iter_mut().find(|link| link.index == own.link)
                && let LinkKind::Stacked(stacked) = &mut link.kind
            {
                stacked.addresses.push(own.net.addr());
            }
        }
        Ok(links)
    })
}

/// `node` is the pod's netns id for the node's namespace.
fn stacked(reply: &Message, node: i32, namespace: u32) -> Option<Link> {
    let Message::NewLink(message @ LinkMessage { attributes, .. }) = reply else { return None };
    let info = attribute!(attributes, LinkAttribute::LinkInfo(info) => info)?;
    let driver = match attribute!(info, LinkInfo::Kind(kind) => kind)? {
        InfoKind::MacVlan => StackedDriver::Macvlan,
        InfoKind::IpVlan => StackedDriver::Ipvlan,
        _ => return None,
    };
    attribute!(attributes, LinkAttribute::LinkNetNsId(id) => *id).filter(|id| *id == node)?;
    let parent = attribute!(attributes, LinkAttribute::Link(parent) => IfIndex::new(*parent))??;
    let link = messages::link(message)?;
    let stacked =
        StackedLink { driver, parent, namespace, own_index: link.index, addresses: Vec::new() };
    Some(Link {
        name: format!("{}@{driver}", link.name),
        kind: LinkKind::Stacked(Box::new(stacked)),
        master: None,
        ..link
    })
}
