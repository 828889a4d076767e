//! IPVS in NAT mode. It has a connection table of its own beside conntrack's.

use tracer_model::{
    finding::Failure,
    net::{Endpoint, Tuple},
    packet::TcpFlags,
    ruleset::NfHook,
    snapshot::SysctlKey,
};

use super::{
    hooks::Hook,
    route::Dst,
    skb::{CtLink, Skb},
    state::{Simulation, Stop, needed},
};
use crate::{
    fib::FlowKey,
    path::{Fork, StepKind},
    world::NetnsId,
};

/// The priorities of `ip_vs_in_hook`. At INPUT it comes after the filter table, and at OUTPUT right after DNAT.
pub(super) const IPVS_INPUT: i32 = 99;
pub(super) const IPVS_OUTPUT: i32 = -98;

/// `struct ip_vs_conn`
#[derive(Clone, PartialEq)]
pub(super) struct IpvsConnection {
    ns: NetnsId,
    original: Tuple,
    translated: Tuple,
}

/// The priority of `ip_vs_out_hook`, at the hooks that have it.
pub(super) fn reply_priority(point: NfHook) -> Option<i32> {
    match point {
        NfHook::Input => Some(IPVS_INPUT - 1),
        NfHook::Output => Some(IPVS_OUTPUT - 1),
        NfHook::Forward => Some(100),
        _ => None,
    }
}

impl Simulation<'_> {
    /// `ip_vs_in_hook` and `ip_vs_nat_xmit`. Gives the route to the real server if IPVS takes the packet off its path.
    pub(super) fn balance(&mut self, ns: NetnsId, skb: &mut Skb) -> Result<Option<Dst>, Stop> {
        if skb.state.is_balanced || skb.is_discovery() {
            return Ok(None);
        }
        let known = self.connections.iter().find(|it| (it.ns, it.original) == (ns, skb.tuple));
        let translated = match known {
            Some(connection) => connection.translated,
            None => {
                let Some(server) = self.schedule(ns, skb)? else { return Ok(None) };
                let translated = Tuple { dst: server.address, dport: server.port, ..skb.tuple };
                self.connections.push(IpvsConnection { ns, original: skb.tuple, translated });
                translated
            }
        };
        let dst = self.route_output(ns, &FlowKey::to(translated.dst))?;
        skb.tuple = translated;
        self.hand_to_conntrack(ns, skb);
        if let CtLink::Entry { index, is_reply: false } = skb.state.ct
            && !self.entries[index].is_confirmed
        {
            // `ip_vs_update_conntrack` alters the reply tuple, and sets none of NAT's status bits.
            let entry = &mut self.entries[index];
            entry.translated = entry.translated.with_destination(translated);
        }
        self.step(ns, StepKind::Dnat, skb);
        Ok(dst.hop.map(|_| dst))
    }

    /// `ip_vs_schedule`
    fn schedule(&mut self, ns: NetnsId, skb: &Skb) -> Result<Option<Endpoint>, Stop> {
        let services = needed(ns, &self.world[ns].ipvs, "the IPVS services")?;
        let can_begin = skb.tcp_flags().is_none_or(|flags| TcpFlags(flags).syn());
        let service = services.iter().find(|it| it.address == skb.tuple.destination());
        let Some(service) = service.filter(|_| can_begin) else { return Ok(None) };
        let mut servers: Vec<_> =
            service.servers.iter().filter(|it| it.weight > 0).map(|it| it.address).collect();
        let known = self.call.backend.filter(|it| servers.contains(it));
        if let Some(known) = self.call.intent.stand_in.or(known) {
            servers = vec![known];
        }
        let picked = servers.get(self.forks.chance(Fork::RealServer(ns), servers.len()));
        picked.map(|&server| Some(server)).ok_or(Stop::Fails(ns, Failure::NoRealServer))
    }

    /// `ip_vs_out_hook` and `handle_response`
    pub(super) fn restore_virtual_address(
        &mut self,
        hook: Hook,
        skb: &mut Skb,
    ) -> Result<(), Stop> {
        let answers =
            |it: &&IpvsConnection| (it.ns, it.translated) == (hook.ns, skb.tuple.reversed());
        let connection = self.connections.iter().find(answers).filter(|_| !skb.state.is_balanced);
        let Some(connection) = connection else { return Ok(()) };
        skb.tuple = connection.original.reversed();
        self.hand_to_conntrack(hook.ns, skb);
        self.step(hook.ns, StepKind::Snat, skb);
        let is_leaving = skb.state.dst.is_some_and(|dst| dst.hop.is_some());
        if is_leaving { self.reroute(hook.ns, skb) } else { Ok(()) }
    }

    /// `ip_vs_notrack`. Where the sysctl was not recorded, it is taken to be as kube-proxy sets it.
    fn hand_to_conntrack(&mut self, ns: NetnsId, skb: &mut Skb) {
        let key = SysctlKey::IpvsConntrack;
        let is_recorded = self.world[ns].sysctls.get().is_some_and(|all| all.0.contains_key(&key));
        skb.state.is_balanced = true;
        if is_recorded && self.sysctl(ns, None, key) == 0 && skb.state.ct != CtLink::Unseen {
            skb.state.ct = CtLink::Untracked;
        }
    }
}
