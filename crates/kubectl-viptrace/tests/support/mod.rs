//! Runs the plugin against a control plane.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use tempfile::TempDir;
use viptrace_cluster_lab::{ControlPlane, Daemon, User};

/// A run that has started. Its standard error is the daemon's log.
pub(crate) struct Run {
    pub daemon: Daemon,
    directory: TempDir,
}

/// A run that has ended.
#[derive(Debug)]
pub(crate) struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// `kubectl viptrace ARGUMENTS`, with the plugin found in `programs` as kubectl finds it.
    pub(crate) fn start(
        api: &ControlPlane,
        user: User,
        programs: &Path,
        arguments: &str,
    ) -> Result<Self> {
        Self::in_shell(r#"exec "$@" >stdout"#, api, user, programs, arguments)
    }

    /// The same, as `"$@"` in a shell's `script`.
    pub(crate) fn in_shell(
        script: &str,
        api: &ControlPlane,
        user: User,
        programs: &Path,
        arguments: &str,
    ) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let kubectl = Path::new(&std::env::var("VIPTRACE_K8S")?).join("bin/kubectl");
        let mut command: Command = api.netns().command("sh");
        command.args(["-c", &format!("PATH=$1; shift; {script}"), "sh"]).arg(programs);
        command.arg(kubectl).arg("viptrace").args(arguments.split_whitespace());
        command.current_dir(&directory).env("KUBECONFIG", api.kubeconfig(user, "shop")?);
        Ok(Self {
            daemon: Daemon::start(&mut command, directory.path().join("stderr"))?,
            directory,
        })
    }

    pub(crate) fn stdout(&self) -> String {
        fs::read_to_string(self.directory.path().join("stdout")).unwrap_or_default()
    }

    pub(crate) fn wait_for_notice(&mut self, text: &str) -> Result<()> {
        self.daemon.wait_until(text, |daemon| daemon.log().contains(text))
    }

    pub(crate) fn end(mut self) -> Result<Ended> {
        let status = self.daemon.wait()?.code();
        Ok(Ended { status, stdout: self.stdout(), stderr: self.daemon.log() })
    }
}

impl Ended {
    /// Fails unless it ended with `status`, said all of `notices`, and left no pod.
    pub(crate) fn check(self, api: &ControlPlane, status: i32, notices: &[&str]) -> Result<Self> {
        let said = notices.iter().all(|text| self.stderr.contains(text));
        ensure!(self.status == Some(status) && said, "wanted {status} and {notices:?}: {self:#?}");
        let left = tracing_pods(api, ".metadata.name")?;
        ensure!(left.is_empty(), "left {left:?}: {self:#?}");
        Ok(self)
    }
}

/// One field of each of the plugin's pods.
pub(crate) fn tracing_pods(api: &ControlPlane, field: &str) -> Result<Vec<String>> {
    let output = format!("--output=jsonpath={{.items[*]{field}}}");
    let selector = "--selector=app.kubernetes.io/name=viptrace";
    let fields = api.kubectl(&["get", "pods", "--all-namespaces", selector, &output])?;
    Ok(fields.split_whitespace().map(str::to_owned).collect())
}
