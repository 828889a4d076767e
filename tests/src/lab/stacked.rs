//! Pods whose interface sits on the node's uplink, and has no end on the node.

use std::process::{Child, Command};

use anyhow::Result;

use super::{Lab, Role};

/// A process in a pod, by which its namespace is found.
struct Pause(Child);

impl Drop for Pause {
    fn drop(&mut self) {
        // Both fail only if it has ended by itself.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Lab {
    /// The client at `{node_alias}` and a server at `{peer_alias}`, beside the machine `{outsider}`.
    pub fn macvlan(&self) -> Result<()> {
        self.stacked("macvlan mode bridge")
    }

    pub fn ipvlan(&self) -> Result<()> {
        self.load_modules("ipvlan")?;
        self.stacked("ipvlan mode l2")
    }

    fn stacked(&self, kind: &str) -> Result<()> {
        self.add_backbone()?;
        self.add_machine(Role::Node)?;
        self.add_outsider()?;
        self.add_stacked_pod(Role::Client, kind, "{node_alias}")?;
        self.add_stacked_pod(Role::Api, kind, "{peer_alias}")
    }

    pub fn add_stacked_pod(&self, role: Role, kind: &str, address: &str) -> Result<()> {
        let pod = self.host(role);
        self.keep(Pause(pod.enter(|| Ok(Command::new("sleep").arg("900").spawn()?))?));
        self.node()
            .ip(&format!("link add link ens5 name net1 netns {} type {kind}", pod.path()))?;
        pod.ip(&format!(
            "link set lo up\nlink set net1 up\naddr add {address}/{{subnet}} dev net1"
        ))?;
        self.serve(role)
    }
}
