//! What the caller of a live trace asks for.

use std::{path::PathBuf, time::Duration};

use tracer_model::filter::Filter;

use super::{connections::ListConnections, handle::TraceHandle};
use crate::probe;

#[derive(Clone, Default)]
pub struct TraceRequest {
    pub filter: Filter,
    pub probes: probe::ProbeOptions,
    /// The patterns of `--probe`: kernel functions to attach kprobes to.
    pub functions: Vec<String>,
    /// A file with the addresses of the filter's named targets. With it, the cluster is not queried
    /// for them.
    pub resolved_targets_file: Option<PathBuf>,
    /// The records go into a capture, which may be read together with another node's.
    pub is_captured: bool,
    pub lists_connections: ListConnections,
    pub duration: Option<Duration>,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub handle: TraceHandle,
    /// Whether any output has been read within the given time. One record can produce a lot of
    /// output, so a slow reader may take no new record for long without being stalled.
    pub output_read_within: Option<fn(Duration) -> bool>,
}

impl TraceRequest {
    pub(super) fn resolves_target_names(&self) -> bool {
        self.filter.has_names() && self.resolved_targets_file.is_none()
    }
}
