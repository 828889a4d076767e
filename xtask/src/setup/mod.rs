//! Installs what a command needs and the machine lacks.

pub(crate) mod apt;
pub(crate) mod cache;
mod conda;
pub(crate) mod firewalls;
pub(crate) mod kubernetes;
pub(crate) mod linker;
pub(crate) mod rust_src;
pub(crate) mod suites;

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use crate::guest::kernel::Kernel;
use crate::guest::{Series, qemu};
use crate::process::{Run, root_env};

pub(crate) fn everything() -> Result<()> {
    lab_tools()?;
    readers()?;
    prometheus()?;
    servers()?;
    dataplane_tools()?;
    guest_tools()?;
    qemu::ensure()?;
    kubernetes::ensure()?;
    firewalls::ensure()?;
    linker::ensure()?;
    linker::objcopy()?;
    rust_src::ensure()?;
    for &series in Series::value_variants() {
        Kernel::ensure(series)?;
    }
    eprintln!("setup: everything is installed");
    Ok(())
}

pub(crate) fn lab_tools() -> Result<()> {
    let programs = [
        ("tc", "iproute2"),
        ("iptables-nft", "iptables"),
        ("nft", "nftables"),
        ("conntrack", "conntrack"),
        ("ipvsadm", "ipvsadm"),
    ];
    apt::ensure_programs("the lab", &programs)?;
    libpcap()?;
    bridge_netfilter()
}

pub(crate) fn libpcap() -> Result<()> {
    apt::ensure_packages("pcap expressions", &["libpcap-dev"])
}

/// The lab's bridges need the module, whose settings are there once it is loaded.
fn bridge_netfilter() -> Result<()> {
    if Path::new("/proc/sys/net/bridge").exists() {
        return Ok(());
    }
    apt::ensure_programs("the lab", &[("modprobe", "kmod")])?;
    eprintln!(
        "setup: loading br_netfilter for the lab. This machine's own bridges now pass iptables too, \
         until `modprobe -r br_netfilter`"
    );
    root_env().args(["modprobe", "br_netfilter"]).run()
}

pub(crate) fn dataplane_tools() -> Result<()> {
    apt::ensure_programs("the lab's eBPF dataplane", &[("clang", "clang")])?;
    apt::ensure_packages("the lab's eBPF dataplane", &["libbpf-dev"])
}

pub(crate) fn prometheus() -> Result<()> {
    apt::ensure_programs(
        "the tests of metrics",
        &["prometheus", "promtool"].map(|it| (it, "prometheus")),
    )
}

pub(crate) fn servers() -> Result<()> {
    let packages = ["nginx", "redis-server", "postgresql", "nghttp2-client", "curl", "openssl"];
    apt::ensure_packages("the tests of requests", &packages)
}

/// What opens captures, reports and screens in the tests.
pub(crate) fn readers() -> Result<()> {
    let programs =
        [("tshark", "tshark"), ("tcpdump", "tcpdump"), ("chromium", "chromium"), ("tmux", "tmux")];
    apt::ensure_programs("the tests of captures and reports", &programs)
}

pub(crate) fn guest_tools() -> Result<()> {
    let packages = ["busybox-static", "cpio", "kmod", "xz-utils", "debian-archive-keyring"];
    apt::ensure_packages("the guests", &packages)?;
    let in_guests = ["openvswitch-switch", "ovn-central", "ovn-host", "wireguard-tools"];
    apt::ensure_packages("the tests in guests", &in_guests)
}
