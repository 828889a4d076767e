//! Sorts a failure's cause into the few ways of ending that the objects can account for.

use tracer_intent::Stop;
use tracer_model::{
    finding::{Cause, Code, Culprit, DropNote, Finding, Flaw, LastSeen, RuleEffect, Witness},
    net::Direction,
    packet::Transport,
    record::{Acl, CiliumDrop, FlowAuthor},
    rule::Purpose,
    time::Time,
};

use crate::diagnosis::Diagnosis;

/// Cilium's `DROP_POLICY` and `DROP_POLICY_DENY`.
const CILIUM_POLICY_DROPS: [u8; 2] = [133, 181];

/// What a diagnosis and a finding have in common. Its times are by its node's clock.
#[derive(Clone, Copy)]
pub(crate) struct FailureView<'a> {
    pub cause: &'a Cause,
    pub witness: &'a Witness,
    pub culprit: Option<&'a Culprit>,
    pub first_seen: Time,
    pub last_seen: Time,
}

impl<'a> FailureView<'a> {
    pub(crate) fn of_diagnosis(diagnosis: &'a Diagnosis) -> Self {
        let Diagnosis { ref candidate, ref witness, first_seen, last_seen, .. } = *diagnosis;
        Self { cause: &candidate.cause, witness, culprit: None, first_seen, last_seen }
    }

    /// `lead` is how far its node's clock is ahead of the common one, in nanoseconds.
    pub(crate) fn of_finding(finding: &'a Finding, lead: i64) -> Option<Self> {
        let [first_seen, last_seen] = [finding.first_seen, finding.last_seen]
            .map(|it| Time(it.0.saturating_add_signed(lead)));
        let (witness, culprit) = (finding.witness.as_ref()?, finding.culprit.as_deref());
        Some(Self { cause: &finding.cause, witness, culprit, first_seen, last_seen })
    }

    /// `None` unless it is a call's first packet that failed.
    pub(super) fn stop(&self) -> Option<Stop> {
        let is_first =
            !matches!(self.witness.transport, Transport::Tcp { flags, .. } if !flags.syn());
        (is_first && self.witness.direction == Direction::Original).then(|| self.ending())
    }

    /// Whether it may come of the state of the server, at any point in a connection.
    pub(super) fn is_servers(&self) -> bool {
        use Code::*;
        let is_unprogrammed = matches!(self.cause, Cause::PodNotProgrammed { .. });
        self.ending().found_no_server()
            || is_unprogrammed
            || matches!(
                self.cause.code(),
                ConnectionReset | ConnectionClosed | RequestUnanswered | AcceptQueueFull
            )
    }

    fn ending(&self) -> Stop {
        match (self.cause, self.culprit.map(|it| &it.flaw)) {
            (Cause::Rule(rule), _) => match &rule.rule_path.purpose {
                Some(Purpose::Policies(_)) => Stop::PolicyEngine,
                _ => Stop::by_rule(&rule.rule_path.table, &rule.rule_path.rule.chain),
            },
            (Cause::OvsDrop(verdict), _)
                if matches!(verdict.author, Some(FlowAuthor::Acl(Acl { owner: Some(_), .. }))) =>
            {
                Stop::PolicyEngine
            }
            (Cause::BpfDrop { drop, .. }, _) => match drop.cilium {
                Some(CiliumDrop { reason, .. }) if CILIUM_POLICY_DROPS.contains(&reason) => {
                    Stop::PolicyEngine
                }
                _ => Stop::Filter,
            },
            (Cause::PodNotProgrammed { .. } | Cause::NeverArrived { .. }, _) => Stop::Other,
            (_, Some(Flaw::Rule { rule, effect: RuleEffect::Drops(Direction::Original) })) => {
                Stop::by_rule(&rule.table, &rule.chain)
            }
            (Cause::KernelDrop(DropNote::Flooded { .. }), _) => Stop::NoHost,
            (cause, _) if matches!(cause.code(), Code::NeighbourFailed | Code::NoRoute) => {
                Stop::NoHost
            }
            // That the network outside knows no way back is itself only a guess.
            (cause, _) if cause.code() == Code::NotMasqueraded => Stop::Unseen,
            (_, Some(_)) => Stop::Other,
            (Cause::PortClosed { .. }, _) => Stop::NoListener,
            // The pod has had the packet, so no policy has kept it away.
            (Cause::NoReply { .. }, _) if self.is_delivered() => Stop::NoHost,
            (
                Cause::NoReply { .. }
                | Cause::TunnelSilent { fault: None, .. }
                | Cause::RemoteFirewall(_),
                _,
            ) => Stop::Unseen,
            (cause, _) if cause.code() == Code::RuleDrop => Stop::Filter,
            _ => Stop::Other,
        }
    }

    fn is_delivered(&self) -> bool {
        matches!(self.witness.last_seen, LastSeen::DeliveredToPod | LastSeen::DeliveredToNode)
    }
}
