//! A node whose services or routes have fallen behind the API server.

use tracer_model::{
    cluster::Pod,
    finding::{PeerDifference, StalePeer},
    record::{ServiceDifference, ServiceTable, StaleService, StaleServices},
    time::Time,
};

use super::{
    draft::{EvidenceLabel::*, Wording, counted, list},
    objects::{Account, pod_state},
};

const SHOWN: usize = 3;

fn age(since: Option<Time>, now: Time) -> String {
    match now.since(since.unwrap_or(now)).as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

fn add_agents(wording: &mut Wording, agents: &[Pod], program: &str) {
    agents.iter().for_each(|pod| wording.add(Object, pod_state(pod)));
    if agents.is_empty() {
        wording.add(Object, format!("no pod of {program} is known on this node"));
    }
}

pub(super) fn services(
    wording: &mut Wording,
    stale: &StaleServices,
    agents: &[Pod],
    now: Time,
) -> Account {
    let (table, program) = match stale.table {
        ServiceTable::Rules => ("kube-proxy's rules".to_owned(), "kube-proxy".to_owned()),
        ServiceTable::Ipvs => ("the IPVS services".to_owned(), "kube-proxy".to_owned()),
        ServiceTable::Map(product) => {
            (format!("{product}'s service maps"), format!("{product}'s agent"))
        }
    };
    for StaleService { service, frontend, difference, since } in stale.entries.iter().take(SHOWN) {
        let what = match difference {
            ServiceDifference::Missing => "the node has no entry for it".to_owned(),
            ServiceDifference::Leftover => {
                "the node still has it, and the API server does not".to_owned()
            }
            ServiceDifference::Backends { missing, extra } => {
                let parts = [("lacks", missing), ("still has", extra)]
                    .into_iter()
                    .filter(|(_, all)| !all.is_empty());
                format!(
                    "the node {}",
                    Vec::from_iter(parts.map(|(verb, all)| format!("{verb} {}", list(all))))
                        .join(", and ")
                )
            }
        };
        let name = service.as_ref().map_or(frontend.to_string(), |it| format!("{it} ({frontend})"));
        wording.add(Node, format!("{name}: {what}, for {}", age(Some(*since), now)));
    }
    if stale.count > SHOWN {
        wording.add(Node, format!("{} differ in all", counted(stale.count as u64, "service port")));
    }
    add_agents(wording, agents, &program);
    let message = format!(
        "{table} have differed from the EndpointSlices for {}",
        age(stale.entries.first().map(|it| it.since), now)
    );
    (
        message,
        Some(format!("{program} on this node does not sync")),
        format!(
            "read the log of {program} on this node, see that it reaches the API server, and restart it"
        ),
    )
}

pub(super) fn peers(
    wording: &mut Wording,
    peers: &[StalePeer],
    agents: &[Pod],
    now: Time,
) -> Account {
    for StalePeer { node, pod_cidr, addresses, difference, .. } in peers.iter().take(SHOWN) {
        wording.add(
            Node,
            match difference {
                PeerDifference::NoRoute => {
                    format!("there is no route to {pod_cidr}, the podCIDR of {node}")
                }
                PeerDifference::NoFdbEntry(link) => format!(
                    "{link} has no neighbour or FDB entry for {pod_cidr}, the podCIDR of {node}"
                ),
                PeerDifference::OtherAddress { address, tunnel } => {
                    let by = tunnel
                        .as_ref()
                        .map_or("the route".to_owned(), |it| format!("the FDB of {it}"));
                    format!(
                        "{by} sends {pod_cidr} to {address}, and {node} has {}",
                        list(addresses)
                    )
                }
            },
        );
    }
    add_agents(wording, agents, "the CNI's agent");
    let (nodes, age) =
        (list(peers.iter().map(|it| &it.node)), age(peers.iter().map(|it| it.since).min(), now));
    let fix = "read the log of the CNI's agent on this node, see that it runs on the other too, and restart it, which writes them again";
    (
        format!(
            "the routes or FDB entries for {nodes} have differed from the Nodes for up to {age}"
        ),
        Some("the CNI's agent on this node does not sync".to_owned()),
        fix.to_owned(),
    )
}
