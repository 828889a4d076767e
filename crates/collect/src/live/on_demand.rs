//! Attaches the probes that only some nodes need.
//!
//! Third-party BPF programs, netkit, macvlan and ipvlan can all move or refuse traffic where
//! viptrace's tc programs do not see it. The probes that fill those gaps fire for every packet or
//! system call on the machine. So each is attached when the node first has such a feature, and then
//! stays attached. Only `sys_exit` is detached again, if it was attached for an ip rule or the like that has gone.

use anyhow::{Context, Result};
use rustc_hash::FxHashSet;
use tracer_common::Prefilter;
use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{Fact, Hook, Link, LinkKind, MissingProbe, Namespace},
};

use crate::{
    bpf_programs::{self, AttachmentReader},
    links,
    probe::{LoadedKinds, Modules, ProgramType, Tracer, missing_probe},
    sockets::{self, NetnsResolver, RefusalScanner},
    throttle::Throttle,
};

pub(super) struct OnDemandProbes {
    pub refusals: RefusalScanner,
    loaded: LoadedKinds,
    reader: AttachmentReader,
    scans: Throttle<900, 500>,
    /// The XDP, tc and netkit hooks at which a third-party program has been seen, on any interface.
    hooks: FxHashSet<Hook>,
    namespaces: NetnsResolver,
    /// The pods in whose namespace attaching a tc program has been tried, by their host-side veth.
    tried_pods: FxHashSet<IfIndex>,
    has_reported_failure: bool,
}

impl OnDemandProbes {
    pub(super) fn new(modules: Modules, is_watch: bool) -> Self {
        let (loaded, reader, scans, hooks, namespaces, tried_pods) = Default::default();
        let refusals = RefusalScanner::new(modules, is_watch);
        Self {
            refusals,
            loaded,
            reader,
            scans,
            hooks,
            namespaces,
            tried_pods,
            has_reported_failure: false,
        }
    }

    /// Scans for third-party BPF programs. Returns facts only for hooks at which none was known.
    pub(super) fn scan(&mut self, facts: &Facts) -> Vec<Fact> {
        let had_socket_programs = self.has_socket_programs();
        self.loaded.refresh();
        let has_first = self.has_socket_programs() && !had_socket_programs;
        let mut new_facts = Vec::from_iter(has_first.then_some(Fact::SocketPrograms));
        let may_have_more = self.loaded.has(ProgramType::BPF_PROG_TYPE_SCHED_CLS)
            || self.loaded.has(ProgramType::BPF_PROG_TYPE_XDP);
        // Once programs are known in both directions, the scan of all interfaces is not repeated.
        let has_all =
            [Hook::AFTER_INGRESS, Hook::AFTER_EGRESS].iter().all(|hooks| self.has_any(hooks));
        if may_have_more
            && !has_all
            && let Some(start) = self.scans.begin()
        {
            let known = self.hooks.clone();
            for link in facts.links() {
                let programs = self.reader.link(link).map(|it| it.programs).unwrap_or_default();
                if programs.iter().any(|program| !known.contains(&program.hook)) {
                    self.hooks.extend(programs.iter().map(|program| program.hook));
                    new_facts.push(Fact::Programs(link.index, programs));
                }
            }
            self.scans.end(start);
        }
        new_facts
    }

    /// Attaches the probes that the node now needs, and returns those that could not be attached.
    pub(super) fn attach(
        &mut self,
        tracer: &mut Tracer,
        facts: &Facts,
        stacked: &[Link],
    ) -> Result<Vec<MissingProbe>> {
        let has_netkit = facts.links().iter().any(|link| facts.is_netkit_pod(link.index));
        // Only a program at tc ingress can call `bpf_redirect_peer`.
        let may_redirect = self.has_any(&[Hook::TcxIngress, Hook::TcIngress]);
        let has_socket_programs = self.has_socket_programs();
        let has_kprobes = tracer.optional.has_kprobes();
        let has_egress_programs = self.has_any(Hook::AFTER_EGRESS);
        let has_unseen_denials = has_socket_programs && !has_kprobes;
        let needs_sys_exit = has_unseen_denials || self.refusals.has_found_any();
        let features = [
            (Prefilter::DENIALS_AT_EXIT, has_unseen_denials),
            (Prefilter::FAILURES_AT_EXIT, self.refusals.has_found_any()),
            (Prefilter::STACKED, !stacked.is_empty()),
            (Prefilter::LINK_PROGRAMS, has_egress_programs || self.has_any(Hook::AFTER_INGRESS)),
            (Prefilter::SOCKET_PROGRAMS, has_socket_programs && tracer.knows_hooks()),
        ];
        for (feature, _) in features.into_iter().filter(|(_, is_there)| *is_there) {
            tracer.conditions.add_feature(feature)?;
        }
        let sees_into_pods = !has_kprobes && tracer.tc.has_tcx();
        let has_tapped = tracer.tc.has_tapped();
        let is_unseen = !stacked.is_empty() || has_netkit || has_tapped || has_egress_programs;
        let probes = [
            (links::TRANSMIT, is_unseen),
            (links::RECEIVE, has_tapped),
            (bpf_programs::VETH_PEER, may_redirect && !sees_into_pods),
            (bpf_programs::NETKIT_PEER, may_redirect && !sees_into_pods && has_netkit),
            (sockets::HOOK_RESULT, has_socket_programs && has_kprobes),
            (sockets::CALL_RESULT, needs_sys_exit),
        ];
        let needed = probes.into_iter().filter(|(_, is_needed)| *is_needed);
        let mut missing: Vec<_> =
            needed.filter_map(|(probe, _)| tracer.attach_once(probe)).collect();
        tracer.set_attached(&[sockets::CALL_RESULT], needs_sys_exit)?;
        if may_redirect && sees_into_pods {
            missing.extend(self.attach_in_pods(tracer, facts));
        }
        Ok(missing)
    }

    /// Attaches a TCX program to each pod's own end of its veth pair. `bpf_redirect_peer` skips the
    /// egress hook of the host's end, so without kprobes this is the only place to see such a
    /// packet.
    fn attach_in_pods(&mut self, tracer: &mut Tracer, facts: &Facts) -> Option<MissingProbe> {
        self.tried_pods.retain(|&link| facts.link(link).is_some());
        let mut failure = None;
        for link in facts.links() {
            let is_ready = link.kind == LinkKind::Pair && link.up && facts.is_pod_link(link.index);
            if !is_ready || !self.tried_pods.insert(link.index) {
                continue;
            }
            let outcome = self.namespaces.open(Namespace::Pod(link.index), facts).and_then(|pod| {
                let (namespace, own) =
                    pod.file.zip(pod.own_link).context("its interface has no peer")?;
                tracer.attach_in_pod(link.index, &namespace, own)
            });
            failure = failure.or(outcome.err().filter(|_| !sockets::is_gone(link.index)));
        }
        let failure = failure.filter(|_| !self.has_reported_failure)?;
        self.has_reported_failure = true;
        let reason = format!("a pod cannot be entered: {failure:#}");
        let missing = missing_probe("tc in pods", &reason, bpf_programs::PEER_REDIRECTS);
        tracer.probes.missing.push(missing.clone());
        Some(missing)
    }

    fn has_any(&self, hooks: &[Hook]) -> bool {
        hooks.iter().any(|hook| self.hooks.contains(hook))
    }

    fn has_socket_programs(&self) -> bool {
        self.loaded.has(ProgramType::BPF_PROG_TYPE_CGROUP_SOCK_ADDR)
    }
}
