//! Sysctls that the path read, at the value that lets packets pass.

use tracer_model::{
    finding::Failure,
    net::{IfIndex, is_link_local},
    snapshot::SysctlKey::{self, *},
};

use super::{Candidates, Change, Rank};
use crate::{
    path::{Read, Verdict},
    world::NetnsId,
};

impl Candidates<'_> {
    pub(super) fn for_sysctl(&mut self, read: &Read) {
        let &Read::Sysctl(ns, link, key) = read else { return };
        let netns = &self.world[ns];
        let all = netns.sysctls.get().map_or(key.unset_value(), |it| it.get(key));
        let own = link.and_then(|it| netns.interface(it)).map_or(all, |it| it.sysctls.get(key));
        let (is_on, failure) = (own.max(all) != 0, self.path.verdict.failure());
        // The kernel takes the higher of the two, so both have to be lowered.
        let where_set = [(None, all), (link, own)]
            .into_iter()
            .filter(|(_, value)| *value != 0)
            .map(|(link, _)| link);
        let mut where_set: Vec<_> = where_set.collect();
        where_set.dedup();
        let is_meant =
            matches!(key, ProxyArp | ProxyNdp) && is_meant_to_proxy(self, ns, link, key, failure);
        let mut offer =
            |rank, links, value| self.offer(rank, Change::Sysctl { ns, key, links, value });
        match key {
            Forwarding | Forwarding6 if own == 0 && ns.is_node() => {
                offer(Rank::Setting, vec![link.filter(|_| all != 0)], 1)
            }
            RpFilter if is_on => {
                if own.max(all) == 1 {
                    offer(Rank::Setting, vec![link], 2);
                }
                offer(Rank::Missing, where_set, 0);
            }
            // The lower of the two levels may do no harm.
            ArpIgnore | ArpAnnounce if own != all && own.min(all) != 0 => {
                offer(Rank::Setting, vec![link.filter(|_| own > all)], 0);
                offer(Rank::Missing, where_set, 0);
            }
            ArpIgnore | ArpFilter | ArpAnnounce | DisableIpv6 | IcmpEchoIgnoreAll if is_on => {
                offer(Rank::Setting, where_set, 0)
            }
            ProxyArp | ProxyArpPvlan | SrcValidMark | TcpFwmarkAccept if is_on => {
                offer(Rank::Missing, where_set, 0)
            }
            IpDefaultTtl | HopLimit if own < 16 => {
                offer(Rank::Setting, vec![link], key.unset_value())
            }
            BridgeNfCallIptables | BridgeNfCallIp6tables if !is_on => {
                offer(Rank::Setting, vec![None], 1)
            }
            SrcValidMark | RouteLocalnet => offer(Rank::Workaround, vec![link], 1),
            ProxyArp | ProxyNdp if is_meant => offer(Rank::Missing, vec![link], 1),
            _ => {}
        }
    }

    pub(super) fn ports(&mut self) {
        if let Verdict::Fails(ns, Failure::NoFreePort) = self.path.verdict {
            self.offer(Rank::Setting, Change::ClearReservedPorts(ns));
        }
    }
}

/// A pod's gateway that nobody holds is answered for by the node, as the node's other pods' interfaces show.
fn is_meant_to_proxy(
    candidates: &Candidates,
    ns: NetnsId,
    link: Option<IfIndex>,
    key: SysctlKey,
    failure: Option<&Failure>,
) -> bool {
    let Some(Failure::Unresolved { address, .. }) = failure else { return false };
    let world = candidates.world;
    let leads_to_pod = link.is_some_and(|link| world.peer(ns.device(link)).is_some());
    let has_sibling =
        world.devices(ns).any(|(at, it)| world.peer(at).is_some() && it.sysctls.get(key) != 0);
    ns.is_node()
        && leads_to_pod
        && (is_link_local(*address) || has_sibling && *address != candidates.call.tuple.dst)
}
