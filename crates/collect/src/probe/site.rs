//! How a source describes a kprobe or a tracepoint: where it sits, what it needs, and what is hidden without it.

use tracer_common::EventSource;
use tracer_model::record::MissingProbe;

use super::layout::Kernel;

/// The names of the probes that every trace has.
pub(crate) const TC: &str = "tc";
pub(crate) const DROPS: &str = "kfree_skb";
/// All the functions that the user chose are counted under this one.
pub(crate) const FUNCTIONS: &str = "--probe";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ProbeKind {
    Tracepoint,
    Kprobe,
    /// The kprobe on `__nft_trace_packet`, which nftables calls only while tracing is switched on.
    RuleKprobe,
}

#[derive(Clone, Copy)]
pub(crate) struct Probe {
    pub(super) kind: ProbeKind,
    /// The kernel function or the tracepoint.
    pub name: &'static str,
    pub(super) program: &'static str,
    /// What a trace cannot show without it.
    pub(super) hides: &'static str,
    pub(super) module: Option<&'static str>,
    /// Whether BTF describes what it reads.
    pub(super) is_described: fn(&Kernel) -> bool,
    pub sources: &'static [EventSource],
}

impl Probe {
    pub(crate) const fn kprobe(name: &'static str, program: &'static str) -> Self {
        let kind = ProbeKind::Kprobe;
        Self { kind, name, program, hides: "", module: None, is_described: |_| true, sources: &[] }
    }

    pub(crate) const fn tracepoint(name: &'static str, program: &'static str) -> Self {
        Self { kind: ProbeKind::Tracepoint, ..Self::kprobe(name, program) }
    }

    pub(crate) const fn rule_kprobe(name: &'static str, program: &'static str) -> Self {
        Self { kind: ProbeKind::RuleKprobe, ..Self::kprobe(name, program) }
    }

    pub(crate) const fn in_module(self, module: &'static str) -> Self {
        Self { module: Some(module), ..self }
    }

    pub(crate) const fn needs(self, is_described: fn(&Kernel) -> bool) -> Self {
        Self { is_described, ..self }
    }

    /// Every probe states the events that it emits, and what they show to the user.
    pub(crate) const fn shows(self, sources: &'static [EventSource], what: &'static str) -> Self {
        Self { sources, hides: what, ..self }
    }
}

pub(crate) fn missing_probe(probe: &str, reason: &str, hides: &str) -> MissingProbe {
    let [probe, reason, hides] = [probe, reason, hides].map(str::to_owned);
    MissingProbe { probe, reason, hides, unused: false, site: None }
}
