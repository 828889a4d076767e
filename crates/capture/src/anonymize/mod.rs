//! Replaces the addresses and names in records, so that a capture can be published. Pure.
//!
//! Every replacement is a function of the [`Key`] and the original alone. So records need no second
//! pass, and captures that share a key still join. What is kept is what is known to be harmless: bytes
//! and words that nothing here recognises are scrambled or dropped.
//!
//! Records are rebuilt field by field, without `..`, so that a new field does not compile until it is
//! dealt with.

mod address;
mod allowlist;
mod cluster;
mod dns;
mod encryption;
mod fact;
mod filter;
mod key;
mod name;
mod neighbour;
mod objects;
mod observation;
mod ovs;
mod packet;
mod program;
mod rule;
mod ruleset;
mod ruleset_constant;
mod ruleset_layout;
mod ruleset_set;
#[cfg(test)]
mod ruleset_tests;
mod snapshot;
mod socket;
mod text;

use std::{cell::RefCell, net::IpAddr};

pub use key::Key;
use tracer_model::{
    bounded_map::BoundedMap,
    filter::Filter,
    record::{
        End, FailedRequest, LostEvents, MissingProbe, NatChoice, ProbeScope, Probes, Record,
        SamplingEnd, Start,
    },
};

/// Ends the subject, so that no reader takes the addresses for real ones.
const MARK: &str = " (anonymized)";

pub struct Anonymizer {
    key: Key,
    /// Recent addresses, since each costs a hash for every bit.
    addresses: RefCell<BoundedMap<IpAddr, IpAddr, 65_536>>,
}

impl Anonymizer {
    pub fn new(key: Key) -> Self {
        Self { key, addresses: RefCell::default() }
    }

    /// `None` for an observation whose bytes are no IP packet, which neither a probe nor a capture gives.
    pub fn record(&self, record: Record) -> Option<Record> {
        Some(match record {
            Record::Start(start) => Record::Start(self.start(start)),
            Record::Observation(observation) => Record::Observation(self.observation(observation)?),
            Record::NatChoice(NatChoice { time, original, side, address, ports }) => {
                let (original, address) = (self.tuple(original), self.address(address));
                Record::NatChoice(NatChoice { time, original, side, address, ports })
            }
            Record::SamplingEnd(SamplingEnd { time, tuple }) => {
                Record::SamplingEnd(SamplingEnd { time, tuple: self.tuple(tuple) })
            }
            Record::FailedRequest(FailedRequest {
                time,
                tuple,
                backend,
                end,
                waited,
                request,
                server_ttl,
            }) => {
                let (tuple, backend) = (self.tuple(tuple), self.endpoint(backend));
                Record::FailedRequest(FailedRequest {
                    time,
                    tuple,
                    backend,
                    end,
                    waited,
                    request,
                    server_ttl,
                })
            }
            Record::Call(call) => Record::Call(self.call(call)),
            Record::Neighbour(packet) => Record::Neighbour(self.neighbour_packet(packet)),
            Record::Fact(time, fact) => Record::Fact(time, self.fact(fact)),
            Record::Snapshot(time, snapshot) => {
                Record::Snapshot(time, self.snapshot(&snapshot).into())
            }
            Record::Lost(LostEvents { time: _, within: _, count: _, cause: _ })
            | Record::Tick(_)
            | Record::End(End { time: _, offered: _, probes: _, delivered: _, ending: _ }) => {
                record
            }
        })
    }

    fn start(&self, start: Start) -> Start {
        let Start { time, node, kernel, subject, probes, view, filter, is_watch } = start;
        let Probes { attached, missing } = probes;
        let missing = missing.into_iter().map(|probe| self.missing_probe(probe)).collect();
        let filter = filter.map(|filter| self.filter(filter));
        let subject =
            filter.as_ref().map_or_else(|| self.removed(&subject), Filter::describe) + MARK;
        let (node, probes) = (self.name(&node), Probes { attached, missing });
        Start { time, node, kernel, subject, probes, view, filter, is_watch }
    }

    /// The words are viptrace's own, except for those about one interface or node, which are made again.
    fn missing_probe(&self, missing: MissingProbe) -> MissingProbe {
        let MissingProbe { probe, reason, hides, unused, site } = missing;
        let site = match site {
            None => return MissingProbe { probe, reason, hides, unused, site },
            Some(ProbeScope::Link(name)) => ProbeScope::Link(self.interface(&name)),
            Some(ProbeScope::Node(name)) => ProbeScope::Node(self.name(&name)),
        };
        MissingProbe::at(site, self.removed(&reason))
    }
}

#[cfg(test)]
fn keyed(seed: u8) -> Anonymizer {
    Anonymizer::new(Key::from_secret(format!("{seed:016}").as_bytes()).expect("it is long enough"))
}

/// The same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() }
}
