//! Whole nodes: a kubelet, containerd and kube-proxy in a QEMU guest.
//!
//! A kubelet changes machine-wide settings, so it runs nowhere else. The control plane stays outside,
//! where it is not emulated, and the guests join its namespace by a bridge.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{Daemon, installed};
use crate::{ControlPlane, Netns, User, cni, image};

const SANDBOX_IMAGE: &str = "lab.invalid/sandbox:1";
const BUSYBOX: &str = "mkdir bin tmp; cp $(command -v busybox) bin/
    for applet in $(bin/busybox --list); do [ -e bin/$applet ] || ln -s busybox bin/$applet; done";

/// Node `N` is called `nodeN`, is at 192.0.2.1N, and has the pod network 10.244.N.0/24.
pub struct GuestNode {
    name: String,
    qemu: Daemon,
    _directory: TempDir,
}

impl GuestNode {
    /// A namespace for the control plane, with the bridge that guests join and no way out.
    pub fn network() -> Result<Netns> {
        let netns = Netns::new()?;
        netns.shell(&format!(
            "ip link add lab0 type bridge
             ip address add {}/24 dev lab0
             ip link set lab0 up",
            Netns::NODE_ADDRESS
        ))?;
        Ok(netns)
    }

    /// Boots `count` nodes and waits until they are ready. Each holds this machine's static busybox as
    /// the image `image`, and the images in `archive`.
    pub fn start_all(
        api: &ControlPlane,
        count: u8,
        image: &str,
        archive: &Path,
    ) -> Result<Vec<Self>> {
        let boot = |number| Self::boot(api, number, count, image, archive);
        let mut nodes = (1..=count).map(boot).collect::<Result<Vec<_>>>()?;
        for Self { name, qemu, .. } in &mut nodes {
            let ready = r#"--output=jsonpath={.status.conditions[?(@.type=="Ready")].status}"#;
            qemu.wait_until(name, |_| {
                std::thread::sleep(std::time::Duration::from_secs(2));
                api.kubectl(&["get", "node", name, ready]).is_ok_and(|status| status == "True")
            })?;
        }
        Ok(nodes)
    }

    fn boot(
        api: &ControlPlane,
        number: u8,
        count: u8,
        image: &str,
        archive: &Path,
    ) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let root = directory.path();
        write_configuration(api, number, root)?;
        image::build(&root.join("image.tar"), &[image, SANDBOX_IMAGE], BUSYBOX, &["sleep", "1d"])?;
        fs::copy(archive, root.join("more.tar"))?;
        let peers: Vec<_> =
            (1..=count).filter(|&it| it != number).map(|it| it.to_string()).collect();
        let job = format!(
            "set -e; cd '{}'; n={number} peers='{}' prefix='{}'\n{}",
            root.display(),
            peers.join(" "),
            installed("")?.display(),
            include_str!("node.sh")
        );
        fs::write(root.join("job"), job)?;

        let tap = format!("tap{number}");
        api.netns()
            .shell(&format!("ip tuntap add {tap} mode tap; ip link set {tap} master lab0 up"))?;
        // The guest runs the script that its serial number names.
        let words = std::env::var("VIPTRACE_GUEST")
            .context("VIPTRACE_GUEST is not set: run `cargo xtask test cluster`")?;
        let mut qemu = api.netns().command("env");
        qemu.args(serde_json::from_str::<Vec<String>>(&words)?)
            .args(["-smbios", &format!("type=1,serial={}", root.join("job").display())])
            .args(["-netdev", &format!("tap,id=lab,ifname={tap},script=no,downscript=no")])
            .arg("-device")
            .arg(format!("virtio-net-pci,netdev=lab,romfile=,mac=52:54:00:00:00:{number:02}"));
        let qemu = Daemon::start(&mut qemu, root.join("console.log"))?;
        Ok(Self { name: format!("node{number}"), qemu, _directory: directory })
    }

    pub fn log(&self) -> String {
        self.qemu.log()
    }
}

impl Drop for GuestNode {
    fn drop(&mut self) {
        // QEMU runs under `timeout`, which passes this signal on but could not pass on SIGKILL.
        self.qemu.terminate();
    }
}

fn write_configuration(api: &ControlPlane, number: u8, root: &Path) -> Result<()> {
    let outside = api.kubeconfig(User::Admin, "default")?;
    fs::copy(outside.with_file_name("apiserver.crt"), root.join("apiserver.crt"))?;
    fs::copy(outside, root.join("kubeconfig"))?;
    fs::write(root.join("kubelet.json"), kubelet().to_string())?;

    let network = cni::bridge_config(&[&format!("10.244.{number}.0/24")], root);
    fs::create_dir(root.join("net.d"))?;
    fs::write(root.join("net.d/lab.conf"), network.to_string())?;
    let (plugins, networks) = (installed("lib/cni")?, root.join("net.d"));
    let containerd = format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{SANDBOX_IMAGE}"
disable_apparmor = true
cni = {{ bin_dir = {plugins:?}, conf_dir = {networks:?} }}
"#
    );
    Ok(fs::write(root.join("containerd.toml"), containerd)?)
}

fn kubelet() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        // Only the lab's namespace can reach it.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        // The guest has no disk to measure.
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "10Mi"},
        "imageGCHighThresholdPercent": 100,
        "runtimeRequestTimeout": "10m",
    })
}
