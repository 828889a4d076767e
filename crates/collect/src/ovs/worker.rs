//! The thread that makes the blocking calls to `ovs-vswitchd` and OVN's databases, so that a hung
//! daemon does not stall the trace.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender, SyncSender},
    },
    thread,
};

use serde_json::json;
use tracer_model::record::{LoadBalancer, OvsDaemon, OvsState, OvsVerdict};

use super::{
    datapath,
    flow_key::{TraceQuery, VerdictKey},
    ovn::{self, Ovn},
    sockets, trace,
};
use crate::throttle::Throttle;

const QUEUED_JOBS: usize = 16;

pub(super) enum OvsJob {
    Trace(Box<TraceQuery>),
    /// Only finds out whether `ovs-vswitchd` answers.
    Ping,
    LoadBalancers,
}

pub(super) enum OvsReply {
    State(OvsState),
    /// The verdict is `None` if the flows forward the packet, or the daemon gave no usable answer.
    Traced(VerdictKey, Option<Arc<OvsVerdict>>),
    LoadBalancers(Vec<LoadBalancer>),
}

/// Returns the queue of jobs, which refuses one when it is full, and the replies.
pub(super) fn start() -> (SyncSender<OvsJob>, Receiver<OvsReply>) {
    let (jobs, queue) = mpsc::sync_channel(QUEUED_JOBS);
    let (sender, replies) = mpsc::channel();
    thread::spawn(move || work(&queue, &sender));
    (jobs, replies)
}

/// `ovs-vswitchd` also handles the node's upcalls, so it gets at most 20 requests a second, and is
/// kept busy for at most half of the time.
fn work(jobs: &Receiver<OvsJob>, replies: &Sender<OvsReply>) -> Option<()> {
    let (mut pace, mut ovn) = (Throttle::<50, 1>::default(), Ovn::default());
    for job in jobs {
        pace.wait();
        let start = pace.begin()?;
        match job {
            OvsJob::Trace(query) => {
                let (daemon, verdict) = trace(&query, &mut ovn);
                replies.send(OvsReply::State(state(daemon))).ok()?;
                replies.send(OvsReply::Traced(query.verdict_key, verdict.map(Arc::new))).ok()?;
            }
            OvsJob::Ping => replies.send(OvsReply::State(state(ping().0))).ok()?,
            OvsJob::LoadBalancers => {
                let all = ovn::load_balancers().unwrap_or_default();
                replies.send(OvsReply::LoadBalancers(all)).ok()?;
                // This did not load `ovs-vswitchd`, so no pause follows.
                continue;
            }
        }
        pace.end(start);
    }
    Some(())
}

/// If the daemon does not respond, the datapath's count of lost upcalls shows the effect.
fn state(daemon: OvsDaemon) -> OvsState {
    let statistics = if daemon == OvsDaemon::Answers { None } else { datapath::statistics().ok() };
    OvsState { daemon, lost_upcalls: statistics.map(|it| it.lost_upcalls) }
}

/// Runs a unixctl command, as `ovs-appctl` does. Returns the daemon's state and the command's
/// output.
fn command(method: &str, arguments: &[String]) -> (OvsDaemon, Option<String>) {
    match sockets::vswitchd().map(|mut daemon| daemon.call(method, json!(arguments))) {
        Ok(Ok(text)) => (OvsDaemon::Answers, Some(text)),
        Ok(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => (OvsDaemon::Hung, None),
        Ok(Err(error)) => {
            log::debug!("ovs-vswitchd refused {method} {arguments:?}: {error}");
            (OvsDaemon::Answers, None)
        }
        Err(state) => (state, None),
    }
}

/// The daemon's state, and its version if it responds.
pub(super) fn ping() -> (OvsDaemon, Option<String>) {
    command("version", &[])
}

fn trace(query: &TraceQuery, ovn: &mut Ovn) -> (OvsDaemon, Option<OvsVerdict>) {
    let Ok(port) = datapath::port_number(&query.port) else { return (ping().0, None) };
    let (daemon, text) = command("ofproto/trace", &[format!("in_port({port}),{}", query.key)]);
    log::debug!("{}", text.as_deref().unwrap_or_default());
    let Some(mut traced) = text.as_deref().and_then(trace::parse) else { return (daemon, None) };
    if let Err(error) = ovn.explain(&mut traced, query.verdict_key.destination) {
        log::warn!("cannot read OVN's databases: {error}");
    }
    (daemon, Some(traced.verdict))
}
