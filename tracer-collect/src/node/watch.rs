//! The node's links, addresses, routes and neighbours: all of them once, then each change.

use std::{io, os::fd::AsRawFd, time::Duration};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    link::{LinkAttribute, LinkExtentMask, LinkMessage},
    neighbour::NeighbourMessage,
};
use tracer_model::{facts::Facts, record::Fact};

use super::{Netlink, links, routes};

const GROUPS: [u32; 8] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
];
/// A node that holds the internet's routes has a million. Only these many are kept.
const MAX_ROUTES: usize = 50_000;
const QUEUE_BYTES: usize = 4 << 20;

pub struct Watch {
    requests: Netlink,
    notices: Netlink,
    /// What has been reported so far.
    pub facts: Facts,
}

fn fact(message: &Message) -> Option<Fact> {
    // A bridge also reports its ports, in messages of its own family that say less.
    let is_whole = |link: &LinkMessage| link.header.interface_family == AddressFamily::Unspec;
    match message {
        Message::NewLink(link) if is_whole(link) => links::link(link).map(Fact::Link),
        Message::DelLink(link) if is_whole(link) => {
            links::link(link).map(|link| Fact::LinkGone(link.index))
        }
        Message::NewAddress(address) => links::address(address).map(Fact::Address),
        Message::DelAddress(address) => links::address(address).map(Fact::AddressGone),
        Message::NewRoute(route) => routes::route(route).map(Fact::Route),
        Message::DelRoute(route) => routes::route(route).map(Fact::RouteGone),
        Message::NewNeighbour(neighbour) => links::neighbour(neighbour, false),
        Message::DelNeighbour(neighbour) => links::neighbour(neighbour, true),
        _ => None,
    }
}

impl Watch {
    pub fn open() -> io::Result<Self> {
        let notices = Netlink::open()?;
        GROUPS.into_iter().try_for_each(|group| notices.socket().add_membership(group))?;
        notices.socket().set_rx_buf_sz(QUEUE_BYTES as i32)?;
        Ok(Self { requests: Netlink::open()?, notices, facts: Facts::default() })
    }

    /// Reads everything, and returns what is not as last reported.
    pub fn survey(&mut self) -> io::Result<Vec<Fact>> {
        let mut found = self.dump(link_request(0))?;
        found.extend(self.dump(Message::GetAddress(Default::default()))?);
        found.extend(self.dump(Message::GetRoute(Default::default()))?);
        let mut present = Facts::default();
        found.iter().for_each(|fact| present.apply(fact));
        let known = &self.facts;
        let routes = known.routes().filter(|&route| !present.knows(&Fact::Route(route.clone())));
        let addresses =
            known.addresses().filter(|&&address| !present.knows(&Fact::Address(address)));
        let links = known.links().into_iter().filter(|link| present.link(link.index).is_none());
        let mut news: Vec<_> = routes.cloned().map(Fact::RouteGone).collect();
        news.extend(addresses.copied().map(Fact::AddressGone));
        news.extend(links.map(|link| Fact::LinkGone(link.index)));
        news.extend(found);
        news.extend(self.neighbours(AddressFamily::Unspec)?);
        news.extend(self.neighbours(AddressFamily::Bridge)?);
        news.push(self.policy_rules());
        Ok(self.note(news))
    }

    /// Waits for changes, but no longer than this.
    pub fn changes(&mut self, patience: Duration) -> io::Result<Vec<Fact>> {
        let mut poll = libc::pollfd {
            fd: self.notices.socket().as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: the pointer is to one live `pollfd`. A failure shows when the socket is read.
        unsafe { libc::poll(&mut poll, 1, patience.as_millis() as i32) };
        let mut messages = Vec::new();
        let mut incomplete = false;
        while messages.len() < MAX_ROUTES {
            match self.notices.receive(libc::MSG_DONTWAIT, |message| messages.push(message)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => incomplete = true,
                other => drop(other?),
            }
        }
        let mut news = Vec::new();
        for message in &messages {
            match (message, fact(message)) {
                // The kernel drops the IPv4 routes that used an address without a word about each.
                (_, Some(Fact::AddressGone(gone))) => {
                    incomplete |= gone.net.addr().is_ipv4() && !self.facts.is_pod_link(gone.link);
                    news.push(Fact::AddressGone(gone));
                }
                (_, Some(fact)) => news.push(fact),
                (Message::NewRule(_) | Message::DelRule(_), _) => news.push(self.policy_rules()),
                // A port's hairpin mode changes with the bridge's message only.
                (Message::NewLink(port), _) => {
                    let request = link_request(port.header.index);
                    let each = |reply| news.extend(fact(&reply));
                    let _ = self.requests.ask(request, netlink_packet_core::NLM_F_ACK, each);
                }
                _ => {}
            }
        }
        let mut news = self.note(news);
        if incomplete {
            news.extend(self.survey()?);
        }
        Ok(news)
    }

    /// Neighbours as they are now. The kernel does not announce that it has started to resolve one.
    pub fn unresolved(&mut self) -> io::Result<Vec<Fact>> {
        let neighbours = self.neighbours(AddressFamily::Unspec)?;
        Ok(self.note(neighbours))
    }

    fn note(&mut self, mut news: Vec<Fact>) -> Vec<Fact> {
        news.retain(|fact| {
            let is_news = !self.facts.knows(fact);
            if is_news {
                self.facts.apply(fact);
            }
            is_news
        });
        news
    }

    fn dump(&mut self, request: Message) -> io::Result<Vec<Fact>> {
        let mut found = Vec::new();
        self.requests.ask(request, NLM_F_DUMP, |reply| {
            if found.len() < MAX_ROUTES {
                found.extend(fact(&reply));
            }
        })?;
        Ok(found)
    }

    fn neighbours(&mut self, family: AddressFamily) -> io::Result<Vec<Fact>> {
        let mut request = NeighbourMessage::default();
        request.header.family = family;
        self.dump(Message::GetNeighbour(request))
    }

    fn policy_rules(&mut self) -> Fact {
        // A kernel without policy routing refuses the request.
        let replies = self.requests.dump(Message::GetRule(Default::default())).unwrap_or_default();
        let rules = replies.iter().filter_map(|reply| match reply {
            Message::NewRule(rule) => routes::policy_rule(rule),
            _ => None,
        });
        Fact::PolicyRules(rules.collect())
    }
}

fn link_request(index: u32) -> Message {
    let mut request = LinkMessage::default();
    request.header.index = index;
    request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    Message::GetLink(request)
}
