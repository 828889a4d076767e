//! The probes that a trace can do without. Each is attached if the kernel takes it, and one whose module is
//! not loaded waits for that.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Ebpf,
    maps::{Array, ProgramArray},
    programs::{KProbe, RawTracePoint},
};
use tracer_common::ModuleLayout;
use tracer_model::record::MissingProbe;
use tracer_rules::TraceSwitch;

use super::{
    errors::{brief, kprobe_support},
    layout::Kernel,
    modules::Modules,
    programs,
    site::{Kprobe, Probe, Tracepoint},
};

/// The program that the kprobes hand their packets to.
pub(super) const REPORTER: &str = "viptrace_report";

type LayoutBytes = [u8; size_of::<ModuleLayout>()];

pub(super) struct Optional {
    no_rules: bool,
    /// Why no kprobe can work, if none can.
    kprobes: Result<()>,
    modules: Modules,
    /// The probes of each module that is not loaded.
    waiting: BTreeMap<&'static str, Vec<Probe>>,
    /// Makes nftables call the function that the rule probe sits on.
    trace_switch: Option<TraceSwitch>,
}

impl Optional {
    pub(super) fn new(ebpf: &mut Ebpf, kernel: &Kernel, no_rules: bool) -> Result<Self> {
        describe_modules(ebpf, kernel)?;
        let (kprobes, modules) = (prepare_kprobes(ebpf), kernel.modules.clone());
        Ok(Self { no_rules, kprobes, modules, waiting: BTreeMap::new(), trace_switch: None })
    }

    pub(super) fn has_kprobes(&self) -> bool {
        self.kprobes.is_ok()
    }

    pub(super) fn sees_rules(&self) -> bool {
        self.trace_switch.is_some()
    }

    pub(super) fn attach(
        &mut self,
        ebpf: &mut Ebpf,
        probe: Probe,
        kernel: &Kernel,
    ) -> Result<(), MissingProbe> {
        let unloaded = probe.module().filter(|module| !self.modules.has(module));
        let outcome = self.check(probe).and_then(|()| match (unloaded, probe) {
            (Some(module), _) => {
                self.waiting.entry(module).or_default().push(probe);
                Err(anyhow!("the {module} module is not loaded"))
            }
            (None, Probe::Kprobe(kprobe)) => self.attach_kprobe(ebpf, kprobe, kernel),
            (None, Probe::Tracepoint(tracepoint)) => attach_tracepoint(ebpf, tracepoint, kernel),
        });
        outcome.map_err(|reason| MissingProbe {
            probe: probe.name().to_owned(),
            reason: reason.to_string(),
            hides: probe.hides().to_owned(),
            unused: unloaded.is_some(),
            site: None,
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
        let mut notices = Vec::new();
        for (module, probes) in loaded {
            let missing: Vec<_> =
                probes.into_iter().filter_map(|it| self.attach(ebpf, it, &kernel).err()).collect();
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

    /// Fails if no module would make the probe work.
    fn check(&self, probe: Probe) -> Result<()> {
        let Probe::Kprobe(kprobe) = probe else { return Ok(()) };
        ensure!(!(kprobe.names_rules && self.no_rules), "--no-rules");
        self.kprobes.as_ref().copied().map_err(|error| anyhow!("{error}"))
    }

    fn attach_kprobe(&mut self, ebpf: &mut Ebpf, kprobe: &Kprobe, kernel: &Kernel) -> Result<()> {
        ensure!((kprobe.is_described)(kernel), "BTF does not describe the function");
        let switch = if kprobe.names_rules { Some(TraceSwitch::hold()?) } else { None };
        let program: &mut KProbe = programs::find(ebpf, kprobe.program)?.try_into()?;
        let attached = program.load().and_then(|()| program.attach(kprobe.function, 0));
        attached.map_err(|error| anyhow!(brief(&error)))?;
        self.trace_switch = switch.or(self.trace_switch.take());
        Ok(())
    }
}

fn attach_tracepoint(ebpf: &mut Ebpf, tracepoint: &Tracepoint, kernel: &Kernel) -> Result<()> {
    ensure!((tracepoint.is_described)(kernel), "BTF does not describe what it reads");
    let program = programs::find(ebpf, tracepoint.program)?;
    programs::load(program)
        .and_then(|()| <&mut RawTracePoint>::try_from(program)?.attach(tracepoint.name))
        .map_err(|error| anyhow!(brief(&error)))?;
    Ok(())
}

fn describe_modules(ebpf: &mut Ebpf, kernel: &Kernel) -> Result<()> {
    let map = ebpf.map_mut("MODULES").context("the probes have no map MODULES")?;
    let layout: LayoutBytes = zerocopy::transmute!(kernel.of_modules);
    Ok(Array::<_, LayoutBytes>::try_from(map)?.set(0, layout, 0)?)
}

/// Puts the program that all kprobes share where they find it.
fn prepare_kprobes(ebpf: &mut Ebpf) -> Result<()> {
    kprobe_support()?;
    let program = programs::find(ebpf, REPORTER)?;
    programs::load(program).map_err(|error| anyhow!(brief(&error)))?;
    let shared = program.fd()?.try_clone()?;
    let map = ebpf.map_mut("REPORTER").context("the probes have no map REPORTER")?;
    Ok(ProgramArray::try_from(map)?.set(0, &shared, 0)?)
}
