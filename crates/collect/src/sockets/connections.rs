//! Lists the TCP connections that are open, from the sockets of the node and its pods.
//!
//! An idle connection has no packets, so nothing else shows that its client depends on its server.

use std::net::IpAddr;

use anyhow::Result;
use rustc_hash::FxHashSet;
use tracer_model::{
    cluster::Selector,
    net::{Endpoint, Tuple},
    record::Link,
};

use super::{NetnsResolver, table};

const MAX_CONNECTIONS: usize = 8192;

pub(crate) struct ConnectionLister {
    namespaces: NetnsResolver,
    has_sock_diag: bool,
    /// With none, every connection is listed.
    selectors: Vec<Selector>,
}

impl ConnectionLister {
    pub(crate) fn new(selectors: Vec<Selector>, has_sock_diag: bool) -> Self {
        Self { namespaces: NetnsResolver::default(), has_sock_diag, selectors }
    }

    /// Each as its client sends it, in order. A namespace that cannot be read is left out.
    pub(crate) fn read(&mut self, pods: &[Link]) -> Result<Vec<Tuple>> {
        let has_diag = self.has_sock_diag || table::are_modules_loaded();
        let mut all = table::connections(has_diag)?;
        all.retain(|it| self.is_selected(it));
        let mut seen = FxHashSet::default();
        for (_, netns) in
            self.namespaces.open_all(pods)?.into_iter().filter(|(_, it)| seen.insert(it.inode))
        {
            let own = netns.run(|| table::connections(has_diag)).unwrap_or_default();
            all.extend(own.into_iter().filter(|it| self.is_selected(it)));
            all.truncate(MAX_CONNECTIONS);
        }
        all.sort_by_key(|it| (it.source(), it.destination()));
        Ok(all)
    }

    fn is_selected(&self, connection: &Tuple) -> bool {
        let has = |selector: &Selector, address: IpAddr| {
            selector.net.is_some_and(|it| it.contains(&address))
        };
        let selects = |end: Endpoint| {
            self.selectors
                .iter()
                .any(|it| has(it, end.address) && it.port.is_none_or(|port| port == end.port))
        };
        !connection.dst.is_loopback()
            && !connection.src.is_loopback()
            && (self.selectors.is_empty()
                || selects(connection.destination())
                || selects(connection.source()))
    }
}
