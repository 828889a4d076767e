//! Runs a kubeconfig's credential plugin: once for the whole program, and again when its token expires.
//!
//! kube would run it three times for each client, and a plugin may take seconds or ask for a password.

use std::{
    io::{self, IsTerminal},
    process::{Command, Stdio},
    sync::Mutex,
};

use jiff::{SignedDuration, Timestamp};
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

use crate::util::lock;

/// A token is renewed this long before it expires.
const MARGIN: SignedDuration = SignedDuration::from_secs(10);

/// The latest credential, with the plugin that gave it. The lock is held while a plugin runs.
static LATEST: Mutex<Option<(serde_json::Value, Credential)>> = Mutex::new(None);

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Credential {
    pub token: Option<String>,
    /// Both are PEM.
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

#[derive(Deserialize)]
struct ExecCredential {
    status: Credential,
}

impl Credential {
    /// It blocks while the plugin runs.
    pub(super) fn of(plugin: &ExecConfig) -> Result<Self, String> {
        let (mut latest, identity) = (lock(&LATEST), json!(plugin));
        if let Some((known, credential)) = &*latest
            && *known == identity
            && credential
                .expiration_timestamp
                .is_none_or(|end| Timestamp::now().duration_until(end) > MARGIN)
        {
            return Ok(credential.clone());
        }
        let credential = run(plugin)?;
        *latest = Some((identity, credential.clone()));
        Ok(credential)
    }
}

fn run(plugin: &ExecConfig) -> Result<Credential, String> {
    let program = plugin.command.as_deref().ok_or("its credential plugin has no command")?;
    let is_interactive =
        io::stdin().is_terminal() && plugin.interactive_mode != Some(ExecInteractiveMode::Never);
    let mut request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": is_interactive}});
    if plugin.provide_cluster_info {
        request["spec"]["cluster"] = json!(plugin.cluster);
    }
    let variables =
        plugin.env.iter().flatten().filter_map(|it| Some((it.get("name")?, it.get("value")?)));
    let output = Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| format!("cannot run the credential plugin {program}: {error}"))?;
    if !output.status.success() {
        return Err(format!("the credential plugin {program} failed ({})", output.status));
    }
    // serde's error message could quote a secret.
    let answer = serde_json::from_slice::<ExecCredential>(&output.stdout);
    answer
        .map(|it| it.status)
        .map_err(|_| format!("the credential plugin {program} gave no ExecCredential"))
}
