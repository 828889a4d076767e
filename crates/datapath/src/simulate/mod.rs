//! Follows a call's packets through the kernel's own order.
//!
//! Each function stands for the kernel function that its comment names, and calls the next as that does, so one packet is
//! one chain of calls from a socket to a socket. A drop is an `Err`, which ends the path. ARP and NDP are packets too, and
//! take the same functions.
//!
//! Where the kernel chooses by chance, or the model has to guess, `forks` picks a branch, and the whole call is run again
//! for each other one.

mod bridge;
mod chain;
mod conntrack;
mod fields;
mod forks;
mod hooks;
mod ip;
mod ipvs;
mod link;
mod nat;
mod neighbour;
mod outside;
mod route;
mod sighted;
mod skb;
mod socket;
mod state;
mod targets;
mod tc;
mod tunnel;
mod xfrm;

use forks::Forks;
use state::{Simulation, Stop};
use tracer_model::net::Direction;

use crate::{
    call::{Call, Origin},
    path::{Fork, Obstacle, Path, Verdict},
    sighting::Sighting,
    world::{NetnsId, World},
};

const MAX_RUNS: usize = 1024;
const MAX_PATHS: usize = 64;
/// For a call that is followed to each backend of a large service.
const MAX_BACKEND_PATHS: usize = 1024;

/// Every path that the call can take. If there are too many, the last is unknown.
pub fn simulate(world: &World, call: &Call) -> Vec<Path> {
    simulate_pinned(world, call, &[])
}

/// The same, with room for each backend of a large service.
pub fn simulate_each_backend(world: &World, call: &Call) -> Vec<Path> {
    all_paths(world, call, &[], None, MAX_BACKEND_PATHS)
}

/// The paths that make the same choices as another call's path, such as its backend.
pub fn simulate_like(world: &World, call: &Call, like: &Path) -> Vec<Path> {
    simulate_pinned(world, call, &like.choices)
}

/// The paths that take the given branches wherever they come to those forks.
pub(crate) fn simulate_pinned(world: &World, call: &Call, pinned: &[(Fork, usize)]) -> Vec<Path> {
    all_paths(world, call, pinned, None, MAX_PATHS)
}

pub(crate) fn simulate_sighting(world: &World, sighting: &Sighting) -> Vec<Path> {
    let (tuple, intent) = (sighting.before_nat, sighting.intent.clone());
    let call = Call { node: 0, origin: Origin::Node, tuple, backend: None, data: None, intent };
    all_paths(world, &call, &[], Some(sighting), MAX_PATHS)
}

fn all_paths(
    world: &World,
    call: &Call,
    pinned: &[(Fork, usize)],
    sighting: Option<&Sighting>,
    max_paths: usize,
) -> Vec<Path> {
    let (mut paths, mut script) = (Vec::new(), Vec::new());
    for _ in 0..MAX_RUNS {
        let mut simulation = Simulation::new(world, call, Forks::new(pinned, script));
        simulation.sighting = sighting;
        let end = match sighting {
            Some(sighting) => simulation.follow(sighting),
            None => simulation.call(),
        };
        let verdict = match end {
            Ok(verdict) => Some(verdict),
            Err(Stop::Fails(ns, failure)) => Some(Verdict::Fails(ns, failure)),
            Err(Stop::Unknown(ns, obstacle)) => Some(Verdict::Unknown(ns, obstacle)),
            Err(Stop::OtherBackend) => None,
        };
        let Simulation { steps, reads, forks, direction, .. } = simulation;
        let (is_guess, choices) = (forks.has_guessed(), forks.choices());
        paths.extend(verdict.map(|verdict| Path {
            steps,
            verdict,
            is_guess,
            direction,
            reads,
            choices,
        }));
        match forks.next_script() {
            None => return paths,
            Some(_) if paths.len() >= max_paths => break,
            Some(next) => script = next,
        }
    }
    let verdict = Verdict::Unknown(NetnsId::of_node(call.node), Obstacle::TooComplex);
    let (steps, reads, choices) = Default::default();
    paths.push(Path {
        steps,
        verdict,
        is_guess: true,
        direction: Direction::Original,
        reads,
        choices,
    });
    paths
}
