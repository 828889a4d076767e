//! What it costs to find a culprit: for one failing call, and on a node where calls keep failing.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{mem, panic, thread};

use anyhow::{Context, Result};
use serde_json::Value;
use socket2::{Domain, Socket, Type};
use viptrace_tests::lab::{Attachment, Family, Host, Lab, Role};
use viptrace_tests::programs::Programs;
use viptrace_tests::proxy::{Proxy, Rules};
use viptrace_tests::traffic::Load;

use crate::table::Table;
use crate::tool::{Running, Tool};
use crate::{Options, PACED_RATE, PODS, PROXY_MODES};

/// By then a tracer has read the rules.
const SETTLED_AFTER: Duration = Duration::from_secs(2);
/// How long a culprit is waited for.
const PATIENCE: Duration = Duration::from_secs(5);

/// What an `ip rule` does to the packets for the shop's backend. Only the search can name that rule.
pub(crate) const DROPPED: (&str, &str) = ("dropped", "blackhole");
/// They leave the node, so only a time-out shows the failure.
const SILENT: (&str, &str) = ("silent", "lookup 7");

pub(crate) fn break_shop(lab: &Lab, (_, action): (&str, &str)) -> Result<()> {
    lab.node().ip(&format!("rule del priority 100\nrule add priority 100 to {{spare}} {action}"))
}

pub(crate) fn small_node(proxy: Proxy) -> Result<Lab> {
    Lab::build(Family::V4, proxy, |lab| {
        lab.routed()?;
        lab.add_pod(Role::Spare, Attachment::Routed)?;
        lab.sync(Rules::to(&["{spare}"]))?;
        lab.node().ip("route add default via {router} table 7\nrule add priority 100 lookup main")
    })
}

pub(crate) fn large_node(proxy: Proxy, options: &Options) -> Result<Lab> {
    let lab = small_node(proxy)?;
    lab.add_whole_pods(3..PODS)?;
    lab.add_idle_services(options.services)?;
    lab.settle()?;
    Ok(lab)
}

fn trace(name: &str) -> Tool {
    Tool::viptrace(&format!("{name}, trace"), "{client} -w capture --quiet -o json")
}

fn watch(name: &str) -> Tool {
    Tool::watch().with(&format!("{name}, watch"), "-o json")
}

pub(crate) fn one_call(options: &Options) -> Result<Table> {
    let columns = [
        ("seconds to the warning", 2),
        ("to its culprit", 2),
        ("seconds for the snapshot", 3),
        ("of which events wait", 3),
        ("peak memory with maps, MB", 1),
        ("without the executable's pages", 1),
        ("capture, MB", 2),
    ];
    let mut table =
        Table::new("One call that an `ip rule` drops, or sends astray.", "node", &columns);
    let mut measure = |lab: Lab, name: &str| {
        let mut rows = Vec::new();
        for (fault, tool) in
            [(DROPPED, trace as fn(&str) -> Tool), (DROPPED, watch), (SILENT, watch)]
        {
            let tools = tool(&format!("{name}, {}", fault.0)).in_each(options.builds());
            rows.extend(tools.into_iter().map(|tool| (fault, tool)));
        }
        for (fault, tool) in (0..options.rounds()).flat_map(|_| &rows) {
            break_shop(&lab, *fault)?;
            let mut running = tool.start(&lab)?;
            thread::sleep(SETTLED_AFTER);
            let Delays { warning, culprit } =
                Output::of(&running)?.call_shop(lab.host(Role::Client), PATIENCE)?;
            thread::sleep(options.time());
            let memory = running.process().peak_memory()?;
            stop(&mut running)?;
            let snapshots = Snapshots::of(&running);
            let samples = [
                warning,
                culprit,
                longest(&snapshots.took),
                longest(&snapshots.waited),
                memory.total() as f64 / 1e6,
                memory.without_files() as f64 / 1e6,
                largest_capture(&running)?,
            ];
            table.add(&tool.name, samples);
        }
        anyhow::Ok(())
    };
    if options.wants("3 pods") {
        measure(small_node(Proxy::IptablesNft)?, "3 pods")?;
    }
    for (proxy, mode) in PROXY_MODES.into_iter().filter(|(_, mode)| options.wants(mode)) {
        let name = format!("{PODS} pods, {} services, {mode}", options.services);
        measure(large_node(proxy, options)?, &name)?;
    }
    Ok(table)
}

/// The client's calls to others than the shop.
#[derive(Clone, Copy)]
struct Calls {
    name: &'static str,
    per_second: u32,
    /// Where each goes, by its number and the number of services.
    to: fn(u32, u32) -> SocketAddr,
}

const CALLS: [Calls; 4] = [
    Calls { name: "healthy calls", per_second: 200, to: |_, _| ([100, 72, 5, 57], 8443).into() },
    Calls { name: "one silent service", per_second: 20, to: |_, _| Lab::idle_service(0) },
    Calls {
        name: "every service silent",
        per_second: 100,
        to: |call, services| Lab::idle_service(call % services),
    },
    Calls {
        name: "a port scan",
        per_second: 1000,
        to: |call, _| ([100, 72, 6, 3 + (call % 100) as u8], 1 + (call / 100) as u16).into(),
    },
];

impl Calls {
    fn run(self, client: &Host, time: Duration, services: u32) -> Result<()> {
        /// Each is kept open for this many later calls, so that it is seen to go unanswered.
        const OPEN: usize = 400;
        client.enter(|| {
            let (start, mut open) = (Instant::now(), VecDeque::new());
            for call in 0..(f64::from(self.per_second) * time.as_secs_f64()) as u32 {
                let due = Duration::from_secs(call.into()) / self.per_second;
                thread::sleep(due.saturating_sub(start.elapsed()));
                open.truncate(OPEN);
                open.push_front(begin_call((self.to)(call, services))?);
            }
            thread::sleep(time.saturating_sub(start.elapsed()));
            Ok(())
        })
    }
}

pub(crate) fn steady_failures(options: &Options) -> Result<Table> {
    let time = 30 * options.time();
    let columns = [
        ("snapshots", 0),
        ("processor, %", 1),
        ("events lost", 0),
        ("seconds to the warning", 2),
        ("to its culprit", 2),
        ("peak memory with maps, MB", 1),
        ("without the executable's pages", 1),
        ("largest capture, MB", 2),
    ];
    let caption = format!(
        "{time:?} of calls, with {PODS} pods and {} services. Halfway, an `ip rule` drops one more \
         call. Under load, a trace also follows 50,000 healthy packets a second.",
        options.services
    );
    let mut table = Table::new(&caption, "other calls", &columns);
    for (proxy, mode) in PROXY_MODES {
        let mut rows = Vec::new();
        for calls in CALLS {
            let name = format!("{mode}, {}", calls.name);
            rows.push((calls, watch(&name), false));
            rows.push((calls, trace(&name), false));
            // `Load` needs iptables.
            if proxy != Proxy::Nftables {
                rows.push((calls, trace(&format!("{name}, under load")), true));
            }
        }
        rows.retain(|(_, tool, _)| options.wants(&tool.name));
        if rows.is_empty() {
            continue;
        }
        let lab = large_node(proxy, options)?;
        break_shop(&lab, DROPPED)?;
        let load = rows.iter().any(|row| row.2).then(|| Load::new(&lab)).transpose()?;
        for (calls, tool, is_loaded) in (0..options.rounds.unwrap_or(1)).flat_map(|_| &rows) {
            for tool in tool.in_each(options.builds()) {
                let load = load.as_ref().filter(|_| *is_loaded);
                let call = |client: &Host| calls.run(client, time, options.services);
                table.add(&tool.name, amid_calls(&lab, &tool, load, time, call)?);
            }
        }
    }
    Ok(table)
}

fn amid_calls(
    lab: &Lab,
    tool: &Tool,
    load: Option<&Load>,
    time: Duration,
    call: impl FnOnce(&Host) -> Result<()> + Send,
) -> Result<[f64; 8]> {
    let (mut running, client) = (tool.start(lab)?, lab.host(Role::Client));
    thread::sleep(SETTLED_AFTER);
    let (process, output) = (running.process(), Output::of(&running)?);
    let (before, start) = (process.processor_time()?, Instant::now());
    let delays = thread::scope(|scope| {
        let others = scope.spawn(|| call(client));
        let calling = scope.spawn(|| {
            thread::sleep(time / 2);
            output.call_shop(client, time / 2)
        });
        if let Some(load) = load {
            load.packets((PACED_RATE * time.as_secs_f64()) as usize, PACED_RATE)?;
        }
        others.join().unwrap_or_else(|why| panic::resume_unwind(why))?;
        calling.join().unwrap_or_else(|why| panic::resume_unwind(why))
    })?;
    let busy = (process.processor_time()? - before).div_duration_f64(start.elapsed());
    let memory = process.peak_memory()?;
    stop(&mut running)?;
    Ok([
        Snapshots::of(&running).took.len() as f64,
        100.0 * busy,
        Output::of(&running)?.lost()?,
        delays.warning,
        delays.culprit,
        memory.total() as f64 / 1e6,
        memory.without_files() as f64 / 1e6,
        largest_capture(&running)?,
    ])
}

/// While the kernel takes a tracer's programs off their interfaces, the next one's dumps would wait for the RTNL lock.
fn stop(running: &mut Running) -> Result<()> {
    let programs = Programs::of(running.process())?;
    running.stop()?;
    programs.wait_until_gone()
}

/// The kernel repeats its SYN for as long as the socket is kept.
fn begin_call(to: SocketAddr) -> Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    // It is either in progress, or has failed as it should.
    let _ = socket.connect(&to.into());
    Ok(socket)
}

/// In seconds from the call. What never came is infinite.
struct Delays {
    warning: f64,
    culprit: f64,
}

/// A viptrace's JSON, as it is written.
struct Output {
    file: BufReader<File>,
    line: String,
}

impl Output {
    fn of(running: &Running) -> Result<Self> {
        Ok(Self { file: BufReader::new(File::open(running.file("output"))?), line: String::new() })
    }

    /// `None` until another line is complete.
    fn next_line(&mut self) -> Result<Option<String>> {
        self.file.read_line(&mut self.line)?;
        Ok(self.line.ends_with('\n').then(|| mem::take(&mut self.line)))
    }

    fn call_shop(mut self, client: &Host, patience: Duration) -> Result<Delays> {
        let shop = client.family.socket_address("{shop}:443")?;
        let (service, backend) = (shop.to_string(), client.family.expand("{spare}"));
        while self.next_line()?.is_some() {}
        let (start, _call) = client.enter(|| Ok((Instant::now(), begin_call(shop)?)))?;
        let mut delays = Delays { warning: f64::INFINITY, culprit: f64::INFINITY };
        while delays.culprit.is_infinite() && start.elapsed() < patience {
            match self.next_line()? {
                Some(line) if line.contains(&service) => {
                    let record: Value = serde_json::from_str(&line)?;
                    let now = start.elapsed().as_secs_f64();
                    if record["type"] == "finding" {
                        delays.warning = delays.warning.min(now);
                    }
                    if record["culprit"]["text"].as_str().is_some_and(|it| it.contains(&backend)) {
                        delays.culprit = now;
                    }
                }
                Some(_) => {}
                None => thread::sleep(Duration::from_millis(2)),
            }
        }
        Ok(delays)
    }

    fn lost(self) -> Result<f64> {
        let summary = self.file.lines().last().context("viptrace printed nothing")??;
        serde_json::from_str::<Value>(&summary)?["lost"].as_f64().context("it printed no summary")
    }
}

/// The seconds that each took, and that events were not read meanwhile, as viptrace has logged them.
struct Snapshots {
    took: Vec<f64>,
    waited: Vec<f64>,
}

impl Snapshots {
    fn of(running: &Running) -> Self {
        let log = running.log();
        let seconds_after = |words| {
            let seconds = |line: &String| line.split_once(words)?.1.split(' ').next()?.parse().ok();
            log.iter().filter_map(seconds).collect()
        };
        Self { took: seconds_after("a snapshot took "), waited: seconds_after("events waited ") }
    }
}

fn longest(seconds: &[f64]) -> f64 {
    seconds.iter().copied().fold(f64::NAN, f64::max)
}

/// In MB: a trace's one capture, or the largest in a watch's folder.
fn largest_capture(running: &Running) -> Result<f64> {
    let kept = fs::read_dir(running.file("findings")).into_iter().flatten().flatten();
    let captures = kept.map(|it| it.path()).filter(|it| it.extension() == Some("pcapng".as_ref()));
    let sizes = captures.chain([running.file("capture")]).filter_map(|it| fs::metadata(it).ok());
    Ok(sizes.map(|it| it.len()).max().context("there is no capture")? as f64 / 1e6)
}
