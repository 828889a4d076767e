//! Programs that do the least there is, on the hooks that viptrace takes. No tracer on those hooks can cost less.

use std::any::Any;
use std::cell::RefCell;
use std::env;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use aya::programs::{KProbe, RawTracePoint, SchedClassifier, TcAttachType};
use nix::net::if_::if_nameindex;
use serde_json::Value;
use viptrace_tests::lab::{Host, Lab};
use viptrace_tests::programs::program;
use viptrace_tests::tracer::Tracer;

const RULE_PROBE: &str = "__nft_trace_packet";
/// nftables calls that function only while some namespace has such a rule.
const TRACE_SWITCH: &str = "add table ip floor
    add chain ip floor unhooked
    add rule ip floor unhooked meta nftrace set 1";

/// What the programs on links do. Those on the other hooks do nothing.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    Nothing,
    /// They put each packet's time and headers in a ring buffer, which nothing reads meanwhile.
    Recording,
}

impl Work {
    pub(crate) const ALL: [Self; 2] = [Self::Nothing, Self::Recording];

    pub(crate) fn row(self) -> &'static str {
        match self {
            Self::Nothing => "empty programs on viptrace's hooks",
            Self::Recording => "the same, recording each packet's headers",
        }
    }

    fn program(self) -> &'static str {
        match self {
            Self::Nothing => "on_link",
            Self::Recording => "on_link_recording",
        }
    }
}

pub(crate) struct Floor {
    pub work: Work,
    ebpf: RefCell<Ebpf>,
    sightings: RefCell<RingBuf<MapData>>,
    /// The tracepoints and functions that viptrace says it has attached to.
    hooks: Vec<String>,
}

impl Floor {
    pub(crate) fn new(lab: &Lab, work: Work) -> Result<Self> {
        let mut command = Tracer::command(lab, "{resolver} -o json --duration 10ms")?;
        let output = lab.node().enter(|| Ok(command.output()?))?.stdout;
        let first_line = output.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let mut ready: Value = serde_json::from_slice(first_line)?;
        let mut hooks: Vec<String> = serde_json::from_value(ready["probes"]["attached"].take())?;
        hooks.retain(|hook| hook != "tc");

        let object = env::var_os("VIPTRACE_FLOOR").context("VIPTRACE_FLOOR is not set")?;
        let mut ebpf = Ebpf::load_file(object)?;
        program::<SchedClassifier>(&mut ebpf, work.program())?.load()?;
        program::<RawTracePoint>(&mut ebpf, "on_tracepoint")?.load()?;
        let sightings = ebpf.take_map("sightings").context("no ring buffer")?.try_into()?;
        Ok(Self { work, ebpf: RefCell::new(ebpf), sightings: RefCell::new(sightings), hooks })
    }

    /// They stay attached until the result is dropped. It takes a kernel with TCX.
    pub(crate) fn attach(&self, lab: &Lab) -> Result<Vec<Box<dyn Any>>> {
        while self.sightings.borrow_mut().next().is_some() {}
        let mut attached: Vec<Box<dyn Any>> = Vec::new();
        let ebpf = &mut *self.ebpf.borrow_mut();
        let on_link = program::<SchedClassifier>(ebpf, self.work.program())?;
        attached.push(Box::new(lab.node().enter(|| {
            let mut links = Vec::new();
            for link in if_nameindex()?.iter() {
                for side in [TcAttachType::Ingress, TcAttachType::Egress] {
                    let id = on_link.attach(link.name().to_str()?, side)?;
                    links.push(on_link.take_link(id)?);
                }
            }
            Ok(links)
        })?));
        for hook in &self.hooks {
            let on_tracepoint = program::<RawTracePoint>(ebpf, "on_tracepoint")?;
            if let Ok(id) = on_tracepoint.attach(hook) {
                attached.push(Box::new(on_tracepoint.take_link(id)?));
                continue;
            }
            let on_function = program::<KProbe>(ebpf, "on_function")?;
            if on_function.fd().is_err() {
                on_function.load()?;
            }
            let id = on_function.attach(hook, 0)?;
            attached.push(Box::new(on_function.take_link(id)?));
            if hook == RULE_PROBE {
                let private = Host::new(lab.family)?;
                private.feed("nft -f -", TRACE_SWITCH)?;
                attached.push(Box::new(SwitchedOn(private)));
            }
        }
        Ok(attached)
    }
}

/// A namespace ends some time after it is dropped, and the next measurement cannot wait for that.
struct SwitchedOn(Host);

impl Drop for SwitchedOn {
    fn drop(&mut self) {
        self.0.run("nft flush ruleset").expect("the rule can be removed");
    }
}
