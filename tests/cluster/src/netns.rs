//! The network namespaces that everything here runs in.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};

use crate::process::run;

pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A network namespace. One made here is deleted with its last clone.
#[derive(Clone)]
pub struct Netns {
    path: PathBuf,
    _owned: Option<Arc<Owned>>,
}

struct Owned(String);

impl Netns {
    /// The address of [`Netns::node`]'s uplink.
    pub const NODE_ADDRESS: &str = "192.0.2.1";

    /// An empty namespace with its loopback up.
    pub fn new() -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("vtk-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        run(Command::new("ip").args(["netns", "add", &name]), "")?;
        let path = Path::new("/run/netns").join(&name);
        let netns = Self { path, _owned: Some(Arc::new(Owned(name))) };
        netns.shell("ip link set lo up")?;
        Ok(netns)
    }

    /// A namespace that forwards, with a default route into a dead end so that VIPs have a route.
    pub fn node() -> Result<Self> {
        let netns = Self::new()?;
        netns.shell(&format!(
            "ip link add eth0 type veth peer name dead-end
             ip address add {}/24 dev eth0
             ip link set eth0 up
             ip link set dead-end up
             ip route add default via 192.0.2.2
             echo 1 > /proc/sys/net/ipv4/ip_forward",
            Self::NODE_ADDRESS
        ))?;
        Ok(netns)
    }

    /// A namespace that another part of the test made, such as `/run/netns/NAME`.
    pub fn existing(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), _owned: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `program` in this namespace, with none of the caller's environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", PATH);
        command.arg(format!("--net={}", self.path.display())).arg(program);
        command
    }

    /// Runs a script that stops at its first failure, and returns its output.
    pub fn shell(&self, script: &str) -> Result<String> {
        run(self.command("sh").args(["-ec", script]), "")
    }

    /// Moves the calling thread, and the threads it starts from now on, into this namespace.
    pub fn enter(&self) -> Result<()> {
        let file = File::open(&self.path)?;
        // SAFETY: the descriptor is open for the length of the call.
        let status = unsafe { libc::setns(file.as_raw_fd(), libc::CLONE_NEWNET) };
        ensure!(status == 0, std::io::Error::last_os_error());
        Ok(())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Err(error) = run(Command::new("ip").args(["netns", "delete", &self.0]), "") {
            eprintln!("{error}");
        }
    }
}
