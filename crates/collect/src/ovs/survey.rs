//! Reads the state of Open vSwitch once, for `viptrace check`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tracer_model::record::OvsDaemon;

use super::{datapath, ovn, sockets, worker};

pub struct OvsSurvey {
    pub daemon: OvsDaemon,
    pub version: Option<String>,
    /// The number of ports of each bridge.
    pub bridges: BTreeMap<String, usize>,
    /// The kernel datapath's statistics, if they can be read.
    pub cached_flows: Option<u64>,
    pub lost_upcalls: Option<u64>,
    pub has_ovn: bool,
}

#[derive(Deserialize)]
struct Bridge {
    name: String,
    /// One UUID, or `["set", [UUID, …]]`.
    ports: Value,
}

/// Call this only on a node that has an Open vSwitch interface.
pub(crate) fn survey_ovs() -> OvsSurvey {
    let (daemon, greeting) = worker::ping();
    let statistics = datapath::statistics().ok();
    let bridges = sockets::ovs_database().and_then(|mut database| {
        database.select::<Bridge>(("Open_vSwitch", "Bridge"), &[], &["name", "ports"]).ok()
    });
    OvsSurvey {
        daemon,
        version: greeting
            .and_then(|text| Some(text.lines().next()?.rsplit(' ').next()?.to_owned())),
        bridges: bridges
            .into_iter()
            .flatten()
            .map(|it| (it.name, it.ports[1].as_array().map_or(1, Vec::len)))
            .collect(),
        cached_flows: statistics.map(|it| it.cached_flows),
        lost_upcalls: statistics.map(|it| it.lost_upcalls),
        has_ovn: ovn::is_reachable(),
    }
}
