//! A namespace's interfaces, addresses, routes, ip rules and neighbours: one rtnetlink dump of each, and then the
//! multicast notifications.
//!
//! Notifications have a socket of their own, which joins the groups before the first dump, so no change falls between
//! the two. If that socket's queue overflows (`ENOBUFS`), everything is dumped again and compared with what is known.

use std::{io, os::fd::AsRawFd, time::Duration};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    link::{LinkAttribute, LinkExtentMask, LinkMessage},
    neighbour::NeighbourMessage,
};
use rustc_hash::FxHashSet;
use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{Fact, Neighbour, NeighbourState},
};

use super::{messages, routes};
use crate::netlink::{Netlink, attribute};

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_TC,
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
];
/// A node that holds the internet's routes has a million. Only this many are kept.
const MAX_ROUTES: usize = 50_000;
/// A dump that comes with `NLM_F_DUMP_INTR` is requested up to this many times.
const DUMP_ATTEMPTS: u32 = 5;
const QUEUE_BYTES: usize = 4 << 20;

pub(crate) struct RtnetlinkMonitor {
    requests: Netlink,
    notifications: Netlink,
    /// What has been reported so far.
    pub facts: Facts,
    /// A qdisc or a filter has changed since this was last cleared.
    pub has_tc_changed: bool,
}

fn fact(message: &Message) -> Option<Fact> {
    // A bridge also reports its ports, in `AF_BRIDGE` messages that lack most attributes.
    let is_full = |link: &LinkMessage| link.header.interface_family == AddressFamily::Unspec;
    match message {
        Message::NewLink(link) if is_full(link) => messages::link(link).map(Fact::Link),
        Message::DelLink(link) if is_full(link) => {
            messages::link(link).map(|link| Fact::LinkGone(link.index))
        }
        Message::NewAddress(address) => messages::address(address).map(Fact::Address),
        Message::DelAddress(address) => messages::address(address).map(Fact::AddressGone),
        Message::NewRoute(route) => routes::route(route).map(Fact::Route),
        Message::DelRoute(route) => routes::route(route).map(Fact::RouteGone),
        Message::NewNeighbour(neighbour) => messages::neighbour(neighbour, false),
        Message::DelNeighbour(neighbour) => messages::neighbour(neighbour, true),
        _ => None,
    }
}

impl RtnetlinkMonitor {
    pub(crate) fn open() -> io::Result<Self> {
        let notifications = Netlink::open()?;
        GROUPS.into_iter().try_for_each(|group| notifications.socket().add_membership(group))?;
        notifications.socket().set_rx_buf_sz(QUEUE_BYTES as i32)?;
        let requests = Netlink::open()?;
        Ok(Self { requests, notifications, facts: Facts::default(), has_tc_changed: false })
    }

    /// Dumps everything, and returns what differs from `facts`.
    pub(crate) fn survey(&mut self) -> io::Result<Vec<Fact>> {
        let mut changes = Vec::new();
        let links = self.facts.links().into_iter().map(|link| link.index);
        let mut known: FxHashSet<_> = links.collect();
        let dump = dump(&mut self.requests, &link_request(0))?;
        for fact in &dump.facts {
            if let Fact::Link(link) = fact {
                known.remove(&link.index);
            }
        }
        if dump.is_whole {
            changes.extend(known.into_iter().map(Fact::LinkGone));
        }
        changes.extend(dump.facts);
        let mut changes = self.apply_new(changes);
        changes.extend(self.survey_addresses()?);
        changes.extend(self.survey_routes()?);
        changes.extend(self.survey_neighbours()?);
        let rules = self.ip_rules();
        changes.extend(self.apply_new(vec![rules]));
        Ok(changes)
    }

    fn survey_neighbours(&mut self) -> io::Result<Vec<Fact>> {
        let entries = neighbours(&mut self.requests, AddressFamily::Unspec)?;
        let fdb = neighbours(&mut self.requests, AddressFamily::Bridge)?;
        let changes = neighbour_changes(entries, fdb, &self.facts);
        Ok(self.apply_new(changes))
    }

    fn survey_addresses(&mut self) -> io::Result<Vec<Fact>> {
        let dump = dump(&mut self.requests, &Message::GetAddress(Default::default()))?;
        let known = self.facts.addresses().map(|&it| (Fact::Address(it), Fact::AddressGone(it)));
        let changes = dump.with_removals(known);
        Ok(self.apply_new(changes))
    }

    fn survey_routes(&mut self) -> io::Result<Vec<Fact>> {
        let dump = dump(&mut self.requests, &Message::GetRoute(Default::default()))?;
        let known =
            self.facts.routes().map(|it| (Fact::Route(it.clone()), Fact::RouteGone(it.clone())));
        let changes = dump.with_removals(known);
        Ok(self.apply_new(changes))
    }

    /// Waits up to `timeout` for notifications, and returns the changes that they bring.
    pub(crate) fn changes(&mut self, timeout: Duration) -> io::Result<Vec<Fact>> {
        let fd = self.notifications.socket().as_raw_fd();
        let mut poll = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one live `pollfd`. A failure shows when the socket is read.
        unsafe { libc::poll(&mut poll, 1, timeout.as_millis() as i32) };
        let mut messages = Vec::new();
        let (mut has_overflowed, mut has_lost_routes) = (false, false);
        while messages.len() < MAX_ROUTES {
            match self.notifications.notifications(|message| messages.push(message)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => has_overflowed = true,
                other => other?,
            }
        }
        let mut changes = Vec::new();
        for message in &messages {
            match (message, fact(message)) {
                // When an IPv4 address goes, the kernel flushes the routes that used it and sends no
                // `RTM_DELROUTE` for them.
                (_, Some(Fact::AddressGone(gone))) => {
                    has_lost_routes |=
                        gone.net.addr().is_ipv4() && !self.facts.is_pod_link(gone.link);
                    changes.push(Fact::AddressGone(gone));
                }
                (_, Some(fact)) => changes.push(fact),
                (Message::NewRule(_) | Message::DelRule(_), _) => changes.push(self.ip_rules()),
                (
                    Message::NewTrafficFilter(_)
                    | Message::DelTrafficFilter(_)
                    | Message::DelQueueDiscipline(_),
                    _,
                ) => {
                    self.has_tc_changed = true;
                }
                // A change of a port's hairpin mode comes only as an `AF_BRIDGE` message, so the whole link is fetched.
                (Message::NewLink(port), _) => {
                    let request = link_request(port.header.index);
                    let each = |reply| changes.extend(fact(&reply));
                    let _ = self.requests.ask(request, netlink_packet_core::NLM_F_ACK, each);
                }
                _ => {}
            }
        }
        let mut changes = self.apply_new(changes);
        if has_overflowed {
            self.has_tc_changed = true;
            changes.extend(self.survey()?);
        } else if has_lost_routes {
            changes.extend(self.survey_routes()?);
        }
        Ok(changes)
    }

    /// Applies the facts that are not yet known, and returns those.
    fn apply_new(&mut self, mut changes: Vec<Fact>) -> Vec<Fact> {
        changes.retain(|fact| {
            let is_new = !self.facts.knows(fact);
            if is_new {
                self.facts.apply(fact);
            }
            is_new
        });
        changes
    }

    fn ip_rules(&mut self) -> Fact {
        // A kernel without policy routing refuses the request.
        let replies = self.requests.dump(Message::GetRule(Default::default())).unwrap_or_default();
        let rules = replies.iter().filter_map(|reply| match reply {
            Message::NewRule(rule) => routes::ip_rule(rule),
            _ => None,
        });
        Fact::IpRules(rules.collect())
    }
}

/// The answer to a request for a whole table.
struct Dump {
    facts: Vec<Fact>,
    /// Nothing changed while it was read, and nothing was left out. A dump that is interrupted skips
    /// entries that are still there, so only a whole one shows that something is gone.
    is_whole: bool,
}

impl Dump {
    /// Its facts, after the removals that it shows. `known` pairs each known fact with its removal.
    fn with_removals(self, known: impl Iterator<Item = (Fact, Fact)>) -> Vec<Fact> {
        if !self.is_whole {
            return self.facts;
        }
        let mut present = Facts::default();
        for fact in &self.facts {
            present.apply(fact);
        }
        let removals = known.filter(|(fact, _)| !present.knows(fact)).map(|(_, removal)| removal);
        removals.chain(self.facts).collect()
    }
}

fn dump(socket: &mut Netlink, request: &Message) -> io::Result<Dump> {
    let mut attempts = 0;
    loop {
        let mut facts = Vec::new();
        socket.ask(request.clone(), NLM_F_DUMP, |reply| {
            if facts.len() < MAX_ROUTES {
                facts.extend(fact(&reply));
            }
        })?;
        attempts += 1;
        if !socket.was_interrupted() || attempts == DUMP_ATTEMPTS {
            let is_whole = !socket.was_interrupted() && facts.len() < MAX_ROUTES;
            return Ok(Dump { facts, is_whole });
        }
    }
}

fn neighbours(socket: &mut Netlink, family: AddressFamily) -> io::Result<Dump> {
    let mut request = NeighbourMessage::default();
    request.header.family = family;
    dump(socket, &Message::GetNeighbour(request))
}

/// The facts of the neighbour table and the FDB, after the removal of the known ones that they lack.
fn neighbour_changes(entries: Dump, fdb: Dump, known: &Facts) -> Vec<Fact> {
    let listed = entries.facts.iter().filter_map(|fact| match fact {
        Fact::Neighbour(entry) => Some((entry.link, entry.address)),
        _ => None,
    });
    let listed: FxHashSet<_> = listed.collect();
    let gone = known
        .neighbours()
        .filter(|it| entries.is_whole && !listed.contains(&(it.link, it.address)))
        .map(|it| Fact::Neighbour(Neighbour { state: NeighbourState::Gone, ..it }));
    let known_fdb = known.fdb().map(|it| (Fact::FdbEntry(it), Fact::FdbEntryGone(it)));
    gone.chain(entries.facts).chain(fdb.with_removals(known_fdb)).collect()
}

/// The neighbours that ARP or NDP is resolving at this moment. They only add to a finding, so a failure
/// to read them gives none.
pub(super) fn unresolved_neighbours() -> Vec<Fact> {
    let all = Netlink::open().and_then(|mut socket| neighbours(&mut socket, AddressFamily::Unspec));
    let mut all = all.map(|dump| dump.facts).unwrap_or_default();
    all.retain(|fact| {
        matches!(fact, Fact::Neighbour(Neighbour { state: NeighbourState::Resolving, .. }))
    });
    all
}

/// `RTM_GETLINK`, without the statistics. A dump takes the index 0.
pub(crate) fn link_request(index: u32) -> Message {
    let mut request = LinkMessage::default();
    request.header.index = index;
    request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    Message::GetLink(request)
}

/// For an interface whose peer is in another namespace: this namespace's id for that one (`IFLA_LINK_NETNSID`), and
/// the peer's ifindex there (`IFLA_LINK`).
pub(crate) fn link_peer(
    socket: &mut Netlink,
    link: IfIndex,
) -> io::Result<Option<(i32, Option<IfIndex>)>> {
    let mut found = None;
    socket.ask(link_request(link.get()), netlink_packet_core::NLM_F_ACK, |reply| {
        let Message::NewLink(LinkMessage { attributes, .. }) = reply else { return };
        let peer = attribute!(attributes, LinkAttribute::Link(peer) => IfIndex::new(*peer));
        found = attribute!(attributes, LinkAttribute::LinkNetNsId(id) => (*id, peer.flatten()));
    })?;
    Ok(found)
}

#[cfg(test)]
mod tests {
    use tracer_model::{net::Mac, record::FdbEntry};

    use super::*;

    #[test]
    fn only_a_whole_dump_removes_the_neighbours_that_it_lacks() {
        let link = IfIndex::new(2).unwrap();
        let neighbour = |host: u8| {
            let (address, state) =
                ([192, 0, 2, host].into(), NeighbourState::Resolved(Mac([host; 6])));
            Fact::Neighbour(Neighbour { link, address, state, is_permanent: true })
        };
        let peer = |host: u8| {
            Fact::FdbEntry(FdbEntry {
                link,
                mac: Mac([host; 6]),
                remote: [198, 51, 100, host].into(),
            })
        };
        let all = [neighbour(1), peer(1), neighbour(2), peer(2)];
        for is_whole in [true, false] {
            let mut facts = Facts::default();
            all.iter().for_each(|fact| facts.apply(fact));
            let [entries, fdb] =
                [neighbour(1), peer(1)].map(|it| Dump { facts: vec![it], is_whole });
            neighbour_changes(entries, fdb, &facts).iter().for_each(|fact| facts.apply(fact));
            assert_eq!(
                all.each_ref().map(|it| facts.knows(it)),
                [true, true, !is_whole, !is_whole]
            );
        }
    }
}
