//! A live trace: the probes, the node and the cluster as one stream of records.
//!
//! Four threads take part. `read_until_end` copies events out of the ring buffer. `watch` follows the node's links
//! and routes, and moves the probes with them. `supervisor` runs the cluster's sources and waits for the
//! end. The caller's thread merges what they send, in the order of its times. Every queue between them
//! that traffic can fill is bounded, so a slow consumer ends up filling the ring buffer, where the
//! probes shed events and count them.

mod cluster;
mod duty_cycle;
mod handle;
mod heap;
mod merge;
mod node_monitor;
mod on_demand;
mod resolved_targets;
mod ring_reader;
mod signals;
mod supervisor;

use std::{
    io,
    ops::ControlFlow,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use duty_cycle::{RouteProbeDutyCycle, RuleProbeDutyCycle};
pub use handle::TraceHandle;
use merge::RecordMerger;
use on_demand::OnDemandProbes;
use supervisor::Supervisor;
use tracer_model::{
    filter::{Filter, UsageError},
    record::{Fact, Record, Start},
    time::{ClockOffset, Time},
};

pub use crate::collector::Notify;
use crate::{
    clock::TraceClock,
    collectors::{Collectors, KPROBES, TRACEPOINTS},
    drops, ends,
    links::Watch,
    netfilter::Rules,
    probe::{self, Functions, Loaded, Tracer},
    stacked::Scan,
    sysctls,
};

/// So many changes of the node can wait for the consumer.
const QUEUED_FACTS: usize = 4096;

#[derive(Clone, Default)]
pub struct Request {
    pub filter: Filter,
    pub probes: probe::Options,
    /// Patterns for the kernel functions to show.
    pub functions: Vec<String>,
    /// A file that says what the filter's names stand for, in place of the cluster's sources.
    pub resolved_targets_file: Option<PathBuf>,
    pub duration: Option<Duration>,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub handle: TraceHandle,
    /// Whether a reader has taken output within this time. One record can give much of it.
    pub is_read: Option<fn(Duration) -> bool>,
}

impl Request {
    fn resolves_target_names(&self) -> bool {
        self.filter.has_names() && self.resolved_targets_file.is_none()
    }
}

/// The attached probes, until the trace ends.
#[derive(Clone, Default)]
struct SharedTracer(Arc<Mutex<Option<Tracer>>>);

impl SharedTracer {
    fn lock(&self) -> MutexGuard<'_, Option<Tracer>> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// It is left for the next tick if another thread has the probes.
    fn set_route_probes(&self, on: bool) -> Result<()> {
        let Ok(mut attached) = self.0.try_lock() else { return Ok(()) };
        let Some(tracer) = attached.as_mut() else { return Ok(()) };
        // Only a route lookup tells the probe on system calls that no socket hook refused a call.
        let are_needed = tracer.probes.attached.iter().any(|name| name == ends::CALL_RESULT.name);
        tracer.turn(ends::ROUTE_LOOKUPS, on || are_needed)
    }
}

/// For a caller that sets things up before it traces.
pub fn require_privileges() -> Result<()> {
    probe::require_privileges()
}

/// Traces until a signal comes, the duration is over, or `consume` asks to stop, and then gives it the
/// remaining records. The last is [`Record::End`].
pub fn trace(
    request: &Request,
    notify: Notify,
    mut consume: impl FnMut(Record) -> io::Result<ControlFlow<()>>,
) -> Result<()> {
    probe::require_privileges()?;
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
    let rules = Rules::start(supervisor.cluster.clone(), follows_names, {
        let notify = notify.clone();
        move |line| notify(line)
    });

    let mut watch = Watch::open().context("cannot open a netlink socket")?;
    let mut facts = watch.survey().context("cannot read the node's links and routes")?;
    facts.extend(sysctls::global_sysctls());
    check_interfaces(&request.filter, &watch)?;
    let Loaded { mut tracer, reader, abilities, missing_on_links } =
        Tracer::load(&request.filter, request.probes, &watch.facts, KPROBES, TRACEPOINTS)?;
    tracer.attach_functions(functions)?;
    heap::trim();
    tracer
        .probes
        .missing
        .extend(missing_on_links.into_iter().chain(drops::why_addresses_are_hidden()));
    let mut stacked = Scan::new(abilities.modules.clone());
    facts.extend(stacked.changes());
    tracer.conditions.set_stacked(&stacked.links())?;
    let mut on_demand = OnDemandProbes::new();
    facts.extend(on_demand.scan(&watch.facts));
    on_demand.attach(&mut tracer, &watch.facts, &stacked.links())?;
    let (probes, logger) = (tracer.probes.clone(), tracer.logger());
    *attached.lock() = Some(tracer);
    supervisor.resolve()?;
    if let Some(path) = &request.resolved_targets_file {
        resolved_targets::follow(path.clone(), attached.clone(), notify.clone())?;
    }
    // After a signal during start-up, the probes stay off.
    if let Some(tracer) = attached.lock().as_mut().filter(|_| !supervisor.is_stopping()) {
        tracer.record(true)?;
    }

    let (batches, from_ring) = ring_reader::RingSender::new();
    let (node_facts, from_node) = mpsc::sync_channel(QUEUED_FACTS);
    let (ended, cluster) = (supervisor.ended(), supervisor.cluster.clone());
    let duty_cycle = RuleProbeDutyCycle::default();
    let (drop_flag, handle) = (duty_cycle.drop_flag.clone(), request.handle.clone());
    let monitor = node_monitor::NodeMonitor {
        duty_cycle,
        watch,
        stacked,
        on_demand,
        attached: attached.clone(),
        clock,
        notify: notify.clone(),
        cluster: cluster.clone(),
        facts: node_facts,
    };
    thread::spawn(move || monitor.run());
    thread::spawn(move || ring_reader::run(reader, logger, clock, &ended, &batches, &handle));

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

    let collectors =
        Collectors::new(rules, cluster, abilities, request.probes.snaplen, notify.clone());
    let mut routes = RouteProbeDutyCycle::default();
    let merge = RecordMerger::new(
        collectors,
        clock,
        [from_node, from_cluster],
        !request.filter.targets.is_empty(),
    );
    merge.run(facts, start, from_ring, |record| {
        supervisor.note_progress();
        if let Record::Fact(_, Fact::ClockOffset(offset)) = record {
            notify(clock_notice(offset, request.probes.is_watch));
        }
        if request.probes.is_watch {
            drop_flag.note(&record);
            if let Record::Tick(now) = record
                && let Err(error) =
                    attached.set_route_probes(routes.is_on(now, request.handle.tally().packets))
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

fn check_interfaces(filter: &Filter, watch: &Watch) -> Result<()> {
    let names: Vec<_> = watch.facts.links().into_iter().map(|link| link.name.as_str()).collect();
    if let Some(unknown) = filter.interfaces().find(|name| !names.contains(&name.as_str())) {
        let more = if names.len() > 20 { ", … (see `ip link`)" } else { "" };
        let known = names[..names.len().min(20)].join(", ");
        bail!(UsageError(format!("this node has no interface {unknown:?}; it has {known}{more}")));
    }
    Ok(())
}
