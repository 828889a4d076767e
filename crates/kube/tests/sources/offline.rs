//! With no API server: services from the rules, and kubeconfigs that lead nowhere.

use anyhow::Result;
use tracer_kube::ClusterOptions;
use tracer_model::cluster::{Origin, Service, ServicePort, Unresolved};

use crate::tracer::{TCP, Tracer, ip, options, shop};

pub(crate) fn from_rules(name: &str, address: &str, node_port: Option<u16>) -> Service {
    let port = ServicePort { name: None, proto: TCP, port: 80, target_port: None, node_port };
    Service {
        addresses: vec![ip(address)],
        ports: vec![port],
        ..Service::new(shop(name), Origin::Rules)
    }
}

#[test]
fn a_target_waits_for_the_rules_and_follows_them() -> Result<()> {
    let tracer = Tracer::start(options("web, 10.0.0.1"))?;
    let resolved = std::thread::scope(|scope| {
        let resolving = scope.spawn(|| tracer.resolve());
        tracer.until("the node's pods to be read", |seen| seen.notices.len() == 2)?;
        tracer.cluster.offer_services(vec![from_rules("web", "10.96.0.10", None)]);
        anyhow::Ok(resolving.join().unwrap()?)
    })?;
    assert_eq!(resolved, ["10.96.0.10 80"]);
    tracer.cluster.offer_services(vec![from_rules("web", "10.96.0.11", Some(30080))]);
    tracer.until_selecting(&["node 30080", "10.96.0.11 80"])?;
    tracer.cluster.offer_services(Vec::new());
    tracer.until_selecting(&[])?;
    assert_eq!(tracer.seen().directory.services().count(), 0);
    Ok(())
}

#[test]
fn only_what_was_asked_about_enters_the_stream() -> Result<()> {
    let tracer = Tracer::start(options(""))?;
    tracer.ask("10.96.0.2:80");
    tracer.ask("192.0.2.1:30003");
    tracer.cluster.offer_services(vec![
        from_rules("other", "10.96.0.1", Some(30001)),
        from_rules("by-address", "10.96.0.2", None),
        from_rules("by-port", "10.96.0.3", Some(30003)),
    ]);
    tracer.until("the answers", |seen| seen.directory.service(&shop("by-port")).is_some())?;
    assert!(tracer.seen().directory.service(&shop("by-address")).is_some());
    assert_eq!(tracer.seen().directory.service(&shop("other")), None);
    tracer.ask("10.96.0.1:80");
    assert!(tracer.seen().directory.service(&shop("other")).is_some());
    Ok(())
}

#[test]
fn a_broken_kubeconfig_is_one_notice_that_does_not_quote_it() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, "users:\n- name: a\n  user: {token: hunter2, ]\n")?;
    let kubeconfig = Some(file.path().into());
    let tracer =
        Tracer::start(ClusterOptions { kubeconfig, node_only: false, ..options("svc/wbe") })?;
    tracer.cluster.offer_services(vec![from_rules("web", "10.96.0.10", None)]);
    let nearest = vec!["svc/shop/web".into()];
    assert_eq!(tracer.resolve(), Err(Unresolved::Unknown { target: "svc/wbe".into(), nearest }));
    tracer.until("a notice", |seen| !seen.notices().is_empty())?;
    let [notice] = &tracer.seen().notices()[..] else { panic!("more than one notice") };
    assert!(notice.contains("cannot use the kubeconfig"), "{notice}");
    assert!(!notice.contains("hunter2") && !notice.contains('\n'), "{notice}");
    Ok(())
}

/// The environment is the process's, so this runs itself again in one that has no kubeconfig.
#[test]
fn without_a_kubeconfig_there_is_no_client_and_no_notice() -> Result<()> {
    if std::env::var_os("IN_EMPTY_HOME").is_none() {
        let home = tempfile::tempdir()?;
        let mut again = std::process::Command::new(std::env::current_exe()?);
        again.env_clear().env("IN_EMPTY_HOME", "1").env("HOME", home.path());
        let output = again.arg("without_a_kubeconfig").output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("1 passed"), "{report}");
        return Ok(());
    }
    let client = tokio::runtime::Runtime::new()?.block_on(tracer_kube::client(None, None));
    assert!(matches!(client, Err(tracer_kube::ClientError::NotConfigured)));
    let tracer = Tracer::start(ClusterOptions { node_only: false, ..options("svc/web") })?;
    tracer.cluster.offer_services(vec![from_rules("web", "10.96.0.10", None)]);
    tracer.resolve()?;
    tracer.until("all earlier updates", |seen| seen.directory.services().count() == 1)?;
    assert_eq!(tracer.seen().notices(), [""; 0]);
    Ok(())
}
