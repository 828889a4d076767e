//! Loads the probes, attaches them and reads what they write. The only user of aya.

mod btf;
mod cast;
mod clsact;
mod conditions;
mod courtesy;
mod detach;
mod errors;
mod expression;
mod foreign;
mod functions;
mod instruction;
mod layout;
mod modules;
mod optional;
mod options;
mod programs;
mod ring;
mod site;
mod tc;
mod types;

use std::{
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    thread,
};

use anyhow::{Context, Result};
use aya::{Ebpf, VerifierLogLevel, maps::Array, programs::RawTracePoint};
#[cfg(test)]
pub(crate) use btf::Member;
use cast::Cast;
pub(crate) use conditions::Conditions;
use errors::kprobe_support;
pub(crate) use errors::require_privileges;
pub(crate) use foreign::{
    AttachType, LoadedKinds, PinnedMap, ProgramNames, ProgramType, Shape, attached_to_cgroup,
    attached_to_link,
};
pub(crate) use functions::Functions;
use layout::Kernel;
pub(crate) use layout::module_drop_reasons;
pub(crate) use modules::{Modules, loaded_modules};
use optional::Optional;
pub use options::Options;
pub(crate) use ring::{Batch, Reader};
pub(crate) use site::{Kprobe, Probe, Tracepoint};
use tracer_common::{ABSENT, FLOW_BUCKETS, Layout, Settings};
use tracer_model::{
    facts::Facts,
    filter::{Expression, Filter},
    net::IfIndex,
    record::{MissingProbe, Probes},
};
pub use types::use_btf;
use zerocopy::IntoBytes;

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("object/x86_64.bpf.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("object/aarch64.bpf.o");

/// The names of the probes that every trace has.
pub(crate) const TC: &str = "tc";
pub(crate) const DROPS: &str = "kfree_skb";
/// All the functions that the user chose are counted under this one.
pub(crate) const FUNCTIONS: &str = "--probe";

/// The attached probes. Dropping this detaches them.
pub(crate) struct Tracer {
    tc: tc::Attachments,
    pub conditions: Conditions,
    /// What is attached and what is not.
    pub probes: Probes,
    optional: Optional,
    kernel: Kernel,
    /// The programs whose skipped runs the reader counts.
    counted: ring::Programs,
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
    /// That probe is only ever attached for a while, so its silence means nothing.
    pub has_rule_spells: bool,
    /// sock_diag is built in, so that asking it loads no module.
    pub has_sock_diag: bool,
    pub modules: Modules,
}

pub(crate) fn modules() -> Result<Modules> {
    Ok(Kernel::read()?.modules)
}

/// The probes, with the code that only the loader can write. It is in words, to be aligned as its headers are.
fn completed_object(cast: Option<Cast>, expression: Option<&Expression>) -> Result<Vec<u64>> {
    let mut words = vec![0; OBJECT.len().div_ceil(size_of::<u64>())];
    let bytes = &mut words.as_mut_bytes()[..OBJECT.len()];
    bytes.copy_from_slice(OBJECT);
    cast::insert(bytes, cast);
    if let Some(expression) = expression {
        expression::insert(bytes, expression)?;
    }
    Ok(words)
}

impl Tracer {
    /// Loads the probes, and attaches all but the tc programs, which [`Self::follow`] attaches.
    pub(crate) fn load(
        filter: &Filter,
        options: Options,
        kprobes: &[&'static [Kprobe]],
        tracepoints: &[&'static [Tracepoint]],
    ) -> Result<Loaded> {
        let (kernel, mut loader) = (Kernel::read()?, programs::loader());
        let netns = fs::metadata(crate::netns::OWN).context("cannot read /proc; mount it")?;
        let diagnostics = log::log_enabled!(log::Level::Debug);
        let settings = Settings {
            netns: netns.ino() as u32,
            snaplen: options.snaplen,
            flags: if options.is_watch { Settings::WATCH } else { conditions::flags(filter) }
                | if kernel.has_ipsec_helper { Settings::IPSEC } else { 0 }
                | if kernel.has_registers_helper { Settings::REGISTERS } else { 0 }
                | if options.has_stacks { Settings::STACK } else { 0 }
                | if diagnostics { Settings::DIAGNOSTICS } else { 0 },
        };
        errors::lift_limits();
        let (calls, hooks) = (kernel.calls.unwrap_or_default(), kernel.hooks.unwrap_or_default());
        let cast = kernel.cast.filter(Cast::works);
        let layout = Layout { cast_type: cast.map_or(0, |cast| cast.to), ..kernel.layout };
        let object =
            completed_object(cast, filter.expression.as_ref().filter(|_| !options.is_watch))?;
        let mut ebpf = loader
            .btf(None)
            .verifier_log_level(if diagnostics {
                VerifierLogLevel::default()
            } else {
                VerifierLogLevel::DISABLE
            })
            .override_global("LAYOUT", layout.as_bytes(), true)
            .override_global("CALL_LAYOUT", calls.as_bytes(), true)
            .override_global("HOOK_LAYOUT", hooks.as_bytes(), true)
            .override_global("SETTINGS", settings.as_bytes(), true)
            .map_max_entries("LEASES", if options.is_watch { FLOW_BUCKETS as u32 } else { 1 })
            .load(&object.as_bytes()[..OBJECT.len()])
            .map_err(|error| errors::refused("the probes' maps", &error))?;
        drop(object);
        let drops = if kernel.drop_reasons.is_empty() { "viptrace_free" } else { "viptrace_drop" };
        let mut large = vec![drops, tc::ON_ETHERNET[0], tc::ON_ETHERNET[1]];
        large.extend(kprobe_support().is_ok().then_some(optional::REPORTER));
        let tracepoints = tracepoints.iter().copied().flatten();
        large.extend(
            tracepoints.clone().filter(|it| (it.is_described)(&kernel)).map(|it| it.program),
        );
        programs::preload(&mut ebpf, &large);
        let conditions = Conditions::new(&mut ebpf, Some(filter).filter(|_| !options.is_watch))?;
        let optional = Optional::new(&mut ebpf, &kernel, options)?;
        let mut tracer = Self {
            tc: tc::Attachments::default(),
            conditions,
            probes: Probes { attached: vec![TC.to_owned()], missing: Vec::new() },
            optional,
            kernel: kernel.clone(),
            counted: ring::Programs::default(),
            ebpf,
        };
        tracer.attach_drops(drops, &kernel)?;
        let kprobes = kprobes.iter().copied().flatten().map(Probe::Kprobe);
        for probe in tracepoints.map(Probe::Tracepoint).chain(kprobes) {
            match tracer.optional.attach(&mut tracer.ebpf, probe, &kernel) {
                Ok(()) => tracer.probes.attached.push(probe.name().to_owned()),
                Err(missing) => tracer.probes.missing.push(missing),
            }
        }
        if kernel.layout.skb_nfct == ABSENT {
            let hides = "conntrack state, and translation of the node's own connections";
            tracer.lacks("conntrack", "BTF does not describe conntrack entries", hides);
        }
        let reader = Reader::new(&mut tracer.ebpf, tracer.counted.clone())?;
        let abilities = Abilities {
            drop_reasons: kernel.drop_reasons,
            sees_rules: tracer.optional.sees_rules(),
            has_rule_spells: options.is_watch,
            modules: kernel.modules,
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
        self.conditions.follow(facts, |link| self.tc.is_tapped(link))?;
        let missing = self.tc.follow(&mut self.ebpf, facts)?;
        self.conditions.follow(facts, |link| self.tc.is_tapped(link))?;
        Ok(missing)
    }

    /// Has tracepoints take over the links where viptrace's filters have lost their place, and returns those.
    pub(crate) fn tap_displaced(&mut self, facts: &Facts) -> Result<Vec<IfIndex>> {
        let displaced = self.tc.tap_displaced();
        if !displaced.is_empty() {
            self.conditions.follow(facts, |link| self.tc.is_tapped(link))?;
        }
        Ok(displaced)
    }

    pub(crate) fn has_tapped_links(&self) -> bool {
        self.tc.has_tapped()
    }

    pub(crate) fn has_tcx(&self) -> bool {
        self.tc.has_tcx()
    }

    pub(crate) fn has_kprobes(&self) -> bool {
        self.optional.has_kprobes()
    }

    /// Whether the probes can read system calls and cgroups.
    pub(crate) fn knows_hooks(&self) -> bool {
        self.kernel.calls.is_some() && self.kernel.hooks.is_some()
    }

    pub(crate) fn attach_in_pod(
        &mut self,
        link: IfIndex,
        namespace: &File,
        own: IfIndex,
    ) -> Result<()> {
        self.tc.attach_in_pod(&mut self.ebpf, link, namespace, own)
    }

    /// Attaches the probes of the modules that have been loaded since the last call, and says how it went.
    pub(crate) fn follow_modules(&mut self) -> Result<Vec<String>> {
        let notices = self.optional.follow_modules(&mut self.ebpf)?;
        if !notices.is_empty() {
            self.counted.update(&self.ebpf);
        }
        Ok(notices)
    }

    /// Attaches a probe that only some nodes need, unless it has been tried. Says so once if it is missing.
    pub(crate) fn attach_once(&mut self, probe: Probe) -> Option<MissingProbe> {
        let mut tried =
            self.probes.attached.iter().chain(self.probes.missing.iter().map(|it| &it.probe));
        if tried.any(|name| name == probe.name()) {
            return None;
        }
        let outcome = self.optional.attach(&mut self.ebpf, probe, &self.kernel);
        self.counted.update(&self.ebpf);
        match &outcome {
            Ok(()) => self.probes.attached.push(probe.name().to_owned()),
            Err(missing) => self.probes.missing.push(missing.clone()),
        }
        outcome.err().filter(|missing| !missing.unused)
    }

    pub(crate) fn attach_functions(&mut self, functions: Functions) -> Result<()> {
        for outcome in functions.attach(&mut self.ebpf)? {
            match outcome {
                Ok(name) => self.probes.attached.push(name),
                Err(missing) => self.probes.missing.push(missing),
            }
        }
        self.counted.update(&self.ebpf);
        Ok(())
    }

    /// Attaches or detaches the probe that a watch leaves off until rules drop packets.
    pub(crate) fn name_rules(&mut self, on: bool) -> Result<()> {
        self.optional.name_rules(&mut self.ebpf, on)
    }

    pub(crate) fn turn(&mut self, tracepoints: &[Tracepoint], on: bool) -> Result<()> {
        tracepoints.iter().try_for_each(|it| self.optional.turn(&mut self.ebpf, it, on))
    }

    /// Starts or stops the events, of all probes at once. There are none until this is called.
    pub(crate) fn record(&mut self, on: bool) -> Result<()> {
        let map = self.ebpf.map_mut("RECORDING").context("the probes have no map RECORDING")?;
        Ok(Array::try_from(map)?.set(0, u32::from(on), 0)?)
    }

    /// Quicker than dropping it: the kernel waits after each detachment, and two kinds can wait at once.
    pub(crate) fn detach(self) {
        let Self { mut tc, ebpf, .. } = self;
        let links = tc.take_tcx_links();
        if detach::is_slow(&links) {
            // The child that takes the links must not inherit the other probes.
            drop((ebpf, tc));
            return detach::in_child(links);
        }
        thread::scope(|scope| {
            scope.spawn(|| drop(ebpf));
            drop(tc);
            detach::here(links);
        });
    }

    fn lacks(&mut self, probe: &str, reason: &str, hides: &str) {
        let [probe, reason, hides] = [probe, reason, hides].map(str::to_owned);
        self.probes.missing.push(MissingProbe { probe, reason, hides, unused: false, site: None });
    }

    fn attach_drops(&mut self, name: &str, kernel: &Kernel) -> Result<()> {
        let program = programs::find(&mut self.ebpf, name)?;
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
