//! What can be said of the rules with no packet to explain.

use tracer_model::rule::{Backend, Trail};

use super::{Hooked, Rulebook, trail::trail};
use crate::{
    Hook, Packet,
    eval::{Fate, Outcome, Partial, View, Walk},
    kube,
};

impl Rulebook {
    /// The policy that is sure to drop a packet on its way through the node, as no rule can accept it.
    pub fn fatal_policy(&self, packet: &Packet) -> Option<Trail> {
        let mut mark = Partial::host(packet.mark);
        for hook in [Hook::Prerouting, Hook::Forward] {
            let view = View::new(packet, Some(hook));
            for hooked in self.hooked(hook, packet).into_iter().filter(Hooked::at_ip_layer) {
                let walk = Walk::run(self.judge(hooked.table, &view), hooked.chain, mark, None);
                let passed = walk.outcomes.iter().filter(|outcome| outcome.fate != Fate::Drop);
                let by_policy = |outcome: &Outcome| outcome.rule.is_none();
                match passed.map(|outcome| outcome.mark).reduce(Partial::join) {
                    Some(after) => mark = after,
                    None if walk.complete() && walk.outcomes.iter().any(by_policy) => {
                        return trail(self.judge(hooked.table, &view), hooked.chain, &[], None);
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
