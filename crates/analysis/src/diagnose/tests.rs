//! The ranking, and the proof that the order of the detectors decides nothing.

use std::{cell::RefCell, collections::BTreeSet, fs, path::Path};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};
use tracer_capture::Reader;
use tracer_model::finding::Cause;

use super::{Case, DETECTORS, best};
use crate::{
    candidate::{Candidate, Stage, Support},
    tests::Trace,
};

/// What the shuffles on this thread have covered.
#[derive(Default)]
struct Coverage {
    /// The cases for which more than one detector offered a candidate.
    contested: usize,
    /// The detectors that have offered one, by their place in the list.
    heard: BTreeSet<usize>,
}

thread_local! {
    static COVERAGE: RefCell<Coverage> = RefCell::default();
}

/// Called with every diagnosis that any unit test of this crate brings about.
pub(super) fn check_every_order(case: &Case, chosen: &Candidate) {
    let offering: Vec<_> =
        (0..DETECTORS.len()).filter(|&at| DETECTORS[at](case).is_some()).collect();
    let is_contested = offering.len() > 1;
    COVERAGE.with_borrow_mut(|coverage| {
        coverage.contested += usize::from(is_contested);
        coverage.heard.extend(offering);
    });
    if !is_contested {
        return;
    }
    let config = Config {
        cases: 16,
        rng_seed: RngSeed::Fixed(10),
        failure_persistence: None,
        ..Config::default()
    };
    let orders = Just(DETECTORS.to_vec()).prop_shuffle();
    let outcome = TestRunner::new(config).run(&orders, |order| {
        prop_assert_eq!(best(&order, case), Some(chosen.clone()));
        Ok(())
    });
    outcome.expect("the order of the detectors changed a diagnosis");
}

#[test]
fn shuffling_the_detectors_changes_no_finding_of_any_recording() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tracer/tests/recordings/data");
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.extension() != Some("gz".as_ref()) {
            continue;
        }
        let (mut reader, mut trace) = (Reader::open(&path).unwrap(), Trace::default());
        while let Some(traced) = reader.next_traced() {
            trace.feed(traced.unwrap().record);
        }
        trace.finish();
    }
    let coverage = COVERAGE.take();
    assert!(coverage.contested > 100, "only {} cases were contested", coverage.contested);
    let silent: Vec<_> = (0..DETECTORS.len()).filter(|at| !coverage.heard.contains(at)).collect();
    assert!(silent.is_empty(), "no recording sets off the detectors at {silent:?}");
}

fn rank(stage: Stage, support: Support) -> impl Ord {
    Candidate { cause: Cause::UnreadRule, stage, support }.rank()
}

#[test]
fn what_was_seen_late_outranks_what_silence_suggests_early() {
    assert!(rank(Stage::Receiver, Support::Deduced) < rank(Stage::SendingPod, Support::Silence));
}

#[test]
fn of_two_things_that_were_seen_the_earlier_is_the_cause() {
    assert!(rank(Stage::Conntrack, Support::Deduced) < rank(Stage::Filter, Support::Observed));
    assert!(rank(Stage::Filter, Support::Observed) < rank(Stage::Filter, Support::Deduced));
}

#[test]
fn what_names_no_cause_comes_last() {
    assert!(rank(Stage::Receiver, Support::Silence) < rank(Stage::Ingress, Support::DropOnly));
    assert!(rank(Stage::Receiver, Support::DropOnly) < rank(Stage::Ingress, Support::LastSeen));
}

#[test]
fn different_causes_never_tie() {
    let rank = |cause| Candidate { cause, stage: Stage::Filter, support: Support::Observed }.rank();
    assert!(rank(Cause::UnreadRule) != rank(Cause::NeighbourTableFull));
}
