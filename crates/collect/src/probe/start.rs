//! Loads the probes, and attaches those that a trace starts with.
//!
//! Nearly all of that time is the kernel's. It verifies the large programs, patches its own code for each kprobe, and
//! may wait out an RCU grace period for each tc program. So the kprobes are attached on a thread of their own, and the
//! tc programs are verified first, so that attaching them overlaps with verifying the rest.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt, thread};

use anyhow::{Context, Result};
use aya::{Ebpf, VerifierLogLevel, programs::RawTracePoint};
use tracer_common::{
    ABSENT, CONNECTION_CHUNKS, FLOW_BUCKETS, Layout, MAX_COUNTED_BACKENDS, MAX_COUNTED_CODES,
    ProbeConfig,
};
use tracer_model::{
    facts::Facts,
    filter::Filter,
    record::{MissingProbe, Probes},
};
use zerocopy::IntoBytes;

use super::{
    cast::Cast,
    conditions::{self, Conditions},
    errors,
    image::Image,
    layout::Kernel,
    modules::Modules,
    optional::{OptionalProbes, REPORTER},
    options::ProbeOptions,
    programs::{self, ProgramSet},
    ring::{self, EventRing},
    site::{DROPS, Probe, ProbeKind, TC, missing_probe},
    tc,
    tracer::{Tracer, follow_links},
};

pub(crate) struct Loaded {
    pub tracer: Tracer,
    pub reader: EventRing,
    pub support: KernelSupport,
    pub missing_on_links: Vec<MissingProbe>,
}

/// What the collectors need to know of the kernel, and of the probes that it accepted.
pub(crate) struct KernelSupport {
    /// Empty on a kernel that names none.
    pub drop_reasons: HashMap<u32, String>,
    /// A probe sees each nftables rule that drops a packet.
    pub sees_rules: bool,
    /// That probe is attached only for short periods, so a drop with no event from it may still be a rule's.
    pub attaches_rules_on_demand: bool,
    /// sock_diag is built in, so that asking it loads no module.
    pub has_sock_diag: bool,
    pub modules: Modules,
}

impl Tracer {
    /// The tc programs go on the interfaces in `facts`.
    pub(crate) fn load(
        filter: &Filter,
        options: ProbeOptions,
        facts: &Facts,
        probes: &[&[Probe]],
    ) -> Result<Loaded> {
        let kernel = Kernel::read()?;
        let mut ebpf = create_maps(filter, options, &kernel)?;
        let mut conditions =
            Conditions::new(&mut ebpf, Some(filter).filter(|_| !options.is_watch))?;
        let mut optional = OptionalProbes::new(&mut ebpf, &kernel, options)?;
        let mut tc = tc::Attachments::default();

        let (tracepoints, kprobes): (Vec<_>, Vec<_>) =
            probes.concat().into_iter().partition(|it| it.kind == ProbeKind::Tracepoint);
        let mut large = vec![drop_program(&kernel)];
        large.extend(optional.has_kprobes().then_some(REPORTER));
        let described = tracepoints.iter().filter(|it| (it.is_described)(&kernel));
        large.extend(described.map(|it| it.program));
        let attach_kprobes = |optional: &mut OptionalProbes, set: &mut ProgramSet| -> Vec<_> {
            kprobes.iter().map(|&probe| optional.attach(set, probe, &kernel)).collect()
        };

        let mut rest = ProgramSet::all(&mut ebpf);
        let (mut on_links, mut to_verify) = (rest.split_off(tc::ON_LINKS), rest.split_off(&large));
        let (of_links, mut of_kprobes) = thread::scope(|scope| {
            let of_kprobes = scope.spawn(|| attach_kprobes(&mut optional, &mut rest));
            on_links.preload(&tc::ON_ETHERNET);
            scope.spawn(|| to_verify.preload(&large));
            let of_links = follow_links(&mut tc, &mut conditions, &mut on_links, facts);
            (of_links, programs::join(of_kprobes))
        });
        let missing_on_links = of_links?;
        if !optional.connect_reporter(&mut ebpf) {
            of_kprobes = attach_kprobes(&mut optional, &mut ProgramSet::all(&mut ebpf));
        }

        let probes = Probes { attached: vec![TC.to_owned()], missing: Vec::new() };
        let counted = ring::LoadedPrograms::default();
        let mut tracer =
            Self { tc, conditions, probes, optional, kernel: kernel.clone(), counted, ebpf };
        tracer.attach_drops(&kernel)?;
        for probe in tracepoints {
            let outcome =
                tracer.optional.attach(&mut ProgramSet::all(&mut tracer.ebpf), probe, &kernel);
            tracer.record_outcome(outcome.map(|()| probe.name));
        }
        for (probe, outcome) in kprobes.iter().zip(of_kprobes) {
            tracer.record_outcome(outcome.map(|()| probe.name));
        }
        if kernel.layout.skb_nfct == ABSENT {
            let hides = "conntrack state, and translation of the node's own connections";
            tracer.lacks("conntrack", "BTF does not describe conntrack entries", hides);
        }
        let reader = EventRing::new(&mut tracer.ebpf, tracer.counted.clone(), options.is_watch)?;
        let support = KernelSupport {
            drop_reasons: kernel.drop_reasons,
            sees_rules: tracer.optional.sees_rules(),
            attaches_rules_on_demand: options.is_watch,
            modules: kernel.modules,
            has_sock_diag: kernel.has_sock_diag,
        };
        Ok(Loaded { tracer, reader, support, missing_on_links })
    }

    fn lacks(&mut self, probe: &str, reason: &str, hides: &str) {
        self.probes.missing.push(missing_probe(probe, reason, hides));
    }

    fn attach_drops(&mut self, kernel: &Kernel) -> Result<()> {
        let program = programs::find(&mut self.ebpf, drop_program(kernel))?;
        programs::load(program)
            .and_then(|()| <&mut RawTracePoint>::try_from(program)?.attach(DROPS))
            .map_err(|error| errors::refused("the drop probe", &error))?;
        self.probes.attached.push(DROPS.to_owned());
        if kernel.drop_reasons.is_empty() {
            let hides = "the kernel's reason for a drop";
            self.lacks("drop reasons", "this kernel names none", hides);
        }
        Ok(())
    }
}

fn drop_program(kernel: &Kernel) -> &'static str {
    if kernel.drop_reasons.is_empty() { "viptrace_free" } else { "viptrace_drop" }
}

/// Creates the maps, and sets the constants that fit the probes to the kernel and the options. No program is loaded
/// yet.
fn create_maps(filter: &Filter, options: ProbeOptions, kernel: &Kernel) -> Result<Ebpf> {
    let netns = fs::metadata(crate::netns::OWN).context("cannot read /proc; mount it")?;
    let diagnostics = log::log_enabled!(log::Level::Debug);
    let config = ProbeConfig {
        netns: netns.ino() as u32,
        ring_bytes: options.ring_bytes(),
        snaplen: options.snaplen,
        flags: if options.is_watch { ProbeConfig::WATCH } else { conditions::flags(filter) }
            | if kernel.has_ipsec_helper { ProbeConfig::IPSEC } else { 0 }
            | if kernel.has_registers_helper { ProbeConfig::REGISTERS } else { 0 }
            | if options.has_stacks { ProbeConfig::STACK } else { 0 }
            | if diagnostics { ProbeConfig::DIAGNOSTICS } else { 0 },
    };
    errors::lift_limits();
    let (calls, hooks) = (kernel.calls.unwrap_or_default(), kernel.hooks.unwrap_or_default());
    let cast = kernel.cast.filter(Cast::works);
    let layout = Layout { cast_type: cast.map_or(0, |cast| cast.to), ..kernel.layout };
    let expression = filter.expression.as_ref().filter(|_| !options.is_watch);
    let mut image = Image::completed(cast, expression)?;
    if !diagnostics {
        image.drop_source_lines()?;
    }
    let log_level =
        if diagnostics { VerifierLogLevel::default() } else { VerifierLogLevel::DISABLE };
    let in_watch = |entries| if options.is_watch { entries } else { 1 };
    programs::loader()
        .btf(None)
        .verifier_log_level(log_level)
        .override_global("LAYOUT", layout.as_bytes(), true)
        .override_global("CALL_LAYOUT", calls.as_bytes(), true)
        .override_global("HOOK_LAYOUT", hooks.as_bytes(), true)
        .override_global("CONFIG", config.as_bytes(), true)
        .map_max_entries("BUDGET_IDS", in_watch(FLOW_BUCKETS as u32))
        .map_max_entries("CONNECTIONS", in_watch(CONNECTION_CHUNKS))
        .map_max_entries("BACKENDS", in_watch(MAX_COUNTED_BACKENDS))
        .map_max_entries("CODES", in_watch(MAX_COUNTED_CODES))
        .map_max_entries("EVENTS", config.ring_bytes)
        .load(image.bytes())
        .map_err(|error| errors::refused("the probes' maps", &error))
}
