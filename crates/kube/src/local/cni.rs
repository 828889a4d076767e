//! Pods from libcni's result cache, which holds one JSON file for each attachment.
//!
//! A file outlives its pod when the teardown fails or the node reboots, and by then the address may
//! be another pod's. So a file counts only while its CRI sandbox, veth or network namespace exists, and only
//! if no newer file that counts claims its address or its pod.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io::{self, BufReader, Read},
    net::IpAddr,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::Deserialize;
use tracer_model::cluster::{ObjectName, Origin, Pod};

use tracer_objects::wire::addresses;

/// A file holds the pod's annotations, which Kubernetes limits to 256 KiB.
const MAX_FILE: u64 = 2 << 20;

/// One network interface of one sandbox.
#[derive(Debug)]
pub(super) struct CniAttachment {
    pub sandbox_id: String,
    pub pod: ObjectName,
    pub addresses: Vec<IpAddr>,
    host_interface: Option<String>,
    netns: Option<PathBuf>,
    primary: bool,
    written: SystemTime,
}

impl CniAttachment {
    /// Whether its veth exists, or without one its network namespace. The veth is the better test: it is visible from
    /// a hostNetwork container, unlike the namespace's path, and not from a nested node's network namespace.
    pub(super) fn looks_alive(&self) -> bool {
        match (&self.host_interface, &self.netns) {
            (Some(name), _) => interface_exists(name),
            (None, Some(path)) => path.exists(),
            (None, None) => false,
        }
    }
}

fn interface_exists(name: &str) -> bool {
    // SAFETY: the pointer is to a NUL-terminated string that outlives the call.
    std::ffi::CString::new(name)
        .is_ok_and(|name| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0)
}

/// Files that are half-written, foreign or not a pod's are skipped.
pub(super) fn read(directory: &Path) -> io::Result<Vec<CniAttachment>> {
    Ok(fs::read_dir(directory)?.filter_map(|entry| read_file(&entry.ok()?.path())).collect())
}

fn read_file(path: &Path) -> Option<CniAttachment> {
    let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let reader = BufReader::new(File::open(path).ok()?.take(MAX_FILE));
    let file: CacheFile = serde_json::from_reader(reader).ok()?;
    if file.if_name == "lo" {
        return None;
    }
    let argument = |key| file.cni_args.iter().flatten().find(|(own, _)| own == key).map(|it| &it.1);
    let pod = ObjectName::new(argument("K8S_POD_NAMESPACE")?, argument("K8S_POD_NAME")?);
    let interfaces = file.result.interfaces.unwrap_or_default();
    let inside = interfaces.iter().find(|it| !it.sandbox.is_empty());
    // Plugins list the bridge, then the veth, then the pod's end; chained ones add theirs after.
    let host_end = interfaces.iter().take_while(|it| it.sandbox.is_empty()).last();
    let ips = file.result.ips.iter().flatten().filter(|ip| {
        let on = ip.interface.and_then(|index| interfaces.get(usize::try_from(index).ok()?));
        inside.is_none() || on.is_none_or(|it| !it.sandbox.is_empty())
    });
    Some(CniAttachment {
        pod,
        addresses: addresses(ips.filter_map(|ip| ip.address.split('/').next())),
        host_interface: host_end.map(|it| it.name.clone()).filter(|name| *name != file.if_name),
        netns: inside.map(|it| it.sandbox.clone()).or(file.netns).map(PathBuf::from),
        primary: file.if_name == "eth0",
        sandbox_id: file.container_id,
        written: metadata.modified().ok()?,
    })
}

/// The pods of the attachments that are alive.
pub(super) fn pods(mut alive: Vec<CniAttachment>) -> Vec<Pod> {
    alive.sort_by_key(|attachment| std::cmp::Reverse(attachment.written));
    let mut taken = HashSet::new();
    let mut pods: BTreeMap<ObjectName, (String, Pod)> = BTreeMap::new();
    for attachment in alive {
        let CniAttachment { sandbox_id, pod: name, addresses, host_interface, primary, .. } =
            attachment;
        let replaced = pods.get(&name).is_some_and(|(newer, _)| *newer != sandbox_id);
        if replaced || addresses.iter().any(|address| taken.contains(address)) {
            continue;
        }
        taken.extend(addresses.iter().copied());
        let fresh = || (sandbox_id, Pod::new(name.clone(), Origin::Cni));
        let (_, pod) = pods.entry(name.clone()).or_insert_with(fresh);
        let at = if primary { 0 } else { pod.addresses.len() };
        pod.addresses.splice(at..at, addresses);
        if primary || pod.host_interface.is_none() {
            pod.host_interface = host_interface;
        }
    }
    pods.into_values().map(|(_, pod)| pod).collect()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CacheFile {
    container_id: String,
    if_name: String,
    netns: Option<String>,
    cni_args: Option<Vec<(String, String)>>,
    result: CniResult,
}

/// A result of CNI 0.3 or later.
#[derive(Deserialize)]
struct CniResult {
    interfaces: Option<Vec<CniInterface>>,
    ips: Option<Vec<CniIpConfig>>,
}

#[derive(Deserialize)]
struct CniInterface {
    name: String,
    #[serde(default)]
    sandbox: String,
}

#[derive(Deserialize)]
struct CniIpConfig {
    address: String,
    interface: Option<i64>,
}
