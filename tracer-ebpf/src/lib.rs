//! viptrace's eBPF probes.
