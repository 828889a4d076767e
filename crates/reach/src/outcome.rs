//! Simulates a call, and says for each of its backends whether it works.
//!
//! No trace picks among the paths here. Where the kernel chooses by chance, a call that fails on some paths fails in part.
//! Where the model has to guess, it is unknown.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use serde::Serialize;
use tracer_datapath::{
    Call, Intent, NetnsId, Obstacle, Origin, Path, Step, StepKind, Verdict as PathVerdict, World,
    simulate, simulate_each_backend, simulate_like,
};
use tracer_model::{
    finding::Failure,
    net::{Direction, Endpoint, Proto, Tuple},
};

use crate::nodes::KnownNodes;

/// For a client whose range of ports is not known. It is the first of IANA's.
pub(crate) const OUTSIDE_PORT: u16 = 49_152;
/// How often path MTU discovery is followed to a smaller length.
const MAX_SHRINKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    Reachable,
    /// Nothing is wrong as far as the known nodes go.
    Leaves,
    Unknown,
    Partial,
    Blocked,
}

impl Verdict {
    pub fn is_good(self) -> bool {
        matches!(self, Self::Reachable | Self::Leaves)
    }

    pub fn is_failure(self) -> bool {
        matches!(self, Self::Partial | Self::Blocked)
    }

    /// Of a call that may take any of these.
    pub(crate) fn of_all(all: impl IntoIterator<Item = Self>) -> Self {
        let combine = |one: Self, other: Self| match [one, other] {
            _ if one == other => one,
            _ if one.is_failure() || other.is_failure() => Self::Partial,
            both if both.contains(&Self::Unknown) => Self::Unknown,
            _ => Self::Leaves,
        };
        all.into_iter().reduce(combine).unwrap_or(Self::Unknown)
    }
}

/// Why a verdict is unknown.
#[derive(Clone, Debug, PartialEq)]
pub enum UnknownReason {
    Model(Obstacle),
    /// It works or fails by something that no snapshot tells, such as the order of two hooks.
    Guess,
    /// A cgroup program may change the address at `connect()`.
    SocketProgram,
    /// The pod's own rules hand the call to a proxy at this port, which makes a call of its own.
    Sidecar(u16),
    /// It works only if this gateway exists, and the node has never heard from it.
    Gateway(IpAddr),
    /// The address may be a service's, and the node translates none.
    NoServiceRules,
}

/// How a call fares on one backend.
#[derive(Clone)]
pub(crate) struct Outcome {
    /// With the backend pinned, and with the length of a packet if only that fails.
    pub call: Call,
    /// What is called, if no node translates it.
    pub backend: Endpoint,
    /// The one that decides the verdict.
    pub path: Path,
    pub verdict: Verdict,
    pub doubt: Option<(NetnsId, UnknownReason)>,
    /// Another guess would have it fail elsewhere, so this path's culprit may not be the real one.
    pub has_rivals: bool,
}

impl KnownNodes {
    /// An unspecified `source` is left for `connect()` to choose.
    pub(crate) fn call(
        &self,
        node: usize,
        origin: Origin,
        source: Option<IpAddr>,
        to: Endpoint,
    ) -> Call {
        let unspecified = if to.address.is_ipv6() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        let is_outside = matches!(origin, Origin::Link { .. });
        let sport = if is_outside && to.proto.has_ports() { OUTSIDE_PORT } else { 0 };
        let tuple = Tuple {
            proto: to.proto,
            src: source.unwrap_or(unspecified),
            sport,
            dst: to.address,
            dport: to.port,
        };
        let mut intent = Intent::of(self.facts(node), tuple);
        for other in self.all.iter().filter(|_| self.all.len() > 1) {
            intent.pod_networks.extend(&other.facts.pod_networks(to.address).nets);
        }
        Call { node, origin, tuple, backend: None, data: None, intent }
    }

    /// `world` is this one's, with its rules cut to the call. The result is never empty.
    pub(crate) fn outcomes(&self, world: &World, call: &Call) -> Vec<Outcome> {
        let call = with_source(world, call);
        let mut by_backend = BTreeMap::<_, Vec<_>>::new();
        for path in simulate_each_backend(world, &call) {
            by_backend
                .entry(backend_of(&path).unwrap_or(call.tuple.destination()))
                .or_default()
                .push(path);
        }
        let has_several = by_backend.len() > 1;
        let has_socket_program = self.facts(call.node).has_socket_programs()
            && !matches!(call.origin, Origin::Link { .. });
        let outcomes = by_backend.into_iter().filter_map(|(backend, paths)| {
            let is_translated = backend != call.tuple.destination();
            let call = Call { backend: Some(backend).filter(|_| is_translated), ..call.clone() };
            // The paths to the backends show that it can get past a rule before the DNAT.
            let mut outcome = judge(world, call, backend, paths, has_several && !is_translated)?;
            if outcome.verdict.is_good() && backend.proto == Proto::TCP {
                outcome = [Direction::Original, Direction::Reply]
                    .into_iter()
                    .find_map(|direction| at_full_size(world, &outcome, direction))
                    .unwrap_or(outcome);
            }
            let root = NetnsId::of_node(outcome.call.node);
            let gateway = || {
                outcome
                    .path
                    .unproven_gateway(world)
                    .map(|(ns, it)| (ns, UnknownReason::Gateway(it)))
            };
            let doubt = (outcome.verdict == Verdict::Reachable).then(gateway).flatten();
            let doubt =
                doubt.or_else(|| sidecar(&outcome.path)).filter(|_| outcome.verdict.is_good());
            let doubt =
                has_socket_program.then_some((root, UnknownReason::SocketProgram)).or(doubt);
            Some(if doubt.is_some() {
                Outcome { verdict: Verdict::Unknown, doubt, ..outcome }
            } else {
                outcome
            })
        });
        outcomes.collect()
    }
}

/// The search writes rules for the call's source, so that is set to what `connect()` chooses.
fn with_source(world: &World, call: &Call) -> Call {
    let mut call = call.clone();
    if call.tuple.src.is_unspecified() {
        let paths = simulate(world, &call);
        call.tuple.src =
            paths.first().and_then(|it| it.steps.first()).map_or(call.tuple.src, |it| it.tuple.src);
    }
    call
}

/// The steps of the first packet.
pub(crate) fn request(path: &Path) -> impl Iterator<Item = &Step> {
    path.steps.iter().take_while(|step| step.direction == Direction::Original)
}

fn backend_of(path: &Path) -> Option<Endpoint> {
    let dnat =
        request(path).filter(|step| step.kind == StepKind::Dnat && step.ns.is_node()).last()?;
    Some(dnat.tuple.destination())
}

/// A pod that redirects the call to one of its own sockets.
fn sidecar(path: &Path) -> Option<(NetnsId, UnknownReason)> {
    let delivery =
        request(path).find(|step| step.kind == StepKind::Deliver && !step.ns.is_node())?;
    let is_redirected =
        request(path).any(|step| (step.ns, &step.kind) == (delivery.ns, &StepKind::Dnat));
    is_redirected.then_some((delivery.ns, UnknownReason::Sidecar(delivery.tuple.dport)))
}

/// One verdict on all the paths to a backend. `can_work` says that paths besides these get further.
fn judge(
    world: &World,
    call: Call,
    backend: Endpoint,
    paths: Vec<Path>,
    can_work: bool,
) -> Option<Outcome> {
    let fails = |path: &&Path| path.verdict.failure().is_some();
    let can_work = can_work || paths.iter().any(|it| it.verdict.is_good());
    let sure_failure = paths.iter().filter(fails).find(|it| !it.is_guess);
    let unknown = paths.iter().find_map(|path| match &path.verdict {
        PathVerdict::Unknown(ns, obstacle) => {
            Some((path, (*ns, UnknownReason::Model(obstacle.clone()))))
        }
        _ => None,
    });
    let (path, verdict, doubt) = match (sure_failure, unknown, paths.iter().find(fails)) {
        (Some(path), ..) if paths.iter().all(|it| fails(&it)) => (path, Verdict::Blocked, None),
        (Some(path), ..) => (path, Verdict::Partial, None),
        (None, Some((path, doubt)), _) => (path, Verdict::Unknown, Some(doubt)),
        (None, None, Some(path @ Path { verdict: PathVerdict::Fails(ns, _), .. })) if can_work => {
            let rule = path
                .quote_dropping_rule(world)
                .map(|it| UnknownReason::Model(Obstacle::Rule(Box::new(it))));
            (path, Verdict::Unknown, Some((*ns, rule.unwrap_or(UnknownReason::Guess))))
        }
        (None, None, Some(path)) => (path, Verdict::Blocked, None),
        (None, None, None) => match paths.iter().find(|it| it.verdict == PathVerdict::Leaves) {
            Some(path) => (path, Verdict::Leaves, None),
            None => (paths.first()?, Verdict::Reachable, None),
        },
    };
    let ending = |path: &Path| (path.verdict.clone(), path.quote_dropping_rule(world));
    let has_rivals =
        verdict.is_failure() && path.is_guess && paths.iter().any(|it| ending(it) != ending(path));
    Some(Outcome { call, backend, path: path.clone(), verdict, doubt, has_rivals })
}

/// The outcome for a full segment in one direction, if that fails though the handshake works.
fn at_full_size(world: &World, small: &Outcome, direction: Direction) -> Option<Outcome> {
    // Each end offers an MSS that fits its own interface.
    let mtu = |step: &Step| match step.kind {
        StepKind::Egress(link) | StepKind::Ingress(link) => {
            Some(world.interface(step.ns.device(link))?.mtu)
        }
        _ => None,
    };
    let mtus: Vec<_> = request(&small.path).filter_map(mtu).collect();
    let mut length = (*mtus.first()?).min(*mtus.last()?).min(u16::MAX.into());
    for _ in 0..MAX_SHRINKS {
        let call = Call { data: Some((direction, length)), ..small.call.clone() };
        let paths = simulate_like(world, &call, &small.path);
        let outcome = judge(world, call, small.backend, paths, false)?;
        // A router tells the sender of a smaller MTU. A veth or a bridge drops the frame without a word.
        let is_routed =
            !matches!(outcome.path.steps.last()?.kind, StepKind::Egress(_) | StepKind::Ingress(_));
        match outcome.path.verdict.failure() {
            Some(Failure::TooBig { mtu, .. }) if is_routed => {
                length = (*mtu).min(length.saturating_sub(IPIP_HEADER))
            }
            _ => return Some(outcome).filter(|it| it.verdict.is_failure()),
        }
    }
    None
}

/// What is too big may be the outer packet of a tunnel.
const IPIP_HEADER: u32 = 20;

#[cfg(test)]
mod tests {
    use super::Verdict::{self, *};

    #[test]
    fn a_call_is_only_as_good_as_its_worst_backend() {
        for (backends, verdict) in [
            (&[Reachable, Reachable][..], Reachable),
            (&[Reachable, Leaves], Leaves),
            (&[Leaves, Unknown, Reachable], Unknown),
            (&[Unknown, Blocked], Partial),
            (&[Blocked, Reachable, Blocked], Partial),
            (&[Blocked, Blocked], Blocked),
            (&[], Unknown),
        ] {
            assert_eq!(Verdict::of_all(backends.iter().copied()), verdict, "{backends:?}");
        }
    }
}
