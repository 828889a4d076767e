//! Finds a rule that would translate a call, if an earlier one did not match first.

use std::net::SocketAddr;

use tracer_model::rule::Shadowed;

use super::{HookedChain, Ruleset};
use crate::{
    NfHook, PacketInfo,
    eval::{ChainOutcome, PacketView, Partial, Walk},
};

impl Ruleset {
    /// `actual` is where the call was really sent.
    ///
    /// The endpoints that one chain balances between do not shadow each other. So the base chain that
    /// made the translation is walked again without any of them, and the other base chains as they are.
    pub(super) fn shadowed(
        &self,
        packet: &PacketInfo,
        hook: NfHook,
        actual: SocketAddr,
    ) -> Option<Shadowed> {
        let view = PacketView::new(packet, Some(hook));
        let mark = Partial::host(packet.mark);
        // Where an outcome sends the call, if its rule names an address.
        let destination = |outcome: &ChainOutcome| {
            let to = outcome.translation()?;
            let port = to.ports.map_or(packet.dst.port(), |(first, _)| first);
            Some(SocketAddr::new(to.addresses?.0, port))
        };
        let mut rivals: Vec<(HookedChain, ChainOutcome)> = Vec::new();
        for hooked in self.hooked(hook, packet).into_iter().filter(|hooked| hooked.base.nat) {
            let mut outcomes = hooked.walk(&view, mark).outcomes;
            let offered: Vec<_> = outcomes.iter().filter_map(destination).collect();
            if offered.contains(&actual) {
                let translating = outcomes.iter().filter(|it| destination(it).is_some());
                let rules: Vec<_> = translating.filter_map(|it| Some(it.rule?.position)).collect();
                outcomes =
                    Walk::run(hooked.evaluator(&view), hooked.chain, mark, None, &rules).outcomes;
                outcomes.retain(|it| !matches!(destination(it), Some(to) if offered.contains(&to)));
            }
            outcomes.retain(|outcome| destination(outcome).is_some());
            rivals.extend(outcomes.into_iter().map(|outcome| (hooked, outcome)));
        }
        let (hooked, outcome) = rivals.into_iter().min_by_key(|(_, outcome)| outcome.doubts)?;
        let rule_path = hooked.rule_path(packet, &outcome.jumps, outcome.rule)?;
        Some(Shadowed { to: destination(&outcome)?, rule_path })
    }
}
