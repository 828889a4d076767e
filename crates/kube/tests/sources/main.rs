//! The live sources, seen as the tracer sees them: through a `Cluster` and its updates.
#![cfg(target_os = "linux")]

mod api;
mod api_trouble;
mod broken_watches;
mod cache;
mod kubeconfigs;
mod offline;
mod runtime;
mod scale;
mod tracer;
