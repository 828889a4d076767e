//! The running probes: attaches more as interfaces and modules appear, and detaches them all at the end.

use std::{fs::File, thread};

use anyhow::Result;
use aya::{Ebpf, maps::Array};
use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{MissingProbe, Probes},
};

use super::{
    conditions::Conditions,
    detach,
    functions::Functions,
    layout::Kernel,
    optional::OptionalProbes,
    programs::{self, ProgramSet},
    ring,
    site::Probe,
    tc,
};

/// The attached probes. Dropping this detaches them.
pub(crate) struct Tracer {
    pub tc: tc::Attachments,
    pub conditions: Conditions,
    /// What is attached and what is not.
    pub probes: Probes,
    pub optional: OptionalProbes,
    pub(super) kernel: Kernel,
    /// The programs whose recursion misses the ring buffer's reader counts.
    pub(super) counted: ring::LoadedPrograms,
    pub(super) ebpf: Ebpf,
}

impl Tracer {
    /// What the probes write through aya-log, to be flushed now and then.
    pub(crate) fn logger(&mut self) -> Option<aya_log::EbpfLogger<&'static dyn log::Log>> {
        log::log_enabled!(log::Level::Debug)
            .then(|| aya_log::EbpfLogger::init(&mut self.ebpf).ok())?
    }

    /// Brings the tc programs and the conditions in line with the node's interfaces. Returns what could not
    /// be attached.
    pub(crate) fn follow(&mut self, facts: &Facts) -> Result<Vec<MissingProbe>> {
        let set = &mut ProgramSet::all(&mut self.ebpf);
        follow_links(&mut self.tc, &mut self.conditions, set, facts)
    }

    /// Has tracepoints take over the interfaces where another tc filter has got ahead of viptrace's, and returns those.
    pub(crate) fn tap_displaced(&mut self, facts: &Facts) -> Result<Vec<IfIndex>> {
        let displaced = self.tc.tap_displaced();
        if !displaced.is_empty() {
            self.conditions.follow(facts, |link| self.tc.is_tapped(link))?;
        }
        Ok(displaced)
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
        self.tc.attach_in_pod(&mut ProgramSet::all(&mut self.ebpf), link, namespace, own)
    }

    /// Attaches the probes of the modules that have been loaded since the last call. Returns lines for the user.
    pub(crate) fn follow_modules(&mut self) -> Result<Vec<String>> {
        let notices = self.optional.follow_modules(&mut self.ebpf)?;
        if !notices.is_empty() {
            self.counted.update(&self.ebpf);
        }
        Ok(notices)
    }

    /// Attaches a probe that only some nodes need, unless that has been tried. Returns why it is missing, the first
    /// time.
    pub(crate) fn attach_once(&mut self, probe: Probe) -> Option<MissingProbe> {
        let mut tried =
            self.probes.attached.iter().chain(self.probes.missing.iter().map(|it| &it.probe));
        if tried.any(|name| name == probe.name) {
            return None;
        }
        let outcome =
            self.optional.attach(&mut ProgramSet::all(&mut self.ebpf), probe, &self.kernel);
        self.counted.update(&self.ebpf);
        self.record_outcome(outcome.clone().map(|()| probe.name));
        outcome.err().filter(|missing| !missing.unused)
    }

    pub(crate) fn attach_functions(&mut self, functions: Functions) -> Result<()> {
        for outcome in functions.attach(&mut self.ebpf)? {
            self.record_outcome(outcome);
        }
        self.counted.update(&self.ebpf);
        Ok(())
    }

    /// Attaches or detaches the kprobe on `__nft_trace_packet`, which a watch leaves off until rules drop packets.
    pub(crate) fn name_rules(&mut self, on: bool) -> Result<()> {
        self.optional.name_rules(&mut self.ebpf, on)
    }

    pub(crate) fn set_attached(&mut self, tracepoints: &[Probe], on: bool) -> Result<()> {
        tracepoints.iter().try_for_each(|&it| self.optional.set_attached(&mut self.ebpf, it, on))
    }

    /// Starts or stops the events, of all probes at once. There are none until this is called.
    pub(crate) fn record(&mut self, on: bool) -> Result<()> {
        let map = programs::map(&mut self.ebpf, ".bss.recording")?;
        Ok(Array::try_from(map)?.set(0, u32::from(on), 0)?)
    }

    /// Detaches everything, quicker than dropping would. The kernel waits after each detachment, and the waits for the
    /// tc programs and for the other probes can overlap.
    pub(crate) fn detach(self) {
        let Self { mut tc, ebpf, .. } = self;
        let links = tc.take_tcx_links();
        if detach::is_slow(&links) {
            // The child that takes the interfaces must not inherit the other probes.
            drop((ebpf, tc));
            return detach::in_child(links);
        }
        thread::scope(|scope| {
            scope.spawn(|| drop(ebpf));
            drop(tc);
            detach::in_process(links);
        });
    }

    /// Records the name of a probe that is attached, or why it is not.
    pub(super) fn record_outcome(&mut self, outcome: Result<impl Into<String>, MissingProbe>) {
        match outcome {
            Ok(name) => self.probes.attached.push(name.into()),
            Err(missing) => self.probes.missing.push(missing),
        }
    }
}

pub(super) fn follow_links(
    tc: &mut tc::Attachments,
    conditions: &mut Conditions,
    set: &mut ProgramSet,
    facts: &Facts,
) -> Result<Vec<MissingProbe>> {
    conditions.follow(facts, |link| tc.is_tapped(link))?;
    let missing = tc.follow(set, facts)?;
    conditions.follow(facts, |link| tc.is_tapped(link))?;
    Ok(missing)
}
