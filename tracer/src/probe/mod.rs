//! Loads the probes, attaches them and reads what they write. The only user of aya.

mod btf;
mod clsact;
mod conditions;
mod decode;
mod errors;
mod layout;
mod ring;
mod symbols;
mod table;
mod tc;

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    programs::{KProbe, Program, RawTracePoint},
};
pub use conditions::Conditions;
pub use decode::{Decoded, Decoder, RuleHit};
use errors::kprobe_support;
pub use errors::require_privileges;
use layout::Kernel;
pub use ring::{Batch, Reader};
use tracer_common::{ABSENT, Settings};
use tracer_rules::TraceSwitch;
use zerocopy::IntoBytes;

use crate::{
    facts::Facts,
    filter::Filter,
    record::{MissingProbe, Probes},
};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("object/x86_64.bpf.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("object/aarch64.bpf.o");

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub no_rules: bool,
    /// Bytes to keep of each packet, where that is more than its headers.
    pub snaplen: u16,
}

/// The attached probes. Dropping this detaches them.
pub struct Tracer {
    tc: tc::Attachments,
    pub conditions: Conditions,
    /// What is attached and what is not.
    pub probes: Probes,
    /// Makes nftables call the function that the rule probe sits on.
    trace_switch: Option<TraceSwitch>,
    ebpf: Ebpf,
}

pub struct Loaded {
    pub tracer: Tracer,
    pub reader: Reader,
    pub decoder: Decoder,
}

impl Tracer {
    /// Loads the probes, and attaches all but the tc programs, which [`Self::follow`] attaches.
    pub fn load(filter: &Filter, options: Options) -> Result<Loaded> {
        let kernel = Kernel::read()?;
        let netns =
            fs::metadata("/proc/thread-self/ns/net").context("cannot read /proc; mount it")?;
        let diagnostics = log::log_enabled!(log::Level::Debug);
        let settings = Settings {
            netns: netns.ino() as u32,
            snaplen: options.snaplen,
            flags: conditions::flags(filter) | if diagnostics { Settings::DIAGNOSTICS } else { 0 },
        };
        errors::lift_limits();
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .verifier_log_level(if diagnostics {
                VerifierLogLevel::default()
            } else {
                VerifierLogLevel::DISABLE
            })
            .override_global("LAYOUT", kernel.layout.as_bytes(), true)
            .override_global("RULE_LAYOUT", kernel.rules.unwrap_or_default().as_bytes(), true)
            .override_global("SETTINGS", settings.as_bytes(), true)
            .load(OBJECT)
            .map_err(|error| errors::refused("the probes' maps", &error))?;
        let conditions = Conditions::new(&mut ebpf, filter)?;
        let mut tracer = Self {
            tc: tc::Attachments::default(),
            conditions,
            probes: Probes { attached: vec![table::TC.to_owned()], missing: Vec::new() },
            trace_switch: None,
            ebpf,
        };
        tracer.attach_drops(&kernel)?;
        for kprobe in table::KPROBES {
            tracer.attach_kprobe(kprobe, &kernel, options);
        }
        if kernel.layout.skb_nfct == ABSENT {
            let hides = "conntrack state, and translation of the node's own connections";
            tracer.lacks("conntrack", "BTF does not describe conntrack entries", hides, false);
        }
        let reader = Reader::new(&mut tracer.ebpf)?;
        Ok(Loaded { tracer, reader, decoder: Decoder::new(kernel.drop_reasons, options.snaplen) })
    }

    /// What the probes write through aya-log, to be flushed now and then.
    pub fn logger(&mut self) -> Option<aya_log::EbpfLogger<&'static dyn log::Log>> {
        log::log_enabled!(log::Level::Debug)
            .then(|| aya_log::EbpfLogger::init(&mut self.ebpf).ok())?
    }

    /// Whether a probe sees each nftables rule that drops a packet.
    pub fn sees_rules(&self) -> bool {
        self.trace_switch.is_some()
    }

    /// Brings the tc programs and the conditions in line with the node's links. Returns what could not
    /// be attached.
    pub fn follow(&mut self, facts: &Facts) -> Result<Vec<MissingProbe>> {
        self.conditions.follow(facts)?;
        self.tc.follow(&mut self.ebpf, facts)
    }

    /// Whether a link is waiting for [`Self::follow`] to be called again.
    pub fn has_waiting_links(&self) -> bool {
        self.tc.has_waiting()
    }

    fn lacks(&mut self, probe: &str, reason: &str, hides: &str, unused: bool) {
        let [probe, reason, hides] = [probe, reason, hides].map(str::to_owned);
        self.probes.missing.push(MissingProbe { probe, reason, hides, unused });
    }

    fn attach_drops(&mut self, kernel: &Kernel) -> Result<()> {
        let has_reasons = !kernel.drop_reasons.is_empty();
        let name = if has_reasons { "viptrace_drop" } else { "viptrace_free" };
        let program: &mut RawTracePoint = program(&mut self.ebpf, name)?.try_into()?;
        program
            .load()
            .and_then(|()| program.attach(table::DROPS))
            .map_err(|error| errors::refused("the drop probe", &error))?;
        self.probes.attached.push(table::DROPS.to_owned());
        if !has_reasons {
            let hides =
                "the kernel's reason for a drop (it is inferred from the function that dropped it)";
            self.lacks("drop reasons", "this kernel names none", hides, false);
        }
        Ok(())
    }

    fn attach_kprobe(&mut self, kprobe: &table::Kprobe, kernel: &Kernel, options: Options) {
        let names_rules = kprobe.function == table::RULES;
        let unused = is_unloaded(kprobe.module);
        let mut attach = || {
            ensure!(!(names_rules && options.no_rules), "--no-rules");
            kprobe_support()?;
            ensure!(!unused, "the {} module is not loaded", kprobe.module);
            ensure!((kprobe.is_described)(kernel), "BTF does not describe the function");
            let switch = names_rules.then(TraceSwitch::hold).transpose()?;
            let program: &mut KProbe = program(&mut self.ebpf, kprobe.program)?.try_into()?;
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

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("the probes have no program {name}"))
}
