//! What has lately been answered in spite of each claim.

use std::{net::IpAddr, ops::Range, time::Duration};

use tracer_model::{
    bounded_map::BoundedMap,
    finding::{FlowId, NoAnswerClaim},
    time::Time,
};

use crate::{diagnosis::RoundTrip, ids::NodeId};

/// Answers that are further apart than this are no regular traffic.
pub(super) const REGULAR: Duration = Duration::from_secs(30);
/// A request is sent a second time within this.
pub(super) const PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Answers {
    /// The round trip whose request was sent last.
    pub flow: FlowId,
    pub sent: Time,
    /// When the latest answer came.
    pub answered: Time,
    /// The longest of the recent gaps between answers.
    pub gap: Duration,
    /// The latest time without any, from the last request that got through to the next answer.
    pub pause: Range<Time>,
    /// A watch has stopped sampling a flow that was being answered, and so would not see its answers.
    pub has_unsampled_flow: bool,
    /// The first address that has been silent since the latest answer.
    pub silent: Option<IpAddr>,
}

#[derive(Default)]
pub(super) struct RoundTrips {
    /// These are apart, so that calls to many addresses do not push out what is known of a tunnel.
    tunnels: BoundedMap<(NodeId, NoAnswerClaim), Answers, 2048>,
    others: BoundedMap<(NodeId, NoAnswerClaim), Answers, 2048>,
}

impl RoundTrips {
    pub(super) fn get(&mut self, node: NodeId, claim: NoAnswerClaim) -> Option<&mut Answers> {
        self.table(claim).get(&(node, claim))
    }

    fn table(
        &mut self,
        claim: NoAnswerClaim,
    ) -> &mut BoundedMap<(NodeId, NoAnswerClaim), Answers, 2048> {
        match claim {
            NoAnswerClaim::Tunnel(_) | NoAnswerClaim::TunnelDevice(_) => &mut self.tunnels,
            _ => &mut self.others,
        }
    }

    pub(super) fn note(&mut self, node: NodeId, trip: &RoundTrip) {
        let RoundTrip { claim, flow, sent, answered, .. } = *trip;
        let known = self.table(claim).get_or_insert_mut((node, claim), || Answers {
            flow,
            sent,
            answered,
            gap: Duration::ZERO,
            pause: Time::default()..answered,
            has_unsampled_flow: false,
            silent: None,
        });
        let gap = answered.since(known.answered);
        if gap >= PAUSE {
            known.pause = known.sent..answered;
        }
        if gap <= REGULAR {
            // An old gap fades with time and not with each answer, since answers come in bursts.
            known.gap = gap.max(known.gap.saturating_sub(gap / 4));
        }
        if sent > known.sent {
            (known.flow, known.sent) = (flow, sent);
        }
        (known.answered, known.silent) = (known.answered.max(answered), None);
    }
}
