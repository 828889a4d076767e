//! Kubeconfigs that kubectl takes, against the real API server.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tracer_kube::ClusterOptions;
use viptrace_cluster_lab::{ControlPlane, User};

use crate::{
    api::small_cluster,
    tracer::{Tracer, options},
};

/// A certificate that is given no extensions is of version 1.
const CERTIFICATES: &str = r#"
    issue() {
        name=$1; shift
        openssl req -new -nodes -subj /CN=someone/O=system:masters -keyout $name.key "$@" |
            openssl x509 -req -CA clients.crt -CAkey clients.key -out $name.crt $extensions
    }
    issue v1 -newkey rsa:2048
    openssl x509 -in v1.crt -text | grep -q 'Version: 1'
    echo extendedKeyUsage=clientAuth > usage; extensions='-extfile usage'
    issue p521 -newkey ec -pkeyopt ec_paramgen_curve:P-521
    openssl x509 -in apiserver.crt -out leaf.crt
"#;

/// The admin's kubeconfig, with these fields changed.
fn kubeconfig(api: &ControlPlane, cluster: &Value, user: &Value) -> Result<PathBuf> {
    let mut config: Value =
        serde_json::from_slice(&fs::read(api.kubeconfig(User::Admin, "shop")?)?)?;
    for (name, value) in cluster.as_object().into_iter().flatten() {
        config["clusters"][0]["cluster"][name] = value.clone();
    }
    config["users"][0]["user"] = user.clone();
    let path = api.directory().join("changed.kubeconfig");
    fs::write(&path, config.to_string())?;
    Ok(path)
}

fn resolve(kubeconfig: PathBuf) -> Result<Vec<String>> {
    let tracer = Tracer::without_rules(ClusterOptions {
        kubeconfig: Some(kubeconfig),
        node_only: false,
        ..options("pod/web-a")
    })?;
    tracer.resolve().with_context(|| format!("with the notices {:?}", tracer.seen().notices()))
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn what_kubectl_takes_works() -> Result<()> {
    let api = small_cluster()?;
    let directory = api.directory().display();
    api.netns().shell(&format!("set -e; cd {directory}; {CERTIFICATES}"))?;
    let _proxy = api.start_proxy()?;
    let token = json!({"token": "admin"});
    let certificate = |name| json!({"client-certificate": format!("{name}.crt"), "client-key": format!("{name}.key")});

    for (what, cluster, user) in [
        ("a certificate of version 1", json!({}), certificate("v1")),
        ("a P-521 key", json!({}), certificate("p521")),
        (
            "the server's own certificate as the authority",
            json!({"certificate-authority": "leaf.crt"}),
            token.clone(),
        ),
        (
            "a server with no scheme",
            json!({"server": "127.0.0.1:8001"}),
            json!({"token": "never sent"}),
        ),
        ("another name for the server", json!({"tls-server-name": "kubernetes"}), token.clone()),
    ] {
        let path = kubeconfig(&api, &cluster, &user)?;
        api.kubectl(&[&format!("--kubeconfig={}", path.display()), "get", "pod", "web-a"])
            .context(what)?;
        assert_eq!(resolve(path).context(what)?, ["10.244.2.2"], "{what}");
    }

    for (what, cluster) in [
        ("a stranger as the authority", json!({"certificate-authority": "p521.crt"})),
        (
            "a wrong name",
            json!({"certificate-authority": "leaf.crt", "tls-server-name": "elsewhere.invalid"}),
        ),
    ] {
        assert!(resolve(kubeconfig(&api, &cluster, &token)?).is_err(), "{what}");
    }

    let version = "client.authentication.k8s.io/v1";
    let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": token});
    let slow = format!("echo run >> {directory}/runs; sleep 12; echo '{answer}'");
    let plugin = json!({"apiVersion": version, "command": "sh", "args": ["-c", slow], "interactiveMode": "Never"});
    assert_eq!(resolve(kubeconfig(&api, &json!({}), &json!({"exec": plugin}))?)?, ["10.244.2.2"]);
    assert_eq!(fs::read_to_string(api.directory().join("runs"))?, "run\n");
    Ok(())
}
