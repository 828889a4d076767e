//! A live trace: merges the probes' events, the node's state and the cluster's into one stream of
//! records.
//!
//! These threads take part:
//!
//! - `ring_reader` copies events out of the BPF ring buffer.
//! - `node_monitor` follows rtnetlink notifications, and attaches probes to new interfaces.
//! - `connections` lists the connections that are open, if that is asked for.
//! - `supervisor` runs the Kubernetes clients, waits for the trace to end, and detaches the probes.
//! - The caller's thread runs `merge`, which orders their output by time and runs the collectors.
//!
//! Every queue between them that traffic can fill is bounded. A slow consumer therefore ends up
//! filling the ring buffer, where the probes discard events and count each one.

mod cluster;
mod connections;
mod duty_cycle;
mod handle;
mod heap;
mod merge;
mod node_monitor;
mod on_demand;
mod request;
mod resolved_targets;
mod ring_reader;
mod shared_tracer;
mod signals;
mod supervisor;

use std::{io, ops::ControlFlow, sync::mpsc, thread};

use anyhow::{Context, Result, bail};
pub(crate) use cluster::sentence;
pub use connections::ListConnections;
use duty_cycle::{RouteProbeDutyCycle, RuleProbeDutyCycle};
pub use handle::TraceHandle;
use merge::RecordMerger;
use on_demand::OnDemandProbes;
pub use request::TraceRequest;
use ring_reader::{RingMessage, RingSender};
use shared_tracer::SharedTracer;
use supervisor::Supervisor;
use tracer_model::{
    filter::{Filter, UsageError},
    record::{Fact, Record, Start},
    time::{ClockOffset, Time},
};

use crate::{
    clock::TraceClock,
    collectors::{Collectors, PROBES},
    drops,
    links::RtnetlinkMonitor,
    netfilter::RuleExplainer,
    probe::{Functions, Loaded, Tracer},
    stacked::StackedScanner,
    sysctls,
};
pub use crate::{collector::Notify, probe::require_privileges};

/// The capacity of the queue from the node monitor.
const QUEUED_FACTS: usize = 4096;

/// Traces until a signal arrives, the duration is over, or `consume` breaks. `consume` then still
/// gets the remaining records, of which the last is [`Record::End`].
pub fn trace(
    request: &TraceRequest,
    notify: Notify,
    mut consume: impl FnMut(Record) -> io::Result<ControlFlow<()>>,
) -> Result<()> {
    require_privileges()?;
    heap::free_large_buffers_at_once();
    let functions = Functions::matching(&request.functions)?;
    let clock = TraceClock::start();
    let attached = SharedTracer::default();
    let node = sysctls::host_name();
    let (cluster_facts, from_cluster) = mpsc::channel::<(Time, Fact)>();
    let supervisor =
        Supervisor::start(request, &node, clock, attached.clone(), notify.clone(), move |fact| {
            let _ = cluster_facts.send((clock.now(), Fact::Cluster(fact)));
        })?;
    request.handle.set_cluster(&supervisor.cluster);
    let follows_names = request.resolves_target_names();
    let rules = RuleExplainer::start(supervisor.cluster.clone(), follows_names, notify.clone());

    let mut rtnetlink = RtnetlinkMonitor::open().context("cannot open a netlink socket")?;
    let mut facts = rtnetlink.survey().context("cannot read the node's interfaces and routes")?;
    facts.extend(sysctls::global_sysctls());
    check_interfaces(&request.filter, &rtnetlink)?;
    let Loaded { mut tracer, mut reader, support, missing_on_links } =
        Tracer::load(&request.filter, request.probes, &rtnetlink.facts, PROBES)?;
    tracer.attach_functions(functions)?;
    heap::trim();
    tracer.probes.missing.extend(missing_on_links);
    tracer.probes.missing.extend(drops::why_addresses_are_hidden());
    let mut stacked = StackedScanner::new(support.modules.clone());
    facts.extend(stacked.changes());
    tracer.conditions.set_stacked(&stacked.links())?;
    let mut on_demand = OnDemandProbes::new(support.modules.clone(), request.probes.is_watch);
    on_demand.refusals.scan(&rtnetlink.facts);
    facts.extend(on_demand.scan(&rtnetlink.facts));
    on_demand.attach(&mut tracer, &rtnetlink.facts, &stacked.links())?;
    let (probes, logger) = (tracer.probes.clone(), tracer.logger());
    *attached.lock() = Some(tracer);
    supervisor.resolve()?;
    if let Some(path) = &request.resolved_targets_file {
        resolved_targets::follow(path.clone(), attached.clone(), notify.clone())?;
    }
    // If a signal arrived during start-up, the probes never begin to report.
    if let Some(tracer) = attached.lock().as_mut().filter(|_| !supervisor.is_stopping()) {
        tracer.record(true)?;
    }

    let (batches, from_ring) = RingSender::new();
    let (node_facts, from_node) = mpsc::sync_channel(QUEUED_FACTS);
    let (ended, cluster) = (supervisor.ended(), supervisor.cluster.clone());
    let duty_cycle = RuleProbeDutyCycle::default();
    let (drop_flag, handle) = (duty_cycle.drop_flag.clone(), request.handle.clone());
    if request.lists_connections != ListConnections::Never {
        let monitor = connections::ConnectionMonitor {
            when: request.lists_connections,
            filter: request.filter.clone(),
            has_sock_diag: support.has_sock_diag,
            cluster: cluster.clone(),
            clock,
            facts: node_facts.clone(),
        };
        let notify = notify.clone();
        thread::spawn(move || {
            monitor
                .run()
                .unwrap_or_else(|error| notify(format!("Cannot list idle connections: {error:#}.")))
        });
    }
    let may_lack_route = on_demand.refusals.may_lack_route();
    let monitor = node_monitor::NodeMonitor {
        duty_cycle,
        rtnetlink,
        stacked,
        on_demand,
        attached: attached.clone(),
        clock,
        notify: notify.clone(),
        cluster: cluster.clone(),
        facts: node_facts,
    };
    thread::spawn(move || monitor.run());
    thread::spawn(move || {
        let outcome = ring_reader::run(&mut reader, logger, clock, &ended, &batches, &handle);
        batches.send(RingMessage::End(outcome))
    });

    let start = Start {
        time: clock.now(),
        node,
        kernel: sysctls::kernel_release(),
        subject: request.filter.describe(),
        probes,
        is_watch: request.probes.is_watch,
        ..Start::default()
    };
    supervisor.start_timer(request.duration);

    let mut collectors = Collectors::new(rules, cluster, support, request.probes, notify.clone());
    if request.is_captured {
        collectors.snapshots.expect_packets_of(&request.filter);
    }
    let mut routes = RouteProbeDutyCycle::new(may_lack_route);
    let has_targets = !request.filter.targets.is_empty();
    let merge = RecordMerger::new(collectors, clock, [from_node, from_cluster], has_targets);
    merge.run(facts, start, from_ring, |record| {
        supervisor.note_progress();
        if let Record::Fact(_, Fact::ClockOffset(offset)) = record {
            notify(clock_notice(offset, request.probes.is_watch));
        }
        if request.probes.is_watch {
            drop_flag.note(&record);
            if let Record::Tick(now) = record
                && let Err(error) = attached
                    .set_route_probes(routes.is_on(now, request.handle.watch_counters().packets))
            {
                notify(format!("Cannot see calls that find no route: {error:#}"));
            }
        }
        if consume(record)?.is_break() {
            supervisor.stop();
        }
        Ok(())
    })
}

fn clock_notice(offset: ClockOffset, is_watch: bool) -> String {
    let seconds = offset.0 as f64 / 1e9;
    let times = if is_watch { "follow it from now on" } else { "go on as if it had not" };
    format!(
        "The node's clock has stepped, by {seconds:+.3} s since the start. The times shown {times}."
    )
}

fn check_interfaces(filter: &Filter, rtnetlink: &RtnetlinkMonitor) -> Result<()> {
    let names: Vec<_> =
        rtnetlink.facts.links().into_iter().map(|link| link.name.as_str()).collect();
    if let Some(unknown) = filter.interfaces().find(|name| !names.contains(&name.as_str())) {
        let more = if names.len() > 20 { ", … (see `ip link`)" } else { "" };
        let known = names[..names.len().min(20)].join(", ");
        bail!(UsageError(format!("this node has no interface {unknown:?}; it has {known}{more}")));
    }
    Ok(())
}
