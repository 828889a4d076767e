//! The comparisons of rates, each on the node and with the load that it is about.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Load;
use viptrace_tests::usage::Process;

use crate::rates::{Comparison, Traffic};
use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, PACED_RATE, is_guest, node};

fn ours() -> Vec<Tool> {
    vec![Tool::idle(), Tool::busy(), Tool::watch()]
}

pub(crate) fn on_bridge(caption: &str, traffic: Traffic, options: &Options) -> Result<Table> {
    let lab = node(Proxy::IptablesNft)?;
    let load = Load::new(&lab)?;
    let caption = format!("{caption}, from a pod through a service to a pod on the same bridge.");
    let has_tcx = !Environment::current().offers(Need::TcFilters);
    Comparison { has_floor: has_tcx, ..Comparison::new(&caption, traffic, &lab, &load) }
        .run(options)
}

/// The same 50,000 other flows pass before each measurement, and the filter takes ten of them or all.
pub(crate) fn beside_followed(options: &Options) -> Result<Table> {
    const FLOWS: usize = 50_000;
    let lab = node(Proxy::IptablesNft)?;
    let mut load = Load::new(&lab)?;
    load.spread(200)?;
    let source = load.first_neighbour()?;
    let tools = vec![
        Tool::viptrace("viptrace, 10 flows followed", &format!("{source} --port 1024-1033")),
        Tool::viptrace("viptrace, 50,000 flows followed", &format!("{source} --port 1024-65535")),
    ];
    let prelude = || {
        load.flows(FLOWS, 4.0 * PACED_RATE)?;
        lab.node().sysctl("netfilter/nf_conntrack_udp_timeout=30")?;
        // By then the tracer has caught up.
        thread::sleep(Duration::from_millis(500));
        Ok(())
    };
    let caption = "64-byte UDP packets of 200 flows that match nothing.";
    Comparison {
        tools,
        prelude: &prelude,
        ..Comparison::new(caption, Traffic::Packets, &lab, &load)
    }
    .run(options)
}

pub(crate) fn system_calls(options: &Options) -> Result<Vec<Table>> {
    let lab = node(Proxy::IptablesNft)?;
    let load = Load::new(&lab)?;
    let compare = |caption| {
        let tools = vec![Tool::idle(), Tool::watch()];
        Comparison { tools, ..Comparison::new(caption, Traffic::SystemCalls, &lab, &load) }
            .run(options)
    };
    let mut tables = vec![compare("A loop of `getppid()`.")?];
    if is_guest() {
        lab.dataplane().attach_to_sockets(&["connect"])?;
        tables.push(compare("The same on a node with programs at socket hooks.")?);
        lab.hide_kprobes()?;
        tables.push(compare("The same with those programs and no kprobes.")?);
    }
    Ok(tables)
}

pub(crate) fn on_switch(options: &Options) -> Result<Vec<Table>> {
    if !is_guest() {
        return Ok(vec![Table::new("Open vSwitch is a module, so it takes --guest.", "", &[])]);
    }
    let lab = Lab::build(Family::V4, Proxy::IptablesNft, Lab::switch)?;
    let load = Load::through_switch(&lab)?;
    let daemon = Some(Process(lab.daemons(Role::Node).vswitchd()?));
    packets_and_connections("Open vSwitch, whose daemon is vswitchd", &lab, &load, daemon, options)
}

pub(crate) fn on_programs(options: &Options) -> Result<Vec<Table>> {
    let lab = Lab::build(Family::V4, Proxy::IptablesNft, Lab::tc_balancer)?;
    let load = Load::through_programs(&lab)?;
    packets_and_connections("tc programs that translate and redirect", &lab, &load, None, options)
}

fn packets_and_connections(
    dataplane: &str,
    lab: &Lab,
    load: &Load,
    daemon: Option<Process>,
    options: &Options,
) -> Result<Vec<Table>> {
    let kinds =
        [("64-byte UDP packets", Traffic::Packets), ("New TCP connections", Traffic::Connections)];
    let compare = |(name, traffic)| {
        let caption = format!("{name}, through {dataplane}.");
        Comparison { tools: ours(), daemon, ..Comparison::new(&caption, traffic, lab, load) }
            .run(options)
    };
    kinds.into_iter().map(compare).collect()
}
