//! Reads the node's network state once and tests the probes, for `viptrace check`.

use anyhow::{Context, Result};
use tracer_model::{
    facts::Facts,
    filter::{Filter, Lists},
    net::Proto,
    record::{Fact, Link, LinkKind, Probes},
};

use crate::{
    collectors::PROBES,
    drops,
    links::RtnetlinkMonitor,
    probe::{self, Loaded, Tracer},
    stacked::StackedScanner,
    sysctls,
};

/// A reserved IP protocol number, so that no packet matches while the probes are tested.
const NO_PROTOCOL: Proto = Proto(255);

/// The node's interfaces, addresses, routes, neighbours and sysctls.
pub fn survey_node() -> Result<Facts> {
    let mut rtnetlink = RtnetlinkMonitor::open().context("cannot open a netlink socket")?;
    rtnetlink.survey().context("cannot read the node's interfaces and routes")?;
    let mut facts = rtnetlink.facts;
    if let Ok(modules) = probe::modules() {
        StackedScanner::new(modules).changes().iter().for_each(|link| facts.apply(link));
    }
    let of_links = facts.links().into_iter().flat_map(|link| sysctls::link_sysctls(&link.name));
    for sysctl in sysctls::global_sysctls().chain(of_links).collect::<Vec<_>>() {
        facts.apply(&sysctl);
    }
    Ok(facts)
}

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
