//! `Local` traffic policies in Cilium's and Calico's maps, which are made here as their agents make them: without BTF.
//!
//! No program reads these maps. A pod's call is refused in the service's name with ICMP port unreachable, as both
//! products do it, and a call from outside is dropped by a program on the uplink.

use std::ffi::CString;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use aya::programs::TcAttachType::Ingress;
use nix::libc;
use serde_json::json;
use viptrace_tests::lab::{Family, Hook, Lab, Maps, Role};
use viptrace_tests::proxy::{Proxy, Rules};
use viptrace_tests::trace::Trace;
use viptrace_tests::traffic::Client;

use crate::trace;

const PINS: &str = "/sys/fs/bpf/tc/globals";
const CLUSTER_IP: &str = "{shop}:443";
const NODE_PORT: &str = "{node}:30443";
const TCP: u8 = 6;

/// The service's only backend is on another node, unless this says otherwise.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Local {
    Internal,
    External,
    BothWithBackendHere,
}

fn bpf(command: libc::c_int, attr: &[u64]) -> Result<libc::c_long> {
    // SAFETY: these are the first words of `bpf_attr`, their size is given, and their pointers outlive the call.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_ptr(), size_of_val(attr)) };
    ensure!(result >= 0, "bpf({command}): {}", io::Error::last_os_error());
    Ok(result)
}

struct Map(OwnedFd);

impl Map {
    fn pinned(name: &str, kind: u64, key: usize, value: usize) -> Result<Self> {
        const NO_PREALLOC: u64 = 1;
        let fd = bpf(0, &[kind | (key as u64) << 32, value as u64 | 16 << 32, NO_PREALLOC])?;
        // SAFETY: the kernel has just made this descriptor.
        let map = Self(unsafe { OwnedFd::from_raw_fd(fd as i32) });
        bpf(6, &[CString::new(format!("{PINS}/{name}"))?.as_ptr() as u64, fd as u64])?;
        Ok(map)
    }

    fn put(&self, key: &[&[u8]], value: &[&[u8]]) -> Result<()> {
        let (key, value) = (key.concat(), value.concat());
        bpf(2, &[self.0.as_raw_fd() as u64, key.as_ptr() as u64, value.as_ptr() as u64]).map(drop)
    }
}

const HASH: u64 = 1;
const LPM_TRIE: u64 = 11;

fn octets(at: SocketAddr) -> Vec<u8> {
    match at.ip() {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn write_calico(family: Family, local: Local) -> Result<()> {
    let (version, size) = family.pick((4, 4), (6, 16));
    let services = Map::pinned(&format!("cali_v{version}_nat_fe3"), LPM_TRIE, 2 * size + 8, 20)?;
    let backends = Map::pinned(&format!("cali_v{version}_nat_be"), HASH, 8, size + 4)?;
    let backend = family.socket_address("{far}:8443")?;
    backends.put(&[&[0; 8]], &[&octets(backend), &backend.port().to_ne_bytes(), &[0; 2]])?;
    let (here, flags) = match local {
        Local::Internal => (0, 2),
        Local::External => (0, 1),
        Local::BothWithBackendHere => (1, 3),
    };
    for (service, flags) in [(CLUSTER_IP, flags & 2), (NODE_PORT, flags)] {
        let (service, prefix) = (family.socket_address(service)?, 8 * (size as u32 + 3));
        let (address, port) = (octets(service), service.port().to_ne_bytes());
        services.put(
            &[&prefix.to_ne_bytes(), &address, &port, &[TCP], &vec![0; size + 1]],
            &[[0, 1, here, 0, flags].map(u32::to_ne_bytes).as_flattened()],
        )?;
    }
    Ok(())
}

fn write_cilium(family: Family, local: Local) -> Result<()> {
    const IS_NODE_PORT: u16 = 1 << 1;
    const EXTERNAL: u16 = 1 << 2;
    const INTERNAL: u16 = 1 << 12;
    const TWO_SCOPES: u16 = 1 << 13;
    let (version, size) = family.pick((4, 4), (6, 16));
    let services = Map::pinned(&format!("cilium_lb{version}_services_v2"), HASH, size + 8, 12)?;
    let backends = Map::pinned(&format!("cilium_lb{version}_backends_v3"), HASH, 4, size + 8)?;
    let backend = family.socket_address("{far}:8443")?;
    backends.put(&[&[0; 4]], &[&octets(backend), &backend.port().to_be_bytes(), &[0; 6]])?;
    // The counts of the cluster IP's scope, and of the NodePort's scopes.
    let (flags, inside, outside): (_, _, &[u16]) = match local {
        Local::Internal => (INTERNAL, 0, &[1, 0]),
        Local::External => (EXTERNAL, 1, &[0, 1]),
        Local::BothWithBackendHere => (INTERNAL | EXTERNAL, 1, &[1]),
    };
    let exposed = flags | IS_NODE_PORT | if outside.len() == 2 { TWO_SCOPES } else { 0 };
    for (service, flags, counts) in
        [(CLUSTER_IP, flags, &[inside][..]), (NODE_PORT, exposed, outside)]
    {
        let service = family.socket_address(service)?;
        let (address, port) = (octets(service), service.port().to_be_bytes());
        for (scope, &count) in (0..).zip(counts) {
            for slot in 0..=count {
                services.put(
                    &[&address, &port, &slot.to_ne_bytes(), &[TCP, scope, 0, 0]],
                    &[&[0; 4], &count.to_ne_bytes(), &[0; 2], &flags.to_le_bytes(), &[0; 2]],
                )?;
            }
        }
    }
    Ok(())
}

fn node(maps: Maps, family: Family, local: Local) -> Result<Lab> {
    let lab = Lab::build(family, Proxy::IptablesNft, |lab| {
        lab.with_outsider()?;
        lab.sync(Rules { services: false, ..Rules::to(&["{api}"]) })
    })?;
    let outsider = lab.host(Role::Outsider);
    outsider.ip("addr add {shop} dev lo\nroute replace {node_pods} via {node}")?;
    outsider.iptables("filter", "-A INPUT -d {shop} -p tcp -j REJECT")?;
    lab.node().ip("route add {shop} via {outsider}")?;
    lab.iptables("filter", "-A INPUT -s {client} -p tcp -j DROP")?;
    for link in ["caliclient", "ens5"] {
        lab.dataplane().attach(lab.node(), "guard_pod", link, Hook::Tc(Ingress))?;
    }
    lab.dataplane().block("{outsider}", true)?;
    lab.cover("/sys/fs/bpf", "bpf")?;
    std::fs::create_dir_all(PINS)?;
    match maps {
        Maps::Calico => write_calico(family, local)?,
        Maps::Cilium => write_cilium(family, local)?,
    }
    Ok(lab)
}

fn failure(lab: &Lab, from: Role, to: &str) -> Result<Trace> {
    trace(lab, to, |lab| {
        let client = Client::new(lab.host(from), Duration::from_millis(300));
        ensure!(client.fetch(to).is_err(), "{to} answers");
        Ok(())
    })
}

pub(super) fn local_policies(maps: Maps, family: Family) -> Result<()> {
    let (internal, external) = (Some("internalTrafficPolicy"), Some("externalTrafficPolicy"));
    let calls =
        [(Role::Client, CLUSTER_IP), (Role::Client, NODE_PORT), (Role::Outsider, NODE_PORT)];
    for (local, blamed) in [
        (Local::Internal, [internal, internal, None]),
        (Local::External, [None, None, external]),
        (Local::BothWithBackendHere, [None; 3]),
    ] {
        let lab = node(maps, family, local)?;
        for ((from, to), policy) in calls.into_iter().zip(blamed) {
            let trace = failure(&lab, from, to)?;
            trace.check(trace.alarms().len() == 1, "wanted one finding")?;
            let Some(policy) = policy else {
                trace.lacks(json!({"code": "no-endpoints"}))?;
                continue;
            };
            trace.has(json!({
                "code": "no-endpoints",
                "message": format!("{to} has no local endpoints, and its traffic policy allows no others"),
                "evidence": [format!("its {policy} is Local")],
                "fix": format!("*set the service's {policy} to Cluster"),
            }))?;
        }
    }
    Ok(())
}
