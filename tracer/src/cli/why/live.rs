//! `why` on a node: reads it, and with `--call` has the calls made.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use tracer_collect::{
    ClusterReading, NodeReading, ReadRequest,
    call::{Caller, IdentityMismatch, LookupSource, PlannedCall},
    has_pods,
    live::{Notify, require_privileges},
};
use tracer_model::{
    cluster::Directory,
    net::{Endpoint, Proto},
    record::{OwnCall, Record},
};
use tracer_objects::Manifests;
use tracer_reach::{Client, ClientPlace, KnownNodes, Question, QuestionError};
use tracer_terminal::console;

use super::{Args, calls, show::Evidence};

/// The reading and the trace have the same sources of names, and so the same notices about those.
pub(super) fn notify_once() -> Notify {
    static TOLD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    Arc::new(|line| {
        if TOLD.lock().is_ok_and(|mut told| told.insert(line.clone())) {
            console::tell(&line);
        }
    })
}

pub(super) fn gather(args: &Args, question: &Question) -> Result<Evidence> {
    require_privileges().context("to answer from a snapshot instead, give it with -r")?;
    args.kernel.apply()?;
    // A host name need not be a service's.
    let reading = NodeReading::take(
        &ReadRequest { needs_targets: question.host.is_none(), ..request(args, question) },
        notify_once(),
    )?;
    let mut evidence = Evidence { has_calls: args.question.call, ..evidence(&reading) };
    if args.question.call {
        evidence.traces = vec![call(args, question, &reading, &evidence)?];
    }
    Ok(evidence)
}

fn request(args: &Args, question: &Question) -> ReadRequest {
    let (kubeconfig, context) = (args.cluster.kubeconfig.clone(), args.cluster.context.clone());
    ReadRequest {
        kubeconfig,
        context,
        targets: question.targets(),
        node_port: question.node_port(),
        ..ReadRequest::default()
    }
}

fn evidence(reading: &NodeReading) -> Evidence {
    Evidence {
        traces: vec![reading.records().collect()],
        has_calls: false,
        preferred_namespace: reading.preferred_namespace.clone(),
        unresolved: reading.unresolved.clone(),
    }
}

/// What manifests are laid over: this node if it is one, or else whatever the API server has.
pub(super) fn surroundings(
    args: &Args,
    question: &Question,
    manifests: &Manifests,
) -> Result<(Option<Evidence>, Directory)> {
    let namespaces = manifests.namespaces_of(&question.targets());
    let request = ReadRequest { namespaces, ..request(args, question) };
    if require_privileges().is_ok() && has_pods() {
        args.kernel.apply()?;
        return Ok((
            Some(evidence(&NodeReading::take(&request, notify_once())?)),
            Directory::default(),
        ));
    }
    let reading = ClusterReading::start(
        &ReadRequest { api_only: true, ..request },
        std::iter::empty(),
        notify_once(),
    )?;
    let directory = reading.directory();
    ensure!(
        !reading.has_api() || directory.cluster_policies().is_some(),
        "the API server has not answered, so the cluster's own policies are not known; to answer from the manifests alone, add --no-cluster"
    );
    Ok((None, directory))
}

fn call(
    args: &Args,
    question: &Question,
    reading: &NodeReading,
    evidence: &Evidence,
) -> Result<Vec<Record>> {
    let nodes = evidence.nodes()?;
    let client = nodes.client(question).map_err(|error| evidence.explain(error))?;
    let caller = caller(&nodes, &client, question)?;
    let (mut question, mut lookups) = (question.clone(), Vec::new());
    if let Some(host) = question.host.clone() {
        let look_up = || caller.look_up(&host.name, &client.families());
        let lookup = look_up()?;
        let Some((address, source)) = lookup.found else {
            // What is in question is now the lookup itself, so it is made again under a trace.
            let nameservers: Vec<_> =
                lookup.calls.iter().map(|it| it.tuple.destination()).collect();
            tell_identity(&caller, &client);
            return calls::trace(args, reading, &client, &nameservers, || Ok(look_up()?.calls));
        };
        console::tell(&match source {
            LookupSource::HostsFile => {
                format!("{} is {address}, by the client's hosts file.", host.name)
            }
            LookupSource::Dns(name) => format!("{name} is {address}, by the client's nameserver."),
        });
        (question, lookups) = (question.resolved_to(address), lookup.calls);
    }
    let plan = plan(args, &nodes, &question, &client).map_err(|error| evidence.explain(error))?;
    let make = || -> Result<Vec<OwnCall>> {
        lookups.extend(caller.call(&plan)?);
        tell_identity(&caller, &client);
        Ok(lookups)
    };
    calls::trace(args, reading, &client, &Vec::from_iter(plan.iter().map(|it| it.to)), make)
}

fn plan(
    args: &Args,
    nodes: &KnownNodes,
    question: &Question,
    client: &Client,
) -> Result<Vec<PlannedCall>, QuestionError> {
    let mut destinations = nodes.destinations(question, client)?;
    let proto = destinations.first().map_or(Proto::TCP, |it| it.proto);
    let [given, more] = [&args.destination, &args.backend]
        .map(|all| Vec::from_iter(all.iter().map(|it| Endpoint::new(it.ip(), it.port(), proto))));
    if !given.is_empty() {
        destinations = given;
    }
    let calls = nodes.plan_calls(&nodes.predict(question, client, &destinations)?, &more)?;
    Ok(calls
        .into_iter()
        .map(|(to, purpose)| PlannedCall { to, purpose, is_full_size: false })
        .collect())
}

fn caller(nodes: &KnownNodes, client: &Client, question: &Question) -> Result<Caller> {
    let path = match client.place {
        ClientPlace::Inside(ns) if ns.is_node() => return Ok(Caller::node()),
        ClientPlace::Inside(ns) => {
            nodes.nodes()[ns.node].snapshot.namespaces[ns.netns].path.as_deref()
        }
        ClientPlace::Outside => None,
    };
    Caller::pod(Path::new(
        path.ok_or_else(|| super::usage(QuestionError::CannotCallFrom(question.from.to_string())))?,
    ))
}

/// Socket programs go by the cgroup and a sidecar's rules by the user, so a call that lacks either may fare otherwise.
fn tell_identity(caller: &Caller, client: &Client) {
    let is_node = matches!(client.place, ClientPlace::Inside(ns) if ns.is_node());
    let Some(process) = caller.process() else {
        return console::tell(match (is_node, &client.name) {
            (true, None) => "Called from the node, as root.",
            (true, Some(_)) => {
                "The pod has the node's network, so the calls were made from there, but not in its cgroup or as its user."
            }
            (false, _) => {
                "No process runs in the pod's network namespace, so the calls were made there as root, in viptrace's own cgroup."
            }
        });
    };
    let mismatch = match caller.mismatch() {
        IdentityMismatch { cgroup: false, user: false } => {
            format!("and cgroup, as user {}", process.uid)
        }
        IdentityMismatch { cgroup: false, user: true } => {
            format!("and cgroup, but as root and not as user {}", process.uid)
        }
        IdentityMismatch { cgroup: true, user: false } => {
            format!("as user {}, but could not join its cgroup", process.uid)
        }
        IdentityMismatch { cgroup: true, user: true } => {
            format!("but not in its cgroup, and as root and not as user {}", process.uid)
        }
    };
    console::tell(&format!(
        "Called like {} (pid {}): from its network namespace {mismatch}.",
        process.name, process.pid
    ));
}
