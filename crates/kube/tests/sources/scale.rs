//! More objects than a page holds, and more questions than there are watches.
//!
//! `VIPTRACE_SERVICES=5000` makes this the memory benchmark, when it runs alone with `--nocapture`.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use tracer_model::cluster::{Service, ServiceEndpoint};
use viptrace_cluster_lab::{
    User,
    objects::{pod, running, service},
};

use crate::{
    api::{as_user, small_cluster},
    offline::from_rules,
    tracer::{Tracer, shop},
};

const ASKED_PODS: u32 = 100;

fn nth(base: [u8; 4], index: u32) -> Ipv4Addr {
    (u32::from_be_bytes(base) + index).into()
}

/// The benchmark's own allocations would hide the library's, so it measures in a fresh process.
#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_large_cluster_is_paged_and_asked_about_in_bulk() -> Result<()> {
    let count: u32 = std::env::var("VIPTRACE_SERVICES").map_or(Ok(300), |it| it.parse())?;
    if let Some(kubeconfig) = std::env::var_os("LARGE_CLUSTER_KUBECONFIG") {
        return trace(count, kubeconfig.into());
    }
    let api = small_cluster()?;
    let services = (0..count).map(|it| service("shop", &format!("service-{it:05}"), &vip(it)));
    api.create(&services.collect::<Vec<_>>())?;
    let pods = (0..ASKED_PODS.max(count / 2)).map(|it| {
        (pod("shop", &format!("pod-{it}"), "node2"), running(&[nth([10, 128, 0, 1], it).into()]))
    });
    let (pods, statuses): (Vec<_>, Vec<_>) = pods.unzip();
    api.create(&pods)?;
    api.patch_statuses(pods.iter().zip(&statuses))?;

    let kubeconfig = as_user(&api, User::Admin, "shop", "")?.kubeconfig.context("a kubeconfig")?;
    let mut again = std::process::Command::new(std::env::current_exe()?);
    again.env("LARGE_CLUSTER_KUBECONFIG", kubeconfig);
    let output = again.args(["a_large_cluster", "--ignored", "--nocapture"]).output()?;
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{report}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && report.contains("1 passed"));
    Ok(())
}

fn vip(index: u32) -> String {
    nth([10, 96, 1, 0], index).to_string()
}

fn trace(count: u32, kubeconfig: std::path::PathBuf) -> Result<()> {
    let mut options = crate::tracer::options("svc/service-00000");
    (options.kubeconfig, options.node_only) = (Some(kubeconfig), false);
    let tracer = Tracer::start(options)?;
    // The last service is left for the API server to name, from its last page.
    let last = count - 1;
    let offered = (0..last).map(|it| Service {
        endpoints: (0..3)
            .map(|own| ServiceEndpoint::new(nth([10, 200, 0, 0], 3 * it + own).into()))
            .collect(),
        ..from_rules(&format!("service-{it:05}"), &vip(it), None)
    });
    tracer.cluster.offer_services(offered);
    assert_eq!(tracer.resolve()?, [format!("{} 80", vip(0))]);

    tracer.ask(&format!("{}:80", vip(last)));
    (0..ASKED_PODS).for_each(|it| tracer.ask(&format!("{}:80", nth([10, 128, 0, 1], it))));
    tracer.until("all the answers", |seen| {
        seen.directory.pods().count() == ASKED_PODS as usize
            && seen.directory.service(&shop(&format!("service-{last:05}"))).is_some()
    })?;
    assert_eq!(tracer.seen().directory.services().count(), 2);

    let status = std::fs::read_to_string("/proc/self/status")?;
    let memory = status.lines().filter(|line| line.starts_with("VmHWM") || line.starts_with("Rss"));
    memory.for_each(|line| println!("{count} services: {line}"));
    Ok(())
}
