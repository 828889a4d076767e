//! `--call` takes on the user, the cgroup and the files of the pod's own process.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;
use viptrace_tests::environment::Need;
use viptrace_tests::lab::{DEADLINE, Lab, Role};
use viptrace_tests::proxy::Rules;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::{QUESTION, Server, dns};

use super::{blames, has_verdict, why};
use crate::{Test, case, lab};

const CALL: &str = "{client} {shop}:443 --call";
const RESOLV_CONF: &str = "# kubelet\r\nnameserver {resolver}\nsearch cart.svc.lab.test svc.lab.test\noptions ndots:5 unheard-of\n";

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(it_calls_as_the_applications_user),
        case!(it_calls_from_the_applications_cgroup).needs(&[Need::WholeMachine]),
        case!(a_name_is_resolved_by_the_pods_own_files),
        case!(a_failed_lookup_is_the_answer),
        case!(a_link_does_not_lead_out_of_the_pods_root),
        case!(a_sidecars_answer_is_not_the_servers),
    ]
}

/// A process in the client's namespace that only waits, with an `/etc` of its own.
struct Container {
    process: Tracer,
    etc: TempDir,
}

impl Container {
    fn start(lab: &Lab, name: &str, uid: u32) -> Result<Self> {
        let etc = TempDir::new()?;
        // Its name is that of the link that it is started by.
        symlink("/bin/sleep", etc.path().join(name))?;
        let script = format!(
            "chmod 755 \"$0\" && mount --bind \"$0\" /etc && \
             exec setpriv --reuid {uid} --regid {uid} --clear-groups sh -c 'echo started; exec /etc/{name} 600'"
        );
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "sh", "-c", &script])
            .arg(etc.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut process = Tracer::spawn_on(lab, Role::Client, command)?;
        let comm = format!("/proc/{}/comm", process.process().0);
        let has_started = process.read_until(DEADLINE, |said| said.screen().contains("started"));
        process.so_far().check(has_started, "the container did not start")?;
        while fs::read_to_string(&comm)?.trim() != name {
            std::thread::yield_now();
        }
        Ok(Self { process, etc })
    }

    fn write(&self, lab: &Lab, name: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.etc.path().join(name), lab.family.expand(text))?)
    }
}

fn tells(trace: &Trace, notice: &str) -> Result<()> {
    trace.check(
        trace.status_text().contains(&trace.family.expand(notice)),
        format_args!("it does not say `{notice}`"),
    )
}

fn it_calls_as_the_applications_user() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.host(Role::Client)
        .iptables("filter", "-A OUTPUT -p tcp -m owner --uid-owner 1234 -j REJECT")?;
    let as_root = why(&lab, CALL)?;
    has_verdict(&as_root, "reachable", "observed")?;
    tells(&as_root, "No process runs in the pod's network namespace")?;

    let _older = [Container::start(&lab, "pause", 65535)?, Container::start(&lab, "envoy", 1337)?];
    let _application = Container::start(&lab, "cart", 1234)?;
    let trace = why(&lab, CALL)?;
    has_verdict(&trace, "blocked", "observed")?;
    tells(&trace, "Called like cart")?;
    tells(&trace, "and cgroup, as user 1234.")?;
    trace.has(json!({"code": "rule-drop", "evidence": ["*--uid-owner 1234*"]})).map(drop)
}

fn it_calls_from_the_applications_cgroup() -> Result<()> {
    struct Cgroup(PathBuf);
    impl Drop for Cgroup {
        fn drop(&mut self) {
            let _ = fs::remove_dir(&self.0);
        }
    }
    let lab = lab(Lab::routed)?;
    let cgroup = Cgroup(Path::new("/sys/fs/cgroup").join("viptrace-test-pod"));
    fs::create_dir(&cgroup.0)?;
    let application = Container::start(&lab, "cart", 0)?;
    let pid = application.process.process().0.to_string();
    lab.host(Role::Client)
        .iptables("filter", "-A OUTPUT -p tcp -m cgroup --path viptrace-test-pod -j REJECT")?;
    has_verdict(&why(&lab, CALL)?, "reachable", "observed")?;
    fs::write(cgroup.0.join("cgroup.procs"), &pid)?;
    let trace = why(&lab, CALL)?;
    has_verdict(&trace, "blocked", "observed")?;
    trace.check(
        fs::read_to_string(cgroup.0.join("cgroup.procs"))?.trim() == pid,
        "it left a process in the pod's cgroup",
    )
}

/// The only nameserver knows the shop, and says that no other name exists.
fn with_nameserver() -> Result<(Lab, Container)> {
    let lab = lab(Lab::with_empty_backend)?;
    let knows_shop = |query: &[u8]| {
        let is_asked = |label: &str| query.windows(label.len()).any(|it| it == label.as_bytes());
        if QUESTION.split('.').all(is_asked) && !is_asked("cart") {
            dns::response(query)
        } else {
            dns::empty(query, dns::NXDOMAIN)
        }
    };
    lab.keep(Server::udp(lab.host(Role::Spare), "{any}:53", knows_shop)?);
    lab.keep(Server::tcp(lab.host(Role::Spare), "{any}:8443", Server::echo)?);
    let pod = Container::start(&lab, "app", 1234)?;
    pod.write(&lab, "resolv.conf", RESOLV_CONF)?;
    Ok((lab, pod))
}

fn a_name_is_resolved_by_the_pods_own_files() -> Result<()> {
    let (lab, pod) = with_nameserver()?;
    let by_dns = why(&lab, "{client} https://shop.retail/ --call")?;
    has_verdict(&by_dns, "reachable", "observed")?;
    tells(&by_dns, "shop.retail.svc.lab.test is {shop}, by the client's nameserver")?;

    // The hosts file wins, though the name is a service's.
    pod.write(&lab, "hosts", "127.0.0.1 localhost\n{api}\tshop.retail # hostAliases\n")?;
    let by_hosts = why(&lab, "{client} shop.retail:8443 --call")?;
    tells(&by_hosts, "by the client's hosts file")?;
    by_hosts
        .has(json!({"verdict": "reachable", "observed": [{"service": {"address": "{api}:8443"}}]}))
        .map(drop)
}

fn a_failed_lookup_is_the_answer() -> Result<()> {
    let (lab, _pod) = with_nameserver()?;
    let absent = why(&lab, "{client} http://till.retail --call")?;
    has_verdict(&absent, "blocked", "observed")?;
    absent.has(json!({"type": "verdict", "unresolved": "till.retail", "message": "*has no address for till.retail*"}))?;
    absent.has(json!({"dns": {"name": "till.retail.cart.svc.lab.test*"}}))?;

    lab.sync(Rules::to(&[]))?;
    let refused = why(&lab, "{client} https://shop.retail --call")?;
    has_verdict(&refused, "blocked", "observed")?;
    blames(&refused, "no-endpoints")?;
    refused
        .has(
            json!({"type": "verdict", "message": "*cannot look shop.retail up at infra/resolver*"}),
        )
        .map(drop)
}

/// The target is a path that only the node has.
fn a_link_does_not_lead_out_of_the_pods_root() -> Result<()> {
    let (lab, pod) = with_nameserver()?;
    let link = pod.etc.path().join("hosts");
    let secret = TempDir::new()?;
    fs::write(secret.path().join("hosts"), lab.family.expand("{api} shop.retail\n"))?;
    symlink(secret.path().join("hosts"), &link)?;
    let pid = pod.process.process().0;
    lab.node().run(&format!(
        "nsenter --mount --target {pid} mount -t tmpfs none {}",
        secret.path().display()
    ))?;
    tells(&why(&lab, "{client} https://shop.retail --call")?, "by the client's nameserver")
}

fn a_sidecars_answer_is_not_the_servers() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.host(Role::Client).iptables("nat", "-A OUTPUT -p tcp -j REDIRECT --to-ports 8443")?;
    lab.host(Role::Api).ip("link set eth0 down")?;
    let trace = why(&lab, CALL)?;
    has_verdict(&trace, "unknown", "observed")?;
    trace
        .has(json!({"type": "verdict", "message": "the handshake was answered, but*proxy*"}))
        .map(drop)
}
