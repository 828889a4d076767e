//! Captures: a place for them, their replay, and Wireshark's tools.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::lab::{DEADLINE, Family, Lab, Role};
use crate::trace::{Line, Trace};
use crate::tracer::Tracer;

/// A directory that commands run in, so that they name their files without a path.
pub struct Folder {
    directory: TempDir,
    family: Family,
}

impl Folder {
    pub fn new(lab: &Lab) -> Result<Self> {
        Ok(Self { directory: TempDir::new()?, family: lab.family })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The argument that writes a capture here.
    pub fn write(&self, name: &str) -> String {
        format!("-w {}", self.path(name).display())
    }

    /// Traces one of the nodes as `name`, into `name.pcapng`.
    pub fn record(&self, lab: &Lab, role: Role, name: &str, arguments: &str) -> Result<Tracer> {
        let mut command = Tracer::command(lab, &format!("{arguments} -w {name}.pcapng -o json"))?;
        command.current_dir(&self.directory).env("NODE_NAME", name);
        Tracer::spawn_on(lab, role, command)?.ready()
    }

    /// Has `check` write a node's whole snapshot, as `name`, into `name.pcapng`.
    pub fn snapshot(&self, lab: &Lab, role: Role, name: &str) -> Result<()> {
        let mut command =
            Tracer::subcommand(lab.family, &format!("check --force -w {name}.pcapng"))?;
        command.current_dir(&self.directory).env("NODE_NAME", name);
        Tracer::spawn_on(lab, role, command)?.finish()?.has_exit_code(0)
    }

    /// Runs tcpdump on the node while `traffic` flows. `arguments` choose interfaces that the client's packets cross.
    pub fn tcpdump(
        &self,
        lab: &Lab,
        name: &str,
        arguments: &str,
        traffic: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        const LAST: &[u8] = b"the last packet";
        let mut command = Command::new("timeout");
        command.args([
            "600",
            "tcpdump",
            "-nU",
            "--immediate-mode",
            "-B16384",
            "-s2000",
            "-Zroot",
            "-w",
            name,
        ]);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.directory)
            .stderr(Stdio::piped());
        let mut tcpdump = Tracer::spawn(lab, command)?;
        let listens = tcpdump.read_until(DEADLINE, |said| said.screen().contains("listening on"));
        tcpdump.so_far().check(listens, "tcpdump did not start")?;
        let sent = traffic().and_then(|()| lab.client().datagrams("{api}:7007"));
        if let Ok(socket) = &sent {
            socket.send(LAST)?;
            let has_last = || {
                fs::read(self.path(name))
                    .is_ok_and(|it| it.windows(LAST.len()).any(|it| it == LAST))
            };
            let start = Instant::now();
            while !has_last() && start.elapsed() < DEADLINE {
                thread::sleep(Duration::from_millis(50));
            }
        }
        tcpdump.signal(Signal::SIGTERM)?;
        sent.map(drop)
    }

    /// `viptrace read` with JSON output, whatever its exit status.
    pub fn read(&self, arguments: &str) -> Result<Trace> {
        let mut command = Command::new(Tracer::binary()?);
        command.args(["read", "-o", "json"]).args(self.family.expand(arguments).split_whitespace());
        command.current_dir(&self.directory).stdout(Stdio::piped()).stderr(Stdio::piped());
        Tracer::adopt(command.spawn()?, self.family).finish()
    }

    /// Checks that a replay's results are those of the live trace, byte for byte.
    pub fn replays_as(&self, arguments: &str, live: &Trace) -> Result<()> {
        fn results(trace: &Trace) -> Vec<&str> {
            let lines = trace.lines.iter();
            lines
                .filter_map(
                    |line| if let Line::Result(text, _) = line { Some(&**text) } else { None },
                )
                .collect()
        }
        let replay = self.read(arguments)?;
        replay.has_exit_code(0)?;
        replay.check(
            results(&replay) == results(live),
            format_args!("live, `{arguments}` was\n{live}\nand not"),
        )
    }

    /// Runs a command whose words hold no spaces, and returns its output.
    pub fn run(&self, command: &str) -> Result<String> {
        let mut words = command.split_whitespace();
        let program = words.next().context("an empty command")?;
        let output = Command::new(program).args(words).current_dir(&self.directory).output();
        let output = output.with_context(|| format!("cannot start {program}"))?;
        ensure!(
            output.status.success(),
            "`{command}`: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Checks that tshark gives each frame an interface and a comment, and finds none malformed.
    /// Returns a line for each.
    pub fn dissect(&self, name: &str) -> Result<String> {
        let fields = "-e frame.interface_name -e frame.comment -e frame.protocols";
        let frames = self.run(&format!("tshark -n -r {name} -T fields {fields}"))?;
        for frame in frames.lines() {
            let is_whole = frame.split('\t').filter(|field| !field.is_empty()).count() == 3;
            ensure!(is_whole && !frame.contains("malformed"), "tshark shows {frame}");
        }
        Ok(frames)
    }
}
