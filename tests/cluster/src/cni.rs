//! Pods that are only network namespaces, wired up by the CNI bridge plugin.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Netns;
use crate::process::{installed, run};

pub struct CniBridge {
    node: Netns,
    config: Value,
    directory: TempDir,
}

pub struct CniPod {
    pub netns: Netns,
    pub addresses: Vec<IpAddr>,
    pub host_interface: String,
    /// Its result, in [`CniBridge::cache`].
    pub cache_file: PathBuf,
    id: String,
}

/// The bridge `cni0` as the pods' gateway, with hairpin mode on.
pub(crate) fn bridge_config(subnets: &[&str], state: &Path) -> Value {
    let ranges: Vec<_> = subnets.iter().map(|subnet| json!([{"subnet": subnet}])).collect();
    json!({
        "cniVersion": "1.0.0", "name": "lab", "type": "bridge",
        "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
        "ipam": {"type": "host-local", "ranges": ranges, "dataDir": state.join("ipam")},
    })
}

impl CniBridge {
    /// Each pod gets an address in each of `subnets`.
    pub fn new(node: &Netns, subnets: &[&str]) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let config = bridge_config(subnets, directory.path());
        let this = Self { node: node.clone(), config, directory };
        fs::create_dir(this.cache())?;
        Ok(this)
    }

    /// The result cache, as a runtime keeps it: the value for `VIPTRACE_CNI_CACHE`.
    pub fn cache(&self) -> PathBuf {
        self.directory.path().join("results")
    }

    pub fn add_pod(&self, namespace: &str, name: &str) -> Result<CniPod> {
        let netns = Netns::new()?;
        let id = netns.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
        let result: Value = serde_json::from_str(&self.call("ADD", &id, &netns)?)?;
        let address = |ip: &Value| ip["address"].as_str()?.split('/').next()?.parse().ok();
        let addresses =
            result["ips"].as_array().into_iter().flatten().filter_map(address).collect();
        let veth = result["interfaces"][1]["name"].as_str().context("the result has no veth")?;
        let cache_file = self.cache().join(format!("lab-{id}-eth0"));
        let cached = json!({
            "kind": "cniCacheV1", "containerId": id, "ifName": "eth0", "networkName": "lab",
            "cniArgs": [["K8S_POD_NAMESPACE", namespace], ["K8S_POD_NAME", name]],
            "result": result,
        });
        fs::write(&cache_file, cached.to_string())?;
        Ok(CniPod { netns, addresses, host_interface: veth.to_owned(), cache_file, id })
    }

    pub fn remove_pod(&self, pod: CniPod) -> Result<()> {
        self.call("DEL", &pod.id, &pod.netns)?;
        Ok(fs::remove_file(&pod.cache_file)?)
    }

    fn call(&self, verb: &str, id: &str, pod: &Netns) -> Result<String> {
        let mut plugin = self.node.command(installed("lib/cni/bridge")?);
        plugin.envs([("CNI_COMMAND", verb), ("CNI_CONTAINERID", id), ("CNI_IFNAME", "eth0")]);
        plugin.env("CNI_NETNS", pod.path()).env("CNI_PATH", installed("lib/cni")?);
        run(&mut plugin, &self.config.to_string())
    }
}
