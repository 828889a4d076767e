//! Reads a node once, for `why` and `check`: its facts, the cluster's names and a whole snapshot. It attaches no probe.

use std::{sync::Arc, thread};

use anyhow::{Context, Result};
use tracer_model::{
    cluster::Unresolved,
    facts::Facts,
    record::{End, Fact, OvsState, Record, Start},
    snapshot::{Part, Snapshot, WhyUnread},
};
use tracer_netfilter::Ruleset;

use crate::{
    bpf_programs::{ProgramSurvey, survey_programs},
    clock::TraceClock,
    cluster_reading::{ClusterReading, ReadRequest},
    collector::Notify,
    links::RtnetlinkMonitor,
    nameservers,
    netfilter::{LiveRuleset, RulesetError, services::services},
    ovs::{OvsSurvey, survey_ovs},
    probe, snapshot,
    stacked::StackedScanner,
    sysctls,
};

pub struct NodeReading {
    pub start: Start,
    pub facts: Vec<Fact>,
    pub snapshot: Arc<Snapshot>,
    /// The namespace of the kubeconfig's context.
    pub preferred_namespace: Option<String>,
    /// Why a target that is needed was not found.
    pub unresolved: Option<Unresolved>,
    pub rules_error: Option<RulesetError>,
    pub programs: ProgramSurvey,
    pub ovs: Option<OvsSurvey>,
}

impl NodeReading {
    /// Without root, the rules and the inside of pods stay unread.
    pub fn take(request: &ReadRequest, notify: Notify) -> Result<Self> {
        let node = sysctls::host_name();
        let (mut facts, mut known) = node_facts()?;
        let programs = survey_programs(&known);
        let ovs = known.has_ovs().then(survey_ovs);
        let on_links = programs.links.iter().map(|(link, all)| Fact::Programs(*link, all.clone()));
        let mut more: Vec<_> = on_links.collect();
        more.extend((!programs.cgroups.is_empty()).then_some(Fact::SocketPrograms));
        more.extend(
            ovs.as_ref().map(|it| Fact::Ovs(OvsState { daemon: it.daemon, lost_upcalls: None })),
        );
        more.iter().for_each(|fact| known.apply(fact));
        facts.append(&mut more);

        // On a large node the rules take as long as all the pods, and the API server may take longer.
        let (snapshot, (ruleset, names)) = thread::scope(|scope| {
            let reader = scope.spawn(|| {
                let ruleset = LiveRuleset::read().map(Ruleset::from);
                let from_rules = services(ruleset.iter().flat_map(Ruleset::services).collect());
                let names = ClusterReading::start(request, from_rules, notify);
                (ruleset, names)
            });
            (
                snapshot::take_whole(&known),
                reader.join().unwrap_or_else(|it| std::panic::resume_unwind(it)),
            )
        });
        let (mut snapshot, cluster) = (snapshot.context("cannot take a snapshot")?, names?);
        let stale = cluster.stale_services(&mut known, request.is_whole_node);
        let directory = cluster.directory();
        facts.extend(stale.map(Fact::StaleServices));
        if request.is_whole_node {
            facts.extend(nameservers::of_pods(&snapshot));
        }
        facts.push(Fact::ClusterCidrs(ruleset.iter().flat_map(Ruleset::cluster_cidrs).collect()));
        facts.extend(directory.facts().map(Fact::Cluster));
        let (rules, rules_error) = match ruleset {
            Ok(ruleset) => (Part::Read(Arc::new(ruleset.into_whole())), None),
            Err(error) => (Part::Unread(WhyUnread::Failed), Some(error)),
        };
        Arc::make_mut(&mut snapshot.namespaces[0]).netfilter = rules;

        let (time, kernel) = (TraceClock::start().now(), sysctls::kernel_release());
        Ok(Self {
            start: Start {
                time,
                node,
                kernel,
                subject: "a snapshot".to_owned(),
                ..Start::default()
            },
            facts,
            snapshot: Arc::new(snapshot),
            preferred_namespace: directory.preferred_namespace().map(str::to_owned),
            unresolved: cluster.unresolved.clone(),
            rules_error,
            programs,
            ovs,
        })
    }

    /// It as a trace that has no packets.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let time = self.start.time;
        let facts = self.facts.iter().map(move |fact| Record::Fact(time, fact.clone()));
        facts.chain([
            Record::Start(self.start.clone()),
            Record::Snapshot(time, self.snapshot.clone()),
            Record::End(End { time, ..End::default() }),
        ])
    }
}

/// The node's interfaces, addresses, routes, neighbours and sysctls.
fn node_facts() -> Result<(Vec<Fact>, Facts)> {
    let mut rtnetlink = RtnetlinkMonitor::open().context("cannot open a netlink socket")?;
    let mut facts = rtnetlink.survey().context("cannot read the node's interfaces and routes")?;
    let mut known = rtnetlink.facts;
    let mut more: Vec<_> = sysctls::global_sysctls().collect();
    more.extend(known.links().into_iter().flat_map(|link| sysctls::link_sysctls(&link.name)));
    if let Ok(modules) = probe::modules() {
        more.extend(StackedScanner::new(modules).changes());
    }
    more.iter().for_each(|fact| known.apply(fact));
    facts.append(&mut more);
    Ok((facts, known))
}

/// Whether any interface leads to a pod or a container, so that this machine may be a node.
pub fn has_pods() -> bool {
    RtnetlinkMonitor::open()
        .is_ok_and(|mut it| it.survey().is_ok() && !it.facts.pod_links().is_empty())
}
