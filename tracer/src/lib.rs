//! An eBPF packet tracer for a Kubernetes node's datapath.
