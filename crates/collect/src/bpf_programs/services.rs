//! Finds Cilium's and Calico's service maps in bpffs, and looks addresses up in them. Where they
//! replace kube-proxy, these maps decide a Service's backends.
//!
//! A map is opened by its pinned name, so that none of the agent's other maps is touched. It stays
//! open only for one lookup.

use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use tracer_model::{
    net::Endpoint,
    record::{MapEntry, MappedService, Product},
};

use super::layouts::{ServiceLookup, ServiceMapLayout};
use crate::{netns::entries, probe::PinnedMap};

/// The pin directories, as seen from the node and from a pod with `hostPID`. Cilium mounts its own
/// bpffs under `/run/cilium` if `/sys/fs/bpf` is not mounted.
const FOLDERS: [&str; 4] = [
    "/sys/fs/bpf/tc/globals",
    "/run/cilium/bpffs/tc/globals",
    "/proc/1/root/sys/fs/bpf/tc/globals",
    "/proc/1/root/run/cilium/bpffs/tc/globals",
];

/// A service map that was found in bpffs.
pub(crate) struct PinnedServiceMap {
    pub name: String,
    pub(super) layout: ServiceMapLayout,
    folder: PathBuf,
}

impl PinnedServiceMap {
    pub(crate) fn product(&self) -> Product {
        self.layout.product
    }
}

#[derive(Default)]
pub(crate) struct ServiceMapReader {
    /// Whether each pair of service and backend maps, by their ids, has the layout that their names
    /// imply.
    checked: FxHashMap<[u32; 2], bool>,
}

pub(crate) fn find_maps() -> Vec<PinnedServiceMap> {
    let listed =
        FOLDERS.into_iter().map(|folder| (folder, entries(Path::new(folder)).collect::<Vec<_>>()));
    let Some((folder, pins)) = listed.into_iter().find(|(_, pins)| !pins.is_empty()) else {
        return Vec::new();
    };
    let names: Vec<_> = pins.iter().filter_map(|pin| pin.file_name()?.to_str()).collect();
    let mut found = Vec::new();
    for product in [Product::Cilium, Product::Calico] {
        for layout in [false, true].map(|is_ipv6| ServiceMapLayout { product, is_ipv6 }) {
            // An upgrade can leave the map of an older version behind.
            let newest =
                names.iter().filter(|name| is_version_of(name, &layout.name_prefix())).max();
            found.extend(newest.map(|name| PinnedServiceMap {
                name: (*name).to_owned(),
                layout,
                folder: folder.into(),
            }));
        }
    }
    found
}

fn is_version_of(name: &str, name_prefix: &str) -> bool {
    let Some(version) = name.strip_prefix(name_prefix) else { return false };
    version.trim_start_matches("_v").bytes().all(|byte| byte.is_ascii_digit())
}

impl ServiceMapReader {
    /// The service map and its backend map, if both have a known layout.
    fn open(&mut self, map: &PinnedServiceMap) -> Option<(PinnedMap, PinnedMap)> {
        let (known, of_backends) = map.layout.names();
        let open = |name: &String| PinnedMap::open(&map.folder.join(name)).ok();
        let services = open(&known).filter(|_| known == map.name)?;
        let backends = of_backends.iter().find_map(open)?;
        let fits = self
            .checked
            .entry([services.id(), backends.id()])
            .or_insert_with(|| map.layout.fits(&services, &backends));
        if *fits { Some((services, backends)) } else { None }
    }

    pub(crate) fn is_readable(&mut self, map: &PinnedServiceMap) -> bool {
        self.open(map).is_some()
    }

    /// `None` if there is no map for the address's family, or its entry is
    /// [`ServiceLookup::Opaque`].
    pub(crate) fn look_up(
        &mut self,
        maps: &[PinnedServiceMap],
        address: Endpoint,
    ) -> Option<MappedService> {
        let map = maps.iter().find(|map| map.layout.is_ipv6 == address.address.is_ipv6())?;
        let found = self
            .open(map)
            .map(|(services, backends)| map.layout.look_up(address, &services, &backends));
        let (entry, no_local_backend) = match found {
            Some(ServiceLookup::Backends { all, no_local_backend }) => {
                (MapEntry::Backends(all), no_local_backend)
            }
            Some(ServiceLookup::Missing) => (MapEntry::Missing, Vec::new()),
            Some(ServiceLookup::Opaque) => return None,
            None => (MapEntry::UnknownLayout, Vec::new()),
        };
        let (product, map) = (map.layout.product, map.name.clone());
        Some(MappedService { address, product, map, entry, no_local_backend })
    }
}
