//! Traces an OpenFlow flow back to the OVN logical flow, and the ACL or load balancer, that it was
//! compiled from.
//!
//! An OpenFlow cookie is the first 32 bits of the UUID of a southbound `Logical_Flow` row. That
//! row's `stage-hint` is in turn the first 32 bits of the UUID of a northbound `ACL` or
//! `Load_Balancer`. OVSDB cannot select by a prefix of a UUID, so all UUIDs are listed and matched
//! here.

use std::{io, net::SocketAddr};

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::{Value, json};
use tracer_model::{
    cluster::ObjectName,
    net::{Endpoint, Proto},
    record::{Acl, AclOwner, FlowAuthor, LoadBalancer, LogicalFlow, OvsEnd},
};

use super::{
    rpc::{OvsdbMap, RpcConnection, Uuid},
    sockets::ovn_database,
    trace::ParsedTrace,
};
use crate::throttle::Throttle;

const NORTH: &str = "ovnnb_db.sock";
const SOUTH: &str = "ovnsb_db.sock";
const LOGICAL_FLOWS: (&str, &str) = ("OVN_Southbound", "Logical_Flow");
const ACLS: (&str, &str) = ("OVN_Northbound", "ACL");
const LOAD_BALANCERS: (&str, &str) = ("OVN_Northbound", "Load_Balancer");
/// How many of the last matched flows are searched for an ACL. From OVN 23.06, an ACL's flow only
/// marks the packet, and one of the next few flows drops it.
const FLOWS_SEARCHED: usize = 8;

#[derive(Deserialize)]
struct UuidRow {
    #[serde(rename = "_uuid")]
    uuid: Uuid,
}

#[derive(Deserialize)]
struct FlowRow {
    #[serde(rename = "_uuid")]
    uuid: Uuid,
    priority: u16,
    r#match: String,
    actions: String,
    external_ids: OvsdbMap,
}

#[derive(Deserialize)]
struct AclRow {
    /// A string, or an empty set.
    name: Value,
    r#match: String,
    action: String,
    external_ids: OvsdbMap,
}

#[derive(Deserialize)]
struct BalancerRow {
    name: String,
    protocol: Value,
    vips: OvsdbMap,
    external_ids: OvsdbMap,
}

#[derive(Default)]
pub(super) struct Ovn {
    /// Each logical flow's UUID, by its cookie. It is listed again when a cookie is unknown.
    logical_flows: FxHashMap<u32, Uuid>,
    listings: Throttle<500, 20>,
}

impl Ovn {
    /// Adds the logical flow and its ACL or load balancer to the verdict, if the databases are
    /// reachable. `called` is the packet's destination.
    pub(super) fn explain(&mut self, traced: &mut ParsedTrace, called: Endpoint) -> io::Result<()> {
        let last_cookies = traced.cookies.iter().take(FLOWS_SEARCHED);
        let cookies: Vec<_> = last_cookies.filter_map(|&it| u32::try_from(it).ok()).collect();
        let is_ovns = traced.verdict.flow.is_some() && matches!(cookies.first(), Some(1..));
        let Some(mut south) = (if is_ovns { ovn_database(SOUTH) } else { None }) else {
            return Ok(());
        };
        let rows = self.flow_rows(&mut south, &cookies)?;
        let Some(last) = rows.first().filter(|row| row.uuid.prefix() == Some(cookies[0])) else {
            return Ok(());
        };
        traced.verdict.logical_flow = Some(LogicalFlow {
            stage: last.stage().to_owned(),
            priority: last.priority,
            matches: last.r#match.clone(),
            actions: last.actions.clone(),
        });
        // A logical router sends the packet to the controller here if it lacks the next hop's MAC
        // address.
        if last.stage() == "lr_in_arp_request" && traced.verdict.end == OvsEnd::Controller {
            traced.verdict.end = OvsEnd::Unresolved;
        }
        let Some(mut north) = ovn_database(NORTH) else { return Ok(()) };
        let of_acls = rows.iter().filter(|row| row.stage().contains("_acl"));
        let hints: Vec<_> = of_acls.filter_map(FlowRow::hint).collect();
        traced.verdict.author = match acl(&mut north, &hints)? {
            Some(acl) => Some(FlowAuthor::Acl(acl)),
            None => {
                empty_load_balancer(&mut north, last, called)?.map(FlowAuthor::EmptyLoadBalancer)
            }
        };
        Ok(())
    }

    /// The logical flows with these cookies, in the same order.
    fn flow_rows(
        &mut self,
        south: &mut RpcConnection,
        cookies: &[u32],
    ) -> io::Result<Vec<FlowRow>> {
        if !self.logical_flows.contains_key(&cookies[0])
            && let Some(all) =
                self.listings.run(|| south.select::<UuidRow>(LOGICAL_FLOWS, &[], &["_uuid"]))
        {
            self.logical_flows =
                all?.into_iter().filter_map(|row| Some((row.uuid.prefix()?, row.uuid))).collect();
        }
        let known = cookies.iter().filter_map(|it| self.logical_flows.get(it));
        let wanted: Vec<_> = known.map(Uuid::condition).collect();
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let columns = ["_uuid", "priority", "match", "actions", "external_ids"];
        south.select(LOGICAL_FLOWS, &wanted, &columns)
    }
}

impl FlowRow {
    fn stage(&self) -> &str {
        self.external_ids.get("stage-name").unwrap_or_default()
    }

    fn hint(&self) -> Option<u32> {
        u32::from_str_radix(self.external_ids.get("stage-hint")?, 16).ok()
    }
}

/// The UUID for the first hint that matches a row, among the rows that meet any of the conditions.
fn find_by_hint(
    north: &mut RpcConnection,
    table: (&str, &str),
    any_of: &[Value],
    hints: &[u32],
) -> io::Result<Option<Uuid>> {
    if hints.is_empty() {
        return Ok(None);
    }
    let all = north.select::<UuidRow>(table, any_of, &["_uuid"])?;
    let row_of = |&hint| all.iter().find(|row| row.uuid.prefix() == Some(hint));
    Ok(hints.iter().find_map(row_of).map(|row| row.uuid.clone()))
}

fn acl(north: &mut RpcConnection, hints: &[u32]) -> io::Result<Option<Acl>> {
    let denying = ["drop", "reject"].map(|action| json!(["action", "==", action]));
    let Some(uuid) = find_by_hint(north, ACLS, &denying, hints)? else { return Ok(None) };
    let columns = ["name", "match", "action", "external_ids"];
    let rows = north.select::<AclRow>(ACLS, &[uuid.condition()], &columns)?;
    Ok(rows.into_iter().next().map(|row| Acl {
        name: row.name.as_str().map(str::to_owned),
        rejects: row.action == "reject",
        owner: acl_owner(&row.external_ids),
        matches: row.r#match,
    }))
}

/// OVN-Kubernetes records an ACL's owner in the `k8s.ovn.org/` keys of `external_ids`. Before 2023
/// it used `namespace` and `policy`.
fn acl_owner(ids: &OvsdbMap) -> Option<AclOwner> {
    match (ids.get("k8s.ovn.org/owner-type"), ids.get("k8s.ovn.org/name")) {
        (Some("NetworkPolicy"), Some(name)) => {
            let (namespace, name) = name.split_once(':')?;
            Some(AclOwner::NetworkPolicy(ObjectName::new(namespace, name)))
        }
        (Some("NetpolNamespace"), Some(namespace)) => {
            Some(AclOwner::DefaultDeny(namespace.to_owned()))
        }
        (Some(kind), Some(name)) => {
            Some(AclOwner::Other { kind: kind.to_owned(), name: name.to_owned() })
        }
        _ => Some(AclOwner::NetworkPolicy(ObjectName::new(
            ids.get("namespace")?,
            ids.get("policy")?,
        ))),
    }
}

fn empty_load_balancer(
    north: &mut RpcConnection,
    flow: &FlowRow,
    called: Endpoint,
) -> io::Result<Option<LoadBalancer>> {
    let is_balancing = flow.stage().ends_with("_lb") || flow.stage().ends_with("_dnat");
    let hints = Vec::from_iter(flow.hint().filter(|_| is_balancing));
    let Some(uuid) = find_by_hint(north, LOAD_BALANCERS, &[], &hints)? else { return Ok(None) };
    let all = addresses(north, &[uuid.condition()])?;
    Ok(all.into_iter().find(|(it, is_empty)| *is_empty && it.address == called).map(|(it, _)| it))
}

/// Each VIP of the load balancers that meet any of the conditions, and whether it lacks backends.
fn addresses(north: &mut RpcConnection, any_of: &[Value]) -> io::Result<Vec<(LoadBalancer, bool)>> {
    let mut all = Vec::new();
    let columns = ["name", "protocol", "vips", "external_ids"];
    for row in north.select::<BalancerRow>(LOAD_BALANCERS, any_of, &columns)? {
        let proto = row.protocol.as_str().and_then(|name| name.parse().ok()).unwrap_or(Proto::TCP);
        let owner =
            row.external_ids.get("k8s.ovn.org/owner").and_then(|owner| owner.split_once('/'));
        for (vip, backends) in &row.vips.1 {
            let Ok(vip) = vip.parse::<SocketAddr>() else { continue };
            let service = owner.map(|(namespace, name)| ObjectName::new(namespace, name));
            let address = Endpoint::new(vip.ip(), vip.port(), proto);
            let balancer = LoadBalancer { address, name: row.name.clone(), service };
            all.push((balancer, backends.is_empty()));
        }
    }
    Ok(all)
}

/// `None` if OVN's northbound database is unreachable.
pub(super) fn load_balancers() -> Option<Vec<LoadBalancer>> {
    Some(addresses(&mut ovn_database(NORTH)?, &[]).ok()?.into_iter().map(|(it, _)| it).collect())
}

pub(super) fn is_reachable() -> bool {
    ovn_database(NORTH).is_some() && ovn_database(SOUTH).is_some()
}
