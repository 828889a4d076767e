//! The nameservers that the kubelet has written into pods' `resolv.conf`.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use resolv_conf::Config;
use rustc_hash::FxHashMap;
use tracer_model::{
    net::is_link_local,
    record::Fact,
    snapshot::{AddressScope, Snapshot},
};

use crate::netns::{processes, read_in_root};

/// Of the pods whose search path is the cluster's. One that has the node's own file is not meant to use the cluster's DNS.
pub(crate) fn of_pods(snapshot: &Snapshot) -> Vec<Fact> {
    let inode = |path: &Path| fs::metadata(path).ok().map(|it| it.ino());
    let pods = snapshot
        .namespaces
        .iter()
        .filter_map(|it| Some((inode(Path::new(it.path.as_ref()?))?, it)));
    let mut pods = FxHashMap::from_iter(pods);
    let read = |root: &Path| read_in_root(root, "etc/resolv.conf").ok();
    let (own, mut facts) = (read(Path::new("/")), Vec::new());
    for process in processes() {
        let Some(netns) = inode(&process.join("ns/net")).filter(|it| pods.contains_key(it)) else {
            continue;
        };
        let Some(text) = read(&process.join("root")).filter(|it| Some(it) != own.as_ref()) else {
            continue;
        };
        let config = Config::parse_with_errors(&text).0;
        let addresses = pods.remove(&netns).into_iter().flat_map(|it| &it.addresses);
        let mut addresses =
            addresses.filter(|it| it.scope != AddressScope::Host).map(|it| it.net.addr());
        if let Some(address) = addresses.find(|it| !is_link_local(*it))
            && config.get_last_search_or_domain().any(|it| it.starts_with("svc."))
        {
            facts.push(Fact::Nameservers(
                address,
                config.nameservers.iter().map(Into::into).collect(),
            ));
        }
    }
    facts
}
