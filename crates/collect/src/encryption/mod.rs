//! WireGuard and IPsec: their peers, policies and states, as far as traced packets meet them.
//!
//! The kernel's answers hold keys. None is ever copied out of the buffer that it was received in.

mod faults;
mod ipsec;
mod wireguard;
mod xfrm;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use ipsec::Ipsec;
use tracer_common::{EventHeader, EventSource};
use tracer_model::{
    bounded_map::BoundedMap,
    facts::Facts,
    net::IfIndex,
    record::{Fact, LinkKind, Observation, Point},
    time::Time,
};
use wireguard::Device;

use crate::{
    collector::{Collector, Decoded, Stream},
    event::RawEvent,
    probe::{self, Modules},
    throttle::Throttle,
};

/// A way through a tunnel is in use for this long after its last packet.
const IN_USE: Duration = Duration::from_secs(6);
const MAX_WAYS: usize = 1024;
/// A device is read again after this long, and at once while a way lacks a session that is younger than that.
const READ_EVERY: Duration = Duration::from_secs(1);
const FRESH_SESSION: Duration = Duration::from_secs(130);
/// Of the drops of one peer's packets, one in this time is explained.
const DROP_EVERY: Duration = Duration::from_millis(100);

pub(crate) struct Encryption {
    ipsec: Ipsec,
    devices: BTreeMap<IfIndex, (Time, Device)>,
    device_reads: Throttle,
    /// When a packet last took each way through a WireGuard device.
    ways: BoundedMap<(IfIndex, IpAddr), Time, MAX_WAYS>,
    /// The peers that traced packets have been encrypted for, and when one's packet was last seen dropped.
    peers: BoundedMap<IpAddr, Time, MAX_WAYS>,
}

impl Encryption {
    pub(crate) fn new(modules: Modules) -> Self {
        let (devices, ways, peers) = Default::default();
        Self {
            ipsec: Ipsec::new(modules),
            devices,
            device_reads: Throttle::new(20, 20),
            ways,
            peers,
        }
    }

    fn note_peer(&mut self, peer: IpAddr) {
        if self.peers.get(&peer).is_none() {
            self.peers.insert(peer, Time::default());
        }
    }

    /// Puts a way into the stream, from a reading of its device that is no older than this.
    fn tell_way(
        &mut self,
        (link, address): (IfIndex, IpAddr),
        time: Time,
        age: Duration,
        stream: &mut Stream,
    ) {
        let is_fresh =
            matches!(self.devices.get(&link), Some((read, _)) if time.since(*read) < age);
        if !is_fresh && let Some(read) = self.device_reads.run(|| Device::read(link)) {
            match read {
                Ok(device) => drop(self.devices.insert(link, (time, device))),
                Err(error) => log::warn!("cannot read WireGuard's peers: {error}"),
            }
        }
        let Some(mut way) = self.devices.get(&link).map(|(_, device)| device.way(link, address))
        else {
            return;
        };
        // WireGuard's `walltime_last_handshake` is compared with the times of packets.
        if let Some(then) = way.peer.as_mut().and_then(|peer| peer.last_handshake.as_mut()) {
            *then = stream.clock_offsets.trace_time(*then, time);
        }
        if let Some(endpoint) = way.peer.and_then(|peer| peer.endpoint) {
            self.note_peer(endpoint.ip());
        }
        stream.fact(time, Fact::WireGuard(way));
    }

    /// Whether the drop of a tunnel's own packet is one to explain.
    fn is_of_interest(&mut self, observation: &Observation, facts: &Facts) -> bool {
        let (outer, time) = (observation.headers.tuple, observation.context.time);
        let peer = if facts.is_local(outer.dst) { outer.src } else { outer.dst };
        let Some(last) = self.peers.get(&peer).filter(|last| time.since(**last) >= DROP_EVERY)
        else {
            return false;
        };
        *last = time;
        true
    }
}

impl Collector for Encryption {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        if event.source != EventSource::Decrypted {
            return None;
        }
        self.ipsec.note_decrypted(event);
        Some(Decoded::Nothing)
    }

    fn amend(&mut self, event: &RawEvent, observation: &mut Observation, facts: &Facts) {
        if !event.has(EventHeader::UNFOLLOWED) {
            self.ipsec.amend(event, observation);
        } else if self.is_of_interest(observation, facts) {
            observation.context.esp = Some(ipsec::esp_of(observation));
        }
    }

    fn packet(&mut self, observation: &mut Observation, stream: &mut Stream) {
        let at = &observation.context;
        if let (Point::Egress, Some(esp)) = (&at.point, at.esp) {
            self.note_peer(esp.outer.dst);
        }
        let Some(link) =
            at.link.filter(|_| stream.facts.link_is(at.link, |kind| *kind == LinkKind::WireGuard))
        else {
            return;
        };
        let address = match at.point {
            Point::Ingress => observation.headers.wire().src,
            Point::Egress => observation.headers.wire().dst,
            _ => return,
        };
        if self.ways.put((link, address), at.time).is_none() {
            self.tell_way((link, address), at.time, Duration::ZERO, stream);
        }
    }

    fn explain_drop(&mut self, observation: &mut Observation, stream: &mut Stream) {
        self.ipsec.explain_drop(observation, &stream.facts);
    }

    fn tick(&mut self, time: Time, stream: &mut Stream) {
        while self.ways.peek_lru().is_some_and(|(_, used)| time.since(*used) >= IN_USE) {
            self.ways.pop_lru();
        }
        self.devices.retain(|_, (read, _)| time.since(*read) < IN_USE * 10);
        let in_use: BTreeSet<_> = self.ways.iter().map(|(key, _)| *key).collect();
        for (link, address) in in_use {
            let handshake = stream
                .facts
                .wireguard_route(link, address)
                .and_then(|way| way.peer?.last_handshake);
            let has_session = matches!(handshake, Some(then) if time.since(then) < FRESH_SESSION);
            self.tell_way(
                (link, address),
                time,
                if has_session { READ_EVERY } else { Duration::ZERO },
                stream,
            );
        }
    }
}

/// The node's encrypted tunnels, for a check-up. What cannot be read is left out.
#[derive(Default)]
pub struct EncryptionSurvey {
    /// Each WireGuard device's port, and for each of its peers the time of the last handshake.
    pub wireguard: BTreeMap<IfIndex, (u16, Vec<Option<Time>>)>,
    pub ipsec_policies: usize,
    pub ipsec_states: usize,
}

pub fn survey_encryption(facts: &Facts) -> EncryptionSurvey {
    let mut survey = EncryptionSurvey::default();
    for link in facts.links().into_iter().filter(|link| link.kind == LinkKind::WireGuard) {
        if let Ok(Device { port, peers }) = Device::read(link.index) {
            survey.wireguard.insert(
                link.index,
                (port, peers.iter().map(|(peer, _)| peer.last_handshake).collect()),
            );
        }
    }
    if matches!(probe::modules(), Ok(modules) if modules.has("xfrm_user"))
        && let Ok(tables) = xfrm::Tables::read()
    {
        survey.ipsec_policies = tables.policies.len();
        survey.ipsec_states = tables.states.iter().filter(|state| state.has_keys).count();
    }
    survey
}
