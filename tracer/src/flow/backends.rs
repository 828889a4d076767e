//! How each backend has fared.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use tracer_model::{
    facts::Facts,
    net::{Endpoint, IfIndex},
};

use super::{Direction, Fate, Flow, Trip};

/// Flows to further backends are traced and judged, but have no row.
const MAX_ROWS: usize = 4096;

/// How requests get to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    OnThisNode,
    Tunnel { peer: IpAddr },
    Uplink(IfIndex),
}

#[derive(Clone, Debug)]
pub struct Backend {
    /// The address that clients called.
    pub service: Endpoint,
    /// The same, if nothing translated it.
    pub backend: Endpoint,
    pub attempts: u64,
    pub answered: u64,
    pub failed: u64,
    pub way: Option<Way>,
    handshakes: u32,
    handshake_total: Duration,
}

impl Backend {
    /// The mean time from a first request to its answer, as the node sees them.
    pub fn handshake(&self) -> Option<Duration> {
        self.handshake_total.checked_div(self.handshakes)
    }
}

/// What a flow has added to the table.
#[derive(Debug, Default)]
pub(super) struct Tally {
    backend: Option<Endpoint>,
    answered: bool,
    failed: bool,
    has_way: bool,
}

#[derive(Default)]
pub struct Backends(BTreeMap<(Endpoint, Endpoint), Backend>);

impl Backends {
    pub fn iter(&self) -> impl Iterator<Item = &Backend> {
        self.0.values()
    }

    pub fn of_service(&self, service: Endpoint) -> impl Iterator<Item = &Backend> {
        self.iter().filter(move |row| row.service == service)
    }

    /// Adds a row of another node's table.
    pub fn add(&mut self, new: Backend) {
        let Some(row) = self.0.get_mut(&(new.service, new.backend)) else {
            return self.0.extend((new.attempts > 0).then_some(((new.service, new.backend), new)));
        };
        row.attempts += new.attempts;
        row.answered += new.answered;
        row.failed += new.failed;
        if let Some(sum) = row.handshakes.checked_add(new.handshakes).filter(|_| new.answered > 0) {
            row.handshakes = sum;
            row.handshake_total = row.handshake_total.saturating_add(new.handshake_total);
        }
    }

    pub fn count(&mut self, flow: &mut Flow, trip: &Trip, facts: &Facts) {
        // A lone reset is no attempt, and does not even tell which end is the server.
        if flow.tally.backend.is_none() && trip.transport.tcp_flags().rst() {
            return;
        }
        let way = match (&trip.fate, trip.tunnel) {
            _ if flow.tally.has_way || trip.direction == Direction::Reply => None,
            (_, Some(tunnel)) => Some(Way::Tunnel { peer: tunnel.outer.dst }),
            (Fate::Left(link), _) if !facts.is_pod_link(*link) => Some(Way::Uplink(*link)),
            _ if trip.arrived() => Some(Way::OnThisNode),
            _ => None,
        };
        let newly_answered = flow.progress.answered && !flow.tally.answered;
        let moved = !flow.tally.answered && flow.tally.backend != Some(flow.backend());
        if !(moved || newly_answered || way.is_some()) {
            return;
        }
        let Some(row) = self.row(flow) else { return };
        row.way = way.or(row.way);
        flow.tally.has_way |= way.is_some();
        if newly_answered {
            flow.tally.answered = true;
            row.answered += 1;
            if let Some(took) = flow.progress.handshake.filter(|_| row.handshakes < u32::MAX) {
                row.handshakes += 1;
                row.handshake_total = row.handshake_total.saturating_add(took);
            }
        }
    }

    pub fn fail(&mut self, flow: &mut Flow) {
        if let Some(row) = self.row(flow) {
            row.failed += u64::from(!std::mem::replace(&mut flow.tally.failed, true));
        }
    }

    /// The flow's row. A flow whose backend is learnt late takes its attempt along.
    fn row(&mut self, flow: &mut Flow) -> Option<&mut Backend> {
        let service = flow.service();
        let settled = flow.tally.answered || flow.tally.failed;
        let backend = flow.tally.backend.filter(|_| settled).unwrap_or(flow.backend());
        let before = flow.tally.backend.replace(backend);
        let moved = before != Some(backend);
        if let Some(key) = before.filter(|_| moved).map(|before| (service, before))
            && let Some(row) = self.0.get_mut(&key)
        {
            row.attempts = row.attempts.saturating_sub(1);
            if row.attempts == 0 {
                self.0.remove(&key);
            }
        }
        if self.0.len() >= MAX_ROWS && !self.0.contains_key(&(service, backend)) {
            return None;
        }
        let row = self.0.entry((service, backend)).or_insert(Backend {
            service,
            backend,
            attempts: 0,
            answered: 0,
            failed: 0,
            way: None,
            handshakes: 0,
            handshake_total: Duration::ZERO,
        });
        row.attempts += u64::from(moved);
        Some(row)
    }
}
