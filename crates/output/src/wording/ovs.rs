//! Open vSwitch's flows and its daemon.

use tracer_model::{
    net::Direction,
    record::{Acl, AclOwner, FlowAuthor, LoadBalancer, OvsDaemon, OvsEnd, OvsState, OvsVerdict},
};

use super::{
    draft::{Draft, counted},
    reasons::FLOWS,
};

const FIND_SOCKETS: &str = "run viptrace where it can open ovs-vswitchd's socket, or set OVS_RUNDIR to that socket's folder";

impl Draft<'_> {
    /// Says where the packet came from, and returns a word for it.
    fn entered_ovs(self) -> (Self, &'static str) {
        let (witness, source) = (self.witness, self.source());
        let draft =
            if witness.direction == Direction::Original { self.translation() } else { self };
        let tunnel =
            witness.came_in.map(|it| format!(" in {} from {}", it.kind.title(), it.outer.src));
        let draft = draft.packet(format!("came from {source}{}", tunnel.unwrap_or_default()));
        (draft, if witness.direction == Direction::Reply { "reply" } else { "packet" })
    }

    pub(super) fn ovs_drop(self, verdict: &OvsVerdict) -> Self {
        let (draft, what) = self.entered_ovs();
        let OvsVerdict { bridge, table, .. } = verdict;
        let logical_flow = verdict.logical_flow.as_ref().map(|flow| {
            format!(
                "OVN's logical flow in {}, priority {}: {} → {}",
                flow.stage, flow.priority, flow.matches, flow.actions
            )
        });
        let draft = draft.rule(format!("{bridge}: {verdict}")).rule(logical_flow);
        let place = match &verdict.logical_flow {
            Some(flow) => format!("table {table} of {bridge} ({})", flow.stage),
            None => format!("table {table} of {bridge}"),
        };
        let to = draft.witness.tuple.dst;
        let flows = format!("ovs-ofctl dump-flows {bridge} table={table}");
        let is_last_resort = matches!(&verdict.flow, Some(flow) if flow.matches.is_empty());
        let lacking = format!(
            "see which flow the table lacks for it ({flows}), and why the CNI's agent has not written that"
        );
        match (&verdict.author, &verdict.end) {
            (Some(FlowAuthor::Acl(acl)), _) => draft.acl_drop(acl, what),
            (Some(FlowAuthor::EmptyLoadBalancer(balancer)), _) => draft.empty_load_balancer(balancer),
            (None, OvsEnd::TableMiss) => draft
                .message(format!("no flow in {place} matches the {what}, so Open vSwitch dropped it"))
                .fix(lacking),
            (None, OvsEnd::Drop) if is_last_resort => draft
                .message(format!("the {what} matched only the catch-all flow in {place}, which dropped it"))
                .fix(lacking),
            (None, OvsEnd::Drop) => draft
                .message(format!("an OpenFlow flow in {place} dropped the {what}"))
                .fix(format!("find the policy behind that flow ({flows}), and allow this traffic there")),
            (None, OvsEnd::Failed(words)) => draft
                .message(format!("a flow in {place} has an action that cannot be carried out: {words}"))
                .fix(format!(
                    "hold the flow against the bridge's ports and groups (ovs-ofctl show {bridge}, and dump-groups); \
                     if it has outlived its pod, restart the CNI's agent"
                )),
            (None, OvsEnd::Unresolved) => draft
                .message(format!("OVN's router has no MAC address for {to}, or for its next hop, and the {what} went no further"))
                .fix("if that is a pod's address, check that the pod still exists (kubectl get endpointslices); otherwise, that the next hop is up"),
            (None, OvsEnd::Controller) => draft
                .message(format!("a flow in {place} handed the {what} to the controller, and it went no further"))
                .fix("read the controller's log: it gets the packets that it is to log or to reject"),
        }
    }

    fn acl_drop(self, acl: &Acl, what: &str) -> Self {
        let verb = if acl.rejects { "rejected" } else { "dropped" };
        let named =
            acl.name.as_ref().map_or("an OVN ACL".to_owned(), |name| format!("the OVN ACL {name}"));
        let draft = self.rule(format!("{named} matches {}", acl.matches));
        match &acl.owner {
            Some(AclOwner::NetworkPolicy(policy)) => draft
                .message(format!("the network policy {policy} {verb} the {what}"))
                .fix("allow this traffic in that policy, or in another that selects the same pod"),
            Some(AclOwner::DefaultDeny(namespace)) => draft
                .message(format!("no network policy in the namespace \"{namespace}\" allows the {what}, so it was {verb}"))
                .fix(format!("allow this traffic in a policy that selects the pod (kubectl get networkpolicy -n {namespace})")),
            Some(AclOwner::Other { kind, name }) => draft
                .message(format!("the {kind} {name} {verb} the {what}"))
                .fix(format!("allow this traffic in that {kind}")),
            None => draft
                .message(format!("{named} {verb} the {what}"))
                .fix("find the policy behind that ACL (ovn-nbctl list ACL), and allow this traffic there"),
        }
    }

    fn empty_load_balancer(self, balancer: &LoadBalancer) -> Self {
        let LoadBalancer { address, name, service } = balancer;
        let service = service.as_ref().map_or(address.to_string(), ToString::to_string);
        self.message(format!("{service} has no ready endpoint"))
            .node(format!("OVN's load balancer {name} has no backend for {address}"))
            .fix(
                "see why its pods are not ready (kubectl describe pod), that the service's selector matches them \
                 (kubectl get endpointslices), and whether its traffic policy is Local",
            )
    }

    /// Says why ovs-vswitchd named no flow, and how to find it.
    fn unasked(self, daemon: Option<OvsDaemon>) -> Self {
        const READ_LOG: &str = "see why ovs-vswitchd is down, in its log";
        let (state, fix) = match daemon {
            Some(OvsDaemon::OutOfReach) => ("ovs-vswitchd's socket was not found", FIND_SOCKETS),
            Some(OvsDaemon::NotRunning) => ("ovs-vswitchd is not running", READ_LOG),
            Some(OvsDaemon::Hung) => ("ovs-vswitchd does not answer", READ_LOG),
            Some(OvsDaemon::Answers) | None => {
                return self.also("ovs-vswitchd named no flow that drops it".to_owned()).fix(FLOWS);
            }
        };
        self.also(format!("{state}, so it could not be asked why")).fix(fix)
    }

    pub(super) fn unread_flow(self, daemon: Option<OvsDaemon>) -> Self {
        let (draft, what) = self.entered_ovs();
        draft.message(format!("Open vSwitch's flows dropped the {what}")).unasked(daemon)
    }

    /// For a packet that was last seen inside Open vSwitch.
    pub(super) fn lost_in_ovs(self, daemon: Option<OvsDaemon>) -> Self {
        self.message("a packet went into Open vSwitch, and was not seen to come out")
            .also(
                "the kernel does not report every packet that Open vSwitch's flows drop".to_owned(),
            )
            .unasked(daemon)
    }

    pub(super) fn upcall_lost(self, state: Option<OvsState>) -> Self {
        let (draft, what) = self.entered_ovs();
        let lost = state.and_then(|state| state.lost_upcalls).filter(|lost| *lost > 0);
        let draft = draft
            .certain()
            .seen(format!(
                "the datapath had no flow for the {what}, and only ovs-vswitchd can give it one"
            ))
            .node(lost.map(|lost| format!("the datapath has lost {}", counted(lost, "upcall"))));
        match state.map(|state| state.daemon) {
            Some(OvsDaemon::NotRunning) => draft
                .message("ovs-vswitchd is not running, so Open vSwitch passes no new connection")
                .fix("start it, and find in its log why it ended; the CNI's agent then has to write its flows again"),
            Some(OvsDaemon::Hung) => draft
                .message("ovs-vswitchd does not answer, and Open vSwitch passes no new connection")
                .fix("see whether it is stopped or starved of processor time; if it stays so, restart it"),
            Some(OvsDaemon::Answers) => draft
                .message(format!("ovs-vswitchd did not take the {what} from the datapath"))
                .fix("see whether it keeps up (ovs-appctl upcall/show, ovs-dpctl show), or has just restarted"),
            Some(OvsDaemon::OutOfReach) | None => draft
                .message(format!("Open vSwitch's datapath could not hand the {what} to ovs-vswitchd"))
                .fix("check that ovs-vswitchd is running and keeps up"),
        }
    }
}
