//! The thread that asks the daemons, so that one that hangs holds nothing else up.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender, SyncSender},
    },
    thread,
    time::Duration,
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
    /// With no verdict, the flows send the packet on or the daemon did not say.
    Traced(VerdictKey, Option<Arc<OvsVerdict>>),
    LoadBalancers(Vec<LoadBalancer>),
}

pub(super) struct OvsWorker {
    jobs: SyncSender<OvsJob>,
    replies: Receiver<OvsReply>,
}

impl OvsWorker {
    pub(super) fn start() -> Self {
        let (jobs, queue) = mpsc::sync_channel(QUEUED_JOBS);
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || work(&queue, &sender));
        Self { jobs, replies }
    }

    /// False if too many jobs wait.
    pub(super) fn submit(&self, job: OvsJob) -> bool {
        self.jobs.try_send(job).is_ok()
    }

    pub(super) fn next(&self, timeout: Duration) -> Option<OvsReply> {
        self.replies.recv_timeout(timeout).ok()
    }
}

/// The daemons carry the node's traffic, so they get at most 20 questions a second, and half of the time.
fn work(jobs: &Receiver<OvsJob>, replies: &Sender<OvsReply>) -> Option<()> {
    let (mut pace, mut ovn) = (Throttle::new(50, 1), Ovn::new());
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
                replies
                    .send(OvsReply::LoadBalancers(ovn::load_balancers().unwrap_or_default()))
                    .ok()?;
                // That was no question for ovs-vswitchd.
                continue;
            }
        }
        pace.end(start);
    }
    Some(())
}

fn state(daemon: OvsDaemon) -> OvsState {
    let statistics = if daemon == OvsDaemon::Answers { None } else { datapath::statistics().ok() };
    OvsState { daemon, lost_upcalls: statistics.map(|it| it.lost_upcalls) }
}

/// Gives `ovs-vswitchd` a command.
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

/// With the daemon's version.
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
