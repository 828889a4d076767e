//! Third-party BPF programs on the node, and their maps.

use super::Facts;
use crate::{
    net::{Endpoint, IfIndex},
    record::{BpfProgram, Hook, MappedService, XdpDrops},
};

impl Facts {
    /// In the order that they run at each hook.
    pub fn programs(&self, link: IfIndex) -> &[BpfProgram] {
        self.programs.get(&link).map_or(&[], Vec::as_slice)
    }

    pub fn programs_at(&self, link: Option<IfIndex>, hooks: &[Hook]) -> Vec<BpfProgram> {
        let all = link.map_or(&[][..], |link| self.programs(link));
        all.iter().filter(|program| hooks.contains(&program.hook)).cloned().collect()
    }

    pub fn has_programs_at(&self, link: Option<IfIndex>, hooks: &[Hook]) -> bool {
        matches!(link, Some(link) if self.programs(link).iter().any(|program| hooks.contains(&program.hook)))
    }

    pub fn has_link_programs(&self) -> bool {
        !self.programs.is_empty()
    }

    pub fn has_socket_programs(&self) -> bool {
        self.has_socket_programs
    }

    pub fn mapped_service(&self, address: Endpoint) -> Option<&MappedService> {
        self.mapped_services.peek(&address)
    }

    pub fn xdp_drops(&self, link: IfIndex) -> Option<XdpDrops> {
        self.xdp_drops.get(&link).copied()
    }
}
