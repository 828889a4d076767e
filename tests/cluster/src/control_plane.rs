//! etcd and kube-apiserver, in one namespace. No controller or kubelet runs unless it is asked for, so
//! tests write slices and statuses themselves.

use std::fmt::Write;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::process::{Daemon, installed, run};
use crate::{Netns, objects};

const ETCD: &str = "http://127.0.0.1:2379";
const LOOPBACK: &str = "127.0.0.1";

/// Objects then need neither a service account nor a Namespace object.
const LENIENT: &str = "--disable-admission-plugins=ServiceAccount,NamespaceLifecycle,PodSecurity";
const FULL: &[&str] = &["--authorization-mode=RBAC", LENIENT];
/// No controller runs that would take a new node's not-ready taint off again.
const ADMITTING: &[&str] =
    &["--authorization-mode=RBAC", "--disable-admission-plugins=TaintNodesByCondition"];
const LEAN: &[&str] = &[
    LENIENT,
    "--authorization-mode=AlwaysAllow",
    "--watch-cache=false",
    "--enable-priority-and-fairness=false",
    "--runtime-config=api/all=false,api/v1=true,discovery.k8s.io/v1=true,networking.k8s.io/v1=true,\
     coordination.k8s.io/v1=true,apiregistration.k8s.io/v1=true,apiextensions.k8s.io/v1=true,\
     scheduling.k8s.io/v1=true,flowcontrol.apiserver.k8s.io/v1=true",
    // These would wait for the APIs that are off.
    "--disable-admission-plugins=ValidatingAdmissionPolicy,MutatingAdmissionPolicy,\
     MutatingAdmissionWebhook,ValidatingAdmissionWebhook,Priority,RuntimeClass,DefaultStorageClass,\
     PersistentVolumeClaimResize,StorageObjectInUseProtection,ResourceQuota",
];

#[derive(Clone, Copy, Debug)]
pub enum User {
    Admin,
    /// May do only what [`objects::grant`] allows.
    Limited,
    /// Has a token that the server does not know.
    Unknown,
}

impl User {
    fn token(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Limited => "limited",
            Self::Unknown => "unknown",
        }
    }
}

/// Its service networks are 10.96.0.0/16 and fd00:96::/112.
pub struct ControlPlane {
    api_server: Option<Daemon>,
    _etcd: Daemon,
    options: &'static [&'static str],
    directory: TempDir,
    netns: Netns,
    address: &'static str,
}

impl ControlPlane {
    pub fn start(netns: &Netns) -> Result<Self> {
        Self::start_with(netns, LOOPBACK, FULL)
    }

    /// With only the APIs that kube-proxy and viptrace use, and every [`User`] allowed everything.
    /// It is for emulated guests, where the rest takes minutes.
    pub fn start_lean(netns: &Netns) -> Result<Self> {
        Self::start_with(netns, LOOPBACK, LEAN)
    }

    /// With a real cluster's admission control, at [`Netns::NODE_ADDRESS`] for nodes to join.
    /// Create an [`objects::namespace`] first.
    pub fn start_with_admission(netns: &Netns) -> Result<Self> {
        Self::start_with(netns, Netns::NODE_ADDRESS, ADMITTING)
    }

    fn start_with(
        netns: &Netns,
        address: &'static str,
        options: &'static [&'static str],
    ) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let file = |name| directory.path().join(name);
        fs::write(file("tokens.csv"), "admin,admin,1,system:masters\nlimited,limited,2\n")?;
        let key = ["ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out"];
        run(Command::new("openssl").args(key).arg(file("accounts.key")), "")?;
        let authority = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=clients \
                         -keyout clients.key -out clients.crt";
        run(Command::new("openssl").args(authority.split(' ')).current_dir(&directory), "")?;

        let mut etcd = netns.command(installed("bin/etcd")?);
        etcd.current_dir(&directory).args(["--data-dir=etcd", "--unsafe-no-fsync"]);
        etcd.args(["--listen-client-urls", ETCD, "--advertise-client-urls", ETCD]);
        let mut etcd = Daemon::start(&mut etcd, file("etcd.log"))?;
        etcd.wait_until("etcd", |_| netns.shell(&format!("curl -fsm5 {ETCD}/health")).is_ok())?;
        let mut this = Self {
            api_server: None,
            _etcd: etcd,
            options,
            address,
            directory,
            netns: netns.clone(),
        };
        this.start_api_server()?;
        Ok(this)
    }

    /// Starts the server again after [`Self::kill_api_server`], with the same data.
    pub fn start_api_server(&mut self) -> Result<()> {
        let mut command = self.netns.command(installed("bin/kube-apiserver")?);
        command.current_dir(&self.directory).args([
            &format!("--etcd-servers={ETCD}"),
            &format!("--advertise-address={}", Netns::NODE_ADDRESS),
            &format!("--bind-address={}", self.address),
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            "--cert-dir=.",
            "--endpoint-reconciler-type=none",
            "--token-auth-file=tokens.csv",
            "--client-ca-file=clients.crt",
            "--service-account-issuer=https://lab.invalid",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
        ]);
        command.args(self.options);
        let mut server = Daemon::start(&mut command, self.directory.path().join("apiserver.log"))?;
        server.wait_until("kube-apiserver", |_| self.send("GET", "/readyz", None).is_ok())?;
        self.api_server = Some(server);
        Ok(())
    }

    /// Starts what it takes for a DaemonSet's pods to run on nodes, and to reach this server from there.
    pub fn run_daemon_sets(&self) -> Result<[Daemon; 2]> {
        let mut slice =
            objects::slice("default", "kubernetes", &[json!({"addresses": [self.address]})]);
        slice["ports"] = json!([{"name": "https", "port": 6443}]);
        self.create(&[slice])?;
        let controllers =
            "--controllers=daemonset-controller,root-ca-certificate-publisher-controller";
        let manager = self.start_component(
            "kube-controller-manager",
            &[controllers, "--root-ca-file=apiserver.crt"],
        )?;
        Ok([manager, self.start_component("kube-scheduler", &[])?])
    }

    /// Has the EndpointSlices of services with a selector written.
    pub fn run_slice_controller(&self) -> Result<Daemon> {
        self.start_component("kube-controller-manager", &["--controllers=endpointslice-controller"])
    }

    fn start_component(&self, program: &str, options: &[&str]) -> Result<Daemon> {
        let mut command = self.netns.command(installed(&format!("bin/{program}"))?);
        command
            .current_dir(&self.directory)
            .args(["--leader-elect=false", "--secure-port=0"])
            .args(options);
        command.arg("--kubeconfig").arg(self.kubeconfig(User::Admin, "default")?);
        Daemon::start(&mut command, self.directory.path().join(program))
    }

    pub fn kill_api_server(&mut self) {
        self.api_server = None;
    }

    /// While it is frozen, the server accepts connections and answers nothing.
    pub fn freeze_api_server(&self, frozen: bool) -> Result<()> {
        let server = self.api_server.as_ref().context("the API server is not running")?;
        server.signal(if frozen { libc::SIGSTOP } else { libc::SIGCONT })
    }

    /// It holds `apiserver.crt`, and the clients' authority in `clients.crt` and `clients.key`.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn netns(&self) -> &Netns {
        &self.netns
    }

    /// A kubeconfig that works inside [`Self::netns`], with `namespace` as its context's.
    pub fn kubeconfig(&self, user: User, namespace: &str) -> Result<PathBuf> {
        let path = self.directory.path().join(format!("{}-{namespace}.kubeconfig", user.token()));
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {
                "server": self.server(), "certificate-authority": "apiserver.crt",
            }}],
            "users": [{"name": "lab", "user": {"token": user.token()}}],
            "contexts": [{"name": "lab", "context": {
                "cluster": "lab", "user": "lab", "namespace": namespace,
            }}],
        });
        // A tracer may be reading the file from an earlier call, and must never find it half written.
        let draft = NamedTempFile::new_in(self.directory.path())?;
        fs::write(&draft, config.to_string())?;
        draft.persist(&path)?;
        Ok(path)
    }

    /// `kubectl proxy`, which serves the API to anyone on 127.0.0.1:8001.
    pub fn start_proxy(&self) -> Result<Daemon> {
        self.start_proxy_at(LOOPBACK)
    }

    pub(crate) fn start_proxy_at(&self, address: &str) -> Result<Daemon> {
        let mut command = self.netns.command(installed("bin/kubectl")?);
        command.env("KUBECONFIG", self.kubeconfig(User::Admin, "default")?).args([
            "proxy",
            "--accept-hosts=.*",
            "--address",
            address,
        ]);
        let mut proxy = Daemon::start(&mut command, self.directory.path().join("proxy.log"))?;
        proxy.wait_until("kubectl proxy", |it| it.log().contains("Starting to serve"))?;
        Ok(proxy)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let mut command = self.netns.command(installed("bin/kubectl")?);
        command.env("HOME", self.directory.path());
        run(command.env("KUBECONFIG", self.kubeconfig(User::Admin, "default")?).args(arguments), "")
    }

    /// Creates objects in order, over one connection, so thousands are practical.
    pub fn create(&self, objects: &[Value]) -> Result<()> {
        self.send_all(objects.iter().map(|it| ("POST", objects::collection(it), Some(it))))
    }

    /// Creates a pod that is running and ready.
    pub fn create_pod(
        &self,
        namespace: &str,
        name: &str,
        node: &str,
        addresses: &[IpAddr],
    ) -> Result<()> {
        let pod = objects::pod(namespace, name, node);
        self.create(std::slice::from_ref(&pod))?;
        self.patch_status(&pod, &objects::running(addresses))
    }

    /// Makes the object of the same kind and name as `object` equal to it, in the fields it has.
    pub fn update(&self, object: &Value) -> Result<()> {
        self.send("PATCH", &path_of(object), Some(object))
    }

    pub fn patch_status(&self, object: &Value, patch: &Value) -> Result<()> {
        self.patch_statuses([(object, patch)])
    }

    pub fn patch_statuses<'a>(
        &self,
        patches: impl IntoIterator<Item = (&'a Value, &'a Value)>,
    ) -> Result<()> {
        let patches = patches.into_iter();
        self.send_all(patches.map(|(it, patch)| ("PATCH", path_of(it) + "/status", Some(patch))))
    }

    pub fn delete(&self, object: &Value) -> Result<()> {
        self.send("DELETE", &format!("{}?gracePeriodSeconds=0", path_of(object)), None)
    }

    fn server(&self) -> String {
        format!("https://{}:6443", self.address)
    }

    fn send(&self, method: &'static str, path: &str, body: Option<&Value>) -> Result<()> {
        self.send_all([(method, path.to_owned(), body)])
    }

    fn send_all<'a>(
        &self,
        requests: impl IntoIterator<Item = (&'static str, String, Option<&'a Value>)>,
    ) -> Result<()> {
        let (server, mut transfers) = (self.server(), Vec::new());
        for (method, path, body) in requests {
            let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
            let mut transfer = format!(
                "url {server}{path}\nrequest {method}\ncacert apiserver.crt\noauth2-bearer admin\n\
                 header Content-Type:application/{format}\nfail-with-body\nmax-time 120\n"
            );
            if let Some(body) = body {
                // curl's configuration quotes strings as JSON does.
                writeln!(transfer, "data-raw {}", Value::from(body.to_string()))?;
            }
            transfers.push(transfer);
        }
        let mut curl = self.netns.command("curl");
        curl.current_dir(&self.directory).args(["-q", "-sS", "--fail-early", "--config", "-"]);
        run(&mut curl, &transfers.join("next\n")).map(drop)
    }
}

fn path_of(object: &Value) -> String {
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    format!("{}/{name}", objects::collection(object))
}
