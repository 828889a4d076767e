//! The thread that lists the open connections, for the summary's table of clients.

use std::{collections::BTreeSet, sync::mpsc::SyncSender, thread, time::Duration};

use anyhow::Result;
use tracer_kube::Cluster;
use tracer_model::{
    filter::Filter,
    net::Endpoint,
    record::{Fact, Link},
    time::Time,
};

use crate::{clock::TraceClock, links::RtnetlinkMonitor, sockets::ConnectionLister};

/// The least time between two lists. On a large node the pause grows, so that listing takes a fiftieth of the time.
const EVERY: Duration = Duration::from_secs(3);
const PAUSE_PER_READ: u32 = 50;
/// So many clients are looked up by name.
const MAX_NAMED: usize = 256;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ListConnections {
    #[default]
    Never,
    /// A trace sees every later connection begin and end.
    AtStart,
    Repeatedly,
}

pub(super) struct ConnectionMonitor {
    pub when: ListConnections,
    pub filter: Filter,
    pub has_sock_diag: bool,
    pub cluster: Cluster,
    pub clock: TraceClock,
    pub facts: SyncSender<(Time, Fact)>,
}

impl ConnectionMonitor {
    /// It ends with the trace.
    pub(super) fn run(self) -> Result<()> {
        let directory = self.cluster.directory();
        let selectors =
            self.filter.targets.iter().filter_map(|it| directory.select_traffic(it).ok());
        let selectors = Vec::from_iter(selectors.flatten());
        drop(directory);
        // A capture is not to hold the connections that its filter would have left out.
        if selectors.is_empty() && self.filter.selects_flows() {
            return Ok(());
        }
        let (mut lister, mut last) =
            (ConnectionLister::new(selectors, self.has_sock_diag), Vec::new());
        loop {
            let began = self.clock.now();
            let connections = lister.read(&pod_links()?)?;
            if connections != last {
                let clients: BTreeSet<_> =
                    connections.iter().map(|it| Endpoint { port: 0, ..it.source() }).collect();
                let names = clients
                    .into_iter()
                    .take(MAX_NAMED)
                    .flat_map(|it| self.cluster.facts_about(it.socket(), it.proto.0));
                let mut facts =
                    names.map(Fact::Cluster).chain([Fact::Connections(connections.clone())]);
                if facts.any(|fact| self.facts.send((self.clock.now(), fact)).is_err()) {
                    return Ok(());
                }
                last = connections;
            }
            if self.when != ListConnections::Repeatedly {
                return Ok(());
            }
            thread::sleep(EVERY.max(self.clock.now().since(began) * PAUSE_PER_READ));
        }
    }
}

fn pod_links() -> Result<Vec<Link>> {
    let mut rtnetlink = RtnetlinkMonitor::open()?;
    rtnetlink.survey()?;
    let facts = &rtnetlink.facts;
    Ok(facts.pod_links().iter().filter_map(|it| facts.link(*it).cloned()).collect())
}
