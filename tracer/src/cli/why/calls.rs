//! Traces the calls of `--call`.

use std::{
    ops::ControlFlow,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use tracer_collect::{
    NodeReading,
    live::{self, Notify, TraceRequest},
};
use tracer_model::{
    cluster::Target,
    filter::{Filter, Host, Lists},
    net::Endpoint,
    record::{LossCause, LostEvents, OwnCall, Record},
};
use tracer_reach::Client;

use super::{Args, live::notify_once, show::join};

/// For the last packets of the calls, and for a refusal's snapshot.
const AFTERMATH: Duration = Duration::from_millis(300);
/// The trace is kept in memory, and has the client's own calls to the same place too. Further packets count as lost.
const MAX_RECORDS: usize = 200_000;

/// Gives one trace: the reading, the packets from the client to `destinations` while `make` runs, and its calls.
pub(super) fn trace(
    args: &Args,
    reading: &NodeReading,
    client: &Client,
    destinations: &[Endpoint],
    make: impl FnOnce() -> Result<Vec<OwnCall>>,
) -> Result<Vec<Record>> {
    let mut filter = Filter::default();
    for target in destinations
        .iter()
        .map(|it| Target::Address(it.address, Some(it.port).filter(|port| *port != 0)))
    {
        filter.targets.extend(Some(target).filter(|it| !filter.targets.contains(it)));
    }
    filter.only = Lists {
        src: client.addresses.iter().map(|it| Host::Net((*it).into())).collect(),
        ..Lists::default()
    };
    let (kubeconfig, context) = (args.cluster.kubeconfig.clone(), args.cluster.context.clone());
    let request = TraceRequest { filter, kubeconfig, context, ..TraceRequest::default() };
    let (started, has_started) = mpsc::channel();
    let is_done = AtomicBool::new(false);
    let (calls, was_running, records) = thread::scope(|scope| {
        let tracer = scope.spawn(|| record(&request, notify_once(), started, &is_done));
        // No packet is sent unless the trace has begun.
        let calls = has_started.recv().ok().map(|()| make());
        thread::sleep(AFTERMATH);
        let was_running = !tracer.is_finished();
        is_done.store(true, Ordering::Relaxed);
        (calls, was_running, tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let (records, calls) =
        (records?, calls.ok_or_else(|| anyhow!("stopped before any call was made"))??);
    ensure!(was_running, "stopped before the calls had ended");
    Ok(join(reading.records().collect(), records, &calls))
}

fn record(
    request: &TraceRequest,
    notify: Notify,
    started: mpsc::Sender<()>,
    is_done: &AtomicBool,
) -> Result<Vec<Record>> {
    let (mut records, mut left_out) = (Vec::new(), 0);
    live::trace(request, notify, |mut record| {
        match &mut record {
            Record::Start(start) => {
                start.filter = Some(request.filter.clone());
                let _ = started.send(());
            }
            Record::Observation(_) | Record::Call(_) if records.len() >= MAX_RECORDS => {
                left_out += 1;
                return Ok(ControlFlow::Continue(()));
            }
            &mut Record::Tick(time) if left_out > 0 => {
                let count = std::mem::take(&mut left_out);
                records.push(Record::Lost(LostEvents {
                    time,
                    within: None,
                    count,
                    cause: LossCause::RingBuffer,
                }));
            }
            _ => {}
        }
        records.push(record);
        Ok(if is_done.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    })?;
    Ok(records)
}
