//! Finds the culprit of a failing call.
//!
//! `candidates` offers a change for each thing that the failing path read. Each is applied to a copy of the world, and the
//! call is simulated again. The first that makes it work is the culprit, and `candidates` offers the likeliest first. A
//! change after which the call only leaves the known nodes has to pass `plausible` too. `narrow` then looks for a smaller
//! change with the same effect, which `commands` prints. Where nothing cures the call, `blame` may still name what stops it.

mod blame;
mod candidates;
mod change;
mod commands;
mod flaw;
mod narrow;
mod plausible;
mod synthesize;

use change::Change;
use tracer_model::finding::{Culprit, Failure, Remedy};

use crate::{
    call::Call,
    compare::Observed,
    path::{Obstacle, Path, Read, StepKind, Verdict},
    prediction,
    simulate::{simulate, simulate_pinned},
    world::World,
};

/// How many changed worlds are simulated, at most.
const MAX_TRIALS: u32 = 400;
/// An interface that goes down or loses its address takes routes and neighbours with it. This many are put back.
const MAX_RESTORED: usize = 3;

/// A world, after some changes, with the call's path through it.
#[derive(Clone)]
struct Trial {
    world: World,
    path: Path,
    /// Each with the trial that it was applied to.
    changes: Vec<(Change, World, Path)>,
}

struct Search<'a> {
    call: &'a Call,
    baseline: Trial,
    trials_left: u32,
}

/// `None` if the model and the trace part, or nothing in the snapshots accounts for the failure.
pub fn find_culprit(world: &World, call: &Call, observed: &Observed) -> Option<Culprit> {
    find_culprit_of_path(world, call, observed.pick(world, simulate(world, call))?)
}

/// The same for one of the call's paths, with no trace to hold it against.
pub fn find_culprit_of_path(world: &World, call: &Call, path: Path) -> Option<Culprit> {
    let baseline = Trial { world: without_effects(world, &path), path, changes: Vec::new() };
    let mut search = Search { call, baseline, trials_left: MAX_TRIALS };
    let prediction = prediction::of(world, &search.baseline.path);
    let Some(cure) = search.cure() else {
        let (ns, flaw) = blame::blame(world, call, &search.baseline.path)?;
        let remedy = search.past_every_drop(&flaw).and_then(|cure| remedy(&cure));
        return Some(Culprit { place: world.place(ns), flaw, also: None, prediction, remedy });
    };
    let mut causes = cure
        .changes
        .iter()
        .enumerate()
        .filter(|(at, (change, ..))| *at == 0 || !change.follows(&cure.changes[0].0));
    let mut next_cause = || {
        let (_, (change, before, path)) = causes.next()?;
        Some((
            world.place(change.netns()),
            flaw::describe(change, before, path, &cure.world, &cure.path)?,
        ))
    };
    let ((place, flaw), also) = (next_cause()?, next_cause());
    let remedy = remedy(&search.narrow(&cure));
    Some(Culprit { place, flaw, also, prediction, remedy })
}

/// A neighbour entry that has failed because of something in the snapshots is an effect, and would outlast any cure.
fn without_effects(world: &World, path: &Path) -> World {
    let mut world = world.clone();
    if let Verdict::Fails(ns, Failure::Unresolved { address, .. }) = path.verdict
        && !path
            .reads
            .iter()
            .any(|it| matches!(it, Read::SilentOutside(_, silent) if *silent == address))
        && let Some(entries) = world.edit(ns).neighbours.get_mut()
    {
        entries.retain(|it| it.address != address || it.state.mac().is_some());
    }
    world
}

/// There is none if the changes are on two nodes, or one of them cannot be put safely as a command.
fn remedy(cure: &Trial) -> Option<Remedy> {
    let (first, before, _) = cure.changes.first()?;
    // The condition is a service's `loadBalancerSourceRanges`, and without it the service is open to all.
    if let Change::DeleteCondition(rule, _) = first
        && before.chain(rule.chain).name.starts_with("KUBE-FW-")
    {
        return None;
    }
    let mut commands = Vec::new();
    for (change, before, _) in &cure.changes {
        commands.extend(
            commands::of(change, before).filter(|_| change.netns().node == first.netns().node)?,
        );
    }
    Some(Remedy { node: cure.world.place(first.netns()).node, commands })
}

impl Search<'_> {
    fn cure(&mut self) -> Option<Trial> {
        let baseline = self.baseline.clone();
        let mut advanced = Vec::new();
        if let Some(cure) = self.best_change(&baseline, &mut advanced) {
            return Some(cure);
        }
        // Each of two faults has to stop the call by itself, so the first change has to get it further.
        let is_certain =
            |path: &Path| path.verdict.failure().is_some_and(|it| !it.is_beyond_the_nodes());
        advanced.retain(|it| {
            is_certain(&baseline.path)
                && it.path.steps.len() > baseline.path.steps.len()
                && plausible::stands_alone(it)
        });
        advanced.iter().find_map(|trial| {
            self.best_change(trial, &mut Vec::new()).filter(plausible::stands_alone)
        })
    }

    /// A change that makes the call work goes before one that only lets it leave. Those that fail go into `failed`.
    fn best_change(&mut self, from: &Trial, failed: &mut Vec<Trial>) -> Option<Trial> {
        let mut leaves = None;
        for change in candidates::of(&from.world, self.call, &from.path) {
            let Some(trial) = self.attempt(from, change) else { break };
            let mut trial = self.restore(&trial, MAX_RESTORED).unwrap_or(trial);
            if plausible::allows_asymmetry(&trial) {
                let is_delivered =
                    trial.path.steps.iter().any(|step| step.kind == StepKind::Deliver);
                trial.path.verdict = if is_delivered { Verdict::Works } else { Verdict::Leaves };
            }
            match trial.path.verdict {
                Verdict::Works if plausible::is_cure(self.call, &trial) => return Some(trial),
                Verdict::Leaves if leaves.is_none() && plausible::is_cure(self.call, &trial) => {
                    leaves = Some(trial)
                }
                Verdict::Fails(..) => failed.push(trial),
                _ => {}
            }
        }
        leaves
    }

    /// Puts back what the kernel removed along with the fault that a trial's change has undone.
    fn restore(&mut self, trial: &Trial, depth: usize) -> Option<Trial> {
        let cause =
            trial.changes.iter().map(|(change, ..)| change).rfind(|it| it.flushes().is_some())?;
        if depth == 0 || trial.path.verdict == Verdict::Works {
            return None;
        }
        let mut candidates = candidates::of(&trial.world, self.call, &trial.path);
        candidates.retain(|change| change.follows(cause));
        candidates.into_iter().find_map(|change| {
            let next = self.attempt(trial, change)?;
            match next.path.verdict {
                Verdict::Works => Some(next),
                Verdict::Leaves if !trial.path.verdict.is_good() => Some(next),
                _ => self.restore(&next, depth - 1),
            }
        })
    }

    fn attempt(&mut self, from: &Trial, change: Change) -> Option<Trial> {
        self.trials_left = self.trials_left.checked_sub(1)?;
        let mut world = from.world.clone();
        change.apply(&mut world);
        let mut paths = simulate_pinned(&world, self.call, &self.baseline.path.choices);
        // A later NFQUEUE's program has yet to see the call. It is not taken to drop it, or a remedy would bypass it.
        let ends_in_queue =
            |world: &World, it: &Path| it.dropping_rule().is_some_and(|at| world.is_nfqueue(at));
        let is_queue_blamed = ends_in_queue(&self.baseline.world, &self.baseline.path);
        paths.retain(|it| is_queue_blamed || !ends_in_queue(&world, it));
        // A backend that is dead besides, or a second answer to ARP, is another fault.
        // What rests on a guess has to work either way.
        let is_other_fault = |it: &Path| {
            !it.is_guess
                && it.verdict.failure().is_some()
                && it.verdict != self.baseline.path.verdict
        };
        let has_working = paths.iter().any(|it| it.verdict.is_good());
        let is_excused = |it: &Path| it.verdict.is_good() || (has_working && is_other_fault(it));
        let worst = paths.iter().position(|it| !is_excused(it));
        let at = worst.or_else(|| paths.iter().position(|it| it.verdict.is_good()));
        let path = paths.into_iter().nth(at.unwrap_or(0));
        let path = path.unwrap_or_else(|| Path {
            verdict: Verdict::Unknown(change.netns(), Obstacle::TooComplex),
            ..from.path.clone()
        });
        let mut changes = from.changes.clone();
        changes.push((change, from.world.clone(), from.path.clone()));
        Some(Trial { world, path, changes })
    }
}
