//! eBPF programs and their maps.

use tracer_model::record::{
    BpfDrop, BpfProgram, CiliumDrop, MapEntry, MappedService, Product, SocketHook,
};

use super::Anonymizer;

impl Anonymizer {
    /// Of a name, only the start that tells a known product is kept.
    pub(super) fn programs(&self, programs: Vec<BpfProgram>) -> Vec<BpfProgram> {
        let program = |BpfProgram { name, id, hook }| {
            let mut prefixes = Product::PREFIXES.into_iter().map(|(prefix, _)| prefix);
            let prefix = prefixes.find(|prefix| name.starts_with(prefix)).unwrap_or_default();
            let name = format!("{prefix}{}", self.scramble(&name[prefix.len()..]));
            BpfProgram { name, id, hook }
        };
        programs.into_iter().map(program).collect()
    }

    pub(super) fn program_drop(&self, drop: BpfDrop) -> BpfDrop {
        let BpfDrop { programs, has_other_filters, is_failed_redirect, cilium } = drop;
        // An identity is a number that the cluster has handed out, and means nothing outside it.
        let (Some(CiliumDrop { reason: _, identities: _, receiver: _ }) | None) = cilium;
        BpfDrop { programs: self.programs(programs), has_other_filters, is_failed_redirect, cilium }
    }

    pub(super) fn socket_hook(&self, hook: SocketHook) -> SocketHook {
        let SocketHook { called, programs, is_undone } = hook;
        SocketHook { called: self.endpoint(called), programs: self.programs(programs), is_undone }
    }

    /// A map's name is one that its product gives it.
    pub(super) fn mapped_service(&self, service: MappedService) -> MappedService {
        let MappedService { address, product, map, entry, no_local_backend } = service;
        let entry = match entry {
            MapEntry::Backends(all) => {
                MapEntry::Backends(all.into_iter().map(|it| self.endpoint(it)).collect())
            }
            MapEntry::Missing | MapEntry::UnknownLayout => entry,
        };
        MappedService { address: self.endpoint(address), product, map, entry, no_local_backend }
    }
}
