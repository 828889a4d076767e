//! Pods that start, stop, are killed or are throttled while they are called.

use std::{fs, path::Path, thread, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_cluster_lab::{Daemon, Netns, ProxyMode, objects};
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Client;

use super::{Access, Shop, WEB_80, has_alarms, replica};

pub(super) fn a_rollout_is_one_finding_for_each_phase() -> Result<()> {
    let mut shop = Shop::start(ProxyMode::Iptables)?;
    let mut tracers = [
        shop.cluster.informed_trace("svc/web -n shop")?,
        shop.cluster.trace(Access::NodeOnly, "svc/web -n shop")?,
    ];
    let call_often =
        |shop: &Shop| (0..20).filter(|_| shop.cart.hasty_client().fetch(WEB_80).is_err()).count();
    let has_rule = |shop: &Shop, address: String, is_wanted: bool| {
        shop.wait_for_rules("kube-proxy", |rules| {
            rules.contains(&format!("{address}:8443")) == is_wanted
        })
    };
    // The first replacement is done well: the new pod listens before it is ready, and the old one until it has left.
    for (suffix, is_graceful) in [("hjklm", true), ("npqrs", false), ("tvwxz", false)] {
        let object = replica("web", suffix, "node1");
        let mut new = shop.cluster.add_unready_pod(&object)?;
        if is_graceful {
            new.listen()?;
        }
        shop.cluster.api.patch_status(&object, &objects::running(&new.wiring.addresses))?;
        has_rule(&shop, new.address(Family::V4).to_string(), true)?;
        thread::sleep(Duration::from_millis(500));
        ensure!((call_often(&shop) == 0) == is_graceful);
        new.listen()?;
        ensure!(call_often(&shop) == 0);

        let mut old = std::mem::replace(&mut shop.web, new);
        if !is_graceful {
            old.stop_listening();
        }
        ensure!((call_often(&shop) == 0) == is_graceful);
        shop.cluster.api.kubectl(&["delete", "-nshop", "pod", &old.name, "--wait=false"])?;
        has_rule(&shop, old.address(Family::V4).to_string(), false)?;
        shop.cluster.remove_pod(old)?;
        ensure!(call_often(&shop) == 0);
        if is_graceful {
            for tracer in &mut tracers {
                tracer.read_until(Duration::from_secs(2), |_| false);
                tracer.so_far().has_no_alarm()?;
            }
        }
    }
    for (mut tracer, pods) in tracers.into_iter().zip(["Deployment shop/web", "shop/web (*)"]) {
        tracer.wait_for(&json!({
            "code": "endpoint-lifecycle", "message": format!("the pods of {pods} stop listening before they leave the endpoints"),
            "evidence": ["* stopped listening at least * before it left"], "fix": "add a preStop delay*",
        }))?;
        tracer.wait_for(&json!({"code": "endpoint-lifecycle", "message": format!("the pods of {pods} get calls before they listen"), "fix": "add a readinessProbe*"}))?;
        tracer.read_until(Duration::from_secs(3), |_| false);
        let trace = tracer.stop()?;
        has_alarms(&trace, &["endpoint-lifecycle"; 2])?;
        trace.has(
            json!({"type": "summary", "backends": [{"backend_name": "shop/web-5d8f7c6b9-bcdfg"}]}),
        )?;
    }
    Ok(())
}

pub(super) fn a_refusal_is_tied_to_an_oom_kill() -> Result<()> {
    let mut shop = Shop::start(ProxyMode::Nftables)?;
    let report_exit = |shop: &Shop, ago: i64, state: &str| {
        let time = |ago| {
            (jiff::Timestamp::now() - jiff::SignedDuration::from_secs(ago))
                .strftime("%FT%TZ")
                .to_string()
        };
        let last = json!({"terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": time(ago)}});
        let state = json!({state: {"startedAt": time(ago), "reason": "CrashLoopBackOff"}});
        let status = json!({"name": "main", "ready": true, "restartCount": 1, "image": "none", "imageID": "", "state": state, "lastState": last});
        shop.cluster.api.patch_status(
            &replica("web", "bcdfg", "node1"),
            &json!({"status": {"containerStatuses": [status]}}),
        )
    };
    // A kill of an hour ago has nothing to do with it.
    report_exit(&shop, 3600, "running")?;
    shop.web.stop_listening();
    let mut tracer = shop.cluster.informed_trace("svc/web -n shop")?;
    shop.fails(WEB_80)?;
    tracer.wait_for(&json!({"code": "port-closed", "message": "nothing listens*"}))?;
    report_exit(&shop, 0, "waiting")?;
    tracer.wait_for(&json!({"code": "port-closed", "message": "container main of shop/web-* was OOM-killed", "fix": "*limits.memory*"}))?;
    has_alarms(&tracer.stop()?, &["port-closed"])
}

pub(super) fn a_full_queue_is_tied_to_cpu_throttling() -> Result<()> {
    const BUSY_SERVER: &str = "use Socket; $| = 1; socket(S, PF_INET, SOCK_STREAM, 0); bind(S, sockaddr_in(8443, INADDR_ANY)) or die;
                               listen(S, 1); print 'up'; alarm 300; 1 while 1";
    let (folder, cgroup) =
        (tempfile::tempdir()?, Path::new("/sys/fs/cgroup/viptrace-test-throttled"));
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu")?;
    fs::create_dir_all(cgroup)?;
    for (limit, is_throttled) in [("max", false), ("5000", true)] {
        let lab = crate::lab(Lab::with_empty_backend)?;
        let mut command = Netns::existing(lab.host(Role::Spare).path()).command("sh");
        command
            .args(["-c", "echo $$ > $0/cgroup.procs && exec perl -e \"$1\""])
            .arg(cgroup)
            .arg(BUSY_SERVER);
        let mut server = Daemon::start(&mut command, folder.path().join("log"))?;
        server.wait_until("the server", |it| it.log().contains("up"))?;
        fs::write(cgroup.join("cpu.max"), format!("{limit} 100000"))?;
        let mut tracer = Tracer::start(&lab, "{spare}")?;
        let (client, mut held) =
            (Client::new(lab.host(Role::Client), Duration::from_millis(1200)), Vec::new());
        let message =
            if is_throttled { "perl (pid *) is throttled by its CPU limit*" } else { "*" };
        tracer.call_until_seen(
            &json!({"code": "accept-queue-full", "severity": "error", "message": message}),
            || {
                held.extend(client.connect("{spare}:8443").ok());
                Ok(())
            },
        )?;
        let trace = tracer.stop()?;
        trace.check(
            trace.screen().contains("throttled") == is_throttled,
            "throttling is told wrongly",
        )?;
    }
    Ok(fs::remove_dir(cgroup)?)
}
