//! Loads the probes, attaches them and reads what they write. The only user of aya.

mod btf;
mod clsact;
mod conditions;
mod errors;
mod layout;
mod programs;
mod ring;
mod site;
mod tc;

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt, path::Path, thread};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Array, ProgramArray},
    programs::{KProbe, RawTracePoint},
};
pub(crate) use conditions::Conditions;
use errors::kprobe_support;
pub(crate) use errors::require_privileges;
use layout::Kernel;
pub(crate) use ring::{Batch, Reader};
pub(crate) use site::{Kprobe, Tracepoint};
use tracer_common::{ABSENT, Settings};
use tracer_model::{
    facts::Facts,
    filter::Filter,
    record::{MissingProbe, Probes},
};
use tracer_rules::TraceSwitch;
use zerocopy::IntoBytes;

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("object/x86_64.bpf.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("object/aarch64.bpf.o");

/// The names of the probes that every trace has.
pub(crate) const TC: &str = "tc";
pub(crate) const DROPS: &str = "kfree_skb";
/// The program that the kprobes hand their packets to.
const REPORTER: &str = "viptrace_report";

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub no_rules: bool,
    /// Bytes to keep of each packet, where that is more than its headers.
    pub snaplen: u16,
}

/// The attached probes. Dropping this detaches them.
pub(crate) struct Tracer {
    tc: tc::Attachments,
    pub conditions: Conditions,
    /// What is attached and what is not.
    pub probes: Probes,
    /// Makes nftables call the function that the rule probe sits on.
    trace_switch: Option<TraceSwitch>,
    ebpf: Ebpf,
}

pub(crate) struct Loaded {
    pub tracer: Tracer,
    pub reader: Reader,
    pub abilities: Abilities,
}

/// What the collectors need to know of the kernel and of the probes that it took.
pub(crate) struct Abilities {
    /// Empty on a kernel that names none.
    pub drop_reasons: HashMap<u32, String>,
    /// A probe sees each nftables rule that drops a packet.
    pub sees_rules: bool,
    /// sock_diag is built in, so that asking it loads no module.
    pub has_sock_diag: bool,
}

impl Tracer {
    /// Loads the probes, and attaches all but the tc programs, which [`Self::follow`] attaches.
    pub(crate) fn load(
        filter: &Filter,
        options: Options,
        kprobes: &[&[Kprobe]],
        tracepoints: &[Tracepoint],
    ) -> Result<Loaded> {
        // Making a loader reads the kernel's BTF too.
        let (kernel, mut loader) = thread::scope(|scope| {
            let kernel = scope.spawn(Kernel::read);
            let loader = EbpfLoader::new();
            (kernel.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), loader)
        });
        let kernel = kernel?;
        let netns =
            fs::metadata("/proc/thread-self/ns/net").context("cannot read /proc; mount it")?;
        let diagnostics = log::log_enabled!(log::Level::Debug);
        let settings = Settings {
            netns: netns.ino() as u32,
            snaplen: options.snaplen,
            flags: conditions::flags(filter) | if diagnostics { Settings::DIAGNOSTICS } else { 0 },
        };
        errors::lift_limits();
        let (rules, calls) = (kernel.rules.unwrap_or_default(), kernel.calls.unwrap_or_default());
        let mut ebpf = loader
            .btf(None)
            .verifier_log_level(if diagnostics {
                VerifierLogLevel::default()
            } else {
                VerifierLogLevel::DISABLE
            })
            .override_global("LAYOUT", kernel.layout.as_bytes(), true)
            .override_global("RULE_LAYOUT", rules.as_bytes(), true)
            .override_global("CALL_LAYOUT", calls.as_bytes(), true)
            .override_global("SETTINGS", settings.as_bytes(), true)
            .load(OBJECT)
            .map_err(|error| errors::refused("the probes' maps", &error))?;
        let drops = if kernel.drop_reasons.is_empty() { "viptrace_free" } else { "viptrace_drop" };
        let mut large = vec![drops, tc::ON_ETHERNET[0], tc::ON_ETHERNET[1]];
        large.extend(kprobe_support().is_ok().then_some(REPORTER));
        large.extend(tracepoints.iter().map(|tracepoint| tracepoint.program));
        programs::preload(&mut ebpf, &large);
        let conditions = Conditions::new(&mut ebpf, filter)?;
        let mut tracer = Self {
            tc: tc::Attachments::default(),
            conditions,
            probes: Probes { attached: vec![TC.to_owned()], missing: Vec::new() },
            trace_switch: None,
            ebpf,
        };
        tracer.attach_drops(drops, &kernel)?;
        for tracepoint in tracepoints {
            tracer.attach_tracepoint(tracepoint, &kernel);
        }
        let prepared = tracer.prepare_kprobes();
        for kprobe in kprobes.iter().copied().flatten() {
            tracer.attach_kprobe(kprobe, &prepared, &kernel, options);
        }
        if kernel.layout.skb_nfct == ABSENT {
            let hides = "conntrack state, and translation of the node's own connections";
            tracer.lacks("conntrack", "BTF does not describe conntrack entries", hides, false);
        }
        let reader = Reader::new(&mut tracer.ebpf)?;
        let abilities = Abilities {
            drop_reasons: kernel.drop_reasons,
            sees_rules: tracer.trace_switch.is_some(),
            has_sock_diag: kernel.has_sock_diag,
        };
        Ok(Loaded { tracer, reader, abilities })
    }

    /// What the probes write through aya-log, to be flushed now and then.
    pub(crate) fn logger(&mut self) -> Option<aya_log::EbpfLogger<&'static dyn log::Log>> {
        log::log_enabled!(log::Level::Debug)
            .then(|| aya_log::EbpfLogger::init(&mut self.ebpf).ok())?
    }

    /// Brings the tc programs and the conditions in line with the node's links. Returns what could not
    /// be attached.
    pub(crate) fn follow(&mut self, facts: &Facts) -> Result<Vec<MissingProbe>> {
        self.conditions.follow(facts)?;
        self.tc.follow(&mut self.ebpf, facts)
    }

    /// Starts or stops the events, of all probes at once. There are none until this is called.
    pub(crate) fn record(&mut self, on: bool) -> Result<()> {
        let map = self.ebpf.map_mut("RECORDING").context("the probes have no map RECORDING")?;
        Ok(Array::try_from(map)?.set(0, u32::from(on), 0)?)
    }

    /// Quicker than dropping it: the kernel waits after each detachment, and two kinds can wait at once.
    pub(crate) fn detach(self) {
        let Self { tc, ebpf, .. } = self;
        thread::scope(|scope| {
            scope.spawn(|| drop(ebpf));
            drop(tc);
        });
    }

    /// Whether a link is waiting for [`Self::follow`] to be called again.
    pub(crate) fn has_waiting_links(&self) -> bool {
        self.tc.has_waiting()
    }

    fn lacks(&mut self, probe: &str, reason: &str, hides: &str, unused: bool) {
        let [probe, reason, hides] = [probe, reason, hides].map(str::to_owned);
        self.probes.missing.push(MissingProbe { probe, reason, hides, unused, site: None });
    }

    fn attach_drops(&mut self, name: &str, kernel: &Kernel) -> Result<()> {
        let program = programs::find(&mut self.ebpf, name)?;
        programs::load(program)
            .and_then(|()| <&mut RawTracePoint>::try_from(program)?.attach(DROPS))
            .map_err(|error| errors::refused("the drop probe", &error))?;
        self.probes.attached.push(DROPS.to_owned());
        if kernel.drop_reasons.is_empty() {
            let hides = "the kernel's reason for a drop";
            self.lacks("drop reasons", "this kernel names none", hides, false);
        }
        Ok(())
    }

    fn attach_tracepoint(&mut self, tracepoint: &Tracepoint, kernel: &Kernel) {
        let mut attach = || {
            ensure!((tracepoint.is_described)(kernel), "BTF does not describe what it reads");
            let program = programs::find(&mut self.ebpf, tracepoint.program)?;
            programs::load(program)
                .and_then(|()| <&mut RawTracePoint>::try_from(program)?.attach(tracepoint.name))
                .map_err(|error| anyhow!(errors::brief(&error)))
        };
        match attach() {
            Ok(_) => self.probes.attached.push(tracepoint.name.to_owned()),
            Err(reason) => {
                self.lacks(tracepoint.name, &reason.to_string(), tracepoint.hides, false)
            }
        }
    }

    /// Puts the program that all kprobes share where they find it.
    fn prepare_kprobes(&mut self) -> Result<()> {
        kprobe_support()?;
        let program = programs::find(&mut self.ebpf, REPORTER)?;
        programs::load(program).map_err(|error| anyhow!(errors::brief(&error)))?;
        let shared = program.fd()?.try_clone()?;
        let map = self.ebpf.map_mut("REPORTER").context("the probes have no map REPORTER")?;
        Ok(ProgramArray::try_from(map)?.set(0, &shared, 0)?)
    }

    fn attach_kprobe(
        &mut self,
        kprobe: &Kprobe,
        prepared: &Result<()>,
        kernel: &Kernel,
        options: Options,
    ) {
        let names_rules = kprobe.names_rules;
        let unused = is_unloaded(kprobe.module);
        let mut attach = || {
            ensure!(!(names_rules && options.no_rules), "--no-rules");
            prepared.as_ref().map_err(|error| anyhow!("{error}"))?;
            ensure!(!unused, "the {} module is not loaded", kprobe.module);
            ensure!((kprobe.is_described)(kernel), "BTF does not describe the function");
            let switch = names_rules.then(TraceSwitch::hold).transpose()?;
            let program: &mut KProbe =
                programs::find(&mut self.ebpf, kprobe.program)?.try_into()?;
            let attached = program.load().and_then(|()| program.attach(kprobe.function, 0));
            attached.map_err(|error| anyhow!(errors::brief(&error)))?;
            self.trace_switch = switch.or(self.trace_switch.take());
            Ok(())
        };
        match attach() {
            Ok(()) => self.probes.attached.push(kprobe.function.to_owned()),
            Err(reason) => self.lacks(kprobe.function, &reason.to_string(), kprobe.hides, unused),
        }
    }
}

/// Whether a module is known not to be in the kernel. One that is built in may leave no sign, except
/// IPVS, so for the others attaching has to tell.
fn is_unloaded(module: &str) -> bool {
    module == "ip_vs" && !Path::new("/proc/thread-self/net/ip_vs").exists()
}
