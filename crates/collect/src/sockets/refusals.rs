//! Finds out whether the node or a pod can refuse a call in a way that no tracepoint shows.
//!
//! `fib_rules_lookup` and `xfrm_lookup` have no tracepoint, and a UDP socket that gets no port never reaches a route
//! lookup. Only `sys_exit` sees such calls fail, and it slows every system call on the machine. Healthy nodes seldom
//! have such state, so each namespace is polled for it in turn, and `sys_exit` is attached while one has it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use netlink_packet_route::RouteNetlinkMessage as Message;
use rustc_hash::FxHashSet;
use tracer_model::{
    facts::Facts,
    net::is_link_local,
    record::{IpRule, IpRuleAction, Namespace, PORT_RANGE, Route, RouteKind, RouteTable},
    snapshot::XfrmDirection,
};

use super::NetnsResolver;
use crate::{
    encryption::xfrm, links::routes, netlink::Netlink, probe::Modules, sysctls, throttle::Throttle,
};

/// How long one scan may hold up the start, and afterwards the attaching of probes to new pods. The namespaces that
/// are left wait for the next.
const FIRST_SCAN: Duration = Duration::from_millis(100);
const LATER_SCAN: Duration = Duration::from_millis(20);
/// So many are read however long that takes.
const LEAST_PER_SCAN: usize = 8;
/// `RT_TABLE_DEFAULT` and `RT_TABLE_LOCAL`, between which the main table lies. Every namespace has rules for these.
const DEFAULT_TABLE: u32 = 253;
const LOCAL_TABLE: u32 = 255;

pub(crate) struct RefusalScanner {
    modules: Modules,
    resolver: NetnsResolver,
    scans: Throttle<900, 300>,
    has_scanned: bool,
    /// Those that this round has yet to read, the next one last.
    waiting: Vec<Namespace>,
    refusing: FxHashSet<Namespace>,
    /// Those in which a call can find no route. Only a watch looks for them, since a trace keeps the route probes on.
    unrouted: Option<FxHashSet<Namespace>>,
    may_lack_route: Arc<AtomicBool>,
}

impl RefusalScanner {
    pub(crate) fn new(modules: Modules, is_watch: bool) -> Self {
        let (resolver, scans, waiting, refusing, may_lack_route) = Default::default();
        let unrouted = is_watch.then(FxHashSet::default);
        Self {
            modules,
            resolver,
            scans,
            has_scanned: false,
            waiting,
            refusing,
            unrouted,
            may_lack_route,
        }
    }

    /// A flag that each scan sets if some namespace's main table leaves a call with no route.
    pub(crate) fn may_lack_route(&self) -> Arc<AtomicBool> {
        self.may_lack_route.clone()
    }

    pub(crate) fn has_found_any(&self) -> bool {
        !self.refusing.is_empty()
    }

    /// Reads some namespaces, if it is time to. True if that has changed [`Self::has_found_any`].
    pub(crate) fn scan(&mut self, facts: &Facts) -> bool {
        let Some(start) = self.scans.begin() else { return false };
        let had_any = self.has_found_any();
        self.refusing.retain(|it| it.pod().is_none_or(|link| facts.is_pod_link(link)));
        if self.waiting.is_empty() {
            self.waiting.extend(facts.pod_links().iter().copied().map(Namespace::Pod));
            self.waiting.push(Namespace::Node);
        }
        let is_first = !std::mem::replace(&mut self.has_scanned, true);
        let deadline = start + if is_first { FIRST_SCAN } else { LATER_SCAN };
        let mut count = 0;
        while (count < LEAST_PER_SCAN || Instant::now() < deadline)
            && let Some(namespace) = self.waiting.pop()
        {
            count += 1;
            // A pod that cannot be entered is reported when a finding needs it.
            let (can_refuse, lacks_route) = self.read(namespace, facts).unwrap_or_default();
            for (set, is_in) in
                [(Some(&mut self.refusing), can_refuse), (self.unrouted.as_mut(), lacks_route)]
            {
                match set {
                    Some(set) if is_in => set.insert(namespace),
                    Some(set) => set.remove(&namespace),
                    None => false,
                };
            }
        }
        if let Some(unrouted) = &mut self.unrouted {
            unrouted.retain(|it| it.pod().is_none_or(|link| facts.is_pod_link(link)));
            self.may_lack_route.store(!unrouted.is_empty(), Ordering::Relaxed);
        }
        // The first scan also searches `/proc` for the namespaces, which says nothing of what later ones cost.
        if !is_first {
            self.scans.end(start);
        }
        had_any != self.has_found_any()
    }

    /// Whether it can refuse a call unseen, and whether a call in it can find no route.
    fn read(&mut self, namespace: Namespace, facts: &Facts) -> Result<(bool, bool)> {
        // Without the module there can be no policy, and asking would load it.
        let has_xfrm = self.modules.has("xfrm_user");
        // The node's table can be very large, and is known already.
        let of_node = (namespace == Namespace::Node).then(|| refusing_tables(facts.routes()));
        let (is_node, reads_routes) = (of_node.is_some(), self.unrouted.is_some());
        // Calico keeps a blackhole route on every node, for the addresses that no pod has.
        let node_lacks_route = reads_routes && is_node && lacks_default(facts.routes());
        self.resolver.open(namespace, facts)?.run(|| {
            let can_refuse = are_all_ports_reserved()
                || has_refusing_rule(of_node)?
                || (has_xfrm && has_blocking_policy()?);
            if is_node || !reads_routes {
                return Ok((can_refuse, node_lacks_route));
            }
            let routes = all_routes(&mut Netlink::open()?)?;
            let refuses = refusing_tables(routes.iter()).contains(&RouteTable::MAIN);
            Ok((can_refuse, refuses || lacks_default(routes.iter())))
        })
    }
}

fn has_blocking_policy() -> Result<bool> {
    Ok(xfrm::policies()?.iter().any(|it| it.blocks && it.direction == XfrmDirection::Out))
}

/// `tables` are those with a route that refuses, if they are known.
fn has_refusing_rule(tables: Option<FxHashSet<RouteTable>>) -> Result<bool> {
    let mut netlink = Netlink::open()?;
    let replies = netlink.dump(Message::GetRule(Default::default()))?.into_iter();
    let rules = replies.filter_map(|reply| {
        if let Message::NewRule(message) = reply { routes::ip_rule(&message) } else { None }
    });
    let rules: Vec<_> = rules.filter(selects_ordinary_calls).collect();
    // The route probes report a miss in the main table, so each family has to get that far.
    let reaches_main =
        |ipv6| rules.iter().any(|it| *it == IpRule::lookup(ipv6, it.priority, RouteTable::MAIN));
    let mut other_tables = Vec::new();
    for rule in &rules {
        match rule.action {
            IpRuleAction::Refuse(_) | IpRuleAction::Goto(_) => return Ok(true),
            _ if !reaches_main(rule.ipv6) => return Ok(true),
            IpRuleAction::Lookup(table) if table.0 < DEFAULT_TABLE || table.0 > LOCAL_TABLE => {
                other_tables.push(table)
            }
            IpRuleAction::Lookup(_) => {}
        }
    }
    let tables = match tables {
        _ if other_tables.is_empty() => return Ok(false),
        Some(known) => known,
        None => refusing_tables(all_routes(&mut netlink)?.iter()),
    };
    Ok(other_tables.iter().any(|table| tables.contains(table)))
}

fn all_routes(netlink: &mut Netlink) -> Result<Vec<Route>> {
    let replies = netlink.dump(Message::GetRoute(Default::default()))?.into_iter();
    let route = |reply| {
        if let Message::NewRoute(message) = reply { routes::any_route(&message) } else { None }
    };
    Ok(replies.filter_map(route).collect())
}

/// Whether the main table has no default route at all, or none for an IP family that it has other routes of.
fn lacks_default<'a>(routes: impl Iterator<Item = &'a Route>) -> bool {
    let (mut has_any, mut has_default) = ([false; 2], [false; 2]);
    for route in routes.filter(|it| it.table == RouteTable::MAIN && it.kind == RouteKind::Unicast) {
        let family = usize::from(route.to.addr().is_ipv6());
        has_any[family] |= !is_link_local(route.to.addr());
        has_default[family] |= route.to.prefix_len() == 0;
    }
    has_default == [false; 2] || has_any != has_default
}

/// VPNs and CNIs keep refusing rules for marked or forwarded packets on healthy nodes, and those are not worth the cost.
fn selects_ordinary_calls(rule: &IpRule) -> bool {
    let needs_mark = rule.mark.is_some_and(|(value, mask)| value & mask != 0);
    let needs_forwarding = rule.in_link.as_deref().is_some_and(|name| name != "lo");
    rule.inverted || !(needs_mark || needs_forwarding)
}

fn refusing_tables<'a>(routes: impl Iterator<Item = &'a Route>) -> FxHashSet<RouteTable> {
    use RouteKind::{Blackhole, Prohibit, Unreachable};
    routes
        .filter(|it| matches!(it.kind, Blackhole | Prohibit | Unreachable))
        .map(|it| it.table)
        .collect()
}

fn are_all_ports_reserved() -> bool {
    let reserved = sysctls::read("net.ipv4.ip_local_reserved_ports").filter(|it| !it.is_empty());
    reserved.is_some_and(|it| sysctls::read(PORT_RANGE).is_some_and(|range| covers(&it, &range)))
}

/// Both are as their sysctls print them. The kernel joins adjacent reserved ports, so one item has to cover the range.
fn covers(reserved: &str, range: &str) -> bool {
    let bounds = |text: &str| {
        let (first, last) = text.split_once(['-', '\t']).unwrap_or((text, text));
        first.parse::<u16>().ok().zip(last.parse::<u16>().ok())
    };
    let Some((first, last)) = bounds(range) else { return false };
    reserved.split(',').filter_map(bounds).any(|(from, to)| from <= first && last <= to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_free_port_is_enough() {
        assert!(covers("80,30000-61000", "32768\t60999"));
        assert!(covers("40000", "40000\t40000"));
        assert!(!covers("30000-40000,40002-61000", "32768\t60999"));
    }

    #[test]
    fn a_rule_for_marked_packets_alone_does_not_count() {
        let plain = IpRule::lookup(false, 1, RouteTable::MAIN);
        let marked = IpRule { mark: Some((0x80000, 0xff0000)), ..plain.clone() };
        assert!(selects_ordinary_calls(&plain) && !selects_ordinary_calls(&marked));
        assert!(selects_ordinary_calls(&IpRule { inverted: true, ..marked }));
    }
}
