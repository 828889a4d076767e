//! Changes to the node, during the trace, that touch what traced flows use.
//!
//! A change to how the node or its peers are addressed is a finding of its own. Pods come and go all the
//! time, with their interfaces, routes and addresses, so those changes are none. Nor is a route that refuses
//! packets: if it does harm, the flows that it hits have a finding, which then names the change.

mod effect;

use std::{net::IpAddr, time::Duration};

use rustc_hash::FxHashMap;
use tracer_model::{
    bounded_map::BoundedMap,
    cluster::ClusterFact,
    facts::Facts,
    finding::{Change, FlowId, Remark, Severity, Subject},
    packet::Tunnel,
    record::{Fact, LinkKind},
    time::Time,
};

use crate::{
    exchange::Exchange,
    flow::{Flow, FlowEnds, Hop, Packet},
};

/// An address that no flow has used for this long is not in use.
const IN_USE: Duration = Duration::from_secs(120);
const MAX_ADDRESSES: usize = 4096;
/// Changes to one thing beyond this many are announced each time that their number doubles.
const ALWAYS_ANNOUNCED: u32 = 20;

#[derive(Clone, Copy)]
struct AddressUse {
    flow: FlowId,
    time: Time,
    /// A flow that used the address has worked.
    worked: bool,
}

pub(crate) struct Announcement {
    pub change: Change,
    pub count: u32,
    pub severity: Severity,
    pub flows: Vec<FlowId>,
}

#[derive(Default)]
pub(crate) struct Changes {
    /// It is no LRU, since a scan must not push out the addresses that have worked.
    used: FxHashMap<IpAddr, AddressUse>,
    /// The last change that touched each address while it worked.
    changed: BoundedMap<IpAddr, (Time, Change), MAX_ADDRESSES>,
    counts: BoundedMap<Subject, u32, MAX_ADDRESSES>,
    /// Where the packets for each address last went, in a tunnel that has no remote end of its own.
    remotes: BoundedMap<IpAddr, IpAddr, MAX_ADDRESSES>,
}

/// Whether a fact takes away or alters something that the packets before it went by.
pub(crate) fn alters_the_node(fact: &Fact, facts: &Facts) -> bool {
    match fact {
        Fact::LinkGone(_) | Fact::AddressGone(_) | Fact::Route(_) | Fact::RouteGone(_) => true,
        Fact::FdbEntry(_) | Fact::FdbEntryGone(_) | Fact::IpRules(_) => true,
        Fact::SysctlGone(_) | Fact::VirtualServiceGone(_) => true,
        Fact::Link(link) => {
            matches!(facts.link(link.index), Some(known) if known.up && known != link)
        }
        // Conntrack's count is a reading, and no sysctl.
        Fact::Sysctl { name, .. } => facts.sysctl(name).is_some() && !name.ends_with("_count"),
        Fact::VirtualService(service) => facts.virtual_service(service.address).is_some(),
        _ => false,
    }
}

/// Whether a fact takes away a name that the packets before it are to be shown with.
pub(crate) fn removes_a_name(fact: &Fact) -> bool {
    match fact {
        Fact::Cluster(ClusterFact::PodGone(..) | ClusterFact::ServiceGone(..)) => true,
        Fact::Cluster(ClusterFact::Pod(pod)) => pod.addresses.is_empty(),
        _ => false,
    }
}

fn addresses(ends: &FlowEnds, tunnel: Option<Tunnel>) -> impl Iterator<Item = IpAddr> + use<> {
    let FlowEnds { original, translated, .. } = *ends;
    let if_other = |address, known| if address == known { None } else { Some(address) };
    let all = [
        Some(original.src),
        Some(translated.dst),
        if_other(translated.src, original.src),
        if_other(original.dst, translated.dst),
        tunnel.map(|tunnel| tunnel.outer.src),
        tunnel.map(|tunnel| tunnel.outer.dst),
    ];
    all.into_iter().flatten()
}

impl Changes {
    /// Learns from a packet which addresses the traced flows use.
    pub(crate) fn observe(&mut self, flow: &Flow, hop: &Hop, facts: &Facts) {
        if facts.is_group_address(flow.ends.original.dst) {
            return;
        }
        if self.used.len() >= MAX_ADDRESSES {
            self.used.retain(|_, used| used.worked && hop.time.since(used.time) < IN_USE);
            if self.used.len() >= MAX_ADDRESSES / 2 {
                self.used.clear();
            }
        }
        // A flow that expects no answer works when its packets get through.
        let works = flow.progress.answered || (flow.progress.open_exchanges == 0 && hop.arrived());
        for address in addresses(&flow.ends, hop.tunnel) {
            let latest = AddressUse { flow: flow.id, time: hop.time, worked: works };
            let used = self.used.entry(address).or_insert(latest);
            *used = AddressUse { worked: used.worked || works, ..latest };
        }
    }

    /// No fact says where Open vSwitch sends a tunnel's packets, so a change to that shows in the packets
    /// alone. Call it before [`Self::observe`].
    pub(crate) fn note_remote(
        &mut self,
        packet: &Packet,
        hop: &Hop,
        facts: &Facts,
    ) -> Option<Announcement> {
        let (address, after) = (hop.tuple.dst, hop.tunnel?.outer.dst);
        let mut egresses = packet.hits.iter().filter(|hit| hit.is_egress());
        egresses.find(|hit| facts.link_is(hit.at.link, LinkKind::is_external))?;
        let before = self.remotes.put(address, after).filter(|it| *it != after)?;
        let effect = effect::ChangeEffect {
            change: Change::TunnelRemote { address, before, after },
            subject: Subject::Address(address),
            touches: vec![address],
            // Traffic that is spread over several gateways looks the same.
            severity: Some(Severity::Info),
        };
        self.announce(hop.time, effect)
    }

    /// An exchange has worked, so the changes from before it are not to blame for what follows.
    pub(crate) fn forget(&mut self, ends: &FlowEnds, time: Time) {
        let backend = ends.translated.dst;
        if matches!(self.changed.peek(&backend), Some((changed_at, _)) if *changed_at < time) {
            self.changed.remove(&backend);
        }
    }

    /// The latest change that came before an exchange on a path that had worked.
    pub(crate) fn blame(&self, exchange: &Exchange) -> Option<Remark> {
        let failed_at = exchange.witness().time;
        let changes = addresses(&exchange.ends, exchange.witness().tunnel)
            .filter_map(|it| self.changed.peek(&it));
        let recent =
            changes.filter(|(time, _)| *time <= failed_at && failed_at.since(*time) < IN_USE);
        Some(Remark::WorkedUntil(recent.max_by_key(|(time, _)| *time)?.1.clone()))
    }

    /// Call it before the fact is applied.
    pub(crate) fn note(&mut self, time: Time, fact: &Fact, facts: &Facts) -> Option<Announcement> {
        self.announce(time, effect::of(fact, self.used.keys().copied(), facts)?)
    }

    fn announce(&mut self, time: Time, effect: effect::ChangeEffect) -> Option<Announcement> {
        let effect::ChangeEffect { change, subject, touches, severity } = effect;
        // The API server's word on a node counts whether or not a traced flow goes there.
        let mut disrupts = matches!(change, Change::InternalIp { .. });
        let mut flows = Vec::new();
        for address in touches {
            let Some(used) = self.used.get(&address).filter(|it| time.since(it.time) < IN_USE)
            else {
                continue;
            };
            flows.push(used.flow);
            if used.worked {
                disrupts = true;
                self.changed.insert(address, (time, change.clone()));
            }
        }
        if flows.is_empty() && !disrupts {
            return None;
        }
        flows.sort();
        flows.dedup();
        let severity = severity?.min(if disrupts { Severity::Warning } else { Severity::Info });
        let count = self.counts.get_or_insert_mut(subject, || 0);
        *count = count.saturating_add(1);
        if *count > ALWAYS_ANNOUNCED && !count.is_power_of_two() {
            return None;
        }
        Some(Announcement { change, count: *count, severity, flows })
    }
}
