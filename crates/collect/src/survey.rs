//! Tests the probes, for `viptrace check`.

use anyhow::Result;
use tracer_model::{
    facts::Facts,
    filter::{Filter, Lists},
    net::Proto,
    record::{Fact, Link, LinkKind, Probes},
};

use crate::{
    collectors::PROBES,
    drops,
    probe::{self, Loaded, Tracer},
};

/// A reserved IP protocol number, so that no packet matches while the probes are tested.
const NO_PROTOCOL: Proto = Proto(255);

/// Attaches every probe and detaches it again, to find which ones the kernel accepts. The tc
/// programs are tried on the loopback interface only.
pub fn try_probes(facts: &Facts) -> Result<Probes> {
    probe::require_privileges()?;
    let filter = Filter {
        only: Lists { protos: vec![NO_PROTOCOL], ..Lists::default() },
        ..Filter::default()
    };
    let mut loopback = Facts::default();
    for link in facts.links().into_iter().filter(|link| link.kind == LinkKind::Loopback) {
        loopback.apply(&Fact::Link(Link { up: true, ..link.clone() }));
    }
    let Loaded { tracer, missing_on_links: missing, .. } =
        Tracer::load(&filter, probe::ProbeOptions::default(), &loopback, PROBES)?;
    let mut probes = tracer.probes.clone();
    if !missing.is_empty() {
        probes.attached.retain(|name| name != probe::TC);
    }
    probes.missing.extend(missing.into_iter().chain(drops::why_addresses_are_hidden()));
    Ok(probes)
}
