//! Lists the node's third-party BPF programs and service maps once, for `viptrace check`.

use std::path::PathBuf;

use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{BpfProgram, Product},
};

use super::{
    attached::AttachmentReader,
    services::{ServiceMapReader, find_maps},
};
use crate::probe::{LoadedKinds, ProgramType};

pub struct ProgramSurvey {
    pub links: Vec<(IfIndex, Vec<BpfProgram>)>,
    pub cgroups: Vec<(PathBuf, Vec<BpfProgram>)>,
    /// Each service map's product and name, and whether viptrace knows its layout.
    pub service_maps: Vec<(Product, String, bool)>,
}

/// Without root it finds nothing.
pub(crate) fn survey_programs(facts: &Facts) -> ProgramSurvey {
    let (mut reader, mut loaded, mut maps) =
        (AttachmentReader::default(), LoadedKinds::default(), ServiceMapReader::default());
    let links = facts
        .links()
        .into_iter()
        .filter_map(|link| Some((link.index, reader.link(link).ok()?.programs)));
    let links = links.filter(|(_, programs)| !programs.is_empty()).collect();
    loaded.refresh();
    let has_socket_programs = loaded.has(ProgramType::BPF_PROG_TYPE_CGROUP_SOCK_ADDR);
    ProgramSurvey {
        links,
        cgroups: if has_socket_programs { reader.cgroups() } else { Vec::new() },
        service_maps: find_maps()
            .into_iter()
            .map(|map| (map.layout.product, map.name.clone(), maps.is_readable(&map)))
            .collect(),
    }
}
