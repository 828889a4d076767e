//! The kprobes and tracepoints that a trace can do without. Each is attached if the kernel accepts it, and one whose
//! module is not loaded waits for that.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use aya::{
    Ebpf,
    maps::{Array, ProgramArray},
    programs::{
        KProbe, Program, RawTracePoint, kprobe::KProbeLink, raw_trace_point::RawTracePointLinkId,
    },
};
use tracer_common::ModuleLayout;
use tracer_model::record::MissingProbe;

use super::{
    errors::{brief, kprobe_support},
    layout::Kernel,
    modules::Modules,
    options::ProbeOptions,
    programs::{self, ProgramSet},
    site::{Probe, ProbeKind, missing_probe},
};
use crate::netfilter::NftraceKey;

/// The program that the kprobes tail-call with their packets.
pub(super) const REPORTER: &str = "viptrace_report";

type LayoutBytes = [u8; size_of::<ModuleLayout>()];

pub(crate) struct OptionalProbes {
    options: ProbeOptions,
    /// Why no kprobe can work, if none can.
    kprobes: Result<()>,
    modules: Modules,
    /// The probes of each module that is not loaded.
    waiting: BTreeMap<&'static str, Vec<Probe>>,
    /// While this is held, `nft_do_chain` calls `__nft_trace_packet`, where the rule probe sits.
    nftrace_key: Option<NftraceKey>,
    /// A watch loads the rule probe at start, and attaches it only for short periods.
    deferred_rule_probe: Option<Probe>,
    temporary_rule_probe: Option<(KProbeLink, NftraceKey)>,
    /// By the names of their programs. `None` while one is detached for a time.
    tracepoints: BTreeMap<&'static str, Option<RawTracePointLinkId>>,
}

impl OptionalProbes {
    pub(super) fn new(ebpf: &mut Ebpf, kernel: &Kernel, options: ProbeOptions) -> Result<Self> {
        describe_modules(ebpf, kernel)?;
        let (kprobes, modules) = (kprobe_support(), kernel.modules.clone());
        Ok(Self {
            options,
            kprobes,
            modules,
            waiting: BTreeMap::new(),
            nftrace_key: None,
            deferred_rule_probe: None,
            temporary_rule_probe: None,
            tracepoints: BTreeMap::new(),
        })
    }

    pub(crate) fn has_kprobes(&self) -> bool {
        self.kprobes.is_ok()
    }

    pub(super) fn sees_rules(&self) -> bool {
        self.nftrace_key.is_some()
    }

    /// Loads [`REPORTER`] and puts it in the kprobes' program array. False if the kernel refuses that, and then every
    /// kprobe has been unloaded again.
    pub(super) fn connect_reporter(&mut self, ebpf: &mut Ebpf) -> bool {
        if self.kprobes.is_err() {
            return true;
        }
        let Err(reason) = install_reporter(ebpf) else { return true };
        for (_, program) in ebpf.programs_mut() {
            if let Program::KProbe(program) = program {
                // It fails for one that was never loaded.
                let _ = program.unload();
            }
        }
        (self.kprobes, self.nftrace_key, self.deferred_rule_probe) = (Err(reason), None, None);
        self.waiting.clear();
        false
    }

    pub(super) fn attach(
        &mut self,
        set: &mut ProgramSet,
        probe: Probe,
        kernel: &Kernel,
    ) -> Result<(), MissingProbe> {
        let unloaded = probe.module.filter(|module| !self.modules.has(module));
        let outcome = self.check(probe).and_then(|()| {
            if let Some(module) = unloaded {
                self.waiting.entry(module).or_default().push(probe);
                bail!("the {module} module is not loaded");
            }
            let program = set.find(probe.program)?;
            match probe.kind {
                ProbeKind::Tracepoint => self.attach_tracepoint(program, probe, kernel),
                _ => self.attach_kprobe(program, probe, kernel),
            }
        });
        outcome.map_err(|reason| MissingProbe {
            unused: unloaded.is_some(),
            ..missing_probe(probe.name, &reason.to_string(), probe.hides)
        })
    }

    /// Returns lines for the user.
    pub(super) fn follow_modules(&mut self, ebpf: &mut Ebpf) -> Result<Vec<String>> {
        let loaded: Vec<_> =
            self.waiting.extract_if(.., |module, _| self.modules.has(module)).collect();
        if loaded.is_empty() {
            return Ok(Vec::new());
        }
        let kernel = Kernel::read()?;
        describe_modules(ebpf, &kernel)?;
        let (mut set, mut notices) = (ProgramSet::all(ebpf), Vec::new());
        for (module, probes) in loaded {
            let outcomes = probes.into_iter().map(|it| self.attach(&mut set, it, &kernel));
            let missing: Vec<_> = outcomes.filter_map(Result::err).collect();
            if missing.is_empty() {
                notices.push(format!(
                    "The {module} module has been loaded, and its probes are attached."
                ));
            }
            notices
                .extend(missing.iter().map(|it| format!("Cannot see {}: {}", it.hides, it.reason)));
        }
        Ok(notices)
    }

    pub(super) fn name_rules(&mut self, ebpf: &mut Ebpf, on: bool) -> Result<()> {
        let Some(probe) = self.deferred_rule_probe.filter(|_| on) else {
            self.temporary_rule_probe = None;
            return Ok(());
        };
        let nftrace_key = NftraceKey::hold()?;
        let program: &mut KProbe = programs::find(ebpf, probe.program)?.try_into()?;
        let link = program.attach(probe.name, 0).map_err(|error| anyhow!(brief(&error)))?;
        self.temporary_rule_probe = Some((program.take_link(link)?, nftrace_key));
        Ok(())
    }

    /// Fails if the probe cannot work, whether or not its module is loaded.
    fn check(&self, probe: Probe) -> Result<()> {
        match (probe.kind, &self.kprobes) {
            (ProbeKind::RuleKprobe, _) if self.options.no_rules => bail!("--no-rules"),
            (ProbeKind::Tracepoint, _) | (_, Ok(())) => Ok(()),
            (_, Err(error)) => bail!("{error}"),
        }
    }

    fn attach_kprobe(
        &mut self,
        program: &mut Program,
        probe: Probe,
        kernel: &Kernel,
    ) -> Result<()> {
        ensure!((probe.is_described)(kernel), "BTF does not describe the function");
        let names_rules = probe.kind == ProbeKind::RuleKprobe;
        if names_rules && self.options.is_watch {
            programs::load(program).map_err(|error| anyhow!(brief(&error)))?;
            self.deferred_rule_probe = Some(probe);
            return Ok(());
        }
        let nftrace_key = if names_rules { Some(NftraceKey::hold()?) } else { None };
        let program: &mut KProbe = program.try_into()?;
        let attached = program.load().and_then(|()| program.attach(probe.name, 0));
        attached.map_err(|error| anyhow!(brief(&error)))?;
        self.nftrace_key = nftrace_key.or(self.nftrace_key.take());
        Ok(())
    }

    fn attach_tracepoint(
        &mut self,
        program: &mut Program,
        probe: Probe,
        kernel: &Kernel,
    ) -> Result<()> {
        ensure!((probe.is_described)(kernel), "BTF does not describe what it reads");
        let link = programs::load(program)
            .and_then(|()| <&mut RawTracePoint>::try_from(program)?.attach(probe.name))
            .map_err(|error| anyhow!(brief(&error)))?;
        self.tracepoints.insert(probe.program, Some(link));
        Ok(())
    }

    /// Detaches a tracepoint for a while, or attaches it again. One that was never attached stays so.
    pub(super) fn set_attached(&mut self, ebpf: &mut Ebpf, probe: Probe, on: bool) -> Result<()> {
        let Some(link) = self.tracepoints.get_mut(probe.program) else { return Ok(()) };
        let program: &mut RawTracePoint = programs::find(ebpf, probe.program)?.try_into()?;
        match (link.take(), on) {
            (Some(attached), false) => program.detach(attached)?,
            (None, true) => *link = Some(program.attach(probe.name)?),
            (unchanged, _) => *link = unchanged,
        }
        Ok(())
    }
}

fn describe_modules(ebpf: &mut Ebpf, kernel: &Kernel) -> Result<()> {
    let map = programs::map(ebpf, ".bss.modules")?;
    let layout: LayoutBytes = zerocopy::transmute!(kernel.of_modules);
    Ok(Array::<_, LayoutBytes>::try_from(map)?.set(0, layout, 0)?)
}

fn install_reporter(ebpf: &mut Ebpf) -> Result<()> {
    let program = programs::find(ebpf, REPORTER)?;
    programs::load(program).map_err(|error| anyhow!(brief(&error)))?;
    let shared = program.fd()?.try_clone()?;
    let map = programs::map(ebpf, "REPORTER")?;
    Ok(ProgramArray::try_from(map)?.set(0, &shared, 0)?)
}
