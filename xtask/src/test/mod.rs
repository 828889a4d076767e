//! Runs the tests stage by stage: unit, as root, on this machine's kernel, and in guests.

mod tally;

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Subcommand, ValueEnum};

use self::tally::Tally;
use crate::artifacts::{Artifacts, cargo_for_tests};
use crate::guest::{self, Guest, Series};
use crate::process::{cargo, root_env};
use crate::{cluster, dataplane, setup};

/// The folders of the packages whose ignored tests need root.
const WITH_ROOT_TESTS: [&str; 3] = ["collect", "kube", "kubectl-viptrace"];

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Options {
    #[command(subcommand)]
    stage: Option<Stage>,
    /// Run only the tests whose name holds this
    filter: Option<String>,
}

#[derive(Subcommand)]
enum Stage {
    /// The packages' own tests and the recorded scenarios. They need no root, and install nothing
    Unit { filter: Option<String> },
    /// The packages' tests that need root
    Root { filter: Option<String> },
    /// The end-to-end tests on this machine's kernel
    Host { filter: Option<String> },
    /// The end-to-end tests in a QEMU guest
    Guest { series: Series, filter: Option<String> },
    /// The packaged plugin against real kubelets in guests; slow, and run only when asked for
    Cluster,
}

pub(crate) fn run(Options { stage, filter }: Options) -> Result<ExitCode> {
    if !matches!(stage, Some(Stage::Unit { .. })) {
        setup::lab_tools()?;
        setup::readers()?;
        setup::prometheus()?;
        setup::servers()?;
    }
    let built = match stage {
        Some(Stage::Unit { .. }) => Artifacts(Vec::new()),
        Some(Stage::Cluster) => Artifacts::of(cargo_for_tests("build").arg("--test=kubelet"))?,
        _ => Artifacts::build(matches!(stage, None | Some(Stage::Root { .. })))?,
    };
    let mut run = Run { built, tally: Tally::default() };
    match stage {
        Some(Stage::Unit { filter }) => run.unit(filter.as_deref())?,
        Some(Stage::Root { filter }) => run.root(filter.as_deref())?,
        Some(Stage::Host { filter }) => run.host(filter.as_deref())?,
        Some(Stage::Guest { series, filter }) => run.guest(series, filter.as_deref())?,
        Some(Stage::Cluster) => run.cluster()?,
        None => run.everything(filter.as_deref())?,
    }
    run.report()
}

struct Run {
    built: Artifacts,
    tally: Tally,
}

impl Run {
    fn everything(&mut self, filter: Option<&str>) -> Result<()> {
        self.unit(filter)?;
        self.root(filter)?;
        self.host(filter)?;
        for &series in Series::value_variants() {
            self.guest(series, filter)?;
        }
        let skipped = self.tally.never_ran().into_iter().map(|name| format!("ran nowhere: {name}"));
        self.tally.failures.extend(skipped);
        Ok(())
    }

    fn unit(&mut self, filter: Option<&str>) -> Result<()> {
        self.stage("unit", cargo_for_tests("test").args(["--no-fail-fast", "--"]).args(filter))?;
        self.stage("xtask", cargo().args(["test", "--package=xtask", "--"]).args(filter))
    }

    fn root(&mut self, filter: Option<&str>) -> Result<()> {
        let kubernetes = setup::kubernetes::ensure()?;
        let needs_root = self.built.0.iter().filter(|each| {
            each.is_test && WITH_ROOT_TESTS.iter().any(|name| each.package.ends_with(name))
        });
        let commands: Vec<_> = needs_root
            .map(|tests| {
                let mut command = root_env();
                command.arg(format!("CARGO_MANIFEST_DIR={}", tests.package.display()));
                command.arg(format!("VIPTRACE_K8S={}", kubernetes.display()));
                command.arg(&tests.executable).arg("--ignored").args(filter);
                command.current_dir(&tests.package);
                command
            })
            .collect();
        commands.into_iter().try_for_each(|mut command| self.stage("root", &mut command))
    }

    fn host(&mut self, filter: Option<&str>) -> Result<()> {
        self.stage("host", root_env().args(self.end_to_end(filter)?))
    }

    fn guest(&mut self, series: Series, filter: Option<&str>) -> Result<()> {
        let mut guest = Guest::prepare(series, &guest::as_node(self.end_to_end(filter)?))?;
        let (name, failures) = (format!("guest {}", series.name()), self.tally.failures.len());
        self.stage(&name, &mut guest.qemu)?;
        self.note_unexplained(&name, failures, guest.outcome());
        Ok(())
    }

    fn cluster(&mut self) -> Result<()> {
        let (mut command, _guest) = cluster::prepare(&self.built.find("kubelet", true)?)?;
        self.stage("cluster", &mut command)
    }

    /// The end-to-end tests' command, as arguments for `env`.
    fn end_to_end(&self, filter: Option<&str>) -> Result<Vec<String>> {
        let binary = format!("VIPTRACE_BIN={}", self.built.viptrace()?.display());
        let tests = self.built.find("e2e", true)?.display().to_string();
        let kubernetes = format!("VIPTRACE_K8S={}", setup::kubernetes::ensure()?.display());
        let firewalls = format!("VIPTRACE_FIREWALLS={}", setup::firewalls::ensure()?.display());
        Ok([binary, kubernetes, firewalls, dataplane::compile()?, tests]
            .into_iter()
            .chain(filter.map(String::from))
            .collect())
    }

    /// Runs one test program, showing and counting its results as they come.
    fn stage(&mut self, name: &str, command: &mut Command) -> Result<()> {
        println!("== {name}");
        let (start, failures) = (Instant::now(), self.tally.failures.len());
        let child = command.stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot start the {name} tests"))?;
        for line in BufReader::new(child.stdout.take().context("no pipe")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            self.tally.read(name, &line);
            if !line.starts_with("test [runs elsewhere") {
                println!("{line}");
            }
        }
        let status = child.wait()?;
        let outcome = if status.success() { Ok(()) } else { Err(anyhow!("{status}")) };
        self.note_unexplained(name, failures, outcome);
        println!("== {name} took {} s", start.elapsed().as_secs());
        Ok(())
    }

    /// A stage that failed without a failing test, by a crash say, counts as a failure itself.
    fn note_unexplained(&mut self, stage: &str, earlier_failures: usize, outcome: Result<()>) {
        if let (Err(error), true) = (outcome, self.tally.failures.len() == earlier_failures) {
            self.tally.failures.push(format!("{stage}: {error}"));
        }
    }

    fn report(&self) -> Result<ExitCode> {
        let Tally { passed, failures, reasons, .. } = &self.tally;
        // A log may be kept only from its end.
        for line in reasons {
            println!("{line}");
        }
        for failure in failures {
            println!("FAILED {failure}");
        }
        ensure!(passed + failures.len() > 0, "no test ran: none that matches can run there");
        println!("{passed} passed, {} failed", failures.len());
        Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
