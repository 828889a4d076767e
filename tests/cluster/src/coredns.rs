//! CoreDNS with its `kubernetes` plugin, in a pod's namespace.

use std::fs;

use anyhow::Result;
use tempfile::TempDir;

use crate::process::{Daemon, installed};
use crate::{ControlPlane, Netns};

pub struct CoreDns {
    _daemons: [Daemon; 2],
    _directory: TempDir,
}

impl CoreDns {
    /// It serves `cluster.local`, and has `example.org` as the only name outside. `gateway` is the node's address on the pod's link.
    pub fn start(api: &ControlPlane, pod: &Netns, gateway: &str) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let proxy = api.start_proxy_at(gateway)?;
        let corefile = format!(
            "cluster.local:53 {{\n kubernetes cluster.local {{\n endpoint http://{gateway}:8001\n }}\n}}\n\
             example.org:53 {{\n hosts {{\n 192.0.2.80 example.org\n }}\n}}\n\
             .:53 {{\n template ANY ANY {{\n rcode NXDOMAIN\n }}\n}}\n"
        );
        fs::write(directory.path().join("Corefile"), corefile)?;
        let mut command = pod.command(installed("bin/coredns")?);
        let mut server =
            Daemon::start(command.current_dir(&directory), directory.path().join("coredns.log"))?;
        server.wait_until("CoreDNS", |it| it.log().contains("CoreDNS-"))?;
        Ok(Self { _daemons: [server, proxy], _directory: directory })
    }
}
