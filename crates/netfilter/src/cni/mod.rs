//! Recognises the rules that network plugins write: network policies, their agents' gaps, and hostPorts.
//!
//! An agent calls a chain for each policy that selects the pod, and drops what none of them has marked. So the
//! policies that were evaluated are those that the deciding rule's own chain called before it. Chains that were
//! called further up belong to the other end's policies, which let the packet pass.

mod calico;
mod commented;
mod kube_router;

use tracer_model::rule::{Action, Purpose};

pub(crate) use self::kube_router::target_sets;
use crate::eval::{Evaluator, FiredRule};

/// The chains that dispatch hostPorts: the portmap plugin's in both of its backends, and kubenet's and CRI-O's.
const HOST_PORT_CHAINS: [&str; 4] =
    ["CNI-HOSTPORT-DNAT", "hostports", "hostip_hostports", "KUBE-HOSTPORTS"];
/// How many policies' names are kept.
const MAX_NAMES: usize = 8;

/// `path` is the jumps and then the deciding rule, unless a chain's policy decided.
pub(crate) fn purpose(
    evaluator: Evaluator<'_>,
    path: &[FiredRule],
    action: Action,
) -> Option<Purpose> {
    let chain_of = |fired: &FiredRule| &*evaluator.table[fired.position.chain].name;
    let last = path.last()?;
    let names = match action {
        Action::Dnat if path.iter().any(|fired| HOST_PORT_CHAINS.contains(&chain_of(fired))) => {
            return Some(Purpose::HostPort);
        }
        Action::Drop | Action::Reject if calico::owns(chain_of(last)) => {
            if let Some(purpose) = calico::unknown_pod(evaluator.table, last.position) {
                return Some(purpose);
            }
            calico::policies(evaluator.table, last.position)?
        }
        Action::Drop | Action::Reject if kube_router::owns(chain_of(last)) => {
            kube_router::policies(evaluator, path)?
        }
        Action::Drop | Action::Reject => commented::policies(evaluator, path)?,
        _ => return None,
    };
    let mut distinct = Vec::new();
    for name in names {
        if distinct.len() < MAX_NAMES && !distinct.contains(&name) {
            distinct.push(name);
        }
    }
    if distinct.is_empty() { None } else { Some(Purpose::Policies(distinct)) }
}
