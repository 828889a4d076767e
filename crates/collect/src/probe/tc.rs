//! Attaches the tc programs to interfaces as they come and go, ahead of any other program.
//!
//! TCX is tried first: its BPF links end with the process, and are in nobody's way. Where the kernel has none, filters
//! on a `clsact` qdisc take their place. That qdisc would make a CNI plugin fail that adds its own to a new interface,
//! and another filter can get ahead of viptrace's. So such interfaces are *tapped*: they get no program, and the
//! tracepoints `netif_receive_skb` and `net_dev_queue` watch them. So are those for which the limit on open files
//! leaves no room.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

use anyhow::{Result, anyhow};
use aya::programs::{SchedClassifier, TcAttachType};
use aya_obj::generated::{BPF_F_BEFORE, bpf_attach_type, bpf_attr, bpf_cmd};
use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{Link, LinkKind, MissingProbe, ProbeScope},
};

use super::{
    clsact::Clsact,
    errors,
    foreign::{Zeroed, bpf},
    programs::{self, ProgramSet},
    rtnl_backoff::RtnlBackoff,
    site::missing_probe,
};
use crate::netns;

/// The programs for ingress and egress, by what an interface's packets start with.
pub(super) const ON_ETHERNET: [&str; 2] = ["viptrace_in", "viptrace_out"];
const ON_BARE_IP: [&str; 2] = ["viptrace_ip_in", "viptrace_ip_out"];
const IN_POD: &str = "viptrace_pod_in";
pub(super) const ON_LINKS: &[&str] = [ON_ETHERNET, ON_BARE_IP].as_flattened();

/// The descriptors that are left for all else: other probes, sockets, and the files of /proc.
const SPARE_FILES: u64 = 144;

enum Attachment {
    Tcx(Vec<OwnedFd>),
    Filters,
    Tapped,
    Failed,
}

#[derive(Default)]
pub(crate) struct Attachments {
    links: HashMap<IfIndex, Attachment>,
    /// Set once TCX has been refused.
    clsact: Option<Clsact>,
    started: bool,
    lacks_files: bool,
}

impl Attachments {
    pub(super) fn is_tapped(&self, link: IfIndex) -> bool {
        matches!(self.links.get(&link), Some(Attachment::Tapped))
    }

    pub(crate) fn has_tapped(&self) -> bool {
        self.links.values().any(|state| matches!(state, Attachment::Tapped))
    }

    pub(crate) fn has_tcx(&self) -> bool {
        self.clsact.is_none()
    }

    pub(super) fn take_tcx_links(&mut self) -> Vec<OwnedFd> {
        let of_link = |state: &mut Attachment| match state {
            Attachment::Tcx(links) => std::mem::take(links),
            _ => Vec::new(),
        };
        self.links.values_mut().flat_map(of_link).collect()
    }

    pub(super) fn follow(
        &mut self,
        set: &mut ProgramSet,
        facts: &Facts,
    ) -> Result<Vec<MissingProbe>> {
        self.links.retain(|&index, _| facts.link(index).is_some());
        let (mut missing, lacked_files) = (Vec::new(), self.lacks_files);
        // Only the first round backs off from the RTNL lock. Later ones attach to new interfaces, which cannot wait.
        let mut backoff = (!self.started).then(RtnlBackoff::new);
        for link in facts.links() {
            // A pod's interface is made, moved and brought up in steps, and may carry a packet at once.
            let may_carry =
                link.kind != LinkKind::Dummy && (link.up || link.kind == LinkKind::Pair);
            if !may_carry || self.links.contains_key(&link.index) {
                continue;
            }
            let outcome = match &mut backoff {
                Some(backoff) => backoff.step(|| self.attach(set, link)),
                None => self.attach(set, link),
            };
            let state = outcome?.unwrap_or_else(|reason| {
                missing.push(MissingProbe::at(ProbeScope::Link(link.name.clone()), reason));
                Attachment::Failed
            });
            self.links.insert(link.index, state);
        }
        if self.lacks_files && !lacked_files {
            let reason = format!("ulimit -n is {}", errors::file_limits().rlim_cur);
            let hides = "DNS over TCP and IPsec's steps on some interfaces";
            missing.push(missing_probe("tc on every link", &reason, hides));
        }
        self.started = true;
        Ok(missing)
    }

    /// Gives up the filters that no longer come first, and returns their interfaces, which are now tapped.
    pub(super) fn tap_displaced(&mut self) -> Vec<IfIndex> {
        let Some(clsact) = &mut self.clsact else { return Vec::new() };
        let mut displaced = Vec::new();
        for (&link, state) in &mut self.links {
            if matches!(state, Attachment::Filters) && matches!(clsact.is_first(link), Ok(false)) {
                clsact.detach(link);
                *state = Attachment::Tapped;
                displaced.push(link);
            }
        }
        displaced
    }

    /// The outer error is fatal; the inner one is why this interface could not be attached to.
    fn attach(&mut self, set: &mut ProgramSet, link: &Link) -> Result<Result<Attachment, String>> {
        let names = if link.ethernet { ON_ETHERNET } else { ON_BARE_IP };
        let mut links = Vec::new();
        for (name, side) in names.into_iter().zip([TcAttachType::Ingress, TcAttachType::Egress]) {
            // A tracepoint has seen what a netkit pod sends before it gets here.
            if side == TcAttachType::Ingress && link.is_netkit && link.kind == LinkKind::Pair {
                continue;
            }
            let program = loaded(set, name)?;
            if self.clsact.is_none() {
                match attach_first(program, link.index, side) {
                    Ok(attached) => links.push(attached),
                    // A kernel without TCX does not know the attach type.
                    Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                        self.clsact = Some(Clsact::open()?)
                    }
                    Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                        self.lacks_files = true;
                        return Ok(Ok(Attachment::Tapped));
                    }
                    Err(error) => return Ok(Err(errors::brief(&error))),
                }
            }
            let Some(clsact) = &mut self.clsact else { continue };
            // A CNI plugin may still be setting up an interface that is new or down, and would trip over the qdisc.
            let may_be_in_setup = self.started || !link.up;
            if may_be_in_setup || clsact.attach((program, name), link.index, side).is_err() {
                clsact.detach(link.index);
                return Ok(Ok(Attachment::Tapped));
            }
        }
        Ok(Ok(if self.clsact.is_some() { Attachment::Filters } else { Attachment::Tcx(links) }))
    }

    /// Attaches to the pod's own end of a veth too. The BPF link keeps neither the interface nor its namespace alive.
    pub(super) fn attach_in_pod(
        &mut self,
        set: &mut ProgramSet,
        link: IfIndex,
        namespace: &File,
        own: IfIndex,
    ) -> Result<()> {
        let Some(Attachment::Tcx(links)) = self.links.get_mut(&link) else {
            return Ok(());
        };
        let program = loaded(set, IN_POD)?;
        links.push(netns::run_inside(namespace, || {
            attach_first(program, own, TcAttachType::Ingress)
                .map_err(|error| anyhow!(errors::brief(&error)))
        })?);
        Ok(())
    }
}

fn loaded<'a>(set: &'a mut ProgramSet, name: &str) -> Result<&'a mut SchedClassifier> {
    let program = set.find(name)?;
    programs::load(program).map_err(|error| errors::refused("the tc program", &error))?;
    Ok(program.try_into()?)
}

/// Makes a TCX link ahead of all others. aya's own call takes the interface by its name, which need not be UTF-8 and
/// may change at any moment.
fn attach_first(
    program: &SchedClassifier,
    link: IfIndex,
    side: TcAttachType,
) -> io::Result<OwnedFd> {
    let mut attr = bpf_attr::zeroed();
    attr.link_create.__bindgen_anon_1.prog_fd =
        program.fd().map_err(io::Error::other)?.as_fd().as_raw_fd() as u32;
    attr.link_create.__bindgen_anon_2.target_ifindex = link.get();
    attr.link_create.attach_type = match side {
        TcAttachType::Ingress => bpf_attach_type::BPF_TCX_INGRESS,
        _ => bpf_attach_type::BPF_TCX_EGRESS,
    } as u32;
    attr.link_create.flags = BPF_F_BEFORE;
    // A new descriptor is the lowest that is free, and so tells how many are in use.
    let next = program.fd().map_err(io::Error::other)?.as_fd().try_clone_to_owned()?.as_raw_fd();
    if next as u64 + SPARE_FILES > errors::file_limits().rlim_cur {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    // SAFETY: the command takes no pointer, and returns a descriptor that nothing else owns.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_LINK_CREATE, &mut attr)?)) }
}
