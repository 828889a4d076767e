//! Finding, running and stopping programs.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

/// Long enough for a guest under software emulation.
const PATIENCE: Duration = Duration::from_secs(600);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// A file or directory under the conda-forge prefix.
pub(crate) fn installed(relative: &str) -> Result<PathBuf> {
    let prefix = std::env::var_os("VIPTRACE_K8S").context(
        "VIPTRACE_K8S is not set: run `cargo xtask test`, or point it at a conda-forge prefix with \
         kubernetes-server, kubernetes-node, kubernetes-client, etcd, coredns and cni-plugins",
    )?;
    let path = Path::new(&prefix).join(relative);
    ensure!(path.exists(), "{} is missing: check VIPTRACE_K8S", path.display());
    Ok(path)
}

/// Runs `command` with `input`, and returns its output if it succeeds.
pub(crate) fn run(command: &mut Command, input: &str) -> Result<String> {
    let mut stdin = tempfile::tempfile()?;
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    let output =
        command.stdin(stdin).output().with_context(|| format!("cannot run {command:?}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {stderr}{stdout}");
    Ok(stdout)
}

/// Polls until `probe` has an answer. An error from it ends the wait.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(answer) = probe()? {
            return Ok(answer);
        }
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        // In a guest, asking takes the processor from the server that is being waited for.
        std::thread::sleep((2 * asked.elapsed()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

/// A server that is killed when dropped.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        let file = File::create(&log)?;
        // They are all written in Go, and spend much of their time on garbage and on idle threads.
        command.envs([("GOGC", "off"), ("GOMEMLIMIT", "500MiB"), ("GOMAXPROCS", "1")]);
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot start {command:?}"))?, log })
    }

    /// Waits until it ends by itself.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for("the program to end", || Ok(self.child.try_wait()?)).with_context(|| self.log())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Waits until `ready`, and fails with the end of the log if the server exits first.
    pub fn wait_until(&mut self, what: &str, mut ready: impl FnMut(&Self) -> bool) -> Result<()> {
        let waited = wait_for(what, || match self.child.try_wait()? {
            Some(status) => bail!("{what} ended with {status}"),
            None => Ok(ready(self).then_some(())),
        });
        waited.with_context(|| {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            lines[lines.len().saturating_sub(20)..].join("\n")
        })
    }

    /// Asks it to end, and waits.
    pub(crate) fn terminate(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) && self.signal(libc::SIGTERM).is_ok() {
            let _ = self.child.wait();
        }
    }

    pub fn signal(&self, signal: libc::c_int) -> Result<()> {
        let pid = libc::pid_t::try_from(self.child.id())?;
        // SAFETY: `kill` takes no pointers. A running daemon is not reaped, so the id is still its.
        ensure!(unsafe { libc::kill(pid, signal) } == 0, std::io::Error::last_os_error());
        Ok(())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
