//! How a source describes a kprobe or a tracepoint: where it sits, what it needs, and what is hidden without it.

use tracer_common::EventSource;

use super::layout::Kernel;

/// The names of the probes that every trace has.
pub(crate) const TC: &str = "tc";
pub(crate) const DROPS: &str = "kfree_skb";
/// All the functions that the user chose are counted under this one.
pub(crate) const FUNCTIONS: &str = "--probe";

pub(crate) struct Kprobe {
    /// The kernel function, which is also the probe's name.
    pub function: &'static str,
    pub program: &'static str,
    pub module: Option<&'static str>,
    /// Whether BTF describes what it reads.
    pub is_described: fn(&Kernel) -> bool,
    /// It sits on `__nft_trace_packet`, which nftables calls only while tracing is switched on.
    pub names_rules: bool,
    pub hides: &'static str,
    pub sources: &'static [EventSource],
}

pub(crate) struct Tracepoint {
    pub name: &'static str,
    pub program: &'static str,
    pub module: Option<&'static str>,
    pub is_described: fn(&Kernel) -> bool,
    pub hides: &'static str,
    pub sources: &'static [EventSource],
}

#[derive(Clone, Copy)]
pub(crate) enum Probe {
    Kprobe(&'static Kprobe),
    Tracepoint(&'static Tracepoint),
}

impl Probe {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Kprobe(kprobe) => kprobe.function,
            Self::Tracepoint(tracepoint) => tracepoint.name,
        }
    }

    pub(super) fn module(self) -> Option<&'static str> {
        match self {
            Self::Kprobe(kprobe) => kprobe.module,
            Self::Tracepoint(tracepoint) => tracepoint.module,
        }
    }

    pub(crate) fn sources(self) -> &'static [EventSource] {
        match self {
            Self::Kprobe(kprobe) => kprobe.sources,
            Self::Tracepoint(tracepoint) => tracepoint.sources,
        }
    }

    pub(super) fn hides(self) -> &'static str {
        match self {
            Self::Kprobe(kprobe) => kprobe.hides,
            Self::Tracepoint(tracepoint) => tracepoint.hides,
        }
    }
}
