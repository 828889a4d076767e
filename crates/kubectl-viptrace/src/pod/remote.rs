//! The commands that run in a pod, each over a connection of its own.
//!
//! The records do not go through the container's own output, which the node would keep in its logs. The
//! heartbeats do not share the records' connection, which stalls whenever the user's pager does.

use std::{io::Read, pin::pin};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::read::GzDecoder;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{
    Api,
    api::{AttachParams, AttachedProcess},
};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::manifest::{CONTAINER, HEARTBEAT_TIMEOUT};
use crate::{
    access::{ask, cause},
    binary::Binary,
};

const HOLD: &str = "uname -m; while read -r _; do echo >beat; done; : >gone";
/// It counts the bytes, since older servers cannot close standard input alone.
const INSTALL: &str =
    r#"head -c "$1" | gzip -d >viptrace && chmod +x viptrace && ./viptrace --version"#;
/// Each line of standard input holds the resolved targets, and an empty one or the end stops it.
/// The kubelet's variable would send it after a token.
/// With `-w -` its own results would come back too, among its notices. Its greeting would give
/// addresses where the user gave names. Once it has ended, its id may be that of any process on the node.
const TRACE: &str = r#"echo $$ >pid; unset KUBERNETES_SERVICE_HOST; exec 3<&0
take() { read -r line && [ -n "$line" ] && printf '%s' "$line" >meanings.new && mv meanings.new meanings; }
take || exit 0
{ while take; do :; done; [ /proc/$$/cwd -ef . ] && kill $$; } <&3 >/dev/null 2>&1 &
export VIPTRACE_NO_GREETING=1; exec ./viptrace "$@" -w /dev/fd/4 4>&1 >/dev/null"#;
/// A snapshot is tens of times shorter once it is compressed. A pipeline's status is only that of its last command.
const RUN: &str = r#"unset KUBERNETES_SERVICE_HOST; rm -f failed
{ ./viptrace "$@" || : >failed; } | gzip; [ ! -e failed ]"#;
/// The file in which `TRACE` keeps the resolved targets.
pub(crate) const RESOLVED_TARGETS_FILE: &str = "meanings";
const BUFFER: usize = 64 << 10;

pub(crate) type Output = Box<dyn AsyncRead + Send + Unpin>;

/// A command's streams. Dropping `process` closes them.
struct ExecStreams {
    stdin: Box<dyn AsyncWrite + Send + Unpin>,
    stdout: Output,
    stderr: Output,
    process: AttachedProcess,
}

async fn exec(
    api: &Api<Pod>,
    pod: &str,
    script: &str,
    arguments: &[String],
) -> Result<ExecStreams> {
    let words = ["sh", "-c", script, "sh"].into_iter().chain(arguments.iter().map(String::as_str));
    let options = AttachParams::default().container(CONTAINER).stdin(true);
    let options =
        options.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER).max_stderr_buf_size(BUFFER);
    let mut process =
        ask(api.exec(pod, Vec::from_iter(words), &options)).await.map_err(|error| {
            anyhow!(
                "cannot run a command in its pod: {}; check that `kubectl exec` works there",
                cause(&error)
            )
        })?;
    let (Some(stdin), Some(stdout), Some(stderr)) =
        (process.stdin(), process.stdout(), process.stderr())
    else {
        bail!("the connection to its pod lacks a stream");
    };
    Ok(ExecStreams {
        stdin: Box::new(stdin),
        stdout: Box::new(stdout),
        stderr: Box::new(stderr),
        process,
    })
}

/// `None` if the connection ended first.
pub(crate) async fn outcome(process: &mut AttachedProcess) -> Option<Result<(), String>> {
    let Status { status, message, .. } = process.take_status()?.await?;
    Some(if status.as_deref() == Some("Success") {
        Ok(())
    } else {
        Err(message.unwrap_or_default())
    })
}

/// Keeps a pod alive until it is dropped.
pub(crate) struct PodKeepalive {
    /// As `uname -m` gives it.
    pub machine: String,
    _heartbeats: AbortOnDropHandle<()>,
}

pub(crate) async fn hold(api: &Api<Pod>, pod: &str) -> Result<PodKeepalive> {
    let mut command = exec(api, pod, HOLD, &[]).await?;
    let machine = BufReader::new(&mut command.stdout).lines().next_line().await?;
    let machine =
        machine.context("its pod does not answer; check that `kubectl exec` works there")?;
    let heartbeats = tokio::spawn(async move {
        let _connection = command.process;
        while command.stdin.write_all(b"\n").await.is_ok() {
            tokio::time::sleep(HEARTBEAT_TIMEOUT / 10).await;
        }
    });
    Ok(PodKeepalive { machine, _heartbeats: AbortOnDropHandle::new(heartbeats) })
}

pub(crate) async fn install(api: &Api<Pod>, pod: &str, binary: &Binary) -> Result<()> {
    let size = [binary.gzipped.len().to_string()];
    let ExecStreams { mut stdin, mut stdout, mut stderr, mut process } =
        exec(api, pod, INSTALL, &size).await?;
    let (mut version, mut errors) = (Vec::new(), Vec::new());
    // A write never fails: once the command has ended, it waits for ever.
    let send = async {
        let _ = stdin.write_all(&binary.gzipped).await;
        std::future::pending().await
    };
    let ended = async {
        tokio::join!(
            outcome(&mut process),
            stdout.read_to_end(&mut version),
            stderr.read_to_end(&mut errors)
        )
        .0
    };
    let ended = tokio::select! { ended = ended => ended, never = send => never };
    let ended = ended.context("the connection broke while viptrace was copied; try again")?;
    ended.map_err(|status| {
        let errors = String::from_utf8_lossy(&errors);
        anyhow!(binary.failure(errors.lines().next().unwrap_or(&status)))
    })?;
    ensure!(
        version.starts_with(b"viptrace "),
        "the program copied to it is not viptrace; check --binary"
    );
    Ok(())
}

/// Runs a command of viptrace's that ends by itself, and returns its standard output.
pub(crate) async fn run(
    api: &Api<Pod>,
    pod: &str,
    arguments: &[String],
    notify: impl Fn(&str),
) -> Result<Vec<u8>> {
    let ExecStreams { stdin: _open, mut stdout, stderr, mut process } =
        exec(api, pod, RUN, arguments).await?;
    let (mut gzipped, mut output) = (Vec::new(), Vec::new());
    let (ended, error, read) = tokio::join!(
        outcome(&mut process),
        relay(stderr, notify),
        stdout.read_to_end(&mut gzipped)
    );
    conclude(ended, error)?;
    let unpacked =
        read.and_then(|_| Read::read_to_end(&mut GzDecoder::new(&gzipped[..]), &mut output));
    unpacked.context("its output did not arrive whole; try again")?;
    Ok(output)
}

/// From a command's status, and the error that viptrace wrote.
fn conclude(ended: Option<Result<(), String>>, error: Option<String>) -> Result<()> {
    match (ended, error) {
        (Some(Ok(())), _) => Ok(()),
        (Some(Err(_)), Some(error)) => bail!("{error}"),
        (Some(Err(status)), None) => {
            bail!("its tracer was ended ({status}); `kubectl get events` may say by what")
        }
        (None, _) => bail!("the connection to its pod broke; try again"),
    }
}

/// Starts the tracer, and returns its capture stream and a future that lasts as long as it does.
///
/// It is told to end once `stop` is ready. `notify` gets the lines that it has for the user.
pub(crate) async fn trace<S: Future<Output = ()>, N: Fn(&str)>(
    api: &Api<Pod>,
    pod: &str,
    arguments: &[String],
    mut resolved_targets: watch::Receiver<String>,
    stop: S,
    notify: N,
) -> Result<(Output, impl Future<Output = Result<()>> + use<S, N>)> {
    let ExecStreams { mut stdin, stdout, stderr, mut process } =
        exec(api, pod, TRACE, arguments).await?;
    let running = async move {
        let stopping = async {
            let mut stop = pin!(stop);
            loop {
                let line = format!("{}\n", *resolved_targets.borrow_and_update());
                let _ = stdin.write_all(line.as_bytes()).await;
                tokio::select! {
                    () = &mut stop => break,
                    Ok(()) = resolved_targets.changed() => {}
                }
            }
            let _ = stdin.write_all(b"\n").await;
            std::future::pending().await
        };
        let ended = async { tokio::join!(outcome(&mut process), relay(stderr, notify)) };
        let (ended, error) = tokio::select! { ended = ended => ended, never = stopping => never };
        conclude(ended, error)
    };
    Ok((stdout, running))
}

/// Passes on the tracer's notices, and returns its error, which is the last thing that it writes.
async fn relay(stderr: Output, notify: impl Fn(&str)) -> Option<String> {
    let (mut lines, mut error) = (BufReader::new(stderr).split(b'\n'), None::<String>);
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        match (&mut error, line.strip_prefix("error: ")) {
            (Some(error), _) => error.extend(["\n", &line]),
            (None, Some(first)) => error = Some(first.to_owned()),
            (None, None) => notify(&line),
        }
    }
    error
}
