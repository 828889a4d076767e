//! The real Kubernetes components and container runtime that the tests of names run against.

use std::env;
use std::path::{self, PathBuf};

use anyhow::Result;

use super::{apt, conda};
use crate::paths;

const VERSION: &str = "1.34";
const PURPOSE: &str = "the cluster lab";
const FILES: [&str; 6] = [
    "bin/kube-apiserver",
    "bin/kube-proxy",
    "bin/kubectl",
    "bin/etcd",
    "bin/coredns",
    "lib/cni/bridge",
];

/// Returns the prefix that holds them: `VIPTRACE_K8S`, or else one in the cache.
pub(crate) fn ensure() -> Result<PathBuf> {
    let programs = ["containerd", "runc", "curl", "openssl", "ipset"].map(|name| (name, name));
    apt::ensure_programs(PURPOSE, &programs)?;
    if let Some(given) = env::var_os("VIPTRACE_K8S") {
        return Ok(path::absolute(given)?);
    }
    let prefix = paths::cache()?.join(format!("kubernetes-{VERSION}"));
    if !FILES.iter().all(|file| prefix.join(file).exists()) {
        let [server, node, client] =
            ["server", "node", "client"].map(|part| format!("kubernetes-{part}={VERSION}"));
        conda::create(
            PURPOSE,
            &prefix,
            &[&server, &node, &client, "etcd", "coredns", "cni-plugins"],
        )?;
    }
    Ok(prefix)
}
