//! When the two costliest kinds of probe are attached in watch mode, which runs for days.
//!
//! The kprobe that names the matching nftables rule fires for every packet on the machine. It is
//! attached only after netfilter has dropped a packet, and only briefly. Even on a node whose
//! network policies drop packets all day, it is detached most of the time.
//!
//! The FIB lookup tracepoints fire for every forwarded packet. They show the calls that fail for
//! lack of a route, which send no packet and so have no other symptom. They stay attached while the
//! packet rate is low, or some namespace has routes by which a call can fail. Otherwise they are attached at intervals.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tracer_model::{
    decision::Engine,
    record::{Point, Record},
    time::Time,
};

const RULES_FOR: Duration = Duration::from_secs(10);
const RULES_AT_MOST_EVERY: Duration = Duration::from_secs(120);
/// The node counts as busy above this many packets a second, and for `CALM_AFTER` afterwards.
const BUSY_PACKET_RATE: f64 = 10_000.0;
const CALM_AFTER: Duration = Duration::from_secs(5);
/// On a busy node the FIB tracepoints are attached for this long in each `ROUTES_EVERY`.
const ROUTES_FOR: Duration = Duration::from_secs(2);
const ROUTES_EVERY: Duration = Duration::from_secs(30);

/// Set by the thread that sees the records, and cleared by the node monitor, which attaches the
/// probe.
#[derive(Clone, Default)]
pub(super) struct NetfilterDropFlag(Arc<AtomicBool>);

impl NetfilterDropFlag {
    pub(super) fn note(&self, record: &Record) {
        if let Record::Observation(observation) = record
            && let Point::Drop(dropped) = &observation.context.point
            && !dropped.in_pod
            && dropped.engine() == Engine::Netfilter
        {
            self.0.store(true, Ordering::Relaxed);
        }
    }
}

#[derive(Default)]
pub(super) struct RuleProbeDutyCycle {
    pub drop_flag: NetfilterDropFlag,
    began: Option<Time>,
    is_on: bool,
}

impl RuleProbeDutyCycle {
    /// `Some(true)` to attach the probe now, `Some(false)` to detach it, and `None` for no change.
    pub(super) fn update(&mut self, now: Time) -> Option<bool> {
        let saw_drop = self.drop_flag.0.swap(false, Ordering::Relaxed);
        let age = self.began.map_or(Duration::MAX, |began| now.since(began));
        if saw_drop && age >= RULES_AT_MOST_EVERY {
            (self.began, self.is_on) = (Some(now), true);
        } else if self.is_on && age >= RULES_FOR {
            self.is_on = false;
        } else {
            return None;
        }
        Some(self.is_on)
    }
}

pub(super) struct RouteProbeDutyCycle {
    may_lack_route: Arc<AtomicBool>,
    /// The last count of packets, with its time.
    counted: Option<(Time, u64)>,
    /// When the current busy period began, and when the rate was last above the limit.
    busy: Option<(Time, Time)>,
}

impl RouteProbeDutyCycle {
    pub(super) fn new(may_lack_route: Arc<AtomicBool>) -> Self {
        Self { may_lack_route, counted: None, busy: None }
    }

    /// Whether the tracepoints should be attached now. `packets` is the running total.
    pub(super) fn is_on(&mut self, now: Time, packets: u64) -> bool {
        let (then, before) = self.counted.replace((now, packets)).unwrap_or((now, packets));
        // Two ticks can be so close that a few packets between them would look like a high rate.
        let seconds = now.since(then).as_secs_f64().max(0.05);
        if packets.saturating_sub(before) as f64 > BUSY_PACKET_RATE * seconds {
            self.busy = Some((self.busy.map_or(now, |(since, _)| since), now));
        }
        self.busy.take_if(|(_, last)| now.since(*last) >= CALM_AFTER);
        let Some((since, _)) = self.busy.filter(|_| !self.may_lack_route.load(Ordering::Relaxed))
        else {
            return true;
        };
        now.since(since).as_secs() % ROUTES_EVERY.as_secs() >= (ROUTES_EVERY - ROUTES_FOR).as_secs()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn route_probes_stay_on_at_a_low_packet_rate_and_cycle_at_a_high_one() {
        let (mut duty_cycle, mut packets) = (RouteProbeDutyCycle::new(Arc::default()), 0);
        let on = (0..80).filter(|&second| {
            packets += if (3..70).contains(&second) { 50_000 } else { 5000 };
            duty_cycle.is_on(Time(0) + Duration::from_secs(second), packets)
        });
        assert_eq!(Vec::from_iter(on), [0, 1, 2, 31, 32, 61, 62, 74, 75, 76, 77, 78, 79]);
    }

    #[test]
    fn endless_drops_keep_the_rule_probe_on_for_a_twelfth_of_the_time() {
        let mut duty_cycle = RuleProbeDutyCycle::default();
        assert_eq!(duty_cycle.update(Time(0)), None);
        let turns = (0..250).filter_map(|second| {
            duty_cycle.drop_flag.0.store(true, Ordering::Relaxed);
            Some((second, duty_cycle.update(Time(0) + Duration::from_secs(second))?))
        });
        assert_eq!(
            Vec::from_iter(turns),
            [(0, true), (10, false), (120, true), (130, false), (240, true)]
        );
    }
}
