//! Third-party BPF programs on the node, and which dataplane they make.

use std::collections::BTreeMap;

use serde::Serialize;
use tracer_model::record::{BpfProgram, Hook, Product};
use tracer_output::list;

use super::survey::NodeSurvey;

#[derive(Serialize)]
pub(super) struct Ebpf {
    pub programs: Vec<AttachedProgram>,
    pub service_maps: Vec<ServiceMapInfo>,
}

#[derive(Serialize)]
pub(super) struct AttachedProgram {
    #[serde(flatten)]
    pub program: BpfProgram,
    #[serde(flatten)]
    pub place: AttachPoint,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum AttachPoint {
    Interface(String),
    Cgroup(String),
}

#[derive(Serialize)]
pub(super) struct ServiceMapInfo {
    pub product: Product,
    pub name: String,
    pub known_layout: bool,
}

/// What handles the packets of pods.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Dataplane {
    #[strum(to_string = "Cilium")]
    Cilium,
    #[strum(to_string = "Calico's eBPF mode")]
    CalicoEbpf,
    #[strum(to_string = "Open vSwitch")]
    Ovs,
    #[strum(to_string = "eBPF programs of no product that viptrace knows")]
    Ebpf,
    #[strum(to_string = "the kernel's own bridges, routes and netfilter")]
    Kernel,
}

impl Dataplane {
    /// `None` if the programs could not be read.
    pub(super) fn of(survey: &NodeSurvey) -> Option<Self> {
        let on_pods =
            survey.programs.links.iter().filter(|(link, _)| survey.facts.is_pod_link(*link));
        let on_pods: Vec<_> = on_pods.flat_map(|(_, programs)| programs).collect();
        // Calico's iptables mode has XDP programs too, for its deny lists.
        let on_links = survey.programs.links.iter().flat_map(|(_, programs)| programs);
        let product = on_links
            .filter(|program| !Hook::XDP.contains(&program.hook))
            .find_map(BpfProgram::product);
        match product {
            Some(Product::Cilium) => Some(Self::Cilium),
            Some(Product::Calico) => Some(Self::CalicoEbpf),
            None if survey.facts.has_ovs() => Some(Self::Ovs),
            None if !on_pods.is_empty() => Some(Self::Ebpf),
            None => Some(Self::Kernel).filter(|_| survey.probes.is_ok()),
        }
    }
}

impl Ebpf {
    pub(super) fn of(survey: &NodeSurvey) -> Self {
        let mut programs = Vec::new();
        for (link, all) in &survey.programs.links {
            let place = || AttachPoint::Interface(survey.facts.link_name(*link).into_owned());
            programs.extend(
                all.iter()
                    .map(|program| AttachedProgram { program: program.clone(), place: place() }),
            );
        }
        for (cgroup, all) in &survey.programs.cgroups {
            let place = || AttachPoint::Cgroup(cgroup.display().to_string());
            programs.extend(
                all.iter()
                    .map(|program| AttachedProgram { program: program.clone(), place: place() }),
            );
        }
        let maps = survey.programs.service_maps.iter().cloned();
        let service_maps = maps.map(|(product, name, known_layout)| ServiceMapInfo {
            product,
            name,
            known_layout,
        });
        Self { programs, service_maps: service_maps.collect() }
    }

    /// One line for all the copies of a program.
    pub(super) fn lines(&self) -> Vec<String> {
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for AttachedProgram { program, place } in &self.programs {
            places.entry((program.hook, &program.name)).or_default().push(match place {
                AttachPoint::Interface(name) => name.clone(),
                AttachPoint::Cgroup(path) => format!("the cgroup {path}"),
            });
        }
        let programs = places
            .into_iter()
            .map(|((hook, name), places)| format!("{name} at {hook} of {}", list(places)));
        let maps = self.service_maps.iter().map(|map| {
            let state = if map.known_layout {
                "can be read"
            } else {
                "has an unknown layout, and is not read"
            };
            format!("{}'s map {} {state}", map.product, map.name)
        });
        programs.chain(maps).collect()
    }
}
