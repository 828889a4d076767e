//! kube-proxy, in the control plane's namespace.

use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::netns::PATH;
use crate::process::{Daemon, installed};
use crate::{ControlPlane, User};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyMode {
    /// iptables with the nft backend.
    Iptables,
    IptablesLegacy,
    Nftables,
    /// Needs a kernel with IPVS and ipset, and the `ipset` program.
    Ipvs,
}

pub struct KubeProxy {
    daemon: Daemon,
    _directory: TempDir,
}

impl KubeProxy {
    /// Returns once the rules for the services that exist are in. Create the Node first.
    pub fn start(
        api: &ControlPlane,
        mode: ProxyMode,
        node: &str,
        cluster_cidr: &str,
    ) -> Result<Self> {
        let (flag, backend) = match mode {
            ProxyMode::Iptables => ("iptables", "xtables-nft-multi"),
            ProxyMode::IptablesLegacy => ("iptables", "xtables-legacy-multi"),
            ProxyMode::Nftables => ("nftables", "xtables-nft-multi"),
            ProxyMode::Ipvs => ("ipvs", "xtables-nft-multi"),
        };
        // kube-proxy calls iptables by name, so links at the head of PATH choose its backend.
        let directory = tempfile::tempdir()?;
        let backend = PATH.split(':').map(|it| Path::new(it).join(backend)).find(|it| it.exists());
        let backend = backend.context("iptables is not installed")?;
        for program in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                symlink(&backend, directory.path().join(format!("{program}{suffix}")))?;
            }
        }
        let mut command = api.netns().command(installed("bin/kube-proxy")?);
        command.env("PATH", format!("{}:{PATH}", directory.path().display()));
        command.arg("--kubeconfig").arg(api.kubeconfig(User::Admin, "default")?);
        command.args(["--proxy-mode", flag, "--hostname-override", node]);
        command.args(["--cluster-cidr", cluster_cidr, "--oom-score-adj=0"]);
        // The least at which each mode says that its rules are in.
        command.arg(if mode == ProxyMode::Ipvs { "--v=4" } else { "--v=2" });
        // Any other value makes it set the size of the whole machine's conntrack table.
        command.arg("--conntrack-max-per-core=0");
        let mut daemon = Daemon::start(&mut command, directory.path().join("kube-proxy.log"))?;
        let synced = |line: &str| {
            let line = line.to_lowercase();
            line.contains("syncproxyrules complete") && !line.contains("ipv6")
        };
        daemon.wait_until("kube-proxy", |it| it.log().lines().any(synced))?;
        Ok(Self { daemon, _directory: directory })
    }

    /// While it is frozen, it keeps its rules and writes no change.
    pub fn freeze(&self, frozen: bool) -> Result<()> {
        self.daemon.signal(if frozen { libc::SIGSTOP } else { libc::SIGCONT })
    }

    pub fn log(&self) -> String {
        self.daemon.log()
    }
}
