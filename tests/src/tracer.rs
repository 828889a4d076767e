//! Runs the real viptrace, named by `VIPTRACE_BIN`, inside a lab's node.

use std::env;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::lab::{DEADLINE, Family, Lab, Role};
use crate::trace::{Line, Trace};
use crate::usage::Process;

/// Loading the probes is slow in an emulated guest that runs several tracers at once.
const START_DEADLINE: Duration = Duration::from_secs(240);

/// A running viptrace. Dropping it kills it.
pub struct Tracer {
    child: Child,
    lines: Receiver<Line>,
    trace: Trace,
}

impl Tracer {
    pub fn binary() -> Result<PathBuf> {
        let path = env::var_os("VIPTRACE_BIN");
        Ok(path.context("VIPTRACE_BIN is not set: run `cargo xtask test`")?.into())
    }

    /// A command for `program`, which ends by itself should the test be killed.
    pub fn command_for(program: PathBuf, family: Family, arguments: &str) -> Command {
        let mut command = Self::plain_command(program, family, arguments);
        if !arguments.contains("--duration") {
            command.args(["--duration", "600s"]);
        }
        command
    }

    /// A command that has an end of its own, such as `why`.
    pub fn subcommand(family: Family, arguments: &str) -> Result<Command> {
        Ok(Self::plain_command(Self::binary()?, family, arguments))
    }

    pub fn plain_command(program: PathBuf, family: Family, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(family.expand(arguments).split_whitespace());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env_remove("RUST_LOG");
        // The lab has nothing to do with a cluster that this machine knows or is in.
        command.env("KUBECONFIG", "/dev/null").env_remove("KUBERNETES_SERVICE_HOST");
        command
    }

    pub fn command(lab: &Lab, arguments: &str) -> Result<Command> {
        Ok(Self::command_for(Self::binary()?, lab.family, arguments))
    }

    /// Starts it with JSON output, and waits until every probe is attached.
    pub fn start(lab: &Lab, arguments: &str) -> Result<Self> {
        Self::spawn(lab, Self::command(lab, &format!("{arguments} -o json"))?)?.ready()
    }

    /// Waits until a JSON trace has every probe attached.
    pub fn ready(mut self) -> Result<Self> {
        let ready = self.saw_within(START_DEADLINE, &json!({"type": "ready"}));
        self.trace.check(ready, "viptrace never became ready")?;
        Ok(self)
    }

    /// Starts it with text output, and waits for its greeting.
    pub fn start_text(lab: &Lab, arguments: &str) -> Result<Self> {
        let mut tracer = Self::spawn(lab, Self::command(lab, arguments)?)?;
        let ready = tracer.read_until(START_DEADLINE, |trace| trace.screen().contains("Tracing"));
        tracer.trace.check(ready, "viptrace never said that it is tracing")?;
        Ok(tracer)
    }

    pub fn spawn(lab: &Lab, command: Command) -> Result<Self> {
        Self::spawn_on(lab, Role::Node, command)
    }

    pub fn spawn_on(lab: &Lab, role: Role, mut command: Command) -> Result<Self> {
        let child = lab.host(role).enter(|| command.spawn().context("cannot start viptrace"))?;
        Ok(Self::adopt(child, lab.family))
    }

    /// Takes over a child, and reads whichever of its pipes it still has.
    pub fn adopt(mut child: Child, family: Family) -> Self {
        let (sender, lines) = mpsc::channel();
        forward(child.stdout.take(), Line::result, sender.clone());
        forward(child.stderr.take(), Line::Status, sender);
        Self { child, lines, trace: Trace::new(family) }
    }

    /// Waits for a record that holds all that `pattern` does.
    pub fn wait_for(&mut self, pattern: &Value) -> Result<()> {
        let seen = self.saw_within(DEADLINE, pattern);
        self.trace.check(seen, format_args!("no record like {pattern} came"))
    }

    /// Nothing announces that a new interface, rule or target is in force, so this calls until it shows.
    pub fn call_until_seen(
        &mut self,
        pattern: &Value,
        mut call: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (start, mut seen) = (Instant::now(), false);
        while !seen && start.elapsed() < DEADLINE {
            call()?;
            seen = self.saw_within(Duration::from_millis(300), pattern);
        }
        self.trace.check(seen, format_args!("no call gave a record like {pattern}"))
    }

    pub fn saw_within(&mut self, limit: Duration, pattern: &Value) -> bool {
        self.read_until(limit, |trace| !trace.matching(pattern).is_empty())
    }

    /// Reads until `done`, the time limit or the end of the output. Returns whether it is done.
    pub fn read_until(&mut self, limit: Duration, done: impl Fn(&Trace) -> bool) -> bool {
        let end = Instant::now() + limit;
        loop {
            self.trace.lines.extend(self.lines.try_iter());
            if done(&self.trace) {
                return true;
            }
            match self.lines.recv_timeout(end.saturating_duration_since(Instant::now())) {
                Ok(line) => self.trace.lines.push(line),
                Err(_) => return false,
            }
        }
    }

    /// Interrupts a JSON trace, which must then end in good order.
    pub fn stop(self) -> Result<Trace> {
        let trace = self.signal(Signal::SIGINT)?;
        trace.check_complete()?;
        Ok(trace)
    }

    pub fn signal(self, signal: Signal) -> Result<Trace> {
        self.send(signal)?;
        self.finish()
    }

    pub fn send(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.process().0, signal)?)
    }

    pub fn process(&self) -> Process {
        Process(Pid::from_raw(self.child.id().cast_signed()))
    }

    /// What it has written so far.
    pub fn so_far(&self) -> &Trace {
        &self.trace
    }

    /// Waits for it to end by itself.
    pub fn finish(mut self) -> Result<Trace> {
        let end = Instant::now() + START_DEADLINE;
        loop {
            match self.lines.recv_timeout(end.saturating_duration_since(Instant::now())) {
                Ok(line) => self.trace.lines.push(line),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => bail!("viptrace did not end\n{}", self.trace),
            }
        }
        self.trace.exit_code = self.child.wait()?.code();
        ensure!(!self.trace.screen().contains("panicked"), "viptrace panicked\n{}", self.trace);
        Ok(self.trace.clone())
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        // Both do nothing to a child that was already waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn forward(pipe: Option<impl Read + Send + 'static>, wrap: fn(String) -> Line, to: Sender<Line>) {
    let Some(pipe) = pipe else { return };
    thread::spawn(move || {
        BufReader::new(pipe).lines().map_while(Result::ok).try_for_each(|line| to.send(wrap(line)))
    });
}
