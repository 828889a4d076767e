//! containerd with its CRI plugin, running real sandboxes from a pause image built on the spot.
//!
//! It gets mount and PID namespaces of its own. Its fixed paths under `/run` and `/var/lib` are
//! then private, the cgroup tree is read-only to it, and its shims and sandboxes die with it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::{Daemon, installed, run};
use crate::{Netns, cni, cri, image};

const IMAGE: &str = "lab.invalid/pause:1";
const PAUSE: &str =
    "echo 'int pause(void); int main(void) { for (;;) pause(); }' | cc -static -o pause -x c -";

const START: &str = r#"
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/lib
mkdir /var/lib/cni
mount --bind cni /var/lib/cni
for tree in $(findmnt -rn -t cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro "$tree"; done
exec containerd --config config.toml
"#;

/// Rootless, runc carries on where it may not make cgroups.
const RUNC: &str = "#!/bin/sh\nexec runc --rootless=true \"$@\"\n";

pub struct Containerd {
    daemon: Daemon,
    directory: TempDir,
    started: AtomicU32,
    _node: Netns,
}

impl Containerd {
    /// Pods are put on the bridge `cni0` in `node`, with an address in each of `subnets`.
    pub fn start(node: &Netns, subnets: &[&str]) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let root = directory.path();
        fs::create_dir_all(root.join("cni/results"))?;
        fs::create_dir(root.join("net.d"))?;
        fs::write(root.join("net.d/lab.conf"), cni::bridge_config(subnets, root).to_string())?;
        fs::write(root.join("runc"), RUNC)?;
        fs::set_permissions(root.join("runc"), fs::Permissions::from_mode(0o755))?;
        fs::write(root.join("config.toml"), config(root, &installed("lib/cni")?))?;
        image::build(&root.join("pause.tar"), &[IMAGE], PAUSE, &["/pause"])?;

        let mut command = node.command("unshare");
        command.current_dir(root).args(["--mount", "--pid", "--mount-proc", "--kill-child"]);
        let mut daemon =
            Daemon::start(command.args(["sh", "-ec", START]), root.join("containerd.log"))?;
        let socket = root.join("containerd.sock");
        daemon.wait_until("containerd", |_| cri::is_serving(&socket))?;
        let mut import = node.command("ctr");
        import.current_dir(root).arg("--address").arg(&socket).arg("--namespace=k8s.io");
        run(import.args(["images", "import", "--snapshotter=native", "pause.tar"]), "")?;
        // The CRI plugin learns of an image from an event, and would try to pull one it lacks.
        daemon.wait_until("the pause image", |_| cri::has_image(&socket, IMAGE))?;
        Ok(Self { daemon, directory, started: AtomicU32::new(0), _node: node.clone() })
    }

    /// The value for `CONTAINER_RUNTIME_ENDPOINT`.
    pub fn socket(&self) -> PathBuf {
        self.directory.path().join("containerd.sock")
    }

    /// The value for `VIPTRACE_CNI_CACHE`.
    pub fn cni_cache(&self) -> PathBuf {
        self.directory.path().join("cni/results")
    }

    /// Starts a sandbox and returns its id.
    pub fn run_pod(&self, namespace: &str, name: &str, host_network: bool) -> Result<String> {
        let uid = self.started.fetch_add(1, Ordering::Relaxed).to_string();
        cri::run_sandbox(&self.socket(), namespace, name, &uid, host_network)
            .with_context(|| self.daemon.log())
    }

    pub fn remove_pod(&self, id: &str) -> Result<()> {
        cri::remove_sandbox(&self.socket(), id)
    }
}

fn config(root: &Path, plugins: &Path) -> String {
    let (root, plugins) = (root.display(), plugins.display());
    format!(
        r#"version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.zfs",
]
grpc.address = "{root}/containerd.sock"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{root}/net.d" }}
containerd.snapshotter = "native"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{root}/runc" }}
"#
    )
}
