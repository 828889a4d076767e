//! End-to-end tests: real packets through the lab, and assertions on what the real binary says.
//!
//! A test that is not for this environment is listed as ignored, with the reason. A filter selects
//! every matching test that can run here.

mod attribution;
mod capture;
mod check;
mod cluster_check;
mod culprits;
mod depth;
mod ends;
mod errors;
mod expressions;
mod false_alarms;
mod filters;
mod following;
mod hardship;
mod incidents;
mod kubernetes;
mod load;
mod neighbours;
mod output;
mod packets;
mod programs;
mod record;
mod remedies;
mod removals;
mod requests;
mod scenarios;
mod sharing;
mod simulation;
mod snapshots;
mod stream;
mod switch;
mod top;
mod tunnels;
mod unsent;
mod watch;
mod watching;
mod why;

use std::env;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use viptrace_tests::environment::{Environment, Need, Placement};
use viptrace_tests::lab::{Action, Family, Lab};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;

struct Test {
    name: String,
    placement: Placement,
    body: Box<dyn FnOnce() -> Result<()> + Send>,
}

impl Test {
    fn new(name: impl Into<String>, body: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self { name: name.into(), placement: Placement::ANYWHERE, body: Box::new(body) }
    }

    fn needs(mut self, needs: &'static [Need]) -> Self {
        self.placement.needs = needs;
        self
    }

    fn also(mut self, environments: &'static [Environment]) -> Self {
        self.placement.also = environments;
        self
    }

    fn into_trial(self, asked_for: bool) -> Trial {
        let Self { name, placement, body } = self;
        let here = Environment::current();
        if let Some(need) = placement.unmet(here) {
            let reason = format!("needs {need:?}");
            let kind = reason.clone();
            return Trial::test(name, || Err(reason.into()))
                .with_kind(kind)
                .with_ignored_flag(true);
        }
        let trial = Trial::test(name, || body().map_err(|error| format!("{error:#}").into()));
        if asked_for || placement.is_scheduled(here) {
            trial
        } else {
            trial.with_kind("runs elsewhere").with_ignored_flag(true)
        }
    }
}

/// The test that a function is, named after its module and itself. Arguments join the name.
macro_rules! case {
    ($function:ident $(, $argument:expr)*) => {{
        let module = module_path!().trim_start_matches("e2e::");
        let parts = [stringify!($function).to_owned() $(, format!("{:?}", $argument))*];
        let name = format!("{module}::{}", parts.join("_").to_lowercase());
        $crate::Test::new(name, || $function($($argument),*))
    }};
}
pub(crate) use case;

/// An IPv4 lab with iptables-nft.
fn lab(layout: Action) -> Result<Lab> {
    Lab::build(Family::V4, Proxy::IptablesNft, layout)
}

/// The whole JSON trace of `traffic`.
fn trace(lab: &Lab, arguments: &str, traffic: impl FnOnce(&Lab) -> Result<()>) -> Result<Trace> {
    let tracer = Tracer::start(lab, arguments)?;
    traffic(lab)?;
    tracer.stop()
}

fn fetch(lab: &Lab) -> Result<()> {
    lab.client().fetch("{shop}:443")
}

fn all_tests() -> Vec<Test> {
    let modules = [
        scenarios::tests(),
        incidents::tests(),
        false_alarms::tests(),
        following::tests(),
        ends::tests(),
        requests::tests(),
        neighbours::tests(),
        unsent::tests(),
        switch::tests(),
        tunnels::tests(),
        programs::tests(),
        packets::tests(),
        attribution::tests(),
        removals::tests(),
        remedies::tests(),
        filters::tests(),
        expressions::tests(),
        depth::tests(),
        hardship::tests(),
        output::tests(),
        stream::tests(),
        top::tests(),
        watch::tests(),
        watching::tests(),
        capture::tests(),
        sharing::tests(),
        snapshots::tests(),
        simulation::tests(),
        kubernetes::tests(),
        check::tests(),
        cluster_check::tests(),
        why::tests(),
        culprits::tests(),
        load::tests(),
        // Last, because lockdown cannot be undone.
        errors::tests(),
    ];
    modules.into_iter().flatten().collect()
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    let tests = match env::var_os("VIPTRACE_RECORD") {
        Some(folder) => record::missing_from(Path::new(&folder)),
        None => all_tests(),
    };
    let (alone, together): (Vec<_>, Vec<_>) =
        tests.into_iter().partition(|test| test.placement.needs.contains(&Need::WholeMachine));

    // Tests mostly wait, but in a guest loading the probes keeps a processor busy.
    let threads = if Environment::current() == Environment::Host { 6 } else { 3 };
    let mut failed = false;
    for (tests, threads) in [(together, arguments.test_threads.unwrap_or(threads)), (alone, 1)] {
        arguments.test_threads = Some(threads);
        let trials = tests.into_iter().map(|test| test.into_trial(arguments.filter.is_some()));
        failed |= libtest_mimic::run(&arguments, trials.collect()).has_failed();
    }
    if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
