//! The answer to a question, by the model.

use std::net::IpAddr;

use serde::Serialize;
use tracer_datapath::{Call, NetnsId, Origin, Verdict as PathVerdict, World};
use tracer_model::{
    cluster::Origin as FactOrigin,
    facts::RouteQuery,
    finding::{Finding, FlowId, Place, PolicyVerdict, Prediction, Severity},
    named::NamedEndpoint,
    net::{Endpoint, Mac, Tuple, is_private},
    record::CallResult,
    snapshot::Device,
    time::Time,
};

use super::{
    client::{Client, ClientPlace},
    error::QuestionError,
    question::Question,
    steps::{self, PredictedStep},
};
use crate::{
    failures::Failures,
    nodes::KnownNodes,
    objects,
    outcome::{Outcome, UnknownReason, Verdict, request},
};

/// Stands for the address of a machine outside, which asks for the node's by ARP or NDP.
const ASKER_MAC: Mac = Mac([0x02, 0, 0x5e, 0, 0, 0x02]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum AnswerBasis {
    Predicted,
    Observed,
}

pub struct Answer {
    pub verdict: Verdict,
    pub basis: AnswerBasis,
    /// `None` if the call has no backend for them to judge.
    pub policy: Option<PolicyVerdict>,
    /// Its port is 0.
    pub client: NamedEndpoint,
    /// When the snapshot of the client's node was taken.
    pub time: Time,
    pub has_several_nodes: bool,
    /// One for each backend of each destination.
    pub paths: Vec<PredictedPath>,
    /// What `--call` saw of each.
    pub calls: Vec<BackendCalls>,
    /// The host name for which the lookups of `--call` found no address. The paths are then those to the nameservers.
    pub unresolved: Option<String>,
    pub findings: Vec<Finding>,
}

pub struct PredictedPath {
    pub flow: FlowId,
    pub called: NamedEndpoint,
    pub backend: NamedEndpoint,
    pub verdict: Verdict,
    pub steps: Vec<PredictedStep>,
    pub end: PathEnd,
    /// The handshake works, and packets of this length do not.
    pub length: Option<u32>,
}

pub enum PathEnd {
    Answered,
    Leaves {
        /// It has no SNAT, so the reply comes only if the network routes pods' addresses.
        has_pod_source: bool,
        /// DNAT has sent it to an address that is in no pod network.
        is_outside_pod_network: bool,
    },
    Fails(Prediction),
    /// The model shows no failure, and the objects do. A finding says which.
    Declared,
    Unknown(Place, UnknownReason),
}

/// The calls that were made to one backend. It is the destination itself for those that no trace saw translated.
pub struct BackendCalls {
    pub called: NamedEndpoint,
    pub backend: NamedEndpoint,
    pub predicted: Option<Verdict>,
    pub to_destination: CallCounts,
    /// To the backend's own address.
    pub direct: CallCounts,
}

#[derive(Clone, Copy, Default)]
pub struct CallCounts {
    pub answered: u32,
    pub failed: u32,
    /// How the first that failed did.
    pub failure: Option<CallResult>,
}

impl KnownNodes {
    pub fn predict(
        &self,
        question: &Question,
        client: &Client,
        destinations: &[Endpoint],
    ) -> Result<Answer, QuestionError> {
        let calls = destinations.iter().map(|&to| self.call_from(question, client, to));
        let mut calls = calls.collect::<Result<Vec<_>, _>>()?;
        let mut world = self.world.clone();
        let sources = client.addresses.iter().copied();
        let tuples = calls.iter().flat_map(|call| {
            sources.clone().map(|src| Tuple { src, ..call.tuple }).chain([call.tuple])
        });
        world.cut_rules_to(&Vec::from_iter(tuples));
        for call in &mut calls {
            call.intent.is_service |= self.is_cluster_ip(&world, call.tuple.destination());
        }

        let (mut paths, mut failures, mut policies) = (Vec::new(), Failures::default(), Vec::new());
        for outcome in calls.iter().flat_map(|call| self.outcomes_of_question(&world, call)) {
            let flow = FlowId(paths.len() as u64 + 1);
            failures.add(self, &world, &outcome, Severity::Error, Some(flow));
            let path = paths.push_mut(self.describe(&world, &outcome, flow));
            policies.extend(self.policies(&outcome));
            if let Some((fault, fails)) = self.objection(&outcome) {
                let severity = if fails { Severity::Error } else { Severity::Warning };
                failures.add_declared(
                    self.declared(outcome.call.node, fault, severity, Some(self.ends_of(&outcome))),
                    Some(flow),
                );
                if fails {
                    (path.verdict, path.end) = (Verdict::Blocked, PathEnd::Declared);
                }
            }
            for fault in self.stale_state(&outcome) {
                failures.add_declared(
                    self.declared(outcome.call.node, fault, Severity::Warning, None),
                    None,
                );
            }
        }
        let first = destinations.first();
        let address = client
            .addresses
            .iter()
            .find(|it| first.is_some_and(|to| to.address.is_ipv6() == it.is_ipv6()));
        let source = calls.first().map(|call| call.tuple.source());
        let source = source.ok_or_else(|| QuestionError::Family {
            client: question.from.to_string(),
            to: question.to_text(),
        })?;
        let at =
            Endpoint { address: address.copied().unwrap_or(source.address), port: 0, ..source };
        Ok(Answer {
            verdict: Verdict::of_all(paths.iter().map(|it| it.verdict)),
            basis: AnswerBasis::Predicted,
            policy: objects::overall(policies),
            client: NamedEndpoint { at, name: client.name.clone() },
            time: self.all[calls[0].node].time,
            has_several_nodes: self.all.len() > 1,
            paths,
            calls: Vec::new(),
            unresolved: None,
            findings: failures.findings,
        })
    }

    /// The facts know a cluster IP by the rule that dispatches it. That rule may be the one that is lost.
    fn is_cluster_ip(&self, world: &World, called: Endpoint) -> bool {
        let Endpoint { address, .. } = called;
        let by_api = self
            .directory()
            .service_at(called.socket(), called.proto.0)
            .filter(|it| it.origin == FactOrigin::Api);
        by_api.is_some_and(|it| it.cluster_ip(address.is_ipv6()) == Some(address))
            || (world.has_service_chain_for(address) && self.owner_of(address).is_none())
    }

    fn call_from(
        &self,
        question: &Question,
        client: &Client,
        to: Endpoint,
    ) -> Result<Call, QuestionError> {
        let source = match (client.place, client.addresses.first()) {
            (ClientPlace::Inside(ns), _) => return Ok(self.call_in(ns, to)),
            (ClientPlace::Outside, source) => source.copied().unwrap_or(to.address),
        };
        let service = self.directory().service_at(to.socket(), to.proto.0);
        let is_cluster_ip =
            service.is_some_and(|it| it.cluster_ip(to.address.is_ipv6()) == Some(to.address));
        let entry = match self.owner_of(to.address) {
            Some(ns) => Some(ns.root()),
            // No machine outside routes a cluster IP, so the client is a node that has lost its address.
            None if is_cluster_ip && let Some(node) = self.node_without_address(source) => {
                return Ok(self.call_in(node, to));
            }
            None if service.is_some() && !is_cluster_ip => self.world.roots().next(),
            None => self.node_without_address(to.address),
        };
        let first_uplink = |root| {
            self.world
                .devices(root)
                .find(|(_, it)| it.device == Device::Uplink)
                .map(|(at, _)| at.link)
        };
        let entry = entry.and_then(|root| {
            Some((
                root.node,
                self.uplink_towards(root.node, source).or_else(|| first_uplink(root))?,
            ))
        });
        let Some((node, link)) = entry else {
            let (known, question) = (self.known(), question.to_string());
            return Err(QuestionError::NeitherEnd {
                client: source,
                to: to.address,
                known,
                question,
            });
        };
        Ok(self.call(node, Origin::Link { link, mac: None, tunnel: None }, Some(source), to))
    }

    pub(crate) fn call_in(&self, ns: NetnsId, to: Endpoint) -> Call {
        self.call(ns.node, if ns.is_node() { Origin::Node } else { Origin::Pod(ns) }, None, to)
    }

    fn outcomes_of_question(&self, world: &World, call: &Call) -> Vec<Outcome> {
        if let Some(unanswered) = self.unanswered_solicitation(world, call) {
            return vec![unanswered];
        }
        let mut outcomes = self.outcomes(world, call);
        let (node, to) = (&self.all[call.node], call.tuple.dst);
        if let [only] = &mut outcomes[..]
            && (only.verdict, only.backend.address) == (Verdict::Leaves, to)
            && is_private(to)
            && node.facts.route(RouteQuery::to(to)).is_default()
            && !node.facts.may_be_in_cluster(to)
            && !node.facts.pod_links().is_empty()
            && node.translates_no_service()
        {
            (only.verdict, only.doubt) = (
                Verdict::Unknown,
                Some((NetnsId::of_node(call.node), UnknownReason::NoServiceRules)),
            );
        }
        outcomes
    }

    /// A client on the node's own link has to resolve the node's address first.
    fn unanswered_solicitation(&self, world: &World, call: &Call) -> Option<Outcome> {
        let Origin::Link { link, .. } = call.origin else { return None };
        let is_on_link = |address: IpAddr| {
            let mut own = world[NetnsId::of_node(call.node)].addresses.iter();
            own.any(|own| own.net.addr() == call.tuple.dst && own.net.contains(&address))
        };
        let origin = Some(Origin::Solicitation { link, mac: ASKER_MAC })
            .filter(|_| is_on_link(call.tuple.src))?;
        self.outcomes(world, &Call { origin, ..call.clone() })
            .into_iter()
            .find(|it| it.verdict.is_failure())
    }

    fn describe(&self, world: &World, outcome: &Outcome, flow: FlowId) -> PredictedPath {
        let Outcome { call, backend, path, verdict, .. } = outcome;
        let facts = self.facts(call.node);
        let end = match (&outcome.doubt, &path.verdict, path.prediction(world)) {
            (Some((ns, doubt)), ..) => PathEnd::Unknown(self.place(*ns), doubt.clone()),
            (_, PathVerdict::Fails(ns, _), Some(prediction)) => {
                PathEnd::Fails(Prediction { pod: self.place(*ns).pod, ..prediction })
            }
            _ if *verdict == Verdict::Leaves => PathEnd::Leaves {
                has_pod_source: request(path)
                    .last()
                    .is_some_and(|it| world.pod_with(it.tuple.src).is_some())
                    && !facts.may_be_in_cluster(backend.address),
                is_outside_pod_network: call.backend.is_some()
                    && facts.is_outside_pod_network(backend.address),
            },
            _ => PathEnd::Answered,
        };
        PredictedPath {
            flow,
            called: facts.named(call.tuple.destination()),
            backend: facts.named(*backend),
            verdict: *verdict,
            steps: steps::of(self, world, outcome),
            end,
            length: call.data.map(|(_, length)| length),
        }
    }
}
