//! What can be said of the rules with no packet to explain.

use tracer_model::rule::{Backend, RulePath};

use super::{HookedChain, Ruleset};
use crate::{
    NfHook, PacketInfo,
    eval::{PacketView, Partial},
    kube,
};

impl Ruleset {
    /// The policy that is sure to drop a forwarded packet, as no rule can accept it.
    pub fn dropping_policy(&self, packet: &PacketInfo) -> Option<RulePath> {
        let mut mark = Partial::host(packet.mark);
        for hook in [NfHook::Prerouting, NfHook::Forward] {
            let view = PacketView::new(packet, Some(hook));
            for hooked in self.hooked(hook, packet).into_iter().filter(HookedChain::at_ip_layer) {
                let walk = hooked.walk(&view, mark);
                match walk.passing_mark() {
                    Some(after) => mark = after,
                    None if walk.complete() && walk.outcomes.iter().any(|it| it.rule.is_none()) => {
                        return hooked.rule_path(packet, &[], None);
                    }
                    None => return None,
                }
            }
        }
        None
    }

    /// The backends in which kube-proxy's rules serve at least one service.
    pub fn proxy_backends(&self) -> Vec<Backend> {
        let serves = |backend: &Backend| {
            !kube::services(self.tables().filter(|table| table.backend == *backend)).is_empty()
        };
        self.backends().into_iter().map(|(backend, _)| backend).filter(serves).collect()
    }
}
