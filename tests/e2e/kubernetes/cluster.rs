//! The lab's node as `node1` of a dual-stack cluster, with its pods in the namespace `shop`.

use std::net::IpAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use viptrace_cluster_lab::{
    CniBridge, CniPod, ControlPlane, KubeProxy, Netns, ProxyMode, User, objects,
};
use viptrace_tests::environment::Environment;
use viptrace_tests::lab::{DEADLINE, Family, Host, Lab, Role};
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::{Client, Server};

pub(super) const WEB: &str = "10.96.0.10";
pub(super) const WEB_V6: &str = "fd00:96::10";
pub(super) const EMPTY: &str = "10.96.0.11";
pub(super) const NODE_PORT: u16 = 30080;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Kubeconfig,
    /// With only what has been granted to [`User::Limited`].
    Limited,
    NodeOnly,
}

/// A pod that runs the lab's servers.
pub(super) struct Pod {
    pub wiring: CniPod,
    pub name: String,
    pub v4: Host,
    v6: Host,
    servers: Vec<Server>,
}

impl Pod {
    pub(super) fn listen(&mut self) -> Result<()> {
        if self.servers.is_empty() {
            self.servers =
                vec![Server::start(&self.v6)?, Server::tcp(&self.v4, "{any}:8443", Server::echo)?];
        }
        Ok(())
    }

    pub(super) fn stop_listening(&mut self) {
        self.servers.clear();
    }

    pub(super) fn client(&self, family: Family) -> Client<'_> {
        Client::new(family.pick(&self.v4, &self.v6), DEADLINE)
    }

    /// For calls that get no answer.
    pub(super) fn hasty_client(&self) -> Client<'_> {
        Client::new(&self.v4, Duration::from_millis(200))
    }

    pub(super) fn address(&self, family: Family) -> IpAddr {
        self.wiring.addresses[family.pick(0, 1)]
    }

    pub(super) fn endpoint(&self, family: Family) -> Value {
        objects::endpoint(&self.name, self.address(family), "node1")
    }
}

pub(super) struct Cluster {
    pub api: ControlPlane,
    cni: CniBridge,
    pub lab: Lab,
}

/// A service whose port 80 leads to the lab's echo server.
pub(super) fn service(name: &str, cluster_ip: &str) -> Value {
    let mut service = objects::service("shop", name, cluster_ip);
    service["spec"]["ports"][0]["targetPort"] = json!(8443);
    service
}

pub(super) fn slice(service: &str, endpoints: &[Value]) -> Value {
    let mut slice = objects::slice("shop", service, endpoints);
    slice["ports"][0]["port"] = json!(8443);
    slice
}

/// A node with an uplink and no pods, in both families.
pub(super) fn bare_node() -> Result<Lab> {
    crate::lab(|lab| {
        lab.add_backbone()?;
        lab.node().sysctl("ipv6/conf/default/disable_ipv6=0")?;
        lab.add_machine(Role::Node)?;
        lab.node().ip("route add ::/0 dev ens5")?;
        lab.node().sysctl(
            "ipv4/ip_forward=1 ipv6/conf/all/forwarding=1
             bridge/bridge-nf-call-iptables=1 bridge/bridge-nf-call-ip6tables=1",
        )
    })
}

impl Cluster {
    pub(super) fn start() -> Result<Self> {
        let lab = bare_node()?;
        let node = Netns::existing(lab.node().path());
        let api = match Environment::current() {
            Environment::Host => ControlPlane::start(&node)?,
            _ => ControlPlane::start_lean(&node)?,
        };
        let subnets = [Family::V4, Family::V6].map(|family| family.expand("{node_pods}"));
        let subnets = subnets.each_ref().map(String::as_str);
        api.create(&[objects::node("node1", &lab.family.expand("{node}"), &subnets)])?;
        Ok(Self { api, cni: CniBridge::new(&node, &subnets)?, lab })
    }

    pub(super) fn add_pod(&self, name: &str) -> Result<Pod> {
        self.add_pod_as(&objects::pod("shop", name, "node1"))
    }

    pub(super) fn add_pod_as(&self, object: &Value) -> Result<Pod> {
        let mut pod = self.add_unready_pod(object)?;
        pod.listen()?;
        self.api.patch_status(object, &objects::running(&pod.wiring.addresses))?;
        Ok(pod)
    }

    /// It has its network and no status, and does not listen.
    pub(super) fn add_unready_pod(&self, object: &Value) -> Result<Pod> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let wiring = self.cni.add_pod("shop", &name)?;
        self.api.create(std::slice::from_ref(object))?;
        let open = |family| Host::existing(wiring.netns.path(), family);
        Ok(Pod { v4: open(Family::V4)?, v6: open(Family::V6)?, wiring, name, servers: Vec::new() })
    }

    /// Nothing listens in it.
    pub(super) fn add_empty_pod(&self, name: &str) -> Result<CniPod> {
        let wiring = self.cni.add_pod("shop", name)?;
        self.api.create_pod("shop", name, "node1", &wiring.addresses)?;
        Ok(wiring)
    }

    pub(super) fn remove_pod(&self, pod: Pod) -> Result<()> {
        self.api.delete(&objects::pod("shop", &pod.name, "node1"))?;
        self.cni.remove_pod(pod.wiring)
    }

    /// `web`, dual-stack and with a NodePort, leads to `backend`. `empty` has a pod that is not ready.
    pub(super) fn add_services(&self, backend: &Pod) -> Result<()> {
        let mut web = service("web", WEB);
        web["spec"]["type"] = json!("NodePort");
        web["spec"]["ports"][0]["nodePort"] = json!(NODE_PORT);
        web["spec"]["ipFamilyPolicy"] = json!("RequireDualStack");
        web["spec"]["clusterIPs"] = json!([WEB, WEB_V6]);
        let mut second = slice("web", &[backend.endpoint(Family::V6)]);
        second["metadata"]["name"] = json!("web-v6");
        second["addressType"] = json!("IPv6");
        let mut sick = objects::endpoint("sick-0", self.lab.family.address("{far}")?, "node2");
        sick["conditions"]["ready"] = json!(false);
        let first = slice("web", &[backend.endpoint(Family::V4)]);
        self.api.create(&[web, first, second, service("empty", EMPTY), slice("empty", &[sick])])
    }

    pub(super) fn start_proxy(&self, mode: ProxyMode) -> Result<KubeProxy> {
        let networks = [Family::V4, Family::V6].map(|family| family.expand("{cluster}"));
        self.lab.settle()?;
        KubeProxy::start(&self.api, mode, "node1", &networks.join(","))
    }

    fn run(&self, access: Access, mut command: Command) -> Result<Tracer> {
        command.env("VIPTRACE_CNI_CACHE", self.cni.cache()).env("NODE_NAME", "node1");
        if access != Access::NodeOnly {
            let user = if access == Access::Limited { User::Limited } else { User::Admin };
            command.arg("--kubeconfig").arg(self.api.kubeconfig(user, "default")?);
        }
        Tracer::spawn(&self.lab, command)
    }

    pub(super) fn spawn(&self, access: Access, arguments: &str) -> Result<Tracer> {
        self.run(access, Tracer::command(&self.lab, arguments)?)
    }

    /// Runs a command that has an end of its own, such as `why`.
    pub(super) fn ask(&self, access: Access, arguments: &str) -> Result<Trace> {
        self.run(access, Tracer::subcommand(self.lab.family, arguments)?)?.finish()
    }

    /// A JSON trace that is ready.
    pub(super) fn trace(&self, access: Access, arguments: &str) -> Result<Tracer> {
        self.spawn(access, &format!("{arguments} -o json"))?.ready()
    }

    /// A trace never waits for what the API server only adds, so this leaves it time to answer.
    pub(super) fn informed_trace(&self, arguments: &str) -> Result<Tracer> {
        let mut tracer = self.trace(Access::Kubeconfig, arguments)?;
        tracer.read_until(Duration::from_secs(3), |_| false);
        Ok(tracer)
    }

    /// A text trace of `traffic` comes to hold all of `texts`.
    pub(super) fn says(
        &self,
        access: Access,
        arguments: &str,
        traffic: impl FnOnce() -> Result<()>,
        texts: &[&str],
    ) -> Result<()> {
        let mut tracer = self.spawn(access, arguments)?;
        tracer.read_until(DEADLINE, |trace| trace.screen().contains("Tracing"));
        traffic()?;
        tracer.read_until(DEADLINE, |trace| texts.iter().all(|text| trace.screen().contains(text)));
        shows(&tracer.signal(Signal::SIGINT)?, texts)
    }
}

pub(super) fn shows(trace: &Trace, texts: &[&str]) -> Result<()> {
    let screen = trace.screen();
    texts.iter().try_for_each(|text| {
        trace.check(screen.contains(text), format_args!("it does not say `{text}`"))
    })
}
