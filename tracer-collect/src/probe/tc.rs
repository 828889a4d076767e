//! Attaches the tc programs to links as they come and go, ahead of any other program.
//!
//! TCX is tried first: its links end with the process. Where the kernel has none, filters on a `clsact`
//! qdisc take their place, and `clsact` does the tidying that they need.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::{
    Ebpf,
    programs::{
        LinkOrder, ProgramError, SchedClassifier, TcAttachType,
        tc::{SchedClassifierLink, TcAttachOptions},
    },
};
use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{Link, LinkKind, MissingProbe, Site},
};

use super::{clsact::Clsact, errors, programs};

/// A CNI plugin that adds an ingress qdisc to a new pod's link fails if `clsact` is there first.
const CNI_HEAD_START: Duration = Duration::from_millis(300);

/// The programs for ingress and egress, by what a link's packets start with.
pub(super) const ON_ETHERNET: [&str; 2] = ["viptrace_in", "viptrace_out"];
const ON_BARE_IP: [&str; 2] = ["viptrace_ip_in", "viptrace_ip_out"];

enum State {
    Tcx { _links: Vec<SchedClassifierLink> },
    Filters,
    Waiting(Instant),
    Failed,
}

#[derive(Default)]
pub(super) struct Attachments {
    links: HashMap<IfIndex, State>,
    /// Set once TCX has been refused.
    clsact: Option<Clsact>,
    started: bool,
}

impl Attachments {
    pub(super) fn has_waiting(&self) -> bool {
        self.links.values().any(|state| matches!(state, State::Waiting(_)))
    }

    pub(super) fn follow(&mut self, ebpf: &mut Ebpf, facts: &Facts) -> Result<Vec<MissingProbe>> {
        self.links.retain(|&index, _| facts.link(index).is_some());
        let mut missing = Vec::new();
        for link in facts.links() {
            let due = match self.links.get(&link.index) {
                _ if link.kind == LinkKind::Dummy => false,
                Some(State::Waiting(since)) => since.elapsed() >= CNI_HEAD_START,
                Some(_) => false,
                // A pod's link is made, moved and brought up in steps, and may carry a packet at once.
                None if self.clsact.is_none() => link.up || link.kind == LinkKind::Pair,
                None if link.up && self.started => {
                    self.links.insert(link.index, State::Waiting(Instant::now()));
                    false
                }
                None => link.up,
            };
            if due {
                let state = self.attach(ebpf, link)?.unwrap_or_else(|reason| {
                    missing.push(MissingProbe::at(Site::Link(link.name.clone()), reason));
                    State::Failed
                });
                self.links.insert(link.index, state);
            }
        }
        self.started = true;
        Ok(missing)
    }

    /// The outer error is fatal; the inner one is why this link could not be attached to.
    fn attach(&mut self, ebpf: &mut Ebpf, link: &Link) -> Result<Result<State, String>> {
        let names = if link.ethernet { ON_ETHERNET } else { ON_BARE_IP };
        let mut links = Vec::new();
        for (name, side) in names.into_iter().zip([TcAttachType::Ingress, TcAttachType::Egress]) {
            let program = programs::find(ebpf, name)?;
            programs::load(program).map_err(|error| errors::refused("the tc program", &error))?;
            let program: &mut SchedClassifier = program.try_into()?;
            if self.clsact.is_none() {
                let first = TcAttachOptions::TcxOrder(LinkOrder::first());
                match program.attach_with_options(&link.name, side, first) {
                    Ok(id) => links.push(program.take_link(id)?),
                    Err(error) if lacks_tcx(&error) => self.clsact = Some(Clsact::open()?),
                    Err(error) => return Ok(Err(errors::brief(&error))),
                }
            }
            if let Some(clsact) = &mut self.clsact
                && let Err(error) = clsact.attach((program, name), link, side)
            {
                return Ok(Err(error.to_string()));
            }
        }
        Ok(Ok(if self.clsact.is_some() { State::Filters } else { State::Tcx { _links: links } }))
    }
}

fn lacks_tcx(error: &ProgramError) -> bool {
    matches!(error, ProgramError::SyscallError(call) if call.io_error.raw_os_error() == Some(libc::EINVAL))
}
