//! The agent of the lab's eBPF dataplane: it loads `tests/dataplane.c`, attaches it and fills its maps.

use std::cell::RefCell;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::{env, io, mem};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::lpm_trie::Key;
use aya::maps::{HashMap, LpmTrie, ProgramArray};
use aya::programs::tc::{NlOptions, TcAttachOptions};
use aya::programs::{
    CgroupAttachMode, CgroupSockAddr, SchedClassifier, TcAttachType, Xdp, XdpMode,
};
use nix::libc;
use nix::net::if_::if_nametoindex;

use super::{Family, Host};
use crate::environment::Environment;
use crate::programs::program;

const PINS: &str = "/sys/fs/bpf/tc/globals";
const TCP: u8 = 6;
const UDP: u8 = 17;
/// Each service's address, protocol and backend port.
const SERVICES: [(&str, u8, u16); 2] = [("{shop}:443", TCP, 8443), ("{resolver}:53", UDP, 53)];

/// How a packet gets to a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// `bpf_redirect_peer`, which passes no hook on the node's end of the pod's interface.
    Peer,
    Egress,
    Routes,
}

/// Where a program for interfaces goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// TCX where the kernel has it, and otherwise a filter.
    Tc(TcAttachType),
    Filter(TcAttachType),
    NetkitPeer,
    NetkitPrimary,
}

/// Whose layout the services are kept in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Maps {
    Cilium,
    Calico,
}

#[derive(Clone, Copy)]
pub struct PodEntry {
    pub link: u32,
    pub mac: [u8; 6],
    pub delivery: Delivery,
    /// Whether the program that sends the pod a reply also translates that back.
    pub undoes_on_way: bool,
}

pub struct Dataplane {
    ebpf: RefCell<Ebpf>,
    family: Family,
}

impl Dataplane {
    pub(super) fn load(family: Family) -> Result<Self> {
        let object = env::var_os("VIPTRACE_DATAPLANE")
            .context("VIPTRACE_DATAPLANE is not set: run `cargo xtask test`")?;
        let mut ebpf = Ebpf::load_file(object)?;
        let last_stage = classifier(&mut ebpf, "last_stage")?.fd()?.try_clone()?;
        ProgramArray::try_from(ebpf.map_mut("stages").context("no map")?)?.set(
            0,
            &last_stage,
            0,
        )?;
        Ok(Self { ebpf: RefCell::new(ebpf), family })
    }

    pub fn attach(&self, node: &Host, program: &str, link: &str, hook: Hook) -> Result<()> {
        let mut ebpf = self.ebpf.borrow_mut();
        let program = classifier(&mut ebpf, program)?;
        let has_tcx = matches!(Environment::current(), Environment::Host | Environment::Linux6_12);
        match hook {
            Hook::Tc(side) if has_tcx => node.enter(|| Ok(program.attach(link, side).map(drop)?)),
            Hook::Tc(side) | Hook::Filter(side) => {
                node.run(&format!("tc qdisc replace dev {link} clsact"))?;
                let first =
                    TcAttachOptions::Netlink(NlOptions { priority: 1, ..NlOptions::default() });
                let id = node.enter(|| Ok(program.attach_with_options(link, side, first)?))?;
                // It would be taken off by the interface's index, in whichever namespace drops it.
                // It goes with the interface.
                mem::forget(program.take_link(id)?);
                Ok(())
            }
            Hook::NetkitPrimary => node.enter(|| attach_to_netkit(program, link, 54)),
            Hook::NetkitPeer => node.enter(|| attach_to_netkit(program, link, 55)),
        }
    }

    pub fn attach_xdp(&self, node: &Host, link: &str, mode: XdpMode) -> Result<()> {
        let mut ebpf = self.ebpf.borrow_mut();
        let program = program::<Xdp>(&mut ebpf, "screen_uplink")?;
        program.load()?;
        node.enter(|| Ok(program.attach(link, mode).map(drop)?))
    }

    /// Attaches the programs for these socket hooks to the root cgroup.
    pub fn attach_to_sockets(&self, hooks: &[&str]) -> Result<()> {
        ensure!(
            Environment::current() != Environment::Host,
            "cgroup programs are attached only in a guest"
        );
        let mut ebpf = self.ebpf.borrow_mut();
        for hook in hooks {
            let name = format!("balance_{hook}{}", self.family.pick(4, 6));
            let program = program::<CgroupSockAddr>(&mut ebpf, &name)?;
            program.load()?;
            program.attach(File::open("/sys/fs/cgroup")?, CgroupAttachMode::Single)?;
        }
        Ok(())
    }

    pub(super) fn pin(&self, map: &str, name: &str) -> Result<()> {
        fs::create_dir_all(PINS)?;
        Ok(self.ebpf.borrow().map(map).context("no map")?.pin(format!("{PINS}/{name}"))?)
    }

    pub fn set_pod(&self, address: &str, entry: PodEntry) -> Result<()> {
        let value = [
            &entry.link.to_ne_bytes()[..],
            &entry.mac,
            &[entry.delivery as u8, entry.undoes_on_way.into()],
        ]
        .concat();
        self.put::<16, 12>("pods", &self.wide(address)?, &value)
    }

    /// Has the programs that forward drop, or no longer drop, what goes to this address.
    pub fn deny(&self, address: &str, is_denied: bool) -> Result<()> {
        self.list("denied", address, is_denied)
    }

    /// The same for what comes from it, at XDP and in `guard_pod`.
    pub fn block(&self, address: &str, is_blocked: bool) -> Result<()> {
        self.list("blocked", address, is_blocked)
    }

    /// Has the programs hand what goes to or comes from this address to the node's own stack.
    pub(super) fn proxy(&self, address: &str) -> Result<()> {
        self.list("proxied", address, true)
    }

    pub(super) fn masquerade(&self, pod: &str, source: &str) -> Result<()> {
        self.put::<16, 16>("masquerades", &self.wide(pod)?, &self.wide(source)?)
    }

    /// Has the programs that forward drop what goes to this pod, as its own ingress policy would.
    pub fn isolate(&self, address: &str) -> Result<()> {
        self.list("isolated", address, true)
    }

    /// Gives both services this backend, or none.
    pub fn set_backend(&self, maps: Maps, backend: Option<&str>) -> Result<()> {
        for (id, (service, proto, port)) in (1u32..).zip(SERVICES) {
            let service = self.family.socket_address(service)?;
            let backend = backend
                .map(|it| self.family.address(it))
                .transpose()?
                .map(|it| SocketAddr::new(it, port));
            match (maps, self.family) {
                (Maps::Cilium, Family::V4) => {
                    self.set_in_cilium::<12>(4, id, (service, proto), backend)?
                }
                (Maps::Cilium, Family::V6) => {
                    self.set_in_cilium::<24>(6, id, (service, proto), backend)?
                }
                (Maps::Calico, _) => self.set_in_calico(id, (service, proto), backend)?,
            }
        }
        Ok(())
    }

    /// Adds a service on both protocols to Cilium's maps for IPv4.
    pub fn add_service(&self, service: SocketAddr, backend: SocketAddr) -> Result<()> {
        let mut all = (SERVICES.len() as u32 + 1..).zip([TCP, UDP]);
        all.try_for_each(|(id, proto)| {
            self.set_in_cilium::<12>(4, id, (service, proto), Some(backend))
        })
    }

    /// A service's key and a backend's value both have `N` bytes.
    fn set_in_cilium<const N: usize>(
        &self,
        family: u8,
        id: u32,
        (service, proto): (SocketAddr, u8),
        backend: Option<SocketAddr>,
    ) -> Result<()> {
        let end = |at: SocketAddr| [octets(at.ip()), at.port().to_be_bytes().into()].concat();
        let services = format!("cilium_lb{family}_services_v2");
        let slot = |slot: u16| [&end(service)[..], &slot.to_ne_bytes(), &[proto]].concat();
        if let Some(backend) = backend {
            self.put::<4, N>(
                &format!("cilium_lb{family}_backends_v3"),
                &id.to_ne_bytes(),
                &end(backend),
            )?;
            self.put::<N, 12>(&services, &slot(1), &id.to_ne_bytes())?;
        }
        self.put::<N, 12>(&services, &slot(0), &[0, 0, 0, 0, backend.is_some().into()])
    }

    fn set_in_calico(
        &self,
        id: u32,
        (service, proto): (SocketAddr, u8),
        backend: Option<SocketAddr>,
    ) -> Result<()> {
        let end = |at: SocketAddr| [octets(at.ip()), at.port().to_ne_bytes().into()].concat();
        if let Some(backend) = backend {
            self.put::<8, 8>("cali_v4_nat_be", &id.to_ne_bytes(), &end(backend))?;
        }
        let mut ebpf = self.ebpf.borrow_mut();
        let mut frontends = LpmTrie::<_, [u8; 12], [u32; 5]>::try_from(
            ebpf.map_mut("cali_v4_nat_fe3").context("no map")?,
        )?;
        let key = Key::new(56, padded(&[end(service), vec![proto]].concat()));
        Ok(frontends.insert(&key, [id, backend.is_some().into(), 0, 0, 0], 0)?)
    }

    fn list(&self, map: &str, address: &str, is_listed: bool) -> Result<()> {
        let (key, mut ebpf) = (self.wide(address)?, self.ebpf.borrow_mut());
        let mut map = HashMap::<_, [u8; 16], u8>::try_from(ebpf.map_mut(map).context("no map")?)?;
        Ok(if is_listed { map.insert(key, 1, 0) } else { map.remove(&key) }?)
    }

    fn put<const KEY: usize, const VALUE: usize>(
        &self,
        map: &str,
        key: &[u8],
        value: &[u8],
    ) -> Result<()> {
        let mut ebpf = self.ebpf.borrow_mut();
        let mut map =
            HashMap::<_, [u8; KEY], [u8; VALUE]>::try_from(ebpf.map_mut(map).context("no map")?)?;
        Ok(map.insert(padded(key), padded(value), 0)?)
    }

    fn wide(&self, address: &str) -> Result<[u8; 16]> {
        Ok(match self.family.address(address)? {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }
}

fn classifier<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    let program = program::<SchedClassifier>(ebpf, name)?;
    if program.fd().is_err() {
        program.load()?;
    }
    Ok(program)
}

/// aya has no call for netkit. The program stays for as long as the interface.
fn attach_to_netkit(program: &SchedClassifier, link: &str, attach_type: u32) -> Result<()> {
    const BPF_PROG_ATTACH: libc::c_int = 8;
    let attr = [if_nametoindex(link)?, program.fd()?.as_fd().as_raw_fd() as u32, attach_type];
    // SAFETY: these are the first words of `bpf_attr`, their size is given, and none of them is a pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_ATTACH, attr.as_ptr(), size_of_val(&attr)) };
    ensure!(result == 0, "cannot attach to {link}: {}", io::Error::last_os_error());
    Ok(())
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}
