//! Joins an application's call, which a rule in its pod hands to a sidecar, to the sidecar's onward call.
//!
//! No packet ties the two together. They are taken for one if another process of the same pod calls the same
//! destination, or one of that service's endpoints, just afterwards.

use std::{collections::VecDeque, time::Duration};

use tracer_model::{
    facts::Facts,
    finding::FlowId,
    record::{Call, CallState, PodSide},
};

use crate::flow::{Disposition, Flow, Hop, Packet, ProxiedCall};

/// A proxy that reads a request first calls on only when it has that. One that has a connection to reuse never does.
const ONWARD_WITHIN: Duration = Duration::from_secs(2);
const MAX_WAITING: usize = 256;

#[derive(Default)]
pub(crate) struct Sidecars(VecDeque<(FlowId, Call)>);

impl Sidecars {
    pub(super) fn note_packet(
        &mut self,
        flow: &mut Flow,
        packet: &Packet,
        hop: &Hop,
        facts: &Facts,
    ) {
        let Some(call) = packet.call.as_deref().filter(|_| packet.is_new_sending()) else { return };
        self.0.retain(|(_, earlier)| call.time.since(earlier.time) < ONWARD_WITHIN);
        match hop.disposition {
            Disposition::Unsent(CallState::Established)
                if facts
                    .redirect(call.namespace, PodSide::Outbound, call.tuple.destination())
                    .is_some() =>
            {
                self.0.truncate(MAX_WAITING - 1);
                self.0.push_front((flow.id, call.clone()));
            }
            Disposition::Unsent(_) => {}
            _ => {
                let place = self.0.iter().position(|(_, earlier)| is_onward(earlier, call, facts));
                flow.proxied = place.and_then(|it| self.0.remove(it)).map(|(flow, earlier)| {
                    let (called, after) =
                        (earlier.tuple.destination(), call.time.since(earlier.time));
                    Box::new(ProxiedCall { flow, process: earlier.process, called, after })
                });
            }
        }
    }
}

fn is_onward(earlier: &Call, call: &Call, facts: &Facts) -> bool {
    let (called, onward) = (earlier.tuple.destination(), call.asked().destination());
    let is_endpoint = || {
        let Some(service) = facts.service_at(called) else { return false };
        let port = service.port_at(called);
        service.endpoints.iter().any(|it| port.and_then(|port| it.serving(port)) == Some(onward))
    };
    let pid = |call: &Call| call.process.as_ref().map(|it| it.pid);
    earlier.namespace == call.namespace
        && pid(earlier) != pid(call)
        && (called == onward || is_endpoint())
}
