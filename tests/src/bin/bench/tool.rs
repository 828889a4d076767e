//! The tracers that are compared, and running one on a lab's node with its output in a scratch folder.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{self, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use viptrace_tests::lab::Lab;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::usage::Process;

/// A peer takes most of a minute to attach in an emulated guest.
const START_DEADLINE: Duration = Duration::from_secs(300);

const ESCAPE: u8 = 0x1b;

/// Each with its greeting, and the options that go before its filter.
const PEERS: [(&str, &str, &str); 3] = [
    ("tcpdump", "listening on", "-i any -Z root -w capture"),
    ("pwru", "Listening for events", ""),
    ("retis", "probe(s) loaded", "collect -f"),
];

/// A binary of viptrace.
#[derive(Clone)]
pub(crate) enum Build {
    UnderTest,
    Other(PathBuf),
}

impl Build {
    pub(crate) fn binary(&self) -> Result<PathBuf> {
        match self {
            Self::UnderTest => Tracer::binary(),
            Self::Other(file) => Ok(path::absolute(file)?),
        }
    }

    pub(crate) fn row(&self, name: &str) -> String {
        match self {
            Self::UnderTest => name.to_owned(),
            Self::Other(file) => format!("{name}, with {}", file.display()),
        }
    }
}

#[derive(Clone)]
enum Program {
    Viptrace(Build),
    Peer(&'static str),
}

#[derive(Clone)]
pub(crate) struct Tool {
    pub name: String,
    program: Program,
    arguments: Vec<String>,
    /// What it says on standard error, or shows on its terminal, once it is tracing.
    greeting: &'static str,
    needs_terminal: bool,
    /// How long it takes to settle into a load.
    pub warm_up: Duration,
}

fn installed_peers() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    let path = env::var_os("PATH").unwrap_or_default();
    PEERS
        .into_iter()
        .filter(move |peer| env::split_paths(&path).any(|it| it.join(peer.0).is_file()))
}

impl Tool {
    pub(crate) fn viptrace(name: &str, arguments: &str) -> Self {
        let (name, arguments) = (name.to_owned(), vec![arguments.to_owned()]);
        let program = Program::Viptrace(Build::UnderTest);
        Self {
            name,
            program,
            arguments,
            greeting: "Tracing",
            needs_terminal: false,
            warm_up: Duration::ZERO,
        }
    }

    /// No traffic goes to this address.
    pub(crate) fn idle() -> Self {
        Self::viptrace("viptrace, nothing matches", "{resolver}")
    }

    pub(crate) fn busy() -> Self {
        Self::viptrace("viptrace -w, everything matches", "{shop} -w capture")
    }

    pub(crate) fn watch() -> Self {
        let warm_up = Duration::from_millis(400);
        Self {
            greeting: "Watching",
            warm_up,
            ..Self::viptrace("viptrace watch", "watch --dir findings")
        }
    }

    fn top() -> Self {
        let top = Self::viptrace("viptrace top, no target", "top");
        Self { greeting: "quit", needs_terminal: true, warm_up: Self::watch().warm_up, ..top }
    }

    /// The same tool under another name, with further arguments.
    pub(crate) fn with(mut self, name: &str, arguments: &str) -> Self {
        self.arguments.push(arguments.to_owned());
        Self { name: name.to_owned(), ..self }
    }

    pub(crate) fn all() -> Vec<Self> {
        let without_rules =
            Self::viptrace("viptrace --no-rules, nothing matches", "{resolver} --no-rules");
        let mut all = vec![Self::idle(), without_rules, Self::busy(), Self::watch(), Self::top()];
        for (program, greeting, options) in installed_peers() {
            for (what, filter) in [("nothing", "host {resolver}"), ("everything", "host {client}")]
            {
                let arguments =
                    options.split_whitespace().chain([filter]).map(String::from).collect();
                let name = format!("{program}, {what} matches");
                all.push(Self {
                    name,
                    program: Program::Peer(program),
                    arguments,
                    greeting,
                    needs_terminal: false,
                    warm_up: Duration::ZERO,
                });
            }
        }
        all
    }

    /// viptrace once for each build, and a peer as it is.
    pub(crate) fn in_each(&self, builds: impl Iterator<Item = Build>) -> Vec<Self> {
        let of = |build: Build| Self {
            name: build.row(&self.name),
            program: Program::Viptrace(build),
            ..self.clone()
        };
        match self.program {
            Program::Viptrace(_) => builds.map(of).collect(),
            Program::Peer(_) => vec![self.clone()],
        }
    }

    pub(crate) fn binary(&self) -> Result<PathBuf> {
        match &self.program {
            Program::Viptrace(build) => build.binary(),
            Program::Peer(program) => Ok(program.into()),
        }
    }

    pub(crate) fn versions() -> Result<Vec<String>> {
        let programs = installed_peers().map(|(program, ..)| program.into());
        let version = |program: PathBuf| {
            let output = Command::new(&program).arg("--version").output();
            let output = output.with_context(|| format!("cannot start {}", program.display()))?;
            let text = String::from_utf8([output.stdout, output.stderr].concat())?;
            Ok(text.lines().next().unwrap_or_default().to_owned())
        };
        [Tracer::binary()?].into_iter().chain(programs).map(version).collect()
    }

    /// Returns once it is tracing.
    pub(crate) fn start(&self, lab: &Lab) -> Result<Running> {
        let mut command = match &self.program {
            Program::Viptrace(build) => {
                Tracer::command_for(build.binary()?, lab.family, &self.arguments.join(" "))
            }
            Program::Peer(program) => {
                let mut command = Command::new(program);
                command.args(self.arguments.iter().map(|word| lab.family.expand(word)));
                command
            }
        };
        let folder = TempDir::with_prefix("viptrace-bench-")?;
        command.current_dir(&folder).stdin(Stdio::null()).stderr(Stdio::piped());
        command.env("RUST_LOG", "tracer_collect::snapshot=debug");
        command.stdout(File::create(folder.path().join("output"))?);
        let terminal = self.needs_terminal.then(|| give_terminal(&mut command)).transpose()?;
        let (start, mut child) = lab.node().enter(|| Ok((Instant::now(), command.spawn()?)))?;
        // A screen has escape sequences in place of line ends.
        let (output, separator): (Box<dyn Read + Send>, _) = match terminal {
            Some(terminal) => (Box::new(terminal), ESCAPE),
            None => (Box::new(child.stderr.take().context("no pipe")?), b'\n'),
        };
        let lines = BufReader::new(output).split(separator).map_while(Result::ok);
        let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
        let (sender, said) = mpsc::channel();
        let mut running = Running {
            child,
            folder,
            said,
            has_terminal: self.needs_terminal,
            is_peer: matches!(self.program, Program::Peer(_)),
            ready_after: Duration::ZERO,
        };
        // It reads to the end, so that the tool never finds its standard error closed.
        thread::spawn(move || lines.for_each(|line| drop(sender.send(line))));
        let mut before = String::new();
        while let Ok(line) = running.said.recv_timeout(START_DEADLINE) {
            if line.contains(self.greeting) {
                running.ready_after = start.elapsed();
                return Ok(running);
            }
            before += &format!("\n{line}");
        }
        bail!("{} never said `{}`:{before}", self.name, self.greeting)
    }
}

/// Returns the terminal's master side.
fn give_terminal(command: &mut Command) -> Result<File> {
    let terminal = openpty(&Winsize { ws_row: 40, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
    command.env("TERM", "xterm").env_remove("RUST_LOG");
    command.stdin(terminal.slave.try_clone()?).stderr(terminal.slave.try_clone()?);
    command.stdout(terminal.slave);
    Ok(terminal.master.into())
}

/// Dropping it kills it.
pub(crate) struct Running {
    child: Child,
    folder: TempDir,
    said: mpsc::Receiver<String>,
    has_terminal: bool,
    is_peer: bool,
    pub ready_after: Duration,
}

impl Running {
    pub(crate) fn process(&self) -> Process {
        Process(Pid::from_raw(self.child.id().cast_signed()))
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn has_written(&self) -> Result<bool> {
        Ok(fs::metadata(self.file("output"))?.len() > 0)
    }

    /// Interrupts it, and returns how long it took to exit.
    pub(crate) fn stop(&mut self) -> Result<Duration> {
        ensure!(self.child.try_wait()?.is_none(), "the tool ended during the measurement");
        let start = Instant::now();
        kill(self.process().0, Signal::SIGINT)?;
        let status = self.child.wait()?;
        let last_words = || self.said.iter().last().unwrap_or_default();
        ensure!(status.success(), "the tool ended with {status}: {}", last_words());
        Ok(start.elapsed())
    }

    /// What a tool that has been stopped has written to standard error since its greeting.
    pub(crate) fn log(&self) -> Vec<String> {
        self.said.iter().collect()
    }

    /// What a tool that has been stopped says it has lost. `top` leaves no count, and of the peers only tcpdump does.
    pub(crate) fn lost(&self) -> Result<f64> {
        if self.has_terminal {
            return Ok(f64::NAN);
        }
        if !self.is_peer {
            return Ok(self.totals()?.lost);
        }
        let count = |line: String| line.strip_suffix(" packets dropped by kernel")?.parse().ok();
        Ok(self.said.iter().find_map(count).unwrap_or(f64::NAN))
    }

    /// The counts in the summary of a viptrace that has been stopped.
    pub(crate) fn totals(&self) -> Result<Totals> {
        let (mut file, mut end) = (File::open(self.file("output"))?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(64 << 10)))?;
        file.read_to_end(&mut end)?;
        let totals = String::from_utf8_lossy(&end).lines().rev().find_map(|line| {
            // A watch first says what it has counted.
            let line = line.rsplit("followed ").next()?;
            let words: Vec<_> = line.split([' ', ',']).filter(|word| !word.is_empty()).collect();
            let [packets, _, "in", flows, _, lost, _, "lost", ..] = words[..] else { return None };
            let [packets, flows, lost] = [packets, flows, lost].map(|count| count.parse().ok());
            Some(Totals { packets: packets?, flows: flows?, lost: lost? })
        });
        totals.context("viptrace printed no summary")
    }
}

pub(crate) struct Totals {
    pub packets: f64,
    pub flows: f64,
    /// Events, of which a packet has several.
    pub lost: f64,
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both do nothing to a child that was already waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
