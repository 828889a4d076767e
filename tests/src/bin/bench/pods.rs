//! How long a new pod's link takes to set up, while a trace of a large node starts and stops.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use viptrace_tests::lab::{Host, Role};
use viptrace_tests::programs::Programs;
use viptrace_tests::proxy::Proxy;

use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, PODS, node};

const BETWEEN_PODS: Duration = Duration::from_millis(400);

pub(crate) fn run(options: &Options) -> Result<Table> {
    let caption =
        format!("Pods that are created on a node with {PODS}, each in six changes of links.");
    let columns = [("seconds that it lasts", 2), ("pods", 0), ("seconds for the slowest pod", 3)];
    let mut table = Table::new(&caption, "while", &columns);
    let lab = node(Proxy::IptablesNft)?;
    lab.add_idle_pods(2..PODS)?;
    lab.settle()?;
    let hosts = [lab.node(), lab.host(Role::Spare)];
    let tool = Tool::viptrace("viptrace", "{shop}");
    for _ in 0..options.rounds() {
        let pause = || {
            thread::sleep(4 * BETWEEN_PODS);
            Ok(())
        };
        beside_new_pods(&mut table, "nothing traces", hosts, pause)?;
        let mut running =
            beside_new_pods(&mut table, "viptrace starts", hosts, || tool.start(&lab))?;
        beside_new_pods(&mut table, "viptrace stops", hosts, || {
            let programs = Programs::of(running.process())?;
            running.stop()?;
            programs.wait_until_gone()
        })?;
    }
    Ok(table)
}

fn beside_new_pods<T>(
    table: &mut Table,
    row: &str,
    hosts: [&Host; 2],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (is_done, start) = (AtomicBool::new(false), Instant::now());
    let (outcome, lasted, times) = thread::scope(|scope| {
        let maker = scope.spawn(|| -> Result<Vec<Duration>> {
            let mut times = Vec::new();
            while times.is_empty() || !is_done.load(Ordering::Relaxed) {
                // The first comes while a short start is still under way.
                thread::sleep(BETWEEN_PODS / 8);
                times.push(create_pod(hosts, times.len())?);
                thread::sleep(BETWEEN_PODS);
            }
            Ok(times)
        });
        let (outcome, lasted) = (work(), start.elapsed());
        is_done.store(true, Ordering::Relaxed);
        (outcome, lasted, maker.join())
    });
    let times = times.map_err(|_| anyhow!("the maker of pods panicked"))??;
    hosts[0].ip("link del group 8")?;
    let slowest = times.iter().max().copied().unwrap_or_default();
    table.add(row, [lasted.as_secs_f64(), times.len() as f64, slowest.as_secs_f64()]);
    outcome
}

/// What a CNI plugin does for a routed pod.
fn create_pod([node, pod]: [&Host; 2], number: usize) -> Result<Duration> {
    let start = Instant::now();
    node.ip(&format!(
        "link add new{number} group 8 type veth peer name own{number} netns {}
         link set new{number} up
         route add 100.72.7.{number} dev new{number}",
        pod.path()
    ))?;
    pod.ip(&format!(
        "link set own{number} up
         addr add 100.72.7.{number}/32 dev own{number}
         route add 100.72.8.{number} dev own{number}"
    ))?;
    Ok(start.elapsed())
}
